//! A block of queries in the forms that the five products take.

use bytemuck::{Zeroable, cast_slice, cast_slice_mut};
use flashcore_runtime::View;
use flashcore_runtime::cpu::{PANEL_VECTORS, Packing, Panel, Simd, panel_width};

use super::facts::BlockFacts;
use super::key_sums::Strips;
use crate::backward::rows::{HostRows, RowFacts};
use crate::cpu::{Block, CpuInputs, Packed, panel_rows};

/// The lines of a panel's [`Facts`].
const FACT_LINES: usize = 8;

/// The sizes of the rows of Q and K, or of those of `d_out` and V.
#[derive(Clone, Copy)]
pub(super) struct Width {
    pub columns: usize,
    /// The packed length of a row, for a product that sums over its columns, and their vectors.
    pub depth: usize,
    pub packed_pitch: usize,
    pub strips: Strips,
}

impl Width {
    #[inline(always)]
    fn new(columns: usize, packing: Packing, lanes: usize) -> Self {
        let depth = packing.packed_len(columns);
        Self { columns, depth, packed_pitch: depth.div_ceil(lanes), strips: Strips::new(columns, lanes) }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Sizes {
    pub packing: Packing,
    pub key: Width,
    pub value: Width,
    pub lanes: usize,
}

impl Sizes {
    #[inline(always)]
    pub fn new(inputs: &CpuInputs, packing: Packing, lanes: usize) -> Self {
        let storage = &inputs.problem.storage;
        Self {
            packing,
            key: Width::new(storage.head_dim, packing, lanes),
            value: Width::new(storage.value_dim, packing, lanes),
            lanes,
        }
    }

    /// The lines of a tile's sums: those for `d_k`, and then those for `d_v`.
    #[inline(always)]
    pub fn tile_lines(self) -> usize {
        self.key.strips.lines() + self.value.strips.lines()
    }

    /// The lines that hold a panel's rows of one tensor, for a product that sums over them.
    #[inline(always)]
    fn row_lines(self, width: Width) -> usize {
        self.packing.packed_len(panel_width(self.lanes)) * width.strips.pitch / PANEL_VECTORS
    }

    #[inline(always)]
    pub fn panel_lines(self) -> usize {
        let transposed = (self.key.packed_pitch + self.value.packed_pitch + self.key.strips.pitch) * self.lanes;
        FACT_LINES + transposed + self.row_lines(self.key) + self.row_lines(self.value)
    }
}

/// A [`RowFacts`] in each lane, and what else a panel keeps of its rows.
pub(super) struct Facts<'a, S: Simd> {
    /// Before the late scale.
    pub row_max: &'a mut Panel<S>,
    pub log_sum: &'a mut Panel<S>,
    pub delta: &'a mut Panel<S>,
    /// What delta exceeds the exact one by.
    pub delta_error: &'a mut Panel<S>,
    /// What a pass that refines the others has summed so far.
    pub weight_sum: &'a mut Panel<S>,
    pub gradient_sum: &'a mut Panel<S>,
    pub dropout_words: &'a mut Panel<S>,
}

/// A panel's rows of Q or of `d_out`.
pub(super) struct Operand<'a, S: Simd> {
    /// A line for each k step.
    pub transposed: &'a mut [Panel<S>],
    /// As [`Strips::add_product`] takes them.
    pub rows: &'a mut [S::f32s],
    pub least_magnitude: &'a mut f32,
}

/// Up to a panel's width of a block's rows.
pub(super) struct QueryPanel<'a, S: Simd> {
    pub block: Block<'a>,
    pub vectors: usize,
    pub facts: Facts<'a, S>,
    pub q: Operand<'a, S>,
    pub d_out: Operand<'a, S>,
    /// A line for each column.
    pub d_q: &'a mut [Panel<S>],
}

impl<'a, S: Simd> QueryPanel<'a, S> {
    /// The panel at `index` of `whole`. `memory` has [`Sizes::panel_lines`] for each.
    #[inline(always)]
    pub fn of(whole: &Block<'a>, index: usize, sizes: Sizes, memory: &'a mut [Panel<S>]) -> Self {
        let block = whole.part(panel_rows(index, whole.len(), S::F32_LANES));
        let lines = &mut memory[index * sizes.panel_lines()..][..sizes.panel_lines()];
        let ([row_max, log_sum, delta, delta_error, weight_sum, gradient_sum, dropout_words, terms], mut rest) =
            lines.split_first_chunk_mut::<FACT_LINES>().expect("a panel has these lines");
        let [least_of_q, least_of_d_out, ..] = cast_slice_mut::<_, f32>(terms) else { panic!("a line has two lanes") };
        let mut operand = |width: Width, least_magnitude| {
            let mut take = |count: usize| rest.split_off_mut(..count).expect("a panel has these lines");
            let transposed = take(width.packed_pitch * S::F32_LANES);
            let rows = take(sizes.row_lines(width)).as_flattened_mut();
            Operand {
                transposed,
                rows: &mut rows[..sizes.packing.packed_len(block.len()) * width.strips.pitch],
                least_magnitude,
            }
        };
        let q = operand(sizes.key, least_of_q);
        let d_out = operand(sizes.value, least_of_d_out);
        let vectors = block.len().div_ceil(S::F32_LANES);
        let facts = Facts { row_max, log_sum, delta, delta_error, weight_sum, gradient_sum, dropout_words };
        Self { block, vectors, facts, q, d_out, d_q: rest }
    }
}

impl<S: Simd> Operand<'_, S> {
    /// Loads a panel's rows of `view` by way of `spare`. Only the transposed ones are multiplied by `sign`.
    ///
    /// # Safety
    /// As for [`Block::rows_of`].
    #[inline(always)]
    pub unsafe fn load(
        &mut self,
        simd: S,
        block: &Block,
        (view, sign): (&View, f32),
        width: Width,
        spare: &mut Packed<S>,
    ) {
        // SAFETY: the caller's promise.
        let rows = unsafe { block.rows_of(view) };
        rows.pack_across(simd, spare.packing(), self.rows, width.strips.pitch);
        spare.pack_along(&rows, block.len().next_multiple_of(S::F32_LANES));
        spare.apply_sign(sign);
        spare.transpose_into(self.transposed);
        *self.least_magnitude = spare.least_magnitude;
    }
}

impl<S: Simd> Facts<'_, S> {
    /// Returns whether any row's `lse` is coarse.
    #[inline(always)]
    pub fn set(&mut self, rows: &HostRows, block: &Block, facts: &BlockFacts) -> bool {
        let lanes = panel_width(S::F32_LANES);
        cast_slice_mut(self.log_sum).copy_from_slice(&facts.log_sums[..lanes]);
        cast_slice_mut(self.delta).copy_from_slice(&facts.deltas[..lanes]);
        *self.row_max = Zeroable::zeroed();
        *self.delta_error = Zeroable::zeroed();
        *self.dropout_words = rows.inputs.query_words::<S>(block);
        facts.log_sums[..block.len()].iter().any(|&lse| rows.is_coarse(lse.into()))
    }

    pub fn of_row(&self, row: usize, late_scale: f32) -> RowFacts {
        let lane = |line: &Panel<S>| f64::from(cast_slice::<_, f32>(line)[row]);
        let row_max = lane(self.row_max) * f64::from(late_scale);
        RowFacts { row_max, log_sum: lane(self.log_sum), delta: lane(self.delta) }
    }
}
