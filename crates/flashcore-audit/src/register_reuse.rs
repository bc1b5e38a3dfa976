//! Follows SASS for a write to the A registers of a `wgmma` in flight. ptxas before 13.3 can make one from sound PTX.

use std::collections::{BTreeMap, BTreeSet};

use crate::control_flow::successors;
use crate::instruction::Instruction;

/// The A registers in flight, each with the groups committed since its `wgmma` was issued. Its own is the first.
#[derive(Clone, Default, PartialEq)]
struct InFlight(BTreeMap<usize, usize>);

impl InFlight {
    /// Adds what may be in flight by another path. Of two counts the lower stays in flight for longer.
    fn join(&mut self, other: &Self) {
        for (&register, &commits) in &other.0 {
            self.0.entry(register).and_modify(|own| *own = commits.min(*own)).or_insert(commits);
        }
    }

    fn after(&self, instruction: &Instruction) -> Self {
        let mut next = self.clone();
        next.0.extend(instruction.a_registers().map(|register| (register, 0)));
        if instruction.commits() {
            next.0.values_mut().for_each(|commits| *commits += 1);
        }
        if let Some(pending) = instruction.pending() {
            next.0.retain(|_, commits| *commits <= pending);
        }
        if instruction.is_guarded {
            next.join(self);
        }
        next
    }
}

/// The addresses of the instructions that, on some path, write a register that a `wgmma` may still be reading.
pub fn writes_to_operands_in_flight(code: &[Instruction]) -> Vec<usize> {
    let mut before = vec![InFlight::default(); code.len()];
    let mut due = BTreeSet::from_iter((0..code.len()).filter(|&index| !code[index].a_registers().is_empty()));
    while let Some(index) = due.pop_first() {
        let after = before[index].after(&code[index]);
        for next in successors(code, index) {
            let known = before[next].clone();
            before[next].join(&after);
            if before[next] != known {
                due.insert(next);
            }
        }
    }
    let mut addresses = Vec::new();
    for (instruction, in_flight) in code.iter().zip(before) {
        if in_flight.0.range(instruction.written()).next().is_some() {
            addresses.push(instruction.address);
        }
    }
    addresses
}

#[cfg(test)]
mod tests {
    use super::*;

    const PRODUCT: &str = "HGMMA.64x64x16.F32 R24, R8, gdesc[UR4].tnspB, R24, gsb0";
    const OTHER_PRODUCT: &str = "HGMMA.64x64x16.F32 R56, gdesc[UR8], R56, gsb0";
    const WAIT_FOR_ALL: &str = "WARPGROUP.DEPBAR.LE gsb0, 0x0";
    const WAIT_FOR_OLDER: &str = "WARPGROUP.DEPBAR.LE gsb0, 0x1";
    const WRITE: &str = "MOV R11, R2";

    /// The indices of the lines that are reported. Line `n` is at address `0xn0`.
    fn reported(lines: &[&str]) -> Vec<usize> {
        let parse = |(index, line)| Instruction::parse(&format!("/*{:04x}*/ {line} ;", 16 * index)).unwrap();
        let code = Vec::from_iter(lines.iter().enumerate().map(parse));
        writes_to_operands_in_flight(&code).into_iter().map(|address| address / 16).collect()
    }

    #[test]
    fn a_write_is_safe_only_after_the_wait_for_its_group() {
        assert_eq!(reported(&[PRODUCT, WRITE, WAIT_FOR_ALL, WRITE]), [1]);
        assert_eq!(reported(&[PRODUCT, WAIT_FOR_OLDER, WRITE, OTHER_PRODUCT, WAIT_FOR_OLDER, WRITE]), [2]);
        assert_eq!(reported(&[PRODUCT, &format!("@P0 {WAIT_FOR_ALL}"), WRITE]), [2]);
        assert_eq!(reported(&[&PRODUCT.replace(", gsb0", ""), WAIT_FOR_ALL, WRITE]), [2]);
    }

    #[test]
    fn branches_are_followed() {
        assert_eq!(reported(&[WRITE, PRODUCT, WAIT_FOR_OLDER, "@P0 BRA 0x0", WAIT_FOR_ALL]), [0]);
        assert_eq!(reported(&[PRODUCT, "BRA.U !UP0, 0x30", WAIT_FOR_ALL, WRITE]), [3]);
        assert!(reported(&[PRODUCT, "BRA 0x30", WRITE, WAIT_FOR_ALL, WRITE]).is_empty());
    }

    #[test]
    fn wide_results_count_and_reads_do_not() {
        for write in ["LDSM.16.MT88.4 R8, [R2]", "LDS.128 R8, [R2]", "SHFL.BFLY PT, R9, R2, 0x1, 0x1f", "CS2R R10, SRZ"]
        {
            assert_eq!(reported(&[PRODUCT, write]), [1], "{write}");
        }
        assert_eq!(reported(&[PRODUCT, "HGMMA.64x32x16.F32 R0, gdesc[UR8], RZ, !UPT"]), [1]);
        for other in ["STS [R8], R9", "ISETP.NE.AND P0, PT, R8, RZ, PT", "MOV R12, R8", "LDS.128 R4, [R8]", PRODUCT] {
            assert!(reported(&[PRODUCT, other]).is_empty(), "{other}");
        }
    }
}
