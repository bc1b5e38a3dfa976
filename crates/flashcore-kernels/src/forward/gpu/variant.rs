//! The forward pass's kinds of [`gpu::Variant`] and [`gpu::Launch`].

use super::params::Params;
use crate::gpu;
use crate::problem::Problem;
use crate::schedule::Tiling;

pub(crate) type Variant = gpu::Variant<Problem, Params, Tiling>;
pub(super) type Launch = gpu::Launch<Problem, Params, Tiling>;
