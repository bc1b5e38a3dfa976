//! Describes the device, and measures its roofline.

use std::hint::black_box;

use anyhow::Result;
use cudarc::driver::result;
use cudarc::driver::sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_CLOCK_RATE;
use flashcore_api::{DType, Device, Stream, Tensor};
use flashcore_runtime::Backend;
use flashcore_runtime::compile::Nvrtc;
use flashcore_runtime::cpu::{Cpu, Word, fma_peak};
use flashcore_runtime::cuda::{Gpu, driver_version};
use flashcore_runtime::timing::Stopwatch;

use crate::results::Machine;

/// Far more than any cache.
const STREAMED_BYTES: usize = 512 << 20;

/// The size of the cache that a decode case must not fit in.
pub fn cache_bytes(device: &Device) -> usize {
    match Backend::of(device) {
        Backend::Cpu(_) => 64 << 20,
        Backend::Cuda(gpu) => gpu.specs.l2_bytes,
    }
}

/// `FLASHCORE_COMMIT` says what was built.
pub fn describe(device: &Device) -> Result<Machine> {
    let commit = std::env::var("FLASHCORE_COMMIT").unwrap_or_else(|_| "unknown".into());
    let (mut machine, stream) =
        (Machine { device: device.to_string(), commit, ..Machine::default() }, device.new_stream()?);
    machine.versions.insert("FlashCore".into(), env!("CARGO_PKG_VERSION").into());
    let (kind, roofline) = match Backend::of(device) {
        Backend::Cpu(cpu) => {
            machine.bf16_peak_flops = fma_peak(cpu, Word::Pair);
            ("cpu", fma_peak(cpu, Word::Single).zip(Some(read_bandwidth(cpu, &stream)?)))
        }
        Backend::Cuda(gpu) if gpu.is_emulated() => ("emulator", None),
        Backend::Cuda(gpu) => {
            let (driver, nvrtc) = (driver_version()?, Nvrtc::get()?.version);
            let own = [
                ("driver's CUDA", format!("{}.{}", driver / 1000, driver % 1000 / 10)),
                ("NVRTC", format!("{}.{}", nvrtc.0, nvrtc.1)),
            ];
            machine.versions.extend(
                own.into_iter().chain(flashcore_baselines::versions()).map(|(name, version)| (name.into(), version)),
            );
            ("gpu", Some((tensor_core_peak(gpu)?, copy_bandwidth(gpu, &stream)?)))
        }
    };
    (machine.peak_flops, machine.bandwidth) = roofline.unzip();
    Ok(Machine { kind: kind.into(), ..machine })
}

/// Measures a CPU's peaks again and keeps the higher, since a shared machine can be slow for seconds at a time.
pub fn raise_peaks(machine: &mut Machine, device: &Device) {
    let Backend::Cpu(cpu) = Backend::of(device) else { return };
    for (peak, word) in [(&mut machine.peak_flops, Word::Single), (&mut machine.bf16_peak_flops, Word::Pair)] {
        *peak = peak.zip(fma_peak(cpu, word)).map(|(old, new)| old.max(new));
    }
}

fn best_rate(stream: &Stream, bytes: usize, work: impl FnMut(usize) -> Result<()>) -> Result<f64> {
    let mut stopwatch = Stopwatch::new(stream, 4, work)?;
    (0..7).try_fold(0.0, |best, _| Ok((bytes as f64 / stopwatch.device_seconds()?).max(best)))
}

fn read_bandwidth(cpu: &Cpu, stream: &Stream) -> Result<f64> {
    let words = vec![1_u64; STREAMED_BYTES / 8];
    let shares: Vec<_> = words.chunks(1 << 20).collect();
    best_rate(stream, STREAMED_BYTES, |_| {
        cpu.for_each(shares.len(), |at| _ = black_box(shares[at].iter().fold(0, |all, word| all | word)));
        Ok(())
    })
}

/// Counts the bytes read and the bytes written.
fn copy_bandwidth(gpu: &Gpu, stream: &Stream) -> Result<f64> {
    let (_bound, both) = (gpu.bind()?, Tensor::zeros(stream.device(), DType::Bool, &[2, STREAMED_BYTES])?);
    let from = both.view().as_ptr() as u64;
    let copy = |_| {
        // SAFETY: the two halves of the tensor do not overlap, and it outlives the copies.
        Ok(unsafe {
            result::memcpy_dtod_async(from + STREAMED_BYTES as u64, from, STREAMED_BYTES, stream.as_raw().cast())
        }?)
    };
    best_rate(stream, 2 * STREAMED_BYTES, copy)
}

fn tensor_core_peak(gpu: &Gpu) -> Result<f64> {
    // SAFETY: the ordinal is that of an open device.
    let kilohertz = unsafe {
        result::device::get_attribute(result::device::get(gpu.ordinal as i32)?, CU_DEVICE_ATTRIBUTE_CLOCK_RATE)
    }?;
    let flops_per_cycle = match gpu.specs.target.0 {
        80 => 2048.0,
        90 => 4096.0,
        100..120 => 8192.0,
        _ => 1024.0,
    };
    Ok(flops_per_cycle * 1e3 * f64::from(kilohertz) * gpu.specs.multiprocessors as f64)
}
