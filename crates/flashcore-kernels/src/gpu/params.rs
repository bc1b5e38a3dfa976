//! The host's side of the parameters in `cuda/attention`.

use flashcore_runtime::compile::Source;
use flashcore_runtime::cuda::{Divisor, Operand};
use flashcore_runtime::{DType, View, apply, device_struct};

use crate::expression::{DeviceCaptures, Rules};
use crate::problem::{Batch, Call, MaskType, Scales, Scoring, Storage};

/// `Batch` in `sequence.cuh`.
#[derive(Clone, Copy)]
#[apply(device_struct)]
pub(crate) struct DeviceBatch {
    cu_seqlens_q: u64,
    cu_seqlens_k: u64,
    q_lens: u64,
    kv_lens: u64,
    kv_starts: u64,
    pages: u64,
    fault_word: u64,
    pages_stride: u64,
    sequences: u32,
    page_count: u32,
    query_rows: u32,
    key_rows: u32,
    max_queries: u32,
    max_keys: u32,
}

impl DeviceBatch {
    pub fn of(batch: &Batch, fault_word: u64) -> Self {
        let Batch { tables, sizes, k, .. } = batch;
        let address = |table: &Option<View>| table.as_ref().map_or(0, |table| table.as_ptr() as u64);
        Self {
            cu_seqlens_q: address(&tables.cu_seqlens_q),
            cu_seqlens_k: address(&tables.cu_seqlens_k),
            q_lens: address(&tables.q_lens),
            kv_lens: address(&tables.kv_lens),
            kv_starts: address(&tables.kv_starts),
            pages: address(&tables.page_table),
            fault_word,
            pages_stride: tables.page_table.map_or(0, |table| table.strides()[0] as u64),
            sequences: sizes.sequences as u32,
            page_count: k.shape()[0] as u32,
            query_rows: sizes.query_rows as u32,
            key_rows: k.shape()[2] as u32,
            max_queries: sizes.max_queries as u32,
            max_keys: sizes.max_keys as u32,
        }
    }

    /// Adds the settings that `sequence.cuh` reads.
    pub fn configure(source: Source, storage: &Storage, bottom_right: bool) -> Source {
        source
            .set("packed_queries", storage.packed_queries)
            .set("packed_keys", storage.packed_keys)
            .set("has_q_lens", storage.has_q_lens)
            .set("has_kv_lens", storage.has_kv_lens)
            .set("has_kv_starts", storage.has_kv_starts)
            .set("page_size", storage.page_size.unwrap_or(0))
            .set("bottom_right", bottom_right)
    }
}

/// `Masks` in `masks.cuh`.
#[derive(Clone, Copy)]
#[apply(device_struct)]
pub(crate) struct DeviceMasks {
    dense: Operand,
    blocks: Operand,
    full_blocks: Operand,
    block_rows: Divisor,
    block_columns: Divisor,
    has_pairs: u32,
    draft_columns: u32,
    drafts: Operand,
}

impl DeviceMasks {
    pub fn of(call: &Call) -> Self {
        Self {
            dense: Operand::of(call.mask),
            blocks: Operand::of(call.block_mask),
            full_blocks: Operand::of(call.full_blocks),
            block_rows: Divisor::new(call.problem.scoring.block_mask.map_or(1, |[rows, _]| rows)),
            block_columns: Divisor::new(call.problem.scoring.block_mask.map_or(1, |[_, columns]| columns)),
            has_pairs: (call.mask.as_ref().is_some_and(has_aligned_pairs) && !call.problem.storage.has_kv_starts)
                .into(),
            draft_columns: call.serving.draft_mask.map_or(0, |mask| mask.shape()[3] as u32),
            drafts: Operand::of(call.serving.draft_mask),
        }
    }

