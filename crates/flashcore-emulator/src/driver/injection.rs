//! Failures of the machine, for testing what sits on top of the driver.
//!
//! `FLASHCORE_EMULATOR_INJECT` lists any of:
//!
//! - `old-driver`, `broken-driver`, `old-gpu`, `no-gpu`, `no-memory`, `no-pools`;
//! - `bad-module`: the first module does not load;
//! - `few-registers`: each kernel has fewer than its bounds allow;
//! - `refuse:KERNEL` (its launch fails), `skip:KERNEL` (it does nothing), `hang:KERNEL`;
//! - `idle`: no launch does anything, at no cost.

use std::sync::LazyLock;

static INJECTED: LazyLock<String> = LazyLock::new(|| std::env::var("FLASHCORE_EMULATOR_INJECT").unwrap_or_default());

pub(super) static IDLE: LazyLock<bool> = LazyLock::new(|| has("idle"));

pub(super) fn has(failure: &str) -> bool {
    INJECTED.split(',').any(|injected| injected == failure)
}

pub(super) fn strikes(failure: &str, kernel: &str) -> bool {
    INJECTED.split(',').any(|injected| injected.split_once(':') == Some((failure, kernel)))
}
