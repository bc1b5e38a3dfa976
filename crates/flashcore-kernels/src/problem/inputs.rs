//! The tensors of an attention call, as the caller gives them.

use flashcore_runtime::View;

use super::serving::Serving;
use crate::expression::Captures;

/// The tensors that attention reads. A `(q, k, v)` tuple converts into it.
///
/// `B` counts sequences, `Hq` and `Hkv` heads, `Sq` and `Sk` queries and keys. Any strides will do, zero included,
/// except that lengths and the rows of a page table are contiguous.
///
/// ```
/// # use flashcore_kernels::AttentionInputs;
/// # use flashcore_runtime::{DType, Device, Tensor};
/// let device = Device::best()?;
/// let q = Tensor::zeros(&device, DType::F16, &[2, 8, 1, 64])?;
/// let cache = Tensor::zeros(&device, DType::F16, &[2, 2, 512, 64])?;
/// let lengths = Tensor::from_slice(&device, &[100, 37], &[2])?;
/// let inputs = AttentionInputs::new(&q, &cache, &cache).kv_lens(&lengths);
/// # Ok::<(), flashcore_runtime::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct AttentionInputs<'a> {
    pub(crate) q: View<'a>,
    pub(crate) k: View<'a>,
    pub(crate) v: View<'a>,
    pub(crate) mask: Option<View<'a>>,
    pub(crate) block_mask: Option<(View<'a>, [usize; 2])>,
    pub(crate) full_blocks: Option<View<'a>>,
    pub(crate) block_mask_lengths: Option<[usize; 2]>,
    pub(crate) captures: Option<&'a Captures<'a>>,
    pub(crate) alibi_slopes: Option<View<'a>>,
    pub(crate) sinks: Option<View<'a>>,
    pub(crate) dropout_seed: Option<View<'a>>,
    pub(crate) tables: Tables<'a>,
    pub(crate) serving: Serving<'a>,
    pub(crate) fills_padding: bool,
}

/// The integer tensors that say where sequences lie.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Tables<'a> {
    pub q_lens: Option<View<'a>>,
    pub kv_lens: Option<View<'a>>,
    pub kv_starts: Option<View<'a>>,
    pub cu_seqlens_q: Option<View<'a>>,
    pub cu_seqlens_k: Option<View<'a>>,
    pub page_table: Option<View<'a>>,
}

impl<'a> AttentionInputs<'a> {
    /// `q` is `[B, Hq, Sq, D]`, `k` is `[B, Hkv, Sk, D]` and `v` is `[B, Hkv, Sk, Dv]`, in the default layout. Query
    /// head `h` reads KV head `h / (Hq / Hkv)`.
    ///
    /// `q` is f16, bf16 or f32. `k` and `v` have its type or a narrower one, down to 8 bits with [scales](Self::k_scale).
    /// If `q` has 8 bits too, products may run in 8 bits, and the output is bf16.
    pub fn new(q: impl Into<View<'a>>, k: impl Into<View<'a>>, v: impl Into<View<'a>>) -> Self {
        Self {
            q: q.into(),
            k: k.into(),
            v: v.into(),
            mask: None,
            block_mask: None,
            full_blocks: None,
            block_mask_lengths: None,
            captures: None,
            alibi_slopes: None,
            sinks: None,
            dropout_seed: None,
            tables: Tables::default(),
            serving: Serving::default(),
            fills_padding: false,
        }
    }

    /// A mask that broadcasts to `[B, Hq, Sq, Sk]` in any layout: bool (true attends), or f32 or `q`'s type, which
    /// is added to the scores.
    pub fn mask(self, mask: impl Into<View<'a>>) -> Self {
        Self { mask: Some(mask.into()), ..self }
    }

    /// A bool mask over blocks of `[queries, keys]`, which broadcasts to `[B, Hq, ⌈Sq / queries⌉, ⌈Sk / keys⌉]`.
    pub fn block_mask(self, mask: impl Into<View<'a>>, block: [usize; 2]) -> Self {
        Self { block_mask: Some((mask.into(), block)), ..self }
    }

