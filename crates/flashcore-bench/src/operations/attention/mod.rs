//! Attention, such as `attention:b=8,h=8,q=512,d=64,causal`.

mod exact;

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use flashcore_api::{Alignment, AttentionInputs, AttentionPlan, DType, Tuner, TuningReport};
use flashcore_kernels::reference::Accuracy;
use flashcore_runtime::sample;
use serde::Serialize;

use super::batch::{Batch, Storage, longest};
use super::mask::Mask;
use super::rule::{self, Rule, SOFTCAP};
use super::serving::{MOST_DRAFTS, Serving};
use crate::inputs::{Inputs, Periodic, Recipe};
use crate::operation::{Call, Curve, Operation, Planned, Runner, Sample, Verdict, Work};
use crate::settings::Settings;

/// The side of a block of a block mask.
const MASK_BLOCK: usize = 128;
/// A block mask is built on the host a block at a time.
const MAX_MASK_BLOCKS: usize = 1 << 28;
const DROPOUT: f32 = 0.1;
/// It spreads a row's weights over all of f32's exponents, the subnormal ones too.
const SHARPNESS: f32 = 25.0;
/// The elements of K that the reference may read, which keeps it to a fraction of a second.
const BOUNDS_BUDGET: usize = 1 << 25;

/// One case's sizes and settings. Causal masks and windows are aligned bottom-right.
#[derive(Clone, Debug, Serialize)]
pub struct Attention {
    #[serde(flatten)]
    batch: Batch,
    heads: usize,
    kv_heads: usize,
    head_dim: usize,
    value_dim: usize,
    causal: bool,
    /// The keys that a query sees before its own.
    window: Option<usize>,
    /// One block of the block mask in this many is open.
    block_period: Option<usize>,
    has_softcap: bool,
    has_alibi: bool,
    has_sinks: bool,
    dropout: f32,
    rule: Option<Rule>,
    mask: Option<Mask>,
    /// With queries, and so scores, [`SHARPNESS`] times as large.
    sharp: bool,
    #[serde(flatten)]
    serving: Serving,
    #[serde(skip)]
    dtype: DType,
}

impl Attention {
    pub fn parse(settings: &mut Settings) -> Result<Self> {
        let batch = Batch::parse(settings)?;
        let heads = settings.size("h")?.unwrap_or(8);
        let head_dim = settings.required_size("d")?;
        let mut mask = None;
        if let Some(name) = settings.word("mask") {
            ensure!(batch.is_plain(), "mask: it needs sequences of one length, with no pages and no unused keys");
            mask = Some(Mask::new(name, [batch.sequences(), heads, batch.queries[0], batch.keys[0]])?);
        }
        let mut rule = None;
        if let Some(name) = settings.word("rule") {
            ensure!(batch.is_plain(), "rule: it needs sequences of one length, with no pages and no unused keys");
            rule = Some(Rule::new(name, [batch.sequences(), heads, batch.queries[0], batch.keys[0]])?);
        }
        let is_biased = settings.flag("biased");
        let dtype = settings.dtype();
        let serving = Serving::parse(settings, &batch, dtype)?;
        let case = Self {
            batch,
            heads,
            kv_heads: settings.size("kv")?.unwrap_or(heads),
            head_dim,
            value_dim: settings.size("dv")?.or(serving.latent).unwrap_or(head_dim),
            causal: settings.flag("causal"),
            window: settings.size("window")?,
            block_period: settings.size("blocks")?,
            has_softcap: settings.flag("softcap") || is_biased,
            has_alibi: settings.flag("alibi") || is_biased,
            has_sinks: is_biased,
            dropout: if settings.flag("dropout") { DROPOUT } else { 0.0 },
            rule,
            mask,
            sharp: settings.flag("sharp"),
            serving,
            dtype,
        };
        ensure!(heads.is_multiple_of(case.kv_heads), "h: expected a multiple of kv");
        ensure!(
            case.serving.latent.is_none_or(|columns| columns == case.value_dim && columns <= head_dim),
            "latent: expected at most d, and no other dv"
        );
        if case.block_period.is_some() {
            ensure!(case.serving.selected.is_none() && rule.is_none(), "blocks: it does not go with selected or rule");
            ensure!(case.batch.is_even(), "blocks: it needs sequences of one length");
            let [rows, columns] = case.mask_grid();
            ensure!(rows * columns <= MAX_MASK_BLOCKS, "blocks: the mask has more than 2^28 blocks");
        }
        Ok(case)
    }

