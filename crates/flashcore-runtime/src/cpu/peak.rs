//! Measures the rate that no CPU kernel can pass.

use std::hint::black_box;
use std::time::Instant;

use pulp::{Simd, WithSimd};

use super::word::add_pairs;
use super::{Cpu, PANEL_VECTORS, Word, mul_add, tile_rows};
use crate::Float;

/// Independent sums: as many as a tile of a product has, which fill the registers and hide any latency.
const MOST_CHAINS: usize = 24;
/// The multiply-adds of a run, which take some milliseconds.
const STEPS: usize = MOST_CHAINS * 2_000_000;
/// Other work on the machine slows most runs.
const RUNS: usize = 20;

struct Chains<const PAIRS: bool>;

impl<const PAIRS: bool> WithSimd for Chains<PAIRS> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        if PANEL_VECTORS * tile_rows(S::F32_LANES) == MOST_CHAINS {
            run_chains::<S, PAIRS, MOST_CHAINS>(simd);
        } else {
            run_chains::<S, PAIRS, { MOST_CHAINS / 2 }>(simd);
        }
    }
}

#[inline(always)]
fn run_chains<S: Simd, const PAIRS: bool, const CHAINS: usize>(simd: S) {
    let factor = simd.splat_f32s(black_box(0.5));
    let addend = simd.splat_f32s(black_box(1.0));
    let mut sums = black_box([addend; CHAINS]);
    // A copy that `black_box` never sees can stay in registers.
    let mut chains = sums;
    for _ in 0..STEPS / CHAINS {
        for sum in &mut chains {
            *sum = if PAIRS {
                // SAFETY: `fma_peak` asks for pairs only where there are some.
                unsafe { add_pairs(simd, factor, addend, *sum) }
            } else {
                mul_add(simd, *sum, factor, addend)
            };
        }
    }
    sums = chains;
    black_box(sums);
}

/// The FLOP/s of all threads doing nothing but multiply-adds of such words in registers, if the CPU has them: the best
/// of some short runs.
pub fn fma_peak(cpu: &Cpu, word: Word) -> Option<f64> {
    let isa = cpu.isas()[0];
    if !isa.words(Float::BF16).contains(&word) {
        return None;
    }
    let flops = 2.0 * (word.terms() * isa.lanes() * cpu.threads()) as f64 * STEPS as f64;
    let mut best = 0.0_f64;
    for _ in 0..RUNS {
        let start = Instant::now();
        cpu.for_each(cpu.threads(), |_| match word {
            Word::Single => isa.run(Chains::<false>),
            Word::Pair => isa.run(Chains::<true>),
        });
        best = best.max(flops / start.elapsed().as_secs_f64());
    }
    Some(best)
}
