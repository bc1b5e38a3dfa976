//! Devices, streams, memory and kernel compilation for FlashCore. It knows no operation, only their common shape.
//!
//! Only what `flashcore-api` re-exports is stable.

mod allocator;
pub mod check;
pub mod compare;
pub mod compile;
mod copy;
pub mod cpu;
pub mod cuda;
mod device;
mod dtype;
mod error;
mod float;
mod format;
mod graph;
pub mod mx;
mod operation;
pub mod output;
mod rank;
mod runner;
pub mod sample;
mod stream;
mod tensor;
#[cfg(feature = "testing")]
pub mod testing;
pub mod timing;
mod view;

pub use allocator::Allocator;
pub use device::{Backend, Device};
pub use dtype::{DType, Element};
pub use error::{Error, Mistake, Result};
pub use float::{Float, Half};
pub use format::{Float8, Format};
pub use graph::Graph;
pub use half::{bf16, f16};
pub use macro_rules_attribute::apply;
pub use operation::{Candidate, Hardware, Kernel, Operation, PORTABLE, Run, Scope, Tunable};
pub use rank::{Rank, Tier};
pub use runner::{Place, Reporting, Runner};
pub use stream::Stream;
pub use tensor::Tensor;
pub use view::{View, ViewMut};