    pub fn is_trainable(&self) -> bool {
        self.serving.is_plain() && self.batch.key_storage != Storage::Paged
    }

    fn mask_grid(&self) -> [usize; 2] {
        [self.batch.queries[0].div_ceil(MASK_BLOCK), self.batch.most_room().div_ceil(MASK_BLOCK)]
    }

    fn is_open(&self, block_row: usize, block_column: usize) -> bool {
        self.block_period.is_none_or(|period| (block_row + block_column).is_multiple_of(period))
    }

    fn window(&self, sequence: usize, position: usize) -> Range<usize> {
        let keys = self.batch.keys[sequence];
        let after_own = (position + keys + 1).saturating_sub(self.batch.queries[sequence]);
        let start = self.window.map_or(0, |window| after_own.saturating_sub(window + 1));
        start..if self.causal { after_own } else { keys }
    }

    /// All that one query sees, one by one.
    fn seen_keys(&self, sequence: usize, position: usize) -> Vec<usize> {
        let selected = self.serving.selected_keys(sequence, position, self.window(sequence, position));
        let mut keys = selected.unwrap_or_else(|| self.visible_keys(sequence, position).flatten().collect());
        let first_draft = self.batch.keys[sequence].saturating_sub(self.batch.queries[sequence]);
        keys.retain(|&key| key < first_draft || self.serving.sees_draft(position, key - first_draft));
        keys.retain(|&key| self.mask.is_none_or(|mask| mask.shows(sequence, position, key)));
        keys.retain(|&key| self.rule.is_none_or(|rule| rule.shows(position, key)));
        keys
    }

    /// The runs of keys that one query's window and the block mask leave.
    fn visible_keys(&self, sequence: usize, position: usize) -> impl Iterator<Item = Range<usize>> {
        let Range { start, end } = self.window(sequence, position);
        (start / MASK_BLOCK..end.div_ceil(MASK_BLOCK))
            .filter(move |&block| self.is_open(position / MASK_BLOCK, block))
            .map(move |block| start.max(block * MASK_BLOCK)..end.min((block + 1) * MASK_BLOCK))
    }

    /// The pairs of a query and a key that it sees, in one head.
    fn visible_pairs(&self) -> usize {
        let mut pairs = 0;
        for (sequence, &queries) in self.batch.queries.iter().enumerate() {
            for position in 0..queries {
                if self.serving.tree || self.mask.is_some() || self.rule.is_some_and(|rule| rule.is_mask()) {
                    pairs += self.seen_keys(sequence, position).len();
                    continue;
                }
                let visible: usize = self.visible_keys(sequence, position).map(|run| run.len()).sum();
                pairs += visible.min(self.serving.selected.unwrap_or(visible));
            }
        }
        pairs
    }

    /// How many rows a reference can compute if it may read `budget` elements of K.
    fn affordable_rows(&self, budget: usize) -> usize {
        budget / (self.batch.total_keys().div_ceil(self.batch.sequences()) * self.head_dim)
    }

    fn softcap(&self) -> f32 {
        if self.has_softcap { SOFTCAP } else { 0.0 }
    }

    pub fn builder(&self) -> Result<flashcore_api::Attention> {
        let keys_after = if self.causal { Some(0) } else { None };
        let mut attention = flashcore_api::Attention::new().window(self.window, keys_after);
        if self.serving.shares_prefixes {
            attention = attention.share_prefixes();
        }
        if let Some(rule) = &self.rule {
            attention = attention.rules(rule.rules()?);
        }
        Ok(attention.align(Alignment::BottomRight).softcap(self.softcap()).dropout(self.dropout))
    }

    /// The same, as the kernels' crate takes it.
    pub fn options(&self) -> Result<flashcore_kernels::Options> {
        Ok(flashcore_kernels::Options {
            causal: self.causal,
            window: [self.window, None],
            alignment: Some(Alignment::BottomRight),
            softcap: self.softcap(),
            shares_prefixes: self.serving.shares_prefixes,
            dropout: self.dropout,
            rules: self.rule.as_ref().map(Rule::rules).transpose()?,
            ..Default::default()
        })
    }

