//! The tensor maps of `matmul_sm90.cu`, and its launch.

use flashcore_runtime::cuda::{Gpu, TensorMap, tma_can_address};
use flashcore_runtime::{DType, Result, View, apply, device_struct};

use crate::gpu::params::Params;
use crate::gpu::tiling::{STAGE_DEPTH, Tiling};
use crate::gpu::variant::Launch;
use crate::product::Product;

/// The rows that a warp stores at once, and the bytes of each.
pub(super) const STORE_ROWS: usize = 16;
pub(super) const STORE_ROW_BYTES: usize = 128;

#[apply(device_struct)]
pub(super) struct Sm90Params {
    factors: [TensorMap; 2],
    tails: [TensorMap; 2],
    out: TensorMap,
    common: Params,
    batched: [u32; 2],
    out_is_batched: u32,
    has_loads: u32,
    out_has_map: u32,
}

/// The values of k that one box holds.
pub(super) fn box_depth(product: &Product) -> usize {
    if product.has_steps() && product.depth <= 32 { product.depth } else { STAGE_DEPTH }
}

/// The lines of a tile that one box holds.
pub(super) fn box_lines(tiling: &Tiling, side: usize) -> usize {
    if tiling.product.sides[side].k_major {
        tiling.outputs(side).min(tiling.tile[side] / tiling.multicast_blocks(side))
    } else {
        tiling.tile[side].min(64)
    }
}

/// TMA clips at the tensor's edge alone, so a box must never cross from one job into the next.
pub(super) fn stores_by_tma(tiling: &Tiling) -> bool {
    let product = &tiling.product;
    let box_shape = [STORE_ROWS, STORE_ROW_BYTES / product.out.size()];
    let has_whole_boxes =
        |side: usize| !product.sides[side].blocked || product.sides[side].extent.is_multiple_of(box_shape[side]);
    // A thread's rows are in another order where codes lie across the lines.
    let has_paired_rows = product.quantized().is_some() && !product.sides[0].k_major;
    let is_plain = !product.swapped && !product.reads_output && !has_paired_rows;
    is_plain && tiling.tile[1] >= 128 && has_whole_boxes(0) && has_whole_boxes(1)
}

/// A map with boxes of `lines` by `depth` of a factor.
pub(in crate::gpu) fn factor_map(
    gpu: &Gpu,
    factor: &View,
    k_major: bool,
    lines: usize,
    depth: usize,
) -> Result<TensorMap> {
    let values_per_element = if factor.dtype() == DType::E2M1x2 { 2 } else { 1 };
    if k_major {
        TensorMap::new(gpu, factor, &[depth / values_per_element, lines])
    } else {
        TensorMap::new(gpu, &factor.transpose(2, 3)?, &[lines / values_per_element, depth])
    }
}

/// The factor of the batch coordinate, which is 0 for a tensor that all batches share.
pub(in crate::gpu) fn is_batched(view: View) -> u32 {
    (view.shape()[0] > 1).into()
}

pub(super) unsafe fn queue(launch: &Launch) -> Result<()> {
    let Launch { function, operands, tiling, .. } = *launch;
    let product = &tiling.product;
    let gpu = function.gpu();
    let depth = box_depth(product);
    let has_loads = operands.factors.iter().all(|factor| !factor.is_empty());
    let mut params = Sm90Params {
        factors: [TensorMap::UNUSED; 2],
        tails: [TensorMap::UNUSED; 2],
        out: TensorMap::UNUSED,
        common: launch.params,
        batched: operands.factors.map(is_batched),
        out_is_batched: is_batched(operands.out),
        has_loads: has_loads.into(),
        out_has_map: 0,
    };
    for (side, factor) in operands.factors.iter().enumerate() {
        if !has_loads || (side == tiling.token_side() && product.is_gathered()) {
            continue;
        }
        let k_major = product.sides[side].k_major;
        params.factors[side] = factor_map(gpu, factor, k_major, box_lines(tiling, side), depth)?;
        if !k_major && product.has_steps() && !product.depth.is_multiple_of(depth) {
            params.tails[side] = factor_map(gpu, factor, k_major, box_lines(tiling, side), product.depth % depth)?;
        }
    }
    if stores_by_tma(tiling) && tma_can_address(&operands.out) {
        params.out = TensorMap::new(gpu, &operands.out, &[STORE_ROW_BYTES / product.out.size(), STORE_ROWS])?;
        params.out_has_map = 1;
    }
    // SAFETY: as for `Queue`; the maps describe the call's own tensors, and one that is unused is never read.
    unsafe { function.launch(launch.stream, launch.blocks, &params) }
}
