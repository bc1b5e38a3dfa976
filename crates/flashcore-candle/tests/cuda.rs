//! The CUDA device against the CPU. It runs none of candle's own kernels, so the emulator can stand in for a GPU.
#![cfg(feature = "cuda")]

use candle_core::{DType, Device, Module, Result, Tensor, Var};
use flashcore_candle::*;

fn values(shape: &[usize], device: &Device) -> Result<Tensor> {
    let waves = (0..shape.iter().product()).map(|at: usize| ((at * at % 1009) as f32).sin());
    Tensor::from_iter(waves, &Device::Cpu)?.reshape(shape)?.to_dtype(DType::F16)?.to_device(device)
}

/// On the per-thread stream and on one of its own, to two roundings in f16 of the largest value or 1.
fn assert_same_as_on_the_cpu(compute: impl Fn(&Device) -> Result<Tensor>) -> Result<()> {
    let result = |device| compute(&device)?.to_device(&Device::Cpu)?.to_dtype(DType::F32)?.flatten_all()?.to_vec1();
    let wanted: Vec<f32> = result(Device::Cpu)?;
    let tolerance = wanted.iter().fold(1.0, |largest, x| x.abs().max(largest)) / 1024.0;
    for device in [Device::new_cuda(0)?, Device::new_cuda_with_stream(0)?] {
        let got = result(device)?;
        assert_eq!(got.len(), wanted.len());
        assert!(got.iter().zip(&wanted).all(|(got, wanted)| (got - wanted).abs() <= tolerance));
    }
    Ok(())
}

#[test]
fn attention_reads_views() -> Result<()> {
    assert_same_as_on_the_cpu(|device| {
        let fused = values(&[2, 6, 40, 64], device)?.transpose(1, 2)?.narrow(1, 3, 37)?.chunk(3, 2)?;
        flash_attn(&fused[0], &fused[1], &fused[2], 0.125, true)
    })
}

#[test]
fn the_custom_operation_reads_views() -> Result<()> {
    assert_same_as_on_the_cpu(|device| {
        let x = values(&[2, 2, 40, 64], device)?.transpose(1, 2)?.narrow(1, 3, 37)?;
        let causal = FlashAttn {
            softmax_scale: 0.125,
            alibi_slopes: None,
            window_size_left: None,
            window_size_right: Some(0),
            softcap: None,
        };
        x.apply_op3(&x, &x, causal)
    })
}

#[test]
fn rows_outside_a_packed_batch_are_zero() -> Result<()> {
    assert_same_as_on_the_cpu(|device| {
        let (x, starts) = (values(&[30, 2, 64], device)?, Tensor::new(&[0_u32, 7, 25], device)?);
        flash_attn_varlen(&x, &x, &x, &starts, &starts, 18, 18, 0.125, false)
    })
}

#[test]
fn a_paged_cache_is_written_read_and_checked() -> Result<()> {
    assert_same_as_on_the_cpu(|device| {
        let (k_cache, v_cache) = (&values(&[4, 16, 2, 64], device)?, &values(&[4, 16, 2, 64], device)?);
        let (new, kv_lens) = (&values(&[1, 3, 2, 64], device)?, &Tensor::new(&[18_u32], device)?);
        let (good, bad) = (&Tensor::new(&[[3_u32, 1]], device)?, &Tensor::new(&[[3_u32, 4]], device)?);
        let attend =
            |table| Attention::new().causal().kv_lens(kv_lens).page_table(table).forward(new, k_cache, v_cache);
        assert!(attend(bad).and_then(|_| check_lengths()).unwrap_err().to_string().contains("page_table"));
        if device.is_cuda() {
            let out = attend(bad)?.to_device(&Device::Cpu)?.to_dtype(DType::F32)?;
            assert!(out.flatten_all()?.to_vec1::<f32>()?.iter().all(|value| value.is_nan()));
            assert!(attend(good).unwrap_err().to_string().contains("in an earlier call"));
        }
        append_kv((new, new), (k_cache, v_cache), kv_lens, Some(good))?;
        attend(good)
    })
}

#[test]
fn a_layer_multiplies_and_hangs_from_a_variable() -> Result<()> {
    assert_same_as_on_the_cpu(|device| {
        let weight = BsrMatrix::from_blocks([64, 64], [32, 32], &[0, 1, 2], &[1, 0], &[0.25; 2048]).unwrap();
        let layer = BlockSparseLinear::new(&weight, Some(values(&[64], device)?), DType::F16, device)?;
        let x = values(&[20 * 64], &Device::Cpu)?.to_vec1::<flashcore_api::f16>()?;
        let out = layer.forward(Var::from_vec(x, (20, 64), device)?.as_tensor())?;
        assert!(out.track_op());
        Ok(out)
    })
}

#[test]
fn tensors_on_two_devices_are_refused() -> Result<()> {
    let (q, k) = (values(&[1, 1, 1, 8], &Device::new_cuda(0)?)?, values(&[1, 1, 1, 8], &Device::Cpu)?);
    assert!(flash_attn(&q, &k, &q, 1.0, false).unwrap_err().to_string().contains("k: expected the other tensors'"));
    Ok(())
}
