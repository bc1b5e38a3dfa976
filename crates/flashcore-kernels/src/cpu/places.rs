//! Where a tile's scores stand, as a user's rules are told, and those rules' evaluation over a fragment.

use bytemuck::{Zeroable, cast_slice};
use flashcore_runtime::cpu::Simd;

use super::block::Block;
use super::call::{CpuInputs, Query};
use super::fragment::{AcrossQueries, Fragment};
use super::rows::{MAX_ROWS, TILE_KEYS};
use crate::expression::{Evaluator, Grid, Routine, RowRun, Strided};

impl CpuInputs<'_> {
    /// `routine` is one of the call's.
    pub fn evaluator(&self, routine: &'static Routine) -> Evaluator {
        let bound = self.call.rules.as_ref().expect("the call has the routine");
        // SAFETY: the call's tensors are host memory, and a run keeps no evaluator after it.
        unsafe { Evaluator::new(routine, bound) }
    }
}

pub(crate) struct Places {
    pub sequence: usize,
    /// The bits of each row's head and position.
    pub heads: [f32; MAX_ROWS],
    pub queries: [f32; MAX_ROWS],
    pub rows: Option<RowRun>,
    /// That of the tile, as a mask's columns count.
    pub first_key: usize,
}

impl Places {
    #[inline(always)]
    pub fn new(block: &Block, first_key: usize) -> Self {
        Self {
            sequence: block.sequence.index,
            heads: block.map(|query: Query| f32::from_bits(query.head as u32)),
            queries: block.map(|query: Query| f32::from_bits(query.position as u32)),
            rows: block.row_run(),
            first_key: block.sequence.skipped_keys + first_key,
        }
    }

    /// Writes a routine's value for each of `scores` to `output`, or else in its place.
    #[inline(always)]
    pub fn evaluate<S: Simd, F: Fragment<S>>(
        &self,
        simd: S,
        evaluator: &Evaluator,
        scores: &mut F,
        output: Option<AcrossQueries<S>>,
    ) {
        let grid = Grid {
            sequence: self.sequence,
            heads: scores.of_rows(simd, &self.heads),
            queries: scores.of_rows(simd, &self.queries),
            rows: self.rows.map(|rows| rows.skip(scores.rows().start)),
            first_key: self.first_key + scores.first_key(),
            has_keys_along_lanes: F::HAS_KEYS_ALONG_LANES,
            vectors: scores.len(),
        };
        assert!(output.as_ref().is_none_or(|output| output.len() == grid.vectors));
        let input = scores.strided();
        // SAFETY: both have the grid's vectors, and are borrowed for writing.
        unsafe { evaluator.evaluate(simd, &grid, input, output.map_or(input, |mut output| output.strided())) };
    }

    /// Clears the bit of each key of the tile that a mask rule hides from each row.
    #[inline(always)]
    pub fn apply_mask<S: Simd>(&self, simd: S, mask: &Evaluator, visible: &mut [u64]) {
        let mut shown = [S::f32s::zeroed(); TILE_KEYS];
        for (vector, visible) in visible.chunks_mut(S::F32_LANES).enumerate() {
            let of_rows = |values: &[f32; MAX_ROWS]| {
                bytemuck::pod_read_unaligned(cast_slice(&values[vector * S::F32_LANES..][..S::F32_LANES]))
            };
            let grid = Grid {
                sequence: self.sequence,
                heads: of_rows(&self.heads),
                queries: of_rows(&self.queries),
                rows: self.rows.map(|rows| rows.skip(vector * S::F32_LANES)),
                first_key: self.first_key,
                has_keys_along_lanes: false,
                vectors: TILE_KEYS,
            };
            let output = Strided::<S>::new(shown.as_mut_ptr(), 1);
            // SAFETY: it has a vector for each key.
            unsafe { mask.evaluate(simd, &grid, output, output) };

            // A lane holds 32 bits, so each half of the tile has its own.
            let mut halves = [simd.splat_u32s(0); 2];
            for key in (0..TILE_KEYS / 2).rev() {
                for (half, bits) in halves.iter_mut().enumerate() {
                    *bits =
                        simd.add_u32s(simd.add_u32s(*bits, *bits), simd.transmute_u32s_f32s(shown[32 * half + key]));
                }
            }
            let (low, high) = cast_slice::<_, u32>(&halves).split_at(S::F32_LANES);
            for ((visible, &low), &high) in visible.iter_mut().zip(low).zip(high) {
                *visible &= u64::from(low) | u64::from(high) << 32;
            }
        }
    }
}
