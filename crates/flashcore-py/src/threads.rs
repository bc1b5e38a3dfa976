//! The CPU's pools of threads, for the counts that were asked for last.

use std::sync::{Mutex, PoisonError};

use flashcore_api::{Device, Result};
use pyo3::prelude::*;

/// A program may switch between two counts, such as all cores and one.
const KEPT_POOLS: usize = 2;

/// The most recent is last. It is locked only while the GIL is held, so never across a fork.
static POOLS: Mutex<Vec<(usize, Device)>> = Mutex::new(Vec::new());

pub fn cpu(threads: usize) -> Result<Device> {
    let mut pools = POOLS.lock().unwrap_or_else(PoisonError::into_inner);
    let device = match pools.iter().position(|(count, _)| *count == threads) {
        Some(place) => pools.remove(place).1,
        None => Device::cpu_with_threads(threads)?,
    };
    if pools.len() == KEPT_POOLS {
        pools.remove(0);
    }
    pools.push((threads, device.clone()));
    Ok(device)
}

/// For the child of a fork, where the pools have no threads.
#[pyfunction]
pub fn forget_threads() {
    std::mem::forget(std::mem::take(&mut *POOLS.lock().unwrap_or_else(PoisonError::into_inner)));
}
