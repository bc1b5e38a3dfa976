//! Describes the device, and measures its roofline.

use std::hint::black_box;

use anyhow::Result;
use cudarc::driver::result;
use cudarc::driver::sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_CLOCK_RATE;
use flashcore_api::{DType, Device, Stream, Tensor};
use flashcore_runtime::Backend;
use flashcore_runtime::compile::Nvrtc;
use flashcore_runtime::cpu::{Cpu, Packing, fma_peak};
use flashcore_runtime::cuda::{Gpu, driver_version};
use flashcore_runtime::timing::Stopwatch;

use crate::results::{Kind, Machine};

/// Far more than any cache.
const STREAMED_BYTES: usize = 512 << 20;
/// The bandwidth is the best of this many trials, of this many passes each.
const BANDWIDTH_TRIALS: usize = 7;
const BANDWIDTH_PASSES: usize = 4;
/// A core's share of a server's last cache is less than this.
const CPU_CACHE_BYTES: usize = 64 << 20;

/// The size of the cache that a decode case must not fit in.
pub fn cache_bytes(device: &Device) -> usize {
    match Backend::of(device) {
        Backend::Cpu(_) => CPU_CACHE_BYTES,
        Backend::Cuda(gpu) => gpu.specs.l2_bytes,
    }
}

/// `FLASHCORE_COMMIT` says what was built.
pub fn describe(device: &Device) -> Result<Machine> {
    let commit = std::env::var("FLASHCORE_COMMIT").unwrap_or_else(|_| "unknown".into());
    let mut machine = Machine { device: device.to_string(), commit, ..Machine::default() };
    machine.versions.insert("FlashCore".into(), env!("CARGO_PKG_VERSION").into());
    let stream = device.new_stream()?;
    match Backend::of(device) {
        Backend::Cpu(cpu) => {
            machine.kind = Kind::Cpu;
            machine.peak_flops = fma_peak(cpu, Packing::F32);
            machine.bf16_peak_flops = fma_peak(cpu, Packing::Bf16Pairs);
            machine.bandwidth = Some(read_bandwidth(cpu, &stream)?);
        }
        Backend::Cuda(_) if device.is_emulated() => machine.kind = Kind::Emulator,
        Backend::Cuda(gpu) => {
            // It is 1000 · major + 10 · minor.
            let driver = driver_version()?;
            machine.versions.insert("driver's CUDA".into(), format!("{}.{}", driver / 1000, driver % 1000 / 10));
            machine.versions.insert("NVRTC".into(), Nvrtc::for_target(gpu.specs.target)?.version.to_string());
            machine.kind = Kind::Gpu;
            machine.peak_flops = Some(tensor_core_peak(gpu)?);
            machine.bandwidth = Some(copy_bandwidth(gpu, &stream)?);
        }
    }
    Ok(machine)
}

/// Measures a CPU's peaks again and keeps the higher, since a shared machine can be slow for seconds at a time.
pub fn raise_peaks(machine: &mut Machine, device: &Device) {
    let Backend::Cpu(cpu) = Backend::of(device) else { return };
    for (peak, packing) in [(&mut machine.peak_flops, Packing::F32), (&mut machine.bf16_peak_flops, Packing::Bf16Pairs)]
    {
        if let (Some(peak), Some(again)) = (peak, fma_peak(cpu, packing)) {
            *peak = peak.max(again);
        }
    }
}

/// A driver may copy in another way inside a graph than outside, so both count.
fn best_rate(stream: &Stream, bytes: usize, work: impl FnMut(usize) -> Result<()>) -> Result<f64> {
    let mut stopwatch = Stopwatch::new(stream, BANDWIDTH_PASSES, work)?;
    let mut least = f64::INFINITY;
    for _ in 0..BANDWIDTH_TRIALS {
        least = least.min(stopwatch.device_seconds()?);
        if stream.device().is_cuda() {
            least = least.min(stopwatch.call_seconds()?);
        }
    }
    Ok(bytes as f64 / least)
}

fn read_bandwidth(cpu: &Cpu, stream: &Stream) -> Result<f64> {
    let words = vec![1_u64; STREAMED_BYTES / size_of::<u64>()];
    let shares: Vec<_> = words.chunks(1 << 20).collect();
    best_rate(stream, STREAMED_BYTES, |_| {
        cpu.for_each(shares.len(), |share| {
            black_box(shares[share].iter().fold(0, |all, word| all | word));
        });
        Ok(())
    })
}

/// Counts the bytes read and the bytes written.
fn copy_bandwidth(gpu: &Gpu, stream: &Stream) -> Result<f64> {
    let _bound = gpu.bind()?;
    let halves = Tensor::zeros(stream.device(), DType::Bool, &[2, STREAMED_BYTES])?;
    let from = halves.view().as_ptr() as u64;
    let to = from + STREAMED_BYTES as u64;
    best_rate(stream, 2 * STREAMED_BYTES, |_| {
        // SAFETY: the two halves of the tensor do not overlap, and it outlives the copies.
        Ok(unsafe { result::memcpy_dtod_async(to, from, STREAMED_BYTES, stream.as_raw().cast()) }?)
    })
}

fn tensor_core_peak(gpu: &Gpu) -> Result<f64> {
    let device = result::device::get(gpu.ordinal as i32)?;
    // SAFETY: the device is open.
    let kilohertz = unsafe { result::device::get_attribute(device, CU_DEVICE_ATTRIBUTE_CLOCK_RATE) }?;
    let flops_per_cycle = gpu.specs.target.capabilities().flops_per_cycle as f64;
    Ok(flops_per_cycle * 1e3 * f64::from(kilohertz) * gpu.specs.multiprocessors as f64)
}
