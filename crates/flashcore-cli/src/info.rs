//! `flashcore info`.

use std::path::{Path, PathBuf};

use flashcore_api::{Attention, BsrMatrix, DType, Device, Matmul, Result, Tensor, Tuner};
use flashcore_runtime::Backend;
use flashcore_runtime::compile::{Nvrtc, cache_folder, is_private};
use flashcore_runtime::cuda::{driver_version, gpu_count};

use crate::setup::{miscompiles, newest_target};

pub fn report() -> String {
    let mut lines = vec![format!("FlashCore {}", env!("CARGO_PKG_VERSION")), describe(&Device::cpu())];
    for ordinal in 0..gpu_count().unwrap_or(0).max(1) {
        lines.push(Device::cuda(ordinal).map_or_else(|error| error.to_string(), |device| describe(&device)));
    }
    lines.extend(driver_version().map(|version| format!("driver: CUDA {}.{}", version / 1000, version % 1000 / 10)));
    lines.push(match Nvrtc::for_target(newest_target()) {
        Ok(nvrtc) => format!("NVRTC: {}, {}{}", nvrtc.version, nvrtc.path.display(), miscompiles(nvrtc)),
        Err(error) => error.to_string(),
    });
    lines.push(cache_folder().map_or("cache: none; set FLASHCORE_CACHE to a folder".into(), |folder| {
        format!("cache: {}{}", folder.display(), distrust(&folder))
    }));
    lines.push(match std::env::var_os("FLASHCORE_PACK").filter(|folder| !folder.is_empty()).map(PathBuf::from) {
        Some(folder) => {
            format!(
                "pack: {}{}",
                folder.display(),
                if folder.is_dir() { distrust(&folder) } else { ", which is not a folder" }
            )
        }
        None => "pack: none; FLASHCORE_PACK may name one".into(),
    });
    lines.push(format!(
        "tunings: {}",
        Tuner::saved().map_or_else(
            |error| format!("not used: {error}"),
            |(path, count)| format!("{count} in {}", path.display())
        )
    ));
    lines.join("\n")
}

/// Why a folder of kernels is not used, if it is not.
fn distrust(folder: &Path) -> &'static str {
    if folder.exists() && !is_private(folder) {
        ", which is never read, since another user can write it; `chmod go-w` mends that if it is yours"
    } else {
        ""
    }
}

fn describe(device: &Device) -> String {
    let details = match Backend::of(device) {
        Backend::Cuda(gpu) => format!(", {}, {} SMs", gpu.specs.target, gpu.specs.multiprocessors),
        Backend::Cpu(_) => String::new(),
    };
    format!("{device}{details}\n{}", typical_kernels(device).unwrap_or_else(|error| format!("  unusable: {error}")))
}

fn typical_kernels(device: &Device) -> Result<String> {
    let x = Tensor::zeros(device, DType::F16, &[1, 8, 1024, 128])?;
    let attention = Attention::new().kernels(device, (&x, &x, &x))?.remove(0);
    let a = BsrMatrix::from_dense([256, 256], [128, 128], &vec![1_u8; 256 * 256])?.to_device(device, DType::F16)?;
    let product = Matmul::new().kernels(device, (&a, x.view().with_strides(&[256, 4096], &[4096, 1])?))?.remove(0);
    Ok(format!(
        "  attention (f16, 1,024 tokens, D=128): {attention}\n  sparse product (f16, 128x128 blocks): {product}"
    ))
}
