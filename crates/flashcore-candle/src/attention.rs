//! Attention with any of its options.

use candle_core::{Result, Tensor};
use flashcore_api::{Alignment, AttentionInputs, Layout, ViewMut};

use crate::output::{Coverage, Output};
use crate::place::Place;
use crate::{ATTENTION_PLANS, memory};

/// Attention over `[batch, sequence, heads, head size]` tensors, with masks and caches. The last query stands at its
/// sequence's last key, and a row that sees no key gives zeros.
///
/// ```
/// use candle_core::{Device, Tensor};
///
/// let q = Tensor::zeros((1, 1, 1, 1), candle_core::DType::F32, &Device::Cpu)?;
/// let kv = Tensor::new(&[1_f32, 100.0, 3.0], &Device::Cpu)?.reshape((1, 3, 1, 1))?;
/// let mask = Tensor::new(&[1_u8, 0, 1], &Device::Cpu)?;
/// let out = flashcore_candle::Attention::new().mask(&mask).forward(&q, &kv, &kv)?;
/// assert_eq!(out.flatten_all()?.to_vec1::<f32>()?, [2.0]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Attention<'a> {
    scale: Option<f32>,
    softcap: f32,
    causal: bool,
    window: [Option<usize>; 2],
    mask: Option<&'a Tensor>,
    pub(crate) alibi_slopes: Option<&'a Tensor>,
    sinks: Option<&'a Tensor>,
    kv_lens: Option<&'a Tensor>,
    page_table: Option<&'a Tensor>,
    pub(crate) seqlens_q: Option<&'a Tensor>,
    pub(crate) seqlens_k: Option<&'a Tensor>,
}

impl<'a> Attention<'a> {
    /// Plain attention, scaled by `1 / √head size`.
    pub fn new() -> Self {
        Self::default()
    }

    /// What the dot products are multiplied by.
    pub fn scale(self, scale: f32) -> Self {
        Self { scale: Some(scale), ..self }
    }

    /// Turns each scaled score `s` into `cap · tanh(s / cap)`. 0 is off.
    pub fn softcap(self, cap: f32) -> Self {
        Self { softcap: cap, ..self }
    }

    /// Hides the keys after each query's own place.
    pub fn causal(self) -> Self {
        Self { causal: true, ..self }
    }

    /// Shows each query only this many keys before and after its own place. `None` is unbounded.
    pub fn window(self, before: Option<usize>, after: Option<usize>) -> Self {
        Self { window: [before, after], ..self }
    }

    /// A mask that broadcasts to `[batch, heads, queries, keys]`: u8, where zero hides a key, or f32 or `q`'s type,
    /// which is added to the scores.
    pub fn mask(self, mask: &'a Tensor) -> Self {
        Self { mask: Some(mask), ..self }
    }

    /// f32, `[heads]` or `[batch, heads]`: each score loses its slope times the key's distance from the query.
    pub fn alibi_slopes(self, slopes: &'a Tensor) -> Self {
        Self { alibi_slopes: Some(slopes), ..self }
    }

    /// f32, `[heads]`: one more logit in each row's softmax, with no value.
    pub fn sinks(self, sinks: &'a Tensor) -> Self {
        Self { sinks: Some(sinks), ..self }
    }

    /// u32 or i32, `[batch]`: the valid keys of each sequence in a cache.
    pub fn kv_lens(self, lengths: &'a Tensor) -> Self {
        Self { kv_lens: Some(lengths), ..self }
    }

    /// u32 or i32, `[batch, pages]`: each sequence's pages in `k` and `v` of `[pages, page size, heads, head size]`.
    /// It needs [`Self::kv_lens`].
    pub fn page_table(self, table: &'a Tensor) -> Self {
        Self { page_table: Some(table), ..self }
    }

    /// The result has the shape of `q`, with the head size of `v`. `k` and `v` may have fewer heads than `q`.
    pub fn forward(&self, q: &Tensor, k: &Tensor, v: &Tensor) -> Result<Tensor> {
        let place = Place::of(q.device())?;
        let attention = flashcore_api::Attention::new().layout(Layout::Bshd).align(Alignment::BottomRight);
        let attention =
            attention.softcap(self.softcap).window(self.window[0], if self.causal { Some(0) } else { self.window[1] });
        let attention = self.scale.into_iter().fold(attention, flashcore_api::Attention::scale);
        // A wrong rank is left for the kernel's checks to name.
        let shape = [&q.dims()[..q.rank().saturating_sub(1)], &v.dims()[v.rank().saturating_sub(1)..]].concat();
        let coverage = if self.seqlens_q.is_some() { Coverage::Part } else { Coverage::Whole };
        let optional = [
            ("mask", self.mask),
            ("alibi_slopes", self.alibi_slopes),
            ("sinks", self.sinks),
            ("kv_lens", self.kv_lens),
            ("seqlens_q", self.seqlens_q),
            ("seqlens_k", self.seqlens_k),
            ("page_table", self.page_table),
        ];
        let output = memory::read(&place, [("q", q), ("k", k), ("v", v)], optional, |[q_view, k, v], views| {
            let setters = [
                AttentionInputs::mask,
                AttentionInputs::alibi_slopes,
                AttentionInputs::sinks,
                AttentionInputs::kv_lens,
                AttentionInputs::cu_seqlens_q,
                AttentionInputs::cu_seqlens_k,
                AttentionInputs::page_table,
            ];
            let mut inputs = AttentionInputs::new(q_view, k, v);
            for (view, set) in views.into_iter().zip(setters) {
                inputs = view.into_iter().fold(inputs, set);
            }
            let run = |out: ViewMut| {
                ATTENTION_PLANS.with(|plans| plans.attention(&attention, &place.stream, inputs, out, None))
            };
            Output::compute(&place, (shape.into(), q.dtype()), coverage, run)
        })?;
        output.into_tensor([q, k, v].into_iter().chain(optional.into_iter().filter_map(|(_, tensor)| tensor)))
    }
}
