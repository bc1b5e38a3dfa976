//! What the cost models of the `mma.sync` kernels share. Rates are for one SM.

use flashcore_runtime::{Float, Format};

/// Its tensor cores do this many 16-bit multiply-adds a cycle through `mma.sync`.
pub(crate) const MULTIPLY_ADDS_PER_CYCLE: f64 = 1024.0;
/// It has 16 exponentials a cycle, and the softmax's other work takes some of that.
pub(crate) const SCORES_PER_CYCLE: f64 = 12.0;
/// It splits this many f32 values a cycle into terms, at about ten instructions each.
pub(crate) const SPLIT_PER_CYCLE: f64 = 12.0;
/// The cycles that a block waits for a panel of columns, whose load nothing overlaps.
pub(crate) const PANEL_LATENCY: f64 = 1000.0;

/// How tensor cores take values of some type: `OnTensorCores` in `sm80/terms.cuh`.
#[derive(Clone, Copy)]
pub(crate) struct Terms {
    /// The terms whose sum is a value.
    pub count: usize,
    /// The products of terms that make up a product of two values.
    pub products: usize,
}

impl Terms {
    pub fn of(format: Format) -> Self {
        if format == Float::F32.into() { Self { count: 3, products: 6 } } else { Self { count: 1, products: 1 } }
    }

    pub fn is_split(self) -> bool {
        self.count > 1
    }
}
