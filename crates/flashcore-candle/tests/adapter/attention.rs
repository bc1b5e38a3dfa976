use std::ops::Range;

use candle_core::{DType, Device, Result, Tensor, Var};
use flashcore_candle::*;

use crate::reference::{Reference, SCALE, assert_close, assert_refused, device, exact, values};

const CAUSAL: [Option<usize>; 2] = [None, Some(0)];
const LEFT: Option<usize> = Some(4);
const RIGHT: Option<usize> = Some(2);

fn inputs(device: &Device) -> [Tensor; 3] {
    [values((2, 7, 4, 16), 1, device), values((2, 19, 2, 16), 2, device), values((2, 19, 2, 16), 3, device)]
}

/// What the plain, windowed, ALiBi, windowed ALiBi and capped functions compute.
fn variants(slopes: &Tensor) -> [Reference<'_>; 5] {
    let [causal, windowed] = [CAUSAL, [LEFT, RIGHT]].map(|window| Reference { window, ..Default::default() });
    let slopes = Some(slopes);
    let capped = Reference { slopes, softcap: Some(0.5), ..windowed };
    [causal, windowed, Reference { slopes, ..causal }, Reference { slopes, ..windowed }, capped]
}

#[test]
fn batched_functions_match_the_reference_in_each_type() -> Result<()> {
    let device = device();
    let slopes = &Tensor::new(&[0.5_f32, 0.25, 0.125, 0.0625], &device)?;
    for dtype in [DType::F32, DType::F16, DType::BF16] {
        let [q, k, v] = &inputs(&device).map(|x| x.to_dtype(dtype).unwrap());
        assert_close(&flash_attn(q, k, v, SCALE, false)?, &Reference::default().attend(q, k, v)?);
        let results = [
            flash_attn(q, k, v, SCALE, true)?,
            flash_attn_windowed(q, k, v, SCALE, LEFT, RIGHT)?,
            flash_attn_alibi(q, k, v, slopes, SCALE, true)?,
            flash_attn_alibi_windowed(q, k, v, slopes, SCALE, LEFT, RIGHT)?,
            flash_attn_alibi_windowed_softcap(q, k, v, Some(slopes), SCALE, LEFT, RIGHT, 0.5)?,
        ];
        let operation = FlashAttn {
            softmax_scale: SCALE,
            alibi_slopes: Some(slopes.clone()),
            window_size_left: LEFT,
            window_size_right: RIGHT,
            softcap: Some(0.5),
        };
        assert_close(&q.apply_op3(k, v, operation)?, &results[4]);
        for (got, reference) in results.iter().zip(variants(slopes)) {
            assert_eq!(got.dtype(), dtype);
            assert_close(got, &reference.attend(q, k, v)?);
        }
    }
    Ok(())
}

#[test]
fn packed_functions_match_the_reference_for_each_sequence() -> Result<()> {
    let device = &device();
    let slopes = &Tensor::new(&[0.5_f32, 0.25, 0.125, 0.0625], device)?;
    let [q, k, v] = &inputs(device).map(|x| x.flatten_to(1).unwrap());
    let (sq, sk) = (&Tensor::new(&[0_u32, 3, 12], device)?, &Tensor::new(&[0_u32, 8, 38], device)?);
    let results = [
        flash_attn_varlen(q, k, v, sq, sk, 9, 30, SCALE, true)?,
        flash_attn_varlen_windowed(q, k, v, sq, sk, 9, 30, SCALE, LEFT, RIGHT)?,
        flash_attn_varlen_alibi(q, k, v, slopes, sq, sk, 9, 30, SCALE, true)?,
        flash_attn_varlen_alibi_windowed(q, k, v, slopes, sq, sk, 9, 30, SCALE, LEFT, RIGHT)?,
        flash_attn_varlen_alibi_windowed_softcap(q, k, v, Some(slopes), sq, sk, 9, 30, SCALE, LEFT, RIGHT, 0.5)?,
    ];
    let part = |x: &Tensor, (start, length)| x.narrow(0, start, length)?.unsqueeze(0);
    for (got, reference) in results.iter().zip(variants(slopes)) {
        for (queries, keys) in [((0, 3), (0, 8)), ((3, 9), (8, 30))] {
            assert_close(
                &part(got, queries)?,
                &reference.attend(&part(q, queries)?, &part(k, keys)?, &part(v, keys)?)?,
            );
        }
        assert_close(&got.narrow(0, 12, 2)?, &q.narrow(0, 12, 2)?.zeros_like()?);
    }
    Ok(())
}

