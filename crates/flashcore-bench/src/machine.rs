//! Describes the device, and measures its roofline.

use anyhow::Result;
use cudarc::driver::result;
use cudarc::driver::sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_CLOCK_RATE;
use flashcore_api::{DType, Device, Stream, Tensor};
use flashcore_runtime::Backend;
use flashcore_runtime::compile::Nvrtc;
use flashcore_runtime::cuda::{Gpu, driver_version};
use flashcore_runtime::timing::Stopwatch;

use crate::results::{Kind, Machine};
use crate::roofline::{CpuProbe, Roofline, STREAMED_BYTES};

/// A GPU's bandwidth is the best of this many trials, and a CPU's rates are their medians.
const TRIALS: usize = 7;
/// The copies in one trial of a GPU's bandwidth.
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
    match Backend::of(device) {
        Backend::Cpu(cpu) => {
            machine.kind = Kind::Cpu;
            let probe = CpuProbe::new(cpu);
            machine.roofline = Roofline::median(&[(); TRIALS].map(|()| probe.measure())).unwrap_or_default();
        }
        Backend::Cuda(_) if device.is_emulated() => machine.kind = Kind::Emulator,
        Backend::Cuda(gpu) => {
            // It is 1000 · major + 10 · minor.
            let driver = driver_version()?;
            machine.versions.insert("driver's CUDA".into(), format!("{}.{}", driver / 1000, driver % 1000 / 10));
            machine.versions.insert("NVRTC".into(), Nvrtc::for_target(gpu.specs.target)?.version.to_string());
            machine.kind = Kind::Gpu;
            machine.roofline.peak_flops = Some(tensor_core_peak(gpu)?);
            machine.roofline.bandwidth = Some(copy_bandwidth(gpu, &device.new_stream()?)?);
        }
    }
    Ok(machine)
}

/// Counts the bytes read and the bytes written.
fn copy_bandwidth(gpu: &Gpu, stream: &Stream) -> Result<f64> {
    let _bound = gpu.bind()?;
    let halves = Tensor::zeros(stream.device(), DType::Bool, &[2, STREAMED_BYTES])?;
    let from = halves.view().as_ptr() as u64;
    let to = from + STREAMED_BYTES as u64;
    let mut stopwatch = Stopwatch::new(stream, BANDWIDTH_PASSES, |_| -> Result<()> {
        // SAFETY: the two halves of the tensor do not overlap, and it outlives the copies.
        Ok(unsafe { result::memcpy_dtod_async(to, from, STREAMED_BYTES, stream.as_raw().cast()) }?)
    })?;
    let mut least = f64::INFINITY;
    for _ in 0..TRIALS {
        // A driver may copy in another way inside a graph than outside, so both count.
        least = least.min(stopwatch.device_seconds()?).min(stopwatch.call_seconds()?);
    }
    Ok(2.0 * STREAMED_BYTES as f64 / least)
}

fn tensor_core_peak(gpu: &Gpu) -> Result<f64> {
    let device = result::device::get(gpu.ordinal as i32)?;
    // SAFETY: the device is open.
    let kilohertz = unsafe { result::device::get_attribute(device, CU_DEVICE_ATTRIBUTE_CLOCK_RATE) }?;
    let flops_per_cycle = gpu.specs.target.capabilities().flops_per_cycle as f64;
    Ok(flops_per_cycle * 1e3 * f64::from(kilohertz) * gpu.specs.multiprocessors as f64)
}
