//! Attention with any of its options.

use candle_core::{DType, Result, Tensor};
use flashcore_api::{Alignment, AttentionInputs, Error, Layout, View, ViewMut};

use crate::memory;
use crate::output::{Coverage, Output};
use crate::place::{ATTENTION_PLANS, Place};

/// Attention over `[batch, sequence, heads, head size]` tensors, with masks and caches. The last query stands at its
/// sequence's last key, and a row that sees no key gives zeros.
///
/// The methods' examples use these tensors too. The queries are zeros, so each gives the mean of the values it sees.
///
/// ```
/// use candle_core::{Device, Tensor, test_utils::to_vec1_round};
/// use flashcore_candle::Attention;
///
/// let q = Tensor::new(&[0_f32; 3], &Device::Cpu)?.reshape((1, 3, 1, 1))?;
/// let kv = Tensor::new(&[1_f32, 3.0, 8.0], &Device::Cpu)?.reshape((1, 3, 1, 1))?;
/// let left_padding = Tensor::new(&[1_u32], &Device::Cpu)?;
/// let out = Attention::new().causal().kv_starts(&left_padding).forward(&q, &kv, &kv)?;
/// assert_eq!(to_vec1_round(&out.flatten_all()?, 3)?, [0.0, 3.0, 5.5]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Attention<'a> {
    scale: Option<f32>,
    softcap: f32,
    causal: bool,
    window: [Option<usize>; 2],
    batch_invariant: bool,
    mask: Option<&'a Tensor>,
    block_mask: Option<&'a Tensor>,
    block: [usize; 2],
    alibi_slopes: Option<&'a Tensor>,
    sinks: Option<&'a Tensor>,
    q_lens: Option<&'a Tensor>,
    kv_lens: Option<&'a Tensor>,
    kv_starts: Option<&'a Tensor>,
    cu_seqlens_q: Option<&'a Tensor>,
    cu_seqlens_k: Option<&'a Tensor>,
    page_table: Option<&'a Tensor>,
    spelling: Spelling,
}

/// The caller's names for arguments, each after its name in `flashcore-api`.
pub(crate) type Spelling = &'static [(&'static str, &'static str)];

/// Adds a view to the inputs. It is also given the size of a block, which one input needs.
type Setter = for<'v> fn(AttentionInputs<'v>, View<'v>, [usize; 2]) -> AttentionInputs<'v>;

