//! Shares a product among threads: the right factor is packed once, a band at a time, and all tasks read that.

use flashcore_runtime::Result;

use super::blocking::Blocking;
use super::method::Settings;
use super::task::Task;
use super::work::{Threads, Work, share_of};

/// Storing a piece's sums takes about as long as this many of its terms.
const STORING_TERMS: usize = 16;

/// # Safety
/// The operands are host memory, the schedule is theirs, and the settings are one of their candidates'.
pub(super) unsafe fn multiply(settings: Settings, work: &Work, threads: Threads) -> Result<()> {
    let product = &work.operands.product;
    let blocking = &Blocking::new(settings, work);
    let Blocking { panels, task_panels, job_pieces, piece_rows, .. } = *blocking;
    let pieces = work.schedule.job_count() * job_pieces;
    let terms_before = |piece: usize| {
        let job = piece / job_pieces;
        let before = work.schedule.steps_before(job);
        let within = piece % job_pieces;
        let own = if within == 0 { 0 } else { work.schedule.steps_before(job + 1) - before };
        (before * job_pieces + own * within) * product.depth + piece * STORING_TERMS
    };
    for batch in 0..product.batches {
        let multiply_band = |band: &super::rhs::Band| {
            let parts = band.panels.len().div_ceil(task_panels);
            let values = terms_before(pieces).saturating_mul(piece_rows);
            // Even for one column, memory keeps a vector of the left factor from being any faster than this.
            let columns = (band.panels.len() * band.width).max(4);
            let tasks = threads.tasks_for(values.saturating_mul(columns) / settings.isa.lanes());
            let shares = tasks.div_ceil(parts).min(pieces);
            threads.for_each(parts * shares, |task| {
                let band = &band.part(task / shares * task_panels, task_panels);
                let pieces = share_of(pieces, task % shares, shares, terms_before);
                // SAFETY: the caller's promise. The band is the batch's, and no other task has these pieces of it.
                unsafe { Task { settings, work, blocking, batch, band }.run(pieces) };
            });
        };
        // SAFETY: the caller's promise.
        unsafe { panels.for_each_band((settings.isa, threads), work, batch, task_panels, multiply_band) }?;
    }
    Ok(())
}
