//! The host's side of `params.cuh`: run-time arguments, and the settings that are compiled in.

use flashcore_runtime::compile::Source;
use flashcore_runtime::cuda::{Divisor, Operand, rows_are_aligned};
use flashcore_runtime::{DType, Float, Result, View, apply, device_struct};

use super::grid::Grid;
use super::scaling::scale_span;
use super::tiling::Tiling;
use crate::call::Operands;
use crate::product::{Access, Groups};

/// The device memory that a launch has besides its operands.
#[derive(Clone, Copy, Default)]
pub(super) struct Memory {
    pub parts: Operand,
    pub jobs: u64,
    pub steps: u64,
    pub spans: u64,
    pub fault_word: u64,
}

#[derive(Clone, Copy)]
#[apply(device_struct)]
struct GridParams {
    panel_tiles: Divisor,
    last_panel_tiles: Divisor,
    other_tiles: Divisor,
    jobs: Divisor,
    batch_units: Divisor,
    last_panel: u32,
    last_panel_start: u32,
    units: u32,
}

#[derive(Clone, Copy)]
#[apply(device_struct)]
pub(super) struct Params {
    factors: [Operand; 2],
    scales: Operand,
    matrix_scales: Operand,
    out: Operand,
    bias: Operand,
    parts: Operand,
    jobs: u64,
    steps: u64,
    spans: u64,
    offsets: u64,
    gather: u64,
    fault_word: u64,
    grid: GridParams,
    out_is_aligned: u32,
    rows_to_gather_from: u32,
    outer: [u32; 2],
    extent: [u32; 2],
    inner: u32,
    alpha: f32,
    beta: f32,
}

pub(super) fn address_of(view: Option<View>) -> u64 {
    view.map_or(0, |view| view.as_ptr() as u64)
}

impl Params {
    pub fn new(operands: &Operands, memory: &Memory, grid: &Grid) -> Result<Self> {
        let product = &operands.product;
        // Only the device knows how many spans there are, so it multiplies by their number.
        let grid = if product.has_row_groups() { &Grid { jobs: 1, ..*grid } } else { grid };
        // The caller's rows are expected to be the contiguous ones, and each job's part of them to be aligned too.
        let lines = if product.swapped { operands.out.transpose(2, 3)? } else { operands.out };
        let along = product.sides[usize::from(!product.swapped)];
        let jobs_are_aligned = product.sampled || along.extent >= along.outer || along.extent.is_multiple_of(8);
        Ok(Self {
            factors: operands.factors.map(Operand::of),
            scales: Operand::of(operands.scales.map(|scales| scales.blocks)),
            matrix_scales: Operand::of(operands.scales.and_then(|scales| scales.global)),
            out: Operand::of(operands.out),
            bias: Operand::of(operands.bias),
            parts: memory.parts,
            jobs: memory.jobs,
            steps: memory.steps,
            spans: memory.spans,
            offsets: address_of(operands.offsets),
            gather: address_of(operands.gather),
            fault_word: memory.fault_word,
            grid: GridParams {
                panel_tiles: Divisor::new(grid.panel_tiles),
                last_panel_tiles: Divisor::new(grid.last_panel_tiles),
                other_tiles: Divisor::new(grid.other_tiles),
                jobs: Divisor::new(grid.jobs),
                batch_units: Divisor::new(grid.batch_units()),
                last_panel: grid.panels as u32 - 1,
                last_panel_start: grid.last_panel_start() as u32,
                units: grid.units() as u32,
            },
            out_is_aligned: (rows_are_aligned(&lines) && jobs_are_aligned).into(),
            rows_to_gather_from: operands.factors[usize::from(product.swapped)].shape()[2] as u32,
            outer: product.sides.map(|side| side.outer as u32),
            extent: product.sides.map(|side| side.extent as u32),
            inner: product.inner as u32,
            alpha: operands.alpha,
            beta: operands.beta,
        })
    }

    /// Adds the settings that the shared headers read. No size of a matrix is among them.
    pub fn configure(mut source: Source, tiling: &Tiling) -> Source {
        let product = &tiling.product;
        for (name, side) in ["left", "right"].into_iter().zip(product.sides) {
            source = source
                .set(&format!("{name}_blocked"), side.blocked)
                .set(&format!("{name}_k_major"), side.k_major)
                .set(&format!("{name}_aligned"), side.access >= Access::Aligned);
        }
        debug_assert!(product.sides[1].quantization.is_none());
        let format = product.sides[0].quantization;
        let [scale_lines, scale_depth] = format.map_or([1, 1], |format| format.block);
        source
            .set_type("Element", product.float.dtype())
            .set_type("Code", format.map_or(product.float.dtype(), |format| format.codes.dtype()))
            .set_type("Scale", format.map_or(DType::F32, |format| format.scale.dtype()))
            .set("quantized", format.is_some())
            .set("scale_lines", scale_lines)
            .set("scale_depth", scale_depth)
            .set("scale_span", scale_span(product))
            .set("has_matrix_scale", format.is_some_and(|format| format.has_global_scale))
            .set("scaling", tiling.scaling as u32)
            .set_type("Output", product.out.dtype())
            .set_type("Bias", product.bias.unwrap_or(Float::F32).dtype())
            .set("depth", if product.has_steps() { product.depth } else { 0 })
            .set("sampled", product.sampled)
            .set("row_groups", product.has_row_groups())
            .set("inner_groups", product.groups == Some(Groups::Inner))
            .set("gathered", product.is_gathered())
            .set("gated", product.is_gated())
            .set("swapped", product.swapped)
            .set("schedule_is_swapped", product.swapped != product.oriented(false).sparse_first().swapped)
            .set("scaled", product.scaled)
            .set("reads_output", product.reads_output)
            .set("biased", product.bias.is_some())
            .set("activation", product.activation as u32)
            .set("tile_rows", tiling.tile[0])
            .set("tile_columns", tiling.tile[1])
            .set("panel_side", tiling.panel_side())
            .set("cluster_side", tiling.cluster_side.unwrap_or(0))
            .with_cluster(tiling.cluster_blocks())
            .with_pdl(tiling.pdl)
            .set("split", tiling.split_k.is_some())
            .set("blocks_per_sm", tiling.blocks_per_sm)
    }
}
