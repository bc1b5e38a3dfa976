//! Inputs, and attention in f64 from candle's own operations.

use candle_core::{D, DType, Device, Result, Shape, Tensor};

pub const SCALE: f32 = 0.3;

pub fn device() -> Device {
    if cfg!(feature = "cuda") { Device::new_cuda(0).unwrap() } else { Device::Cpu }
}

/// Values in -1..1 that are the same in every run, and are exact in f16 and bf16.
pub fn values(shape: impl Into<Shape>, seed: u64, device: &Device) -> Tensor {
    let shape = shape.into();
    let value = |at: u64| ((at + 1000 * seed).pow(2).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as f32 / 128.0 - 1.0;
    Tensor::from_vec((0..shape.elem_count() as u64).map(value).collect(), shape, device).unwrap()
}

pub fn exact(tensor: &Tensor) -> Result<Tensor> {
    tensor.to_device(&Device::Cpu)?.to_dtype(DType::F64)?.contiguous()
}

#[derive(Clone, Copy, Default)]
pub struct Reference<'a> {
    pub window: [Option<usize>; 2],
    pub softcap: Option<f64>,
    pub slopes: Option<&'a Tensor>,
    pub bias: Option<&'a Tensor>,
    pub sinks: Option<&'a Tensor>,
}

impl Reference<'_> {
    pub fn attend(&self, q: &Tensor, k: &Tensor, v: &Tensor) -> Result<Tensor> {
        let ((batch, queries, heads, _), (_, keys, kv_heads, _)) = (q.dims4()?, k.dims4()?);
        let owners = Tensor::from_iter((0..heads).map(|head| (head * kv_heads / heads) as u32), &Device::Cpu)?;
        let by_head = |x: &Tensor| exact(x)?.transpose(1, 2)?.contiguous();
        let (k, v) = (by_head(k)?.index_select(&owners, 1)?, by_head(v)?.index_select(&owners, 1)?);
        let mut scores = (by_head(q)?.matmul(&k.t()?)? * f64::from(SCALE))?;
        if let Some(cap) = self.softcap {
            scores = ((scores / cap)?.tanh()? * cap)?;
        }
        let by_distance = |value: &dyn Fn(i64) -> f64| {
            let distance = |at: usize| (at % keys + queries) as i64 - (at / keys + keys) as i64;
            Tensor::from_iter((0..queries * keys).map(|at| value(distance(at))), &Device::Cpu)?.reshape((queries, keys))
        };
        let [before, after] = self.window.map(|side| side.map_or(i64::MAX, |side| side as i64));
        let hide = |distance| if (-before..=after).contains(&distance) { 0.0 } else { f64::NEG_INFINITY };
        scores = scores.broadcast_add(&by_distance(&hide)?)?;
        if let Some(slopes) = self.slopes {
            let distances = by_distance(&|distance| distance.abs() as f64)?;
            scores = scores.broadcast_sub(&exact(slopes)?.reshape((heads, 1, 1))?.broadcast_mul(&distances)?)?;
        }
        if let Some(bias) = self.bias {
            scores = scores.broadcast_add(&exact(bias)?)?;
        }
        let weights = scores.exp()?;
        let mut sums = weights.sum_keepdim(D::Minus1)?;
        if let Some(sinks) = self.sinks {
            sums = sums.broadcast_add(&exact(sinks)?.exp()?.reshape((heads, 1, 1))?)?;
        }
        weights.broadcast_div(&sums)?.matmul(&v)?.transpose(1, 2)?.reshape((batch, queries, heads, ()))
    }
}

/// Two roundings to the result's type, or in f32 a few dozen, on values of at most 1 or the largest wanted.
#[track_caller]
pub fn assert_close(got: &Tensor, wanted: &Tensor) {
    assert_eq!(got.dims(), wanted.dims());
    let tolerance = match got.dtype() {
        DType::BF16 => 2_f64.powi(-7),
        DType::F16 => 2_f64.powi(-10),
        _ => 2e-6,
    };
    let [got, wanted] = [got, wanted].map(|x| exact(x).unwrap().flatten_all().unwrap().to_vec1::<f64>().unwrap());
    let largest = wanted.iter().fold(1.0, |largest, x| x.abs().max(largest));
    for (got, wanted) in got.into_iter().zip(wanted) {
        assert!((got - wanted).abs() <= tolerance * largest, "got {got}, wanted {wanted}");
    }
}

#[track_caller]
pub fn assert_refused<T: std::fmt::Debug>(result: Result<T>, cause: &str) {
    let message = result.unwrap_err().to_string();
    assert!(message.contains(cause), "{message}");
}
