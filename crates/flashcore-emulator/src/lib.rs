//! A drop-in `libcuda.so.1` that runs PTX on the CPU and checks it as it goes.
//!
//! Host code reaches it through the CUDA driver interface: see [`install`] and `cargo xtask emulate`. [`Module`] and
//! [`Launch`] run a kernel directly, without the driver's process-wide state. It never gives a time.

mod control;
mod driver;
mod fault;
mod install;
mod isa;
mod machine;
mod mutation;
mod profile;
mod ptx;
mod settings;
mod tensor_map;

pub use control::{Conditions, Outcome, set_conditions, take_outcome};
pub use fault::{Fault, FaultKind};
pub use install::{install, install_always, library_path};
pub use isa::{Kernel, Module};
pub use machine::{GlobalMemory, Launch};
pub use mutation::{Change, Mutation};
pub use profile::{Profile, Sectors};
pub use settings::{Schedule, Target};
pub use tensor_map::TensorMap;
