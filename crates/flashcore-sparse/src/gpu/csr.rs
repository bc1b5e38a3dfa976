//! The configuration of `matmul_csr.cu`.

use flashcore_runtime::compile::Source;
use flashcore_runtime::cuda::Specs;

use super::{FILES, LAUNCH_PLAIN, Load, Params, Tiling, Variant};
use crate::problem::{Access, Product};

const WARPS: usize = 4;
const BLOCKS_PER_SM: usize = 4;

pub(super) fn variants(product: &Product, load: &Load, specs: &Specs) -> Vec<Variant> {
    let product = product.oriented(product.only_right_is_blocked());
    let [left, right] = product.sides;
    let lane_columns = if !right.k_major && right.access >= Access::Aligned { 4 } else { 1 };
    let column_lanes = right.extent.div_ceil(lane_columns).next_power_of_two().min(32);
    let tile = [left.extent.next_power_of_two().min(8), lane_columns * column_lanes];
    // A round of terms takes a load and a shuffle for each row, and an SM does one of those a cycle.
    let arithmetic = (2 * column_lanes * (tile[0] + 2)) as f64 + 50.0;
    let tiling = Tiling { units_per_block: WARPS, ..Tiling::new(product, tile, BLOCKS_PER_SM) };
    let (tiling, cost) = tiling.fit(load, specs, product.depth, arithmetic);
    let source = Source::new::<Params>("matmul_csr", FILES, 32 * WARPS, 0);
    let source = Params::configure(source, &tiling).set("lane_columns", lane_columns);
    vec![Variant { name: format!("sm80_matmul_csr_{}", tiling.name()), cost, tiling, source, launch: LAUNCH_PLAIN }]
}
