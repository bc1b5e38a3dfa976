//! The configurations of `matmul_gemv.cu`.

use flashcore_runtime::Tier;
use flashcore_runtime::compile::Source;

use super::cost::{Estimate, StepCost};
use super::params::Params;
use super::scaling::{Scaling, quantized_first, scale_span};
use super::sources::FILES;
use super::tiling::Tiling;
use super::variant::{Request, Variant};
use crate::product::{Access, Product};

/// The columns of an mma.
const MOST_TOKENS: usize = 8;
/// The most and the least that a lane loads of a row at once.
const PIECE_BITS: usize = 128;
const LEAST_PIECE_BITS: usize = 32;
/// A lane has at most this many bits and pieces of a fragment's two rows on their way, and this many values of a token.
const BITS_IN_FLIGHT: usize = 512;
const MOST_ROUNDS: usize = 4;
const MOST_TOKEN_TERMS: usize = 64;
/// The lanes that share a row.
const QUAD: usize = 4;
const WARP_COUNTS: [usize; 3] = [2, 4, 8];
/// At up to 128 registers each.
const WARPS_PER_SM: usize = 16;
/// With more tokens for each group, many groups would read their weights twice.
const MOST_MEAN_GROUP_TOKENS: usize = 4;
/// The cycles of the instructions for 64 terms of 16 rows.
const ARITHMETIC: f64 = 16.0;

/// The product with its weights on side 0, if they meet few enough tokens.
fn with_weights_first(product: &Product) -> Option<Product> {
    let [a, b] = product.sides;
    let product = match quantized_first(product) {
        Some(product) => product,
        None if product.has_steps() => product.sparse_first(),
        None => product.oriented(product.has_row_groups() || a.outer < b.outer),
    };
    let tokens = product.sides[1];
    let has_few_tokens = match product.groups {
        None => !product.sampled && !tokens.blocked && tokens.outer <= MOST_TOKENS,
        Some(_) => {
            product.has_row_groups() && tokens.outer <= MOST_TOKENS.max(MOST_MEAN_GROUP_TOKENS * product.batches)
        }
    };
    has_few_tokens.then_some(product)
}

/// How a warp goes along k. In a round, each lane of a quad has one piece of a row.
struct Rounds {
    piece_terms: usize,
    /// How many a warp loads at once.
    count: usize,
}

impl Rounds {
    /// `None` unless the weights can be read in whole pieces.
    fn of(product: &Product, scaling: Scaling, fragments: usize) -> Option<Self> {
        let weights = product.sides[0];
        let bits = weights.quantization.map_or(8 * product.float.size(), |format| format.codes.bits());
        let piece_terms = match scaling {
            Scaling::EachTerm | Scaling::FoldedByLine => PIECE_BITS / bits,
            Scaling::PartialSums => (PIECE_BITS / bits).min(scale_span(product) / QUAD),
            Scaling::FoldedByK => return None,
        };
        let has_pieces = piece_terms * bits >= LEAST_PIECE_BITS && product.depth.is_multiple_of(piece_terms);
        let is_readable = weights.k_major && weights.access >= Access::Aligned && weights.extent >= 8;
        let count = (BITS_IN_FLIGHT / (piece_terms * bits)).min(MOST_ROUNDS) / fragments;
        (has_pieces && is_readable).then_some(Self { piece_terms, count: count.min(MOST_TOKEN_TERMS / piece_terms) })
    }
}

/// The preferred variant has just enough warps to take a mean row of weights at once. The tuner tries the others.
pub(super) fn variants(request: &Request) -> Option<Vec<Variant>> {
    let product = with_weights_first(&request.product)?;
    let scaling = Scaling::on_tensor_cores(&product)?;
    let fragments = if product.is_gated() { 2 } else { 1 };
    let rounds = Rounds::of(&product, scaling, fragments)?;
    let row_terms = request.lengths.steps * product.depth / request.lengths.jobs().max(1);
    let warp_terms = QUAD * rounds.piece_terms * rounds.count;
    let wanted_warps = (row_terms / warp_terms).next_power_of_two().clamp(WARP_COUNTS[0], WARP_COUNTS[2]);
    let target = if request.specs.target.has_wgmma() { "sm90" } else { "sm80" };
    let variants = WARP_COUNTS.map(|warps| {
        let plain = Tiling::new(product, [16 * fragments, MOST_TOKENS], WARPS_PER_SM / warps);
        let tiling = Tiling { scaling, ..plain.with_pdl(&request.specs) };
        let step = StepCost::new(&tiling, rounds.piece_terms, ARITHMETIC);
        let estimate = Estimate::best(tiling, &request.lengths, &request.specs, step);
        let threads = 32 * warps;
        let source = Source::new::<Params>("matmul_gemv", FILES, threads, 16 * fragments * threads)
            .set("piece_terms", rounds.piece_terms)
            .set("rounds", rounds.count)
            .set("blocks_in_order", request.schedule.steps()[0].listed.is_none());
        let name = format!("{}_gemv_{warps}_warps", request.family(target));
        let tier = if warps == wanted_warps { Tier::Preferred } else { Tier::Alternative };
        Variant { tier, ..Variant::new(name, estimate, source) }
    });
    Some(variants.into())
}
