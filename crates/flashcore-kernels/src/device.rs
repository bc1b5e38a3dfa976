//! How a GPU reads a call: the crate's CUDA sources, and the host's side of `cuda/attention`.

use flashcore_runtime::compile::{File, Source, Target};
use flashcore_runtime::cuda::{Divisor, Operand, Specs};
use flashcore_runtime::{DType, View, cuda_file};

use crate::expression::{DeviceCaptures, Rules};
use crate::problem::{Batch, Call, MaskType, Scales, Scoring, Storage};

/// Every CUDA source of this crate.
pub const FILES: &[File] = &[
    cuda_file!("attention/branchless.cuh"),
    cuda_file!("attention/copy_tile.cuh"),
    cuda_file!("attention/dropout.cuh"),
    cuda_file!("attention/fragment_masks.cuh"),
    cuda_file!("attention/masks.cuh"),
    cuda_file!("attention/merging.cuh"),
    cuda_file!("attention/rules.cuh"),
    cuda_file!("attention/scales.cuh"),
    cuda_file!("attention/sequence.cuh"),
    cuda_file!("attention/store_rows.cuh"),
    cuda_file!("attention/window.cuh"),
    cuda_file!("backward/backward_portable.cu"),
    cuda_file!("backward/backward_sm80.cu"),
    cuda_file!("backward/backward_sm90.cu"),
    cuda_file!("backward/clear_padding.cu"),
    cuda_file!("backward/convert_table.cu"),
    cuda_file!("backward/finish_queries.cu"),
    cuda_file!("backward/fixed_point.cuh"),
    cuda_file!("backward/hidden_keys.cuh"),
    cuda_file!("backward/mask_gradient.cu"),
    cuda_file!("backward/owners.cuh"),
    cuda_file!("backward/pair.cuh"),
    cuda_file!("backward/params.cuh"),
    cuda_file!("backward/parts.cuh"),
    cuda_file!("backward/plan_units.cuh"),
    cuda_file!("backward/prepare_rows.cu"),
    cuda_file!("backward/refine_deltas.cu"),
    cuda_file!("backward/refine_lse.cu"),
    cuda_file!("backward/refine_portable.cu"),
    cuda_file!("backward/row_sums.cuh"),
    cuda_file!("backward/scores.cuh"),
    cuda_file!("backward/sink_gradient.cu"),
    cuda_file!("backward/sm80/row_walk.cuh"),
    cuda_file!("backward/sm80/squares.cuh"),
    cuda_file!("backward/sm80/tiles.cuh"),
    cuda_file!("backward/sm90/consumer.cuh"),
    cuda_file!("backward/sm90/divided_keys.cuh"),
    cuda_file!("backward/sm90/divided_roles.cuh"),
    cuda_file!("backward/sm90/producer.cuh"),
    cuda_file!("backward/sm90/products.cuh"),
    cuda_file!("backward/sm90/shared.cuh"),
    cuda_file!("backward/sm90/writer.cuh"),
    cuda_file!("backward/steps.cuh"),
    cuda_file!("backward/table_gradients.cu"),
    cuda_file!("backward/table_sums.cuh"),
    cuda_file!("backward/unit.cuh"),
    cuda_file!("backward/walk_units.cu"),
    cuda_file!("cache/append.cu"),
    cuda_file!("cache/copy_pages.cu"),
    cuda_file!("cache/values.cuh"),
    cuda_file!("expression/classify_rule.cu"),
    cuda_file!("expression/evaluate.cuh"),
    cuda_file!("expression/read_lists.cu"),
    cuda_file!("expression/routines.cuh"),
    cuda_file!("forward/attention_portable.cu"),
    cuda_file!("forward/attention_sm80.cu"),
    cuda_file!("forward/attention_sm90.cu"),
    cuda_file!("forward/attention_sm90_fp8.cu"),
    cuda_file!("forward/attention_sm90_latent.cu"),
    cuda_file!("forward/attention_thin.cu"),
    cuda_file!("forward/dropper.cuh"),
    cuda_file!("forward/epilogue.cuh"),
    cuda_file!("forward/key_rows.cuh"),
    cuda_file!("forward/merge_parts.cu"),
    cuda_file!("forward/padding.cuh"),
    cuda_file!("forward/params.cuh"),
    cuda_file!("forward/results.cuh"),
    cuda_file!("forward/row_tile.cuh"),
    cuda_file!("forward/scores.cuh"),
    cuda_file!("forward/selected_scores.cuh"),
    cuda_file!("forward/sm90/consumer.cuh"),
    cuda_file!("forward/sm90/gatherer.cuh"),
    cuda_file!("forward/sm90/producer.cuh"),
    cuda_file!("forward/sm90/roles.cuh"),
    cuda_file!("forward/sm90/shared.cuh"),
    cuda_file!("forward/sm90/transposer.cuh"),
    cuda_file!("forward/sm90/turns.cuh"),
    cuda_file!("forward/softmax.cuh"),
    cuda_file!("forward/team.cuh"),
    cuda_file!("forward/thin/layout.cuh"),
    cuda_file!("forward/thin/products.cuh"),
    cuda_file!("forward/thin/terms.cuh"),
    cuda_file!("forward/walk.cuh"),
    cuda_file!("merge.cu"),
    cuda_file!("prefix/group_sequences.cu"),
    cuda_file!("prefix/link_sequences.cu"),
    cuda_file!("prefix/merge_prefix.cu"),
    cuda_file!("prefix/tables.cuh"),
    cuda_file!("schedule/classify_tiles.cu"),
    cuda_file!("schedule/key_tiles.cuh"),
    cuda_file!("schedule/order_tiles.cu"),
    cuda_file!("schedule/scheduler.cuh"),
    cuda_file!("schedule/shares.cuh"),
    cuda_file!("schedule/tile.cuh"),
    cuda_file!("schedule/walk_schedule.cu"),
    cuda_file!("schedule/work.cuh"),
];

