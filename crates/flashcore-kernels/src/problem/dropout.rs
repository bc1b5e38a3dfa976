//! Which weights dropout keeps. `dropout.cuh` gives the same pattern on a GPU.
//!
//! Each query of each head of each sequence has a random odd word, and so has each key. A weight is kept if the low 32
//! bits of their product pass a threshold. Along a row or a column those products are independent and uniform, and each
//! costs one multiplication whichever way a kernel holds its scores. A block cipher such as Philox gives its bits in
//! one fixed shape, which cannot suit both passes.

/// The words that a product can be.
const WORDS: f64 = (1_u64 << 32) as f64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Dropout {
    /// A product up to this drops its weight.
    pub threshold: u32,
}

impl Dropout {
    /// None if it would drop nothing.
    pub fn with_probability(probability: f32) -> Option<Self> {
        let threshold = (f64::from(probability) * WORDS) as u32;
        if threshold == 0 { None } else { Some(Self { threshold }) }
    }

    /// The share of weights that is kept, which those are divided by. If none is kept any will do, and it is 1.
    pub fn kept_share(self) -> f64 {
        if self.threshold == u32::MAX { 1.0 } else { 1.0 - f64::from(self.threshold) / WORDS }
    }

    #[inline(always)]
    pub fn keeps(self, query_word: u32, key_word: u32) -> bool {
        query_word.wrapping_mul(key_word) > self.threshold
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Seed(pub [u32; 2]);

impl Seed {
    /// A bijection of `counter`, in which each bit of it and of the seed reaches every bit. The multipliers are the
    /// golden ratio's and MurmurHash3's.
    #[inline(always)]
    fn scramble(self, counter: u32) -> u32 {
        let [first, second] = self.0;
        let word = counter.wrapping_add(first).wrapping_mul(0x9e37_79b1);
        let word = (word ^ (word >> 16) ^ second).wrapping_mul(0x85eb_ca6b);
        let word = (word ^ (word >> 13)).wrapping_mul(0xc2b2_ae35);
        word ^ (word >> 16)
    }

    /// The key counts as a mask's columns do.
    #[inline(always)]
    pub fn key_word(self, mask_column: usize) -> u32 {
        self.scramble(mask_column as u32) | 1
    }

    #[inline(always)]
    pub fn query_word(self, sequence: usize, head: usize, position: usize) -> u32 {
        let of_sequence = self.scramble(!(sequence as u32));
        let of_head = Self([of_sequence, self.0[1]]).scramble(head as u32);
        Self([of_sequence, of_head]).scramble(position as u32) | 1
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SIDE: usize = 512;

    fn pattern(probability: f32, seed: [u32; 2], sequence: usize, head: usize) -> Vec<bool> {
        let dropout = Dropout::with_probability(probability).unwrap();
        let seed = Seed(seed);
        let keeps = |at: usize| dropout.keeps(seed.query_word(sequence, head, at / SIDE), seed.key_word(at % SIDE));
        (0..SIDE * SIDE).map(keeps).collect()
    }

    /// How many standard deviations the count of true values is from that of independent draws.
    fn deviations(draws: impl Iterator<Item = bool>, probability: f64) -> f64 {
        let draws: Vec<bool> = draws.collect();
        let expected = draws.len() as f64 * probability;
        let count = draws.iter().filter(|&&draw| draw).count() as f64;
        (count - expected).abs() / (expected * (1.0 - probability)).sqrt()
    }

    #[test]
    fn each_row_and_column_keeps_its_share() {
        for probability in [0.1, 0.5, 0.9] {
            let kept = pattern(probability, [0, 0], 0, 0);
            let share = 1.0 - f64::from(probability);
            assert!(deviations(kept.iter().copied(), share) < 4.0);
            for line in 0..SIDE {
                assert!(deviations(kept[line * SIDE..][..SIDE].iter().copied(), share) < 5.0);
                assert!(deviations(kept[line..].iter().step_by(SIDE).copied(), share) < 5.0);
            }
        }
    }

    #[test]
    fn neighbours_along_every_axis_and_seed_are_independent() {
        let kept = pattern(0.5, [0, 0], 0, 0);
        let shifted = |by: usize| kept[by..].to_vec();
        let others = [
            pattern(0.5, [1, 0], 0, 0),
            pattern(0.5, [0, 1], 0, 0),
            pattern(0.5, [0, 0], 1, 0),
            pattern(0.5, [0, 0], 0, 1),
            shifted(1),
            shifted(SIDE),
            shifted(SIDE + 1),
        ];
        for (index, other) in others.iter().enumerate() {
            assert!(deviations(kept.iter().zip(other).map(|(a, b)| a == b), 0.5) < 4.0, "neighbour {index}");
        }
        // The four products at a rectangle's corners are bound to each other, which their top bits must not show.
        let corners = |at: usize| kept[at] ^ kept[at + 1] ^ kept[at + SIDE] ^ kept[at + SIDE + 1];
        assert!(deviations((0..SIDE * (SIDE - 1) - 1).map(corners), 0.5) < 4.0);
    }

    #[test]
    fn a_probability_of_one_keeps_nothing() {
        assert!(!pattern(1.0, [3, 4], 0, 0).contains(&true));
        assert_eq!(Dropout::with_probability(0.0), None);
    }
}
