use candle_core::{DType, Result, Tensor};
use flashcore_candle::{Activation, GroupedMatmul, check_lengths};

use crate::reference::{assert_close, assert_refused, device, exact, values};

#[test]
fn it_matches_a_loop_over_gated_experts() -> Result<()> {
    let device = &device();
    let rows = Tensor::new(&[4_u32, 0, 2, 2, 1, 4, 3], device)?;
    let ends = Tensor::new(&[2_u32, 2, 7], device)?;
    for dtype in [DType::F32, DType::F16, DType::BF16] {
        let x = values((5, 24), 1, device).to_dtype(dtype)?;
        let experts = values((3, 32, 24), 2, device).to_dtype(dtype)?;
        let bias = values((3, 32), 3, device).to_dtype(dtype)?;
        let product = GroupedMatmul::new().gather(&rows).bias(&bias).activation(Activation::Silu).gated();

        let tokens = exact(&x.index_select(&rows, 0)?)?;
        let mut groups = Vec::new();
        for (expert, first, count) in [(0, 0, 2), (2, 2, 5)] {
            let sums = tokens.narrow(0, first, count)?.matmul(&exact(&experts.get(expert)?.t()?)?)?;
            let halves = sums.broadcast_add(&exact(&bias.get(expert)?)?)?.chunk(2, 1)?;
            groups.push((halves[0].silu()? * &halves[1])?);
        }
        assert_close(&product.forward(&x, &experts, &ends)?, &Tensor::cat(&groups, 0)?);
    }
    Ok(())
}

#[test]
fn mistakes_are_errors_that_name_the_argument() -> Result<()> {
    let device = &device();
    let x = values((5, 8), 1, device);
    let experts = values((2, 4, 8), 2, device);
    let run = |ends: &[u32]| {
        GroupedMatmul::new().forward(&x, &experts, &Tensor::new(ends, device)?).and_then(|_| check_lengths())
    };
    assert_refused(run(&[3, 6]), "offsets: expected");
    assert_refused(run(&[5]), "for 1 offsets");
    assert_refused(GroupedMatmul::new().forward(&x, &x, &x), "x and experts: expected");
    Ok(())
}
