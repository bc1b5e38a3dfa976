//! Validates a call once, and puts its tensors in the one axis order that kernels see.

use flashcore_runtime::check::{broadcast, expect_device, expect_dtype, expect_shape, invalid, padded};
use flashcore_runtime::cuda::{rows_are_aligned, tma_can_address};
use flashcore_runtime::{DType, Device, Float, Mistake, Result, View, ViewMut};

use crate::operand::Kind;
use crate::pattern::MAX_EXTENT;
use crate::problem::{Access, Blocks, FACTOR_NAMES, Product, Side};
use crate::{MatmulInputs, Options, Problem};

/// Validated inputs.
pub struct Call<'a> {
    /// The problem that it poses.
    pub problem: Problem,
    pub(crate) factors: [View<'a>; 2],
    pub(crate) bias: Option<View<'a>>,
    pub(crate) options: Options,
    /// The output as `[batch, plane, row, column]`, and which of those axes the caller's has.
    out_shape: [usize; 4],
    out_axes: [bool; 4],
}

/// A call with its output. Factors are `[batch, plane, outer, k]` and the rest `[batch, plane, row, column]`, where a
/// plane is a stored block, or all of a dense matrix. An axis that broadcasts has a stride of zero.
#[derive(Clone, Copy)]
pub struct Operands<'a> {
    pub(crate) product: Product,
    pub(crate) factors: [View<'a>; 2],
    pub(crate) bias: Option<View<'a>>,
    pub(crate) out: View<'a>,
    pub(crate) alpha: f32,
    pub(crate) beta: f32,
}

impl Operands<'_> {
    pub(crate) fn oriented(&self, swapped: bool) -> Result<Self> {
        if !swapped {
            return Ok(*self);
        }
        Ok(Self {
            product: self.product.oriented(true),
            factors: [self.factors[1], self.factors[0]],
            bias: self.bias.map(|bias| bias.transpose(2, 3)).transpose()?,
            out: self.out.transpose(2, 3)?,
            ..*self
        })
    }
}

/// A factor as kernels see it.
struct Canonical<'a> {
    view: View<'a>,
    blocks: Option<Blocks>,
    batches: Option<usize>,
    /// `None` for a vector.
    outer: Option<usize>,
    inner: usize,
}

impl<'a> Canonical<'a> {
    fn new(side: usize, factor: Kind<'a>) -> Result<Self> {
        let (given, blocks) = match factor {
            Kind::Dense(view) => (view, None),
            Kind::Sparse(sparse) => {
                let outer_axis = side ^ usize::from(sparse.transposed);
                (sparse.values, Some(Blocks { pattern: sparse.pattern.clone(), outer_axis }))
            }
        };
        let (rank, batched_rank) = (given.shape().len(), 3 + usize::from(blocks.is_some()));
        if !(1..=batched_rank).contains(&rank) {
            let expected = "a vector, a matrix or a batch of matrices";
            return Err(invalid(Mistake::Shape, FACTOR_NAMES[side], expected, format!("shape {:?}", given.shape())));
        }
        let (mut shape, mut strides) = (padded(given.shape(), 1), padded(given.strides(), 0));
        let mut swap = |first, second| (shape.swap(first, second), strides.swap(first, second));
        if blocks.is_none() {
            swap(0, 1);
        }
        if rank > 1 && blocks.as_ref().map_or(side, |blocks| blocks.outer_axis) == 1 {
            swap(2, 3);
        }
        let batches = (rank == batched_rank).then_some(shape[0]);
        if shape[0] == 1 || strides[0] == 0 {
            (shape[0], strides[0]) = (shape[0].min(1), 0);
        }
        let [outer, inner] = blocks.as_ref().map_or([shape[2], shape[3]], |blocks| {
            [blocks.outer_axis, 1 - blocks.outer_axis].map(|axis| blocks.pattern.shape()[axis])
        });
        Ok(Self {
            view: given.with_strides(&shape, &strides)?,
            blocks,
            batches,
            outer: (rank > 1).then_some(outer),
            inner,
        })
    }

    /// `cuts` are the lengths at whose multiples jobs and steps start, along the outer axis and along k.
    fn side(&self, cuts: [Option<usize>; 2]) -> Result<Side> {
        let (strides, outer) = (self.view.strides(), self.outer.unwrap_or(1));
        let k_major = strides[3] == 1 || strides[2] != 1;
        let lines = if k_major { self.view } else { self.view.transpose(2, 3)? };
        let cuts_are_aligned = self.blocks.is_some()
            || cuts[usize::from(k_major)].is_none_or(|cut| (cut * self.view.dtype().size()).is_multiple_of(16));
        let access = match cuts_are_aligned && rows_are_aligned(&lines) {
            true if tma_can_address(&lines) => Access::Tma,
            true => Access::Aligned,
            false => Access::Elements,
        };
        let extent = if self.blocks.is_some() { self.view.shape()[2] } else { cuts[0].unwrap_or(outer) };
        Ok(Side { blocked: self.blocks.is_some(), outer, extent, k_major, access })
    }

    fn depth(&self) -> Option<usize> {
        self.blocks.as_ref().map(|_| self.view.shape()[3])
    }
}

