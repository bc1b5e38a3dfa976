//! A checked layer over the CUDA driver, through cudarc's raw bindings.
//!
//! cudarc's safe layer is not used: it has no tensor maps and no view of a borrowed pointer, and it records events
//! on every launch.

mod allocation;
mod capture;
mod context;
mod divisor;
mod driver;
mod event;
mod faults;
mod function;
mod gpu;
mod memory;
mod operand;
mod semaphore;
mod streams;
mod tensor_map;
mod workspace;

pub use allocation::Allocation;
pub use capture::Capture;
pub(crate) use capture::{Executable, Recording, note_use};
pub use context::Binding;
pub use divisor::Divisor;
pub use driver::{driver_version, gpu_count};
pub use event::Event;
pub use function::Function;
pub use gpu::{Gpu, Specs};
pub use memory::on_out_of_memory;
pub use operand::{Operand, rows_are_aligned};
pub use semaphore::{MOST_TAGGED_ARRIVALS, semaphore_tag};
pub(crate) use streams::RawStream;
pub use tensor_map::{TensorMap, tma_can_address};
pub(crate) use workspace::Workspaces;
