//! Attention as an inference engine uses it.

mod common;

use common::{assert_close, devices, mistake, normal, table};
use flashcore_api::{
    Alignment, Attention, AttentionInputs, CacheUpdate, DType, Device, Graph, Layout, Mistake, Tensor, View, merge,
};

#[test]
fn a_small_case_gives_what_is_worked_out_by_hand() {
    for device in devices() {
        let tensor = |values: &[f32]| Tensor::from_f32(&device, DType::F16, values, &[1, 1, 2, 1]).unwrap();
        let result = Attention::new()
            .causal()
            .scale(3_f32.ln())
            .run(&device, (&tensor(&[5.0, 1.0]), &tensor(&[0.0, 1.0]), &tensor(&[4.0, 8.0])))
            .unwrap();
        assert_close(&result.out.to_f32().unwrap(), &[4.0, 7.0]);
        assert_close(&result.lse.to_f32().unwrap(), &[0.0, 4_f32.ln()]);
    }
}

#[test]
fn wrong_arguments_give_typed_errors() {
    let (device, gpu) = (Device::cpu(), devices().pop().unwrap());
    let (x, attention) = (normal(&device, 1, &[1, 2, 4, 8]), Attention::new());
    let other = |shape: &[usize]| normal(&device, 1, shape);
    let error = attention.run(&device, (&x, &other(&[1, 2, 4, 16]), &x)).unwrap_err();
    assert_eq!(error.to_string(), "k: expected the head size of the queries, 8, got 16");
    assert_eq!(mistake(attention.run(&device, (&other(&[2, 4, 8]), &x, &x))), (Mistake::Shape, "q"));
    assert_eq!(
        mistake(attention.run(&device, (&x, &x, &Tensor::zeros(&device, DType::BF16, x.shape()).unwrap()))),
        (Mistake::DType, "v")
    );
    assert_eq!(mistake(attention.run(&gpu, (&x, &x, &x))), (Mistake::Device, "q"));
    assert_eq!(
        mistake(attention.clone().causal().run(&device, (&other(&[1, 2, 3, 8]), &x, &x))),
        (Mistake::Value, "alignment")
    );
    assert_eq!(mistake(attention.clone().kernel("none").run(&device, (&x, &x, &x))), (Mistake::Value, "kernel"));
    let endless = x.view().with_strides(&[1, 2, 1 << 40, 8], &[0, 8, 0, 1]).unwrap();
    assert_eq!(mistake(attention.plan(&device, (&x, endless, endless))), (Mistake::Shape, "k"));

    let (plan, stream, mut out) =
        (attention.plan(&device, (&x, &x, &x)).unwrap(), device.default_stream(), other(&[1, 2, 4, 8]));
    let longer = other(&[1, 2, 5, 8]);
    assert_eq!(mistake(plan.run(&stream, (&x, &longer, &longer), &mut out, None)), (Mistake::Shape, "k"));
    assert_eq!(mistake(plan.run(&stream, (&x, &x, &x), &mut other(&[1, 2, 3, 8]), None)), (Mistake::Shape, "out"));
    assert_eq!(mistake(plan.run(&gpu.default_stream(), (&x, &x, &x), &mut out, None)), (Mistake::Device, "stream"));
    assert!(plan.explain().contains(plan.kernel()) && plan.explain().contains("cost model"));
}

#[test]
fn one_plan_and_one_graph_serve_a_generation_into_a_paged_cache() {
    let (cpu, steps) = (Device::cpu(), 19);
    let attention = Attention::new().layout(Layout::Bshd).causal().align(Alignment::BottomRight);
    let shapes = [[1, steps, 4, 64], [1, steps, 2, 64], [1, steps, 2, 64]];
    let history = [0, 1, 2].map(|at| normal(&cpu, at as u64, &shapes[at]));
    let wanted = attention.run(&cpu, (&history[0], &history[1], &history[2])).unwrap().out.to_f32().unwrap();
    for device in devices() {
        let [mut k, mut v] =
            [(); 2].map(|()| Tensor::from_f32(&device, DType::F16, &[f32::NAN; 4 * 8 * 128], &[4, 8, 2, 64]).unwrap());
        let [q, new_k, new_v] = [0, 1, 2].map(|at| normal(&device, at as u64, &shapes[at]));
        let (pages, stream) = (table(&device, &[3, 0, 2, -1], &[1, 4]), device.new_stream().unwrap());
        let lengths = table(&device, &Vec::from_iter(1..=steps as i32), &[steps]);
        fn token(all: &Tensor, step: usize) -> View<'_> {
            all.view().narrow(all.shape().len() / 3, step..step + 1).unwrap()
        }
        let plan = attention
            .plan(&device, AttentionInputs::new(token(&q, 0), &k, &v).kv_lens(token(&lengths, 0)).page_table(&pages))
            .unwrap();
        let mut out = Tensor::zeros(&device, DType::F16, &shapes[0]).unwrap();
        let mut generate = || {
            (0..steps).try_for_each(|step| {
                let (new, length) = ((token(&new_k, step), token(&new_v, step)), token(&lengths, step));
                plan.append(&stream, CacheUpdate::new(new, (&mut k, &mut v), length).page_table(&pages))?;
                let inputs = AttentionInputs::new(token(&q, step), &k, &v).kv_lens(length).page_table(&pages);
                plan.run(&stream, inputs, out.view_mut().narrow(1, step..step + 1)?, None)
            })
        };
        if device.is_cuda() {
            let graph = Graph::capture(&stream, generate).unwrap();
            assert_eq!(out.to_f32().unwrap()[0], 0.0, "capturing ran a kernel");
            (0..2).for_each(|_| graph.launch(&stream).unwrap());
        } else {
            generate().unwrap();
        }
        plan.check().unwrap();
        assert_close(&out.to_f32().unwrap(), &wanted);
    }
}

