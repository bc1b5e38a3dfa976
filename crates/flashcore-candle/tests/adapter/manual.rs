//! The manual's snippet, word for word: `tests/manual_snippets.py` checks that.

use candle_core::{DType, Device, Result, Tensor};

#[test]
fn the_switch_is_one_line() -> Result<()> {
    let [q, k, v] = [(); 3].map(|()| Tensor::ones((1, 8, 2, 64), DType::F32, &Device::Cpu).unwrap());
    let scale = 0.125;

    use flashcore_candle as candle_flash_attn;

    let out = candle_flash_attn::flash_attn(&q, &k, &v, scale, true)?;

    assert!((out - v)?.abs()?.max_all()?.to_scalar::<f32>()? < 1e-6);
    Ok(())
}