/// Whether a launch may set itself up while the one before it ends.
pub(crate) fn starts_early(specs: &Specs) -> bool {
    specs.target.0 >= Target::HOPPER.0
}

/// `Batch` in `sequence.cuh`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct DeviceBatch {
    query_starts: u64,
    key_starts: u64,
    query_counts: u64,
    key_counts: u64,
    key_skips: u64,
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
            query_starts: address(&tables.cu_seqlens_q),
            key_starts: address(&tables.cu_seqlens_k),
            query_counts: address(&tables.q_lens),
            key_counts: address(&tables.kv_lens),
            key_skips: address(&tables.kv_starts),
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
            .set("query_counts", storage.query_counts)
            .set("key_counts", storage.key_counts)
            .set("key_skips", storage.key_skips)
            .set("page_size", storage.page_size.unwrap_or(0))
            .set("bottom_right", bottom_right)
    }
}

/// `Masks` in `masks.cuh`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct DeviceMasks {
    dense: Operand,
    blocks: Operand,
    full_blocks: Operand,
    block_shape: [Divisor; 2],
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
            block_shape: call.problem.scoring.block_mask.unwrap_or([1; 2]).map(Divisor::new),
            has_pairs: (call.mask.as_ref().is_some_and(has_aligned_pairs) && !call.problem.storage.key_skips).into(),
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
#[repr(C)]
struct DeviceDropout {
    seed: u64,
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
            seed: seed.as_ptr() as u64,
            threshold: dropout.threshold,
            kept_share: dropout.kept_share() as f32,
            gain: dropout.kept_share().recip() as f32,
        }
    }
}

/// `Scale` in `scales.cuh`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct DeviceScale {
    data: u64,
    strides: [u64; 2],
}

impl DeviceScale {
    pub fn of(scale: Option<View>) -> Self {
        let Some(view) = scale else { return Self::default() };
        Self { data: view.as_ptr() as u64, strides: [0, 1].map(|axis| view.strides()[axis] as u64) }
    }
}

/// `Scales` in `scales.cuh`.
#[derive(Clone, Copy)]
#[repr(C)]
struct DeviceScales {
    of_q_k_v: [DeviceScale; 3],
    heads_per_kv_head: Divisor,
}

impl DeviceScales {
    fn of(scales: &Scales, heads_per_kv_head: usize) -> Self {
        let of_q_k_v = [scales.q, scales.k, scales.v].map(DeviceScale::of);
        Self { of_q_k_v, heads_per_kv_head: Divisor::new(heads_per_kv_head) }
    }
}

/// `Scoring` in `rules.cuh`.
#[derive(Clone, Copy)]
#[repr(C)]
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
