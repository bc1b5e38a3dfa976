//! The operands of a product, as the caller gives them.

use flashcore_runtime::check::invalid;
use flashcore_runtime::{Mistake, Result, Tensor, View, ViewMut};

use crate::pattern::Pattern;

/// A block-sparse matrix on a device, from [`BsrMatrix::to_device`](crate::BsrMatrix::to_device).
///
/// ```
/// # use flashcore_runtime::{DType, Device};
/// # use flashcore_sparse::BsrMatrix;
/// let matrix = BsrMatrix::from_dense([2, 2], [1, 2], &[0, 0, 1, 2])?;
/// let mut tensor = matrix.to_device(&Device::cpu(), DType::BF16)?;
/// assert_eq!(tensor.values_mut().as_view().shape(), [1, 1, 2]);
/// # Ok::<(), flashcore_runtime::Error>(())
/// ```
#[derive(Debug)]
pub struct BsrTensor {
    pub(crate) pattern: Pattern,
    /// Its rows may be padded.
    pub(crate) values: Tensor,
    /// One for each block, if the values are E4M3.
    pub(crate) scales: Option<Tensor>,
}

impl BsrTensor {
    /// Its stored blocks.
    pub fn pattern(&self) -> &Pattern {
        &self.pattern
    }

    /// A view of it.
    pub fn view(&self) -> BsrView<'_> {
        let values = self.values.view().narrow(2, 0..self.pattern.block()[1]).expect("rows are at least a block wide");
        BsrView { pattern: &self.pattern, values, scales: self.scales.as_ref().map(Tensor::view), transposed: false }
    }

    /// The f32 scale of each stored block, if its values are E4M3.
    pub fn scales(&self) -> Option<&Tensor> {
        self.scales.as_ref()
    }

    /// Its values, `[blocks, block rows, block columns]`, for a sampled product to write.
    pub fn values_mut(&mut self) -> ViewMut<'_> {
        self.values.view_mut().narrow(2, 0..self.pattern.block()[1]).expect("rows are at least a block wide")
    }
}

/// A pattern with values that something else owns. A plan serves any values of its pattern.
///
/// ```
/// # use flashcore_runtime::View;
/// # use flashcore_sparse::{BsrView, Pattern};
/// let pattern = Pattern::new([2, 4], [2, 2], &[0, 1], &[1])?;
/// let values = [1.0_f32, 2.0, 3.0, 4.0];
/// let transposed = BsrView::new(&pattern, View::from_slice(&values, &[1, 2, 2])?)?.transpose();
/// # Ok::<(), flashcore_runtime::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct BsrView<'a> {
    pub(crate) pattern: &'a Pattern,
    pub(crate) values: View<'a>,
    pub(crate) scales: Option<View<'a>>,
    pub(crate) transposed: bool,
}

impl<'a> BsrView<'a> {
    /// `values` is `[blocks, block rows, block columns]` with any strides, or has a batch axis before those. Where a
    /// block reaches past the matrix, its values there must be zero.
    pub fn new(pattern: &'a Pattern, values: impl Into<View<'a>>) -> Result<Self> {
        let values = values.into();
        let [rows, columns] = pattern.block();
        Self::expect_values(&values, [pattern.columns().len(), rows, columns])?;
        Ok(Self { pattern, values, scales: None, transposed: false })
    }

    pub(crate) fn expect_values(values: &View, shape: [usize; 3]) -> Result<()> {
        if !values.shape().ends_with(&shape) {
            let expected = format!("shape {shape:?}, or a batch of that");
            return Err(invalid(Mistake::Shape, "values", expected, format!("{:?}", values.shape())));
        }
        Ok(())
    }

    /// Gives E4M3 values a scale for each stored block: `[blocks]`, after the values' batch axis if they have one, of
    /// f32, E8M0 or E4M3. The other factor must then be dense. A product's errors call these `scale_a` or `scale_b`.
    pub fn with_scales(self, scales: impl Into<View<'a>>) -> Self {
        Self { scales: Some(scales.into()), ..self }
    }

    /// Its transpose. Nothing is copied.
    pub fn transpose(self) -> Self {
        Self { transposed: !self.transposed, ..self }
    }
}

/// Dense weights that stay in 8 or 4 bits, with a scale for each block of them: block FP8, MXFP4 or NVFP4.
///
/// A weight is its stored value times its block's scale, times the global scale if there is one. Products read the
/// values where they lie and widen them in registers. The other factor stays f16, bf16 or f32, so the result is that of
/// the exact weights.
///
/// ```
/// # use flashcore_runtime::{DType, Device, Tensor};
/// # use flashcore_sparse::QuantizedView;
/// // Four MXFP4 experts as a checkpoint has them, each with 8 outputs and 64 inputs.
/// let values = Tensor::zeros(&Device::cpu(), DType::E2M1x2, &[4, 8, 32])?;
/// let scales = Tensor::zeros(&Device::cpu(), DType::E8M0, &[4, 8, 2])?;
/// // Tokens are multiplied by the transposes, which are 64 × 8.
/// let b = QuantizedView::new(&values, &scales, [1, 32]).transpose();
/// # Ok::<(), flashcore_runtime::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct QuantizedView<'a> {
    pub(crate) values: View<'a>,
    pub(crate) scales: View<'a>,
    pub(crate) block: [usize; 2],
    pub(crate) global_scale: Option<View<'a>>,
    pub(crate) transposed: bool,
}

