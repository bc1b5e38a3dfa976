//! The cells of sparse layers, experts and the delta rule.

use candle_core::{IndexOp, Module, Result, Tensor};
use flashcore_candle::{BlockSparseLinear, DeltaRule, GroupedMatmul};
use serde_json::Value;

use crate::cell::{CPU, Cell, integers};
use crate::race::race;

pub fn sparse(cell: &Cell) -> Result<Value> {
    let [tokens, n, k, percent] = cell.sizes(["tokens", "n", "k", "percent"])?;
    let block = cell.sizes(["block_rows", "block_columns"])?;
    let grid = [n.div_ceil(block[0]), k.div_ceil(block[1])];
    let kept = (0..grid[0] * grid[1]).map(|at| u8::from(at == 0 || fastrand::usize(..100) < percent));
    let kept = Tensor::from_iter(kept, CPU)?.reshape((grid[0], 1, grid[1], 1))?.to_dtype(cell.dtype)?;
    let blocks = cell.values((grid[0], block[0], grid[1], block[1]))?.broadcast_mul(&kept)?;
    let weight = blocks.reshape((grid[0] * block[0], ()))?.i((..n, ..k))?.contiguous()?;
    let x = cell.values((tokens, k))?;

    let layer = BlockSparseLinear::from_dense(&weight, block, None)?;
    let dense = candle_nn::Linear::new(cell.for_stock(&weight)?, None);
    let stock_x = cell.for_stock(&x)?;
    race(&|| layer.forward(&x), &[("candle's Linear", &|| dense.forward(&stock_x))])
}

/// The loop knows the groups beforehand, and skips empty ones.
pub fn experts(cell: &Cell) -> Result<Value> {
    let [experts, tokens, n, k] = cell.sizes(["experts", "tokens", "n", "k"])?;
    let mut bounds = Vec::from_iter((1..experts).map(|_| fastrand::usize(..=tokens)).chain([0, tokens]));
    bounds.sort_unstable();
    let ends = integers(bounds[1..].iter().copied())?;
    let x = cell.values((tokens, k))?;
    let weights = cell.values((experts, n, k))?;

    let [stock_x, stock_weights] = [cell.for_stock(&x)?, cell.for_stock(&weights)?];
    let by_loop = || {
        let groups = (0..experts).filter(|&expert| bounds[expert] < bounds[expert + 1]);
        let product =
            |expert: usize| stock_x.i(bounds[expert]..bounds[expert + 1])?.matmul(&stock_weights.i(expert)?.t()?);
        Tensor::cat(&groups.map(product).collect::<Result<Vec<_>>>()?, 0)
    };
    race(&|| GroupedMatmul::new().forward(&x, &weights, &ends), &[("a loop", &by_loop)])
}

/// candle has no chunked form, so the peer is the recurrence.
pub fn delta_rule(cell: &Cell) -> Result<Value> {
    let [tokens, heads, size] = cell.sizes(["tokens", "heads", "head_size"])?;
    let rows = || cell.values((1, tokens, heads, size));
    let [q, k, v] = [rows()?, (rows()? * (size as f64).powf(-0.5))?, rows()?];
    let beta = cell.values((1, tokens, heads))?.abs()?;
    let g = (&beta * -0.2)?;
    let initial_state = cell.values((1, heads, size, size))?;

    let recurrence = || {
        let mut state = initial_state.squeeze(0)?;
        let mut out = Vec::new();
        for token in 0..tokens {
            let row = |tensor: &Tensor| tensor.i((0, token))?.reshape((heads, 1, ()));
            let key = row(&k)?;
            state = state.broadcast_mul(&row(&g)?.exp()?)?;
            let update = (row(&v)? - key.matmul(&state)?)?.broadcast_mul(&row(&beta)?)?;
            state = (state + key.t()?.matmul(&update)?)?;
            out.push(row(&q)?.matmul(&state)?.squeeze(1)?);
        }
        Tensor::stack(&out, 0)?.unsqueeze(0)
    };
    let rule = DeltaRule::new().scale(1.0);
    race(&|| Ok(rule.forward([&q, &k, &v, &g, &beta], Some(&initial_state))?.0), &[("a loop", &recurrence)])
}