    fn validate<'a>(&self, inputs: &'a Inputs) -> Result<flashcore_kernels::Call<'a>> {
        Ok(flashcore_kernels::Call::new(&inputs.device, &self.options()?, &self.arguments(inputs))?)
    }

    pub fn arguments<'a>(&self, inputs: &'a Inputs) -> AttentionInputs<'a> {
        let tensors = &inputs.tensors;
        let mut arguments = self.serving.arguments(tensors);
        for (&name, tensor) in tensors {
            arguments = match name {
                "cu_seqlens_q" => arguments.cu_seqlens_q(tensor),
                "cu_seqlens_k" => arguments.cu_seqlens_k(tensor),
                "kv_lens" => arguments.kv_lens(tensor),
                "page_table" => arguments.page_table(tensor),
                "mask" => arguments.mask(tensor),
                "block_mask" => arguments.block_mask(tensor, [MASK_BLOCK; 2]),
                "full_blocks" => arguments.full_blocks(tensor),
                "alibi_slopes" => arguments.alibi_slopes(tensor),
                "sinks" => arguments.sinks(tensor),
                "dropout_seed" => arguments.dropout_seed(tensor),
                // The arguments borrow this small list, and a case asks for them only a few times.
                rule::TABLE => arguments.captures(Box::leak(Box::new(rule::captures(Some(tensor))))),
                _ => arguments,
            };
        }
        arguments
    }
}

impl Operation for Attention {
    fn recipe(&self) -> Result<Recipe> {
        let batch = &self.batch;
        let mut tensors = batch.tables();
        let Serving { query_type, cache_type, latent, .. } = self.serving;
        let q = Periodic::normal(1, query_type, &batch.query_shape(self.heads, self.head_dim))?;
        tensors.insert("q", if self.sharp { q.scaled(SHARPNESS)? } else { q });
        tensors.insert("k", Periodic::normal(2, cache_type, &batch.key_shape(self.kv_heads, self.head_dim))?);
        if latent.is_none() {
            tensors.insert("v", Periodic::normal(3, cache_type, &batch.key_shape(self.kv_heads, self.value_dim))?);
        }
        let window = |sequence, position| self.window(sequence, position);
        tensors.extend(self.serving.tensors(batch, [self.heads, self.kv_heads], window)?);
        if self.block_period.is_some() {
            let [rows, columns] = self.mask_grid();
            let open = (0..rows * columns).map(|place| self.is_open(place / columns, place % columns));
            tensors.insert("block_mask", Periodic::booleans(open, &[rows, columns]));
        }
        if let Some(mask) = &self.mask {
            tensors.insert("mask", mask.tensor(5, self.dtype)?);
        }
        if let Some(rule) = &self.rule {
            tensors.extend(rule.tensors(MASK_BLOCK)?);
        }
        if self.has_alibi {
            tensors.insert("alibi_slopes", rule::alibi_slopes(self.heads)?);
        }
        if self.has_sinks {
            tensors.insert("sinks", Periodic::normal(4, DType::F32, &[self.heads])?);
        }
        if self.dropout > 0.0 {
            tensors.insert("dropout_seed", Periodic::integers([1, 2], &[2]));
        }
        Ok(Recipe { tensors, matrices: Vec::new() })
    }

    fn work(&self, _: &Recipe) -> Work {
        let columns = (self.head_dim + self.value_dim) as f64;
        let Serving { query_type, cache_type, latent, selected, .. } = self.serving;
        let queries = self.batch.total_queries();
        let keys = self.batch.distinct_keys().min(selected.map_or(usize::MAX, |slots| slots * queries));
        let query_bytes = self.head_dim * query_type.size() + self.value_dim * self.dtype.size();
        let key_bytes = (self.head_dim + if latent.is_some() { 0 } else { self.value_dim }) * cache_type.size();
        Work {
            useful_flops: 2.0 * self.heads as f64 * self.visible_pairs() as f64 * columns,
            bytes: (queries * self.heads) as f64 * query_bytes as f64
                + (keys * self.kv_heads) as f64 * key_bytes as f64,
            sequences: Some(self.batch.sequences()),
            density: None,
            is_cold: longest(&self.batch.queries) <= MOST_DRAFTS,
        }
    }

