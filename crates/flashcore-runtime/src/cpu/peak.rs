//! Measures the rate that no CPU kernel can pass.

use std::hint::black_box;
use std::time::Instant;

use pulp::{Simd, WithSimd};

use super::{Cpu, Microkernel, PANEL_VECTORS, Packing};
use crate::{Float, with_microkernel};

/// Independent sums: as many as a tile of a product has, which fill the registers and hide any latency.
const MOST_CHAINS: usize = 24;
/// The multiply-adds of a run, which take some milliseconds.
const STEPS: usize = MOST_CHAINS * 2_000_000;

struct Chains(Packing);

impl WithSimd for Chains {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        with_microkernel!(S, self.0, 1.0, M => if PANEL_VECTORS * <M as Microkernel<S>>::TILE_ROWS == MOST_CHAINS {
            run_chains::<S, M, MOST_CHAINS>(simd);
        } else {
            run_chains::<S, M, { MOST_CHAINS / 2 }>(simd);
        });
    }
}

#[inline(always)]
fn run_chains<S: Simd, M: Microkernel<S>, const CHAINS: usize>(simd: S) {
    let factor = simd.splat_f32s(black_box(0.5));
    let addend = simd.splat_f32s(black_box(1.0));
    let mut sums = black_box([addend; CHAINS]);
    // A copy that `black_box` never sees can stay in registers.
    let mut chains = sums;
    for _ in 0..STEPS / CHAINS {
        for sum in &mut chains {
            // SAFETY: `fma_rate` asks only for a packing that the instruction set offers.
            *sum = unsafe { M::mul_add(simd, factor, addend, *sum) };
        }
    }
    sums = chains;
    black_box(sums);
}

/// The FLOP/s of all threads doing nothing but multiply-adds in this packing, in registers, for one short run. It is
/// `None` if the CPU does not offer the packing.
pub fn fma_rate(cpu: &Cpu, packing: Packing) -> Option<f64> {
    let isa = cpu.isas()[0];
    if !isa.packings(Float::BF16).contains(&packing) {
        return None;
    }
    let flops = 2.0 * (packing.k_per_lane() * isa.lanes() * cpu.threads()) as f64 * STEPS as f64;
    let start = Instant::now();
    cpu.for_each(cpu.threads(), |_| isa.run(Chains(packing)));
    Some(flops / start.elapsed().as_secs_f64())
}
