//! The manual's Rust snippets, word for word: `tests/manual_snippets.py` checks that none is missing.

mod common;

use common::{assert_close, devices, normal, table};
use flashcore_api::{
    Activation, Alignment, Attention, AttentionInputs, BackwardInputs, BsrMatrix, CacheUpdate, DType, GroupedInputs,
    GroupedMatmul, Keep, Matmul, MatmulInputs, Result, Tensor,
};

#[test]
#[rustfmt::skip]
fn readme() -> Result<()> {
    flashcore_emulator::install();
    let dense = vec![1.0_f32; 256 * 256];
    let [q, k, v] = [&dense; 3];

    use flashcore_api::{Attention, BsrMatrix, DType, Device, Keep, Matmul, Tensor};

    let device = Device::best()?;
    let [q, k, v] = [q, k, v].map(|values| Tensor::from_f32(&device, DType::F16, values, &[1, 8, 128, 64]));
    let attended = Attention::new().causal().run(&device, (&q?, &k?, &v?))?;

    let weights = BsrMatrix::from_dense([256, 256], [64, 64], &dense)?.prune(Keep::Density(0.25))?;
    let x = Tensor::from_f32(&device, DType::F16, &dense, &[256, 256])?;
    let product = Matmul::new().run(&device, (&weights.to_device(&device, DType::F16)?, &x))?;

    assert!(device.is_cuda());
    assert_close(&attended.out.to_f32()?, &dense);
    assert_eq!(product.to_f32()?.iter().sum::<f32>(), 4.0 * 64.0 * 64.0 * 256.0);
    Ok(())
}

#[test]
#[rustfmt::skip]
fn attention() -> Result<()> {
    let device = devices().remove(0);
    let stream = device.default_stream();
    let [q, new_k, new_v] = [1, 2, 3].map(|seed| normal(&device, seed, &[1, 2, 1, 64]));
    let mut k_cache = Tensor::zeros(&device, DType::F16, &[2, 16, 2, 64])?;
    let mut v_cache = Tensor::zeros(&device, DType::F16, &[2, 16, 2, 64])?;
    let mut out = Tensor::zeros(&device, DType::F16, &[1, 2, 1, 64])?;
    let lengths = table(&device, &[1], &[1]);
    let pages = table(&device, &[1], &[1, 1]);

    let attention = Attention::new().causal().align(Alignment::BottomRight);
    let inputs = AttentionInputs::new(&q, &k_cache, &v_cache).kv_lens(&lengths).page_table(&pages);
    let plan = attention.plan(&device, inputs)?;        // once, for the largest batch and lengths
    plan.append(&stream, CacheUpdate::new((&new_k, &new_v), (&mut k_cache, &mut v_cache), &lengths).page_table(&pages))?;
    let inputs = AttentionInputs::new(&q, &k_cache, &v_cache).kv_lens(&lengths).page_table(&pages);
    plan.run(&stream, inputs, &mut out, None)?;
    plan.check()?;                                      // when you can afford to wait for the device

    assert_close(&out.to_f32()?, &new_v.to_f32()?);
    Ok(())
}

#[test]
fn training() -> Result<()> {
    let device = devices().remove(0);
    let [q, k, v, d_out] = [1, 2, 3, 4].map(|seed| normal(&device, seed, &[1, 2, 20, 64]));
    let seed = table(&device, &[5, 6], &[2]);

    let attention = Attention::new().causal().dropout(0.1);
    let inputs = AttentionInputs::new(&q, &k, &v).dropout_seed(&seed);
    let result = attention.run(&device, inputs)?;
    let gradients = attention.backward(&device, BackwardInputs::new(inputs, &result.out, &result.lse, &d_out))?;

    assert_eq!(gradients.d_q.shape(), q.shape());
    Ok(())
}

#[test]
fn sparse_layer() -> Result<()> {
    let device = devices().remove(0);
    let weights = vec![1.0_f32; 4096 * 4096];
    let x = Tensor::zeros(&device, DType::BF16, &[1, 4096])?;
    let bias = Tensor::from_f32(&device, DType::BF16, &[8.0; 4096], &[4096])?;

    let w = BsrMatrix::from_dense([4096, 4096], [64, 64], &weights)?.prune(Keep::Density(0.25))?;
    let w = w.to_device(&device, DType::BF16)?;
    let layer = Matmul::new().activation(Activation::Gelu).out_dtype(DType::BF16);
    let y = layer.run(&device, MatmulInputs::new(&x, w.view().transpose()).bias(&bias))?;

    assert_eq!(y.to_f32()?, [8.0; 4096]);
    Ok(())
}

#[test]
fn experts() -> Result<()> {
    let device = devices().remove(0);
    let tokens = normal(&device, 1, &[2, 64]);
    let gate_and_up = normal(&device, 2, &[2, 64, 96]);
    let offsets = table(&device, &[1, 3], &[2]);
    let rows = table(&device, &[1, 0, 1], &[3]);

    let inputs = GroupedInputs::new(&tokens, &gate_and_up, &offsets).gather(&rows);
    let hidden = GroupedMatmul::new().activation(Activation::Silu).gated().run(&device, inputs)?;

    assert_eq!(hidden.shape(), [3, 48]);
    Ok(())
}
