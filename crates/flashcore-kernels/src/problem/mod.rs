//! What an attention call is: the caller's tensors and options, their checks, and the plain value that kernels serve.

mod axes;
mod batch;
mod call;
mod culprit;
mod descriptor;
mod dropout;
mod input_list;
mod inputs;
mod options;
mod ruled;
mod serving;

pub(crate) use axes::{canonical, extents, offset, with_column};
pub(crate) use batch::Batch;
pub use call::{Call, Results};
pub(crate) use call::{access, expect_contiguous};
pub(crate) use culprit::Culprit;
pub use descriptor::Problem;
pub(crate) use descriptor::{Access, MAX_HEAD_DIM, MAX_LENGTH, MaskType, Scoring, Sizes, Storage};
pub(crate) use dropout::{Dropout, Seed};
pub use input_list::{Input, InputKind};
pub use inputs::AttentionInputs;
pub(crate) use inputs::{Scales, Tables};
pub use options::{Alignment, Layout, Options};
