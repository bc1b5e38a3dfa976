//! A schedule as the device holds it. All plans of a pattern share one copy, whatever their sizes.

use std::any::Any;
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use flashcore_runtime::Result;
use flashcore_runtime::check::try_with_capacity;
use flashcore_runtime::cuda::{Allocation, Gpu};

use super::job_lengths::{JobLengths, SplitK};
use super::row_windows::RowWindows;
use crate::schedule::{Job, Schedule};

/// As `params.cuh` has it.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct DeviceJob {
    first_step: u32,
    end_step: u32,
    place: [u32; 2],
    plane: u32,
    /// Where a part of a split job leaves its sums, or -1.
    part: i32,
}

impl DeviceJob {
    fn new(job: &Job, steps: Range<usize>, part: Option<usize>) -> Self {
        Self {
            first_step: steps.start as u32,
            end_step: steps.end as u32,
            place: job.place.map(|at| at as u32),
            plane: job.plane as u32,
            part: part.map_or(-1, |part| part as i32),
        }
    }
}

/// Jobs in device memory.
pub(super) struct JobList {
    pub memory: Allocation,
    pub count: usize,
}

/// Jobs that split-K has cut, the longest first.
pub(super) struct Jobs {
    pub parts: JobList,
    /// The jobs that were cut, with the range of their parts in place of their steps, and how many parts they have.
    pub cut: JobList,
    pub cut_parts: usize,
}

pub(super) struct Steps(pub Allocation);

/// What a kernel's jobs come from.
pub(super) struct Listing<'a> {
    pub gpu: &'a Arc<Gpu>,
    pub schedule: &'a Schedule,
    pub windows: Option<&'a RowWindows>,
}

impl Listing<'_> {
    fn shared<T: Any + Send + Sync>(&self, detail: usize, make: impl FnOnce() -> Result<T>) -> Result<Arc<T>> {
        let Some((pattern, which)) = self.schedule.origin() else { return make().map(Arc::new) };
        let window = self.windows.map_or(0, |windows| windows.block_rows);
        pattern.memo().get_or_make([self.gpu.ordinal, which, window, detail], make)
    }

    pub fn steps(&self) -> Result<Arc<Steps>> {
        self.shared(0, || {
            if let Some(windows) = self.windows {
                return Allocation::from_slice(self.gpu, &windows.records).map(Steps);
            }
            let count = self.schedule.starts().map_or(0, |_| self.schedule.step_count());
            let sides = self.schedule.steps();
            let mut steps = try_with_capacity(count)?;
            steps.extend((0..count).map(|step| sides.map(|side| side.get(step) as u32)));
            Allocation::from_slice(self.gpu, &steps).map(Steps)
        })
    }

    pub fn jobs(&self, split_k: Option<SplitK>) -> Result<Arc<Jobs>> {
        let split_k = split_k.unwrap_or(SplitK::NONE);
        self.shared(split_k.key(), || match self.windows {
            Some(windows) => self.cut(|| windows.jobs(), split_k),
            None => self.cut(|| self.schedule.jobs(), split_k),
        })
    }

    fn cut<I: Iterator<Item = Job>>(&self, jobs: impl Fn() -> I, split_k: SplitK) -> Result<Jobs> {
        let lengths = JobLengths::of(jobs().map(|job| job.steps.len()));
        let (cut_lengths, all_cut_parts) = lengths.split(split_k);
        let mut parts = try_with_capacity(cut_lengths.jobs())?;
        let mut cut = try_with_capacity(all_cut_parts / 2)?;
        let mut left_in_tail =
            BTreeMap::from_iter(lengths.with_tail(split_k).map(|(length, [_, jobs])| (length, jobs)));
        let mut cut_parts = 0;
        for job in jobs() {
            let left = left_in_tail.entry(job.steps.len()).or_default();
            let count = split_k.parts(job.steps.len(), *left > 0);
            *left = left.saturating_sub(1);
            if count == 1 {
                parts.push(DeviceJob::new(&job, job.steps.clone(), None));
                continue;
            }
            let boundary = |part: usize| job.steps.start + job.steps.len() * part / count;
            for part in 0..count {
                parts.push(DeviceJob::new(&job, boundary(part)..boundary(part + 1), Some(cut_parts + part)));
            }
            cut.push(DeviceJob::new(&job, cut_parts..cut_parts + count, None));
            cut_parts += count;
        }
        parts.sort_unstable_by_key(|job| (Reverse(job.end_step - job.first_step), job.place, job.part));
        let upload = |jobs: &[DeviceJob]| {
            Allocation::from_slice(self.gpu, jobs).map(|memory| JobList { memory, count: jobs.len() })
        };
        Ok(Jobs { parts: upload(&parts)?, cut: upload(&cut)?, cut_parts })
    }
}
