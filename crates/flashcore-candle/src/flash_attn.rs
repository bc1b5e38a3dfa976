//! The functions of `candle-flash-attn`.
#![allow(clippy::too_many_arguments, reason = "the signatures are those of candle-flash-attn")]

use candle_core::{DType, Result, Tensor, bail};

use crate::attention::Attention;
use crate::call::Spelling;
use crate::prefix_ranges::PrefixMask;

const SPELLING: Spelling = &[
    ("scale", "softmax_scale"),
    ("cu_seqlens_q", "seqlens_q"),
    ("cu_seqlens_k", "seqlens_k"),
    ("kv_lens", "seqlens_k"),
    ("page_table", "block_table"),
];

/// Attention over `[batch, sequence, heads, head size]`. `k` and `v` may have fewer heads than `q`. With `causal`, the
/// last query stands at the last key.
///
/// ```
/// # use candle_core::{Device::Cpu, Tensor, test_utils::to_vec1_round};
/// # use flashcore_candle::flash_attn;
/// let kv = Tensor::new(&[1_f32, 3.0, 8.0], &Cpu)?.reshape((1, 3, 1, 1))?;
/// let q = kv.zeros_like()?;
/// let out = flash_attn(&q, &kv, &kv, 1.0, true)?;
/// assert_eq!(to_vec1_round(&out.flatten_all()?, 3)?, [1.0, 2.0, 4.0]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn flash_attn(q: &Tensor, k: &Tensor, v: &Tensor, softmax_scale: f32, causal: bool) -> Result<Tensor> {
    flash_attn_windowed(q, k, v, softmax_scale, None, causal.then_some(0))
}

