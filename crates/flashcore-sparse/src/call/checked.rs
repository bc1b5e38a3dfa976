//! Inputs that have been checked, and the output that they call for.

use flashcore_runtime::check::{expect_device, expect_dtype, expect_shape};
use flashcore_runtime::{DType, Device, Result, View, ViewMut};

use super::operands::Operands;
use crate::options::Options;
use crate::problem::Problem;
use crate::quantization::Scales;

/// Validated inputs.
pub struct Call<'a> {
    /// The problem that it poses.
    pub problem: Problem,
    /// These five are as in [`Operands`].
    pub(crate) factors: [View<'a>; 2],
    pub(crate) scales: Option<Scales<'a>>,
    pub(crate) bias: Option<View<'a>>,
    pub(crate) offsets: Option<View<'a>>,
    pub(crate) gather: Option<View<'a>>,
    pub(crate) options: Options,
    pub(crate) output: OutputAxes,
}

/// The lengths of `[batch, plane, row, column]`, for those of these axes that the caller's output has.
#[derive(Clone, Copy)]
pub(crate) struct OutputAxes(pub [Option<usize>; 4]);

impl OutputAxes {
    /// The caller's shape, at the end of four lengths, and its rank.
    #[inline]
    pub fn padded_shape(self) -> ([usize; 4], usize) {
        let mut shape = [1; 4];
        let mut rank = 0;
        for length in self.0.into_iter().rev().flatten() {
            rank += 1;
            shape[4 - rank] = length;
        }
        (shape, rank)
    }

    /// Gives `view` all four axes. Its last ones are those of the caller's output.
    #[inline]
    pub fn canonical<'v>(self, view: View<'v>) -> Result<View<'v>> {
        let mut shape = [1; 4];
        let mut strides = [0; 4];
        let present = (0..4).rev().filter(|&axis| self.0[axis].is_some());
        for (axis, given) in present.zip((0..view.shape().len()).rev()) {
            shape[axis] = view.shape()[given];
            strides[axis] = view.strides()[given];
        }
        view.with_strides(&shape, &strides)
    }
}

impl Call<'_> {
    /// The type of the output.
    pub fn out_dtype(&self) -> DType {
        self.options.out_dtype
    }

    /// The shape of the output.
    pub fn output_shape(&self) -> Vec<usize> {
        self.output.0.into_iter().flatten().collect()
    }

    /// Checks the output, which stays borrowed as long as the result.
    pub fn with_output<'b>(&'b self, device: &Device, out: ViewMut<'b>) -> Result<Operands<'b>> {
        let out = out.into_view();
        let (shape, rank) = self.output.padded_shape();
        expect_device("out", &out, device)?;
        expect_dtype("out", &out, self.options.out_dtype)?;
        expect_shape("out", &out, &shape[4 - rank..])?;
        Ok(Operands {
            product: self.problem.product,
            factors: self.factors,
            scales: self.scales,
            bias: self.bias,
            out: self.output.canonical(out)?,
            offsets: self.offsets,
            gather: self.gather,
            alpha: self.options.alpha,
            beta: self.options.beta,
        })
    }
}
