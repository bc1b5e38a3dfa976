//! Cuts a grouped product into dense ones, each for one thread. A group's weights are the left factor, so they are
//! read once and where they lie, and its tokens are packed, which is where they are gathered.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use flashcore_runtime::cpu::{Cpu, HostArray, Scratch};
use flashcore_runtime::{Result, View};

use super::weights::Weights;
use super::work::{Threads, Work, runs};
use crate::call::{Fault, Operands};
use crate::definition::{indices, offset};
use crate::product::Product;
use crate::schedule::Schedule;

/// Each part packs its tokens again, which this many rows of weights make up for. A few tokens need fewer, and a part
/// that would be over half of a thread's share gets fewer.
const LEAST_PART_ROWS: usize = 128;
/// For the same reason, threads get fewer tasks than in other products.
const MOST_TASKS_PER_THREAD: usize = 4;
/// Parts start at multiples of this many rows, and so on cache lines of the output.
const ROW_UNIT: usize = 32;
/// A group of fewer tokens takes as long as this many, since it waits for its weights.
const FREE_TOKENS: usize = 8;
/// More tokens than this are cut into parts, whose packed copies then stay near.
const MOST_PART_TOKENS: usize = 576;

/// One thread's product: some rows of the left factor by some of one group's tokens.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Part {
    group: usize,
    rows: [usize; 2],
    tokens: [usize; 2],
}

impl Part {
    fn cost(&self) -> usize {
        (self.rows[1] - self.rows[0]) * (self.tokens[1] - self.tokens[0]).max(FREE_TOKENS)
    }
}

/// Checks the groups, and has the threads call `multiply` for each part of them. Row groups are swapped.
///
/// # Safety
/// The operands are host memory.
pub(super) unsafe fn for_each_part(
    operands: &Operands,
    cpu: &Cpu,
    multiply: impl Fn(&Work) -> Result<()> + Sync,
) -> Result<()> {
    let product = &operands.product;
    // SAFETY: the caller's promise, and the call checked that these are lists.
    let [ends, gather] = [operands.offsets, operands.gather].map(|list| list.map(|list| unsafe { indices(&list) }));
    let ends = ends.unwrap_or_default();
    let tokens = if product.has_row_groups() { product.sides[1].outer } else { product.inner };
    let used = check_ends(ends, tokens)?;
    if let Some(gather) = gather {
        check_gather(&gather[..used], operands.factors[1].shape()[2])?;
    }
    if operands.out.is_empty() {
        return Ok(());
    }
    if product.has_row_groups() {
        let unused = tokens - used;
        let tasks = Threads(Some(cpu)).tasks_for(unused.saturating_mul(operands.out.shape()[2]) / 4).min(unused);
        cpu.for_each(tasks, |task| {
            let [start, end] = [task, task + 1].map(|task| used + unused * task / tasks);
            // SAFETY: the caller's promise, and no other task has these columns.
            unsafe { clear_columns(&operands.out, start..end) };
        });
    }

    let mut count = 0;
    list_parts(product, ends, cpu, |_| count += 1);
    let mut scratch = Scratch::try_new(count * size_of::<Part>())?;
    let parts = scratch.arena().take::<Part>(count);
    let mut slots = parts.iter_mut();
    list_parts(product, ends, cpu, |part| *slots.next().expect("they were counted") = part);
    parts.sort_unstable_by_key(|part| (std::cmp::Reverse(part.cost()), part.group, part.rows));

    let threads = Threads(Some(cpu));
    let streams_output = threads.streams_output(operands);
    threads.try_for_each(count, |at| multiply(&work_of(operands, gather, streams_output, parts[at])?))
}

/// Returns the end of the last group.
fn check_ends(ends: &[i32], tokens: usize) -> Result<usize> {
    let mut start = 0;
    for (group, &end) in ends.iter().enumerate() {
        if end < start || end as usize > tokens {
            return Err(Fault::Offsets.error(format!("{end} after {start} at {group}, for a length of {tokens}")));
        }
        start = end;
    }
    Ok(start as usize)
}

fn check_gather(gather: &[i32], rows: usize) -> Result<()> {
    match gather.iter().position(|&row| row < 0 || row as usize >= rows) {
        Some(at) => Err(Fault::Gather.error(format!("{} at {at}, for {rows} rows", gather[at]))),
        None => Ok(()),
    }
}

/// # Safety
/// `out` is writable host memory that has these columns.
unsafe fn clear_columns(out: &View, columns: Range<usize>) {
    const ZEROS: [f32; 256] = [0.0; 256];
    for column in columns {
        for rows in runs(0..out.shape()[2], ZEROS.len()) {
            let first = offset(out, [0, 0, rows.start, column]);
            // SAFETY: the caller's promise.
            unsafe { HostArray::of(out).write(first, out.strides()[2], &ZEROS[..rows.len()]) };
        }
    }
}

