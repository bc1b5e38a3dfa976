//! Gradients and dropout through the public interface.

mod common;

use std::collections::BTreeMap;

use common::{assert_close, devices, mistake, normal, table};
use flashcore_api::{
    Alignment, Attention, AttentionInputs, BackwardInputs, DType, Device, Gradients, GradientsMut, Graph, Mistake,
    PlanCache, Tensor,
};
use flashcore_runtime::sample;

fn values(gradients: &Gradients) -> [Vec<f32>; 3] {
    [&gradients.d_q, &gradients.d_k, &gradients.d_v].map(|gradient| gradient.to_f32().unwrap())
}

/// Both passes.
fn differentiate(attention: &Attention, device: &Device, inputs: AttentionInputs, d_out: &Tensor) -> Gradients {
    let result = attention.run(device, inputs).unwrap();
    attention.backward(device, BackwardInputs::new(inputs, &result.out, &result.lse, d_out)).unwrap()
}

/// This ties the backward pass's formulas to the forward pass. Everything else is held against those formulas.
#[test]
fn each_gradient_is_the_slope_of_the_forward_pass() {
    const STEP: f32 = 1e-2;
    let cpu = Device::cpu();
    let shapes: [(&str, &[usize]); 7] = [
        ("q", &[2, 4, 5, 8]),
        ("k", &[2, 2, 7, 8]),
        ("v", &[2, 2, 7, 6]),
        ("mask", &[4, 1, 7]),
        ("sinks", &[4]),
        ("d_out", &[2, 4, 5, 6]),
        ("d_lse", &[2, 4, 5]),
    ];
    let draw = |seed: u64, shape: &[usize]| sample::normal(seed, shape.iter().product(), DType::F32);
    let direction = |shape| draw(100, shape);
    // All tensors, with one moved along a fixed direction.
    let moved = |which: &str, by: f32| -> BTreeMap<&str, Tensor> {
        let tensor = |(&(name, shape), seed): (&(&'static str, &[usize]), u64)| {
            let step = if name == which { by } else { 0.0 };
            let values: Vec<f32> =
                draw(seed, shape).iter().zip(draw(100, shape)).map(|(x, dx)| x + step * dx).collect();
            (name, Tensor::from_slice(&cpu, &values, shape).unwrap())
        };
        shapes.iter().zip(0..).map(tensor).collect()
    };
    let seed = table(&cpu, &[5, 6], &[2]);
    let slopes = Tensor::from_slice(&cpu, &[0.1_f32, 0.2, 0.3, 0.4], &[4]).unwrap();
    fn inputs<'a>(tensors: &'a BTreeMap<&str, Tensor>, seed: &'a Tensor, slopes: &'a Tensor) -> AttentionInputs<'a> {
        let plain = AttentionInputs::new(&tensors["q"], &tensors["k"], &tensors["v"]);
        plain.mask(&tensors["mask"]).sinks(&tensors["sinks"]).alibi_slopes(slopes).dropout_seed(seed)
    }
    let attention = Attention::new().causal().align(Alignment::BottomRight).scale(-0.5).softcap(3.0).dropout(0.25);
    let dot = |a: &Tensor, b: &[f32]| a.to_f32().unwrap().iter().zip(b).map(|(&a, &b)| f64::from(a * b)).sum::<f64>();
    let loss = |tensors: BTreeMap<&str, Tensor>| {
        let result = attention.run(&cpu, inputs(&tensors, &seed, &slopes)).unwrap();
        dot(&result.out, &tensors["d_out"].to_f32().unwrap()) + dot(&result.lse, &tensors["d_lse"].to_f32().unwrap())
    };

    let tensors = moved("none", 0.0);
    let result = attention.run(&cpu, inputs(&tensors, &seed, &slopes)).unwrap();
    let backward = BackwardInputs::new(inputs(&tensors, &seed, &slopes), &result.out, &result.lse, &tensors["d_out"]);
    let gradients = attention.backward(&cpu, backward.d_lse(&tensors["d_lse"]).mask_gradient()).unwrap();
    let Gradients { d_q, d_k, d_v, d_mask, d_sinks, .. } = gradients;
    for ((name, shape), gradient) in shapes.into_iter().zip([d_q, d_k, d_v, d_mask.unwrap(), d_sinks.unwrap()]) {
        let slope = (loss(moved(name, STEP)) - loss(moved(name, -STEP))) / f64::from(2.0 * STEP);
        let got = dot(&gradient, &direction(shape));
        assert!(slope.abs() > 0.1 && (got - slope).abs() < 5e-3, "{name}: {got} against {slope}");
    }
}

