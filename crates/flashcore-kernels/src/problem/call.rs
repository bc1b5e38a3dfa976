//! Validates a call once, and puts its tensors in the one axis order that kernels see.

use flashcore_runtime::check::{broadcast, expect_device, expect_dtype, expect_shape, invalid, padded};
use flashcore_runtime::cuda::{rows_are_aligned, tma_can_address};
use flashcore_runtime::{DType, Device, Float, Format, Mistake, Result, View, ViewMut};

use super::axes::{canonical, with_column};
use super::batch::{Batch, expect_table};
use super::descriptor::{Access, MAX_LENGTH, MaskType, Problem, Scoring};
use super::dropout::Dropout;
use super::inputs::{AttentionInputs, Serving};
use super::options::{Alignment, Options};
use crate::expression::Bound;

/// Validated inputs. Every view is `[batch, head, row, column]`, with a stride of zero where it broadcasts.
#[derive(Clone, Copy)]
pub struct Call<'a> {
    /// The problem that it poses.
    pub problem: Problem,
    pub(crate) q: View<'a>,
    pub(crate) batch: Batch<'a>,
    pub(crate) mask: Option<View<'a>>,
    pub(crate) block_mask: Option<View<'a>>,
    pub(crate) full_blocks: Option<View<'a>>,
    /// There if the problem has rules.
    pub(crate) rules: Option<Bound<'a>>,
    pub(crate) alibi_slopes: Option<View<'a>>,
    pub(crate) sinks: Option<View<'a>>,
    /// There if the problem has dropout.
    pub(crate) dropout_seed: Option<View<'a>>,
    pub(crate) serving: Serving<'a>,
    /// Whether there may be rows that are no sequence's valid queries, and a run writes them.
    pub(crate) fills_padding: bool,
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
        let mut batch =
            Batch::new(device, options.layout, ("q", "the queries", &q), [inputs.k, inputs.values()?], inputs.tables)?;
        batch.storage.latent = inputs.serving.latent.is_some();
        let serving = inputs.serving.checked(device, &q, &batch)?;
        let storage = batch.storage;
        let query_heads = q.shape()[1];
        if !query_heads.is_multiple_of(storage.kv_heads) || query_heads > MAX_LENGTH {
            let expected = format!("a multiple of the {} KV heads, up to 2^29", storage.kv_heads);
            return Err(invalid(Mistake::Shape, "q", expected, format!("{query_heads} heads")));
        }
        let mut scoring = scoring(options, inputs, storage.head_dim)?;
        let blocks = inputs.block_mask.zip(scoring.block_mask);
        if let Some(mask) = &inputs.mask {
            batch.limit_lengths_to(mask, [1, 1]);
        }
        if let Some((mask, block)) = &blocks {
            batch.limit_lengths_to(mask, *block);
            if let Some(lengths) = inputs.block_mask_lengths {
                batch.expect_classed(mask, lengths, query_heads, options.rules)?;
            }
        }

        let sizes = batch.sizes;
        let grid = |[rows, columns]: [usize; 2]| {
            [sizes.sequences, query_heads, sizes.max_queries.div_ceil(rows), sizes.max_keys.div_ceil(columns)]
        };
        let mut mask = None;
        if let Some(view) = inputs.mask {
            let types = [DType::Bool, DType::F32, storage.float.dtype()];
            mask = Some(broadcast("mask", view, &types, grid([1, 1]), device)?);
            scoring.mask = Some(Float::of(view.dtype()).map_or(MaskType::Boolean, MaskType::Additive));
        }
        let mut block_mask = None;
        if let Some((view, block)) = blocks {
            block_mask = Some(broadcast("block_mask", view, &[DType::Bool], grid(block), device)?);
        }
        let mut full_blocks = None;
        if let Some(view) = inputs.full_blocks {
            let missing = || invalid(Mistake::Value, "block_mask", "one beside full_blocks", "none");
            let block = scoring.block_mask.ok_or_else(missing)?;
            full_blocks = Some(broadcast("full_blocks", view, &[DType::Bool], grid(block), device)?);
        }
        let rules = match options.rules {
            Some(rules) => Some(Bound::new(device, rules, inputs.captures)?),
            None if inputs.captures.is_some() => {
                return Err(invalid(Mistake::Value, "rules", "some beside captures", "none"));
            }
            None => None,
        };
        if scoring.score_rule().is_some() && serving.key_indices.is_some() {
            return Err(invalid(Mistake::Value, "key_indices", "none beside a score rule", "some"));
        }
        let mut alibi_slopes = None;
        if let Some(view) = inputs.alibi_slopes {
            alibi_slopes = Some(per_head("alibi_slopes", view, Some(sizes.sequences), query_heads, device)?);
        }
        let mut sinks = None;
        if let Some(view) = inputs.sinks {
            sinks = Some(per_head("sinks", view, None, query_heads, device)?);
        }
        let mut dropout_seed = None;
        if scoring.dropout.is_some() {
            let missing = || invalid(Mistake::Value, "dropout_seed", "two i32 values, as dropout needs", "none");
            let seed = inputs.dropout_seed.ok_or_else(missing)?;
            expect_table("dropout_seed", &seed, &[2], device)?;
            dropout_seed = Some(seed);
        }

        let mut access = access(&q).min(access(&batch.k)).min(access(&batch.v));
        // Tiles count from a sequence's first valid key, so a box could run past the end of its page.
        if storage.has_kv_starts && storage.page_size.is_some() {
            access = access.min(Access::Aligned);
        }
        let batch_invariant = options.batch_invariant;
        let selected_keys = serving.key_indices.map(|indices| indices.shape()[3]);
        let mut problem = Problem {
            storage,
            scoring,
            sizes,
            query_heads,
            access,
            batch_invariant,
            selected_keys,
            shares_prefixes: false,
        };
        problem.shares_prefixes = options.shares_prefixes && problem.can_share_prefixes();
        expect_alignment(options, &problem)?;
        if problem.scoring.dropout.is_some() {
            problem.expect_trainable("dropout")?;
        }
        Ok(Self {
            problem,
            q,
            batch,
            mask,
            block_mask,
            full_blocks,
            rules,
            alibi_slopes,
            sinks,
            dropout_seed,
            serving,
            fills_padding: inputs.fills_padding && problem.may_skip_rows(),
            given_q: inputs.q,
        })
    }

    /// Whether a run has no row to write.
    pub(crate) fn is_empty(&self) -> bool {
        self.problem.output_rows() == 0 || (self.problem.sizes.sequences == 0 && !self.fills_padding)
    }

    /// The type of `out`.
    pub fn dtype(&self) -> DType {
        self.problem.storage.float.dtype()
    }

    /// The shape of `out`: `q`'s, with the head size of `v`. That of `lse` lacks the last axis.
    pub fn output_shape(&self) -> Vec<usize> {
        let rank = self.given_q.shape().len();
        [&self.given_q.shape()[..rank - 1], &[self.problem.storage.value_dim]].concat()
    }

    /// Checks the outputs, which stay borrowed as long as the result.
    pub fn results<'b>(&self, device: &Device, out: ViewMut<'b>, lse: Option<ViewMut<'b>>) -> Result<Results<'b>> {
        let out = self.like_out("out", out.into_view(), device)?;
        let lse = lse.map(|lse| self.like_lse("lse", lse.into_view(), device)).transpose()?;
        Ok(Results { out, lse })
    }

    /// Checks a tensor of the shape and type of `out`, and puts it in this call's axis order.
    pub(crate) fn like_out<'b>(&self, name: &'static str, view: View<'b>, device: &Device) -> Result<View<'b>> {
        let storage = &self.problem.storage;
        let mut shape = padded(self.given_q.shape(), 1);
        shape[3] = storage.value_dim;
        expect_device(name, &view, device)?;
        expect_dtype(name, &view, self.dtype())?;
        expect_shape(name, &view, &shape[4 - self.given_q.shape().len()..])?;
        canonical(name, view, storage.layout, storage.packed_queries)
    }

    /// The same for `lse`, which gets one column.
    pub(crate) fn like_lse<'b>(&self, name: &'static str, view: View<'b>, device: &Device) -> Result<View<'b>> {
        let storage = &self.problem.storage;
        let shape = self.given_q.shape();
        let column = with_column(name, view, &shape[..shape.len() - 1], device)?;
        canonical(name, column, storage.layout, storage.packed_queries)
    }
}

