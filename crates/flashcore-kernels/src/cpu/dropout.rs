//! Dropout's pattern for a call in host memory: for one weight, and for a vector of queries.

use bytemuck::{Zeroable, cast_slice_mut};
use flashcore_runtime::cpu::{Panel, Simd};

use super::block::Block;
use super::call::{CpuInputs, Query};
use super::rows::TILE_KEYS;
use crate::problem::{Dropout, Seed};

impl CpuInputs<'_> {
    #[inline(always)]
    pub fn dropout(&self) -> Option<(Dropout, Seed)> {
        let words = self.call.dropout_seed?.as_ptr().cast::<[u32; 2]>();
        // SAFETY: the seed is host memory, and was checked to be two contiguous i32.
        Some((self.problem.scoring.dropout?, Seed(unsafe { words.read() })))
    }

    /// What dropout multiplies one weight by.
    pub fn dropout_factor(&self, query: &Query, key: usize) -> f64 {
        let Some((dropout, seed)) = self.dropout() else { return 1.0 };
        let query_word = seed.query_word(query.sequence.index, query.head, query.position);
        let key_word = seed.key_word(query.sequence.skipped_keys + key);
        if dropout.keeps(query_word, key_word) { dropout.kept_share().recip() } else { 0.0 }
    }

    /// What dropout multiplies the weights that it keeps by.
    pub fn dropout_gain(&self) -> f32 {
        self.problem.scoring.dropout.map_or(1.0, |dropout| dropout.kept_share().recip() as f32)
    }

    /// The bits of the random word of each of a panel's rows.
    #[inline(always)]
    pub fn query_words<S: Simd>(&self, block: &Block) -> Panel<S> {
        let mut words = Panel::<S>::zeroed();
        if let Some((_, seed)) = self.dropout() {
            let lanes = cast_slice_mut::<_, u32>(&mut words);
            block.for_each(|row, query| lanes[row] = seed.query_word(query.sequence.index, query.head, query.position));
        }
        words
    }
}

/// The pattern along one tile of keys.
pub(crate) struct Dropper {
    threshold: u32,
    key_words: [u32; TILE_KEYS],
}

impl Dropper {
    /// None if the call has no dropout.
    #[inline(always)]
    pub fn new(inputs: &CpuInputs, block: &Block, first_key: usize) -> Option<Self> {
        let (dropout, seed) = inputs.dropout()?;
        let mut key_words = [0; TILE_KEYS];
        for (key, word) in key_words.iter_mut().enumerate() {
            *word = seed.key_word(block.sequence.skipped_keys + first_key + key);
        }
        Some(Self { threshold: dropout.threshold, key_words })
    }

    /// `values` in the lanes whose queries keep the tile's `key`, and zero in the others.
    #[inline(always)]
    pub fn kept<S: Simd>(&self, simd: S, query_words: S::f32s, key: usize, values: S::f32s) -> S::f32s {
        let products = simd.mul_u32s(simd.transmute_u32s_f32s(query_words), simd.splat_u32s(self.key_words[key]));
        let is_kept = simd.greater_than_u32s(products, simd.splat_u32s(self.threshold));
        simd.select_f32s(is_kept, values, simd.splat_f32s(0.0))
    }
}
