use candle_core::{DType, Result, Tensor};
use flashcore_candle::*;

use crate::reference::{Reference, SCALE, assert_close, assert_refused, device, values};

#[test]
fn decoding_from_a_cache_matches_attention_over_the_whole_sequence() -> Result<()> {
    let device = &device();
    let [q, k, v] = &[(4, 1), (2, 2), (2, 3)].map(|(heads, seed)| values((2, 10, heads, 8), seed, device));
    let wanted = Reference { window: [None, Some(0)], ..Default::default() }.attend(q, k, v)?;
    let table = Tensor::new(&[[5_u32, 0, 3], [1, 6, 2]], device)?;
    for (shape, table) in [((7, 4, 2, 8), Some(&table)), ((2, 12, 2, 8), None)] {
        let unwritten = || Tensor::zeros(shape, DType::F32, device)? + f64::NAN;
        let (k_cache, v_cache) = (&unwritten()?, &unwritten()?);
        for (start, count) in [(0, 6), (6, 1), (7, 1), (8, 2)] {
            let [q, k, v, wanted] = &[q, k, v, &wanted].map(|x| x.narrow(1, start, count).unwrap());
            let end = (start + count) as u32;
            let kv_lens = Tensor::new(&[end; 2], device)?;
            append_kv((k, v), (k_cache, v_cache), &kv_lens, table)?;
            let attention = Attention::new().scale(SCALE).causal().kv_lens(&kv_lens);
            assert_close(
                &table.into_iter().fold(attention, Attention::page_table).forward(q, k_cache, v_cache)?,
                wanted,
            );

            let Some(table) = table else { continue };
            let [sq, sk] = &[count as u32, end].map(|length| Tensor::new(&[0, length, 2 * length], device).unwrap());
            let (q, right) = (&q.flatten_to(1)?, Some(0));
            let packed = |ranges, size| {
                flash_attn_varlen_paged_windowed(
                    q, k_cache, v_cache, sq, sk, table, ranges, 6, 10, SCALE, None, right, size, None,
                )
            };
            assert_close(&packed(None, 4)?, &wanted.flatten_to(1)?);
            assert_refused(packed(Some(table), 4), "mm_prefix_ranges");
            assert_refused(packed(None, 8), "page_block_size");
        }
    }
    check_lengths()
}

#[test]
fn a_bad_page_and_shared_storage_are_refused() -> Result<()> {
    let device = &device();
    let [k_cache, v_cache] = &[1, 2].map(|seed| values((2, 4, 1, 8), seed, device));
    let (token, kv_lens) = (&values((1, 1, 1, 8), 3, device), &Tensor::new(&[1_u32], device)?);
    let table = &Tensor::new(&[[2_u32]], device)?;
    let attended = Attention::new().kv_lens(kv_lens).page_table(table).forward(token, k_cache, v_cache);
    assert_refused(attended.and_then(|_| check_lengths()), "page_table: expected pages that are in the cache");
    assert_refused(append_kv((token, token), (k_cache, k_cache), kv_lens, Some(table)), "k_cache: expected storage");
    let inside = &v_cache.narrow(0, 0, 1)?.narrow(1, 0, 1)?;
    assert_refused(append_kv((token, inside), (k_cache, v_cache), kv_lens, Some(table)), "v_cache: expected storage");
    Ok(())
}