/// All of the scoring but the mask's type.
fn scoring(options: &Options, inputs: &AttentionInputs, head_dim: usize) -> Result<Scoring> {
    let block = inputs.block_mask.map(|_| inputs.block_shape);
    if let Some(block) = block.filter(|block| block.contains(&0)) {
        return Err(invalid(Mistake::Shape, "block_mask", "a block shape of at least 1x1", format!("{block:?}")));
    }
    // No key is this far from any query, so such a side hides nothing.
    let [before, after] = options.window.map(|side| side.filter(|&side| side < 2 * MAX_LENGTH));
    Ok(Scoring {
        scale_bits: options.scale.unwrap_or((head_dim as f64).sqrt().recip() as f32).to_bits(),
        softcap_bits: options.softcap.abs().to_bits(),
        window: [before, if options.causal { Some(0) } else { after }],
        bottom_right: options.alignment == Some(Alignment::BottomRight),
        mask: None,
        block_mask: block.map(|block| block.map(|side| side.min(MAX_LENGTH))),
        alibi: inputs.alibi_slopes.is_some(),
        sinks: inputs.sinks.is_some(),
        dropout: Dropout::with_probability(options.dropout),
        draft_mask: inputs.serving.draft_mask.is_some(),
        has_scales: Format::of(inputs.k.dtype()).is_some_and(Format::is_8_bit),
        rules: options.rules,
    })
}

