//! Runs the manual's Rust programs as doctests. They are here because this crate is never packaged.

#[doc = include_str!("../../../README.md")]
struct Readme;

#[doc = include_str!("../../../docs/attention.md")]
struct Attention;

#[doc = include_str!("../../../docs/delta-rule.md")]
struct DeltaRule;

#[doc = include_str!("../../../docs/experts.md")]
struct Experts;

#[doc = include_str!("../../../docs/serving.md")]
struct Serving;

#[doc = include_str!("../../../docs/sparse.md")]
struct Sparse;

#[doc = include_str!("../../../docs/training.md")]
struct Training;

#[doc = include_str!("../../../docs/tuning.md")]
struct Tuning;
