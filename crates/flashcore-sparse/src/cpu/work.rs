//! One product in host memory, and who computes it.

use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use flashcore_runtime::Result;
use flashcore_runtime::cpu::Cpu;

use super::weights::Weights;
use crate::call::Operands;
use crate::schedule::{Job, Schedule};

/// Enough that a thread which falls behind holds up the others only briefly.
const TASKS_PER_THREAD: usize = 8;

/// The factor that may be sparse or quantized is on side 0.
pub(super) struct Work<'a> {
    pub operands: Operands<'a>,
    pub schedule: &'a Schedule,
    /// For a gate: a second product of the same shape and right factor, which multiplies the activated first.
    pub gated: Option<Operands<'a>>,
    /// The left factor of each of the two, if it is quantized. Their own views of it are then not to be read.
    pub weights: [Option<Weights<'a>>; 2],
    /// The line of the right factor for each column of the output. Each has been checked.
    pub gather: Option<&'a [i32]>,
    /// Whether the whole call's output is too large for the caches, so that its stores should bypass them.
    pub streams_output: bool,
}

impl<'a> Work<'a> {
    /// A product with no gate or quantized factor, for a kernel that reads no schedule.
    pub fn unscheduled(operands: Operands<'a>) -> Self {
        static WHOLE: Schedule = Schedule::WHOLE;
        Self { operands, schedule: &WHOLE, gated: None, weights: [None, None], gather: None, streams_output: false }
    }

    /// The rows and columns of a job that lie inside the output.
    #[inline]
    pub fn size_of(&self, job: &Job) -> [usize; 2] {
        let sides = &self.operands.product.sides;
        [0, 1].map(|at| sides[at].extent.min(sides[at].outer - job.place[at] * sides[at].extent))
    }

    /// The place in the output of one of a job's elements.
    #[inline]
    pub fn output_place(&self, batch: usize, job: &Job, within: [usize; 2]) -> [usize; 4] {
        let product = &self.operands.product;
        let corner = |side: usize| if product.sampled { 0 } else { job.place[side] * product.sides[side].extent };
        [batch, job.plane, corner(0) + within[0], corner(1) + within[1]]
    }

    /// The right factor's line for a column of the output.
    #[inline]
    pub fn right_line(&self, column: usize) -> usize {
        self.gather.map_or(column, |lines| lines[column] as usize)
    }
}

/// A CPU's threads, or the calling thread alone.
#[derive(Clone, Copy)]
pub(super) struct Threads<'a>(pub Option<&'a Cpu>);

impl Threads<'_> {
    pub fn for_each(self, count: usize, task: impl Fn(usize) + Sync) {
        match self.0 {
            Some(cpu) => cpu.for_each(count, task),
            None => (0..count).for_each(task),
        }
    }

    /// As [`Self::for_each`], for tasks that may fail. It returns one of their errors.
    pub fn try_for_each(self, count: usize, task: impl Fn(usize) -> Result<()> + Sync) -> Result<()> {
        let outcome = Mutex::new(Ok(()));
        self.for_each(count, |at| {
            if let Err(error) = task(at) {
                *outcome.lock().unwrap_or_else(PoisonError::into_inner) = Err(error);
            }
        });
        outcome.into_inner().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn count(self) -> usize {
        self.0.map_or(1, Cpu::threads)
    }

    /// Whether the output is far larger than their L2 caches, and is not read first.
    pub fn streams_output(self, operands: &Operands) -> bool {
        const BYTES_PER_THREAD: usize = 1 << 20;
        const LEAST_BYTES: usize = 4 << 20;
        let bytes = operands
            .out
            .shape()
            .iter()
            .fold(operands.product.out.size(), |bytes, &length| bytes.saturating_mul(length));
        !operands.product.reads_output && bytes >= LEAST_BYTES.max(self.count() * BYTES_PER_THREAD)
    }

    /// How many tasks to make of this many multiply-adds of vectors.
    pub fn tasks_for(self, vector_steps: usize) -> usize {
        // About two microseconds, which is what it takes to hand a task to another thread.
        const LEAST_TASK: usize = 8192;
        match self.0.map(Cpu::threads) {
            None | Some(1) => 1,
            Some(threads) => (vector_steps / LEAST_TASK).clamp(1, TASKS_PER_THREAD * threads),
        }
    }
}

/// One of `shares` runs of `0..count` that take about as long. `work_before` never decreases.
pub(super) fn share_of(
    count: usize,
    share: usize,
    shares: usize,
    work_before: impl Fn(usize) -> usize,
) -> Range<usize> {
    let boundary = |share: usize| {
        if share == shares {
            return count;
        }
        let wanted = work_before(count) as u128 * share as u128 / shares as u128;
        let mut range = 0..count;
        while !range.is_empty() {
            let middle = range.start + range.len() / 2;
            if (work_before(middle) as u128) < wanted {
                range.start = middle + 1;
            } else {
                range.end = middle;
            }
        }
        range.start
    };
    boundary(share)..boundary(share + 1)
}

/// `range` in runs of `length`, of which the last may be shorter.
#[inline]
pub(super) fn runs(range: Range<usize>, length: usize) -> impl Iterator<Item = Range<usize>> {
    let mut start = range.start;
    std::iter::from_fn(move || {
        let run = start..range.end.min(start + length);
        start = run.end;
        (!run.is_empty()).then_some(run)
    })
}
