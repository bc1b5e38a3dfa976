//! Grouped products through the public interface.

mod common;

use common::{assert_close, devices, mistake, normal};
use flashcore_api::{DType, Device, Graph, GroupedInputs, GroupedMatmul, Matmul, Mistake, Tensor};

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
