//! cuBLASLt, cuSPARSE and CUTLASS behind one interface. Each is loaded at run time, and does all its set-up, with the
//! choice of its fastest algorithm, before it is timed.

mod cublaslt;
mod cusparse;
pub mod cutlass;
pub mod formats;
mod gemm;
mod library;

use std::collections::BTreeMap;

use anyhow::Result;
pub use gemm::{Gemm, Prepared, Unavailable};

/// Sets a baseline up, or says why it cannot run.
pub type Prepare = for<'a> fn(&'a Gemm<'a>) -> Result<Prepared<'a>>;

/// Every baseline, by name.
pub const BASELINES: [(&str, Prepare); 7] = [
    ("cuBLASLt dense", cublaslt::prepare),
    ("CUTLASS dense, example 48's tile", |gemm| cutlass::prepare(gemm, "sm90_example")),
    ("CUTLASS dense, tuned tile", |gemm| cutlass::prepare(gemm, "sm90_tuned")),
    ("CUTLASS dense, Ampere", |gemm| cutlass::prepare(gemm, "sm80")),
    ("cuSPARSE Blocked-ELL", cusparse::blocked_ell),
    ("cuSPARSE BSR", cusparse::bsr),
    ("cuSPARSE CSR", cusparse::csr),
];

/// The version of each NVIDIA library that loads.
pub fn versions() -> BTreeMap<String, String> {
    let mut versions = BTreeMap::new();
    for (name, version) in [("cuBLASLt", cublaslt::version()), ("cuSPARSE", cusparse::version())] {
        if let Ok(version) = version {
            versions.insert(name.into(), version);
        }
    }
    versions
}
