//! Warpgroup matrix products. Each warp computes its own 16 rows when it issues the instruction, but the shared
//! memory and registers involved count as in use until a wait finishes the group.

use std::ops::Range;

use super::decoder::Decoder;
use super::matrix::require_whole_warp;
use super::product::{Format, Fragment};
use super::{Action, Flow, RegisterUse, action, flow};
use crate::fault::{Result, ensure};
use crate::machine::{Access, Actor, Queue, RANK_SHIFT, Step};
use crate::ptx::Operand;
use crate::tensor_map::swizzle;

/// On an H100, Triton's products with N=8 fault where B lies at the end of shared memory and is not padded to this.
const LEAST_COLUMNS_READ: usize = 16;

pub(super) fn decode(d: &mut Decoder) -> Result<Action> {
    d.aligned()?;
    match d.require_one_of(&["fence", "commit_group", "wait_group", "mma_async"])? {
        "fence" => action(|step| {
            step.warp.hazards.fence();
            Ok(())
        }),
        "commit_group" => action(|step| {
            let warp = step.warp.index;
            step.warp.timeline.commit(Queue::Wgmma);
            step.block().wgmma_groups[warp] += 1;
            Ok(())
        }),
        "wait_group" => wait(d.literal()? as u32),
        _ => product(d),
    }
}

/// A product belongs to its warpgroup, so one warp's wait covers all four warps' shares. CUTLASS counts on that: a
/// single thread releases a stage for its whole warpgroup.
fn wait(pending: u32) -> Result<Action> {
    flow(move |step| {
        let own = step.warp.index;
        let groups = &step.cluster.blocks[step.warp.rank].wgmma_groups;
        let (finished, warps) = (groups[own].saturating_sub(pending), own / 4 * 4..groups.len().min(own / 4 * 4 + 4));
        if groups[warps.clone()].iter().any(|&committed| committed < finished) {
            return Ok(Flow::Stall);
        }
        warps.for_each(|warp| step.warp.timeline.finish_wgmma_of(warp as isize - own as isize, finished));
        Ok(Flow::Next)
    })
}

fn product(d: &mut Decoder) -> Result<Action> {
    d.register_use = RegisterUse::Wgmma;
    let [a_format, b_format] = Format::of_operands(d)?;
    let depth = format!("k{}", a_format.steps());
    let columns = d.take_with(|shape| shape.strip_prefix("m64n")?.strip_suffix(&depth)?.parse::<usize>().ok());
    let columns = columns.filter(|n| (8..=256).contains(n) && n % 8 == 0).ok_or_else(|| d.unknown())?;
    let accumulators = d.destinations(columns / 2)?;
    let a_in_registers = matches!(d.peek(0), Some(Operand::Vector(_)));
    let (a, b, accumulates) = (d.sources(if a_in_registers { 4 } else { 1 })?, d.source()?, d.source()?);
    let sign = d.literal()? * d.literal()?;
    ensure!(sign.abs() == 1, InvalidPtx, "the scale of a wgmma operand is 1 or -1");
    // Operands of 8 bits are always K-major.
    let may_transpose = a_format.size() == 2;
    let a_transposed = may_transpose && !a_in_registers && d.literal()? != 0;
    let b_transposed = may_transpose && d.literal()? != 0;
    action(move |step| {
        require_whole_warp(step)?;
        step.observe(|probe| probe.flops(2 * 16 * columns * a_format.steps()));
        let group = step.warp.timeline.enqueue(Queue::Wgmma);
        let finished = step.warp.timeline.finished(Queue::Wgmma);
        step.warp.hazards.issue(&accumulators, if a_in_registers { &a } else { &[] }, group.epoch, finished)?;
        let mut rows: Fragment<16> = if a_in_registers {
            a_format.fragment(step, &a)
        } else {
            let first_row = step.warp.index % 4 * 16;
            SharedOperand::new(step.uniform(a[0])?, a_transposed, a_format, group)?.read(step, first_row)?
        };
        rows.as_flattened_mut().iter_mut().for_each(|value| *value *= sign as f32);
        let b = SharedOperand::new(step.uniform(b)?, b_transposed, b_format, group)?;
        if columns < LEAST_COLUMNS_READ {
            b.check_bounds(step, columns..LEAST_COLUMNS_READ).map_err(|fault| {
                fault.at(format!("a wgmma with N={columns}, which reads B as if N were {LEAST_COLUMNS_READ}"))
            })?;
        }
        let accumulates: bool = step.uniform(accumulates)?;
        for (tile, slots) in accumulators.chunks(4).enumerate() {
            let c = std::array::from_fn(|index| if accumulates { step.read(slots[index]) } else { [0.0; 32] });
            let sums = a_format.multiply_add(&rows, &b.read(step, 8 * tile)?, c);
            slots.iter().zip(sums).for_each(|(&slot, sums)| step.write(slot, sums));
        }
        Ok(())
    })
}

