//! Validates a call once, and puts its tensors in the one axis order that kernels see.

use flashcore_runtime::check::{broadcast, expect_device, expect_dtype, expect_shape, invalid, padded};
use flashcore_runtime::cuda::{rows_are_aligned, tma_can_address};
use flashcore_runtime::{DType, Device, Mistake, Result, View, ViewMut};

use crate::problem::{Access, MAX_LENGTH, Scoring};
use crate::sequence::{Batch, canonical};
use crate::{Alignment, AttentionInputs, Options, Problem};

/// Validated inputs. Every view is `[batch, head, row, column]`, with a stride of zero where it broadcasts.
pub struct Call<'a> {
    /// The problem that it poses.
    pub problem: Problem,
    pub(crate) q: View<'a>,
    pub(crate) batch: Batch<'a>,
    pub(crate) mask: Option<View<'a>>,
    pub(crate) block_mask: Option<View<'a>>,
    pub(crate) alibi_slopes: Option<View<'a>>,
    pub(crate) sinks: Option<View<'a>>,
    /// `q` as the caller shaped it.
    given_q: View<'a>,
}

/// The writable outputs of a [`Call`], in its axis order. `lse` has one column.
#[derive(Clone, Copy)]
pub struct Results<'a> {
    pub(crate) out: View<'a>,
    pub(crate) lse: Option<View<'a>>,
}

impl<'a> Call<'a> {
    /// Checks all that can be checked without reading a tensor.
    pub fn new(device: &Device, options: &Options, inputs: &AttentionInputs<'a>) -> Result<Self> {
        options.validate()?;
        let q = canonical("q", inputs.q, options.layout, inputs.tables.cu_seqlens_q.is_some())?;
        let mut batch = Batch::new(device, options.layout, ("q", &q), [inputs.k, inputs.v], inputs.tables)?;
        let (storage, query_heads) = (batch.storage, q.shape()[1]);
        if !query_heads.is_multiple_of(storage.kv_heads) || query_heads > MAX_LENGTH {
            let expected = format!("a multiple of the {} heads of k, up to 2^29", storage.kv_heads);
            return Err(invalid(Mistake::Shape, "q", expected, format!("{query_heads} heads")));
        }
        if let Some(block) = inputs.block_mask.map(|(_, block)| block).filter(|block| block.contains(&0)) {
            return Err(invalid(Mistake::Shape, "block_mask", "a block shape of at least 1x1", format!("{block:?}")));
        }
        let block_mask = inputs.block_mask.map(|(view, block)| (view, block.map(|side| side.min(MAX_LENGTH))));
        let masks = [inputs.mask.map(|view| (view, [1, 1])), block_mask];
        // In a packed batch a mask's own extents say how long a sequence may be.
        for (view, block) in masks.iter().flatten() {
            let [_, _, rows, columns] = padded(view.shape(), 1);
            let limit = |most: &mut usize, packed: bool, extent: usize, side: usize| {
                *most = if packed && extent != 1 { extent.saturating_mul(side).min(*most) } else { *most };
            };
            limit(&mut batch.sizes.max_queries, storage.packed_queries, rows, block[0]);
            limit(&mut batch.sizes.max_keys, storage.packed_keys, columns, block[1]);
        }
        let sizes = batch.sizes;
        let scores = |[rows, columns]: [usize; 2]| {
            [sizes.sequences, query_heads, sizes.max_queries.div_ceil(rows), sizes.max_keys.div_ceil(columns)]
        };
        let mask_types = [DType::Bool, DType::F32, storage.dtype];
        let mask = inputs.mask.map(|view| broadcast("mask", view, &mask_types, scores([1, 1]), device)).transpose()?;
        let blocks =
            block_mask.map(|(view, block)| broadcast("block_mask", view, &[DType::Bool], scores(block), device));
        let per_head = |name, view: View<'a>, sequences: &[usize]| {
            expect_device(name, &view, device)?;
            expect_dtype(name, &view, DType::F32)?;
            match (view.shape(), view.strides()) {
                (&[batch, heads], &[outer, inner]) if sequences == [batch] && heads == query_heads => {
                    view.with_strides(&[batch, heads, 1, 1], &[outer, inner, 0, 0])
                }
                (_, strides) => {
                    expect_shape(name, &view, &[query_heads])?;
                    view.with_strides(&[1, query_heads, 1, 1], &[0, strides[0], 0, 0])
                }
            }
        };
        let alibi_slopes =
            inputs.alibi_slopes.map(|view| per_head("alibi_slopes", view, &[sizes.sequences])).transpose()?;
        let sinks = inputs.sinks.map(|view| per_head("sinks", view, &[])).transpose()?;

