//! Spares the tuner the variants that only repeat work which the cost model's choice does once.
//!
//! They drop to the tier that is not tuned, and can still be forced by name.

use flashcore_runtime::Tier;

use super::decode;
use super::variant::Variant;
use crate::problem::Problem;

pub(super) fn demote(problem: &Problem, variants: &mut [Variant]) {
    let best = variants.iter().min_by_key(|variant| variant.rank).expect("the portable kernel is there");
    let is_outclassed = |variant: &Variant| {
        rereads_cache(problem, variant, best) || repeats_scores(problem, variant, best) || rereads_mask(variant, best)
    };
    let outclassed = Vec::from_iter(variants.iter().map(is_outclassed));
    for (variant, _) in variants.iter_mut().zip(outclassed).filter(|(_, is_outclassed)| *is_outclassed) {
        variant.rank.tier = variant.rank.tier.max(Tier::Fallback);
    }
}

/// Whether it takes several tiles for the rows of a typical sequence, and gains nothing by that.
fn rereads_cache(problem: &Problem, variant: &Variant, best: &Variant) -> bool {
    let queries = if variant.tiling.selects { 1 } else { problem.typical_queries() };
    let rows = queries * problem.group();
    let is_decode = |variant: &Variant| variant.source.entry() == decode::ENTRY;
    let has_lost_to_taller_tile = is_decode(variant) && (!is_decode(best) || variant.tiling.rows < best.tiling.rows);
    // Shorter tiles may fill more SMs, but not where split-KV already fills them.
    let one_tile_would_do = best.tiling.split_kv && rows <= best.tiling.rows;
    variant.tiling.rows < rows && (has_lost_to_taller_tile || one_tile_would_do)
}

/// Blocks that divide the values' columns each compute all the scores.
fn repeats_scores(problem: &Problem, variant: &Variant, best: &Variant) -> bool {
    let blocks = |variant: &Variant| problem.storage.value_dim.div_ceil(variant.tiling.value_columns.max(1));
    blocks(variant) > blocks(best)
}

/// Consumers that read a mask themselves take parts of sectors.
fn rereads_mask(variant: &Variant, best: &Variant) -> bool {
    best.source.setting("stages_mask") == Some("true") && variant.source.setting("stages_mask") == Some("false")
}
