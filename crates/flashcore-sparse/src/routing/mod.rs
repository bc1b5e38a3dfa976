//! The routing of a mixture of experts (MoE): tokens are permuted into groups before the products, and back after them.

mod permute;
mod unpermute;

use flashcore_runtime::compile::{DeviceLayout, Source};
use flashcore_runtime::cuda::Specs;
pub use permute::{Permute, PermuteCall};
pub use unpermute::{Unpermute, UnpermuteCall};

use crate::gpu::FILES;

/// A GPU counts pairs of a token and an expert, and the pieces of the output, in 31 bits.
const MOST_ITEMS: usize = 1 << 30;
const THREADS: usize = 256;

fn source<Params: DeviceLayout>(entry: &'static str, specs: &Specs) -> Source {
    Source::new::<Params>(entry, FILES, THREADS, 0).with_pdl(specs.has_pdl())
}
