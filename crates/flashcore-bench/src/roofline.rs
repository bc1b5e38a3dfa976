//! The rates that no kernel can pass, and how a CPU's are measured.

use std::hint::black_box;
use std::time::Instant;

use flashcore_runtime::cpu::{CACHE_LINE, Cpu, Packing, fma_rate, prefetch};
use serde::{Deserialize, Serialize};

/// Far more than any cache, or than a few cores' share of a server's.
pub const STREAMED_BYTES: usize = 512 << 20;
const TASK_BYTES: usize = 4 << 20;
/// A core's own prefetcher stops at the end of each page.
const PREFETCH_BYTES: usize = 4096;

/// A device's peak rates and bandwidth.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Roofline {
    /// FLOP/s: measured on a CPU, and from the SMs and their highest clock on a GPU.
    pub peak_flops: Option<f64>,
    /// The same of a CPU's bf16 dot product, if it has one.
    pub bf16_peak_flops: Option<f64>,
    /// Measured, in bytes a second.
    pub bandwidth: Option<f64>,
}

impl Roofline {
    /// Each rate's median over some measurements, or `None` if there are none.
    pub fn median(measured: &[Self]) -> Option<Self> {
        let median = |rate: fn(&Self) -> Option<f64>| {
            let mut rates: Vec<f64> = measured.iter().filter_map(rate).collect();
            rates.sort_by(f64::total_cmp);
            rates.get(rates.len() / 2).copied()
        };
        (!measured.is_empty()).then(|| Self {
            peak_flops: median(|one| one.peak_flops),
            bf16_peak_flops: median(|one| one.bf16_peak_flops),
            bandwidth: median(|one| one.bandwidth),
        })
    }
}

/// Measures a CPU's roofline. A shared machine's speed drifts, so it takes its turn with the contenders of each race.
pub struct CpuProbe {
    cpu: Cpu,
    streamed: Vec<u8>,
}

impl CpuProbe {
    /// It uses all of the device's threads.
    pub fn new(cpu: &Cpu) -> Self {
        Self { cpu: cpu.clone(), streamed: vec![1; STREAMED_BYTES] }
    }

    /// One trial of each rate, which takes some tens of milliseconds in all.
    pub fn measure(&self) -> Roofline {
        Roofline {
            bandwidth: Some(self.read_bandwidth()),
            peak_flops: fma_rate(&self.cpu, Packing::F32),
            bf16_peak_flops: fma_rate(&self.cpu, Packing::Bf16Pairs),
        }
    }

    /// One byte of each cache line is read, so that no arithmetic limits the rate.
    fn read_bandwidth(&self) -> f64 {
        let (tasks, _) = self.streamed.as_chunks::<TASK_BYTES>();
        let start = Instant::now();
        self.cpu.for_each(tasks.len(), |task| {
            let mut all = 0;
            for byte in tasks[task].iter().step_by(CACHE_LINE) {
                prefetch(std::ptr::from_ref(byte).wrapping_add(PREFETCH_BYTES), CACHE_LINE);
                all |= byte;
            }
            black_box(all);
        });
        STREAMED_BYTES as f64 / start.elapsed().as_secs_f64()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_rate_has_its_own_median() {
        let one =
            |peak, bandwidth| Roofline { peak_flops: Some(peak), bf16_peak_flops: None, bandwidth: Some(bandwidth) };
        let median = Roofline::median(&[one(1.0, 20.0), one(9.0, 30.0), one(2.0, 10.0)]).unwrap();
        assert_eq!((median.peak_flops, median.bf16_peak_flops, median.bandwidth), (Some(2.0), None, Some(20.0)));
        assert!(Roofline::median(&[]).is_none());
    }
}
