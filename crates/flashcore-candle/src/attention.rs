//! Attention with any of its options.

use candle_core::{Result, Tensor};
use flashcore_api::{Input, InputKind};

use crate::backward::tracked_forward;
use crate::call::{Call, Settings, Spelling};
use crate::memory;
use crate::place::Place;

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
    pub(crate) call: Call<'a>,
}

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
        self.set(|settings| settings.scale = Some(scale))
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
        self.set(|settings| settings.softcap = cap)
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
        self.set(|settings| settings.causal = true)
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
        self.set(|settings| settings.window = [before, after])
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
        self.set(|settings| settings.batch_invariant = true)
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
        self.with(Input::Mask, mask)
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
        self.with(Input::BlockMask, mask).set(|settings| settings.block = block)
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
        self.with(Input::AlibiSlopes, slopes)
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
        self.with(Input::Sinks, sinks)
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
        self.with(Input::QLens, lengths)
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
        self.with(Input::KvLens, lengths)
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
        self.with(Input::KvStarts, starts)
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
        self.with(Input::CuSeqlensQ, starts)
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
        self.with(Input::CuSeqlensK, starts)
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
        self.with(Input::PageTable, table)
    }

    /// f32, broadcast to `[batch, heads]`: a query of `F8E4M3` is what `q` holds times this. The result is then bf16.
    pub fn q_scale(self, scale: &'a Tensor) -> Self {
        self.with(Input::QScale, scale)
    }

    /// As [`Self::q_scale`], for `k` and its heads. A cache of `F8E4M3` goes with queries of any type.
    /// [`CacheUpdate`](crate::CacheUpdate) has an example.
    pub fn k_scale(self, scale: &'a Tensor) -> Self {
        self.with(Input::KScale, scale)
    }

    /// As [`Self::k_scale`], for `v`.
    pub fn v_scale(self, scale: &'a Tensor) -> Self {
        self.with(Input::VScale, scale)
    }

    /// i32 or u32, `[batch, queries, slots]`: each query sees only these keys, and no other is read. -1 is an empty slot.
    pub fn key_indices(self, indices: &'a Tensor) -> Self {
        self.with(Input::KeyIndices, indices)
    }

    /// u8, `[queries, queries]` or one for each sequence: a tree of draft tokens, whose keys are the sequence's last. A
    /// query sees the `j`th of them only if its entry `j` is not zero.
    pub fn draft_mask(self, mask: &'a Tensor) -> Self {
        self.with(Input::DraftMask, mask)
    }

    /// Reads the first pages that neighbouring sequences of a paged cache have in common only once.
    pub fn share_prefixes(self) -> Self {
        self.set(|settings| settings.shares_prefixes = true)
    }

    /// Zeroes each weight with this probability, and scales the others up. `seed` is two u32 or i32, which decide what is
    /// dropped: give each layer and step its own.
    pub fn dropout(self, probability: f32, seed: &'a Tensor) -> Self {
        self.with(Input::DropoutSeed, seed).set(|settings| settings.dropout = probability)
    }

    /// The result has the shape of `q`, with the head size of `v`. `k` and `v` may have fewer heads than `q`. `backward`
    /// gives gradients to those three, to a mask of floats and to the sinks.
    ///
    /// # Errors
    /// The error names a tensor that has the wrong shape, type or device. A length or page out of range is an error at once
    /// on the CPU; on a GPU that sequence's output is NaN, and a later call returns the error.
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
        let call = &self.call;
        let tracked = || call.given().filter(|(_, tensor)| tensor.track_op() && tensor.dtype().is_float());
        let needs_gradients = [q, k, v].iter().any(|tensor| tensor.track_op()) || tracked().next().is_some();
        // The result hangs from an input that has no gradient here, so that `backward` fails and does not pass it by.
        let unserved = tracked().find(|(input, _)| input.kind() != InputKind::Differentiable);
        if needs_gradients && unserved.is_none() {
            return tracked_forward(call, &place, [q, k, v]);
        }
        let named = [("q", q), ("k", k), ("v", v)];
        let output = memory::read(&place, named, [], |views, []| call.forward(&place, views, None))?;
        output.into_tensor(unserved.map(|(_, tensor)| tensor))
    }

    /// As [`Self::forward`] on a latent cache, as in DeepSeek's MLA: a key's value is its first `value_size` columns.
    ///
    /// ```
    /// # use candle_core::{Device::Cpu, Tensor, test_utils::to_vec1_round};
    /// # use flashcore_candle::Attention;
    /// let q = Tensor::new(&[0_f32; 2], &Cpu)?.reshape((1, 1, 1, 2))?;
    /// let cache = Tensor::new(&[1_f32, 9.0, 3.0, 9.0], &Cpu)?.reshape((1, 2, 1, 2))?;
    /// let out = Attention::new().forward_latent(&q, &cache, 1)?;
    /// assert_eq!(to_vec1_round(&out.flatten_all()?, 3)?, [2.0]);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn forward_latent(&self, q: &Tensor, k: &Tensor, value_size: usize) -> Result<Tensor> {
        self.clone().set(|settings| settings.latent = Some(value_size)).forward(q, k, k)
    }

    pub(crate) fn spelled(self, spelling: Spelling) -> Self {
        self.set(|settings| settings.spelling = spelling)
    }

    pub(crate) fn with(mut self, input: Input, tensor: &'a Tensor) -> Self {
        self.call.set(input, tensor);
        self
    }

    fn set(mut self, change: impl FnOnce(&mut Settings)) -> Self {
        change(&mut self.call.settings);
        self
    }
}
