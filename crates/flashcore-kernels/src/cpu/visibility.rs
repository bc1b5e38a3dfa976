//! Which keys of a tile a block of queries sees: the window, the block mask, the dense mask and the mask rule together.
//!
//! Classing a tile is cheap. An empty one is never loaded, and a full one pays nothing more. Only a partial one reads
//! the masks, into a bit for each score.

use std::ops::Range;

use bytemuck::{Zeroable, cast_slice};
use flashcore_runtime::View;
use flashcore_runtime::cpu::{Packing, Simd, nonzero_bits, outlined};

use super::block::Block;
use super::call::CpuInputs;
use super::mask_summary::{BIASED, Entries, FAINT, FAINT_BIAS, HIDDEN, MaskSummary, PLAIN};
use super::places::Places;
use super::rows::{MAX_ROWS, Rows, TILE_KEYS};
use crate::expression::Evaluator;
use crate::problem::{MaskType, offset};

/// A tile that may not be empty.
#[derive(Clone, Copy)]
pub(crate) struct Class {
    is_cut_by_window: bool,
    is_cut_by_blocks: bool,
    is_cut_by_drafts: bool,
    is_cut_by_rule: bool,
    entries: Entries,
}

impl Class {
    /// Whether the mask adds numbers to its scores. It then also hides its own.
    #[inline(always)]
    pub fn has_bias(self) -> bool {
        self.entries & (FAINT | BIASED) != 0
    }

    #[inline(always)]
    pub fn reads_mask(self) -> bool {
        self.entries != PLAIN
    }

    /// If the mask adds a very low number to every score, the most that it adds.
    #[inline(always)]
    pub fn faint_bias(self) -> Option<f32> {
        if self.entries & !HIDDEN == FAINT { Some(FAINT_BIAS) } else { None }
    }

    #[inline(always)]
    fn is_cut_by_mask(self) -> bool {
        self.entries == HIDDEN | PLAIN
    }
}

/// What a block's scores at some keys need beside their dot products.
pub(crate) struct Tile<'a> {
    /// A bit for each key that each row sees, the first key's lowest. Without it, all rows see all keys.
    pub visible: Option<&'a [u64; MAX_ROWS]>,
    pub bias: Option<&'a Rows>,
    /// Each row's ALiBi slope, and then the key at which it stands, counted from the tile's first.
    pub alibi: Option<&'a [[f32; MAX_ROWS]; 2]>,
    /// What each row's dot products of 8-bit values are multiplied by.
    pub scales: Option<&'a [f32; MAX_ROWS]>,
    /// There if the call has a score rule.
    pub places: Option<&'a Places>,
}

impl Tile<'_> {
    /// The keys from the first to the last that any of `rows` sees, among the tile's `keys`.
    #[inline(always)]
    pub fn keys_seen(&self, rows: Range<usize>, keys: usize) -> Range<usize> {
        let Some(visible) = self.visible else { return 0..keys };
        let seen = visible[rows].iter().fold(0, |any, row| any | row);
        if seen == 0 { 0..0 } else { seen.trailing_zeros() as usize..TILE_KEYS - seen.leading_zeros() as usize }
    }
}

pub(crate) struct Visibility<'a> {
    inputs: &'a CpuInputs<'a>,
    survey: Option<MaskSummary<'a>>,
    rule: Option<Evaluator>,
}

/// The bits of `range`, which ends by 64.
#[inline(always)]
fn bits_of(range: Range<usize>) -> u64 {
    let below = |end: usize| if end < 64 { (1 << end) - 1 } else { u64::MAX };
    below(range.end) & !below(range.start)
}

impl<'a> Visibility<'a> {
    /// `memory` is [`MaskSummary::bytes`] long.
    pub fn new(inputs: &'a CpuInputs<'a>, memory: &'a mut [u8]) -> Self {
        let rule = inputs.problem.scoring.mask_rule().map(|routine| inputs.evaluator(routine));
        Self { inputs, survey: MaskSummary::new(inputs, memory), rule }
    }

    /// The part of `keys` that is in any row's window.
    #[inline(always)]
    pub fn window(&self, block: &Block, keys: &Range<usize>) -> Range<usize> {
        let [first, last] = self.outer_windows(block, keys);
        first.start..last.end
    }

    /// The windows of the first and the last row. All others lie between them.
    #[inline(always)]
    fn outer_windows(&self, block: &Block, keys: &Range<usize>) -> [Range<usize>; 2] {
        let positions = block.positions();
        [
            self.inputs.window(block.sequence, positions.start, keys),
            self.inputs.window(block.sequence, positions.end - 1, keys),
        ]
    }

