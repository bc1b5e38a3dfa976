//! The flags that pick a device.

use anyhow::Result;
use flashcore_api::Device;
use flashcore_runtime::Backend;
use serde::{Deserialize, Serialize};

/// Which device to use. With no flag it is the best one.
#[derive(Clone, Debug, Default, clap::Args, Serialize, Deserialize)]
pub struct DeviceChoice {
    /// Use the CPU even if there is a GPU
    #[arg(long)]
    pub cpu: bool,
    /// Fail unless there is a GPU
    #[arg(long, conflicts_with_all = ["cpu", "threads", "isa"])]
    pub gpu: bool,
    /// CPU threads [default: one for each core]
    #[arg(long)]
    pub threads: Option<usize>,
    /// Hold the CPU, and PyTorch on it, to this instruction set, such as avx2
    #[arg(long)]
    pub isa: Option<String>,
}

impl DeviceChoice {
    /// What makes another process open the same device.
    pub fn exactly(device: &Device) -> Self {
        match Backend::of(device) {
            Backend::Cuda(_) => Self { gpu: true, ..Self::default() },
            Backend::Cpu(cpu) => {
                Self { cpu: true, gpu: false, threads: Some(cpu.threads()), isa: Some(cpu.isas()[0].name().into()) }
            }
        }
    }

    /// Opens it.
    pub fn open(&self) -> Result<Device> {
        let device = match self.threads {
            Some(threads) => Device::cpu_with_threads(threads)?,
            None if self.gpu => Device::cuda(0)?,
            None if self.cpu || self.isa.is_some() => Device::cpu(),
            None => Device::best()?,
        };
        if let (Backend::Cpu(cpu), Some(isa)) = (Backend::of(&device), &self.isa) {
            return Ok(cpu.limited_to(isa)?);
        }
        Ok(device)
    }
}