impl<'a> QuantizedView<'a> {
    /// A matrix of `R × C` weights, or a stack of them if both views have one more axis in front.
    ///
    /// - `values` is `[R, C]` of E4M3 with any strides, or `[R, C / 2]` of E2M1x2 with contiguous rows.
    /// - `scales` is `[⌈R / scale_block[0]⌉, ⌈C / scale_block[1]⌉]` of f32, E8M0 or E4M3, with any strides.
    ///
    /// The product checks them. Its errors name `scale_block`, and call the scales `scale_a` or `scale_b`.
    pub fn new(values: impl Into<View<'a>>, scales: impl Into<View<'a>>, scale_block: [usize; 2]) -> Self {
        Self { values: values.into(), scales: scales.into(), block: scale_block, global_scale: None, transposed: false }
    }

    /// Adds NVFP4's second scale, of f32: one for each matrix of the stack, or one for all.
    pub fn with_global_scale(self, scale: impl Into<View<'a>>) -> Self {
        Self { global_scale: Some(scale.into()), ..self }
    }

    /// The transpose of each matrix. Nothing is copied.
    pub fn transpose(self) -> Self {
        Self { transposed: !self.transposed, ..self }
    }
}

/// A factor of a product. Dense views and tensors convert into it, and so do sparse and quantized ones.
///
/// ```
/// # use flashcore_runtime::{DType, Device, Tensor};
/// # use flashcore_sparse::{BsrMatrix, Factor};
/// let dense = Tensor::zeros(&Device::cpu(), DType::F32, &[1, 1])?;
/// let sparse = BsrMatrix::from_dense([1, 1], [1, 1], &[1])?.to_device(&Device::cpu(), DType::F32)?;
/// let layers: [Factor; 2] = [(&dense).into(), (&sparse).into()];
/// # Ok::<(), flashcore_runtime::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Factor<'a>(pub(crate) Kind<'a>);

#[derive(Clone, Copy, Debug)]
pub(crate) enum Kind<'a> {
    Dense(View<'a>),
    Sparse(BsrView<'a>),
    Quantized(QuantizedView<'a>),
}

impl<'a> Kind<'a> {
    /// What is stored, before any transposition.
    #[inline]
    pub fn values(&self) -> &View<'a> {
        match self {
            Self::Dense(values)
            | Self::Sparse(BsrView { values, .. })
            | Self::Quantized(QuantizedView { values, .. }) => values,
        }
    }

    #[inline]
    pub fn is_transposed(&self) -> bool {
        match self {
            Self::Dense(_) => false,
            Self::Sparse(BsrView { transposed, .. }) | Self::Quantized(QuantizedView { transposed, .. }) => *transposed,
        }
    }
}

impl<'a> From<QuantizedView<'a>> for Factor<'a> {
    fn from(view: QuantizedView<'a>) -> Self {
        Self(Kind::Quantized(view))
    }
}

impl<'a> From<View<'a>> for Factor<'a> {
    fn from(view: View<'a>) -> Self {
        Self(Kind::Dense(view))
    }
}

impl<'a> From<&'a Tensor> for Factor<'a> {
    fn from(tensor: &'a Tensor) -> Self {
        tensor.view().into()
    }
}

impl<'a> From<BsrView<'a>> for Factor<'a> {
    fn from(view: BsrView<'a>) -> Self {
        Self(Kind::Sparse(view))
    }
}

impl<'a> From<&'a BsrTensor> for Factor<'a> {
    fn from(tensor: &'a BsrTensor) -> Self {
        tensor.view().into()
    }
}

/// What a product reads. An `(a, b)` tuple converts into it.
///
/// ```
/// # use flashcore_runtime::{DType, Device, View};
/// # use flashcore_sparse::{BsrMatrix, MatmulInputs};
/// let weight = BsrMatrix::from_dense([1, 2], [1, 1], &[0, 3])?.to_device(&Device::cpu(), DType::F32)?;
/// let x = View::from_slice(&[1.0_f32, 2.0], &[1, 2])?;
/// let layer = MatmulInputs::new(x, weight.view().transpose()).bias(View::from_slice(&[0.5_f32], &[1])?);
/// # Ok::<(), flashcore_runtime::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct MatmulInputs<'a> {
    pub(crate) factors: [Kind<'a>; 2],
    pub(crate) bias: Option<View<'a>>,
    pub(crate) sampled: Option<&'a Pattern>,
}

impl<'a> MatmulInputs<'a> {
    /// `a` is `[M, K]` and `b` is `[K, N]`, of one type, with any strides. Either may be sparse, and either may have
    /// a batch axis first. A dense one may be a vector. Two sparse ones must have blocks of one size along K. One
    /// factor may be quantized, as a [`QuantizedView`] or a [`BsrView`] with scales, if the other is dense.
    pub fn new(a: impl Into<Factor<'a>>, b: impl Into<Factor<'a>>) -> Self {
        Self { factors: [a.into().0, b.into().0], bias: None, sampled: None }
    }

    /// Values to add, of f32 or the factors' type, that broadcast to the output: `[N]` for a linear layer.
    pub fn bias(self, bias: impl Into<View<'a>>) -> Self {
        Self { bias: Some(bias.into()), ..self }
    }

    /// Computes only these blocks of the product of two dense factors (SDDMM). The output is then the pattern's values.
    pub fn sampled_at(self, pattern: &'a Pattern) -> Self {
        Self { sampled: Some(pattern), ..self }
    }
}

impl<'a, A: Into<Factor<'a>>, B: Into<Factor<'a>>> From<(A, B)> for MatmulInputs<'a> {
    fn from((a, b): (A, B)) -> Self {
        Self::new(a, b)
    }
}
