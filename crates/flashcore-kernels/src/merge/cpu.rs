//! Merges a caller's results in host memory, in both passes. The CPU's own splits never come here.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use flashcore_runtime::cpu::{Cpu, Exponential, HostArray, HostRow, Isa, Simd, WithSimd, dot_rows, sum_rows};
use flashcore_runtime::{Candidate, Kernel, PORTABLE, Rank, Result, Run};

use super::call::{Merge, MergeCall};
use crate::cpu::{PartialOutput, SoftmaxStats};
use crate::problem::{Results, extents, offset};

/// A part whose weight is this many powers of two below the largest has none. That keeps every product normal.
const NEGLIGIBLE: u32 = 100;
/// A row's share takes about as long as this many of its values.
const VALUES_PER_WEIGHT: usize = 32;
/// The rows whose shares are found together, and the most values that a task needs for that.
const GROUP_ROWS: usize = 64;
const VALUES_PER_GROUP: usize = 32 << 10;

pub(super) fn candidate<'a>() -> Candidate<'a, Merge> {
    Candidate::on_cpu(PORTABLE.into(), Rank::PORTABLE, |cpu| Ok(MergeRows(cpu.isas()[0])))
}

struct MergeRows(Isa);

impl Kernel<Merge> for MergeRows {
    unsafe fn run(&self, run: &Run, call: &MergeCall, merged: &Results) -> Result<()> {
        // SAFETY: this kernel's device is the host, and the call was checked.
        unsafe { merge(run.cpu(), self.0, &[call.first, call.second], merged, None) };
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

/// Some neighbouring rows, and each part's share of each. A part that saw no key has none, and may hold anything.
struct Group {
    places: Vec<[usize; 3]>,
    shares: Vec<[f32; GROUP_ROWS]>,
    /// Each row's largest log-sum-exp, and the sum of its parts' weights against that.
    largest: [f32; GROUP_ROWS],
    sums: [f32; GROUP_ROWS],
}

impl Group {
    fn new(parts: usize) -> Self {
        let zeros = [0.0; GROUP_ROWS];
        Self { places: Vec::with_capacity(GROUP_ROWS), shares: vec![zeros; parts], largest: zeros, sums: zeros }
    }

    /// Takes up to [`GROUP_ROWS`] rows, which count through all batches and heads.
    ///
    /// # Safety
    /// The parts are host memory of this shape, which has these rows.
    #[inline(always)]
    unsafe fn load<S: Simd>(&mut self, simd: S, parts: &[Rows], [_, heads, rows, _]: [usize; 4], run: Range<usize>) {
        let [mut batch, mut head, mut row] = [run.start / rows / heads, run.start / rows % heads, run.start % rows];
        self.places.clear();
        for _ in run {
            self.places.push([batch, head, row]);
            [batch, head, row] = match (head + 1 < heads, row + 1 < rows) {
                (_, true) => [batch, head, row + 1],
                (true, false) => [batch, head + 1, 0],
                (false, false) => [batch + 1, 0, 0],
            };
        }
        self.largest.fill(f32::MIN);
        for (part, lses) in parts.iter().zip(&mut self.shares) {
            for (lse, &place) in lses.iter_mut().zip(&self.places) {
                // SAFETY: the caller's promise.
                *lse = unsafe { part.lse(place).get() };
            }
            for (lse, largest) in lses.iter_mut().zip(&mut self.largest) {
                // FlashAttention marks a row that saw no key by +∞.
                *lse = if *lse == f32::INFINITY { f32::NEG_INFINITY } else { *lse };
                *largest = largest.max(*lse);
            }
        }
        self.sums.fill(0.0);
        let exponential = Exponential::<NEGLIGIBLE>::new(LOG2_E);
        for shares in &mut self.shares {
            let bases = S::as_simd_f32s(&self.largest).0.iter().zip(S::as_mut_simd_f32s(&mut self.sums).0);
            for (share, (&largest, sum)) in S::as_mut_simd_f32s(shares).0.iter_mut().zip(bases) {
                [*share] = exponential.of_each(simd, [simd.sub_f32s(*share, largest)]);
                *sum = simd.add_f32s(*sum, *share);
            }
        }
        for shares in &mut self.shares {
            for (share, &sum) in shares.iter_mut().zip(&self.sums) {
                *share = if sum == 0.0 { 0.0 } else { *share / sum };
            }
        }
    }
}

/// Some rows of a merge or of its backward pass.
///
/// All are host memory of this shape, which has the rows. No other thread has those rows of what is written.
struct Task<'a> {
    parts: &'a [Rows],
    /// The result, or in the backward pass its gradient.
    merged: &'a Rows,
    /// Those of the parts, in the backward pass.
    gradients: Option<&'a [Rows]>,
    shape: [usize; 4],
    run: Range<usize>,
}

impl WithSimd for Task<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let mut group = Group::new(self.parts.len());
        let mut dots = vec![0.0; self.gradients.map_or(0, <[Rows]>::len)];
        for first in self.run.clone().step_by(GROUP_ROWS) {
            // SAFETY: the type's invariant.
            unsafe {
                group.load(simd, self.parts, self.shape, first..self.run.end.min(first + GROUP_ROWS));
                match self.gradients {
                    None => self.merge(simd, &group),
                    Some(gradients) => self.differentiate(simd, &group, gradients, &mut dots),
                }
            }
        }
    }
}

