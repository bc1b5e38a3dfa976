//! The inputs of a grouped product, and their checks.

use flashcore_runtime::check::{broadcast, expect_device, expect_dtype, expect_rank, invalid};
use flashcore_runtime::{DType, Device, Error, Float, Mistake, Result, View};

use super::checked::{Call, OutputAxes};
use super::factor::{Canonical, Cuts, product_of};
use crate::operand::{Factor, Kind};
use crate::options::Options;
use crate::pattern::MAX_EXTENT;
use crate::problem::Problem;
use crate::product::{Access, Groups, Product};

/// What a grouped product reads. An `(a, b, offsets)` tuple converts into it.
///
/// ```
/// # use flashcore_runtime::View;
/// # use flashcore_sparse::GroupedInputs;
/// let tokens = View::from_slice(&[1.0_f32; 6], &[3, 2])?;
/// let experts = View::from_slice(&[0.5_f32; 16], &[2, 2, 4])?;
/// // Tokens 2 and 0 go to the first expert, and tokens 0 and 1 to the second.
/// let offsets = View::from_slice(&[2, 4], &[2])?;
/// let inputs = GroupedInputs::new(tokens, experts, offsets).gather(View::from_slice(&[2, 0, 0, 1], &[4])?);
/// # Ok::<(), flashcore_runtime::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct GroupedInputs<'a> {
    factors: [Kind<'a>; 2],
    offsets: View<'a>,
    bias: Option<View<'a>>,
    gather: Option<View<'a>>,
}

impl<'a> GroupedInputs<'a> {
    /// `offsets` is `[G]`, contiguous i32 on the factors' device. Group `g` ends at `offsets[g]`, and starts where the
    /// one before it ends. `a` is `[M, K]`. The factors have one type and any strides, or `b` is a stack of matrices
    /// in a [`QuantizedView`](crate::QuantizedView).
    ///
    /// - If `b` is `[G, K, N]`, the groups are rows of `a`, and each is multiplied by its own matrix of `b`. The output
    ///   is `[M, N]`, with zeros after the last group.
    /// - If `b` is `[K, N]`, the groups are ranges of K, as in the gradient of those matrices. The output is `[G, M,
    /// N]`.
    pub fn new(a: impl Into<View<'a>>, b: impl Into<Factor<'a>>, offsets: impl Into<View<'a>>) -> Self {
        Self { factors: [Kind::Dense(a.into()), b.into().0], offsets: offsets.into(), bias: None, gather: None }
    }

    /// Values to add to groups of rows: `[G, N]` or `[N]`, of f32 or the type of `a`.
    pub fn bias(self, bias: impl Into<View<'a>>) -> Self {
        Self { bias: Some(bias.into()), ..self }
    }

    /// Makes row `i` of the product from row `rows[i]` of `a`, with no copy of `a`. `rows` is `[M]`, contiguous i32,
    /// and `a` may then have any number of rows.
    pub fn gather(self, rows: impl Into<View<'a>>) -> Self {
        Self { gather: Some(rows.into()), ..self }
    }
}

impl<'a, A: Into<View<'a>>, B: Into<Factor<'a>>, O: Into<View<'a>>> From<(A, B, O)> for GroupedInputs<'a> {
    fn from((a, b, offsets): (A, B, O)) -> Self {
        Self::new(a, b, offsets)
    }
}

/// What a grouped product can find wrong only while it runs. `list_groups.cu` has the same numbers.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Fault {
    /// An offset is below the one before it, or past the end.
    Offsets = 1,
    /// A row to gather does not exist.
    Gather = 2,
}

impl Fault {
    pub(crate) fn from_word(word: u32) -> Self {
        if word == Self::Gather as u32 { Self::Gather } else { Self::Offsets }
    }

    pub(crate) fn error(self, got: impl std::fmt::Display) -> Error {
        match self {
            Self::Offsets => {
                let expected = "ends of groups that do not decrease, from 0 to the length that they cut";
                invalid(Mistake::Index, "offsets", expected, got)
            }
            Self::Gather => invalid(Mistake::Index, "gather", "indices of rows of a", got),
        }
    }
}

