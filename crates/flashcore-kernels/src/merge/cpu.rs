//! Merges a caller's results in host memory, in both passes. The CPU's own splits never come here.

use std::ops::Range;

use flashcore_runtime::cpu::{Cpu, HostArray, HostRow, Isa};
use flashcore_runtime::{Candidate, Kernel, PORTABLE, Rank, Result, Run};

use super::call::{Merge, MergeCall};
use crate::cpu::{PartialOutput, SoftmaxStats};
use crate::problem::{Results, extents, offset};

/// A part that is this far below the largest, in natural logits, has no weight. That keeps every product normal.
const NEGLIGIBLE: f32 = 70.0;
/// A row's exponential takes about as long as this many of its values.
const VALUES_PER_WEIGHT: usize = 64;

pub(super) fn candidate<'a>() -> Candidate<'a, Merge> {
    Candidate::on_cpu(PORTABLE.into(), Rank::PORTABLE, |cpu| Ok(MergeRows(cpu.isas()[0])))
}

struct MergeRows(Isa);

impl Kernel<Merge> for MergeRows {
    unsafe fn run(&self, run: &Run, call: &MergeCall, merged: &Results) -> Result<()> {
        // SAFETY: this kernel's device is the host, and the call was checked.
        unsafe { merge(run.cpu(), self.0, &[call.first, call.second], merged) };
        Ok(())
    }
}

/// The rows of an `out` and its `lse`, or of their gradients.
struct Rows {
    firsts: [HostRow; 2],
    strides: [[usize; 3]; 2],
}

impl Rows {
    fn of(results: &Results) -> Self {
        let views = [results.out, results.lse.expect("what is merged has a log-sum-exp")];
        Self {
            firsts: views.map(|view| HostRow::of(&view)),
            strides: views.map(|view| [0, 1, 2].map(|axis| view.strides()[axis])),
        }
    }

    #[inline(always)]
    fn at(&self, tensor: usize, [batch, head, row]: [usize; 3]) -> HostRow {
        let strides = self.strides[tensor];
        self.firsts[tensor].skip(batch * strides[0] + head * strides[1] + row * strides[2])
    }

    #[inline(always)]
    fn out(&self, place: [usize; 3]) -> HostRow {
        self.at(0, place)
    }

    #[inline(always)]
    fn lse(&self, place: [usize; 3]) -> HostRow {
        self.at(1, place)
    }
}

/// The places of some rows, with no division for each.
fn places(run: Range<usize>, heads: usize, rows: usize) -> impl Iterator<Item = [usize; 3]> {
    let first = (!run.is_empty()).then(|| [run.start / rows / heads, run.start / rows % heads, run.start % rows]);
    let next = move |&[batch, head, row]: &[usize; 3]| match (head + 1 < heads, row + 1 < rows) {
        (_, true) => Some([batch, head, row + 1]),
        (true, false) => Some([batch, head + 1, 0]),
        (false, false) => Some([batch + 1, 0, 0]),
    };
    std::iter::successors(first, next).take(run.len())
}

/// Lists the parts of a row that saw a key, each after its share of the row, and returns the row's log-sum-exp.
///
/// # Safety
/// The parts are host memory that has this row.
#[inline(always)]
unsafe fn find_shares<T>(
    parts: &[Rows],
    place: [usize; 3],
    shares: &mut Vec<(f32, T)>,
    name: impl Fn(usize) -> T,
) -> f32 {
    shares.clear();
    let mut largest = f32::NEG_INFINITY;
    for (index, part) in parts.iter().enumerate() {
        // SAFETY: the caller's promise.
        let lse = unsafe { part.lse(place).get() };
        // FlashAttention marks a row that saw no key by +∞.
        if !lse.is_infinite() {
            largest = largest.max(lse);
            shares.push((lse, name(index)));
        }
    }
    let mut sum = 0.0;
    for (share, _) in shares.iter_mut() {
        let distance = largest - *share;
        *share = if distance > NEGLIGIBLE { 0.0 } else { (-distance).exp() };
        sum += *share;
    }
    for (share, _) in shares.iter_mut() {
        *share /= sum;
    }
    largest + sum.ln()
}

/// # Safety
/// All are host memory of one shape, and `merged` is writable.
pub(super) unsafe fn merge(cpu: &Cpu, isa: Isa, parts: &[Results], merged: &Results) {
    let [batches, heads, rows, columns] = extents(&merged.out);
    let parts = Vec::from_iter(parts.iter().map(Rows::of));
    let merged = Rows::of(merged);
    cpu.for_each_run(batches * heads * rows, parts.len() * (columns + VALUES_PER_WEIGHT), |run| {
        let mut terms = Vec::with_capacity(parts.len());
        for place in places(run, heads, rows) {
            // SAFETY: the caller's promise, and no other task has this row.
            unsafe {
                let lse = find_shares(&parts, place, &mut terms, |part| parts[part].out(place));
                isa.sum_rows(&terms, merged.out(place), columns);
                merged.lse(place).set(lse);
            }
        }
    });
}

/// With `share = e^(part's lse - lse)`, a part's `d_out` is `share · d_out`, and its `d_lse` is
/// `share · (d_lse + d_out · (part's out - out))`.
///
/// # Safety
/// All are host memory of one shape, and `gradients` are writable and as many as the parts.
pub(super) unsafe fn merge_backward(cpu: &Cpu, isa: Isa, parts: &[Results], upstream: &Results, gradients: &[Results]) {
    let [batches, heads, rows, columns] = extents(&upstream.out);
    let [parts, gradients] = [parts, gradients].map(|all| Vec::from_iter(all.iter().map(Rows::of)));
    let upstream = Rows::of(upstream);
    cpu.for_each_run(batches * heads * rows, 2 * parts.len() * (columns + VALUES_PER_WEIGHT), |run| {
        // Each has its part, and the dot product of that with `d_out`.
        let mut shares: Vec<(f32, (usize, f32))> = Vec::with_capacity(parts.len());
        for place in places(run, heads, rows) {
            let d_out = upstream.out(place);
            // SAFETY: the caller's promise, and no other task has this row.
            unsafe {
                let dot = |part: usize| (part, isa.dot_rows(d_out, parts[part].out(place), columns));
                find_shares(&parts, place, &mut shares, dot);
                let merged_dot: f32 = shares.iter().map(|(share, (_, dot))| share * dot).sum();
                let d_lse = upstream.lse(place).get();
                let mut seeing = shares.iter().peekable();
                for (index, gradient) in gradients.iter().enumerate() {
                    if let Some(&(share, (_, dot))) = seeing.next_if(|(_, (part, _))| *part == index) {
                        isa.sum_rows(&[(share, d_out)], gradient.out(place), columns);
                        gradient.lse(place).set(share * (d_lse + (dot - merged_dot)));
                    } else {
                        isa.sum_rows(&[], gradient.out(place), columns);
                        gradient.lse(place).set(0.0);
                    }
                }
            }
        }
    });
}

/// # Safety
/// `part` is host memory that has this row, of as many columns as `spare`.
pub(crate) unsafe fn add_row(part: &Results, place: [usize; 3], partial: &mut PartialOutput, spare: &mut [f32]) {
    let [batch, head, row] = place;
    let Results { out, lse: Some(lse) } = part else { return };
    // SAFETY: the caller's promise.
    unsafe {
        HostArray::of(out).read(offset(out, batch, head, row), out.strides()[3], spare);
        partial.add(SoftmaxStats::of_logit(HostArray::of(lse).get(offset(lse, batch, head, row))), spare);
    }
}
