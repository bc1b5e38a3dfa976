//! The tensor maps of Hopper's kernels, and their launches.

use flashcore_runtime::cuda::{Function, TensorMap};
use flashcore_runtime::{Result, Stream, View, apply, device_struct};

use super::tunings::CONSUMER_ROWS;
use crate::forward::gpu::params::Params;
use crate::problem::{Call, Problem};
use crate::schedule::Tiling;

/// The width of a box: one swizzled row.
const BOX_BYTES: usize = 128;
/// A box must cover whole repeats of the swizzle.
const SWIZZLE_ROWS: usize = 8;

#[apply(device_struct)]
pub(super) struct Sm90Params {
    q: TensorMap,
    k: TensorMap,
    v: TensorMap,
    common: Params,
    query_box_rows: u32,
}

/// The keys of one TMA copy: a block's whole share of a step, or as many as never cross a page's end.
pub(super) fn box_keys(problem: &Problem, tiling: &Tiling) -> Option<usize> {
    let own_keys = tiling.keys / tiling.cluster_size();
    let page_size = problem.storage.page_size.unwrap_or(own_keys);
    let sizes = (1..=own_keys / SWIZZLE_ROWS).map(|repeats| repeats * SWIZZLE_ROWS);
    sizes.rev().find(|&keys| own_keys.is_multiple_of(keys) && page_size.is_multiple_of(keys))
}

/// # Safety
/// As for `Launch`.
pub(super) unsafe fn launch(
    function: &Function,
    stream: &Stream,
    blocks: usize,
    call: &Call,
    tiling: &Tiling,
    common: Params,
) -> Result<()> {
    let gpu = function.gpu();
    let box_columns = |view: &View| BOX_BYTES / view.dtype().size();
    let heads = tiling.packed_heads.min(tiling.rows / tiling.blocks_per_tile);
    let query_rows = call.problem.sizes.query_rows;
    let mut positions = (tiling.positions() / tiling.blocks_per_tile).clamp(1, query_rows);
    // With a box for each consumer, a halved tile loads only its own rows.
    if tiling.idles_warpgroups() && query_rows >= tiling.positions() && CONSUMER_ROWS.is_multiple_of(heads) {
        positions = CONSUMER_ROWS / heads;
    }
    // With the heads inside the positions, one box holds a block's interleaved rows.
    let q = TensorMap::new(gpu, &call.q.transpose(1, 2)?, &[box_columns(&call.q), heads, positions])?;
    let key_box =
        [box_columns(&call.batch.k), box_keys(&call.problem, tiling).expect("the kernel was compiled with a box")];
    // An empty cache has no map of its own. None is read through, but each is prefetched.
    let map = |cache: &View| if cache.is_empty() { Ok(q) } else { TensorMap::new(gpu, cache, &key_box) };
    // The latent kernel's second pipeline takes the later columns of a key.
    let is_latent_kernel = call.problem.storage.latent && tiling.column_slices > 1;
    let second = if is_latent_kernel { &call.batch.k } else { &call.batch.v };
    let [k, v] = [map(&call.batch.k)?, map(second)?];
    let params = Sm90Params { q, k, v, common, query_box_rows: (positions * heads) as u32 };
    // SAFETY: the caller's promise; the maps describe the call's own tensors.
    unsafe { function.launch(stream, blocks, &params) }
}

/// # Safety
/// As for `Launch`, and the kernel gathers.
pub(super) unsafe fn launch_without_maps(
    function: &Function,
    stream: &Stream,
    blocks: usize,
    _: &Call,
    _: &Tiling,
    common: Params,
) -> Result<()> {
    let [q, k, v] = [TensorMap::UNUSED; 3];
    // SAFETY: the caller's promise; such a kernel uses no map.
    unsafe { function.launch(stream, blocks, &Sm90Params { q, k, v, common, query_box_rows: 0 }) }
}
