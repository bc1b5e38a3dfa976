//! How dot products become logits on the CPU: the scale, the soft cap, ALiBi, the score rule and the masks, in that
//! order.

use std::f32::consts::LOG2_E;

use flashcore_runtime::cpu::{Exponential, Simd, mul_add, tanh};

use super::block::Block;
use super::call::{CpuInputs, Query};
use super::fragment::Fragment;
use super::places::Places;
use super::rows::MAX_ROWS;
use super::visibility::Tile;
use crate::expression::Evaluator;

/// A weight of less than about `2^-CUTOFF` of its row's largest is 0. All of those together are far below f32's
/// rounding, and a weight that is kept times any value from `2⁻²⁶` up, so any f16, is a normal number.
const CUTOFF: u32 = 100;

/// Gives the weight of a logit's distance below its row's maximum.
pub(crate) type Weigher = Exponential<CUTOFF>;

pub(crate) struct Rules<'a> {
    inputs: &'a CpuInputs<'a>,
    /// What the queries are multiplied by: the scale's sign, or 0.
    pub query_sign: f32,
    /// The scale's magnitude, if a later rule needs the scores scaled.
    early_scale: Option<f32>,
    /// What is left of it for the weights, which apply it for nothing. It is positive.
    pub late_scale: f32,
    pub weigher: Weigher,
    score_rule: Option<Evaluator>,
}

impl<'a> Rules<'a> {
    pub fn new(inputs: &'a CpuInputs<'a>) -> Self {
        let scoring = &inputs.problem.scoring;
        let magnitude = if scoring.scale() == 0.0 { 1.0 } else { scoring.scale().abs() };
        let is_early =
            scoring.softcap().is_some() || scoring.alibi || scoring.has_bias() || magnitude < Weigher::LEAST_RATE;
        let late_scale = if is_early { 1.0 } else { magnitude };
        Self {
            inputs,
            query_sign: scoring.scale() / magnitude,
            early_scale: is_early.then_some(magnitude),
            late_scale,
            weigher: Weigher::new(late_scale * LOG2_E),
            score_rule: scoring.score_rule().map(|routine| inputs.evaluator(routine)),
        }
    }

    /// The values of [`Tile::alibi`], if there are slopes.
    #[inline(always)]
    pub fn alibi(&self, block: &Block, first_key: usize) -> Option<[[f32; MAX_ROWS]; 2]> {
        if !self.inputs.problem.scoring.alibi {
            return None;
        }
        let diagonal =
            |query: Query| (self.inputs.diagonal(query.sequence, query.position) - first_key as isize) as f32;
        Some([block.map(|query| self.inputs.slope(&query)), block.map(diagonal)])
    }

    /// The value of [`Tile::places`].
    #[inline(always)]
    pub fn places(&self, block: &Block, first_key: usize) -> Option<Places> {
        if self.score_rule.is_some() { Some(Places::new(block, first_key)) } else { None }
    }

    /// What each row's dot products are multiplied by, if its values have 8 bits.
    #[inline(always)]
    pub fn scales(&self, block: &Block) -> Option<[f32; MAX_ROWS]> {
        if !self.inputs.problem.scoring.has_scales {
            return None;
        }
        Some(block.map(|query| self.inputs.scales(&query)[..2].iter().product()))
    }

    /// Whether a logit surely has no weight beside `row_max`, if its dot product and its bias are at most these.
    #[inline(always)]
    pub fn is_weightless(&self, dot_product: f32, bias: f32, row_max: f32) -> bool {
        // A slope may be negative, and a scale large. Twice the product covers its rounding, and a natural logit counts
        // more than a bit.
        !(self.inputs.problem.scoring.alibi || self.inputs.problem.scoring.has_scales || self.score_rule.is_some())
            && 2.0 * dot_product * self.early_scale.unwrap_or(1.0) + bias + (CUTOFF as f32) < row_max
    }

