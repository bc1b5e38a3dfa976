//! `ldmatrix`, `stmatrix`, `mma.sync`, and the fragment layouts and arithmetic that `wgmma` shares with it.

use std::sync::LazyLock;

use half::{bf16, f16};

use super::decoder::Decoder;
use super::{Action, action};
use crate::fault::{Result, ensure};
use crate::machine::{Access, Slot, Step};

/// The value of each 16-bit pattern.
pub(super) type Format = &'static [f32; 1 << 16];

/// 16 rows of A, or 8 columns of B, by the 16 steps along k.
pub(super) type Fragment<const ROWS: usize> = [[f64; ROWS]; 16];

pub(super) fn format(d: &mut Decoder) -> Result<Format> {
    fn table(value: fn(u16) -> f32) -> Box<[f32; 1 << 16]> {
        (0..=u16::MAX).map(value).collect::<Box<[f32]>>().try_into().expect("one value for each pattern")
    }
    static F16: LazyLock<Box<[f32; 1 << 16]>> = LazyLock::new(|| table(|bits| f16::from_bits(bits).to_f32()));
    static BF16: LazyLock<Box<[f32; 1 << 16]>> = LazyLock::new(|| table(|bits| bf16::from_bits(bits).to_f32()));
    match (d.kind()?.0, d.kind()?.0, d.kind()?.0) {
        ("f32", "f16", "f16") => Ok(&F16),
        ("f32", "bf16", "bf16") => Ok(&BF16),
        _ => Err(d.unknown()),
    }
}

/// An operand held in registers. Each register is an 8×8 matrix, and they run down the rows first.
pub(super) fn fragment<const ROWS: usize>(step: &Step, registers: &[Slot], format: Format) -> Fragment<ROWS> {
    let mut fragment = [[0.0; ROWS]; 16];
    for (index, &slot) in registers.iter().enumerate() {
        for (lane, pair) in step.read::<u32>(slot).into_iter().enumerate() {
            let (row, k) = (lane / 4 + 8 * (index % (ROWS / 8)), 2 * (lane % 4) + 8 * (index / (ROWS / 8)));
            fragment[k][row] = format[pair as usize & 0xffff].into();
            fragment[k + 1][row] = format[pair as usize >> 16].into();
        }
    }
    fragment
}

/// A 16×8 tile of `a · b + c`, as its four registers.
pub(super) fn multiply_add(a: &Fragment<16>, b: &Fragment<8>, c: [[f32; 32]; 4]) -> [[f32; 32]; 4] {
    let mut sums = [[0.0; 8]; 16];
    for (row, sums) in sums.iter_mut().enumerate() {
        for (a, b) in a.iter().zip(b) {
            sums.iter_mut().zip(b).for_each(|(sum, b)| *sum += a[row] * b);
        }
    }
    std::array::from_fn(|index| {
        std::array::from_fn(|lane| {
            truncate(sums[lane / 4 + 8 * (index / 2)][2 * (lane % 4) + index % 2] + f64::from(c[index][lane]))
        })
    })
}

/// Tensor cores round their sums toward zero.
#[inline]
fn truncate(sum: f64) -> f32 {
    const DROPPED_BITS: u32 = f64::MANTISSA_DIGITS - f32::MANTISSA_DIGITS;
    f64::from_bits(sum.to_bits() >> DROPPED_BITS << DROPPED_BITS) as f32
}

pub(super) fn require_whole_warp(step: &Step) -> Result<()> {
    ensure!(step.lanes == u32::MAX, Undefined, "a matrix instruction in a warp that lacks lanes");
    Ok(())
}

pub(super) fn mma(d: &mut Decoder) -> Result<Action> {
    d.aligned()?;
    let format = format(d)?;
    d.require(&["m16n8k16", "row", "col", "f32"])?;
    let (to, a, b, c) = (d.destinations(4)?, d.sources(4)?, d.sources(2)?, d.sources(4)?);
    action(move |step| {
        require_whole_warp(step)?;
        step.observe(|probe| probe.flops(2 * 16 * 8 * 16));
        let c = std::array::from_fn(|index| step.read(c[index]));
        let sums = multiply_add(&fragment(step, &a, format), &fragment(step, &b, format), c);
        to.iter().zip(sums).for_each(|(&slot, sums)| step.write(slot, sums));
        Ok(())
    })
}

pub(super) fn transfer(d: &mut Decoder) -> Result<Action> {
    d.aligned()?;
    d.require(&["m8n8", "b16"])?;
    let count =
        d.take_with(|word| ["x1", "x2", "x4"].iter().position(|&known| known == word)).ok_or_else(|| d.unknown())?;
    let (count, space, transposed) = (1 << count, d.space(), d.take("trans"));
    // Where a lane's `half` of its register lies in a matrix of 8 rows of 16 bytes.
    let place = move |lane: usize, half: usize| {
        let (major, minor) = (lane / 4, 2 * (lane % 4) + half);
        if transposed { 16 * minor + 2 * major } else { 16 * major + 2 * minor }
    };
    if d.mnemonic == "ldmatrix" {
        let (registers, address) = (d.destinations(count)?, d.address()?);
        return action(move |step| {
            require_whole_warp(step)?;
            let addresses = address.in_lanes(step);
            for (index, &slot) in registers.iter().enumerate() {
                let mut matrix = [0; 128];
                for (row, lane) in matrix.chunks_mut(16).zip(8 * index..) {
                    step.load(space, addresses[lane], lane, row)?;
                }
                let pair =
                    |lane| u32::from_le_bytes(std::array::from_fn(|byte| matrix[place(lane, byte / 2) + byte % 2]));
                step.write(slot, std::array::from_fn(pair));
            }
            Ok(())
        });
    }
    let (address, registers) = (d.address()?, d.sources(count)?);
    action(move |step| {
        require_whole_warp(step)?;
        let addresses = address.in_lanes(step);
        for (index, &slot) in registers.iter().enumerate() {
            let mut matrix = [0; 128];
            for (lane, pair) in step.read::<u32>(slot).into_iter().enumerate() {
                (0..4).for_each(|byte| matrix[place(lane, byte / 2) + byte % 2] = pair.to_le_bytes()[byte]);
            }
            for (row, lane) in matrix.chunks(16).zip(8 * index..) {
                step.bytes(space, addresses[lane], 16, lane, Access::Write)?.copy_from_slice(row);
            }
        }
        Ok(())
    })
}
