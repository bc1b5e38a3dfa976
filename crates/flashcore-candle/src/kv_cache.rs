//! Writes new keys and values into a cache.

use candle_core::{Result, Tensor, bail};
use flashcore_api::{Layout, PlanCache, Rotary};

use crate::memory::{Named, read, share_storage, write, write_each};
use crate::place::{ATTENTION_PLANS, Place, to_candle};

/// One step's update of a cache, in one launch: it can rotate the new keys and queries, and round to 8 bits.
///
/// ```
/// use candle_core::{DType, Device, Tensor};
/// use flashcore_candle::{Attention, CacheUpdate};
///
/// let cpu = &Device::Cpu;
/// let k_cache = Tensor::zeros((1, 16, 2, 64), DType::F8E4M3, cpu)?;
/// let v_cache = k_cache.zeros_like()?;
/// let scale = Tensor::new(&[0.125_f32], cpu)?;
/// let kv_lens = Tensor::new(&[1_u32], cpu)?;
/// let token = Tensor::ones((1, 1, 2, 64), DType::F32, cpu)?;
///
/// CacheUpdate::new(&kv_lens).k_scale(&scale).v_scale(&scale).append((&token, &token), (&k_cache, &v_cache))?;
/// let out = Attention::new().kv_lens(&kv_lens).k_scale(&scale).v_scale(&scale).forward(&token, &k_cache, &v_cache)?;
/// assert_eq!(out.mean_all()?.to_scalar::<f32>()?, 1.0);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct CacheUpdate<'a> {
    kv_lens: &'a Tensor,
    page_table: Option<&'a Tensor>,
    cu_seqlens_q: Option<&'a Tensor>,
    k_scale: Option<&'a Tensor>,
    v_scale: Option<&'a Tensor>,
    cos: Option<&'a Tensor>,
    sin: Option<&'a Tensor>,
    positions: Option<&'a Tensor>,
    is_interleaved: bool,
    first_rotated_column: usize,
    /// The step's queries, and where they go.
    queries: Option<(&'a Tensor, &'a Tensor)>,
}

impl<'a> CacheUpdate<'a> {
    /// `kv_lens` already counts the new tokens, as it will for the [`Attention`](crate::Attention) that follows.
    pub fn new(kv_lens: &'a Tensor) -> Self {
        Self {
            kv_lens,
            page_table: None,
            cu_seqlens_q: None,
            k_scale: None,
            v_scale: None,
            cos: None,
            sin: None,
            positions: None,
            is_interleaved: false,
            first_rotated_column: 0,
            queries: None,
        }
    }

    /// Each sequence's pages in a paged cache.
    pub fn page_table(self, table: &'a Tensor) -> Self {
        Self { page_table: Some(table), ..self }
    }

    /// Where each sequence starts, if the new tokens are packed as `[tokens, heads, head size]`.
    pub fn cu_seqlens_q(self, starts: &'a Tensor) -> Self {
        Self { cu_seqlens_q: Some(starts), ..self }
    }

    /// The scale of a cache of `F8E4M3`, as attention takes it. New keys are divided by it, and what is then out of range
    /// becomes the type's largest value.
    pub fn k_scale(self, scale: &'a Tensor) -> Self {
        Self { k_scale: Some(scale), ..self }
    }

    /// As [`Self::k_scale`], for the values.
    pub fn v_scale(self, scale: &'a Tensor) -> Self {
        Self { v_scale: Some(scale), ..self }
    }

    /// Rotates each new key by its place in its sequence. Both are `[positions, pairs]`, as for `candle_nn`'s `rope`.
    pub fn rotary(self, cos: &'a Tensor, sin: &'a Tensor) -> Self {
        Self { cos: Some(cos), sin: Some(sin), ..self }
    }

    /// Pairs neighbouring columns, as `rope_i` does.
    pub fn interleaved(self) -> Self {
        Self { is_interleaved: true, ..self }
    }

    /// Leaves the columns before this one unrotated, as in DeepSeek's latent cache.
    pub fn rotating_from(self, first_column: usize) -> Self {
        Self { first_rotated_column: first_column, ..self }
    }

    /// u32 or i32, `[batch, new]`: each token's own position for the rotation, such as a draft's depth in its tree.
    pub fn positions(self, positions: &'a Tensor) -> Self {
        Self { positions: Some(positions), ..self }
    }

    /// Also rotates the step's queries, into a tensor of their shape with storage of its own.
    pub fn queries(self, q: &'a Tensor, rotated: &'a Tensor) -> Self {
        Self { queries: Some((q, rotated)), ..self }
    }

    /// Writes the new tokens as [`append_kv`] does.
    pub fn append(&self, (k, v): (&Tensor, &Tensor), (k_cache, v_cache): (&Tensor, &Tensor)) -> Result<()> {
        self.run(k, Some(v), vec![("k_cache", k_cache), ("v_cache", v_cache)])
    }