fn list_parts(product: &Product, ends: &[i32], cpu: &Cpu, mut visit: impl FnMut(Part)) {
    let rows = product.sides[0].outer;
    let groups = || {
        let starts = [0].iter().chain(ends);
        let groups = starts.zip(ends).map(|(&start, &end)| start as usize..end as usize).enumerate();
        // An empty range of k still has an output, of zeros.
        groups.filter(|(_, tokens)| !tokens.is_empty() || !product.has_row_groups())
    };
    let weight = |tokens: &Range<usize>| tokens.len().max(FREE_TOKENS);
    let total: usize = groups().map(|(_, tokens)| weight(&tokens)).sum();
    let other_axis = if product.has_row_groups() { product.inner } else { product.sides[1].outer };
    let vector_steps = total.saturating_mul(rows).saturating_mul(other_axis) / 16;
    let tasks = Threads(Some(cpu)).tasks_for(vector_steps).min(MOST_TASKS_PER_THREAD * cpu.threads());
    for (group, tokens) in groups() {
        let token_parts = if product.has_row_groups() { tokens.len().div_ceil(MOST_PART_TOKENS) } else { 1 };
        let part_tokens = tokens.len().div_ceil(token_parts).next_multiple_of(48);
        let row_parts = (tasks * weight(&tokens)).div_ceil(total * token_parts);
        let would_hold_up = 2 * cpu.threads() * weight(&tokens) * LEAST_PART_ROWS > total * token_parts * rows;
        let least_rows = if tokens.len() <= FREE_TOKENS || would_hold_up { ROW_UNIT } else { LEAST_PART_ROWS };
        let part_rows = rows.div_ceil(row_parts).max(least_rows).next_multiple_of(ROW_UNIT);
        for part in 0..token_parts {
            let tokens = [part, part + 1].map(|part| tokens.end.min(tokens.start + part * part_tokens));
            for rows in runs(0..rows, part_rows) {
                visit(Part { group, rows: [rows.start, rows.end], tokens });
            }
        }
    }
}

fn work_of<'a>(all: &Operands<'a>, gather: Option<&'a [i32]>, streams_output: bool, part: Part) -> Result<Work<'a>> {
    let rows = part.rows[0]..part.rows[1];
    let tokens = part.tokens[0]..part.tokens[1];
    // An axis that all groups share has only one place.
    let of_group =
        |view: View<'a>| if view.shape()[0] > 1 { view.narrow(0, part.group..part.group + 1) } else { Ok(view) };
    let mut operands = Operands { out: of_group(all.out)?.narrow(2, rows.clone())?, ..*all };
    let product = &mut operands.product;
    product.batches = 1;
    product.sides[0] = product.sides[0].with_outer(rows.len());
    let mut work_gather = None;
    if product.has_row_groups() {
        product.sides[1] = product.sides[1].with_outer(tokens.len());
        operands.out = operands.out.narrow(3, tokens.clone())?;
        match gather {
            Some(gather) => work_gather = Some(&gather[tokens]),
            None => operands.factors[1] = all.factors[1].narrow(2, tokens)?,
        }
    } else {
        product.inner = tokens.len();
        product.depth = tokens.len();
        operands.factors = [all.factors[0].narrow(3, tokens.clone())?, all.factors[1].narrow(3, tokens)?];
    }

    let with_rows = |skipped: usize| -> Result<Operands<'a>> {
        let rows = skipped + rows.start..skipped + rows.end;
        let mut narrowed = operands;
        if all.scales.is_none() {
            narrowed.factors[0] = of_group(operands.factors[0])?.narrow(2, rows.clone())?;
        }
        if let Some(bias) = operands.bias {
            let bias = of_group(bias)?;
            narrowed.bias = Some(if bias.shape()[2] > 1 { bias.narrow(2, rows)? } else { bias });
        }
        Ok(narrowed)
    };
    let gated = if all.product.is_gated() { Some(with_rows(all.product.sides[0].outer)?) } else { None };
    let mut weights = Weights::of(all);
    if let Some(Weights { codes, scales, .. }) = &mut weights {
        *codes = of_group(*codes)?;
        scales.blocks = of_group(scales.blocks)?;
        scales.global = scales.global.map(of_group).transpose()?;
    }
    let first_rows = [rows.start, rows.start + all.product.sides[0].outer];
    let weights = first_rows.map(|first_row| weights.map(|weights| Weights { first_row, ..weights }));
    static WHOLE: Schedule = Schedule::WHOLE;
    Ok(Work { operands: with_rows(0)?, schedule: &WHOLE, gated, weights, gather: work_gather, streams_output })
}
