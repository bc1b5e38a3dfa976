//! Finds shared prefixes in host memory, and merges their results.

use std::ops::Range;

use flashcore_runtime::cpu::Scratch;
use flashcore_runtime::{Kernel, Result, Run, View};

use super::passes::{Between, Passes, least_pages, packed_queries};
use crate::cpu::{CpuInputs, HostBatch, PartialOutput, Sequence};
use crate::merge::add_row;
use crate::problem::{Call, Problem, Results};

/// Enough that uneven ones even out.
const MERGES_PER_THREAD: usize = 4;

pub(super) struct Sharing(pub Passes);

impl Kernel<Problem> for Sharing {
    unsafe fn run(&self, run: &Run, call: &Call, results: &Results) -> Result<()> {
        let problem = &call.problem;
        // SAFETY: this kernel's device is the host.
        let batch = &unsafe { CpuInputs::new(call) }?.batch;
        let bytes = Between::bytes(problem);
        let mut scratch = Scratch::try_new(bytes)?;
        let memory = scratch.arena().take::<u8>(bytes).as_mut_ptr();
        // SAFETY: the scratch is that large, and lives to the end of this function.
        let between = &unsafe { Between::new(run.device, problem, memory as usize) }?;
        let q = packed_queries(call);
        // SAFETY: the tables are in the scratch.
        let has_groups = unsafe { fill_tables(problem, batch, between, q.is_some()) };
        let Some(q) = q.filter(|_| has_groups) else {
            // SAFETY: the caller's promise, and the tables are filled.
            return unsafe { self.0.run_own(run, call, between, results) };
        };
        // SAFETY: as above.
        let own = &unsafe { self.0.run(run, call, q, between, results) }?;
        let parts =
            (MERGES_PER_THREAD * run.cpu().threads()).div_ceil(problem.sizes.sequences).min(problem.query_heads);
        run.cpu().for_each(problem.sizes.sequences * parts, |index| {
            let first_head = |part: usize| problem.query_heads * part / parts;
            let heads = first_head(index % parts)..first_head(index % parts + 1);
            // SAFETY: all is host memory, and checked sequences do not overlap, so no other task has these rows.
            unsafe { merge_sequence(problem, &batch.sequence(index / parts), heads, between, own) };
        });
        Ok(())
    }
}

/// # Safety
/// `table` is one of a [`Between`] in host memory, and nothing else uses it while the result lives.
unsafe fn entries<'a>(table: &View) -> &'a mut [i32] {
    // SAFETY: the caller's promise.
    unsafe { std::slice::from_raw_parts_mut(table.as_ptr().cast::<i32>().cast_mut(), table.shape()[0]) }
}

/// The first pages that two sequences share, among those wholly before their queries.
fn link(batch: &HostBatch, page_size: usize, pair: [&Sequence; 2]) -> usize {
    let earlier_keys = |sequence: &Sequence| {
        if sequence.queries.is_empty() { 0 } else { sequence.keys.len().saturating_sub(sequence.queries.len()) }
    };
    let pages = earlier_keys(pair[0]).min(earlier_keys(pair[1])) / page_size;
    (0..pages).take_while(|&slot| batch.page(pair[0].index, slot) == batch.page(pair[1].index, slot)).count()
}

/// Calls `visit` with each group's sequences and the pages of its prefix. A sequence on its own has none.
///
/// A link that is less than half of its neighbour is cut: reading its pages again costs less than the neighbour's
/// group would lose by keeping to them.
fn groups(links: &[i32], sequences: usize, least_pages: usize, mut visit: impl FnMut(Range<usize>, usize)) {
    let link = |at: usize| if (1..sequences).contains(&at) { links[at] as usize } else { 0 };
    let is_kept = |at: usize| link(at) >= least_pages && 2 * link(at) >= link(at - 1).max(link(at + 1));
    let mut first = 0;
    for end in (1..=sequences).filter(|&end| !is_kept(end)) {
        visit(first..end, (first + 1..end).map(link).min().unwrap_or(0));
        first = end;
    }
}

/// Returns whether there is any group of two or more.
///
/// # Safety
/// `between` is the problem's, in host memory.
unsafe fn fill_tables(problem: &Problem, batch: &HostBatch, between: &Between, may_share: bool) -> bool {
    let sequences = problem.sizes.sequences;
    let page_size = problem.storage.page_size.unwrap_or(1);
    let tables = [&between.links, &between.query_starts, &between.query_counts, &between.prefix_keys];
    // SAFETY: the caller's promise, and the four do not overlap.
    let [links, query_starts, query_counts, prefix_keys] = tables.map(|table| unsafe { entries(table) });
    links.fill(0);
    for index in (1..sequences).filter(|_| may_share) {
        links[index] = link(batch, page_size, [&batch.sequence(index - 1), &batch.sequence(index)]) as i32;
    }
    let mut has_groups = false;
    groups(links, sequences, least_pages(problem), |group, pages| {
        let start = packed_rows(problem, &batch.sequence(group.start)).start as i32;
        let end = packed_rows(problem, &batch.sequence(group.end - 1)).end as i32;
        query_starts[group.start] = start;
        query_starts[group.start + 1..=group.end].fill(end);
        query_counts[group.clone()].fill(0);
        query_counts[group.start] = if pages > 0 { end - start } else { 0 };
        prefix_keys[group].fill((pages * page_size) as i32);
        has_groups |= pages > 0;
    });
    has_groups
}

fn packed_rows(problem: &Problem, sequence: &Sequence) -> Range<usize> {
    let rows_before = sequence.query_batch * problem.sizes.query_rows;
    rows_before + sequence.queries.start..rows_before + sequence.queries.end
}

/// # Safety
/// Both passes have run in host memory, and no other thread is using the sequence's rows of these heads of `own`.
unsafe fn merge_sequence(
    problem: &Problem,
    sequence: &Sequence,
    heads: Range<usize>,
    between: &Between,
    own: &Results,
) {
    // SAFETY: the table has an entry for each sequence, and is no longer written.
    if unsafe { *between.prefix_keys.as_ptr().cast::<i32>().add(sequence.index) } == 0 {
        return;
    }
    let columns = problem.storage.value_dim;
    let mut scratch = Scratch::new(PartialOutput::len(columns) * size_of::<f64>() + columns * size_of::<f32>());
    let mut arena = scratch.arena();
    let mut total = PartialOutput(arena.take(PartialOutput::len(columns)));
    let spare = arena.take::<f32>(columns);
    for (row, packed_row) in sequence.queries.clone().zip(packed_rows(problem, sequence)) {
        for head in heads.clone() {
            let place = [sequence.query_batch, head, row];
            total.0.fill(0.0);
            // SAFETY: the caller's promise, and both results have this row.
            unsafe {
                add_row(&between.prefix, [0, head, packed_row], &mut total, spare);
                add_row(own, place, &mut total, spare);
                total.finish(None, own, place, spare);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn groups_of(links: &[i32]) -> Vec<(Range<usize>, usize)> {
        let mut found = Vec::new();
        groups(links, links.len(), 4, |group, pages| found.push((group, pages)));
        found
    }

    #[test]
    fn a_group_keeps_to_its_shortest_link_and_gives_way_to_a_much_longer_one() {
        assert_eq!(groups_of(&[0, 9, 8, 12]), [(0..4, 8)]);
        assert_eq!(groups_of(&[0, 40, 10, 40, 3]), [(0..2, 40), (2..4, 40), (4..5, 0)]);
        assert_eq!(groups_of(&[0]), [(0..1, 0)]);
    }
}
