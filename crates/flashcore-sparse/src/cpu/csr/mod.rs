//! The kernels for scattered values, where each entry meets a line of a dense factor and no tile forms.
//!
//! They take lists of indices that nothing has checked, so they serve both a plan's pattern and, through `unplanned`, a
//! caller's own indices. Their results do not depend on the number of threads.

mod dense;
mod rows;
mod sddmm;
mod sparse;
mod spgemm;
mod spmm;
mod unplanned;

use flashcore_runtime::Result;
pub(super) use sddmm::MOST_SAMPLED_AREA;
pub(super) use spgemm::{SpGemm, is_scattered_pair};
pub use unplanned::{EntriesView, multiply_entries, multiply_entry_pair, sample_entries};

use self::sparse::Csr;
use super::method::Settings;
use super::work::{Threads, Work};
use crate::entries::Entries;

/// # Safety
/// The operands are host memory, the schedule is theirs, and the CSR method is one of their candidates'.
pub(super) unsafe fn multiply(settings: Settings, work: &Work, threads: Threads) -> Result<()> {
    if !work.operands.product.sampled {
        // SAFETY: the caller's promise.
        return unsafe { spmm::multiply(settings, work, threads, Csr::of(work.schedule)) };
    }
    let (pattern, _) = work.schedule.origin().expect("samples have a pattern");
    let rows = pattern.row_starts().into();
    let blocks = Entries { shape: pattern.grid(), rows, columns: pattern.columns().into(), is_compressed: true };
    // SAFETY: the caller's promise.
    unsafe { sddmm::sample(settings, work, threads, &blocks) }
}