#[test]
fn every_device_and_kernel_drops_the_same_weights() {
    const KEYS: usize = 64;
    let identity: Vec<f32> = (0..2 * KEYS * KEYS).map(|at| f32::from(at / KEYS % KEYS == at % KEYS)).collect();
    let mut patterns = Vec::new();
    for device in devices() {
        let q = normal(&device, 1, &[2, 2, 70, 64]);
        let k = normal(&device, 2, &[2, 1, KEYS, 64]);
        let v = Tensor::from_f32(&device, DType::F16, &identity, &[2, 1, KEYS, KEYS]).unwrap();
        let seed = table(&device, &[-7, 1], &[2]);
        for attention in [Attention::new(), Attention::new().kernel("portable")] {
            let result = attention.dropout(0.3).run(&device, AttentionInputs::new(&q, &k, &v).dropout_seed(&seed));
            patterns
                .push(Vec::from_iter(result.unwrap().out.to_f32().unwrap().into_iter().map(|weight| weight == 0.0)));
        }
    }
    assert!(patterns.iter().all(|pattern| *pattern == patterns[0]));
    let share = patterns[0].iter().filter(|&&is_dropped| is_dropped).count() as f64 / patterns[0].len() as f64;
    assert!((share - 0.3).abs() < 0.015, "{share}");
}

#[test]
fn a_graph_of_both_passes_follows_its_seed_and_repeats_its_bits() {
    let device = devices().remove(1);
    let stream = device.new_stream().unwrap();
    let x = normal(&device, 1, &[1, 2, 300, 64]);
    let mut seed = table(&device, &[0, 0], &[2]);
    let attention = Attention::new().causal().dropout(0.5);
    let inputs = AttentionInputs::new(&x, &x, &x).dropout_seed(&seed);
    let forward = attention.plan(&device, inputs).unwrap();
    let mut result = forward.new_output(inputs).unwrap();
    let backward = attention.plan_backward(&device, BackwardInputs::new(inputs, &result.out, &result.lse, &x)).unwrap();
    let mut gradients = backward.new_gradients(BackwardInputs::new(inputs, &result.out, &result.lse, &x)).unwrap();
    let graph = Graph::capture(&stream, || {
        forward.run(&stream, inputs, &mut result.out, Some(result.lse.view_mut()))?;
        backward.run(&stream, BackwardInputs::new(inputs, &result.out, &result.lse, &x), &mut gradients)
    });
    let graph = graph.unwrap();
    let replays = [[1, 2], [3, 4], [1, 2]].map(|words: [i32; 2]| {
        seed.write(&stream, &words).unwrap();
        graph.launch(&stream).unwrap();
        values(&gradients)
    });
    assert!(replays[0] != replays[1] && replays[0] == replays[2]);
    let inputs = AttentionInputs::new(&x, &x, &x).dropout_seed(&seed);
    backward.run(&stream, BackwardInputs::new(inputs, &result.out, &result.lse, &x), &mut gradients).unwrap();
    assert!(values(&gradients) == replays[2]);
}

#[test]
fn shares_of_the_keys_add_up_as_ring_attention_needs() {
    for device in &devices()[..2] {
        let [q, k, v, d_out] = [1, 2, 3, 4].map(|seed| normal(device, seed, &[1, 2, 160, 64]));
        let attention = Attention::new();
        let whole = attention.run(device, (&q, &k, &v)).unwrap();
        let share = |keys: std::ops::Range<usize>| {
            let [k, v] = [&k, &v].map(|tensor| tensor.view().narrow(2, keys.clone()).unwrap());
            attention.backward(device, BackwardInputs::new((&q, k, v), &whole.out, &whole.lse, &d_out)).unwrap()
        };
        let [all, first, second] = [0..160, 0..100, 100..160].map(|keys| values(&share(keys)));
        assert_close(&Vec::from_iter(first[0].iter().zip(&second[0]).map(|(a, b)| a + b)), &all[0]);
        assert_close(&first[1][..100 * 64], &all[1][..100 * 64]);
        assert_close(&second[2][..60 * 64], &all[2][100 * 64..160 * 64]);
    }
}

