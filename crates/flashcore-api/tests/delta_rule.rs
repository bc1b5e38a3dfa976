//! The delta rule's builder and plans. The kernels' own tests hold the numbers to the f64 recurrence.

mod common;

use std::time::Duration;

use common::{assert_close, devices, mistake, normal, table};
use flashcore_api::{
    DType, DeltaBackwardInputs, DeltaInputs, DeltaRule, Device, Graph, Mistake, PlanCache, Result, Tensor, Tuner,
};

const HEADS: usize = 2;
const SIZE: usize = 64;

/// `q`, `k`, `v`, `g` and `beta`.
fn tokens(device: &Device, batch: usize, count: usize) -> [Tensor; 5] {
    let rows = |seed| normal(device, seed, &[batch, count, HEADS, SIZE]);
    let gate =
        |value: f32| Tensor::from_slice(device, &vec![value; batch * count * HEADS], &[batch, count, HEADS]).unwrap();
    [rows(1), rows(2), rows(3), gate(-0.1), gate(0.5)]
}

fn inputs_of([q, k, v, g, beta]: &[Tensor; 5]) -> DeltaInputs<'_> {
    DeltaInputs::new(q, k, v, g, beta)
}

#[test]
fn one_captured_graph_decodes_in_whichever_slots_it_is_given() -> Result<()> {
    for device in &devices()[1..] {
        let rule = DeltaRule::new().l2_norm();
        let step = tokens(device, 1, 1);
        let once = rule.run(device, inputs_of(&step))?.final_state;
        let twice = rule.run(device, inputs_of(&step).initial_state(&once))?;

        let stream = device.new_stream()?;
        let mut slots = table(device, &[0], &[1]);
        let mut pool = Tensor::zeros(device, DType::F32, &[3, HEADS, SIZE, SIZE])?;
        let mut out = Tensor::zeros(device, DType::F16, step[2].shape())?;
        let inputs = inputs_of(&step).state_indices(&slots);
        let plan = rule.plan(device, inputs)?;
        let graph = Graph::capture(&stream, || plan.run(&stream, inputs, &mut out, Some(pool.view_mut())))?;
        for slot in [2, 0, -1, 2] {
            slots.write(&stream, &[slot])?;
            graph.launch(&stream)?;
        }
        plan.check()?;
        let expected = [once.to_f32()?, vec![0.0; HEADS * SIZE * SIZE], twice.final_state.to_f32()?];
        assert_close(&pool.to_f32()?, &expected.concat());
        assert_close(&out.to_f32()?, &twice.out.to_f32()?);

        slots.write(&stream, &[3])?;
        graph.launch(&stream)?;
        assert_eq!(mistake(plan.check()), (Mistake::Index, "state_indices"));
    }
    Ok(())
}

#[test]
fn plans_serve_smaller_calls_and_refuse_larger_ones() -> Result<()> {
    let device = Device::cpu();
    let stream = device.default_stream();
    let rule = DeltaRule::new().l2_norm();
    let [small, planned, large] = [20, 40, 41].map(|count| tokens(&device, 2, count));
    let plan = rule.plan(&device, inputs_of(&planned))?;
    let mut output = plan.new_output(inputs_of(&small))?;
    plan.run(&stream, inputs_of(&small), &mut output.out, None)?;
    assert_eq!(output.out.to_f32()?, rule.run(&device, inputs_of(&small))?.out.to_f32()?);
    assert_eq!(mistake(plan.new_output(inputs_of(&large))), (Mistake::Shape, "q"));

    let [small, planned] = [&small, &planned].map(|tensors| DeltaBackwardInputs::new(inputs_of(tensors), &tensors[0]));
    let plan = rule.plan_backward(&device, planned)?;
    let mut gradients = plan.new_gradients(small)?;
    plan.run(&stream, small, &mut gradients)?;
    assert_eq!(gradients.d_g.to_f32()?, rule.backward(&device, small)?.d_g.to_f32()?);
    Ok(())
}

#[test]
fn a_pool_is_never_made_up() {
    let device = Device::cpu();
    let step = tokens(&device, 1, 1);
    let slots = table(&device, &[0], &[1]);
    let inputs = inputs_of(&step).state_indices(&slots);
    let rule = DeltaRule::new();
    let mut out = Tensor::zeros(&device, DType::F16, step[2].shape()).unwrap();
    assert_eq!(mistake(rule.run(&device, inputs)).1, "state_indices");
    assert_eq!(mistake(rule.backward(&device, DeltaBackwardInputs::new(inputs, &step[2]))).1, "state_indices");
    assert_eq!(
        mistake(PlanCache::new().delta_rule(&rule, &device.default_stream(), inputs, &mut out, None)).1,
        "state"
    );
}

#[test]
fn the_tuner_accepts_the_tuned_kernels_of_both_passes() -> Result<()> {
    let device = Device::cpu();
    let prompt = tokens(&device, 1, 19);
    let slots = table(&device, &[7], &[1]);
    let rule = DeltaRule::new().l2_norm();
    let tuner = || Tuner::within(Duration::from_millis(10));
    let forward = rule.tune(&device, inputs_of(&prompt).state_indices(&slots), tuner())?;
    let backward = rule.tune_backward(&device, DeltaBackwardInputs::new(inputs_of(&prompt), &prompt[0]), tuner())?;
    for report in [forward, backward] {
        assert!(
            report.kernel.contains("delta") && report.trials.iter().all(|trial| trial.outcome.is_ok()),
            "{report:?}"
        );
    }
    Ok(())
}
