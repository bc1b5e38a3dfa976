//! The configuration of `matmul_csr.cu`.

use flashcore_runtime::compile::Source;

use super::cost::{Estimate, StepCost};
use super::params::Params;
use super::scaling::quantized_first;
use super::sources::FILES;
use super::tiling::Tiling;
use super::variant::{Request, Variant};
use crate::product::Access;

const WARPS: usize = 4;
const BLOCKS_PER_SM: usize = 4;
const MOST_ROWS: usize = 8;
/// The cycles that fetching 64 terms takes.
const FETCHING: f64 = 50.0;

pub(super) fn variant(request: &Request) -> Variant {
    let product = quantized_first(&request.product).unwrap_or(request.product.sparse_first());
    let [left, right] = product.sides;
    let lane_columns = if !right.k_major && right.access >= Access::Aligned { 4 } else { 1 };
    let column_lanes = right.extent.div_ceil(lane_columns).next_power_of_two().min(32);
    let passes = if product.is_gated() { 2 } else { 1 };
    let outputs = [left.extent.next_power_of_two().min(MOST_ROWS), lane_columns * column_lanes];
    // A round of terms takes a load, and a shuffle for each row and for each scale. An SM does one of those a cycle.
    let shuffles = if left.quantization.is_some() { 2 * outputs[0] } else { outputs[0] };
    let arithmetic = passes as f64 * ((2 * column_lanes * (shuffles + 2)) as f64 + FETCHING);
    let tiling = Tiling { units_per_block: WARPS, ..Tiling::with_outputs(product, outputs, BLOCKS_PER_SM) };
    let estimate = Estimate::best(tiling, &request.lengths, &request.specs, StepCost::new(&tiling, 1, arithmetic));
    let source = Source::new::<Params>("matmul_csr", FILES, 32 * WARPS, 0).set("lane_columns", lane_columns);
    Variant::new(format!("{}_csr_{}", request.family("sm80"), tiling.name()), estimate, source)
}