fn expect_alignment(options: &Options, problem: &Problem) -> Result<()> {
    let is_positional = options.causal || options.window != [None; 2] || problem.scoring.alibi;
    // `kv_starts` moves no place, since places still count from key 0.
    let has_lengths = problem.may_skip_rows() || problem.storage.packed_keys || problem.storage.has_kv_lens;
    let lengths_may_differ = has_lengths || problem.sizes.max_queries != problem.sizes.max_keys;
    if is_positional && lengths_may_differ && options.alignment.is_none() {
        let expected = "top-left or bottom-right, as a causal mask, a window or ALiBi needs when a sequence's queries \
                        and keys may differ in number";
        return Err(invalid(Mistake::Value, "alignment", expected, "none"));
    }
    Ok(())
}

impl Batch<'_> {
    /// In a packed batch a mask's own extents say how long a sequence may be.
    fn limit_lengths_to(&mut self, mask: &View, [block_rows, block_columns]: [usize; 2]) {
        let [_, _, rows, columns] = padded(mask.shape(), 1);
        if self.storage.packed_queries && rows != 1 {
            self.sizes.max_queries = self.sizes.max_queries.min(rows.saturating_mul(block_rows));
        }
        if self.storage.packed_keys && columns != 1 {
            self.sizes.max_keys = self.sizes.max_keys.min(columns.saturating_mul(block_columns));
        }
    }
}

/// Checks f32 values for each head, or if `sequences` is given, for each head of each sequence.
fn per_head<'a>(
    name: &'static str,
    view: View<'a>,
    sequences: Option<usize>,
    heads: usize,
    device: &Device,
) -> Result<View<'a>> {
    expect_device(name, &view, device)?;
    expect_dtype(name, &view, DType::F32)?;
    if let Some(sequences) = sequences
        && view.shape() == [sequences, heads]
    {
        return view.with_strides(&[sequences, heads, 1, 1], &[view.strides()[0], view.strides()[1], 0, 0]);
    }
    expect_shape(name, &view, &[heads])?;
    view.with_strides(&[1, heads, 1, 1], &[0, view.strides()[0], 0, 0])
}

pub(crate) fn expect_contiguous(name: &'static str, view: &View) -> Result<()> {
    let mut row_major = 1;
    for (&extent, &stride) in view.shape().iter().zip(view.strides()).rev() {
        if extent > 1 && stride != row_major && !view.is_empty() {
            return Err(invalid(Mistake::Stride, name, "a contiguous tensor", format!("strides {:?}", view.strides())));
        }
        row_major *= extent;
    }
    Ok(())
}

pub(crate) fn access(view: &View) -> Access {
    if view.is_empty() || tma_can_address(view) {
        Access::Tma
    } else if rows_are_aligned(view) {
        Access::Aligned
    } else {
        Access::Elements
    }
}
