//! Grouped products through the public interface.

mod common;

use common::{assert_close, devices, mistake, normal};
use flashcore_api::{
    BsrMatrix, DType, Device, Graph, GroupedInputs, GroupedMatmul, Matmul, Mistake, QuantizedView, Tensor,
};

const TOKENS: usize = 40;
const WIDTH: usize = 64;

fn list(device: &Device, items: &[i32]) -> Tensor {
    Tensor::from_slice(device, items, &[items.len()]).unwrap()
}

/// The product of each group by a call of its own, on the CPU.
fn one_by_one(ends: &[i32]) -> Vec<f32> {
    let cpu = Device::cpu();
    let tokens = normal(&cpu, 1, &[TOKENS, WIDTH]);
    let experts = normal(&cpu, 2, &[ends.len(), WIDTH, WIDTH]);
    let mut out = Vec::new();
    for (expert, &end) in ends.iter().enumerate() {
        let rows = tokens.view().narrow(0, out.len() / WIDTH..end as usize).unwrap();
        let weight = experts.view().narrow(0, expert..expert + 1).unwrap();
        out.extend(Matmul::new().run(&cpu, (rows, weight)).unwrap().to_f32().unwrap());
    }
    out.resize(TOKENS * WIDTH, 0.0);
    out
}

#[test]
fn one_graph_serves_every_routing() {
    for device in devices().into_iter().filter(Device::is_cuda) {
        let tokens = normal(&device, 1, &[TOKENS, WIDTH]);
        let experts = normal(&device, 2, &[3, WIDTH, WIDTH]);
        let mut offsets = list(&device, &[0; 3]);
        let plan = GroupedMatmul::new().plan(&device, (&tokens, &experts, &offsets)).unwrap();
        let mut out = plan.new_output((&tokens, &experts, &offsets)).unwrap();
        let stream = device.new_stream().unwrap();
        let graph = Graph::capture(&stream, || plan.run(&stream, (&tokens, &experts, &offsets), &mut out)).unwrap();
        for ends in [[10, 10, 40], [0, 39, 39], [0, 0, 0]] {
            offsets.write(&stream, &ends).unwrap();
            graph.launch(&stream).unwrap();
            assert_close(&out.to_f32().unwrap(), &one_by_one(&ends));
        }
        plan.check().unwrap();
    }
}

#[test]
fn bad_offsets_and_indices_are_reported_once() {
    for device in devices() {
        let tokens = normal(&device, 1, &[TOKENS, WIDTH]);
        let experts = normal(&device, 2, &[3, WIDTH, WIDTH]);
        let run = |inputs: GroupedInputs| GroupedMatmul::new().run(&device, inputs);
        for ends in [[10, 5, 40], [-1, 5, 40], [10, 20, 41], [i32::MAX, i32::MIN, i32::MAX]] {
            let offsets = list(&device, &ends);
            assert_eq!(mistake(run((&tokens, &experts, &offsets).into())), (Mistake::Index, "offsets"));
            let gradient = (tokens.view().transpose(0, 1).unwrap(), &tokens, &offsets);
            assert_eq!(mistake(run(gradient.into())), (Mistake::Index, "offsets"));
        }
        let offsets = list(&device, &[1, 1, 2]);
        let inputs = GroupedInputs::new(&tokens, &experts, &offsets);
        for row in [-1, TOKENS as i32] {
            assert_eq!(mistake(run(inputs.gather(&list(&device, &[0, row])))), (Mistake::Index, "gather"));
        }
        assert_close(&run(inputs).unwrap().to_f32().unwrap(), &one_by_one(&[1, 1, 2]));
    }
}