#[test]
fn offsets_strides_and_broadcasts_are_honoured() -> Result<()> {
    let fused = values((3, 2, 4, 11, 17), 4, &device());
    let part = |at| fused.get(at)?.transpose(1, 2)?.narrow(1, 2, 9)?.narrow(3, 1, 16);
    let (q, k, v) = (part(0)?, part(1)?.narrow(0, 1, 1)?.broadcast_as((2, 9, 4, 16))?, part(2)?.narrow(3, 3, 8)?);
    assert_close(&flash_attn(&q, &k, &v, SCALE, false)?, &Reference::default().attend(&q, &k, &v)?);
    Ok(())
}

#[test]
fn masks_and_sinks_change_the_scores() -> Result<()> {
    let device = &device();
    let ([q, k, v], bias, sinks) = (&inputs(device), &values((2, 1, 7, 19), 5, device), &values(4, 6, device));
    let wanted = Reference { bias: Some(bias), sinks: Some(sinks), window: CAUSAL, ..Default::default() };
    let got = Attention::new().scale(SCALE).causal().mask(bias).sinks(sinks).forward(q, k, v)?;
    assert_close(&got, &wanted.attend(q, k, v)?);

    let shown = bias.gt(0.0)?;
    let wanted = Reference { bias: Some(&shown.to_dtype(DType::F32)?.log()?), ..Default::default() }.attend(q, k, v)?;
    assert_close(&Attention::new().scale(SCALE).mask(&shown).forward(q, k, v)?, &wanted);
    Ok(())
}

#[test]
fn padding_on_both_sides_is_left_out() -> Result<()> {
    let device = &device();
    let [q, k, v] = &inputs(device);
    let q_lens = Tensor::new(&[7_u32, 4], device)?;
    let kv_starts = Tensor::new(&[5_u32, 0], device)?;
    let kv_lens = Tensor::new(&[19_u32, 11], device)?;
    let attention = Attention::new().scale(SCALE).causal().q_lens(&q_lens).kv_starts(&kv_starts).kv_lens(&kv_lens);
    let got = attention.forward(q, k, v)?;
    for (row, queries, keys) in [(0, 0..7, 5..19), (1, 0..4, 0..11)] {
        let part = |x: &Tensor, tokens: &Range<usize>| x.narrow(0, row, 1)?.narrow(1, tokens.start, tokens.len());
        let causal = Reference { window: CAUSAL, ..Default::default() };
        let wanted = causal.attend(&part(q, &queries)?, &part(k, &keys)?, &part(v, &keys)?)?;
        assert_close(&part(&got, &queries)?, &wanted);
    }
    let past_the_queries = got.get(1)?.narrow(0, 4, 3)?;
    assert_close(&past_the_queries, &past_the_queries.zeros_like()?);
    Ok(())
}

