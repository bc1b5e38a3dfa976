//! Checks the two factors of any product.

use flashcore_runtime::check::{expect_device, expect_dtype, invalid, padded};
use flashcore_runtime::cuda::{rows_are_aligned, tma_can_address};
use flashcore_runtime::{DType, Device, Float, Mistake, Result, View};

use super::scales;
use crate::operand::Kind;
use crate::options::Options;
use crate::pattern::MAX_EXTENT;
use crate::problem::{Blocks, FACTOR_NAMES, SCALE_NAMES};
use crate::product::{Access, Product, Side};
use crate::quantization::{Axis, Codes, Quantization, Scales};

/// Vector loads and TMA need lines that start at multiples of 16 bytes.
const ALIGNMENT_BITS: usize = 128;

/// A factor as kernels see it.
pub(super) struct Canonical<'a> {
    /// `[batch, plane, outer, k]`.
    pub view: View<'a>,
    pub blocks: Option<Blocks>,
    /// `None` without a batch axis.
    pub batches: Option<usize>,
    /// `None` for a vector.
    pub outer: Option<usize>,
    pub inner: usize,
    pub quantization: Option<Quantization>,
    pub scales: Option<Scales<'a>>,
}

/// The lengths at whose multiples a dense factor's jobs and steps start.
#[derive(Clone, Copy, Default)]
pub(super) struct Cuts {
    pub outer: Option<usize>,
    pub inner: Option<usize>,
}

impl<'a> Canonical<'a> {
    fn new(device: &Device, side: usize, factor: &Kind<'a>) -> Result<Self> {
        let name = FACTOR_NAMES[side];
        let given = factor.values();
        let outer_axis = side ^ usize::from(factor.is_transposed());
        let blocks = match factor {
            Kind::Sparse(sparse) => Some(Blocks { pattern: sparse.pattern.clone(), outer_axis }),
            Kind::Dense(_) | Kind::Quantized(_) => None,
        };
        expect_device(name, given, device)?;
        let rank = given.shape().len();
        let batched_rank = if blocks.is_some() { 4 } else { 3 };
        if !(1..=batched_rank).contains(&rank) {
            let expected = "a vector, a matrix or a batch of matrices";
            return Err(invalid(Mistake::Shape, name, expected, format!("shape {:?}", given.shape())));
        }

        let mut shape = padded(given.shape(), 1);
        let mut strides = padded(given.strides(), 0);
        if blocks.is_none() {
            shape.swap(0, 1);
            strides.swap(0, 1);
        }
        if rank > 1 && outer_axis == 1 {
            shape.swap(2, 3);
            strides.swap(2, 3);
        }
        let batches = (rank == batched_rank).then_some(shape[0]);
        if shape[0] == 1 || strides[0] == 0 {
            shape[0] = shape[0].min(1);
            strides[0] = 0;
        }
        let (quantization, scales) = scales::checked(device, side, factor)?.unzip();
        let mut lengths = shape;
        if let Some(Quantization { codes: Codes::E2M1(packed), .. }) = quantization {
            lengths[packed.index()] *= 2;
        }
        let [outer, inner] = match &blocks {
            Some(blocks) => [outer_axis, 1 - outer_axis].map(|axis| blocks.pattern.shape()[axis]),
            None => [lengths[2], lengths[3]],
        };
        let longest = outer.max(inner).max(batches.unwrap_or(0));
        if longest > MAX_EXTENT {
            return Err(invalid(Mistake::Shape, name, "axes of at most 2^27", longest));
        }
        let view = given.with_strides(&shape, &strides)?;
        Ok(Self { view, blocks, batches, outer: (rank > 1).then_some(outer), inner, quantization, scales })
    }

