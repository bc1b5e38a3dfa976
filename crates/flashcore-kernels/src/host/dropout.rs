//! Dropout's pattern for a call in host memory.

use super::call::{Host, Query};
use crate::problem::{Dropout, Seed};

impl Host<'_> {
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
}