#[test]
fn mistakes_are_errors_that_name_the_argument() -> Result<()> {
    let [q, k, v] = &inputs(&device());
    assert_refused(flash_attn(&q.to_dtype(DType::F64)?, k, v, SCALE, false), "q: expected f16, bf16 or f32");
    assert_refused(flash_attn(&q.to_dtype(DType::F16)?, k, v, SCALE, false), "k: expected type f16");
    assert_refused(flash_attn(&q.get(0)?, k, v, SCALE, false), "q: expected 4 axes");
    assert_refused(flash_attn(&q.unsqueeze(0)?, k, v, SCALE, false), "q: shape: expected at most 4 axes");
    assert_refused(flash_attn(q, k, &v.narrow(1, 0, 5)?, SCALE, false), "v: expected the keys' shape");
    assert_refused(flash_attn(q, k, &v.sum_all()?, SCALE, false), "v: expected 4 axes");
    assert_refused(flash_attn(q, k, v, f32::NAN, false), "softmax_scale: expected a finite number");
    let packed = &q.get(0)?;
    let past_the_end = &Tensor::new(&[0_u32, 8], q.device())?;
    let out = flash_attn_varlen(packed, packed, packed, past_the_end, past_the_end, 8, 8, SCALE, false);
    assert_refused(out.and_then(|_| check_lengths()), "seqlens_q: expected offsets");
    Ok(())
}

#[test]
fn gradients_match_those_of_candles_own_operations() -> Result<()> {
    let device = &device();
    let [q, k, v] = inputs(device);
    let variables =
        [q, k, v, values((2, 1, 7, 19), 5, device), values(4, 6, device)].map(|x| Var::from_tensor(&x).unwrap());
    let [q, k, v, bias, sinks] = variables.each_ref().map(Var::as_tensor);
    let d_out = values((2, 7, 4, 16), 7, device);
    let assert_same_gradients = |got: Tensor, wanted: Tensor, of: &[&Tensor]| {
        let got = (got * &d_out)?.sum_all()?.backward()?;
        let wanted = (wanted * exact(&d_out)?)?.sum_all()?.backward()?;
        of.iter().for_each(|x| assert_close(got.get(x).unwrap(), wanted.get(x).unwrap()));
        Ok::<(), candle_core::Error>(())
    };

    let causal = Reference { window: CAUSAL, ..Default::default() };
    assert_same_gradients(flash_attn(q, k, v, SCALE, true)?, causal.attend(q, k, v)?, &[q, k, v])?;
    assert_same_gradients(flash_attn(q, k, k, SCALE, true)?, causal.attend(q, k, k)?, &[q, k])?;
    let operation = FlashAttn {
        softmax_scale: SCALE,
        alibi_slopes: None,
        window_size_left: None,
        window_size_right: Some(0),
        softcap: None,
    };
    assert_same_gradients(q.apply_op3(k, v, operation)?, causal.attend(q, k, v)?, &[q, k, v])?;

    let attention = Attention::new().scale(SCALE).causal().mask(bias).sinks(sinks);
    let biased = Reference { bias: Some(bias), sinks: Some(sinks), ..causal };
    assert_same_gradients(attention.forward(q, k, v)?, biased.attend(q, k, v)?, &[q, k, v, bias, sinks])?;
    let [q, k, v] = &[q, k, v].map(Tensor::detach);
    assert_same_gradients(attention.forward(q, k, v)?, biased.attend(q, k, v)?, &[bias, sinks])?;

    let out = flash_attn_alibi(q, k, v, sinks, SCALE, false)?;
    assert_refused(out.sum_all()?.backward(), "backward is not supported for flashcore");
    Ok(())
}

#[test]
fn both_passes_drop_the_same_weights() -> Result<()> {
    let device = &device();
    let [q, k] = &[1, 2].map(|seed| values((1, 16, 1, 16), seed, device));
    let identity = Var::from_tensor(&Tensor::eye(16, DType::F32, device)?.reshape((1, 16, 1, 16))?)?;
    let seed = Tensor::new(&[3_u32, 4], device)?;
    let weights = Attention::new().dropout(0.5, &seed).forward(q, k, &identity)?;
    let dropped = weights.eq(0.0)?.to_dtype(DType::F32)?.sum_all()?.to_scalar::<f32>()?;
    assert!((90.0..166.0).contains(&dropped), "{dropped} of 256 were dropped");
    let gradients = (&weights * identity.detach())?.sum_all()?.backward()?;
    assert_close(gradients.get(&identity).unwrap(), &weights.transpose(1, 3)?);
    Ok(())
}
