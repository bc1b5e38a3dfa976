//! Rules that models use, to copy. Each says what it captures, in order.

use flashcore_api::rules::{RuleBuilder, Rules};
use flashcore_api::{DType, Result};

/// A query sees the earlier keys of its own document. It captures each token's document, as i32 `[tokens]`.
pub fn documents() -> Result<Rules> {
    let rule = RuleBuilder::new();
    let document = rule.table(DType::I32, 1);
    let is_same = document.int_at(&[rule.query()]).equals(document.int_at(&[rule.key()]));
    rule.build(None, Some(is_same & rule.key().at_most(rule.query())))
}

/// Causal, but all see the prefix. It captures each sequence's prefix length, as i32 `[batch]`.
pub fn prefix_lm() -> Result<Rules> {
    let rule = RuleBuilder::new();
    let prefix = rule.table(DType::I32, 1).int_at(&[rule.sequence()]);
    rule.build(None, Some(rule.key().less_than(prefix) | rule.key().at_most(rule.query())))
}

/// Longformer's: a window to both sides, and first tokens that see all and are seen by all. It captures two ints, the
/// window's reach and the number of those tokens.
pub fn local_and_global() -> Result<Rules> {
    let rule = RuleBuilder::new();
    let reach = rule.int_scalar();
    let global_tokens = rule.int_scalar();
    let is_near = (rule.query() - rule.key()).abs().at_most(reach);
    rule.build(None, Some(is_near | rule.query().less_than(global_tokens) | rule.key().less_than(global_tokens)))
}

/// Neighbourhood attention on a row-major image: a square about each pixel, which moves inwards at the edges. The sizes
/// are compiled in, which makes the divisions cheap.
pub fn neighbourhood(height: i32, width: i32, radius: i32) -> Result<Rules> {
    let rule = RuleBuilder::new();
    let centre_row = (rule.query() / width).clamp(radius, height - 1 - radius);
    let centre_column = (rule.query() % width).clamp(radius, width - 1 - radius);
    let rows_away = (rule.key() / width - centre_row).abs();
    let columns_away = (rule.key() % width - centre_column).abs();
    rule.build(None, Some(rows_away.at_most(radius) & columns_away.at_most(radius)))
}

/// T5's learnt bias. It captures [`t5_bucket_table`] as i32, and the biases as f32 `[buckets, heads]`.
pub fn t5_bias() -> Result<Rules> {
    let rule = RuleBuilder::new();
    let buckets = rule.table(DType::I32, 1);
    let biases = rule.table(DType::F32, 2);
    // A distance past either end of the table reads that end, which is the last bucket of its side.
    let bucket = buckets.int_at(&[rule.key() - rule.query() + buckets.extent(0) / 2]);
    rule.build(Some(rule.score() + biases.float_at(&[bucket, rule.head()])), None)
}

/// The bucket of each offset of a key from its query, from `-most_distance` to `most_distance`, in T5's encoder.
pub fn t5_bucket_table(buckets: i32, most_distance: i32) -> Vec<i32> {
    let each_side = buckets / 2;
    let exact = each_side / 2;
    let bucket = |offset: i32| {
        let distance = offset.abs();
        let share = (f64::from(distance) / f64::from(exact)).log2() / f64::from(most_distance / exact).log2();
        let far = exact + (share * f64::from(each_side - exact)) as i32;
        let on_its_side = if distance < exact { distance } else { far.min(each_side - 1) };
        if offset > 0 { each_side + on_its_side } else { on_its_side }
    };
    (-most_distance..=most_distance).map(bucket).collect()
}

/// Speculative decoding: the queries are a tree of drafts, whose keys follow the cached ones. It captures the count of
/// those cached keys as i32 `[batch]`, and whether draft `i` descends from draft `j` or is it, as bool `[drafts, drafts]`.
pub fn draft_tree() -> Result<Rules> {
    let rule = RuleBuilder::new();
    let draft = rule.key() - rule.table(DType::I32, 1).int_at(&[rule.sequence()]);
    let descends = rule.table(DType::Bool, 2).bool_at(&[rule.query(), draft]);
    rule.build(None, Some(draft.less_than(0) | descends))
}
