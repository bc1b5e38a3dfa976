//! The bf16 dot product flushes subnormal numbers, and no CPU kernel may lose a product to that.

use flashcore_runtime::testing::run;
use flashcore_runtime::{DType, Device, Hardware, Operation, Scope, Tensor};
use flashcore_sparse::{Call, MatmulInputs, Options};

const ROWS: usize = 48;
const DEPTH: usize = 256;

#[test]
fn subnormal_factors_and_products_count() {
    let device = Device::cpu();
    let subnormal = f32::MIN_POSITIVE / 8.0;
    let [large, small] = [2_f32.powi(100), 2_f32.powi(-65)];
    for [weight, activation] in [[subnormal, large], [large, subnormal], [small, small]] {
        for tokens in [1, 7, 40] {
            let filled = |value, rows| {
                Tensor::from_f32(&device, DType::BF16, &vec![value; rows * DEPTH], &[rows, DEPTH]).unwrap()
            };
            let [weights, activations] = [filled(weight, ROWS), filled(activation, tokens)];
            let inputs = MatmulInputs::new(&activations, weights.view().transpose(0, 1).unwrap());
            let call = Call::new(&device, &Options::default(), &inputs).unwrap();
            let wanted = weight * activation * DEPTH as f32;
            for candidate in call.problem.candidates(Hardware::of(&device), Scope::Defaults).unwrap() {
                let context = format!("{}: {weight:e} by {tokens} tokens of {activation:e}", candidate.name);
                let mut out = Tensor::zeros(&device, DType::F32, &call.output_shape()).unwrap();
                let operands = call.with_output(&device, out.view_mut()).unwrap();
                // SAFETY: the candidate and the operands are this call's, on this device.
                unsafe { run(candidate, &device, &call, &operands) }.expect(&context);
                assert!(wanted > 0.0 && out.to_f32().unwrap().iter().all(|&got| got == wanted), "{context}");
            }
        }
    }
}
