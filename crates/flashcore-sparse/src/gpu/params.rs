//! The host's side of `tile.cuh`: run-time arguments, and the settings that are compiled in.

use flashcore_runtime::compile::Source;
use flashcore_runtime::cuda::{Divisor, Operand, rows_are_aligned};
use flashcore_runtime::{DType, Result};

use super::tiling::{Tiling, Work};
use crate::Operands;
use crate::problem::Access;

#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Params {
    factors: [Operand; 2],
    out: Operand,
    bias: Operand,
    parts: Operand,
    jobs: u64,
    steps: u64,
    panel_tiles: [Divisor; 2],
    job_count: Divisor,
    panels: [Divisor; 2],
    units: u32,
    out_is_aligned: u32,
    outer: [u32; 2],
    extent: [u32; 2],
    inner: u32,
    alpha: f32,
    beta: f32,
}

impl Params {
    /// `jobs` is their address and their number.
    pub fn new(operands: &Operands, parts: Operand, jobs: (u64, usize), steps: u64, work: &Work) -> Result<Self> {
        let Operands { product, factors, bias, out, alpha, beta } = *operands;
        // The caller's rows are expected to be the contiguous ones, and each job's part of them to be aligned too.
        let (lines, along) =
            if product.swapped { (out.transpose(2, 3)?, product.sides[0]) } else { (out, product.sides[1]) };
        let jobs_are_aligned = product.sampled || along.extent >= along.outer || along.extent.is_multiple_of(8);
        Ok(Self {
            factors: factors.map(Operand::of),
            out: Operand::of(out),
            bias: Operand::of(bias),
            parts,
            jobs: jobs.0,
            steps,
            panel_tiles: work.panel_tiles.map(Divisor::new),
            job_count: Divisor::new(jobs.1),
            panels: work.panels.map(Divisor::new),
            units: work.units as u32,
            out_is_aligned: (rows_are_aligned(&lines) && jobs_are_aligned).into(),
            outer: product.sides.map(|side| side.outer as u32),
            extent: product.sides.map(|side| side.extent as u32),
            inner: product.inner as u32,
            alpha,
            beta,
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
        source
            .set_type("Element", product.dtype)
            .set_type("Output", product.out_dtype)
            .set_type("Bias", product.bias.unwrap_or(DType::F32))
            .set("depth", if product.has_steps() { product.depth } else { 0 })
            .set("sampled", product.sampled)
            .set("swapped", product.swapped)
            .set("scaled", product.scaled)
            .set("reads_output", product.reads_output)
            .set("biased", product.bias.is_some())
            .set("activation", product.activation as u32)
            .set("tile_rows", tiling.tile[0])
            .set("tile_columns", tiling.tile[1])
            .set("fast_side", tiling.fast_side)
            .set("split", tiling.step_limit.is_some())
            .set("blocks_per_sm", tiling.blocks_per_sm)
    }
}
