//! Where the sums of captured tables' gradients lie, and the launches of `convert_table.cu`.

use flashcore_runtime::compile::Source;
use flashcore_runtime::cuda::Function;
use flashcore_runtime::{Result, Stream, View, apply, device_struct};

use super::scheme::Scheme;
use crate::backward::call::GradientViews;
use crate::backward::fixed_point::FixedPoint;
use crate::backward::problem::Backward;
use crate::expression::{MAX_TABLES, Rules};
use crate::gpu::FILES;

const THREADS: usize = 256;

#[apply(device_struct)]
struct ConvertTableParams {
    sums: u64,
    gradient: u64,
    count: u64,
}

pub(super) fn convert_source(scheme: &Scheme) -> Source {
    Source::new::<ConvertTableParams>("convert_table", FILES, THREADS, 0).with_pdl(scheme.tiling.pdl)
}

/// Adds the settings that `table_sums.cuh` reads.
pub(super) fn configure(source: Source, problem: &Backward) -> Source {
    Rules::configure_lookups(problem.forward.scoring.rules, source, |table| problem.table_gradients[table])
}

/// The 64-bit words of all sums.
pub(super) fn words(problem: &Backward) -> usize {
    FixedPoint::words(problem.table_elements)
}

fn elements(view: &View) -> usize {
    view.shape().iter().product()
}

/// Each table's sums, one after another from `start` on.
pub(super) fn lay_out(gradients: &GradientViews, start: u64) -> [u64; MAX_TABLES] {
    let mut end = start;
    gradients.d_tables.map(|view| {
        let address = end;
        end += view.map_or(0, |view| FixedPoint::words(elements(&view)) * size_of::<u64>()) as u64;
        address
    })
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Conversion {
    Clear,
    Store,
}

/// # Safety
/// `function` is `convert_table`, and `sums` were laid out for `gradients` on the stream's GPU.
pub(super) unsafe fn convert(
    function: &Function,
    stream: &Stream,
    conversion: Conversion,
    (gradients, sums): (&GradientViews, [u64; MAX_TABLES]),
) -> Result<()> {
    for (view, sums) in gradients.d_tables.iter().zip(sums) {
        let Some(view) = view else { continue };
        let gradient = if conversion == Conversion::Store { view.as_ptr() as u64 } else { 0 };
        let params = ConvertTableParams { sums, gradient, count: elements(view) as u64 };
        // SAFETY: the caller's promise.
        unsafe { function.launch(stream, elements(view).div_ceil(THREADS), &params) }?;
    }
    Ok(())
}