    /// Sets the soft cap's derivatives, if there is one.
    #[inline(always)]
    pub fn differentiate_cap<S: Simd, F: Fragment<S>>(&self, simd: S, dot_products: &F, derivatives: &mut F) {
        let (Some(scale), Some(cap)) = (self.early_scale, self.inputs.problem.scoring.softcap()) else { return };
        for index in 0..dot_products.len() {
            let [dot_product] = dot_products.load(index);
            let share = tanh(simd, simd.mul_f32s(dot_product, simd.splat_f32s(scale / cap)));
            *derivatives.vector(index) = mul_add(simd, simd.neg_f32s(share), share, simd.splat_f32s(1.0));
        }
    }

    /// Turns dot products into logits, but for [`Self::late_scale`]. `spare` has a tile's keys for each of their rows.
    #[inline(always)]
    pub fn apply<S: Simd>(&self, simd: S, tile: &Tile, scores: &mut impl Fragment<S>, spare: &mut [S::f32s]) {
        let scale = self.apply_before_rule(simd, tile, scores);
        self.apply_from_rule(simd, tile, scores, scale, spare);
    }

    /// Returns the scale, if the bias is still to apply it: the first rule that there is does so on its way.
    #[inline(always)]
    pub fn apply_before_rule<S: Simd>(&self, simd: S, tile: &Tile, scores: &mut impl Fragment<S>) -> Option<f32> {
        if let Some(scales) = tile.scales {
            multiply(simd, scores.of_rows(simd, scales), scores);
        }
        let mut scale = self.early_scale;
        if let Some(cap) = self.inputs.problem.scoring.softcap() {
            soft_cap(simd, scores, scale.take().unwrap_or(1.0), cap);
        }
        if let Some(alibi) = tile.alibi {
            add_alibi(simd, alibi, scores, scale.take().unwrap_or(1.0));
        }
        if let Some(scale) = scale.take_if(|_| tile.bias.is_none() || self.score_rule.is_some()) {
            multiply(simd, simd.splat_f32s(scale), scores);
        }
        scale
    }

    /// The rest of [`Self::apply`].
    #[inline(always)]
    pub fn apply_from_rule<S: Simd>(
        &self,
        simd: S,
        tile: &Tile,
        scores: &mut impl Fragment<S>,
        scale: Option<f32>,
        spare: &mut [S::f32s],
    ) {
        if let (Some(rule), Some(places)) = (&self.score_rule, tile.places) {
            places.evaluate(simd, rule, scores, None);
        }
        if let Some(bias) = tile.bias {
            scores.add_bias(simd, bias, scale.unwrap_or(1.0), spare);
        }
        if let Some(visible) = tile.visible {
            scores.hide(simd, visible);
        }
    }
}

#[inline(always)]
fn multiply<S: Simd>(simd: S, factors: S::f32s, scores: &mut impl Fragment<S>) {
    for index in 0..scores.len() {
        *scores.vector(index) = simd.mul_f32s(*scores.vector(index), factors);
    }
}

#[inline(always)]
fn add_alibi<S: Simd>(simd: S, [slopes, diagonals]: &[[f32; MAX_ROWS]; 2], scores: &mut impl Fragment<S>, scale: f32) {
    let slopes = simd.neg_f32s(scores.of_rows(simd, slopes));
    let diagonals = scores.of_rows(simd, diagonals);
    for index in 0..scores.len() {
        let distance = simd.abs_f32s(simd.sub_f32s(scores.keys(simd, index), diagonals));
        let score = scores.vector(index);
        *score = mul_add(simd, *score, simd.splat_f32s(scale), simd.mul_f32s(slopes, distance));
    }
}

#[inline(always)]
fn soft_cap<S: Simd>(simd: S, scores: &mut impl Fragment<S>, scale: f32, cap: f32) {
    for index in 0..scores.len() {
        let score = scores.vector(index);
        *score = simd.mul_f32s(simd.splat_f32s(cap), tanh(simd, simd.mul_f32s(*score, simd.splat_f32s(scale / cap))));
    }
}