    /// Both factors, which must fit each other.
    #[inline]
    pub fn pair(device: &Device, factors: &[Kind<'a>; 2]) -> Result<[Self; 2]> {
        let a = Self::new(device, 0, &factors[0])?;
        let b = Self::new(device, 1, &factors[1])?;
        if a.scales.is_some() {
            b.expect_activations(1)?;
        } else if b.scales.is_some() {
            a.expect_activations(0)?;
        } else if a.view.dtype() != b.view.dtype() || Float::of(a.view.dtype()).is_none() {
            a.expect_no_codes(0, &b)?;
            b.expect_no_codes(1, &a)?;
            Float::expect("a", a.view.dtype())?;
            expect_dtype("b", &b.view, a.view.dtype())?;
        }
        if a.inner != b.inner {
            return Err(invalid(Mistake::Shape, "b", format!("{} rows, to match the columns of a", a.inner), b.inner));
        }
        if let (Some(left), Some(right)) = (a.depth(), b.depth())
            && left != right
        {
            let expected = format!("blocks of {left} rows, to match the block columns of a");
            return Err(invalid(Mistake::Shape, "b", expected, right));
        }
        Ok([a, b])
    }

    /// Checks that it can be the other factor of a quantized one.
    fn expect_activations(&self, side: usize) -> Result<()> {
        let name = FACTOR_NAMES[side];
        if self.blocks.is_some() {
            return Err(invalid(Mistake::Value, name, "a dense factor beside a quantized one", "a block-sparse one"));
        }
        Float::expect(name, self.view.dtype()).map(drop)
    }

    /// Asks for the scales that are missing, if it holds codes and the other factor does not.
    fn expect_no_codes(&self, side: usize, other: &Self) -> Result<()> {
        let dtype = self.view.dtype();
        if matches!(dtype, DType::E4M3 | DType::E2M1x2) && Float::of(other.view.dtype()).is_some() {
            return Err(invalid(
                Mistake::DType,
                SCALE_NAMES[side],
                format!("scales for values of type {dtype}"),
                "none",
            ));
        }
        Ok(())
    }

    /// The length of its stored blocks along k.
    pub fn depth(&self) -> Option<usize> {
        self.blocks.as_ref().map(|_| self.view.shape()[3])
    }

    pub fn side(&self, cuts: Cuts) -> Result<Side> {
        let blocked = self.blocks.is_some();
        let strides = self.view.strides();
        let codes = self.quantization.map(|quantization| quantization.codes);
        let k_major = match codes {
            Some(Codes::E2M1(packed)) => packed == Axis::K,
            Some(Codes::E4M3) | None => strides[3] == 1 || strides[2] != 1,
        };
        let bits = codes.map_or(8 * self.view.dtype().size(), Codes::bits);
        let lines = if k_major { self.view } else { self.view.transpose(2, 3)? };
        let cut = if k_major { cuts.inner } else { cuts.outer };
        let cuts_are_aligned = blocked || cut.is_none_or(|cut| (cut * bits).is_multiple_of(ALIGNMENT_BITS));
        // Kernels keep the bytes between lines and between blocks in 32 bits.
        let is_near = (1..3).all(|axis| lines.shape()[axis] <= 1 || lines.strides()[axis] < 1 << 30);
        let access = if !cuts_are_aligned || !is_near || !rows_are_aligned(&lines) {
            Access::Elements
        } else if tma_can_address(&lines) {
            Access::Tma
        } else {
            Access::Aligned
        };
        let outer = self.outer.unwrap_or(1);
        let extent = if blocked { self.view.shape()[2] } else { cuts.outer.unwrap_or(outer) };
        Ok(Side { blocked, outer, extent, k_major, access, quantization: self.quantization })
    }
}

/// The product of these factors with no bias, samples or groups.
#[inline]
pub(super) fn product_of(
    [a, b]: &[Canonical; 2],
    sides: [Side; 2],
    batches: usize,
    options: &Options,
) -> Result<Product> {
    let unquantized = if a.scales.is_some() { b } else { a };
    Ok(Product {
        sides,
        batches,
        inner: a.inner,
        depth: a.depth().or(b.depth()).unwrap_or(a.inner),
        sampled: false,
        groups: None,
        swapped: false,
        float: Float::expect("a", unquantized.view.dtype())?,
        out: Float::expect("out_dtype", options.out_dtype)?,
        bias: None,
        scaled: options.alpha != 1.0,
        reads_output: options.beta != 0.0,
        activation: options.activation,
    })
}