#[test]
fn a_plan_and_a_cache_serve_smaller_calls_in_the_callers_workspace() {
    for device in &devices()[..2] {
        let stream = device.default_stream();
        let attention = Attention::new().causal();
        let largest = normal(device, 1, &[2, 2, 300, 64]);
        let lse = Tensor::zeros(device, DType::F32, &[2, 2, 300]).unwrap();
        let plan = attention
            .plan_backward(device, BackwardInputs::new((&largest, &largest, &largest), &largest, &lse, &largest));
        let plan = plan.unwrap();

        let x = normal(device, 2, &[1, 2, 140, 64]);
        let wanted = values(&differentiate(&attention, device, (&x, &x, &x).into(), &x));
        let result = attention.run(device, (&x, &x, &x)).unwrap();
        let inputs = BackwardInputs::new((&x, &x, &x), &result.out, &result.lse, &x);
        let mut workspace = Tensor::zeros(device, DType::Bool, &[plan.workspace_bytes()]).unwrap();
        let [mut planned, mut cached] = [(); 2].map(|()| plan.new_gradients(inputs).unwrap());
        plan.run_in(&stream, &mut workspace, inputs, &mut planned).unwrap();
        let whole = workspace.view_mut();
        let lend = |bytes: usize| whole.narrow(0, 0..bytes);
        PlanCache::new().attention_backward(&attention, &stream, inputs, &mut cached, lend).unwrap();
        for gradients in [planned, cached] {
            assert_close(&values(&gradients).concat(), &wanted.concat());
        }
    }
}

#[test]
fn offsets_that_overlap_are_reported_and_nothing_waits_for_ever() {
    for device in devices() {
        let x = normal(&device, 1, &[300, 1, 64]);
        let lse = Tensor::from_slice(&device, &[20.0_f32; 300], &[300, 1]).unwrap();
        let starts = table(&device, &[0, 300, 0, 300, 10, 290], &[6]);
        let inputs = AttentionInputs::new(&x, &x, &x).cu_seqlens_q(&starts).cu_seqlens_k(&starts);
        let outcome = Attention::new().backward(&device, BackwardInputs::new(inputs, &x, &lse, &x));
        assert_eq!(mistake(outcome).0, Mistake::Index);
    }
}

#[test]
fn mistakes_name_their_argument() {
    let cpu = Device::cpu();
    let x = normal(&cpu, 1, &[1, 2, 8, 16]);
    let short = normal(&cpu, 1, &[1, 2, 7, 16]);
    let lse = Tensor::zeros(&cpu, DType::F32, &[1, 2, 8]).unwrap();
    let boolean = Tensor::zeros(&cpu, DType::Bool, &[8, 8]).unwrap();
    let plain = AttentionInputs::new(&x, &x, &x);
    let attention = Attention::new();
    let backward = |inputs: BackwardInputs| mistake(attention.backward(&cpu, inputs));
    let of = |inputs| BackwardInputs::new(inputs, &x, &lse, &x);

    assert_eq!(backward(BackwardInputs::new(plain, &x, &lse, &short)), (Mistake::Shape, "d_out"));
    assert_eq!(backward(BackwardInputs::new(plain, &short, &lse, &x)), (Mistake::Shape, "out"));
    assert_eq!(backward(of(plain).d_lse(&x)), (Mistake::DType, "d_lse"));
    assert_eq!(backward(of(plain).mask_gradient()), (Mistake::Value, "mask"));
    assert_eq!(backward(of(plain.mask(&boolean)).mask_gradient()), (Mistake::DType, "mask"));
    let [lengths, pages] = [table(&cpu, &[2], &[1]), table(&cpu, &[0], &[1, 1])];
    let cache = normal(&cpu, 1, &[1, 4, 2, 16]);
    let paged = AttentionInputs::new(&x, &cache, &cache).kv_lens(&lengths).page_table(&pages);
    assert_eq!(backward(of(paged)), (Mistake::Value, "page_table"));

    let plan = attention.plan_backward(&cpu, of(plain)).unwrap();
    let Gradients { mut d_q, mut d_k, mut d_v, .. } = plan.new_gradients(of(plain)).unwrap();
    let mut other = Tensor::zeros(&cpu, DType::F32, &[2]).unwrap();
    let run = |gradients: GradientsMut| mistake(plan.run(&cpu.default_stream(), of(plain), gradients));
    assert_eq!(run(GradientsMut::new(&mut d_q, &mut other, &mut d_v)), (Mistake::DType, "d_k"));
    assert_eq!(run(GradientsMut::new(&mut d_q, &mut d_k, &mut d_v).d_sinks(&mut other)), (Mistake::Value, "d_sinks"));

    assert_eq!(mistake(Attention::new().dropout(0.1).run(&cpu, plain)), (Mistake::Value, "dropout_seed"));
    assert_eq!(
        mistake(Attention::new().dropout(0.1).run(&cpu, plain.dropout_seed(&lengths))),
        (Mistake::Shape, "dropout_seed")
    );
    for probability in [-0.1, 1.5, f32::NAN] {
        assert_eq!(mistake(Attention::new().dropout(probability).run(&cpu, plain)), (Mistake::Value, "dropout"));
    }
}
