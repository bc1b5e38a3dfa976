//! Checks the inputs that only inference has: 8-bit values with their scales, latent caches, selected keys and draft tokens.

use flashcore_runtime::check::{expect_device, expect_dtype, invalid, padded};
use flashcore_runtime::{DType, Device, Float, Format, Mistake, Result, View};

use super::axes::extents;
use super::batch::Batch;
use super::descriptor::{MAX_LENGTH, Problem, Scoring, Storage};
use super::inputs::{Scales, Serving};

impl<'a> Serving<'a> {
    /// `q` is canonical.
    #[inline]
    pub fn checked(&self, device: &Device, q: &View, batch: &Batch) -> Result<Self> {
        let storage = &batch.storage;
        expect_types_to_match(storage)?;
        let mut checked = Self { scales: self.scales.checked(device, storage.query, q.shape()[1], batch)?, ..*self };
        if let Some(view) = self.key_indices {
            checked.key_indices = Some(per_query("key_indices", view, DType::I32, q, storage, device)?);
        }
        if let Some(view) = self.draft_mask {
            checked.draft_mask = Some(per_query("draft_mask", view, DType::Bool, q, storage, device)?);
        }
        Ok(checked)
    }
}

/// A cache may be narrower than its queries, as long as their products can hold its values exactly.
#[inline]
fn expect_types_to_match(storage: &Storage) -> Result<()> {
    let expected = match (storage.query, storage.cache) {
        (_, Format::Float8(_)) | (Format::Float(Float::F32), _) => return Ok(()),
        (query, cache) if query == cache => return Ok(()),
        (Format::Float8(_), _) => "type e4m3 or e5m2, as the queries have 8 bits".into(),
        (query, _) => format!("type {query}, as for the queries, or e4m3 or e5m2"),
    };
    Err(invalid(Mistake::DType, "k", expected, storage.cache))
}

impl<'a> Scales<'a> {
    /// `query` and `query_heads` are those of the queries that `self.q` is for.
    #[inline]
    pub fn checked(&self, device: &Device, query: Format, query_heads: usize, batch: &Batch) -> Result<Self> {
        let Storage { cache, kv_heads, latent, .. } = batch.storage;
        let sequences = batch.sizes.sequences;
        let mut checked = Self::default();
        if let Some(view) = self.q {
            checked.q = Some(scale("q_scale", view, query, [sequences, query_heads], device)?);
        }
        if let Some(view) = self.k {
            checked.k = Some(scale("k_scale", view, cache, [sequences, kv_heads], device)?);
        }
        match self.v {
            Some(_) if latent => {
                return Err(invalid(
                    Mistake::Value,
                    "v_scale",
                    "none, as a latent cache has only the keys' scale",
                    "one",
                ));
            }
            Some(view) => checked.v = Some(scale("v_scale", view, cache, [sequences, kv_heads], device)?),
            None if latent => checked.v = checked.k,
            None => {}
        }
        Ok(checked)
    }
}

/// Checks the scale of a tensor of `format`.
fn scale<'a>(name: &'static str, view: View<'a>, format: Format, to: [usize; 2], device: &Device) -> Result<View<'a>> {
    if !format.is_8_bit() {
        return Err(invalid(
            Mistake::Value,
            name,
            format!("none, as only 8-bit types have scales, not {format}"),
            "one",
        ));
    }
    expect_device(name, &view, device)?;
    expect_dtype(name, &view, DType::F32)?;
    let [_, _, sequences, heads] = padded(view.shape(), 1);
    let [_, _, sequence_stride, head_stride] = padded(view.strides(), 0);
    if view.shape().len() > 2 || ![1, to[0]].contains(&sequences) || ![1, to[1]].contains(&heads) {
        let expected = format!("a shape that broadcasts to [sequences, heads], {to:?}");
        return Err(invalid(Mistake::Shape, name, expected, format!("{:?}", view.shape())));
    }
    let stride = |extent: usize, stride: usize| if extent == 1 { 0 } else { stride };
    view.with_strides(
        &[sequences, heads, 1, 1],
        &[stride(sequences, sequence_stride), stride(heads, head_stride), 0, 0],
    )
}

/// Checks a table with a row for each query. Batched sequences may share one.
fn per_query<'a>(
    name: &'static str,
    view: View<'a>,
    dtype: DType,
    q: &View,
    storage: &Storage,
    device: &Device,
) -> Result<View<'a>> {
    expect_device(name, &view, device)?;
    expect_dtype(name, &view, dtype)?;
    let [batches, _, rows, _] = extents(q);
    let [_, batch_stride, row_stride, entry_stride] = padded(view.strides(), 0);
    let entries = match *view.shape() {
        [given_rows, entries] if given_rows == rows => entries,
        [given_batches, given_rows, entries]
            if !storage.packed_queries && [given_batches, given_rows] == [batches, rows] =>
        {
            entries
        }
        _ => {
            let axes = if storage.packed_queries { format!("{rows}") } else { format!("{batches}, {rows}") };
            let expected = format!("shape [{axes}, N], with a row for each query");
            return Err(invalid(Mistake::Shape, name, expected, format!("{:?}", view.shape())));
        }
    };
    if entries > MAX_LENGTH {
        return Err(invalid(Mistake::Shape, name, "at most 2^29 entries for a query", entries));
    }
    view.with_strides(&[batches, 1, rows, entries], &[batch_stride, 0, row_stride, entry_stride])
}

impl Problem {
    /// Refuses the inputs that only inference has. `feature` is the part of training that was asked for.
    pub(crate) fn expect_trainable(&self, feature: &str) -> Result<()> {
        let Storage { query, cache, latent, .. } = self.storage;
        if query.is_8_bit() || cache != query {
            let expected = format!("the queries' type, and 16 or 32 bits, with {feature}");
            return Err(invalid(Mistake::DType, "k", expected, cache));
        }
        let inputs = [
            ("latent", latent),
            ("key_indices", self.selected_keys.is_some()),
            ("draft_mask", self.scoring.draft_mask),
        ];
        match inputs.into_iter().find(|&(_, is_given)| is_given) {
            Some((name, _)) => Err(invalid(Mistake::Value, name, format!("none with {feature}"), "one")),
            None => Ok(()),
        }
    }

    /// Whether a query's scores over a shared prefix are the same wherever among its sharers' it stands.
    pub(super) fn can_share_prefixes(&self) -> bool {
        // All are named, so that a new rule does not compile until it has been thought about.
        let Scoring {
            scale_bits: _,
            softcap_bits: _,
            sinks: _,
            draft_mask: _,
            has_scales: _,
            window,
            bottom_right,
            mask,
            block_mask,
            alibi,
            dropout,
            rules,
        } = self.scoring;
        let sees_all_earlier_keys = window[0].is_none() && (window[1].is_none() || bottom_right);
        let has_placed_rules =
            mask.is_some() || block_mask.is_some() || alibi || rules.is_some() || self.selected_keys.is_some();
        let storage = &self.storage;
        let has_whole_sequences = storage.page_size.is_some() && !storage.has_q_lens && !storage.has_kv_starts;
        sees_all_earlier_keys && !has_placed_rules && dropout.is_none() && has_whole_sequences && !self.batch_invariant
    }
}
