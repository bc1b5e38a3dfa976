//! The CPU's pools of threads, one for each count that was asked for.

use std::sync::{Mutex, PoisonError};

use flashcore_api::{Device, Result};
use pyo3::prelude::*;

/// It is locked only while the GIL is held, so never across a fork.
static POOLS: Mutex<Vec<(usize, Device)>> = Mutex::new(Vec::new());

pub fn cpu(threads: usize) -> Result<Device> {
    let mut pools = POOLS.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some((_, device)) = pools.iter().find(|(count, _)| *count == threads) {
        return Ok(device.clone());
    }
    let device = Device::cpu_with_threads(threads)?;
    pools.push((threads, device.clone()));
    Ok(device)
}

/// For the child of a fork, where the pools have no threads.
#[pyfunction]
pub fn forget_threads() {
    std::mem::forget(std::mem::take(&mut *POOLS.lock().unwrap_or_else(PoisonError::into_inner)));
}
