use candle_core::{D, DType, IndexOp, Result, Tensor};
use flashcore_candle::{DeltaRule, check_lengths};

use crate::reference::{assert_close, assert_refused, device, exact, values};

const TOKENS: usize = 21;

/// `q`, `k`, `v`, `g` and `beta` of one sequence, with two heads of 16 × 24.
fn inputs() -> Result<[Tensor; 5]> {
    let device = &device();
    let rows = |columns: usize, seed| values((1, TOKENS, 2, columns), seed, device).to_dtype(DType::F32);
    let fractions = |seed| (rows(1, seed)?.squeeze(3)?.sqr()? + 1.0)?.recip();
    Ok([rows(16, 1)?, rows(16, 2)?, rows(24, 3)?, fractions(4)?.log()?, fractions(5)?])
}

/// The output and the final state, with a scale of 1.
fn recurrence([q, k, v, g, beta]: [&Tensor; 5], state: &Tensor) -> Result<(Tensor, Tensor)> {
    let normalised = |x: Tensor| x.broadcast_div(&(x.sqr()?.sum_keepdim(D::Minus1)? + 1e-6)?.sqrt()?);
    let mut state = exact(state)?.squeeze(0)?;
    let mut rows = Vec::new();
    for token in 0..TOKENS {
        let row = |tensor: &Tensor| exact(&tensor.i((0, token))?)?.reshape((2, 1, ()));
        let key = normalised(row(k)?)?;
        state = state.broadcast_mul(&row(g)?.exp()?)?;
        let update = (row(v)? - key.matmul(&state)?)?.broadcast_mul(&row(beta)?)?;
        state = (state + key.t()?.broadcast_mul(&update)?)?;
        rows.push(normalised(row(q)?)?.matmul(&state)?.squeeze(1)?);
    }
    Ok((Tensor::stack(&rows, 0)?.unsqueeze(0)?, state.unsqueeze(0)?))
}

#[test]
fn it_matches_the_recurrence_also_in_a_pool() -> Result<()> {
    let inputs = inputs()?;
    let inputs = inputs.each_ref();
    let rule = DeltaRule::new().scale(1.0).l2_norm();
    let pool = values((3, 2, 16, 24), 6, &device()).to_dtype(DType::F32)?;
    let initial_state = pool.narrow(0, 2, 1)?;
    let (expected_out, expected_state) = recurrence(inputs, &initial_state)?;

    let (out, state) = rule.forward(inputs, Some(&initial_state))?;
    assert_close(&out, &expected_out);
    assert_close(&state, &expected_state);

    assert_close(&rule.forward_in_pool(inputs, &pool, &Tensor::new(&[2_u32], &device())?)?, &expected_out);
    assert_close(&pool.narrow(0, 2, 1)?, &expected_state);
    Ok(())
}

#[test]
fn mistakes_are_errors_that_name_the_argument() -> Result<()> {
    let [q, k, v, g, beta] = &inputs()?;
    let packed = DeltaRule::new().cu_seqlens(&Tensor::new(&[0, TOKENS as u32 + 1], &device())?);
    assert_refused(packed.forward([q, k, v, g, beta], None).and_then(|_| check_lengths()), "cu_seqlens: expected");
    assert_refused(DeltaRule::new().forward([q, v, v, g, beta], None).map(drop), "k: expected");
    assert_refused(DeltaRule::new().forward([g, k, v, g, beta], None).map(drop), "q and v: expected");
    assert_refused(DeltaRule::new().forward_in_pool([q, k, v, g, beta], v, g).map(drop), "pool: expected");
    Ok(())
}