impl<'a> Call<'a> {
    /// Checks all that can be checked without reading a tensor.
    pub fn new(device: &Device, options: &Options, inputs: &MatmulInputs<'a>) -> Result<Self> {
        let (a, b) = (Canonical::new(0, inputs.factors[0])?, Canonical::new(1, inputs.factors[1])?);
        let (dtype, outer) = (a.view.dtype(), [a.outer.unwrap_or(1), b.outer.unwrap_or(1)]);
        let float = Float::expect("a", dtype)?;
        expect_dtype("b", &b.view, dtype)?;
        Float::expect("out_dtype", options.out_dtype)?;
        for (name, factor) in [("a", &a), ("b", &b)] {
            expect_device(name, &factor.view, device)?;
            if let Some(long) =
                [factor.batches, factor.outer, Some(factor.inner)].into_iter().flatten().find(|&n| n > MAX_EXTENT)
            {
                return Err(invalid(Mistake::Shape, name, "axes of at most 2^27", long));
            }
        }
        if a.inner != b.inner {
            return Err(invalid(Mistake::Shape, "b", format!("{} rows, to match the columns of a", a.inner), b.inner));
        }
        if let Some((left, right)) = a.depth().zip(b.depth()).filter(|(left, right)| left != right) {
            return Err(invalid(
                Mistake::Shape,
                "b",
                format!("blocks of {left} rows, to match the block columns of a"),
                right,
            ));
        }
        let batches = match (a.batches.unwrap_or(1), b.batches.unwrap_or(1)) {
            (1, batches) | (batches, 1) => batches,
            (left, right) if left == right => left,
            (left, right) => {
                return Err(invalid(Mistake::Shape, "b", format!("a batch of 1 or {left}, as for a"), right));
            }
        };
        let (depth, batched) = (a.depth().or(b.depth()), a.batches.or(b.batches).is_some());
        let (out_shape, out_axes) = match inputs.sampled {
            None => ([batches, 1, outer[0], outer[1]], [batched, false, a.outer.is_some(), b.outer.is_some()]),
            Some(_) if depth.is_some() || inputs.bias.is_some() => {
                return Err(invalid(
                    Mistake::Value,
                    "sampled_at",
                    "two dense factors and no bias",
                    "a sparse factor or a bias",
                ));
            }
            Some(pattern) if pattern.shape() != outer => {
                return Err(invalid(
                    Mistake::Shape,
                    "sampled_at",
                    format!("shape {outer:?}"),
                    format!("{:?}", pattern.shape()),
                ));
            }
            Some(pattern) => (
                [batches, pattern.columns().len(), pattern.block()[0], pattern.block()[1]],
                [batched, true, true, true],
            ),
        };
        let cuts = |side: usize| [inputs.sampled.map(|pattern| pattern.block()[side]), depth];
        let product = Product {
            sides: [a.side(cuts(0))?, b.side(cuts(1))?],
            batches,
            inner: a.inner,
            depth: depth.unwrap_or(a.inner),
            sampled: inputs.sampled.is_some(),
            swapped: false,
            dtype,
            float,
            out_dtype: options.out_dtype,
            bias: inputs.bias.map(|bias| bias.dtype()),
            scaled: options.alpha != 1.0,
            reads_output: options.beta != 0.0,
            activation: options.activation,
        };
        let problem = Problem { product, blocks: [a.blocks, b.blocks], sampled: inputs.sampled.cloned() };
        let mut call = Self { problem, factors: [a.view, b.view], bias: None, options: *options, out_shape, out_axes };
        if let Some(bias) = inputs.bias {
            let (shape, rank) = call.given_shape();
            let bias = broadcast("bias", bias, &[DType::F32, dtype], padded(&shape[..rank], 1), device)?;
            call.bias = Some(call.canonical_output(bias)?);
        }
        Ok(call)
    }

    /// The type of the output.
    pub fn out_dtype(&self) -> DType {
        self.options.out_dtype
    }

    /// The shape of the output.
    pub fn output_shape(&self) -> Vec<usize> {
        let (shape, rank) = self.given_shape();
        shape[..rank].to_vec()
    }

    fn given_shape(&self) -> ([usize; 4], usize) {
        let (mut shape, mut rank) = ([1; 4], 0);
        for axis in (0..4).filter(|&axis| self.out_axes[axis]) {
            (shape[rank], rank) = (self.out_shape[axis], rank + 1);
        }
        (shape, rank)
    }

    /// Puts the last axes of `view` in the places of the caller's output's.
    pub(crate) fn canonical_output<'b>(&self, view: View<'b>) -> Result<View<'b>> {
        let (mut shape, mut strides) = ([1; 4], [0; 4]);
        let given = view.shape().iter().zip(view.strides()).rev();
        for (axis, (&extent, &stride)) in (0..4).rev().filter(|&axis| self.out_axes[axis]).zip(given) {
            (shape[axis], strides[axis]) = (extent, stride);
        }
        view.with_strides(&shape, &strides)
    }

    /// Checks the output, which stays borrowed as long as the result.
    pub fn with_output<'b>(&'b self, device: &Device, out: ViewMut<'b>) -> Result<Operands<'b>> {
        let (out, (shape, rank)) = (out.into_view(), self.given_shape());
        expect_device("out", &out, device)?;
        expect_dtype("out", &out, self.options.out_dtype)?;
        expect_shape("out", &out, &shape[..rank])?;
        let Self { factors, bias, options: Options { alpha, beta, .. }, .. } = *self;
        Ok(Operands { product: self.problem.product, factors, bias, out: self.canonical_output(out)?, alpha, beta })
    }
}
