//! The driver's side of [`crate::control`].

use std::ffi::{CStr, CString, c_char};
use std::sync::atomic::Ordering;

use super::{CALLS, GPUS};
use crate::control::{Outcome, Reply, Request};

/// # Safety
/// `request` is a C string.
#[unsafe(no_mangle)]
unsafe extern "C" fn flashcore_emulator_control(request: *const c_char, reply: Reply, context: &mut String) {
    // SAFETY: the caller's promise.
    let request = serde_json::from_slice(unsafe { CStr::from_ptr(request) }.to_bytes());
    if let Some(answer) = request.ok().and_then(answer).and_then(|answer| CString::new(answer).ok()) {
        reply(context, answer.as_ptr());
    }
}

fn answer(request: Request) -> Option<String> {
    let mut gpus = GPUS.lock().ok()?;
    match request {
        Request::Set(ordinal, conditions) => {
            gpus.get_mut(ordinal)?.conditions = conditions;
            serde_json::to_string(&()).ok()
        }
        Request::Take(ordinal) => {
            let gpu = gpus.get_mut(ordinal)?;
            while gpu.finish_all().is_err() {}
            let outcome = Outcome {
                profiles: std::mem::take(&mut gpu.profiles),
                fault: gpu.failure.take(),
                allocations: gpu.memory.allocation_count(),
                modules: gpu.modules.len(),
                device_waits: gpu.device_waits,
                driver_calls: CALLS.load(Ordering::Relaxed),
            };
            serde_json::to_string(&outcome).ok()
        }
    }
}
