//! What the tests of the public interface share.
#![allow(dead_code)]

use std::sync::{Mutex, PoisonError};

use flashcore_api::{DType, Device, Error, Mistake, Result, Tensor};

/// The CPU and each GPU, which are the emulator's unless there is a real one.
pub fn devices() -> Vec<Device> {
    flashcore_emulator::install();
    let devices = Device::all();
    assert!(devices.len() > 1, "there is neither a GPU nor the emulator");
    devices
}

/// Runs a test on the emulator while no other does.
///
/// A thread frees the plans of its one-line calls as it ends. So the test gets a thread that ends within its turn,
/// or the next test would count those calls to the driver as its own.
pub fn alone(test: fn()) {
    static TURN: Mutex<()> = Mutex::new(());
    flashcore_emulator::install_always();
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    if let Err(panic) = std::thread::spawn(test).join() {
        std::panic::resume_unwind(panic);
    }
}

pub fn normal(device: &Device, seed: u64, shape: &[usize]) -> Tensor {
    Tensor::from_f32(
        device,
        DType::F16,
        &flashcore_runtime::sample::normal(seed, shape.iter().product(), DType::F16),
        shape,
    )
    .unwrap()
}

pub fn table(device: &Device, entries: &[i32], shape: &[usize]) -> Tensor {
    Tensor::from_slice(device, entries, shape).unwrap()
}

#[track_caller]
pub fn assert_close(got: &[f32], wanted: &[f32]) {
    assert_eq!(got.len(), wanted.len());
    let far = got.iter().zip(wanted).position(|(a, b)| !(a == b || (a - b).abs() <= 2e-3 + 1e-3 * b.abs()));
    assert!(far.is_none(), "{:?}", far.map(|at| (at, got[at], wanted[at])));
}

#[track_caller]
pub fn mistake<T: std::fmt::Debug>(result: Result<T>) -> (Mistake, &'static str) {
    match result.unwrap_err() {
        Error::InvalidArgument { mistake, argument, .. } => (mistake, argument),
        other => panic!("{other}"),
    }
}
