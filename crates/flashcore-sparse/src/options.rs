//! The settings of a product that are not tensors.

use flashcore_runtime::DType;

/// A function applied to each output, last of all.
///
/// ```
/// # use flashcore_sparse::Activation;
/// assert_eq!(Activation::default(), Activation::Identity);
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Activation {
    /// `x`.
    #[default]
    Identity,
    /// `max(x, 0)`.
    Relu,
    /// `x · Φ(x)`, with the normal distribution itself and not its tanh approximation.
    Gelu,
    /// `x / (1 + e⁻ˣ)`.
    Silu,
}

/// What `flashcore_api::Matmul` and `GroupedMatmul` collect; their methods say what each field means.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Options {
    pub alpha: f32,
    pub beta: f32,
    pub activation: Activation,
    /// Only a grouped product has a gate.
    pub gated: bool,
    pub out_dtype: DType,
}

impl Default for Options {
    fn default() -> Self {
        Self { alpha: 1.0, beta: 0.0, activation: Activation::Identity, gated: false, out_dtype: DType::F32 }
    }
}
