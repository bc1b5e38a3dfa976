//! Rotary position embeddings, with FlashAttention's meaning.

use flashcore_runtime::check::{expect_device, expect_dtype, expect_rank, expect_shape, invalid, padded};
use flashcore_runtime::{DType, Device, Float, Mistake, Result, View};

use crate::problem::{MAX_LENGTH, extents};

/// How a [`CacheUpdate`](crate::CacheUpdate) rotates keys and queries. A pair of columns `(x, y)` becomes
/// `(x·cos − y·sin, y·cos + x·sin)`, at the angle of its token's position. That is the token's place in its sequence.
///
/// ```
/// # use flashcore_kernels::Rotary;
/// # use flashcore_runtime::{DType, Device, Tensor};
/// let device = Device::best()?;
/// let cos = Tensor::zeros(&device, DType::F32, &[4096, 32])?;
/// let sin = Tensor::zeros(&device, DType::F32, &[4096, 32])?;
/// // DeepSeek's: neighbouring pairs in the last 64 of 576 columns.
/// let rotary = Rotary::new(&cos, &sin).interleaved().starting_at(512);
/// # Ok::<(), flashcore_runtime::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Rotary<'a> {
    /// Once checked, these are `[1, 1, position, pair]`, and `positions` is `[batch, 1, row, 1]`.
    pub(super) cos: View<'a>,
    pub(super) sin: View<'a>,
    pub(super) positions: Option<View<'a>>,
    pub(super) first_column: usize,
    pub(super) is_interleaved: bool,
    pub(super) queries_share_position: bool,
}

impl<'a> Rotary<'a> {
    /// Both are `[positions, pairs]`, in f16, bf16 or f32. Column `i` pairs with column `i + pairs`, as in GPT-NeoX and in
    /// Transformers' Llama. Later columns stay as they are.
    pub fn new(cos: impl Into<View<'a>>, sin: impl Into<View<'a>>) -> Self {
        Self {
            cos: cos.into(),
            sin: sin.into(),
            positions: None,
            first_column: 0,
            is_interleaved: false,
            queries_share_position: false,
        }
    }

    /// Pairs neighbouring columns instead, as in GPT-J.
    pub fn interleaved(self) -> Self {
        Self { is_interleaved: true, ..self }
    }

    /// Leaves the columns before this one as they are.
    pub fn starting_at(self, first_column: usize) -> Self {
        Self { first_column, ..self }
    }

    /// i32, `[B, Sq]`, or `[tokens]` in a packed batch: each new token's own position, such as a draft's depth in its tree.
    pub fn positions(self, positions: impl Into<View<'a>>) -> Self {
        Self { positions: Some(positions.into()), ..self }
    }

    /// Puts all queries of a sequence at the position of its first new key, as FlashAttention does unless it is causal
    /// or has a window.
    pub fn queries_share_position(self) -> Self {
        Self { queries_share_position: true, ..self }
    }

    pub(super) fn rows(&self) -> usize {
        self.cos.shape()[2]
    }

    pub(super) fn pairs(&self) -> usize {
        self.cos.shape()[3]
    }

    /// `new_k` is canonical.
    pub(super) fn checked(self, device: &Device, new_k: &View, is_packed: bool) -> Result<Self> {
        let [batches, _, tokens, head_dim] = extents(new_k);
        let [rows, pairs] = expect_rank("rotary cos", &self.cos, "[positions, pairs]")?;
        if rows > MAX_LENGTH || pairs == 0 || pairs > head_dim.saturating_sub(self.first_column) / 2 {
            let expected =
                format!("1 or more pairs within columns {}..{head_dim}, at up to 2^29 positions", self.first_column);
            return Err(invalid(Mistake::Shape, "rotary cos", expected, format!("shape {:?}", [rows, pairs])));
        }
        let table = |name, view: View<'a>| {
            expect_device(name, &view, device)?;
            Float::expect(name, view.dtype())?;
            expect_shape(name, &view, &[rows, pairs])?;
            view.with_strides(&[1, 1, rows, pairs], &padded(view.strides(), 0))
        };
        let mut checked = Self { cos: table("rotary cos", self.cos)?, sin: table("rotary sin", self.sin)?, ..self };
        if let Some(view) = self.positions {
            if self.queries_share_position {
                return Err(invalid(Mistake::Value, "rotary positions", "none beside queries_share_position", "both"));
            }
            expect_device("rotary positions", &view, device)?;
            expect_dtype("rotary positions", &view, DType::I32)?;
            expect_shape("rotary positions", &view, &[batches, tokens][usize::from(is_packed)..])?;
            let [_, _, batch_stride, row_stride] = padded(view.strides(), 0);
            checked.positions = Some(view.with_strides(&[batches, 1, tokens, 1], &[batch_stride, 0, row_stride, 0])?);
        }
        Ok(checked)
    }
}