    /// Adds the settings that `masks.cuh` reads.
    pub fn configure(source: Source, scoring: &Scoring) -> Source {
        source
            .set_type("MaskElement", scoring.mask.map_or(DType::Bool, MaskType::dtype))
            .set("boolean_mask", scoring.mask == Some(MaskType::Boolean))
            .set("additive_mask", matches!(scoring.mask, Some(MaskType::Additive(_))))
            .set("block_mask", scoring.block_mask.is_some())
            .set("mask_rule", scoring.mask_rule().is_some())
            .set("draft_mask", scoring.draft_mask)
    }
}

/// Whether each even column of `mask` lies, with the next, at a multiple of their size.
fn has_aligned_pairs(mask: &View) -> bool {
    let strides = mask.strides();
    strides[3] == 1
        && strides[..3].iter().all(|stride| stride.is_multiple_of(2))
        && mask.as_ptr().addr().is_multiple_of(2 * mask.dtype().size())
}

/// `Dropout` in `dropout.cuh`.
#[derive(Clone, Copy, Default)]
#[apply(device_struct)]
struct DeviceDropout {
    seed_words: u64,
    threshold: u32,
    kept_share: f32,
    gain: f32,
}

impl DeviceDropout {
    fn of(call: &Call) -> Self {
        let (Some(dropout), Some(seed)) = (call.problem.scoring.dropout, call.dropout_seed) else {
            return Self::default();
        };
        Self {
            seed_words: seed.as_ptr() as u64,
            threshold: dropout.threshold,
            kept_share: dropout.kept_share() as f32,
            gain: dropout.kept_share().recip() as f32,
        }
    }
}

/// `Scale` in `scales.cuh`.
#[derive(Clone, Copy, Default)]
#[apply(device_struct)]
pub(crate) struct DeviceScale {
    data: u64,
    sequence_stride: u64,
    head_stride: u64,
}

impl DeviceScale {
    pub fn of(scale: Option<View>) -> Self {
        let Some(view) = scale else { return Self::default() };
        Self {
            data: view.as_ptr() as u64,
            sequence_stride: view.strides()[0] as u64,
            head_stride: view.strides()[1] as u64,
        }
    }
}

/// `Scales` in `scales.cuh`.
#[derive(Clone, Copy)]
#[apply(device_struct)]
struct DeviceScales {
    q: DeviceScale,
    k: DeviceScale,
    v: DeviceScale,
    heads_per_kv_head: Divisor,
}

impl DeviceScales {
    fn of(scales: &Scales, heads_per_kv_head: usize) -> Self {
        let [q, k, v] = [scales.q, scales.k, scales.v].map(DeviceScale::of);
        Self { q, k, v, heads_per_kv_head: Divisor::new(heads_per_kv_head) }
    }
}

/// `Scoring` in `rules.cuh`.
#[derive(Clone, Copy)]
#[apply(device_struct)]
pub(crate) struct DeviceScoring {
    masks: DeviceMasks,
    alibi_slopes: Operand,
    sinks: Operand,
    scale: f32,
    softcap: f32,
    dropout: DeviceDropout,
    scales: DeviceScales,
    captures: DeviceCaptures,
}

impl DeviceScoring {
    pub fn of(call: &Call) -> Self {
        let scoring = &call.problem.scoring;
        Self {
            masks: DeviceMasks::of(call),
            alibi_slopes: Operand::of(call.alibi_slopes),
            sinks: Operand::of(call.sinks),
            scale: scoring.scale().abs(),
            softcap: scoring.softcap().unwrap_or(0.0),
            dropout: DeviceDropout::of(call),
            scales: DeviceScales::of(&call.serving.scales, call.problem.group()),
            captures: DeviceCaptures::of(call.rules.as_ref()),
        }
    }

    /// Adds the settings that `rules.cuh` reads, but for the window's.
    pub fn configure(source: Source, scoring: &Scoring) -> Source {
        Rules::configure(scoring.rules, DeviceMasks::configure(source, scoring))
            .set("negative_scale", scoring.scale() < 0.0)
            .set("softcap", scoring.softcap().is_some())
            .set("alibi", scoring.alibi)
            .set("sinks", scoring.sinks)
            .set("dropout", scoring.dropout.is_some())
            .set("has_scales", scoring.has_scales)
    }
}