    /// The first tile of `keys` that may not be empty. Tiles start at multiples of their size, so a row's sums do not
    /// depend on the rows beside it.
    #[inline(always)]
    pub fn first_tile<S: Simd>(&self, simd: S, block: &Block, keys: Range<usize>) -> Option<(Range<usize>, Class)> {
        let mut start = keys.start;
        while start < keys.end {
            let tile = start..keys.end.min(start + TILE_KEYS);
            if let Some(class) = self.classify(simd, block, &tile) {
                return Some((tile, class));
            }
            start = tile.end;
        }
        None
    }

    /// The class of a tile, unless it is surely empty.
    #[inline(always)]
    pub fn classify<S: Simd>(&self, simd: S, block: &Block, keys: &Range<usize>) -> Option<Class> {
        let [first, last] = self.outer_windows(block, keys);
        if first.start >= last.end {
            return None;
        }
        let blocks = self.block_mask().map_or(PLAIN, |blocks| blocks.entries(block, keys));
        if blocks == HIDDEN {
            return None;
        }
        let entries = match &self.survey {
            Some(survey) => survey.entries(simd, block, keys),
            None => PLAIN,
        };
        if entries == HIDDEN {
            return None;
        }
        let is_cut_by_window = last.start > keys.start || first.end < keys.end;
        let sequence = block.sequence;
        let is_cut_by_drafts =
            self.inputs.problem.scoring.draft_mask && keys.end + sequence.queries.len() > sequence.keys.len();
        let is_cut_by_rule =
            self.rule.is_some() && self.full_blocks().is_none_or(|full| full.entries(block, keys) != PLAIN);
        Some(Class { is_cut_by_window, is_cut_by_blocks: blocks != PLAIN, is_cut_by_drafts, is_cut_by_rule, entries })
    }

    /// The dense mask's entries for a tile, if one of its class must read them.
    #[inline(always)]
    pub fn mask(&self, block: &Block, keys: &Range<usize>, class: Class) -> Option<Rows> {
        if !class.reads_mask() {
            return None;
        }
        // SAFETY: it is the call's mask, in host memory.
        Some(unsafe { block.entries_of(self.inputs.call.mask.as_ref()?, keys) })
    }

    /// The bits of [`Tile::visible`], unless a kernel that takes `keys_at_once` has nothing to hide.
    #[inline(always)]
    pub fn visible<S: Simd>(
        &self,
        simd: S,
        block: &Block,
        keys: &Range<usize>,
        class: Class,
        mask: Option<&Rows>,
        keys_at_once: usize,
    ) -> Option<[u64; MAX_ROWS]> {
        let is_cut =
            class.is_cut_by_window || class.is_cut_by_blocks || class.is_cut_by_drafts || class.is_cut_by_mask();
        if !is_cut && !class.is_cut_by_rule && keys.len().is_multiple_of(keys_at_once) {
            return None;
        }
        outlined(
            simd,
            #[inline(always)]
            || {
                let mut visible = [bits_of(0..keys.len()); MAX_ROWS];
                if class.is_cut_by_window {
                    self.apply_window(block, keys, &mut visible);
                }
                if let Some(blocks) = self.block_mask().filter(|_| class.is_cut_by_blocks) {
                    blocks.apply(block, keys, &mut visible);
                }
                if let Some(mask) = mask.filter(|_| class.is_cut_by_mask()) {
                    self.apply_mask(simd, mask, &mut visible);
                }
                if class.is_cut_by_drafts {
                    self.apply_drafts(block, keys, &mut visible);
                }
                if let Some(rule) = self.rule.as_ref().filter(|_| class.is_cut_by_rule) {
                    Places::new(block, keys.start).apply_mask(simd, rule, &mut visible[..block.len()]);
                }
                Some(visible)
            },
        )
    }

    #[inline(always)]
    fn apply_window(&self, block: &Block, keys: &Range<usize>, visible: &mut [u64; MAX_ROWS]) {
        let positions = block.map(|query| query.position);
        for (visible, position) in visible.iter_mut().zip(positions) {
            let window = self.inputs.window(block.sequence, position, keys);
            *visible &= bits_of(window.start - keys.start..window.end - keys.start);
        }
    }

