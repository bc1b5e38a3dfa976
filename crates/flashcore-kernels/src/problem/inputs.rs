//! The tensors of an attention call, as the caller gives them.

use flashcore_runtime::check::invalid;
use flashcore_runtime::{DType, Format, Mistake, Result, View};

use super::descriptor::output_float;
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
/// assert_eq!(inputs.output(), (DType::F16, vec![2, 8, 1, 64]));
/// # Ok::<(), flashcore_runtime::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct AttentionInputs<'a> {
    pub(crate) q: View<'a>,
    pub(crate) k: View<'a>,
    pub(crate) v: View<'a>,
    pub(crate) mask: Option<View<'a>>,
    pub(crate) block_mask: Option<View<'a>>,
    pub(crate) block_shape: [usize; 2],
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

/// The scales of 8-bit queries, keys and values. Once checked, each is `[batch, head, 1, 1]`. A missing one is 1.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Scales<'a> {
    pub q: Option<View<'a>>,
    pub k: Option<View<'a>>,
    pub v: Option<View<'a>>,
}

/// Once checked, the two tables are `[batch, 1, row, entry]`, with the batches and rows of `q`.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Serving<'a> {
    pub scales: Scales<'a>,
    /// The columns of a key that are its value.
    pub latent: Option<usize>,
    pub key_indices: Option<View<'a>>,
    pub draft_mask: Option<View<'a>>,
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
            block_shape: [0; 2],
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
        Self { block_mask: Some(mask.into()), block_shape: block, ..self }
    }

    /// The `[queries, keys]` in a block, for a block mask that came through [`Self::set`].
    pub fn set_block_shape(&mut self, block: [usize; 2]) {
        self.block_shape = block;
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

    /// For a latent cache, as in DeepSeek's MLA: there is no `v`, and a key's value is its first `value_dim` columns.
    ///
    /// ```
    /// # use flashcore_kernels::AttentionInputs;
    /// # use flashcore_runtime::{DType, Device, Tensor};
    /// let device = Device::best()?;
    /// let q = Tensor::zeros(&device, DType::BF16, &[1, 16, 1, 576])?;
    /// let cache = Tensor::zeros(&device, DType::E4M3, &[1, 1, 1000, 576])?;
    /// let scale = Tensor::from_slice(&device, &[0.02_f32], &[1])?;
    /// let inputs = AttentionInputs::latent(&q, &cache, 512).k_scale(&scale);
    /// # Ok::<(), flashcore_runtime::Error>(())
    /// ```
    pub fn latent(q: impl Into<View<'a>>, k: impl Into<View<'a>>, value_dim: usize) -> Self {
        let k = k.into();
        let mut inputs = Self::new(q, k, k);
        inputs.serving.latent = Some(value_dim);
        inputs
    }

    /// f32, broadcast to `[B, Hq]`: an 8-bit query is what `q` holds times this. The default is 1.
    pub fn q_scale(mut self, scale: impl Into<View<'a>>) -> Self {
        self.serving.scales.q = Some(scale.into());
        self
    }

    /// f32, broadcast to `[B, Hkv]`: an 8-bit key is what `k` holds times this. The default is 1.
    pub fn k_scale(mut self, scale: impl Into<View<'a>>) -> Self {
        self.serving.scales.k = Some(scale.into());
        self
    }

    /// As [`Self::k_scale`], for `v`. A latent cache's values have the keys' scale.
    pub fn v_scale(mut self, scale: impl Into<View<'a>>) -> Self {
        self.serving.scales.v = Some(scale.into());
        self
    }

    /// i32, `[B, Sq, N]`, or `[tokens, N]` beside packed queries: each query sees only these keys of its sequence, in all
    /// heads, and no other key is read. They come in any order, and one that is listed twice counts twice; -1 is an
    /// empty slot.
    pub fn key_indices(mut self, indices: impl Into<View<'a>>) -> Self {
        self.serving.key_indices = Some(indices.into());
        self
    }

    /// bool, `[B, Sq, N]` or `[Sq, N]`, or `[tokens, N]` beside packed queries: a tree of draft tokens. A sequence's last
    /// keys are those of its own queries, and a query sees the `j`th of them only if its entry `j` is true or `j ≥ N`.
    pub fn draft_mask(mut self, mask: impl Into<View<'a>>) -> Self {
        self.serving.draft_mask = Some(mask.into());
        self
    }

    /// The type and shape of `out`: those of `q`, with the head size of `v`, and bf16 if `q` has 8 bits. `lse` is f32, and
    /// lacks the last axis. Nothing is checked until the call runs.
    pub fn output(&self) -> (DType, Vec<usize>) {
        let dtype = Format::of(self.q.dtype()).map_or(self.q.dtype(), |format| output_float(format).dtype());
        let mut shape = self.q.shape().to_vec();
        shape.pop();
        shape.extend(self.v.shape().last().map(|&columns| columns.min(self.serving.latent.unwrap_or(columns))));
        (dtype, shape)
    }

    /// `v`, which for a latent cache is a part of `k`.
    pub(super) fn values(&self) -> Result<View<'a>> {
        let Some(value_dim) = self.serving.latent else { return Ok(self.v) };
        // The check on k's axes follows.
        let Some(&head_dim) = self.k.shape().last() else { return Ok(self.k) };
        if !(1..=head_dim).contains(&value_dim) {
            return Err(invalid(Mistake::Shape, "latent", format!("1 to the {head_dim} columns of a key"), value_dim));
        }
        self.k.narrow(self.k.shape().len() - 1, 0..value_dim)
    }
}

impl<'a, Q: Into<View<'a>>, K: Into<View<'a>>, V: Into<View<'a>>> From<(Q, K, V)> for AttentionInputs<'a> {
    fn from((q, k, v): (Q, K, V)) -> Self {
        Self::new(q, k, v)
    }
}
