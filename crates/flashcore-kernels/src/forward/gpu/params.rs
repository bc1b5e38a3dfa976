//! The host's side of `params.cuh` and `sequence.cuh`: run-time arguments, and the settings that are compiled in.

use flashcore_runtime::DType;
use flashcore_runtime::compile::Source;
use flashcore_runtime::cuda::{Divisor, Operand};

use super::tiling::{Tiling, Work};
use crate::device::DeviceBatch as Batch;
use crate::problem::{Access, MaskType, access};
use crate::{Call, Problem, Results};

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
            .set_type("Element", storage.float.dtype())
            .set_type("Output", if tiling.splits > 1 { DType::F32 } else { storage.float.dtype() })
            .set_type("MaskElement", scoring.mask.map_or(DType::Bool, MaskType::dtype))
            .set("head_dim", storage.head_dim)
            .set("value_dim", storage.value_dim)
            .set("negative_scale", scoring.scale() < 0.0)
            .set("softcap", scoring.softcap().is_some())
            .set("window_left", scoring.window[0].is_some())
            .set("window_right", scoring.window[1].is_some())
            .set("boolean_mask", scoring.mask == Some(MaskType::Boolean))
            .set("additive_mask", matches!(scoring.mask, Some(MaskType::Additive(_))))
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