/// A matrix descriptor, unpacked.
struct SharedOperand {
    start: u32,
    leading_bytes: u32,
    stride_bytes: u32,
    /// The swizzle span, or 16 for none.
    span: u32,
    transposed: bool,
    format: Format,
    group: Actor,
}

impl SharedOperand {
    fn new(descriptor: u64, transposed: bool, format: Format, group: Actor) -> Result<Self> {
        ensure!(descriptor >> 49 & 7 == 0, InvalidPtx, "a matrix descriptor with a base offset is not implemented");
        let field = |bit: u32| (descriptor >> bit & 0x3fff) as u32 * 16;
        let span = [16, 128, 64, 32][(descriptor >> 62) as usize];
        Ok(Self { start: field(0), leading_bytes: field(16), stride_bytes: field(32), span, transposed, format, group })
    }

    /// The offset of the element in row `i` of A, or column `i` of B, at step `k`.
    fn offset(&self, i: u32, k: u32) -> u32 {
        let Self { leading_bytes: leading, stride_bytes: stride, span, .. } = *self;
        let k_bytes = k * self.format.size() as u32;
        match (self.transposed, span) {
            (false, 16) => i % 8 * 16 + i / 8 * stride + k_bytes % 16 + k_bytes / 16 * leading,
            (false, _) => i % 8 * span + i / 8 * stride + k_bytes,
            (true, 16) => 2 * (i % 8) + i / 8 * stride + k % 8 * 16 + k / 8 * leading,
            (true, _) => (2 * i) % span + 2 * i / span * leading + k % 8 * span + k / 8 * stride,
        }
    }

    /// For rows that are read and not used: they must exist, but cannot race.
    fn check_bounds(&self, step: &mut Step, rows: Range<usize>) -> Result<()> {
        for row in rows {
            for k in 0..self.format.steps() {
                let address = swizzle(self.start + self.offset(row as u32, k as u32), self.span);
                step.block().shared.check_bounds(address, self.format.size())?;
            }
        }
        Ok(())
    }

    fn read<const ROWS: usize>(&self, step: &mut Step, first: usize) -> Result<Fragment<ROWS>> {
        let mut fragment: Fragment<ROWS> = [[0.0; ROWS]; _];
        // The values of 16 bytes lie along the rows if the operand is transposed, else along k.
        let together = 16 / self.format.size();
        let [row_step, k_step] = if self.transposed { [together, 1] } else { [1, together] };
        for row in (0..ROWS).step_by(row_step) {
            for k in (0..self.format.steps()).step_by(k_step) {
                let address = swizzle(self.start + self.offset((first + row) as u32, k as u32), self.span);
                let address = (step.warp.rank as u32) << RANK_SHIFT | address;
                let bytes = step.shared(address, 16, Access::ProxyRead, self.group, 0)?;
                for at in 0..together {
                    let value = self.format.value(bytes, at);
                    if self.transposed { fragment[k][row + at] = value } else { fragment[k + at][row] = value }
                }
            }
        }
        Ok(fragment)
    }
}
