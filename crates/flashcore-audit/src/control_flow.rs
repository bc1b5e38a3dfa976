//! The paths through a kernel's SASS, and its loops.

use std::ops::Range;

use crate::instruction::Instruction;

/// The indices of the instructions that may follow the one at `index`.
pub fn successors(code: &[Instruction], index: usize) -> Vec<usize> {
    let instruction = &code[index];
    let mut next = Vec::new();
    match instruction.mnemonic() {
        "BRA" | "CALL" => {
            let target = instruction.immediate();
            next.extend(target.and_then(|target| code.binary_search_by_key(&target, |other| other.address).ok()));
        }
        // The listing lacks the table of an indirect branch. Any case of a switch follows a jump.
        "BRX" | "JMX" => next.extend((1..code.len()).filter(|&other| !code[other - 1].falls_through())),
        _ => {}
    }
    if instruction.falls_through() && index + 1 < code.len() {
        next.push(index + 1);
    }
    next
}

/// For each instruction, whether a path leads to it from one that `is_seed`, or from it to such a one.
pub fn connected_to(code: &[Instruction], is_seed: impl Fn(&Instruction) -> bool) -> Vec<bool> {
    let forward: Vec<Vec<usize>> = (0..code.len()).map(|index| successors(code, index)).collect();
    let mut backward = vec![Vec::new(); code.len()];
    for (index, targets) in forward.iter().enumerate() {
        for &target in targets {
            backward[target].push(index);
        }
    }
    let reach = |edges: &[Vec<usize>]| {
        let mut is_reached = vec![false; code.len()];
        let mut due = Vec::from_iter((0..code.len()).filter(|&index| is_seed(&code[index])));
        while let Some(index) = due.pop() {
            if !std::mem::replace(&mut is_reached[index], true) {
                due.extend(&edges[index]);
            }
        }
        is_reached
    };
    reach(&forward).into_iter().zip(reach(&backward)).map(|(after, before)| after || before).collect()
}

/// The index of the instruction that the one at `index` branches to.
pub fn branch_target(code: &[Instruction], index: usize) -> Option<usize> {
    code.binary_search_by_key(&code[index].target()?, |other| other.address).ok()
}

/// The indices from the target of each backward branch to the branch.
pub fn loops(code: &[Instruction]) -> Vec<Range<usize>> {
    // In a kernel that waits on mbarriers, what follows the last exit are retries, which jump back without being loops.
    let has_mbarriers = code.iter().any(|instruction| instruction.mnemonic() == "SYNCS");
    let last_exit = code.iter().rposition(|instruction| instruction.mnemonic() == "EXIT");
    let is_retry = |index: usize| {
        let follows_wait = code[index.saturating_sub(2)..index].iter().any(Instruction::waits_for_mbarrier);
        has_mbarriers && last_exit.is_some_and(|exit| index > exit) && follows_wait
    };
    let branches = (0..code.len()).filter(|&index| !is_retry(index));
    branches.filter_map(|index| Some(branch_target(code, index)?..index + 1)).filter(|span| span.len() > 1).collect()
}
