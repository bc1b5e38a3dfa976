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

#[test]
fn prefix_ranges_widen_the_window() -> Result<()> {
    let device = &device();
    let [k, v] = &[2, 3].map(|seed| values((2, 320, 1, 8), seed, device));
    let q = &values((340, 2, 8), 1, device);
    let pages = |x: &Tensor| x.reshape((40, 16, 1, 8));
    let table = &Tensor::arange(0_u32, 40, device)?.reshape((2, 20))?;
    let [sq, sk] = &[[0_u32, 300, 340], [0, 300, 500]].map(|offsets| Tensor::new(&offsets, device).unwrap());
    let ranges = [[[5_i32, 270], [260, 290]], [[150, 180], [-1, -1]]];
    for before in [None, Some(7)] {
        let given = Tensor::new(&ranges, device)?;
        let got = flash_attn_varlen_paged_windowed(
            q,
            &pages(k)?,
            &pages(v)?,
            sq,
            sk,
            table,
            Some(&given),
            300,
            300,
            SCALE,
            before,
            Some(0),
            16,
            None,
        )?;
        for (sequence, first, queries, keys) in [(0, 0, 300, 300), (1, 300, 40, 200)] {
            let bias = (keys - queries..keys).flat_map(|place| {
                (0..keys).map(move |key| {
                    let holds_both =
                        |&[start, end]: &[i32; 2]| [place, key].iter().all(|&at| (start..end).contains(&(at as i32)));
                    let is_in_window = key <= place && place - key <= before.unwrap_or(usize::MAX);
                    if is_in_window || ranges[sequence].iter().any(holds_both) { 0.0 } else { f32::NEG_INFINITY }
                })
            });
            let bias = Tensor::from_iter(bias, device)?.reshape((queries, keys))?;
            let own_rows = |x: &Tensor| x.narrow(0, first, queries)?.unsqueeze(0);
            let own_keys = |x: &Tensor| x.narrow(0, sequence, 1)?.narrow(1, 0, keys);
            let reference = Reference { bias: Some(&bias), ..Default::default() };
            assert_close(&own_rows(&got)?, &reference.attend(&own_rows(q)?, &own_keys(k)?, &own_keys(v)?)?);
        }
    }
    Ok(())
}

#[test]
fn a_step_rotates_and_rounds_to_8_bits() -> Result<()> {
    let device = &device();
    let [q, k, v] = &[1, 2, 3].map(|seed| values((1, 5, 2, 8), seed, device));
    // A quarter turn at every position, which is exact.
    let cos = Tensor::zeros((5, 4), DType::F32, device)?;
    let sin = cos.ones_like()?;
    let turned = |x: &Tensor| Tensor::cat(&[x.narrow(3, 4, 4)?.neg()?, x.narrow(3, 0, 4)?], 3);
    let rounded = |x: &Tensor| (x * 4.0)?.to_dtype(DType::F8E4M3)?.to_dtype(DType::F32)? / 4.0;

    let k_cache = &Tensor::zeros((1, 9, 2, 8), DType::F8E4M3, device)?;
    let v_cache = &k_cache.zeros_like()?;
    let scale = &Tensor::new(&[0.25_f32], device)?;
    let kv_lens = &Tensor::new(&[5_u32], device)?;
    let rotated = &q.zeros_like()?;
    let update = CacheUpdate::new(kv_lens).k_scale(scale).v_scale(scale).rotary(&cos, &sin).queries(q, rotated);
    update.append((k, v), (k_cache, v_cache))?;
    assert_close(rotated, &turned(q)?);

    let attention = Attention::new().scale(SCALE).kv_lens(kv_lens).k_scale(scale);
    let keys = &rounded(&turned(k)?)?;
    let wanted = Reference::default().attend(rotated, keys, &rounded(v)?)?;
    assert_close(&attention.clone().v_scale(scale).forward(rotated, k_cache, v_cache)?, &wanted);
    let wanted = Reference::default().attend(rotated, keys, &keys.narrow(3, 0, 6)?)?;
    assert_close(&attention.forward_latent(rotated, k_cache, 6)?, &wanted);
    Ok(())
}

#[test]
fn selected_keys_and_drafts_match_their_masks() -> Result<()> {
    let device = &device();
    let q = &values((1, 2, 2, 8), 1, device);
    let kv = &values((1, 4, 1, 8), 2, device);
    let masked = |mask: [[u8; 4]; 2]| Attention::new().mask(&Tensor::new(&mask, device)?).forward(q, kv, kv);
    let indices = Tensor::new(&[[[3_i32, 0], [1, -1]]], device)?;
    assert_close(&Attention::new().key_indices(&indices).forward(q, kv, kv)?, &masked([[1, 0, 0, 1], [0, 1, 0, 0]])?);
    let siblings = Tensor::new(&[[1_u8, 0], [0, 1]], device)?;
    assert_close(&Attention::new().draft_mask(&siblings).forward(q, kv, kv)?, &masked([[1, 1, 1, 0], [1, 1, 0, 1]])?);
    Ok(())
}
