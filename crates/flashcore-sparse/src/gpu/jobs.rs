//! A schedule as the device holds it. All plans of a pattern share one copy, whatever their sizes.

use std::any::Any;
use std::cmp::Reverse;
use std::ops::Range;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use flashcore_runtime::Result;
use flashcore_runtime::check::try_with_capacity;
use flashcore_runtime::cuda::{Allocation, Gpu};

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

/// Jobs that have been cut to a limit, the longest first.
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

    pub fn jobs(&self, split_k_steps: Option<usize>) -> Result<Arc<Jobs>> {
        let limit = split_k_steps.unwrap_or(usize::MAX);
        self.shared(limit, || match self.windows {
            Some(windows) => self.cut(|| windows.jobs(), limit),
            None => self.cut(|| self.schedule.jobs(), limit),
        })
    }

    fn cut<I: Iterator<Item = Job>>(&self, jobs: impl Fn() -> I, limit: usize) -> Result<Jobs> {
        let parts_of = |job: &Job| job.steps.len().div_ceil(limit).max(1);
        let mut parts = try_with_capacity(jobs().map(|job| parts_of(&job)).sum())?;
        let mut cut = try_with_capacity(jobs().filter(|job| parts_of(job) > 1).count())?;
        let mut cut_parts = 0;
        for job in jobs() {
            let count = parts_of(&job);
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