        let [before, after] = options.window.map(|side| side.filter(|&side| side < 2 * MAX_LENGTH));
        let scoring = Scoring {
            scale_bits: options.scale.unwrap_or((storage.head_dim as f64).sqrt().recip() as f32).to_bits(),
            softcap_bits: options.softcap.abs().to_bits(),
            window: [before, if options.causal { Some(0) } else { after }],
            bottom_right: options.alignment == Some(Alignment::BottomRight),
            mask: mask.map(|mask| mask.dtype()),
            block_mask: block_mask.map(|(_, block)| block),
            alibi: alibi_slopes.is_some(),
            sinks: sinks.is_some(),
        };
        let access = [q, batch.k, batch.v].iter().map(access).min().unwrap_or(Access::Elements);
        let problem =
            Problem { storage, scoring, sizes, query_heads, access, batch_invariant: options.batch_invariant };
        let positional = options.causal || options.window != [None; 2] || scoring.alibi;
        if positional && options.alignment.is_none() && (problem.is_ragged() || sizes.max_queries != sizes.max_keys) {
            let expected = "top-left or bottom-right, as a causal mask, a window or ALiBi needs when a sequence's \
                            queries and keys may differ in number";
            return Err(invalid(Mistake::Value, "alignment", expected, "none"));
        }
        Ok(Self { problem, q, batch, mask, block_mask: blocks.transpose()?, alibi_slopes, sinks, given_q: inputs.q })
    }

    /// The type of `out`.
    pub fn dtype(&self) -> DType {
        self.q.dtype()
    }

    /// The shape of `out`: `q`'s, with the head size of `v`. That of `lse` lacks the last axis.
    pub fn output_shape(&self) -> Vec<usize> {
        let rank = self.given_q.shape().len();
        [&self.given_q.shape()[..rank - 1], &[self.problem.storage.value_dim]].concat()
    }

    /// Checks the outputs, which stay borrowed as long as the result.
    pub fn results<'b>(
        &self,
        device: &Device,
        out: &'b mut ViewMut,
        lse: Option<&'b mut ViewMut>,
    ) -> Result<Results<'b>> {
        let (storage, rank) = (self.problem.storage, self.given_q.shape().len());
        let mut shape = padded(self.given_q.shape(), 1);
        shape[3] = storage.value_dim;
        let (out, shape) = (out.as_view(), &shape[4 - rank..]);
        expect_device("out", &out, device)?;
        expect_dtype("out", &out, storage.dtype)?;
        expect_shape("out", &out, shape)?;
        let lse = lse.map(|lse| {
            let column = with_column("lse", lse.as_view(), &shape[..rank - 1], device)?;
            canonical("lse", column, storage.layout, storage.packed_queries)
        });
        Ok(Results { out: canonical("out", out, storage.layout, storage.packed_queries)?, lse: lse.transpose()? })
    }
}

/// Checks a log-sum-exp of up to three axes, and gives it a last axis of one.
pub(crate) fn with_column<'a>(name: &'static str, lse: View<'a>, shape: &[usize], device: &Device) -> Result<View<'a>> {
    expect_device(name, &lse, device)?;
    expect_dtype(name, &lse, DType::F32)?;
    expect_shape(name, &lse, shape)?;
    let extended =
        |values: &[usize], last| std::array::from_fn::<_, 4, _>(|axis| values.get(axis).copied().unwrap_or(last));
    lse.with_strides(&extended(shape, 1)[..=shape.len()], &extended(lse.strides(), 0)[..=shape.len()])
}

pub(crate) fn access(view: &View) -> Access {
    match (view.is_empty() || tma_can_address(view), rows_are_aligned(view)) {
        (true, _) => Access::Tma,
        (false, true) => Access::Aligned,
        (false, false) => Access::Elements,
    }
}
