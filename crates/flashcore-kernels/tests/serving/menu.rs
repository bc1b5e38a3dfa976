//! What random calls are drawn from.

use fastrand::Rng;
use flashcore_runtime::DType;

pub fn one_of<T: Copy>(random: &mut Rng, items: &[T]) -> T {
    items[random.usize(..items.len())]
}

/// What a family of scenarios draws from.
#[derive(Clone, Copy)]
pub struct Menu {
    /// Of the queries and of the cache.
    pub types: &'static [[DType; 2]],
    /// Of a key and of a value.
    pub sizes: &'static [[usize; 2]],
    pub groups: &'static [usize],
    pub most_queries: &'static [usize],
    /// Zero is for a cache without pages.
    pub page_sizes: &'static [usize],
    pub is_latent: bool,
    pub selects: bool,
    pub shares_prefixes: bool,
    /// Whether masks, windows and biases may be drawn.
    pub has_rules: bool,
    /// Whether there is always a window, with either alignment.
    pub has_window: bool,
}