    fn exact_sample(&self, recipe: &Recipe) -> Sample {
        self.exact_out_sample(recipe)
    }

    fn check(&self, inputs: &Inputs, out: &[f32]) -> Result<Verdict> {
        let stride = sample::stride(out.len() / self.value_dim, self.affordable_rows(BOUNDS_BUDGET).clamp(8, 512));
        let accuracy = Accuracy::of(&self.validate(inputs)?, out, None, stride)?;
        let has_f16_tolerance = self.dtype == DType::F16 && !self.has_sinks && !self.sharp;
        let meets_tolerance = !has_f16_tolerance || accuracy.share_of_f16_tolerance <= 1.0;
        Ok(Verdict { error: accuracy.out.error, is_accurate: accuracy.is_within_bounds() && meets_tolerance })
    }

    fn kernels(&self, inputs: &Inputs) -> Result<Vec<String>> {
        Ok(self.builder()?.kernels(&inputs.device, self.arguments(inputs))?)
    }

    fn tune(&self, inputs: &Inputs, tuner: Tuner) -> Result<TuningReport> {
        Ok(self.builder()?.tune(&inputs.device, self.arguments(inputs), tuner)?)
    }

    fn plan(&self, inputs: &Inputs, kernel: Option<&str>) -> Result<Planned> {
        let mut builder = self.builder()?;
        if let Some(kernel) = kernel {
            builder = builder.kernel(kernel);
        }
        let plan = builder.plan(&inputs.device, self.arguments(inputs))?;
        Ok(Planned {
            kernel: plan.kernel().into(),
            workspace_bytes: plan.workspace_bytes(),
            output: plan.new_output(self.arguments(inputs))?.out,
            plan: Box::new(plan),
        })
    }

    fn runner<'a>(&self, inputs: &'a Inputs) -> Runner<'a> {
        let arguments = self.arguments(inputs);
        Box::new(move |planned, stream| {
            let plan: &AttentionPlan = planned.plan.downcast_ref().context("the plan is for another operation")?;
            Ok(plan.run(stream, arguments, &mut planned.output, None)?)
        })
    }

    fn call<'a>(&self, inputs: &'a Inputs) -> Result<Call<'a>> {
        Ok(Call::Attention(self.validate(inputs)?))
    }

    fn python_peers(&self) -> (&'static str, serde_json::Value) {
        let module = if !self.serving.is_plain() {
            "serving"
        } else if self.dropout > 0.0 {
            "training"
        } else if self.rule.is_some() {
            "rules"
        } else {
            "attention"
        };
        (module, serde_json::json!(self))
    }

    fn has_8_bit_products(&self) -> bool {
        self.serving.query_type.size() == 1
    }

    fn curve(&self) -> Option<Curve> {
        if !self.batch.is_even() || !self.serving.is_plain() {
            return None;
        }
        let queries = self.batch.queries[0];
        Some(if queries == 1 { Curve::Keys(self.batch.most_room()) } else { Curve::Length(queries) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pairs(settings: &str) -> usize {
        Attention::parse(&mut Settings::parse(settings).unwrap()).unwrap().visible_pairs()
    }

    #[test]
    fn only_visible_pairs_count() {
        assert_eq!(pairs("q=4,k=300,d=8"), 1200);
        assert_eq!(pairs("q=4,d=8,causal"), 10);
        assert_eq!(pairs("q=2,k=300,length=200,d=8,causal"), 399);
        assert_eq!(pairs("q=4,d=8,causal,window=1"), 7);
        assert_eq!(pairs("q=512,d=8,blocks=4"), 512 * 128);
        assert_eq!(pairs("b=2,q=8,d=8,mask=padding"), 8 * (8 + 5));
        assert_eq!(pairs("b=2,q=8,d=8,mask=eager"), 36 + 30);
        assert!(pairs("q=200,d=8,mask=random").abs_diff(20_100) < 400);
        assert_eq!(pairs("q=4,d=8,causal,selected=2"), 7);
        assert_eq!(pairs("q=4,k=14,d=8,causal,tree"), 40 + 8);
        assert_eq!(pairs("q=16,d=8,rule=documents"), 15 + 1 + 6 + 21 + 1);
        assert_eq!(pairs("q=3+2x1,k=5+7+9,d=8,causal"), 12 + 7 + 9);
    }
}
