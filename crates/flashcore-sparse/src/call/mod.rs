//! Validates a call once, and puts its tensors in the one axis order that kernels see.

mod checked;
mod factor;
mod grouped;
mod operands;
mod plain;
mod scales;

pub use checked::Call;
pub(crate) use grouped::Fault;
pub use grouped::GroupedInputs;
pub use operands::Operands;
