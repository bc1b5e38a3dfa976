//! The configurations of `matmul_stream.cu`.

use flashcore_runtime::compile::Source;

use super::cost::{Fit, Step};
use super::params::Params;
use super::sources::FILES;
use super::tiling::Tiling;
use super::variant::{Request, Variant};
use crate::product::{Access, Product};

/// The columns of an mma.
const MOST_TOKENS: usize = 8;
/// The terms that a warp takes at once, and the elements in a piece of 16 bytes.
const WARP_TERMS: usize = 128;
const PIECE: usize = 8;
const WARP_COUNTS: [usize; 3] = [2, 4, 8];
/// At up to 128 registers each.
const WARPS_PER_SM: usize = 16;
/// With more tokens for each group, many groups would read their weights twice.
const MOST_MEAN_GROUP_TOKENS: usize = 4;
/// The cycles of the instructions for 64 terms of 16 rows.
const ARITHMETIC: f64 = 16.0;

/// The product with its weights on side 0, if they meet few enough tokens and can be read in whole pieces.
fn streamed(product: &Product) -> Option<Product> {
    let [a, b] = product.sides;
    let product = if product.has_steps() {
        product.sparse_first()
    } else {
        product.oriented(product.has_row_groups() || a.outer < b.outer)
    };
    let [weights, tokens] = product.sides;
    let has_few_tokens = match product.groups {
        None => !product.sampled && !tokens.blocked && tokens.outer <= MOST_TOKENS,
        Some(_) => {
            product.has_row_groups() && tokens.outer <= MOST_TOKENS.max(MOST_MEAN_GROUP_TOKENS * product.batches)
        }
    };
    let has_pieces = weights.k_major && weights.access >= Access::Aligned && product.depth.is_multiple_of(PIECE);
    (has_few_tokens && has_pieces && weights.extent >= 8 && product.float.half().is_some()).then_some(product)
}

/// Memory alone bounds these products, and this kernel keeps the most of it busy, so it goes before the others, whose
/// least cost is given.
pub(super) fn variants(request: &Request, least_cost: f64) -> Vec<Variant> {
    let Some(product) = streamed(&request.product) else { return Vec::new() };
    let layers = if product.is_gated() { 2 } else { 1 };
    let row_terms = request.load.steps * product.depth / request.load.jobs().max(1);
    let wanted_warps = (row_terms * layers / WARP_TERMS).next_power_of_two().clamp(WARP_COUNTS[0], WARP_COUNTS[2]);
    let target = if request.specs.target.has_wgmma() { "sm90" } else { "sm80" };
    let mut variants = Vec::new();
    for warps in WARP_COUNTS {
        let tiling = Tiling::new(product, [16 * layers, MOST_TOKENS], WARPS_PER_SM / warps).with_pdl(&request.specs);
        let mut fit = Fit::best(tiling, &request.load, &request.specs, Step::new(&tiling, PIECE, ARITHMETIC));
        fit.cost = least_cost * if warps == wanted_warps { 0.5 } else { 0.75 };
        let threads = 32 * warps;
        let source = Source::new::<Params>("matmul_stream", FILES, threads, 16 * layers * threads)
            .set("blocks_in_order", request.schedule.steps()[0].listed.is_none());
        variants.push(Variant::new(format!("{}_stream_{warps}_warps", request.family(target)), fit, source));
    }
    variants
}
