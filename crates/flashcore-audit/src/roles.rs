//! Finds the warp roles of a kernel in its SASS, and the loop that each runs in the steady state.

use std::collections::BTreeMap;
use std::ops::Range;

use flashcore_runtime::compile::Target;

use crate::control_flow::{branch_target, connected_to, loops};
use crate::instruction::Instruction;
use crate::pipes::{Pipe, cycles, tensor_work};

const BULK_LOADS: [&str; 2] = ["UTMALDG", "UBLKCP"];
const BULK_STORES: [&str; 3] = ["UTMASTG", "UTMAREDG", "UBLKRED"];
const SHARED_STORES: [&str; 2] = ["STS", "STSM"];
/// The pipes that one role's own instructions can fill.
pub(crate) const PIPES: [Pipe; 7] =
    [Pipe::Issue, Pipe::Uniform, Pipe::Lsu, Pipe::Xu, Pipe::Fma, Pipe::Alu, Pipe::Tensor];

/// What a set of warps does. A kernel without warp specialisation has only consumers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    /// Runs the matrix products.
    Consumer,
    /// Loads tiles from global memory.
    Producer,
    /// Widens or transposes tiles within shared memory.
    Converter,
    /// Stores tiles, or adds them to global memory.
    Writer,
}

impl std::fmt::Display for Role {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// One step of a role. It prints as a listing.
pub struct Loop<'a> {
    /// Whose it is.
    pub role: Role,
    /// The loops inside it that do work. Machine code does not give their trip counts, so each counts once.
    pub inner_loops: usize,
    pub(crate) instructions: Vec<&'a Instruction>,
}

impl Loop<'_> {
    /// Its instructions of each pipe.
    pub fn mix(&self) -> BTreeMap<Pipe, usize> {
        let mut counts = BTreeMap::new();
        for instruction in &self.instructions {
            *counts.entry(Pipe::of(instruction)).or_default() += 1;
        }
        counts
    }

    /// The cycles for which one warp's step occupies `pipe`.
    pub fn cycles(&self, pipe: Pipe, target: Target) -> f64 {
        self.instructions.iter().map(|instruction| cycles(instruction, pipe, target)).sum()
    }

    /// One warp's tensor-core FLOPs.
    pub(crate) fn flops(&self) -> f64 {
        self.instructions
            .iter()
            .filter(|instruction| instruction.multiplies())
            .map(|product| tensor_work(product).0)
            .sum()
    }

    pub(crate) fn uses_wgmma(&self) -> bool {
        self.instructions.iter().any(|instruction| instruction.is_wgmma())
    }

    /// Whether each lane moves data, as in a whole warpgroup. Otherwise one warp issues bulk copies.
    pub(crate) fn moves_data_by_lanes(&self) -> bool {
        // A warp that loads by TMA stores only the work tiles that it hands over.
        let loads_in_bulk = self.instructions.iter().any(|instruction| BULK_LOADS.contains(&instruction.mnemonic()));
        let moves = |instruction: &&&Instruction| {
            matches!(instruction.mnemonic(), "LDGSTS" | "STSM")
                || (instruction.opcode.starts_with("STS.128") && !loads_in_bulk)
        };
        self.instructions.iter().filter(moves).count() > 1
    }

    /// Its length, and the pipe that it loads most.
    pub fn summary(&self, target: Target) -> String {
        let load = |pipe: &Pipe| self.cycles(*pipe, target);
        let busiest = PIPES.into_iter().max_by(|a, b| load(a).total_cmp(&load(b))).unwrap_or(Pipe::Issue);
        let inner =
            if self.inner_loops > 0 { format!(" with {} inner loops", self.inner_loops) } else { String::new() };
        format!("{} {} instructions{inner}, {busiest} {:.0} cycles", self.role, self.instructions.len(), load(&busiest))
    }
}

impl std::fmt::Display for Loop<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.instructions.iter().try_for_each(|instruction| writeln!(f, "{instruction}"))
    }
}

fn holds(code: &[Instruction], mnemonics: &[&str]) -> bool {
    code.iter().any(|instruction| mnemonics.contains(&instruction.mnemonic()))
}

