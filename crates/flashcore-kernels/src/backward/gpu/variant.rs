//! The backward pass's kinds of [`gpu::Variant`] and [`gpu::Launch`].

use super::params::Params;
use super::scheme::Scheme;
use crate::backward::problem::Backward;
use crate::gpu;

pub(super) type Variant = gpu::Variant<Backward, Params, Scheme>;
pub(super) type Launch = gpu::Launch<Backward, Params, Scheme>;
