//! Steers and questions the emulator that this process has loaded as its driver.
//!
//! That library has its own copy of this crate's state, so requests reach it as JSON through one exported function.

use std::ffi::{CStr, CString, c_char};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{Fault, Mutation, Profile, Schedule};

/// How a GPU runs its next launches.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Conditions {
    /// The order of warps and copies.
    pub schedule: Schedule,
    /// Whether every kernel must keep the strict rules of `docs/testing.md`. Those that are compiled with FlashCore's
    /// headers always must; other people's break some.
    pub strict: bool,
    /// Whether each launch leaves a [`Profile`].
    pub profiled: bool,
    /// Whether launches are checked and then do nothing, for tests of the host's side alone.
    pub idle: bool,
    /// A fault to put into one kernel.
    pub mutation: Option<Mutation>,
}

/// What a GPU's launches have left.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Outcome {
    /// One for each profiled launch.
    pub profiles: Vec<Profile>,
    /// The fault that stopped it.
    pub fault: Option<Fault>,
    /// The allocations that have not been freed.
    pub allocations: usize,
    /// The modules that are loaded.
    pub modules: usize,
    /// The calls that have made the host wait for all its streams.
    pub device_waits: usize,
    /// The calls that the driver has had, on all GPUs.
    pub driver_calls: usize,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Request {
    Set(usize, Conditions),
    Take(usize),
}

pub(crate) type Reply = extern "C" fn(&mut String, *const c_char);

/// Sets the conditions of the GPU with this ordinal.
///
/// # Panics
/// If the process's driver is not the emulator, or has no such GPU.
pub fn set_conditions(ordinal: usize, conditions: Conditions) {
    ask(&Request::Set(ordinal, conditions))
}

/// Finishes a GPU's work and takes what it has left. Unlike a real one, the GPU is usable again after a fault.
///
/// # Panics
/// As for [`set_conditions`].
pub fn take_outcome(ordinal: usize) -> Outcome {
    ask(&Request::Take(ordinal))
}

fn ask<T: DeserializeOwned>(request: &Request) -> T {
    extern "C" fn keep(answer: &mut String, text: *const c_char) {
        // SAFETY: the driver passes a C string.
        *answer = unsafe { CStr::from_ptr(text) }.to_string_lossy().into();
    }
    let request =
        CString::new(serde_json::to_string(request).expect("a request is JSON")).expect("JSON has no zero byte");
    let mut answer = String::new();
    // SAFETY: a library of this name is a CUDA driver, and only the emulator has this function, with this signature.
    unsafe {
        let library = libloading::Library::new(crate::install::DRIVER_NAME).expect("a driver is loaded");
        let control =
            library.get::<unsafe extern "C" fn(*const c_char, Reply, &mut String)>("flashcore_emulator_control");
        control.expect("the driver is the emulator")(request.as_ptr(), keep, &mut answer);
    }
    serde_json::from_str(&answer).expect("the emulator has this GPU")
}