/// The role of warps that run `code` and no matrix product, if it moves any tile.
fn helper_role(code: &[Instruction]) -> Option<Role> {
    if holds(code, &BULK_STORES) {
        Some(Role::Writer)
    } else if holds(code, &BULK_LOADS) || holds(code, &["LDGSTS"]) {
        Some(Role::Producer)
    } else if holds(code, &SHARED_STORES) {
        Some(if holds(code, &["LDG"]) { Role::Producer } else { Role::Converter })
    } else {
        None
    }
}

/// The loop `body`, but for the parts that a branch can skip and that are not its work, such as masking.
fn step<'a>(code: &'a [Instruction], all_loops: &[Range<usize>], body: Range<usize>, role: Role) -> Loop<'a> {
    let is_work = |span: &Range<usize>| {
        let part = &code[span.clone()];
        match role {
            // Skipping the next copies only ends the loop.
            Role::Consumer => part.iter().any(Instruction::multiplies) || holds(part, &["LDGSTS"]),
            _ => helper_role(part).is_some(),
        }
    };
    let mut skipped: Vec<Range<usize>> = Vec::new();
    for branch in body.clone() {
        // A jump at the end of an arm that runs skips the other arm. At the end of one that is skipped, it skips nothing.
        if !code[branch].is_guarded && skipped.iter().any(|span| span.contains(&branch)) {
            continue;
        }
        let target = branch_target(code, branch).filter(|target| *target > branch && body.contains(target));
        skipped.extend(target.map(|target| branch + 1..target).filter(|span| !is_work(span)));
    }
    let is_run = |index: &usize| !skipped.iter().any(|span| span.contains(index));
    let inner = all_loops.iter().filter(|span| is_inside(span, &body) && is_work(span));
    Loop { role, inner_loops: inner.count(), instructions: body.filter(is_run).map(|index| &code[index]).collect() }
}

fn is_inside(inner: &Range<usize>, outer: &Range<usize>) -> bool {
    inner != outer && outer.start <= inner.start && inner.end <= outer.end
}

/// The tightest loop with a matrix product of each set of consumers that no path joins to another, the most work first.
fn consumer_loops<'a>(code: &'a [Instruction], all_loops: &[Range<usize>]) -> Vec<Loop<'a>> {
    let mut left = all_loops.to_vec();
    left.retain(|span| code[span.clone()].iter().any(Instruction::multiplies));
    let mut found = Vec::new();
    while let Some(tightest) = left.iter().min_by_key(|span| span.len()).cloned() {
        let is_joined = connected_to(code, |instruction| instruction.address == code[tightest.start].address);
        left.retain(|span| !is_joined[span.start]);
        found.push(step(code, all_loops, tightest, Role::Consumer));
    }
    found.sort_by(|a, b| b.flops().total_cmp(&a.flops()));
    found
}

/// The consumers' loops. Then, of each other role, the longest of the innermost loops that wait for a stage and move a
/// tile. No path joins those roles' code to a product.
pub(crate) fn steady_loops(code: &[Instruction]) -> Vec<Loop<'_>> {
    let all_loops = loops(code);
    let mut found = consumer_loops(code, &all_loops);
    let Some(heaviest) = found.first() else { return found };
    // Only warpgroups divide a step's products among them. Other kernels' loops are alternatives.
    if !heaviest.uses_wgmma() {
        found.truncate(1);
    }

    let is_consumers = connected_to(code, Instruction::multiplies);
    let role_of = |span: &Range<usize>| {
        let part = &code[span.clone()];
        let waits = holds(part, &["BAR"]) || part.iter().any(Instruction::waits_for_mbarrier);
        helper_role(part).filter(|_| waits && !is_consumers[span.start])
    };
    let staged: Vec<_> = all_loops.iter().filter_map(|span| Some((role_of(span)?, span))).collect();
    let mut longest = BTreeMap::new();
    for &(role, span) in staged.iter().filter(|(_, outer)| !staged.iter().any(|(_, inner)| is_inside(inner, outer))) {
        let known = longest.entry(role).or_insert(span);
        if span.len() > known.len() {
            *known = span;
        }
    }
    found.extend(longest.into_iter().map(|(role, span)| step(code, &all_loops, span.clone(), role)));
    found
}
