//! Devices, streams, memory and kernel compilation for FlashCore. It knows no operation.
//!
//! Only what `flashcore-api` re-exports is stable.

mod candidate;
pub mod compile;
pub mod cpu;
pub mod cuda;
mod device;
mod dtype;
mod error;
pub mod sample;
mod tensor;
mod view;

pub use candidate::{Build, Candidate};
pub use device::{Backend, Device, Stream};
pub use dtype::{DType, Element};
pub use error::{Error, Mistake, Result};
pub use half::{bf16, f16};
pub use tensor::Tensor;
pub use view::{View, ViewMut};

/// Checks that every operation makes on its arguments.
pub mod check {
    pub use crate::error::{invalid, try_zeroed};
    pub use crate::view::{expect_device, expect_dtype, expect_float, expect_rank, expect_shape};
}
