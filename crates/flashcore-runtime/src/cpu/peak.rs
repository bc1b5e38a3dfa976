//! Measures the rate that no CPU kernel can pass.

use std::hint::black_box;
use std::time::Instant;

use pulp::{Simd, WithSimd};

use super::word::add_pairs;
use super::{Cpu, Word};
use crate::Float;

/// Enough independent sums to hide the latency of two units, and few enough for AVX2's registers.
const CHAINS: usize = 12;
const ROUNDS: usize = 4_000_000;

struct Chains<const PAIRS: bool>;

impl<const PAIRS: bool> WithSimd for Chains<PAIRS> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let (factor, addend) = (simd.splat_f32s(black_box(0.5)), simd.splat_f32s(black_box(1.0)));
        let mut sums = black_box([addend; CHAINS]);
        let mut chains = sums;
        for _ in 0..ROUNDS {
            for sum in &mut chains {
                *sum = if PAIRS {
                    // SAFETY: `fma_peak` asks for pairs only where there are some.
                    unsafe { add_pairs(simd, factor, addend, *sum) }
                } else {
                    simd.mul_add_e_f32s(*sum, factor, addend)
                };
            }
        }
        sums = chains;
        black_box(sums);
    }
}

/// The FLOP/s of all threads doing nothing but multiply-adds of such words in registers, if the CPU has them: the best
/// of 20 short runs.
pub fn fma_peak(cpu: &Cpu, word: Word) -> Option<f64> {
    let (isa, threads) = (cpu.isas()[0], cpu.threads());
    let rate = |_| {
        let start = Instant::now();
        cpu.for_each(threads, |_| if word == Word::Pair { isa.run(Chains::<true>) } else { isa.run(Chains::<false>) });
        (2 * word.terms() * CHAINS * ROUNDS * isa.lanes() * threads) as f64 / start.elapsed().as_secs_f64()
    };
    isa.words(Float::BF16).contains(&word).then(|| (0..20).map(rate).fold(0.0, f64::max))
}
