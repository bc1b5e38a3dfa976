//! The threads of the CPU: PyTorch's own, or after a fork a pool of ours.

use std::ffi::c_void;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use flashcore_api::{Device, Result};
use pyo3::prelude::*;

/// A program may switch between two counts of threads, such as all cores and one.
const KEPT_DEVICES: usize = 2;

type Callback = unsafe extern "C" fn(begin: i64, end: i64, context: *mut c_void);
/// `torch_parallel_for`, of PyTorch's stable C interface. It returns an error code.
type ParallelFor = unsafe extern "C" fn(begin: i64, end: i64, grain: i64, Callback, context: *mut c_void) -> i32;

static PARALLEL_FOR: OnceLock<ParallelFor> = OnceLock::new();

/// It is locked only while the GIL is held, so never across a fork.
static THREADS: Mutex<Threads> = Mutex::new(Threads { are_pytorchs: false, devices: Vec::new() });

struct Threads {
    are_pytorchs: bool,
    /// Each after its count of threads. The most recent is last.
    devices: Vec<(usize, Device)>,
}

fn lock() -> MutexGuard<'static, Threads> {
    THREADS.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn cpu(count: usize) -> Result<Device> {
    let Threads { are_pytorchs, devices } = &mut *lock();
    let device = match devices.iter().position(|(other, _)| *other == count) {
        Some(place) => devices.remove(place).1,
        None if *are_pytorchs => Device::cpu_on_lent_threads(count, on_pytorchs_threads)?,
        None => Device::cpu_with_threads(count)?,
    };
    if devices.len() == KEPT_DEVICES {
        devices.remove(0);
    }
    devices.push((count, device.clone()));
    Ok(device)
}

fn on_pytorchs_threads(threads: usize, work: &(dyn Fn() + Sync)) {
    unsafe extern "C" fn call(_begin: i64, _end: i64, context: *mut c_void) {
        // SAFETY: `context` points to `work` below, which outlives the parallel region and may be shared by threads.
        let work = unsafe { *context.cast::<&(dyn Fn() + Sync)>() };
        work();
    }

    if let Some(parallel_for) = PARALLEL_FOR.get() {
        let context = (&raw const work).cast_mut().cast();
        // SAFETY: it is PyTorch's function, which returns when every call has. If it fails, our caller does the work.
        unsafe { parallel_for(0, threads as i64, 1, call, context) };
    }
}

/// Runs later calls on PyTorch's threads. `address` is that of `torch_parallel_for`.
#[pyfunction]
pub fn use_pytorchs_threads(address: usize) {
    // SAFETY: the package passes the address of this function, in a library that is never unloaded.
    PARALLEL_FOR.get_or_init(|| unsafe { std::mem::transmute::<usize, ParallelFor>(address) });
    *lock() = Threads { are_pytorchs: true, devices: Vec::new() };
}

/// For the child of a fork, where no pool has its threads, and OpenMP would wait for them for ever.
#[pyfunction]
pub fn forget_threads() {
    let inherited = std::mem::replace(&mut *lock(), Threads { are_pytorchs: false, devices: Vec::new() });
    std::mem::forget(inherited);
}
