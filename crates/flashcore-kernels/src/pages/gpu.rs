//! Launches `copy_pages.cu`.

use flashcore_runtime::compile::Source;
use flashcore_runtime::cuda::{Divisor, Function, Specs};
use flashcore_runtime::{Candidate, Kernel, PORTABLE, Rank, Result, Run, apply, device_struct};

use super::call::{CopyPages, CopyPagesCall};
use crate::gpu::FILES;

const THREADS: usize = 256;
/// Enough to pay for a block's look at the other pairs.
const UNITS_PER_THREAD: usize = 4;

#[apply(device_struct)]
struct CopyPagesParams {
    cache: u64,
    pairs: u64,
    fault_word: u64,
    page_stride: u64,
    strides: [u64; 3],
    pair_stride: u64,
    side_stride: u64,
    middle: Divisor,
    inner: Divisor,
    units: u32,
    unit_bytes: u32,
    pages: u32,
}

pub(super) fn candidate<'a>(specs: &Specs) -> Candidate<'a, CopyPages> {
    let source = Source::new::<CopyPagesParams>("copy_pages", FILES, THREADS, 0).with_pdl(specs.has_pdl());
    let sources = vec![source.clone()];
    Candidate::on_gpu(PORTABLE.into(), Rank::PORTABLE, sources, move |gpu| Ok(Launcher(gpu.function(&source)?)))
}

struct Launcher(Function);

impl Kernel<CopyPages> for Launcher {
    unsafe fn run(&self, run: &Run, call: &CopyPagesCall, (): &()) -> Result<()> {
        if call.pairs.is_empty() {
            return Ok(());
        }
        let units: usize = call.extents.iter().product();
        let params = CopyPagesParams {
            cache: call.cache.as_ptr() as u64,
            pairs: call.pairs.as_ptr() as u64,
            fault_word: run.fault_word,
            page_stride: call.page_stride as u64,
            strides: call.strides.map(|stride| stride as u64),
            pair_stride: call.pairs.strides()[0] as u64,
            side_stride: call.pairs.strides()[1] as u64,
            middle: Divisor::new(call.extents[1]),
            inner: Divisor::new(call.extents[2]),
            units: units as u32,
            unit_bytes: call.unit_bytes as u32,
            pages: call.pages() as u32,
        };
        let blocks_of_page = units.div_ceil(THREADS * UNITS_PER_THREAD).max(1);
        // SAFETY: the caller's promise; the kernel checks each page before it copies.
        unsafe { self.0.launch_grid(run.stream, [blocks_of_page as u32, call.pairs.shape()[0] as u32, 1], &params) }
    }

    fn reports_faults(&self) -> bool {
        true
    }
}