#[test]
fn merged_parts_equal_the_whole_and_empty_parts_stay_empty() {
    for device in devices() {
        let (q, k, v) = (
            normal(&device, 1, &[1, 2, 5, 64]),
            normal(&device, 2, &[1, 2, 40, 64]),
            normal(&device, 3, &[1, 2, 40, 64]),
        );
        let over = |keys: std::ops::Range<usize>| {
            Attention::new()
                .run(&device, (&q, k.view().narrow(2, keys.clone()).unwrap(), v.view().narrow(2, keys).unwrap()))
                .unwrap()
        };
        for (middle, end) in [(13, 40), (0, 40), (0, 0)] {
            let (first, second, whole, mut merged) = (over(0..middle), over(middle..end), over(0..end), over(0..1));
            let parts = [&first, &second].map(|part| (part.out.view(), part.lse.view()));
            merge(&device.default_stream(), parts[0], parts[1], (merged.out.view_mut(), merged.lse.view_mut()))
                .unwrap();
            assert_close(&merged.out.to_f32().unwrap(), &whole.out.to_f32().unwrap());
            assert_close(&merged.lse.to_f32().unwrap(), &whole.lse.to_f32().unwrap());
            assert!(end > 0 || merged.lse.to_f32().unwrap() == [f32::NEG_INFINITY; 10]);
        }
    }
}

#[test]
fn bits_repeat_and_can_be_independent_of_the_batch() {
    for device in devices() {
        let (q, k, v) = (
            normal(&device, 1, &[9, 4, 1, 64]),
            normal(&device, 2, &[9, 1, 1100, 64]),
            normal(&device, 3, &[9, 1, 1100, 64]),
        );
        let first_of = |attention: &Attention, count: usize| {
            let [q, k, v] = [&q, &k, &v].map(|tensor| tensor.view().narrow(0, 0..count).unwrap());
            let result = attention.run(&device, (q, k, v)).unwrap();
            (result.out.to_bytes().unwrap()[..512].to_vec(), result.lse.to_bytes().unwrap()[..16].to_vec())
        };
        assert_eq!(first_of(&Attention::new(), 1), first_of(&Attention::new(), 1));
        assert_eq!(first_of(&Attention::new().batch_invariant(), 1), first_of(&Attention::new().batch_invariant(), 9));
    }
}

#[test]
fn a_callers_workspace_is_used_and_checked() {
    for device in &devices()[1..] {
        let (q, cache, stream) =
            (normal(device, 1, &[1, 1, 1, 64]), normal(device, 2, &[1, 1, 8192, 64]), device.new_stream().unwrap());
        let (inputs, attention) = ((&q, &cache, &cache), Attention::new());
        let plan = attention.plan(device, inputs).unwrap();
        let room = |bytes| Tensor::zeros(device, DType::Bool, &[bytes]).unwrap();
        let (mut workspace, mut out) = (room(plan.workspace_bytes()), plan.new_output(inputs).unwrap().out);
        plan.run_in(&stream, &mut workspace, inputs, &mut out, None).unwrap();
        assert!(workspace.to_bytes().unwrap().iter().any(|&byte| byte != 0));
        assert_close(&out.to_f32().unwrap(), &attention.run(device, inputs).unwrap().out.to_f32().unwrap());
        assert_eq!(
            mistake(plan.run_in(&stream, &mut room(plan.workspace_bytes() - 1), inputs, &mut out, None)),
            (Mistake::Shape, "workspace")
        );
    }
}

#[test]
fn offsets_past_two_to_the_31_work() {
    let far = (1 << 31) + 64;
    for device in devices().into_iter().filter(|device| device.cuda_ordinal().is_none_or(|ordinal| ordinal == 0)) {
        let (x, mut huge) =
            (normal(&device, 1, &[2, 1, 8, 64]), Tensor::for_output(&device, DType::F16, &[far + 512]).unwrap());
        let (shape, strides, attention) = ([2, 1, 8, 64], [far, 512, 64, 1], Attention::new());
        let plan = attention.plan(&device, (&x, &x, &x)).unwrap();
        plan.run(&device.default_stream(), (&x, &x, &x), huge.view_mut().with_strides(&shape, &strides).unwrap(), None)
            .unwrap();
        let (apart, together) =
            (huge.view().with_strides(&shape, &strides).unwrap(), attention.run(&device, (&x, &x, &x)).unwrap().out);
        let results =
            [apart, together.view()].map(|y| attention.run(&device, (y, y, y)).unwrap().out.to_f32().unwrap());
        assert_eq!(results[0], results[1]);
    }
}

#[test]
fn no_cpu_kernel_loses_tiny_bf16_values() {
    let (cpu, power) = (Device::cpu(), |exponent: i32| 2_f64.powi(exponent) as f32);
    let tensor = |values: &[f32]| Tensor::from_f32(&cpu, DType::BF16, values, &[1, 1, values.len(), 1]).unwrap();
    // The first key's score is 256, so the output is its value.
    for (query, key) in [(-130, 120), (120, -130)] {
        let (q, k, v) = (tensor(&[power(query); 20]), tensor(&[power(key), 0.0]), tensor(&[power(-130), 0.0]));
        let attention = || Attention::new().scale(power(18));
        for kernel in attention().kernels(&cpu, (&q, &k, &v)).unwrap() {
            let out = attention().kernel(&kernel).run(&cpu, (&q, &k, &v)).unwrap().out.to_f32().unwrap();
            assert_eq!(out, [power(-130); 20], "{kernel}");
        }
    }
}
