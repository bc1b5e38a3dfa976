//! How a quantized factor is stored: 8-bit or 4-bit codes, and a scale for each block of them.
//!
//! A weight is `code × block scale × global scale`, exactly. Kernels see the codes and the scales with the axes of any
//! factor, `[batch, plane, outer, k]`, so the weight at `[b, p, i, k]` has the scale `[b, p, i / block[0], k / block[1]]`.
//!
//! | format | codes | block scale | block | global scale |
//! | --- | --- | --- | --- | --- |
//! | block FP8 | E4M3 | f32 or E8M0 | 128 × 128, or any other | no |
//! | MXFP4 | E2M1 | E8M0 | 32 along the packed axis | no |
//! | NVFP4 | E2M1 | E4M3 | 16 along the packed axis | yes |
//! | FP8 BSR | E4M3 | f32 or E8M0 | a stored block | no |
//!
//! Those are the usual combinations. Any other is valid too, and the portable kernels serve it.

use flashcore_runtime::{DType, View};

/// One of the two axes of a factor's matrices.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Axis {
    /// The one that the output keeps.
    Outer,
    /// The one that is summed over.
    K,
}

impl Axis {
    /// Its place in `[batch, plane, outer, k]`.
    pub const fn index(self) -> usize {
        match self {
            Self::Outer => 2,
            Self::K => 3,
        }
    }
}

/// The type of the stored values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Codes {
    E4M3,
    /// Two to a byte along this axis, the first in the low half. The factor's view counts bytes, so it is half as long
    /// on that axis as the factor. Its stride there is 1, and its lines run along it.
    E2M1(Axis),
}

impl Codes {
    /// The size of one code.
    pub const fn bits(self) -> usize {
        match self {
            Self::E4M3 => 8,
            Self::E2M1(_) => 4,
        }
    }

    /// The type of the factor's view.
    pub const fn dtype(self) -> DType {
        match self {
            Self::E4M3 => DType::E4M3,
            Self::E2M1(_) => DType::E2M1x2,
        }
    }
}

/// The type of the block scales.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum ScaleType {
    F32,
    E8M0,
    E4M3,
}

impl ScaleType {
    pub const ALL: [Self; 3] = [Self::F32, Self::E8M0, Self::E4M3];

    pub const fn dtype(self) -> DType {
        match self {
            Self::F32 => DType::F32,
            Self::E8M0 => DType::E8M0,
            Self::E4M3 => DType::E4M3,
        }
    }
}

/// The storage format of a quantized factor. A plan serves only its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Quantization {
    pub codes: Codes,
    pub scale: ScaleType,
    /// The weights that share a scale, along `[outer, k]`. It need not divide the factor, and may be larger.
    pub block: [usize; 2],
    /// The axis along which neighbouring blocks' scales are adjacent in memory, if there is one.
    pub contiguous_scales: Option<Axis>,
    /// Whether each matrix of the batch also has one f32 scale.
    pub has_global_scale: bool,
}

impl std::fmt::Display for Quantization {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let [outer, k] = self.block;
        write!(f, "{}*{}/{outer}x{k}", self.codes.dtype(), self.scale.dtype())?;
        if self.has_global_scale {
            f.write_str("*f32")?;
        }
        Ok(())
    }
}

/// The scales of a call's quantized factor. They have any strides, and that of the batch axis may be zero.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Scales<'a> {
    /// `[batch, plane, blocks along outer, blocks along k]`.
    pub blocks: View<'a>,
    /// `[batch, 1, 1, 1]`, of f32.
    pub global: Option<View<'a>>,
}