    /// A bool mask over the blocks of [`Self::block_mask`]: those in which the mask rule shows every score, and so need
    /// not be evaluated.
    pub fn full_blocks(self, mask: impl Into<View<'a>>) -> Self {
        Self { full_blocks: Some(mask.into()), ..self }
    }

    /// Says that [`Self::block_mask`] is the mask rule's classes for so many queries and keys. A call that those do not
    /// cover is then refused.
    pub fn block_mask_lengths(self, lengths: [usize; 2]) -> Self {
        Self { block_mask_lengths: Some(lengths), ..self }
    }

    /// The tensors and scalars that the call's rules read.
    pub fn captures(self, captures: &'a Captures<'a>) -> Self {
        Self { captures: Some(captures), ..self }
    }

    /// f32 slopes, `[Hq]` or `[B, Hq]`: each score loses its slope times the key's distance from the query.
    pub fn alibi_slopes(self, slopes: impl Into<View<'a>>) -> Self {
        Self { alibi_slopes: Some(slopes.into()), ..self }
    }

    /// f32, `[Hq]`: one more logit in each row's softmax, with no value. It is neither scaled nor capped.
    pub fn sinks(self, sinks: impl Into<View<'a>>) -> Self {
        Self { sinks: Some(sinks.into()), ..self }
    }

    /// i32, `[2]`: any 64 bits, which decide what dropout drops. They are a tensor so that a graph can replay with new ones.
    pub fn dropout_seed(self, seed: impl Into<View<'a>>) -> Self {
        Self { dropout_seed: Some(seed.into()), ..self }
    }

    /// i32, `[B]`: the valid keys of each sequence. What lies past them may be anything.
    pub fn kv_lens(self, lengths: impl Into<View<'a>>) -> Self {
        Self { tables: Tables { kv_lens: Some(lengths.into()), ..self.tables }, ..self }
    }

    /// i32, `[B]`: the first valid key of each sequence, as after left padding. What lies before it may be anything.
    /// Lengths, masks and the queries' places still count from key 0.
    pub fn kv_starts(self, starts: impl Into<View<'a>>) -> Self {
        Self { tables: Tables { kv_starts: Some(starts.into()), ..self.tables }, ..self }
    }

    /// i32, `[B]`: the valid queries of each sequence. The rows past them are not read, and are written only after
    /// [`Self::fill_padding`].
    pub fn q_lens(self, lengths: impl Into<View<'a>>) -> Self {
        Self { tables: Tables { q_lens: Some(lengths.into()), ..self.tables }, ..self }
    }

    /// Also writes the rows that are past `q_lens` or outside `cu_seqlens_q`: zeros, and an `lse` of -∞. The outputs may then
    /// be uninitialised. It takes no further launch.
    pub fn fill_padding(self) -> Self {
        Self { fills_padding: true, ..self }
    }

    /// i32, `[B + 1]`: where each sequence starts in a packed `q` of `[tokens, Hq, D]`.
    pub fn cu_seqlens_q(self, starts: impl Into<View<'a>>) -> Self {
        Self { tables: Tables { cu_seqlens_q: Some(starts.into()), ..self.tables }, ..self }
    }

    /// i32, `[B + 1]`: where each sequence starts in packed `k` and `v` of `[tokens, Hkv, D]`.
    pub fn cu_seqlens_k(self, starts: impl Into<View<'a>>) -> Self {
        Self { tables: Tables { cu_seqlens_k: Some(starts.into()), ..self.tables }, ..self }
    }

    /// i32, `[B, P]`: each sequence's pages in `k` and `v` of `[pages, page size, Hkv, D]`. It needs `kv_lens`. For a
    /// cache with the heads first, pass views with axes 1 and 2 transposed.
    pub fn page_table(self, table: impl Into<View<'a>>) -> Self {
        Self { tables: Tables { page_table: Some(table.into()), ..self.tables }, ..self }
    }
}

impl<'a, Q: Into<View<'a>>, K: Into<View<'a>>, V: Into<View<'a>>> From<(Q, K, V)> for AttentionInputs<'a> {
    fn from((q, k, v): (Q, K, V)) -> Self {
        Self::new(q, k, v)
    }
}