impl Task<'_> {
    #[inline(always)]
    unsafe fn merge<S: Simd>(&self, simd: S, group: &Group) {
        // SAFETY: the type's invariant.
        unsafe {
            for (row, &place) in group.places.iter().enumerate() {
                let terms = group.shares.iter().zip(self.parts).map(|(shares, part)| (shares[row], part.out(place)));
                sum_rows(simd, terms.filter(|&(share, _)| share != 0.0), self.merged.out(place), self.shape[3]);
            }
            for (row, &place) in group.places.iter().enumerate() {
                self.merged.lse(place).set(group.largest[row] + group.sums[row].ln());
            }
        }
    }

    /// With `share = e^(part's lse - lse)`, a part's `d_out` is `share · d_out`, and its `d_lse` is
    /// `share · (d_lse + d_out · (part's out - out))`.
    #[inline(always)]
    unsafe fn differentiate<S: Simd>(&self, simd: S, group: &Group, gradients: &[Rows], dots: &mut [f32]) {
        let columns = self.shape[3];
        for (row, &place) in group.places.iter().enumerate() {
            let d_out = self.merged.out(place);
            let mut merged_dot = 0.0;
            // SAFETY: the type's invariant.
            unsafe {
                for ((part, shares), dot) in self.parts.iter().zip(&group.shares).zip(&mut *dots) {
                    *dot = if shares[row] == 0.0 { 0.0 } else { dot_rows(simd, d_out, part.out(place), columns) };
                    merged_dot += shares[row] * *dot;
                }
                let d_lse = self.merged.lse(place).get();
                for ((gradient, shares), dot) in gradients.iter().zip(&group.shares).zip(&*dots) {
                    let share = shares[row];
                    sum_rows(simd, (share != 0.0).then_some((share, d_out)).into_iter(), gradient.out(place), columns);
                    gradient.lse(place).set(if share == 0.0 { 0.0 } else { share * (d_lse + (dot - merged_dot)) });
                }
            }
        }
    }
}

/// Fills `merged`. If there are `gradients`, it rather fills those, and `merged` is the gradient of the result.
///
/// # Safety
/// All are host memory of one shape, and what is filled is writable. There is a gradient for each part, or none.
pub(super) unsafe fn merge(cpu: &Cpu, isa: Isa, parts: &[Results], merged: &Results, gradients: Option<&[Results]>) {
    let shape @ [batches, heads, rows, columns] = extents(&merged.out);
    let rows_of = |all: &[Results]| Vec::from_iter(all.iter().map(Rows::of));
    let (parts, merged, gradients) = (&rows_of(parts), &Rows::of(merged), gradients.map(rows_of));
    let passes = if gradients.is_some() { 2 } else { 1 };
    let values_each = passes * parts.len() * (columns + VALUES_PER_WEIGHT);
    // A task has whole groups, unless a few rows are already worth one.
    let unit = GROUP_ROWS.min(VALUES_PER_GROUP.div_ceil(values_each.max(1)));
    let all_rows = batches * heads * rows;
    cpu.for_each_run(all_rows.div_ceil(unit), unit * values_each, |units| {
        let run = units.start * unit..all_rows.min(units.end * unit);
        isa.run(Task { parts, merged, gradients: gradients.as_deref(), shape, run });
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