/// [`flash_attn`] where each query sees only so many keys before and after its own place. `None` is unbounded.
///
/// ```
/// # use candle_core::{Device::Cpu, Tensor, test_utils::to_vec1_round};
/// # use flashcore_candle::flash_attn_windowed;
/// let kv = Tensor::new(&[1_f32, 3.0, 8.0], &Cpu)?.reshape((1, 3, 1, 1))?;
/// let q = kv.zeros_like()?;
/// let out = flash_attn_windowed(&q, &kv, &kv, 1.0, Some(1), Some(0))?;
/// assert_eq!(to_vec1_round(&out.flatten_all()?, 3)?, [1.0, 2.0, 5.5]);
/// # Ok::<(), candle_core::Error>(())
/// ```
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
///
/// ```
/// # use candle_core::{Device::Cpu, Tensor, test_utils::to_vec1_round};
/// # use flashcore_candle::flash_attn_alibi;
/// let kv = Tensor::new(&[1_f32, 3.0, 8.0], &Cpu)?.reshape((1, 3, 1, 1))?;
/// let q = kv.zeros_like()?;
/// let slopes = Tensor::new(&[100_f32], &Cpu)?;
/// let out = flash_attn_alibi(&q, &kv, &kv, &slopes, 1.0, true)?;
/// assert_eq!(to_vec1_round(&out.flatten_all()?, 3)?, [1.0, 3.0, 8.0]);
/// # Ok::<(), candle_core::Error>(())
/// ```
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
///
/// ```
/// # use candle_core::{Device::Cpu, Tensor, test_utils::to_vec1_round};
/// # use flashcore_candle::flash_attn_alibi_windowed;
/// let kv = Tensor::new(&[1_f32, 3.0, 8.0], &Cpu)?.reshape((1, 3, 1, 1))?;
/// let q = kv.zeros_like()?;
/// let slopes = Tensor::new(&[100_f32], &Cpu)?;
/// let out = flash_attn_alibi_windowed(&q, &kv, &kv, &slopes, 1.0, Some(1), None)?;
/// assert_eq!(to_vec1_round(&out.flatten_all()?, 3)?, [1.0, 3.0, 8.0]);
/// # Ok::<(), candle_core::Error>(())
/// ```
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
///
/// ```
/// # use candle_core::{Device::Cpu, Tensor, test_utils::to_vec1_round};
/// # use flashcore_candle::flash_attn_alibi_windowed_softcap;
/// let kv = Tensor::new(&[1_f32, 3.0, 8.0], &Cpu)?.reshape((1, 3, 1, 1))?;
/// let q = kv.zeros_like()?;
/// let out = flash_attn_alibi_windowed_softcap(&q, &kv, &kv, None, 1.0, Some(0), None, 30.0)?;
/// assert_eq!(to_vec1_round(&out.flatten_all()?, 3)?, [4.0, 5.5, 8.0]);
/// # Ok::<(), candle_core::Error>(())
/// ```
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
///
/// ```
/// # use candle_core::{Device::Cpu, Tensor, test_utils::to_vec1_round};
/// # use flashcore_candle::flash_attn_varlen;
/// let kv = Tensor::new(&[1_f32, 3.0, 8.0], &Cpu)?.reshape((3, 1, 1))?;
/// let q = kv.zeros_like()?;
/// let starts = Tensor::new(&[0_u32, 2, 3], &Cpu)?;
/// let out = flash_attn_varlen(&q, &kv, &kv, &starts, &starts, 2, 2, 1.0, false)?;
/// assert_eq!(to_vec1_round(&out.flatten_all()?, 3)?, [2.0, 2.0, 8.0]);
/// # Ok::<(), candle_core::Error>(())
/// ```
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
///
/// ```
/// # use candle_core::{Device::Cpu, Tensor, test_utils::to_vec1_round};
/// # use flashcore_candle::flash_attn_varlen_windowed;
/// let kv = Tensor::new(&[1_f32, 3.0, 8.0], &Cpu)?.reshape((3, 1, 1))?;
/// let q = kv.zeros_like()?;
/// let starts = Tensor::new(&[0_u32, 2, 3], &Cpu)?;
/// let out = flash_attn_varlen_windowed(&q, &kv, &kv, &starts, &starts, 2, 2, 1.0, Some(0), None)?;
/// assert_eq!(to_vec1_round(&out.flatten_all()?, 3)?, [2.0, 3.0, 8.0]);
/// # Ok::<(), candle_core::Error>(())
/// ```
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
///
/// ```
/// # use candle_core::{Device::Cpu, Tensor, test_utils::to_vec1_round};
/// # use flashcore_candle::flash_attn_varlen_alibi;
/// let kv = Tensor::new(&[1_f32, 3.0, 8.0], &Cpu)?.reshape((3, 1, 1))?;
/// let q = kv.zeros_like()?;
/// let slopes = Tensor::new(&[100_f32], &Cpu)?;
/// let starts = Tensor::new(&[0_u32, 2, 3], &Cpu)?;
/// let out = flash_attn_varlen_alibi(&q, &kv, &kv, &slopes, &starts, &starts, 2, 2, 1.0, true)?;
/// assert_eq!(to_vec1_round(&out.flatten_all()?, 3)?, [1.0, 3.0, 8.0]);
/// # Ok::<(), candle_core::Error>(())
/// ```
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
///
/// ```
/// # use candle_core::{Device::Cpu, Tensor, test_utils::to_vec1_round};
/// # use flashcore_candle::flash_attn_varlen_alibi_windowed;
/// let kv = Tensor::new(&[1_f32, 3.0, 8.0], &Cpu)?.reshape((3, 1, 1))?;
/// let q = kv.zeros_like()?;
/// let slopes = Tensor::new(&[100_f32], &Cpu)?;
/// let starts = Tensor::new(&[0_u32, 2, 3], &Cpu)?;
/// let out = flash_attn_varlen_alibi_windowed(&q, &kv, &kv, &slopes, &starts, &starts, 2, 2, 1.0, Some(1), None)?;
/// assert_eq!(to_vec1_round(&out.flatten_all()?, 3)?, [1.0, 3.0, 8.0]);
/// # Ok::<(), candle_core::Error>(())
/// ```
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
///
/// ```
/// # use candle_core::{Device::Cpu, Tensor, test_utils::to_vec1_round};
/// # use flashcore_candle::flash_attn_varlen_alibi_windowed_softcap;
/// let kv = Tensor::new(&[1_f32, 3.0, 8.0], &Cpu)?.reshape((3, 1, 1))?;
/// let q = kv.zeros_like()?;
/// let starts = Tensor::new(&[0_u32, 2, 3], &Cpu)?;
/// let out =
///     flash_attn_varlen_alibi_windowed_softcap(&q, &kv, &kv, None, &starts, &starts, 2, 2, 1.0, None, Some(0), 30.0)?;
/// assert_eq!(to_vec1_round(&out.flatten_all()?, 3)?, [1.0, 2.0, 8.0]);
/// # Ok::<(), candle_core::Error>(())
/// ```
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
    let attention = scored(alibi_slopes, softmax_scale, [window_size_left, window_size_right], softcap);
    attention.cu_seqlens_q(seqlens_q).cu_seqlens_k(seqlens_k).forward(q, k, v)
}

