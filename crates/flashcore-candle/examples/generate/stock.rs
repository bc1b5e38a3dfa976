//! Attention from candle's own operations.

use candle_core::{D, DType, Result, Tensor};

/// Over `[batch, tokens, heads, head size]`, with no cache.
pub fn causal_attention(q: &Tensor, k: &Tensor, v: &Tensor) -> Result<Tensor> {
    let (batch, tokens, heads, size) = q.dims4()?;
    let by_head = |x: &Tensor| {
        let grouped = (batch, x.dim(2)?, heads / x.dim(2)?, tokens, size);
        x.transpose(1, 2)?.unsqueeze(2)?.broadcast_as(grouped)?.reshape((batch, heads, tokens, size))
    };
    let scores = (by_head(q)?.matmul(&by_head(k)?.t()?)? / (size as f64).sqrt())?;
    let scores = scores.broadcast_add(&Tensor::tril2(tokens, DType::F32, q.device())?.log()?)?;
    let weights = scores.broadcast_sub(&scores.max_keepdim(D::Minus1)?)?.exp()?;
    weights.broadcast_div(&weights.sum_keepdim(D::Minus1)?)?.matmul(&by_head(v)?)?.transpose(1, 2)
}
