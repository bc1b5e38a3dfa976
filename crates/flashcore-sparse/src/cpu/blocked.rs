//! Shares a product among threads.
//!
//! Many small matrices go to one thread each. A right factor of many panels is packed by the task that multiplies them,
//! so that they never leave its core's L2. Any other is packed once, a band at a time, and all tasks read that.

use std::ops::Range;

use flashcore_runtime::Result;

use super::blocking::Blocking;
use super::method::Settings;
use super::rhs::Band;
use super::task::Task;
use super::work::{Threads, Work, share_of};

/// Storing a piece's sums takes about as long as this many of its terms.
const STORING_TERMS: usize = 16;
/// With this many matrices or runs of panels for each thread, they are shared evenly enough without being cut.
const WHOLES_PER_THREAD: usize = 4;
/// Each thread's last run of panels is cut into this many tasks, so that all end together.
const LAST_SHARES: usize = 2;

/// # Safety
/// The operands are host memory, the schedule is theirs, and the settings are one of their candidates'.
pub(super) unsafe fn multiply(settings: Settings, work: &Work, threads: Threads) -> Result<()> {
    let product = &work.operands.product;
    let [rows, columns] = product.sides.map(|side| side.extent);
    let terms = work.schedule.step_count() * product.depth + work.schedule.job_count() * STORING_TERMS;
    // Even for one column, memory keeps a vector of the left factor from being any faster than this.
    let columns =
        if settings.method.is_gemv() { columns.max(4) } else { columns.next_multiple_of(settings.isa.lanes()) };
    let vector_steps = terms.saturating_mul(rows).saturating_mul(columns) / settings.isa.lanes();
    let tasks = threads.tasks_for(vector_steps);
    let batches = product.batches;
    let is_by_batch = batches > 1 && batches >= tasks.min(WHOLES_PER_THREAD * threads.count());
    let matrix_tasks = if is_by_batch { 1 } else { tasks };
    let blocking = &Blocking::new(settings, work, matrix_tasks.min(2 * threads.count()));
    let matrix = |batch: usize| Matrix { settings, work, blocking, batch, tasks: matrix_tasks };
    if !is_by_batch {
        // SAFETY: the caller's promise.
        return (0..batches).try_for_each(|batch| unsafe { matrix(batch).multiply(threads) });
    }
    let shares = threads.tasks_for(vector_steps.saturating_mul(batches)).min(batches);
    threads.try_for_each(shares, |share| {
        // SAFETY: the caller's promise, and no other task has these batches.
        share_of(batches, share, shares, |batch| batch)
            .try_for_each(|batch| unsafe { matrix(batch).multiply(Threads(None)) })
    })
}

/// One batch of a product.
struct Matrix<'a> {
    settings: Settings,
    work: &'a Work<'a>,
    blocking: &'a Blocking,
    batch: usize,
    /// About how many tasks its work is worth.
    tasks: usize,
}

impl Matrix<'_> {
    /// # Safety
    /// As for [`multiply`], and no other thread has this batch of the output.
    unsafe fn multiply(&self, threads: Threads) -> Result<()> {
        let Self { settings, work, batch, tasks, .. } = *self;
        let Blocking { panels, task_panels, .. } = *self.blocking;
        let count = panels.count(work);
        let parts = count.div_ceil(task_panels);
        if parts >= WHOLES_PER_THREAD * threads.count() && tasks >= threads.count() {
            let last_shares = if threads.count() > 1 { LAST_SHARES } else { 1 };
            let whole = parts - threads.count();
            return threads.try_for_each(whole + threads.count() * last_shares, |task| {
                let [part, share, shares] = match task.checked_sub(whole) {
                    None => [task, 0, 1],
                    Some(later) => [whole + later / last_shares, later % last_shares, last_shares],
                };
                let own = part * task_panels..count.min((part + 1) * task_panels);
                // SAFETY: the caller's promise, and no other task has this share of these panels.
                unsafe {
                    let multiply_band = |band: &Band| self.run(band, share, shares);
                    panels.for_each_band_in(own, (settings.isa, Threads(None)), work, batch, task_panels, multiply_band)
                }
            });
        }
        let multiply_band = |band: &Band| {
            let parts = band.panels.len().div_ceil(task_panels);
            let shares = tasks.div_ceil(parts).min(self.pieces().len());
            threads.for_each(parts * shares, |task| {
                // SAFETY: the caller's promise, and no other task has this share of these panels.
                unsafe { self.run(&band.part(task / shares * task_panels, task_panels), task % shares, shares) };
            });
        };
        // SAFETY: the caller's promise.
        unsafe { panels.for_each_band((settings.isa, threads), work, batch, task_panels, multiply_band) }
    }

    fn pieces(&self) -> Range<usize> {
        0..self.work.schedule.job_count() * self.blocking.job_pieces
    }

    /// Multiplies one of `shares` even runs of pieces by a band.
    ///
    /// # Safety
    /// As for [`multiply`]. The band is the batch's, and no other thread has this share of it.
    unsafe fn run(&self, band: &Band, share: usize, shares: usize) {
        let Self { settings, work, blocking, batch, .. } = *self;
        let job_pieces = blocking.job_pieces;
        let terms_before = |piece: usize| {
            let job = piece / job_pieces;
            let before = work.schedule.steps_before(job);
            let within = piece % job_pieces;
            let own = if within == 0 { 0 } else { work.schedule.steps_before(job + 1) - before };
            (before * job_pieces + own * within) * work.operands.product.depth + piece * STORING_TERMS
        };
        let pieces = share_of(self.pieces().len(), share, shares, terms_before);
        // SAFETY: the caller's promise.
        unsafe { Task { settings, work, blocking, batch, band }.run(pieces) };
    }
}
