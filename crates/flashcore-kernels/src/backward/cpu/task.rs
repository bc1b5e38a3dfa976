//! What one task computes, and where its sums go.

use std::ops::Range;

use flashcore_runtime::cpu::{Simd, Stored, outlined};
use flashcore_runtime::{DType, View};

use super::mask_sums::MaskSums;
use super::panels::Sizes;
use super::product::Matrix;
use super::schedule::{Split, Unit};
use super::tables::Tables;
use crate::backward::GradientViews;
use crate::backward::fixed_point::FixedPoint;
use crate::backward::rows::{HostRows, RowFacts};
use crate::cpu::{Block, MAX_ROWS, Rows, Rules, TILE_KEYS, Visibility};
use crate::expression::Evaluator;
use crate::problem::offset;

/// What all tasks of a run share. The gradients are host memory.
pub(super) struct Context<'a> {
    pub rows: &'a HostRows<'a>,
    pub sizes: Sizes,
    pub rules: Rules<'a>,
    /// The score rule's derivative, unless that is 1.
    pub slope: Option<Evaluator>,
    pub visibility: Visibility<'a>,
    pub tables: Tables<'a>,
    /// A sum for each query head, if the sinks' gradient is wanted.
    pub d_sinks: Option<FixedPoint<'a>>,
    pub gradients: &'a GradientViews<'a>,
}

/// Some bands of a unit's queries against some tiles of its keys. It writes every row of those, also where all is hidden.
/// No other task that is running has the same outputs.
#[derive(Clone, Copy)]
pub(super) struct Task<'a> {
    pub context: &'a Context<'a>,
    pub unit: &'a Unit,
    pub bands: Split,
    pub band_positions: usize,
    pub tiles: Split,
    pub d_mask: Option<MaskSums>,
    /// Its partial sums of `d_q`, `d_k` and `d_v`, where other splits have some too. Each has all the unit's rows.
    pub partials: [Option<Matrix>; 3],
    /// The unit that its thread will probably take next.
    pub next: Option<&'a Unit>,
}

impl<'a> Task<'a> {
    /// The rows of each of its bands.
    #[inline(always)]
    pub fn bands(&self) -> impl Iterator<Item = Range<usize>> + Clone + use<> {
        let group = self.context.rows.inputs.problem.group();
        self.bands.pieces(self.unit.sequence.queries.len() * group, self.band_positions * group)
    }

    #[inline(always)]
    pub fn tiles(&self) -> impl Iterator<Item = Range<usize>> + Clone + use<> {
        self.tiles.pieces(self.unit.sequence.keys.len(), TILE_KEYS)
    }

    /// At least the number of its tiles.
    #[inline(always)]
    pub fn most_tiles(&self) -> usize {
        self.unit.sequence.keys.len().div_ceil(TILE_KEYS * self.tiles.count)
    }

