//! The functions of `candle-flash-attn`.
#![allow(clippy::too_many_arguments, reason = "the signatures are those of candle-flash-attn")]

use candle_core::{DType, Result, Tensor, bail};

use crate::Attention;

/// Attention over `[batch, sequence, heads, head size]`. `k` and `v` may have fewer heads than `q`. With `causal`, the
/// last query stands at the last key.
pub fn flash_attn(q: &Tensor, k: &Tensor, v: &Tensor, softmax_scale: f32, causal: bool) -> Result<Tensor> {
    flash_attn_windowed(q, k, v, softmax_scale, None, causal.then_some(0))
}

/// [`flash_attn`] where each query sees only so many keys before and after its own place. `None` is unbounded.
pub fn flash_attn_windowed(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
) -> Result<Tensor> {
    flash_attn_alibi_windowed_softcap(q, k, v, None, softmax_scale, window_size_left, window_size_right, 0.0)
}

/// [`flash_attn`] with ALiBi: an f32 slope for each head.
pub fn flash_attn_alibi(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: &Tensor,
    softmax_scale: f32,
    causal: bool,
) -> Result<Tensor> {
    flash_attn_alibi_windowed(q, k, v, alibi_slopes, softmax_scale, None, causal.then_some(0))
}

/// [`flash_attn_windowed`] with ALiBi.
pub fn flash_attn_alibi_windowed(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: &Tensor,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
) -> Result<Tensor> {
    flash_attn_alibi_windowed_softcap(
        q,
        k,
        v,
        Some(alibi_slopes),
        softmax_scale,
        window_size_left,
        window_size_right,
        0.0,
    )
}

/// [`flash_attn_alibi_windowed`] with each scaled score `s` turned into `softcap · tanh(s / softcap)`. 0 is off.
pub fn flash_attn_alibi_windowed_softcap(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: Option<&Tensor>,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
    softcap: f32,
) -> Result<Tensor> {
    scored(alibi_slopes, softmax_scale, [window_size_left, window_size_right], softcap).forward(q, k, v)
}

/// Attention over packed `[tokens, heads, head size]`. `seqlens_q` and `seqlens_k` are the `batch + 1` offsets of the
/// sequences, in u32 or i32. Lengths are read from those, so the result does not depend on the two maximums.
pub fn flash_attn_varlen(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    max_seqlen_q: usize,
    max_seqlen_k: usize,
    softmax_scale: f32,
    causal: bool,
) -> Result<Tensor> {
    flash_attn_varlen_windowed(
        q,
        k,
        v,
        seqlens_q,
        seqlens_k,
        max_seqlen_q,
        max_seqlen_k,
        softmax_scale,
        None,
        causal.then_some(0),
    )
}

/// [`flash_attn_varlen`] with a window.
pub fn flash_attn_varlen_windowed(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    max_seqlen_q: usize,
    max_seqlen_k: usize,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
) -> Result<Tensor> {
    flash_attn_varlen_alibi_windowed_softcap(
        q,
        k,
        v,
        None,
        seqlens_q,
        seqlens_k,
        max_seqlen_q,
        max_seqlen_k,
        softmax_scale,
        window_size_left,
        window_size_right,
        0.0,
    )
}

/// [`flash_attn_varlen`] with ALiBi.
pub fn flash_attn_varlen_alibi(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: &Tensor,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    max_seqlen_q: usize,
    max_seqlen_k: usize,
    softmax_scale: f32,
    causal: bool,
) -> Result<Tensor> {
    flash_attn_varlen_alibi_windowed(
        q,
        k,
        v,
        alibi_slopes,
        seqlens_q,
        seqlens_k,
        max_seqlen_q,
        max_seqlen_k,
        softmax_scale,
        None,
        causal.then_some(0),
    )
}

/// [`flash_attn_varlen`] with ALiBi and a window.
pub fn flash_attn_varlen_alibi_windowed(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: &Tensor,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    max_seqlen_q: usize,
    max_seqlen_k: usize,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
) -> Result<Tensor> {
    flash_attn_varlen_alibi_windowed_softcap(
        q,
        k,
        v,
        Some(alibi_slopes),
        seqlens_q,
        seqlens_k,
        max_seqlen_q,
        max_seqlen_k,
        softmax_scale,
        window_size_left,
        window_size_right,
        0.0,
    )
}

/// [`flash_attn_varlen_alibi_windowed`] with a cap on the scores.
pub fn flash_attn_varlen_alibi_windowed_softcap(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: Option<&Tensor>,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    _max_seqlen_q: usize,
    _max_seqlen_k: usize,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
    softcap: f32,
) -> Result<Tensor> {
    let mut attention = scored(alibi_slopes, softmax_scale, [window_size_left, window_size_right], softcap);
    (attention.seqlens_q, attention.seqlens_k) = (Some(seqlens_q), Some(seqlens_k));
    attention.forward(q, k, v)
}

/// Packed queries over `k` and `v` of `[pages, page_block_size, heads, head size]`. `block_table` lists each sequence's
/// pages, and the steps of `seqlens_k` are their lengths. `mm_prefix_ranges` is not served, and must be `None`.
pub fn flash_attn_varlen_paged_windowed(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    block_table: &Tensor,
    mm_prefix_ranges: Option<&Tensor>,
    _max_seqlen_q: usize,
    _max_seqlen_k: usize,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
    page_block_size: usize,
    softcap: Option<f32>,
) -> Result<Tensor> {
    if mm_prefix_ranges.is_some() {
        bail!("flashcore: mm_prefix_ranges is not served; give `Attention` a mask instead");
    }
    if k.dims().get(1) != Some(&page_block_size) {
        bail!("flashcore: page_block_size: expected axis 1 of k, which is {:?}, got {page_block_size}", k.dims());
    }
    let kv_lens = steps(seqlens_k)?;
    let mut attention = scored(None, softmax_scale, [window_size_left, window_size_right], softcap.unwrap_or(0.0));
    attention.seqlens_q = Some(seqlens_q);
    attention.kv_lens(&kv_lens).page_table(block_table).forward(q, k, v)
}

fn scored(alibi_slopes: Option<&Tensor>, scale: f32, [before, after]: [Option<usize>; 2], cap: f32) -> Attention<'_> {
    alibi_slopes
        .into_iter()
        .fold(Attention::new().scale(scale).window(before, after).softcap(cap), Attention::alibi_slopes)
}

/// The differences of `seqlens_k`. In i64 a falling offset cannot overflow: it gives a length that is refused.
fn steps(offsets: &Tensor) -> Result<Tensor> {
    let (&[count @ (1..)], DType::U32) = (offsets.dims(), offsets.dtype()) else {
        bail!(
            "flashcore: seqlens_k: expected batch + 1 offsets of u32, got {:?} of {:?}",
            offsets.dims(),
            offsets.dtype()
        );
    };
    let offsets = offsets.to_dtype(DType::I64)?;
    (offsets.narrow(0, 1, count - 1)? - offsets.narrow(0, 0, count - 1)?)?.to_dtype(DType::U32)
}
