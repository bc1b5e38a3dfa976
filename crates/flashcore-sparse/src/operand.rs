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
}

impl BsrTensor {
    /// Its stored blocks.
    pub fn pattern(&self) -> &Pattern {
        &self.pattern
    }

    /// A view of it.
    pub fn view(&self) -> BsrView<'_> {
        let values = self.values.view().narrow(2, 0..self.pattern.block()[1]).expect("rows are at least a block wide");
        BsrView { pattern: &self.pattern, values, transposed: false }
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
    pub(crate) transposed: bool,
}

impl<'a> BsrView<'a> {
    /// `values` is `[blocks, block rows, block columns]` with any strides, or has a batch axis before those. Where a
    /// block reaches past the matrix, its values there must be zero.
    pub fn new(pattern: &'a Pattern, values: impl Into<View<'a>>) -> Result<Self> {
        let values = values.into();
        let [rows, columns] = pattern.block();
        let shape = [pattern.columns().len(), rows, columns];
        if !values.shape().ends_with(&shape) {
            let expected = format!("shape {shape:?}, or a batch of that");
            return Err(invalid(Mistake::Shape, "values", expected, format!("{:?}", values.shape())));
        }
        Ok(Self { pattern, values, transposed: false })
    }

    /// Its transpose. Nothing is copied.
    pub fn transpose(self) -> Self {
        Self { transposed: !self.transposed, ..self }
    }
}

/// A factor of a product. Dense views and tensors convert into it, and so do sparse ones.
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
    /// a batch axis first. A dense one may be a vector. Two sparse ones must have blocks of one size along K.
    pub fn new(a: impl Into<Factor<'a>>, b: impl Into<Factor<'a>>) -> Self {
        Self { factors: [a.into().0, b.into().0], bias: None, sampled: None }
    }

    /// Values to add, of f32 or the factors' type, that broadcast to the output: `[N]` for a linear layer.
    pub fn bias(self, bias: impl Into<View<'a>>) -> Self {
        Self { bias: Some(bias.into()), ..self }
    }

    /// Computes only these blocks of the product of two dense factors. The output is then the pattern's values.
    pub fn sampled_at(self, pattern: &'a Pattern) -> Self {
        Self { sampled: Some(pattern), ..self }
    }
}

impl<'a, A: Into<Factor<'a>>, B: Into<Factor<'a>>> From<(A, B)> for MatmulInputs<'a> {
    fn from((a, b): (A, B)) -> Self {
        Self::new(a, b)
    }
}
