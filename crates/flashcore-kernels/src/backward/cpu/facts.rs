//! The `lse` and the delta of each row of a block, as the forward pass's results give them.

use bytemuck::cast_slice;
use flashcore_runtime::cpu::{Bf16Fma, Microkernel, Packing, Simd, mul_add, sum_each};

use crate::backward::rows::HostRows;
use crate::cpu::{Block, MAX_ROWS, Packed};

/// The rows whose dot products are summed across lanes together.
const ROWS_AT_ONCE: usize = 8;

/// Parts of a [`RowFacts`](crate::backward::rows::RowFacts) for each row. Those past the block's have no weights.
pub(super) struct BlockFacts {
    pub log_sums: [f32; MAX_ROWS],
    pub deltas: [f32; MAX_ROWS],
}

impl BlockFacts {
    pub const EMPTY: Self = Self { log_sums: [f32::INFINITY; MAX_ROWS], deltas: [0.0; MAX_ROWS] };

    /// `d_out` holds the block's rows, which have `vectors` and are `pitch` apart. `spare` is of the same form.
    #[inline(always)]
    pub fn load<S: Simd>(
        &mut self,
        simd: S,
        rows: &HostRows,
        block: &Block,
        [vectors, pitch]: [usize; 2],
        d_out: &Packed<S>,
        spare: &mut Packed<S>,
    ) {
        // SAFETY: it was checked to have the rows of `q`, and is host memory.
        spare.pack_along(&unsafe { block.rows_of(&rows.call.out) }, block.len());
        let out_rows = cast_slice::<_, S::f32s>(spare.values());
        let d_out_rows = cast_slice::<_, S::f32s>(d_out.values());
        let mut dots = [[0.0; ROWS_AT_ONCE]; MAX_ROWS / ROWS_AT_ONCE];
        for (first, dots) in (0..block.len()).step_by(ROWS_AT_ONCE).zip(&mut dots) {
            let mut sums = [simd.splat_f32s(0.0); ROWS_AT_ONCE];
            for (row, sum) in (first..block.len()).zip(&mut sums) {
                *sum = dot(simd, d_out.packing(), &out_rows[row * pitch..][..vectors], &d_out_rows[row * pitch..]);
            }
            *dots = sum_each(simd, sums);
        }
        *self = Self::EMPTY;
        block.for_each(
            #[inline(always)]
            |row, query| {
                let facts = rows.facts_from(&query, dots.as_flattened()[row].into());
                self.log_sums[row] = facts.log_sum as f32;
                self.deltas[row] = facts.delta as f32;
            },
        );
    }
}

/// Each lane's part of a dot product. Such short sums round far less than `dP`'s, from which delta is taken away.
#[inline(always)]
fn dot<S: Simd>(simd: S, packing: Packing, first: &[S::f32s], second: &[S::f32s]) -> S::f32s {
    let mut sum = simd.splat_f32s(0.0);
    for (&first, &second) in first.iter().zip(second) {
        sum = match packing {
            Packing::F32 => mul_add(simd, first, second, sum),
            // SAFETY: this microkernel needs no instruction of its own.
            Packing::Bf16Pairs => unsafe { Bf16Fma::mul_add(simd, first, second, sum) },
        };
    }
    sum
}