    #[inline(always)]
    pub fn block(&self, rows: Range<usize>) -> Block<'a> {
        let Unit { sequence, kv_head } = self.unit;
        Block::new(&self.context.rows.inputs, sequence, *kv_head..kv_head + 1, rows)
    }

    /// The block's rows of K and V at these keys. Those before `first_seen` may hold anything, and a weight of zero does
    /// not stop a NaN, so that key stands for them.
    #[inline(always)]
    pub fn keys_of(&self, block: &Block, keys: &Range<usize>, first_seen: usize) -> [Rows; 2] {
        let inputs = &self.context.rows.inputs;
        // SAFETY: they are the call's K and V.
        let mut both = unsafe { [block.keys_of(inputs, inputs.k(), keys), block.keys_of(inputs, inputs.v(), keys)] };
        if keys.start < first_seen {
            for rows in &mut both {
                rows.repeat_before(first_seen - keys.start);
            }
        }
        both
    }

    /// Where a block's `d_q` goes.
    #[inline(always)]
    pub fn d_q<S: Simd>(&self, block: &Block) -> Output {
        let first_row = block.row_run().expect("a unit has one KV head").first_row;
        if let Some(partial) = self.partials[0] {
            return Output::InPlace(partial.skip_rows(first_row), 1.0);
        }
        let d_q = &self.context.gradients.d_q;
        let scale = self.context.rows.inputs.problem.scoring.scale();
        if block.heads().len() == 1 {
            let sequence = block.sequence;
            let start = offset(d_q, sequence.query_batch, self.unit.kv_head, sequence.queries.start + first_row);
            // SAFETY: `d_q` is host memory with the rows of `q`.
            return unsafe { Output::new::<S>(d_q, start, block.len(), scale) };
        }
        // SAFETY: as above.
        Output::Rounded(unsafe { block.rows_of(d_q) }, scale)
    }

    /// Where the `d_k` of at most a tile's keys goes.
    #[inline(always)]
    pub fn d_k<S: Simd>(&self, keys: &Range<usize>) -> Output {
        let scale = self.context.rows.inputs.problem.scoring.scale();
        self.of_keys::<S>(self.partials[1], &self.context.gradients.d_k, keys, scale)
    }

    /// The same for `d_v`.
    #[inline(always)]
    pub fn d_v<S: Simd>(&self, keys: &Range<usize>) -> Output {
        self.of_keys::<S>(self.partials[2], &self.context.gradients.d_v, keys, self.context.rows.inputs.dropout_gain())
    }

    #[inline(always)]
    fn of_keys<S: Simd>(&self, partial: Option<Matrix>, gradient: &View, keys: &Range<usize>, factor: f32) -> Output {
        assert!(keys.end <= self.unit.sequence.keys.len());
        if let Some(partial) = partial {
            return Output::InPlace(partial.skip_rows(keys.start), 1.0);
        }
        let [batch, head, row] = self.context.rows.key_place(&self.unit.sequence, self.unit.kv_head, keys.start);
        // SAFETY: the gradient is host memory with the rows of `k`, and the keys are the sequence's.
        unsafe { Output::new::<S>(gradient, offset(gradient, batch, head, row), keys.len(), factor) }
    }

    /// Adds what a block's rows give to the sinks' gradient. Of the splits by keys, only the first does.
    #[inline(always)]
    pub fn add_to_sinks(&self, block: &Block, facts_of: impl Fn(usize) -> RowFacts) {
        let Some(d_sinks) = self.context.d_sinks.filter(|_| self.tiles.index == 0) else { return };
        let rows = self.context.rows;
        let group = rows.inputs.problem.group();
        let mut heads = [0; MAX_ROWS];
        let mut sums = [0.0; MAX_ROWS];
        block.for_each(|row, query| {
            let facts = facts_of(row);
            heads[row % group] = query.head;
            sums[row % group] -= facts.delta * facts.weight(rows.sink(&query));
        });
        for (&head, &sum) in heads.iter().zip(&sums).take(group.min(block.len())) {
            d_sinks.add(head, sum as f32);
        }
    }
}

/// The rows that some finished sums go to, and what they are multiplied by on their way.
#[allow(clippy::large_enum_variant, reason = "it lives on the stack for one store")]
pub(super) enum Output {
    /// Whole vectors of f32, which a product can write itself.
    InPlace(Matrix, f32),
    Rounded(Rows, f32),
}

impl Output {
    /// # Safety
    /// `gradient` is host memory that outlives the result, and has `count` rows from the offset `start` on.
    #[inline(always)]
    unsafe fn new<S: Simd>(gradient: &View, start: usize, count: usize, factor: f32) -> Self {
        let columns = gradient.shape()[3];
        let pitch = gradient.strides()[2];
        let has_whole_vectors = gradient.strides()[3] == 1 && columns.is_multiple_of(S::F32_LANES);
        // A factor of 0 must give zeros even from NaN, as `Rows::store` does.
        if gradient.dtype() == DType::F32 && has_whole_vectors && factor != 0.0 {
            let first = gradient.as_ptr().cast::<f32>().cast_mut().wrapping_add(start);
            return Self::InPlace(Matrix { first, pitch }, factor);
        }
        // SAFETY: the caller's promise.
        Self::Rounded(unsafe { Rows::evenly_spaced(gradient, start, pitch, count, 0..columns) }, factor)
    }

    /// Stores `sums`, which has `pitch` vectors for each row.
    ///
    /// # Safety
    /// The output has just those rows and vectors, and no other thread is using them.
    #[inline(always)]
    pub unsafe fn store<S: Simd>(&self, simd: S, sums: &mut [S::f32s], pitch: usize) {
        match self {
            Self::InPlace(matrix, factor) => {
                for (row, sums) in sums.chunks_exact(pitch).enumerate() {
                    for (vector, &sum) in sums.iter().enumerate() {
                        let scaled = simd.mul_f32s(sum, simd.splat_f32s(*factor));
                        // SAFETY: the caller's promise.
                        unsafe { f32::store(simd, matrix.vector::<S>(row, vector), scaled) };
                    }
                }
            }
            Self::Rounded(rows, factor) => outlined(
                simd,
                #[inline(always)]
                // SAFETY: the caller's promise.
                || unsafe { rows.store(simd, sums, pitch, &[*factor; MAX_ROWS]) },
            ),
        }
    }
}
