use candle_core::{DType, Module, Result, Tensor};
use flashcore_candle::{BlockSparseLinear, BsrMatrix};

use crate::reference::{assert_close, assert_refused, device, exact, values};

#[test]
fn it_matches_the_masked_dense_layer() -> Result<()> {
    let device = &device();
    let kept = Tensor::new(&[[1_f32, 0.0, 1.0], [0.0, 0.0, 0.0], [0.0, 1.0, 1.0]], device)?;
    let mask = kept.reshape((3, 1, 3, 1))?.broadcast_as((3, 8, 3, 16))?.reshape((24, 48))?;
    let weight = (mask * values((24, 48), 1, device))?.narrow(0, 0, 21)?.narrow(1, 0, 40)?;
    for dtype in [DType::F32, DType::F16, DType::BF16] {
        let (weight, bias) = (weight.to_dtype(dtype)?, values(21, 2, device).to_dtype(dtype)?);
        let layer = BlockSparseLinear::from_dense(&weight, [8, 16], Some(bias.clone()))?;
        assert_eq!(layer.density(), (8 * 24 + 5 * 24) as f64 / (21 * 40) as f64);
        let x = values((2, 3, 5, 40), 3, device).to_dtype(dtype)?;
        let batch = x.get(1)?;
        for x in [x.transpose(0, 2)?, x, batch.transpose(0, 1)?, batch.get(2)?, batch.get(2)?.narrow(0, 1, 1)?] {
            let wanted = exact(&x)?.broadcast_matmul(&exact(&weight.t()?)?)?.broadcast_add(&exact(&bias)?)?;
            assert_close(&layer.forward(&x)?, &wanted);
        }
    }
    Ok(())
}

#[test]
fn mistakes_are_errors_that_name_the_argument() -> Result<()> {
    let weight = &values((4, 6), 1, &device());
    let layer = BlockSparseLinear::from_dense(weight, [2, 2], None)?;
    assert_refused(layer.forward(&weight.t()?), "x: expected [.., 6] of F32, got [6, 4]");
    assert_refused(layer.forward(&weight.to_dtype(DType::F16)?), "of F16");
    assert_refused(BlockSparseLinear::from_dense(weight, [0, 2], None), "block: expected");
    assert_refused(BlockSparseLinear::from_dense(weight, [2, 2], Some(weight.get(0)?)), "bias: expected shape [4]");
    assert_refused(BlockSparseLinear::from_dense(&weight.get(0)?, [2, 2], None), "weight: expected 2 axes");
    Ok(())
}

#[test]
fn a_quantized_layer_scales_each_block() -> Result<()> {
    let device = &device();
    // Each value is its block's largest over a power of two, which E4M3 holds exactly.
    let weights = [1e3_f32, -500.0, 1e-3, 2.5e-4];
    let matrix = BsrMatrix::from_dense([2, 2], [1, 2], &weights).unwrap();
    let layer = BlockSparseLinear::quantized(&matrix, None, DType::F32, device)?;
    let y = layer.forward(&Tensor::new(&[1_f32, 1.0], device)?)?.to_vec1::<f32>()?;
    assert!((y[0] / 500.0 - 1.0).abs() < 1e-6 && (y[1] / 1.25e-3 - 1.0).abs() < 1e-6, "{y:?}");
    assert_refused(BlockSparseLinear::quantized(&matrix, None, DType::F8E4M3, device), "dtype: expected");
    Ok(())
}
