//! `ldmatrix`, `stmatrix` and `mma.sync`.

use super::decoder::Decoder;
use super::product::Format;
use super::{Action, action};
use crate::fault::{Result, ensure};
use crate::machine::{Access, Step};

pub(super) fn require_whole_warp(step: &Step) -> Result<()> {
    ensure!(step.lanes == u32::MAX, Undefined, "a matrix instruction in a warp that lacks lanes");
    Ok(())
}

pub(super) fn mma(d: &mut Decoder) -> Result<Action> {
    d.aligned()?;
    let [a_format, b_format] = Format::of_operands(d)?;
    d.require(&[&format!("m16n8k{}", a_format.steps()), "row", "col", "f32"])?;
    let (to, a, b, c) = (d.destinations(4)?, d.sources(4)?, d.sources(2)?, d.sources(4)?);
    action(move |step| {
        require_whole_warp(step)?;
        step.observe(|probe| probe.flops(2 * 16 * 8 * a_format.steps()));
        let c = std::array::from_fn(|index| step.read(c[index]));
        let sums = a_format.multiply_add(&a_format.fragment(step, &a), &b_format.fragment(step, &b), c);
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