    /// The same for a latent cache, which has only keys.
    pub fn append_latent(&self, k: &Tensor, cache: &Tensor) -> Result<()> {
        self.run(k, None, vec![("cache", cache)])
    }

    fn run<'t>(&self, k: &Tensor, v: Option<&Tensor>, mut written: Vec<Named<'t>>) -> Result<()>
    where
        'a: 't,
    {
        written.extend(self.queries.map(|(_, rotated)| ("rotated", rotated)));
        let required = [("k", k), ("kv_lens", self.kv_lens)];
        let optional = [
            ("v", v),
            ("q", self.queries.map(|(q, _)| q)),
            ("page_table", self.page_table),
            ("cu_seqlens_q", self.cu_seqlens_q),
            ("k_scale", self.k_scale),
            ("v_scale", self.v_scale),
            ("cos", self.cos),
            ("sin", self.sin),
            ("positions", self.positions),
        ];
        let read_only = optional.iter().filter_map(|(_, tensor)| *tensor).chain([k, self.kv_lens]);
        expect_own_storage(&written, &read_only.collect::<Vec<_>>())?;

        let place = Place::of(k.device())?;
        read(
            &place,
            required,
            optional,
            |[k, kv_lens], [v, q, pages, starts, k_scale, v_scale, cos, sin, positions]| {
                write_each(&place, &written, &mut |views| {
                    use flashcore_api::CacheUpdate as Update;
                    let mut views = views.into_iter();
                    let mut next =
                        || views.next().ok_or_else(|| candle_core::Error::msg("flashcore: a cache is missing"));
                    let mut update = match v {
                        Some(v) => Update::new((k, v), (next()?, next()?), kv_lens),
                        None => Update::latent(k, next()?, kv_lens),
                    };
                    if let Some(q) = q {
                        update = update.queries(q, next()?);
                    }
                    update = pages.into_iter().fold(update, Update::page_table);
                    update = starts.into_iter().fold(update, Update::cu_seqlens_q);
                    update = k_scale.into_iter().fold(update, Update::k_scale);
                    update = v_scale.into_iter().fold(update, Update::v_scale);
                    if let Some((cos, sin)) = cos.zip(sin) {
                        let rotary = Rotary::new(cos, sin).starting_at(self.first_rotated_column);
                        let rotary = positions.into_iter().fold(rotary, Rotary::positions);
                        update = update.rotary(if self.is_interleaved { rotary.interleaved() } else { rotary });
                    }
                    ATTENTION_PLANS.with(|plans| plans.append(Layout::Bshd, &place.stream, update)).map_err(to_candle)
                })
            },
        )
    }
}

/// Locking one storage for writing and again for anything else would never return.
fn expect_own_storage(written: &[Named], read_only: &[&Tensor]) -> Result<()> {
    for (at, &(name, tensor)) in written.iter().enumerate() {
        let mut others = written[at + 1..].iter().map(|(_, other)| other).chain(read_only);
        if others.any(|other| share_storage(tensor, other)) {
            bail!("flashcore: {name}: expected storage of its own, got one that another argument shares");
        }
    }
    Ok(())
}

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
    CacheUpdate { page_table, ..CacheUpdate::new(kv_lens) }.append((k, v), (k_cache, v_cache))
}

/// Copies whole pages within a cache, in place, as when a sequence forks. `pairs` is u32 or i32, `[copies, 2]`: from which
/// page to which. No pair may write a page that another reads or writes.
///
/// ```
/// use candle_core::{Device, Tensor};
///
/// let cache = Tensor::new(&[[1_f32, 2.0], [3.0, 4.0]], &Device::Cpu)?;
/// flashcore_candle::copy_pages(&cache, &Tensor::new(&[[1_u32, 0]], &Device::Cpu)?)?;
/// assert_eq!(cache.to_vec2::<f32>()?, [[3.0, 4.0]; 2]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn copy_pages(cache: &Tensor, pairs: &Tensor) -> Result<()> {
    expect_own_storage(&[("cache", cache)], &[pairs])?;
    let place = Place::of(cache.device())?;
    read(&place, [("pairs", pairs)], [], |[pairs], []| {
        write(&place, ("cache", cache), |cache| {
            ATTENTION_PLANS.with(|plans| plans.copy_pages(&place.stream, cache, pairs)).map_err(to_candle)
        })
    })
}

/// Waits for the GPUs, and reports a length or page out of range that any call found there; that sequence's output was
/// NaN. Without this check, the first call on that GPU after the fault was found returns the error. On the CPU the call
/// itself returns it.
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
    PlanCache::check_all().map_err(to_candle)
}
