//! CSR times CSR with a dense result, by Gustavson's method: each entry of a row scales a row of the right factor into
//! that row's sums.

use std::ops::Range;

use flashcore_runtime::cpu::{Cpu, Isa, Scratch, Stored};
use flashcore_runtime::{Kernel, Result, Run, with_stored};

use super::sparse::{CHUNK, Csr};
use crate::call::{Call, Operands};
use crate::cpu::epilogue::{Buffers, Store, Sums};
use crate::cpu::work::{Threads, Work, runs, share_of};
use crate::definition::offset;
use crate::index_list::IndexList;
use crate::problem::Problem;
use crate::product::Product;
use crate::schedule::Schedule;

/// Adding a term takes about as long as this many multiply-adds of vectors.
const TERM_STEPS: usize = 4;

/// Whether both factors are sparse, with blocks of 1×1.
pub(in crate::cpu) fn is_scattered_pair(product: &Product) -> bool {
    product.depth == 1 && product.sides.iter().all(|side| side.blocked && side.extent == 1)
}

/// The kernel of a plan, which lists no pairs.
pub(in crate::cpu) struct SpGemm {
    isa: Isa,
    /// The rows of each factor.
    rows: [Schedule; 2],
}

impl SpGemm {
    /// The problem [is a scattered pair](is_scattered_pair).
    pub fn new(problem: &Problem, isa: Isa, cpu: &Cpu) -> Result<Self> {
        let [a, b] = problem.blocks.each_ref().map(|blocks| blocks.as_ref().expect("both factors are sparse"));
        let left = Schedule::along(&a.pattern, a.outer_axis, Some(cpu))?;
        Ok(Self { isa, rows: [left, Schedule::along(&b.pattern, 1 - b.outer_axis, Some(cpu))?] })
    }
}

impl Kernel<Problem> for SpGemm {
    unsafe fn run(&self, run: &Run, _: &Call, operands: &Operands) -> Result<()> {
        let factors = self.rows.each_ref().map(Csr::of);
        // SAFETY: this kernel's device is the host, and the rows were made from the operands' patterns.
        unsafe { multiply(self.isa, &Work::unscheduled(*operands), Threads(Some(run.cpu())), factors) };
        Ok(())
    }
}

/// # Safety
/// The operands are host memory. `factors` has the rows of each, with checked places and an entry for each plane.
pub(super) unsafe fn multiply(isa: Isa, work: &Work, threads: Threads, [left, right]: [Csr; 2]) {
    let Operands { product, factors, .. } = &work.operands;
    if product.is_empty() {
        return;
    }
    let [rows, columns] = product.sides.map(|side| side.outer);
    let entry_steps = TERM_STEPS * (1 + right.places.len() / product.inner.max(1));
    let row_steps = TERM_STEPS * columns.div_ceil(isa.lanes());
    let batch_steps = left.places.len() * entry_steps + rows * row_steps;
    let steps_before =
        |row: usize| row / rows * batch_steps + left.starts.get(row % rows) * entry_steps + row % rows * row_steps;
    let count = product.batches * rows;
    let tasks = threads.tasks_for(steps_before(count)).min(count);
    threads.for_each(tasks, |task| {
        let mut scratch = Scratch::new((columns + CHUNK) * size_of::<f32>() + Buffers::BYTES);
        let mut arena = scratch.arena();
        let sums = arena.take::<f32>(columns);
        let buffer = arena.take::<f32>(CHUNK);
        let mut buffers = Buffers::new(&mut arena);
        for at in share_of(count, task, tasks, steps_before) {
            let (batch, row) = (at / rows, at % rows);
            sums.fill(0.0);
            for entries in runs(left.row(row), CHUNK) {
                // SAFETY: the caller's promise.
                let values = unsafe { left.values((&factors[0], product.float), batch, entries.clone(), buffer) };
                with_stored!(product.float, T => {
                    let first = factors[1].as_ptr().cast::<T>().wrapping_add(offset(&factors[1], [batch, 0, 0, 0]));
                    let right_values = (first, factors[1].strides()[1]);
                    for (entry, &value) in entries.zip(values) {
                        // SAFETY: the caller's promise.
                        unsafe { add_row(right, right.row(left.places.get(entry)), right_values, value, sums) };
                    }
                });
            }
            let sums = Sums { values: [sums, &[]], strides: [columns, 1], size: [1, columns] };
            isa.run(Store { work, corner: [batch, 0, row, 0], sums, buffers: &mut buffers });
        }
    });
}

/// # Safety
/// `first` reaches the value of each of the matrix's entries, at its number times `stride`.
#[inline(always)]
unsafe fn add_row<T: Stored>(
    csr: Csr,
    entries: Range<usize>,
    (first, stride): (*const T, usize),
    factor: f32,
    sums: &mut [f32],
) {
    let mut add = |entry: usize, place: usize| {
        let number = csr.numbers.map_or(entry, |numbers| numbers[entry] as usize);
        // SAFETY: the caller's promise.
        sums[place] += factor * unsafe { first.add(number * stride).read() }.widen();
    };
    match csr.places {
        IndexList::I32(places) => {
            entries.clone().zip(&places[entries]).for_each(|(at, &place)| add(at, place as usize))
        }
        IndexList::I64(places) => {
            entries.clone().zip(&places[entries]).for_each(|(at, &place)| add(at, place as usize))
        }
    }
}
