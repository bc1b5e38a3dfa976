//! Devices, streams, memory and kernel compilation for FlashCore. It knows no operation.
//!
//! Only what `flashcore-api` re-exports is stable.

mod candidate;
pub mod check;
pub mod compile;
pub mod cpu;
pub mod cuda;
mod device;
mod dtype;
mod error;
pub mod sample;
mod tensor;
#[cfg(feature = "testing")]
pub mod testing;
pub mod timing;
mod view;

pub use candidate::{Build, Candidate, Scope};
pub use device::{Backend, Device, Stream};
pub use dtype::{DType, Element};
pub use error::{Error, Mistake, Result};
pub use half::{bf16, f16};
pub use tensor::Tensor;
pub use view::{View, ViewMut};
