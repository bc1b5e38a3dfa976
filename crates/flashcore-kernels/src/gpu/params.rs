//! The host's side of `params.cuh` and `sequence.cuh`: run-time arguments, and the settings that are compiled in.

use flashcore_runtime::compile::Source;
use flashcore_runtime::cuda::{Divisor, Operand};
use flashcore_runtime::{DType, View};

use super::tiling::{Tiling, Work};
use crate::call::access;
use crate::problem::{Access, Storage};
use crate::{Call, Problem, Results};

#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Batch {
    query_starts: u64,
    key_starts: u64,
    pub key_counts: u64,
    pages: u64,
    status: u64,
    pages_stride: u64,
    sequences: u32,
    page_count: u32,
    query_rows: u32,
    key_rows: u32,
    max_queries: u32,
    max_keys: u32,
}

impl Batch {
    pub fn of(batch: &crate::sequence::Batch, status: u64) -> Self {
        let (tables, sizes) = (&batch.tables, &batch.sizes);
        let address = |table: Option<View>| table.map_or(0, |table| table.as_ptr() as u64);
        Self {
            query_starts: address(tables.cu_seqlens_q),
            key_starts: address(tables.cu_seqlens_k),
            key_counts: address(tables.kv_lens),
            pages: address(tables.page_table),
            status,
            pages_stride: tables.page_table.map_or(0, |table| table.strides()[0] as u64),
            sequences: sizes.sequences as u32,
            page_count: batch.k.shape()[0] as u32,
            query_rows: sizes.query_rows as u32,
            key_rows: batch.k.shape()[2] as u32,
            max_queries: sizes.max_queries as u32,
            max_keys: sizes.max_keys as u32,
        }
    }

    /// Adds the settings that `sequence.cuh` reads.
    pub fn configure(source: Source, storage: &Storage, bottom_right: bool) -> Source {
        source
            .set("packed_queries", storage.packed_queries)
            .set("packed_keys", storage.packed_keys)
            .set("key_counts", storage.key_counts)
            .set("page_size", storage.page_size.unwrap_or(0))
            .set("bottom_right", bottom_right)
    }
}

#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Params {
    q: Operand,
    k: Operand,
    v: Operand,
    out: Operand,
    lse: Operand,
    mask: Operand,
    block_mask: Operand,
    alibi_slopes: Operand,
    sinks: Operand,
    batch: Batch,
    slots: Divisor,
    head_groups: Divisor,
    splits: Divisor,
    heads_per_kv_head: Divisor,
    block_mask_block: [Divisor; 2],
    units: u32,
    row_tiles: u32,
    paired: u32,
    out_is_aligned: u32,
    window: [u32; 2],
    scale: f32,
    softcap: f32,
}

impl Params {
    pub fn new(call: &Call, results: &Results, batch: Batch, tiling: &Tiling, work: &Work) -> Self {
        let (problem, scoring) = (&call.problem, &call.problem.scoring);
        Self {
            q: Operand::of(call.q),
            k: Operand::of(call.batch.k),
            v: Operand::of(call.batch.v),
            out: Operand::of(results.out),
            lse: Operand::of(results.lse),
            mask: Operand::of(call.mask),
            block_mask: Operand::of(call.block_mask),
            alibi_slopes: Operand::of(call.alibi_slopes),
            sinks: Operand::of(call.sinks),
            batch,
            slots: Divisor::new(work.slots),
            head_groups: Divisor::new(problem.query_heads / tiling.packed_heads),
            splits: Divisor::new(tiling.splits),
            heads_per_kv_head: Divisor::new(problem.group()),
            block_mask_block: scoring.block_mask.unwrap_or([1; 2]).map(Divisor::new),
            units: work.units as u32,
            row_tiles: work.row_tiles as u32,
            paired: work.paired.into(),
            out_is_aligned: (access(&results.out) >= Access::Aligned).into(),
            window: scoring.window.map(|side| side.unwrap_or(0) as u32),
            scale: scoring.scale().abs(),
            softcap: scoring.softcap().unwrap_or(0.0),
        }
    }

    /// Adds the settings that the shared headers read. No length and no batch size is among them.
    pub fn configure(source: Source, problem: &Problem, tiling: &Tiling) -> Source {
        let (storage, scoring) = (&problem.storage, &problem.scoring);
        let positional = scoring.window != [None; 2] || scoring.alibi;
        Batch::configure(source, storage, scoring.bottom_right && positional)
            .set_type("Element", storage.dtype)
            .set_type("Output", if tiling.splits > 1 { DType::F32 } else { storage.dtype })
            .set_type("MaskElement", scoring.mask.unwrap_or(DType::Bool))
            .set("head_dim", storage.head_dim)
            .set("value_dim", storage.value_dim)
            .set("negative_scale", scoring.scale() < 0.0)
            .set("softcap", scoring.softcap().is_some())
            .set("window_left", scoring.window[0].is_some())
            .set("window_right", scoring.window[1].is_some())
            .set("boolean_mask", scoring.mask == Some(DType::Bool))
            .set("additive_mask", scoring.mask.is_some_and(DType::is_float))
            .set("block_mask", scoring.block_mask.is_some())
            .set("alibi", scoring.alibi)
            .set("sinks", scoring.sinks)
            .set("tile_rows", tiling.rows)
            .set("tile_keys", tiling.keys)
            .set("packed_heads", tiling.packed_heads)
            .set("value_columns", tiling.value_columns)
            .set("value_slices", tiling.value_slices(problem))
            .set("split_keys", tiling.splits > 1)
            .set("polynomial_pairs", tiling.polynomial_pairs)
            .set("blocks_per_sm", tiling.blocks_per_sm)
            .with_cluster(tiling.cluster_blocks)
    }
}
