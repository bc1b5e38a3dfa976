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
fn it_reads_mxfp4_experts_from_bytes() -> Result<()> {
    let device = &device();
    let x = values((3, 64), 1, device);
    // Even inputs have the weight 1 and odd ones -3, times 2 for the first expert and 1/4 for the second.
    let experts = Tensor::from_vec(vec![0xd2_u8; 2 * 8 * 32], (2, 8, 32), device)?;
    let scales = Tensor::from_vec([[128_u8; 16], [125; 16]].concat(), (2, 8, 2), device)?;
    let ends = Tensor::new(&[1_u32, 3], device)?;
    let got = GroupedMatmul::new().scales(&scales, [1, 32]).forward(&x, &experts, &ends)?;

    let x_exact = exact(&x)?;
    let weights = Tensor::from_vec([1.0_f64, -3.0].repeat(32), (64, 1), x_exact.device())?.repeat((1, 8))?;
    let by_token = Tensor::new(&[[2.0_f64], [0.25], [0.25]], x_exact.device())?;
    assert_close(&got, &x_exact.matmul(&weights)?.broadcast_mul(&by_token)?);
    assert_refused(GroupedMatmul::new().scales(&scales, [1, 16]).forward(&x, &experts, &ends), "scale_b: expected");
    assert_refused(GroupedMatmul::new().forward(&x, &experts, &ends), "scales: expected");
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