/// Packed queries over `k` and `v` of `[pages, page_block_size, heads, head size]`. `block_table` lists each sequence's
/// pages, and the steps of `seqlens_k` are their lengths.
///
/// `mm_prefix_ranges` is i32, `[batch, ranges, 2]`: the start and the end of each run of tokens that all see each other,
/// whatever the window. With it the call waits for a GPU, to read the ranges and the lengths.
///
/// ```
/// # use candle_core::{Device::Cpu, Tensor, test_utils::to_vec1_round};
/// # use flashcore_candle::flash_attn_varlen_paged_windowed;
/// let pages = Tensor::new(&[1_f32, 3.0, 8.0], &Cpu)?.reshape((3, 1, 1, 1))?;
/// let q = Tensor::new(&[[[0_f32]]], &Cpu)?;
/// let seqlens_q = Tensor::new(&[0_u32, 1], &Cpu)?;
/// let seqlens_k = Tensor::new(&[0_u32, 2], &Cpu)?;
/// let table = Tensor::new(&[[2_u32, 0]], &Cpu)?;
/// let out = flash_attn_varlen_paged_windowed(
///     &q, &pages, &pages, &seqlens_q, &seqlens_k, &table, None, 1, 2, 1.0, None, Some(0), 1, None,
/// )?;
/// assert_eq!(to_vec1_round(&out.flatten_all()?, 3)?, [4.5]);
/// # Ok::<(), candle_core::Error>(())
/// ```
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
    if k.dims().get(1) != Some(&page_block_size) {
        bail!("flashcore: page_block_size: expected axis 1 of k, which is {:?}, got {page_block_size}", k.dims());
    }
    let kv_lens = steps(seqlens_k)?;
    let window = [window_size_left, window_size_right];
    let attention = scored(None, softmax_scale, window, softcap.unwrap_or(0.0));
    let attention = attention.cu_seqlens_q(seqlens_q).kv_lens(&kv_lens).page_table(block_table);
    let Some(ranges) = mm_prefix_ranges else { return attention.forward(q, k, v) };
    let room = [q.dim(0)?, block_table.dim(1)? * page_block_size];
    PrefixMask::new(ranges, [seqlens_q, seqlens_k], room, window)?.add_to(attention)?.forward(q, k, v)
}

pub(crate) fn scored(
    slopes: Option<&Tensor>,
    scale: f32,
    [before, after]: [Option<usize>; 2],
    cap: f32,
) -> Attention<'_> {
    let attention = Attention::new().spelled(SPELLING).scale(scale).window(before, after).softcap(cap);
    match slopes {
        Some(slopes) => attention.alibi_slopes(slopes),
        None => attention,
    }
}

/// The differences of `seqlens_k`. In i64 a falling offset cannot overflow: it gives a length that is refused.
fn steps(offsets: &Tensor) -> Result<Tensor> {
    let count = offsets.elem_count();
    let dtype = offsets.dtype();
    if offsets.rank() != 1 || count == 0 || dtype != DType::U32 {
        bail!("flashcore: seqlens_k: expected batch + 1 offsets of u32, got {:?} of {dtype:?}", offsets.dims());
    }
    let offsets = offsets.to_dtype(DType::I64)?;
    (offsets.narrow(0, 1, count - 1)? - offsets.narrow(0, 0, count - 1)?)?.to_dtype(DType::U32)
}
