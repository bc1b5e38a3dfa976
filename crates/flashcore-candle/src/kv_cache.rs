//! Writes new keys and values into a cache.

use candle_core::{Result, Tensor, bail};
use flashcore_api::{CacheUpdate, Layout, PlanCache};

use crate::memory::{read, share_storage, write};
use crate::place::{ATTENTION_PLANS, Place, to_candle};

/// Copies `k` and `v` of `[batch, new, heads, head size]` to the end of their sequences, in place. `kv_lens` already
/// counts them, as it will for the [`Attention`](crate::Attention) that follows. The caches are
/// `[batch, room, heads, head size]`, or with a page table `[pages, page size, heads, head size]`; each needs storage
/// of its own.
///
/// ```
/// use candle_core::{DType, Device, Tensor};
/// use flashcore_candle::{Attention, append_kv};
///
/// let cpu = &Device::Cpu;
/// let k_cache = Tensor::zeros((8, 16, 2, 64), DType::F32, cpu)?;
/// let v_cache = k_cache.zeros_like()?;
/// let kv_lens = Tensor::new(&[1_u32], cpu)?;
/// let page_table = Tensor::new(&[[5_u32, 2]], cpu)?;
/// let token = Tensor::ones((1, 1, 2, 64), DType::F32, cpu)?;
///
/// append_kv((&token, &token), (&k_cache, &v_cache), &kv_lens, Some(&page_table))?;
/// let out = Attention::new().causal().kv_lens(&kv_lens).page_table(&page_table).forward(&token, &k_cache, &v_cache)?;
/// assert_eq!(out.mean_all()?.to_scalar::<f32>()?, 1.0);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn append_kv(
    (k, v): (&Tensor, &Tensor),
    (k_cache, v_cache): (&Tensor, &Tensor),
    kv_lens: &Tensor,
    page_table: Option<&Tensor>,
) -> Result<()> {
    // Locking one storage for writing and again for anything else would never return.
    for (name, cache, other_cache) in [("k_cache", k_cache, v_cache), ("v_cache", v_cache, k_cache)] {
        if [other_cache, k, v, kv_lens].into_iter().chain(page_table).any(|other| share_storage(cache, other)) {
            bail!("flashcore: {name}: expected storage of its own, got one that another argument shares");
        }
    }
    let place = Place::of(k_cache.device())?;
    let inputs = [("k", k), ("v", v), ("kv_lens", kv_lens)];
    read(&place, inputs, [("page_table", page_table)], |[k, v, kv_lens], [page_table]| {
        write(&place, ("k_cache", k_cache), |k_cache| {
            write(&place, ("v_cache", v_cache), |v_cache| {
                let mut update = CacheUpdate::new((k, v), (k_cache, v_cache), kv_lens);
                if let Some(table) = page_table {
                    update = update.page_table(table);
                }
                ATTENTION_PLANS.with(|plans| plans.append(Layout::Bshd, &place.stream, update)).map_err(to_candle)
            })
        })
    })
}

/// Waits for the GPU, and reports a length or page out of range that this thread's calls found there; that sequence's
/// output was zeros. On the CPU the call itself returns the error.
///
/// ```
/// use candle_core::{DType, Device, Tensor};
/// use flashcore_candle::{Attention, check_lengths};
///
/// let device = Device::cuda_if_available(0)?;
/// let x = Tensor::zeros((1, 4, 2, 64), DType::F16, &device)?;
/// let too_long = Tensor::new(&[5_u32], &device)?;
/// let out = Attention::new().kv_lens(&too_long).forward(&x, &x, &x);
/// assert!(out.is_err() || check_lengths().is_err());
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn check_lengths() -> Result<()> {
    ATTENTION_PLANS.with(PlanCache::check).map_err(to_candle)
}
