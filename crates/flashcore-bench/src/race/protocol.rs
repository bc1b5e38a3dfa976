//! What a race asks of the processes that run its contenders. `python/peers/serve.py` speaks it too.
//!
//! A request is a line of JSON on a worker's stdin. Its reply is a line on stdout that starts with [`REPLY_MARK`].

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::device::DeviceChoice;
use crate::operation::{Sample, Work};

/// Libraries and kernels print to stdout too.
pub const REPLY_MARK: &str = "flashcore-reply ";
/// The file that describes a case's inputs to Python, in the folder of [`Request::Load`].
pub const CASE_FILE: &str = "case.json";

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "do", rename_all = "lowercase")]
pub enum Request {
    /// Opens the device. The reply has the libraries' versions.
    Start { device: DeviceChoice, peers: bool },
    /// Drops the last case and takes this one. The native worker fills the folder for Python. The reply is [`Loaded`].
    Load { case: String, folder: PathBuf },
    /// Sets a contender up and runs it once. The reply is [`Ready`].
    Prepare { name: String },
    /// The reply is [`Seconds`].
    Time { name: String, trials: usize },
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Loaded {
    pub contenders: Vec<String>,
    /// From the native worker alone.
    pub facts: Option<Facts>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Facts {
    pub work: Work,
    pub exact: Sample,
    pub inputs_sha256: String,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Ready {
    /// The kernel, algorithm or type that it chose.
    pub detail: String,
    /// Its result at the places of the exact sample.
    pub sample: Vec<f32>,
    /// The emulator gives no times, and the portable kernel takes too long.
    pub is_untimed: bool,
    /// FlashCore's own contenders have these too.
    pub error: Option<f64>,
    pub output_sha256: Option<String>,
    pub workspace_bytes: usize,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Seconds {
    pub device: Vec<f64>,
    /// On a GPU alone.
    pub eager: Vec<f64>,
}

/// Why a request was not served.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Failure {
    pub kind: FailureKind,
    pub reason: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum FailureKind {
    /// The contender does not serve the case, or is not installed.
    Unavailable,
    /// It went wrong, and its process is fit to go on.
    Error,
    /// It faulted, hung, died or gave a wrong result, so that its process cannot be trusted.
    Fault,
}

impl Failure {
    pub fn fault(reason: impl ToString) -> Self {
        Self { kind: FailureKind::Fault, reason: reason.to_string() }
    }

    pub fn wrong_result() -> Self {
        Self::fault("its result is wrong")
    }
}

impl std::fmt::Display for Failure {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(&self.reason)
    }
}

impl std::error::Error for Failure {}
