//! Some rows of attention's results in f64, as the definition reads. Every contender is compared with them.

use super::Attention;
use crate::inputs::{PERIOD, Periodic, Recipe};
use crate::operation::Sample;
use crate::operations::rule::capped;
use crate::operations::serving::Serving;

/// The elements of K that a sample may read, which keeps it to a fraction of a second.
const BUDGET: usize = 1 << 24;

#[derive(Clone, Copy)]
struct Query {
    sequence: usize,
    head: usize,
    position: usize,
    /// In `q` and in the output.
    row: usize,
}

/// `Σ factor · row` over rows of `tensor`, in its first `columns`.
fn sum_of_rows(tensor: &Periodic, columns: usize, factors: &[(usize, f64)]) -> Vec<f64> {
    let pitch = tensor.shape[tensor.shape.len() - 1];
    let sum = |column: usize| factors.iter().map(|(row, factor)| factor * tensor.at(row * pitch + column)).sum();
    (0..columns).map(sum).collect()
}

impl Attention {
    fn kv_head(&self, query: Query) -> usize {
        query.head / (self.heads / self.kv_heads)
    }

    /// The row in `k` of each key that a query sees, and its weight.
    fn exact_weights(&self, recipe: &Recipe, query: Query) -> Vec<(usize, f64)> {
        let Query { sequence, head, position, .. } = query;
        let tensors = &recipe.tensors;
        let [q, k] = ["q", "k"].map(|name| &tensors[name]);
        let [query_scale, cache_scale] = [q.dtype, k.dtype].map(|dtype| Serving::scale(dtype, self.kv_head(query)));
        let key_rows = self.batch.key_rows(sequence, self.kv_head(query), self.kv_heads);
        let own_place = (position + key_rows.len()) as f64 - self.batch.queries[sequence] as f64;
        let mut weights = Vec::new();
        for key in self.seen_keys(sequence, position) {
            let row = key_rows[key];
            let product = |column| q.at(query.row * self.head_dim + column) * k.at(row * self.head_dim + column);
            let dot: f64 = (0..self.head_dim).map(product).sum();
            let mut score = dot * query_scale * cache_scale / (self.head_dim as f64).sqrt();
            if self.has_softcap {
                score = capped(score);
            }
            if self.has_alibi {
                score -= tensors["alibi_slopes"].at(head) * (own_place - key as f64).abs();
            }
            if let Some(rule) = &self.rule {
                score = rule.new_score(tensors, score, [head, position, key]);
            }
            if let Some(mask) = &self.mask {
                score += mask.bias(&tensors["mask"], head, position, key);
            }
            // Even sharp scores are far too small to overflow an f64 exponential.
            weights.push((row, score.exp()));
        }
        let sink = if self.has_sinks { tensors["sinks"].at(head).exp() } else { 0.0 };
        let total = weights.iter().fold(sink, |total, (_, weight)| total + weight);
        weights.into_iter().map(|(row, weight)| (row, if total > 0.0 { weight / total } else { 0.0 })).collect()
    }

    fn exact_out(&self, recipe: &Recipe, query: Query) -> Vec<f64> {
        let v = recipe.tensors.get("v").unwrap_or(&recipe.tensors["k"]);
        let sums = sum_of_rows(v, self.value_dim, &self.exact_weights(recipe, query));
        sums.into_iter().map(|sum| sum * Serving::scale(v.dtype, self.kv_head(query))).collect()
    }

    fn exact_d_q(&self, recipe: &Recipe, query: Query) -> Vec<f64> {
        let [k, v, d_out] = ["k", "v", "d_out"].map(|name| &recipe.tensors[name]);
        let width = self.value_dim;
        let d_weight = |row: usize| -> f64 {
            (0..width).map(|column| d_out.at(query.row * width + column) * v.at(row * width + column)).sum()
        };
        let mut factors = self.exact_weights(recipe, query);
        let delta: f64 = factors.iter().map(|&(row, weight)| weight * d_weight(row)).sum();
        for (row, factor) in &mut factors {
            *factor *= (d_weight(*row) - delta) / (self.head_dim as f64).sqrt();
        }
        sum_of_rows(k, self.head_dim, &factors)
    }

    /// Its rows go evenly through the sequences, so that short ones are seen beside long ones. With dropout it is empty,
    /// since each library drops other weights.
    fn sample(&self, exact_row: impl Fn(Query) -> Vec<f64>) -> Sample {
        let rows = if self.dropout > 0.0 { 0 } else { self.affordable_rows(BUDGET).clamp(4, 64) };
        let mut sample = Sample::default();
        for number in 0..rows {
            let sequence = number * self.batch.sequences() / rows;
            let head = number * PERIOD % self.heads;
            let position = (number + 1) * PERIOD % self.batch.queries[sequence];
            let row = self.batch.query_row(sequence, head, self.heads, position);
            let values = exact_row(Query { sequence, head, position, row });
            sample.places.extend(row * values.len()..(row + 1) * values.len());
            sample.values.extend(values);
        }
        sample
    }

    pub(super) fn exact_out_sample(&self, recipe: &Recipe) -> Sample {
        self.sample(|query| self.exact_out(recipe, query))
    }

    /// It is empty where a score's derivative is not the scale.
    pub fn exact_d_q_sample(&self, recipe: &Recipe) -> Sample {
        if self.has_softcap || self.rule.is_some_and(|rule| !rule.has_slope_one()) {
            return Sample::default();
        }
        self.sample(|query| self.exact_d_q(recipe, query))
    }
}
