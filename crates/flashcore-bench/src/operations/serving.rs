//! What an attention case may have of inference: `cache=e4m3`, `fp8`, `latent=512`, `selected=2048`, `tree` and `shared`.

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::{Result, ensure};
use flashcore_api::{AttentionInputs, DType, Tensor};
use serde::Serialize;

use super::batch::{Batch, Storage, longest};
use crate::inputs::Periodic;
use crate::settings::Settings;

/// The table of selected keys is built on the host an entry at a time.
const MAX_INDICES: usize = 1 << 28;
/// As many draft tokens as anyone verifies at once.
pub const MOST_DRAFTS: usize = 16;

#[derive(Clone, Debug, Serialize)]
pub struct Serving {
    #[serde(skip)]
    pub query_type: DType,
    #[serde(skip)]
    pub cache_type: DType,
    /// The columns of a key that are its value.
    pub latent: Option<usize>,
    /// The slots of each query, which it fills from the keys of its window.
    pub selected: Option<usize>,
    /// Whether each sequence's queries are a binary tree of draft tokens.
    pub tree: bool,
    pub shares_prefixes: bool,
}

impl Serving {
    /// `dtype` is that of the case, and of its output.
    pub fn parse(settings: &mut Settings, batch: &Batch, dtype: DType) -> Result<Self> {
        let is_all_fp8 = settings.flag("fp8");
        ensure!(!is_all_fp8 || dtype == DType::BF16, "fp8: its output is bf16, so it needs that word too");
        let query_type = if is_all_fp8 { DType::E4M3 } else { dtype };
        let serving = Self {
            query_type,
            cache_type: settings.named_dtype("cache")?.unwrap_or(query_type),
            latent: settings.size("latent")?,
            selected: settings.size("selected")?,
            tree: settings.flag("tree"),
            shares_prefixes: settings.flag("shared"),
        };
        let indices = serving.selected.unwrap_or(0) * batch.total_queries();
        ensure!(indices <= MAX_INDICES, "selected: there are more than 2^28 indices");
        let has_drafts = batch.query_storage == Storage::Batched && longest(&batch.queries) <= MOST_DRAFTS;
        ensure!(!serving.tree || has_drafts, "tree: it needs sequences of one length, up to {MOST_DRAFTS}");
        Ok(serving)
    }

    /// Whether it has nothing that a plain case lacks.
    pub fn is_plain(&self) -> bool {
        let has_one_wide_type = self.cache_type == self.query_type && self.cache_type.size() > 1;
        has_one_wide_type && self.latent.is_none() && self.selected.is_none() && !self.tree && !self.shares_prefixes
    }

    /// What an 8-bit tensor's values are multiplied by in one KV head. The values then stay near 1.
    pub fn scale(dtype: DType, kv_head: usize) -> f64 {
        if dtype.size() == 1 { 0.75 + (kv_head % 4) as f64 / 8.0 } else { 1.0 }
    }

    /// One key at random from each of as many equal stretches of `window` as there are slots, in no order.
    pub fn selected_keys(&self, sequence: usize, position: usize, window: Range<usize>) -> Option<Vec<usize>> {
        let count = self.selected?.min(window.len());
        let mut random = fastrand::Rng::with_seed((sequence as u64) << 32 | position as u64);
        let edge = |slot: usize| window.start + slot * window.len() / count;
        let mut keys: Vec<usize> = (0..count).map(|slot| random.usize(edge(slot)..edge(slot + 1))).collect();
        random.shuffle(&mut keys);
        Some(keys)
    }

    /// Whether a sequence's query at `position` sees its new token `draft`: in a tree, only if it descends from that.
    pub fn sees_draft(&self, position: usize, draft: usize) -> bool {
        let mut ancestors = std::iter::successors(Some(position), |&node| Some(node.checked_sub(1)? / 2));
        !self.tree || ancestors.any(|ancestor| ancestor == draft)
    }

    /// Its tensors but for Q, K and V. `window` gives that of a query, from its sequence and position.
    pub fn tensors(
        &self,
        batch: &Batch,
        [heads, kv_heads]: [usize; 2],
        window: impl Fn(usize, usize) -> Range<usize>,
    ) -> Result<BTreeMap<&'static str, Periodic>> {
        let mut tensors = BTreeMap::new();
        let mut scaled = vec![("q_scale", self.query_type, heads), ("k_scale", self.cache_type, kv_heads)];
        if self.latent.is_none() {
            scaled.push(("v_scale", self.cache_type, kv_heads));
        }
        for (name, dtype, count) in scaled.into_iter().filter(|(_, dtype, _)| dtype.size() == 1) {
            let scales = (0..count).map(|head| Self::scale(dtype, head / (count / kv_heads)) as f32);
            tensors.insert(name, Periodic::floats(scales.collect(), DType::F32, &[count])?);
        }
        if let Some(slots) = self.selected {
            let mut indices = Vec::new();
            for (sequence, &queries) in batch.queries.iter().enumerate() {
                for position in 0..queries {
                    let end = indices.len() + slots;
                    indices
                        .extend(self.selected_keys(sequence, position, window(sequence, position)).unwrap_or_default());
                    // As an i32 it is -1.
                    indices.resize(end, usize::MAX);
                }
            }
            let mut shape = batch.query_shape(1, slots);
            shape.remove(1);
            tensors.insert("key_indices", Periodic::integers(indices, &shape));
        }
        if self.tree {
            let drafts = batch.queries[0];
            let seen = (0..drafts * drafts).map(|place| self.sees_draft(place / drafts, place % drafts));
            tensors.insert("draft_mask", Periodic::booleans(seen, &[drafts, drafts]));
        }
        Ok(tensors)
    }

    /// The start of a call's arguments: Q, K and V, and those of [`Self::tensors`].
    pub fn arguments<'a>(&self, tensors: &'a BTreeMap<&'static str, Tensor>) -> AttentionInputs<'a> {
        let mut arguments = match self.latent {
            Some(value_dim) => AttentionInputs::latent(&tensors["q"], &tensors["k"], value_dim),
            None => AttentionInputs::new(&tensors["q"], &tensors["k"], &tensors["v"]),
        };
        for (&name, tensor) in tensors {
            arguments = match name {
                "q_scale" => arguments.q_scale(tensor),
                "k_scale" => arguments.k_scale(tensor),
                "v_scale" => arguments.v_scale(tensor),
                "key_indices" => arguments.key_indices(tensor),
                "draft_mask" => arguments.draft_mask(tensor),
                _ => arguments,
            };
        }
        arguments
    }
}