impl<'a> Attention<'a> {
    /// Plain attention, scaled by `1 / √head size`.
    ///
    /// ```
    /// # use candle_core::{Device::Cpu, Tensor, test_utils::to_vec1_round};
    /// # use flashcore_candle::Attention;
    /// # let q = Tensor::new(&[0_f32; 3], &Cpu)?.reshape((1, 3, 1, 1))?;
    /// # let kv = Tensor::new(&[1_f32, 3.0, 8.0], &Cpu)?.reshape((1, 3, 1, 1))?;
    /// let out = Attention::new().forward(&q, &kv, &kv)?;
    /// assert_eq!(to_vec1_round(&out.flatten_all()?, 3)?, [4.0; 3]);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn new() -> Self {
        Self::default()
    }

    /// What the dot products are multiplied by.
    ///
    /// ```
    /// # use candle_core::{Device::Cpu, Tensor, test_utils::to_vec1_round};
    /// # use flashcore_candle::Attention;
    /// # let q = Tensor::new(&[0_f32; 3], &Cpu)?.reshape((1, 3, 1, 1))?;
    /// # let kv = Tensor::new(&[1_f32, 3.0, 8.0], &Cpu)?.reshape((1, 3, 1, 1))?;
    /// let q = q.ones_like()?;
    /// let out = Attention::new().scale(-100.0).forward(&q, &kv, &kv)?;
    /// assert_eq!(to_vec1_round(&out.flatten_all()?, 3)?, [1.0; 3]);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn scale(self, scale: f32) -> Self {
        Self { scale: Some(scale), ..self }
    }

    /// Turns each scaled score `s` into `cap · tanh(s / cap)`. 0 is off.
    ///
    /// ```
    /// # use candle_core::{Device::Cpu, Tensor, test_utils::to_vec1_round};
    /// # use flashcore_candle::Attention;
    /// # let q = Tensor::new(&[0_f32; 3], &Cpu)?.reshape((1, 3, 1, 1))?;
    /// # let kv = Tensor::new(&[1_f32, 3.0, 8.0], &Cpu)?.reshape((1, 3, 1, 1))?;
    /// let q = q.ones_like()?;
    /// let out = Attention::new().softcap(0.01).forward(&q, &kv, &kv)?;
    /// assert_eq!(to_vec1_round(&out.flatten_all()?, 3)?, [4.0; 3]);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn softcap(self, cap: f32) -> Self {
        Self { softcap: cap, ..self }
    }

    /// Hides the keys after each query's own place.
    ///
    /// ```
    /// # use candle_core::{Device::Cpu, Tensor, test_utils::to_vec1_round};
    /// # use flashcore_candle::Attention;
    /// # let q = Tensor::new(&[0_f32; 3], &Cpu)?.reshape((1, 3, 1, 1))?;
    /// # let kv = Tensor::new(&[1_f32, 3.0, 8.0], &Cpu)?.reshape((1, 3, 1, 1))?;
    /// let out = Attention::new().causal().forward(&q, &kv, &kv)?;
    /// assert_eq!(to_vec1_round(&out.flatten_all()?, 3)?, [1.0, 2.0, 4.0]);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn causal(self) -> Self {
        Self { causal: true, ..self }
    }

    /// Shows each query only this many keys before and after its own place. `None` is unbounded.
    ///
    /// ```
    /// # use candle_core::{Device::Cpu, Tensor, test_utils::to_vec1_round};
    /// # use flashcore_candle::Attention;
    /// # let q = Tensor::new(&[0_f32; 3], &Cpu)?.reshape((1, 3, 1, 1))?;
    /// # let kv = Tensor::new(&[1_f32, 3.0, 8.0], &Cpu)?.reshape((1, 3, 1, 1))?;
    /// let out = Attention::new().window(Some(1), Some(0)).forward(&q, &kv, &kv)?;
    /// assert_eq!(to_vec1_round(&out.flatten_all()?, 3)?, [1.0, 2.0, 5.5]);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn window(self, before: Option<usize>, after: Option<usize>) -> Self {
        Self { window: [before, after], ..self }
    }

    /// Makes a sequence's bits independent of what else is in the batch. Small batches of long sequences get slower.
    ///
    /// ```
    /// # use candle_core::{Device::Cpu, Tensor, test_utils::to_vec1_round};
    /// # use flashcore_candle::Attention;
    /// # let q = Tensor::new(&[0_f32; 3], &Cpu)?.reshape((1, 3, 1, 1))?;
    /// # let kv = Tensor::new(&[1_f32, 3.0, 8.0], &Cpu)?.reshape((1, 3, 1, 1))?;
    /// let out = Attention::new().batch_invariant().forward(&q, &kv, &kv)?;
    /// assert_eq!(to_vec1_round(&out.flatten_all()?, 3)?, [4.0; 3]);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn batch_invariant(self) -> Self {
        Self { batch_invariant: true, ..self }
    }

    /// A mask that broadcasts to `[batch, heads, queries, keys]`: u8, where zero hides a key, or f32 or `q`'s type,
    /// which is added to the scores.
    ///
    /// ```
    /// # use candle_core::{Device::Cpu, Tensor, test_utils::to_vec1_round};
    /// # use flashcore_candle::Attention;
    /// # let q = Tensor::new(&[0_f32; 3], &Cpu)?.reshape((1, 3, 1, 1))?;
    /// # let kv = Tensor::new(&[1_f32, 3.0, 8.0], &Cpu)?.reshape((1, 3, 1, 1))?;
    /// let mask = Tensor::new(&[1_u8, 0, 1], &Cpu)?;
    /// let out = Attention::new().mask(&mask).forward(&q, &kv, &kv)?;
    /// assert_eq!(to_vec1_round(&out.flatten_all()?, 3)?, [4.5; 3]);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn mask(self, mask: &'a Tensor) -> Self {
        Self { mask: Some(mask), ..self }
    }

    /// A u8 mask over blocks of `[queries, keys]`. A block whose entry is zero is skipped.
    ///
    /// ```
    /// # use candle_core::{Device::Cpu, Tensor, test_utils::to_vec1_round};
    /// # use flashcore_candle::Attention;
    /// # let q = Tensor::new(&[0_f32; 3], &Cpu)?.reshape((1, 3, 1, 1))?;
    /// # let kv = Tensor::new(&[1_f32, 3.0, 8.0], &Cpu)?.reshape((1, 3, 1, 1))?;
    /// let diagonal = Tensor::new(&[[1_u8, 0], [0, 1]], &Cpu)?;
    /// let out = Attention::new().block_mask(&diagonal, [2, 2]).forward(&q, &kv, &kv)?;
    /// assert_eq!(to_vec1_round(&out.flatten_all()?, 3)?, [2.0, 2.0, 8.0]);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn block_mask(self, mask: &'a Tensor, block: [usize; 2]) -> Self {
        Self { block_mask: Some(mask), block, ..self }
    }

    /// f32, `[heads]` or `[batch, heads]`: each score loses its slope times the key's distance from the query.
    ///
    /// ```
    /// # use candle_core::{Device::Cpu, Tensor, test_utils::to_vec1_round};
    /// # use flashcore_candle::Attention;
    /// # let q = Tensor::new(&[0_f32; 3], &Cpu)?.reshape((1, 3, 1, 1))?;
    /// # let kv = Tensor::new(&[1_f32, 3.0, 8.0], &Cpu)?.reshape((1, 3, 1, 1))?;
    /// let steep = Tensor::new(&[100_f32], &Cpu)?;
    /// let out = Attention::new().alibi_slopes(&steep).forward(&q, &kv, &kv)?;
    /// assert_eq!(to_vec1_round(&out.flatten_all()?, 3)?, [1.0, 3.0, 8.0]);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn alibi_slopes(self, slopes: &'a Tensor) -> Self {
        Self { alibi_slopes: Some(slopes), ..self }
    }

    /// f32, `[heads]`: one more logit in each row's softmax, with no value.
    ///
    /// ```
    /// # use candle_core::{Device::Cpu, Tensor, test_utils::to_vec1_round};
    /// # use flashcore_candle::Attention;
    /// # let q = Tensor::new(&[0_f32; 3], &Cpu)?.reshape((1, 3, 1, 1))?;
    /// # let kv = Tensor::new(&[1_f32, 3.0, 8.0], &Cpu)?.reshape((1, 3, 1, 1))?;
    /// let sinks = Tensor::new(&[0_f32], &Cpu)?;
    /// let out = Attention::new().sinks(&sinks).forward(&q, &kv, &kv)?;
    /// assert_eq!(to_vec1_round(&out.flatten_all()?, 3)?, [3.0; 3]);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn sinks(self, sinks: &'a Tensor) -> Self {
        Self { sinks: Some(sinks), ..self }
    }

    /// u32 or i32, `[batch]`: the valid queries of each sequence. The rows past them are zeros.
    ///
    /// ```
    /// # use candle_core::{Device::Cpu, Tensor, test_utils::to_vec1_round};
    /// # use flashcore_candle::Attention;
    /// # let q = Tensor::new(&[0_f32; 3], &Cpu)?.reshape((1, 3, 1, 1))?;
    /// # let kv = Tensor::new(&[1_f32, 3.0, 8.0], &Cpu)?.reshape((1, 3, 1, 1))?;
    /// let lengths = Tensor::new(&[2_u32], &Cpu)?;
    /// let out = Attention::new().q_lens(&lengths).forward(&q, &kv, &kv)?;
    /// assert_eq!(to_vec1_round(&out.flatten_all()?, 3)?, [4.0, 4.0, 0.0]);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn q_lens(self, lengths: &'a Tensor) -> Self {
        Self { q_lens: Some(lengths), ..self }
    }

    /// u32 or i32, `[batch]`: the valid keys of each sequence in a cache.
    ///
    /// ```
    /// # use candle_core::{Device::Cpu, Tensor, test_utils::to_vec1_round};
    /// # use flashcore_candle::Attention;
    /// # let q = Tensor::new(&[0_f32; 3], &Cpu)?.reshape((1, 3, 1, 1))?;
    /// # let kv = Tensor::new(&[1_f32, 3.0, 8.0], &Cpu)?.reshape((1, 3, 1, 1))?;
    /// let lengths = Tensor::new(&[2_u32], &Cpu)?;
    /// let out = Attention::new().kv_lens(&lengths).forward(&q, &kv, &kv)?;
    /// assert_eq!(to_vec1_round(&out.flatten_all()?, 3)?, [2.0; 3]);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn kv_lens(self, lengths: &'a Tensor) -> Self {
        Self { kv_lens: Some(lengths), ..self }
    }

    /// u32 or i32, `[batch]`: the first valid key of each sequence, as after left padding. Lengths and masks still
    /// count from key 0. It does not go with a page table.
    ///
    /// ```
    /// # use candle_core::{Device::Cpu, Tensor, test_utils::to_vec1_round};
    /// # use flashcore_candle::Attention;
    /// # let q = Tensor::new(&[0_f32; 3], &Cpu)?.reshape((1, 3, 1, 1))?;
    /// # let kv = Tensor::new(&[1_f32, 3.0, 8.0], &Cpu)?.reshape((1, 3, 1, 1))?;
    /// let starts = Tensor::new(&[1_u32], &Cpu)?;
    /// let out = Attention::new().kv_starts(&starts).forward(&q, &kv, &kv)?;
    /// assert_eq!(to_vec1_round(&out.flatten_all()?, 3)?, [5.5; 3]);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn kv_starts(self, starts: &'a Tensor) -> Self {
        Self { kv_starts: Some(starts), ..self }
    }

    /// u32 or i32, `[batch + 1]`: where each sequence starts in a packed `q` of `[tokens, heads, head size]`.
    ///
    /// ```
    /// # use candle_core::{Device::Cpu, Tensor, test_utils::to_vec1_round};
    /// # use flashcore_candle::Attention;
    /// # let q = Tensor::new(&[0_f32; 3], &Cpu)?.reshape((1, 3, 1, 1))?;
    /// # let kv = Tensor::new(&[1_f32, 3.0, 8.0], &Cpu)?.reshape((1, 3, 1, 1))?;
    /// let starts = Tensor::new(&[0_u32, 2], &Cpu)?;
    /// let out = Attention::new().cu_seqlens_q(&starts).forward(&q.squeeze(0)?, &kv, &kv)?;
    /// assert_eq!(to_vec1_round(&out.flatten_all()?, 3)?, [4.0, 4.0, 0.0]);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn cu_seqlens_q(self, starts: &'a Tensor) -> Self {
        Self { cu_seqlens_q: Some(starts), ..self }
    }

    /// As [`Self::cu_seqlens_q`], for packed `k` and `v`.
    ///
    /// ```
    /// # use candle_core::{Device::Cpu, Tensor, test_utils::to_vec1_round};
    /// # use flashcore_candle::Attention;
    /// # let q = Tensor::new(&[0_f32; 3], &Cpu)?.reshape((1, 3, 1, 1))?;
    /// # let kv = Tensor::new(&[1_f32, 3.0, 8.0], &Cpu)?.reshape((1, 3, 1, 1))?;
    /// let packed = kv.squeeze(0)?;
    /// let starts = Tensor::new(&[1_u32, 3], &Cpu)?;
    /// let out = Attention::new().cu_seqlens_k(&starts).forward(&q, &packed, &packed)?;
    /// assert_eq!(to_vec1_round(&out.flatten_all()?, 3)?, [5.5; 3]);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn cu_seqlens_k(self, starts: &'a Tensor) -> Self {
        Self { cu_seqlens_k: Some(starts), ..self }
    }

    /// u32 or i32, `[batch, pages]`: each sequence's pages in `k` and `v` of `[pages, page size, heads, head size]`.
    /// It needs [`Self::kv_lens`].
    ///
    /// ```
    /// # use candle_core::{Device::Cpu, Tensor, test_utils::to_vec1_round};
    /// # use flashcore_candle::Attention;
    /// # let q = Tensor::new(&[0_f32; 3], &Cpu)?.reshape((1, 3, 1, 1))?;
    /// # let kv = Tensor::new(&[1_f32, 3.0, 8.0], &Cpu)?.reshape((1, 3, 1, 1))?;
    /// let pages = kv.reshape((3, 1, 1, 1))?;
    /// let table = Tensor::new(&[[2_u32, 0]], &Cpu)?;
    /// let lengths = Tensor::new(&[2_u32], &Cpu)?;
    /// let out = Attention::new().kv_lens(&lengths).page_table(&table).forward(&q, &pages, &pages)?;
    /// assert_eq!(to_vec1_round(&out.flatten_all()?, 3)?, [4.5; 3]);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn page_table(self, table: &'a Tensor) -> Self {
        Self { page_table: Some(table), ..self }
    }

    /// The result has the shape of `q`, with the head size of `v`. `k` and `v` may have fewer heads than `q`.
    ///
    /// ```
    /// # use candle_core::{Device::Cpu, Tensor, test_utils::to_vec1_round};
    /// # use flashcore_candle::Attention;
    /// # let q = Tensor::new(&[0_f32; 3], &Cpu)?.reshape((1, 3, 1, 1))?;
    /// # let kv = Tensor::new(&[1_f32, 3.0, 8.0], &Cpu)?.reshape((1, 3, 1, 1))?;
    /// let two_heads = q.broadcast_as((1, 3, 2, 1))?;
    /// let out = Attention::new().forward(&two_heads, &kv, &kv)?;
    /// assert_eq!(to_vec1_round(&out.flatten_all()?, 3)?, [4.0; 6]);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn forward(&self, q: &Tensor, k: &Tensor, v: &Tensor) -> Result<Tensor> {
        let place = Place::of(q.device())?;
        let required = [("q", q), ("k", k), ("v", v)];
        let output = memory::read(&place, required, [], |views, []| self.compute(&place, views, q.dtype()))?;
        let optional = self.optional().into_iter().filter_map(|(_, tensor, _)| tensor);
        output.into_tensor([q, k, v].into_iter().chain(optional))
    }

    pub(crate) fn spelled(self, spelling: Spelling) -> Self {
        Self { spelling, ..self }
    }

    /// Attends to views of `q`, `k` and `v`, which are on `place`.
    pub(crate) fn compute(&self, place: &Place, [q, k, v]: [View; 3], dtype: DType) -> Result<Output> {
        // A wrong rank is left for the kernel's checks to name.
        let mut shape = q.shape().to_vec();
        shape.pop();
        shape.extend(v.shape().last());
        let skips_rows = self.cu_seqlens_q.is_some() || self.q_lens.is_some();
        let coverage = if skips_rows { Coverage::Part } else { Coverage::Whole };

        let optional = self.optional();
        let named = optional.map(|(name, tensor, _)| (self.callers_name(name), tensor));
        memory::read(place, [], named, |[], views| {
            let mut inputs = AttentionInputs::new(q, k, v);
            for (view, (_, _, set)) in views.into_iter().zip(optional) {
                if let Some(view) = view {
                    inputs = set(inputs, view, self.block);
                }
            }
            let run = |out: ViewMut| {
                let outcome =
                    ATTENTION_PLANS.with(|plans| plans.attention(&self.options(), &place.stream, inputs, out, None));
                outcome.map_err(|error| self.respelled(error))
            };
            Output::compute(place, (shape.into(), dtype), coverage, run)
        })
    }

    fn options(&self) -> flashcore_api::Attention {
        let [before, after] = self.window;
        let mut options = flashcore_api::Attention::new().layout(Layout::Bshd).align(Alignment::BottomRight);
        options = options.softcap(self.softcap).window(before, after);
        if let Some(scale) = self.scale {
            options = options.scale(scale);
        }
        if self.causal {
            options = options.causal();
        }
        if self.batch_invariant {
            options = options.batch_invariant();
        }
        options
    }

    fn optional(&self) -> [(&'static str, Option<&'a Tensor>, Setter); 10] {
        [
            ("mask", self.mask, |inputs, view, _| inputs.mask(view)),
            ("block_mask", self.block_mask, |inputs, view, block| inputs.block_mask(view, block)),
            ("alibi_slopes", self.alibi_slopes, |inputs, view, _| inputs.alibi_slopes(view)),
            ("sinks", self.sinks, |inputs, view, _| inputs.sinks(view)),
            ("q_lens", self.q_lens, |inputs, view, _| inputs.q_lens(view)),
            ("kv_lens", self.kv_lens, |inputs, view, _| inputs.kv_lens(view)),
            ("kv_starts", self.kv_starts, |inputs, view, _| inputs.kv_starts(view)),
            ("cu_seqlens_q", self.cu_seqlens_q, |inputs, view, _| inputs.cu_seqlens_q(view)),
            ("cu_seqlens_k", self.cu_seqlens_k, |inputs, view, _| inputs.cu_seqlens_k(view)),
            ("page_table", self.page_table, |inputs, view, _| inputs.page_table(view)),
        ]
    }

    fn callers_name(&self, name: &'static str) -> &'static str {
        match self.spelling.iter().find(|(ours, _)| *ours == name) {
            Some((_, theirs)) => theirs,
            None => name,
        }
    }

    fn respelled(&self, mut error: Error) -> Error {
        if let Error::InvalidArgument { argument, .. } = &mut error {
            *argument = self.callers_name(argument);
        }
        error
    }
}