#[test]
fn wrong_arguments_give_typed_errors() {
    let cpu = Device::cpu();
    let tokens = normal(&cpu, 1, &[4, 8]);
    let experts = normal(&cpu, 2, &[2, 8, 3]);
    let offsets = list(&cpu, &[1, 4]);
    let run = |inputs: GroupedInputs| mistake(GroupedMatmul::new().run(&cpu, inputs));
    let inputs = GroupedInputs::new(&tokens, &experts, &offsets);
    assert_eq!(run((&tokens, &experts, &list(&cpu, &[4])).into()), (Mistake::Shape, "b"));
    assert_eq!(run((&experts, &experts, &offsets).into()), (Mistake::Shape, "a"));
    assert_eq!(
        run((&tokens, &experts, &Tensor::zeros(&cpu, DType::F32, &[2]).unwrap()).into()),
        (Mistake::DType, "offsets")
    );
    assert_eq!(run(inputs.bias(&tokens)), (Mistake::Shape, "bias"));
    assert_eq!(run(inputs.gather(offsets.view().with_strides(&[4], &[0]).unwrap())), (Mistake::Stride, "gather"));
    assert_eq!(mistake(GroupedMatmul::new().gated().run(&cpu, inputs)), (Mistake::Shape, "b"));
    let gradient = GroupedInputs::new(tokens.view().transpose(0, 1).unwrap(), &tokens, &offsets);
    assert_eq!(run(gradient.gather(&offsets)), (Mistake::Shape, "b"));
}

#[test]
fn wrong_scales_are_named_and_a_plan_serves_only_its_own_format() {
    let cpu = &Device::cpu();
    let zeros = |dtype, shape: &[usize]| Tensor::zeros(cpu, dtype, shape).unwrap();
    let tokens = normal(cpu, 1, &[TOKENS, WIDTH]);
    let offsets = list(cpu, &[1, 2]);
    let pairs = zeros(DType::E2M1x2, &[2, 8, WIDTH / 2]);
    let scales = zeros(DType::E8M0, &[2, 8, WIDTH / 32]);
    let refused = |values: &Tensor, scales: &Tensor, block| {
        let experts = QuantizedView::new(values, scales, block).transpose();
        mistake(GroupedMatmul::new().run(cpu, (&tokens, experts, &offsets)))
    };
    assert_eq!(refused(&pairs, &scales, [1, 16]), (Mistake::Shape, "scale_b"));
    assert_eq!(refused(&pairs, &scales, [0, 32]), (Mistake::Value, "scale_block"));
    assert_eq!(refused(&pairs, &zeros(DType::E8M0, &[]), [1, 32]), (Mistake::Shape, "scale_b"));
    assert_eq!(refused(&pairs, &zeros(DType::F16, &[2, 8, 2]), [1, 32]), (Mistake::DType, "scale_b"));
    assert_eq!(refused(&zeros(DType::F16, &[2, 8, WIDTH]), &scales, [1, 32]), (Mistake::DType, "b"));
    assert_eq!(mistake(GroupedMatmul::new().run(cpu, (&tokens, &pairs, &offsets))), (Mistake::DType, "scale_b"));
    assert_eq!(mistake(pairs.to_f32()), (Mistake::DType, "tensor"));

    let mxfp4 = QuantizedView::new(&pairs, &scales, [1, 32]).transpose();
    let plan = GroupedMatmul::new().plan(cpu, (&tokens, mxfp4, &offsets)).unwrap();
    let bytes = zeros(DType::E4M3, &[2, 8, WIDTH]);
    let mxfp8 = QuantizedView::new(&bytes, &scales, [1, 32]).transpose();
    assert_eq!(mistake(plan.new_output((&tokens, mxfp8, &offsets))), (Mistake::DType, "scale_b"));
}

#[test]
fn a_bsr_matrix_in_e4m3_keeps_blocks_of_very_different_sizes() {
    // Each block's values are its largest over powers of two, which E4M3 holds exactly. A GPU pads their rows of 12.
    let weights = Vec::from_iter((0..24).map(|at| [1e-3, 7e3][at / 12] / f64::from(1 << (at % 3))));
    let matrix = BsrMatrix::from_dense([1, 24], [1, 12], &weights).unwrap();
    for device in devices() {
        let w = matrix.to_device(&device, DType::E4M3).unwrap();
        let halves = Vec::from_iter((0..48).map(|at| f32::from(!(12..36).contains(&at))));
        let x = Tensor::from_f32(&device, DType::BF16, &halves, &[2, 24]).unwrap();
        let y = Matmul::new().run(&device, (&x, w.view().transpose())).unwrap().to_f32().unwrap();
        assert_close(&[y[0] / 1e-3, y[1] / 7e3], &[7.0, 7.0]);
    }
}
