//! How `prefill` lays a task's rows along the vector lanes.

use std::ops::Range;

use flashcore_runtime::cpu::{Arena, PANEL_VECTORS, Packing, Panel, Simd};

use crate::cpu::{Block, CpuInputs, panel_rows};

/// A panel's lines of row maxima, of sums and of dropout's words.
const SOFTMAX_LINES: usize = 3;

#[derive(Clone, Copy)]
pub(super) struct Sizes {
    /// The packed length of a query or a key.
    pub depth: usize,
    /// The vectors of a packed query or key, and of a packed value.
    pub key_pitch: usize,
    pub value_pitch: usize,
    pub panels: usize,
    /// The lines of each panel.
    pub lines: usize,
    rows: usize,
    lanes: usize,
}

impl Sizes {
    #[inline(always)]
    pub fn new(inputs: &CpuInputs, packing: Packing, rows: usize, lanes: usize) -> Self {
        let depth = packing.packed_len(inputs.problem.storage.head_dim);
        let key_pitch = depth.div_ceil(lanes);
        let value_pitch = inputs.problem.storage.value_dim.div_ceil(lanes);
        let panels = rows.div_ceil(PANEL_VECTORS * lanes);
        let lines = SOFTMAX_LINES + (key_pitch + value_pitch) * lanes;
        Self { depth, key_pitch, value_pitch, panels, lines, rows, lanes }
    }

    /// The task's rows that a panel has.
    #[inline(always)]
    pub fn rows_of(self, panel: usize) -> Range<usize> {
        panel_rows(panel, self.rows, self.lanes)
    }
}

/// All of a task's panels.
pub(super) struct Panels<'a, S: Simd> {
    block: &'a Block<'a>,
    sizes: Sizes,
    lines: &'a mut [Panel<S>],
}

/// Up to a panel's width of a task's rows, and what they keep from tile to tile.
pub(super) struct QueryPanel<'a, S: Simd> {
    pub index: usize,
    pub block: Block<'a>,
    pub vectors: usize,
    pub row_maxes: &'a mut Panel<S>,
    pub sums: &'a mut Panel<S>,
    pub dropout_words: &'a mut Panel<S>,
    /// `Qᵀ`: a line for each k step.
    pub queries: &'a mut [Panel<S>],
    /// `Oᵀ`: a line for each column of the output.
    pub out: &'a mut [Panel<S>],
}

impl<'a, S: Simd> Panels<'a, S> {
    #[inline(always)]
    pub fn new(block: &'a Block<'a>, sizes: Sizes, arena: &mut Arena<'a>) -> Self {
        Self { block, sizes, lines: arena.take(sizes.panels * sizes.lines) }
    }

    #[inline(always)]
    pub fn get(&mut self, index: usize) -> QueryPanel<'_, S> {
        let block = self.block.part(self.sizes.rows_of(index));
        let lines = &mut self.lines[index * self.sizes.lines..][..self.sizes.lines];
        let ([row_maxes, sums, dropout_words], rest) =
            lines.split_first_chunk_mut::<SOFTMAX_LINES>().expect("a panel has these lines");
        let (queries, out) = rest.split_at_mut(self.sizes.key_pitch * S::F32_LANES);
        QueryPanel {
            index,
            vectors: block.len().div_ceil(S::F32_LANES),
            block,
            row_maxes,
            sums,
            dropout_words,
            queries,
            out,
        }
    }
}