    fn apply_drafts(&self, block: &Block, keys: &Range<usize>, visible: &mut [u64; MAX_ROWS]) {
        let sequence = block.sequence;
        let first_draft = sequence.keys.len().saturating_sub(sequence.queries.len());
        block.for_each(|row, query| {
            for key in keys.start.max(first_draft)..keys.end {
                visible[row] &=
                    !(u64::from(self.inputs.draft_is_hidden(sequence, query.position, key)) << (key - keys.start));
            }
        });
    }

    #[inline(always)]
    fn apply_mask<S: Simd>(&self, simd: S, rows: &Rows, visible: &mut [u64; MAX_ROWS]) {
        let Some(mask_type) = self.inputs.problem.scoring.mask else { return };
        let mut bits = 0;
        for (row, visible) in visible[..rows.len()].iter_mut().enumerate() {
            // A mask often broadcasts over heads or queries.
            if row == 0 || rows.starts()[row] != rows.starts()[row - 1] {
                bits = match mask_type {
                    MaskType::Boolean => rows.true_columns(simd, row),
                    MaskType::Additive(_) => columns_not_hidden(simd, rows, row),
                };
            }
            *visible &= bits;
        }
    }

    #[inline(always)]
    fn full_blocks(&self) -> Option<BlockMask<'a>> {
        Some(BlockMask { view: self.inputs.call.full_blocks.as_ref()?, ..self.block_mask()? })
    }

    #[inline(always)]
    fn block_mask(&self) -> Option<BlockMask<'a>> {
        let [rows, columns] = self.inputs.problem.scoring.block_mask?;
        Some(BlockMask { view: self.inputs.call.block_mask.as_ref()?, rows, columns })
    }
}

/// A bit for each column of a row of biases that is not -∞.
#[inline(always)]
fn columns_not_hidden<S: Simd>(simd: S, rows: &Rows, row: usize) -> u64 {
    // Enough for the narrowest vectors, which have four lanes.
    let vectors = &mut [S::f32s::zeroed(); TILE_KEYS / 4][..TILE_KEYS / S::F32_LANES];
    rows.pack_along(simd, Packing::F32, row..row + 1, vectors, vectors.len());
    let mut is_open = [0; TILE_KEYS];
    for (is_open, &bias) in is_open.iter_mut().zip(cast_slice::<_, f32>(vectors)) {
        *is_open = u8::from(bias != f32::NEG_INFINITY);
    }
    nonzero_bits(simd, &is_open)
}

struct BlockMask<'a> {
    view: &'a View<'a>,
    rows: usize,
    columns: usize,
}

impl BlockMask<'_> {
    fn is_open(&self, sequence: usize, head: usize, row: usize, column: usize) -> bool {
        let offset = offset(self.view, sequence, head, row) + column * self.view.strides()[3];
        // SAFETY: the mask is bytes of host memory, and callers ask only about blocks of a checked sequence's scores.
        unsafe { *self.view.as_ptr().cast::<u8>().add(offset) != 0 }
    }

    /// The columns of blocks that `keys` meet.
    fn columns_of(&self, block: &Block, keys: &Range<usize>) -> Range<usize> {
        let skipped = block.sequence.skipped_keys;
        (skipped + keys.start) / self.columns..(skipped + keys.end).div_ceil(self.columns)
    }

    fn entries(&self, block: &Block, keys: &Range<usize>) -> Entries {
        let heads = if self.view.strides()[1] == 0 { 0..1 } else { block.heads() };
        let rows = block.positions().start / self.rows..block.positions().end.div_ceil(self.rows);
        let columns = self.columns_of(block, keys);
        let mut entries = 0;
        for head in heads {
            for row in rows.clone() {
                for column in columns.clone() {
                    entries |= if self.is_open(block.sequence.index, head, row, column) { PLAIN } else { HIDDEN };
                }
                if entries == HIDDEN | PLAIN {
                    return entries;
                }
            }
        }
        entries
    }

    fn apply(&self, block: &Block, keys: &Range<usize>, visible: &mut [u64; MAX_ROWS]) {
        let columns = self.columns_of(block, keys);
        let first_key = block.sequence.skipped_keys + keys.start;
        let edge = |column: usize| (column * self.columns).saturating_sub(first_key).min(TILE_KEYS);
        block.for_each(|row, query| {
            let block_row = query.position / self.rows;
            for column in columns.clone() {
                if !self.is_open(block.sequence.index, query.head, block_row, column) {
                    visible[row] &= !bits_of(edge(column)..edge(column + 1));
                }
            }
        });
    }
}