/// The length of a list of indices.
fn expect_indices(name: &'static str, view: &View, device: &Device) -> Result<usize> {
    expect_device(name, view, device)?;
    expect_dtype(name, view, DType::I32)?;
    let [length] = expect_rank(name, view, "of indices")?;
    if length > 1 && view.strides() != [1] {
        return Err(invalid(Mistake::Stride, name, "contiguous indices", format!("strides {:?}", view.strides())));
    }
    if length > MAX_EXTENT {
        return Err(invalid(Mistake::Shape, name, "at most 2^27 indices", length));
    }
    Ok(length)
}

impl<'a> Call<'a> {
    /// As [`Self::new`], for a grouped product.
    pub fn grouped(device: &Device, options: &Options, inputs: &GroupedInputs<'a>) -> Result<Self> {
        let count = expect_indices("offsets", &inputs.offsets, device)?;
        expect_rank::<2>("a", inputs.factors[0].values(), "[M, K]")?;
        if let Kind::Sparse(_) = inputs.factors[1] {
            return Err(invalid(Mistake::Value, "b", "dense or quantized matrices", "a block-sparse one"));
        }
        let factors = Canonical::pair(device, &inputs.factors)?;
        let product = match *inputs.factors[1].values().shape() {
            [matrices, _, _] if matrices == count => row_groups(device, options, inputs, &factors)?,
            [_, _] => inner_groups(options, inputs, &factors, count)?,
            ref other => {
                let expected = format!("shape [{count}, K, N] or [K, N], for {count} offsets");
                return Err(invalid(Mistake::Shape, "b", expected, format!("{other:?}")));
            }
        };
        let [rows, columns] = product.sides.map(|side| side.outer);
        let output = OutputAxes([(!product.has_row_groups()).then_some(count), None, Some(rows), Some(columns)]);

        let mut bias = None;
        if let Some(given) = inputs.bias {
            let types = [DType::F32, product.float.dtype()];
            let by_group = broadcast("bias", given, &types, [1, 1, count, factors[1].outer.unwrap_or(1)], device)?;
            bias = Some(by_group.transpose(0, 2)?);
        }
        let product = Product { bias: bias.and_then(|bias| Float::of(bias.dtype())), ..product };
        Ok(Self {
            problem: Problem { product, blocks: [None, None], sampled: None },
            scales: factors[1].scales,
            factors: factors.map(|factor| factor.view),
            bias,
            offsets: Some(inputs.offsets),
            gather: inputs.gather,
            options: *options,
            output,
        })
    }
}

fn row_groups(device: &Device, options: &Options, inputs: &GroupedInputs, factors: &[Canonical; 2]) -> Result<Product> {
    let [a, b] = factors;
    // A group may start at any row, so each must be aligned. Yet they are all one job's.
    let by_row = a.side(Cuts { outer: Some(1), inner: None })?;
    let mut tokens = by_row.with_outer(by_row.outer);
    if let Some(gather) = &inputs.gather {
        let rows = expect_indices("gather", gather, device)?;
        if tokens.outer == 0 && rows > 0 {
            return Err(invalid(Mistake::Shape, "a", "rows to gather", "none"));
        }
        tokens = tokens.with_outer(rows);
    }
    // Kernels look up a row once for each line that they copy.
    tokens.k_major |= tokens.access == Access::Elements;

    let mut weights = b.side(Cuts::default())?;
    if options.gated {
        if !weights.outer.is_multiple_of(2) {
            return Err(invalid(Mistake::Shape, "b", "an even number of columns, half of them gates", weights.outer));
        }
        let half = weights.outer / 2;
        weights = b.side(Cuts { outer: Some(half), inner: None })?.with_outer(half);
    }
    let product = product_of(factors, [tokens, weights], b.batches.unwrap_or(1), options)?;
    Ok(Product { groups: Some(Groups::Rows { gathered: inputs.gather.is_some(), gated: options.gated }), ..product })
}

fn inner_groups(options: &Options, inputs: &GroupedInputs, factors: &[Canonical; 2], count: usize) -> Result<Product> {
    if options.gated || inputs.bias.is_some() || inputs.gather.is_some() || factors[1].scales.is_some() {
        let expected = "a matrix for each group, to go with a gate, a bias, a gather or scales";
        return Err(invalid(Mistake::Shape, "b", expected, format!("shape {:?}", inputs.factors[1].values().shape())));
    }
    // A group may start anywhere along k.
    let cuts = Cuts { outer: None, inner: Some(1) };
    let product = product_of(factors, [factors[0].side(cuts)?, factors[1].side(cuts)?], count, options)?;
    Ok(Product { groups: Some(Groups::Inner), ..product })
}
