//! The gated delta rule: random shapes, strides and features of both passes against the f64 recurrence, on every device.
//!
//! The expected values come from the CPU's portable kernel, which is that recurrence, on the same values in f32.

use std::collections::BTreeMap;

use fastrand::Rng;
use flashcore_kernels::delta::{
    BackwardCall, Call, DeltaBackwardInputs, DeltaGradientsMut, DeltaInputs, Deviation, Options, StateLayout,
    error_bound,
};
use flashcore_runtime::sample::normal;
use flashcore_runtime::testing::{Strided, pick, run, seeds};
use flashcore_runtime::{
    Candidate, DType, Device, Error, Float, Hardware, Operation, PORTABLE, Result, Scope, Tensor, View,
};

const GRADIENTS: [&str; 6] = ["d_q", "d_k", "d_v", "d_g", "d_beta", "d_initial_state"];

fn one_of<T: Copy>(random: &mut Rng, items: &[T]) -> T {
    items[random.usize(..items.len())]
}

/// A tensor of a scenario, as the kernel under test gets it and as the reference does.
#[derive(Clone)]
struct Data {
    tested: Strided,
    exact: Strided,
    dtype: DType,
}

#[derive(Clone, Copy, PartialEq)]
enum Side {
    Tested,
    Exact,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Pass {
    Forward,
    Backward,
}

#[derive(Clone)]
struct Scenario {
    options: Options,
    /// Inputs by their names, and outputs with what they hold before the run.
    tensors: BTreeMap<&'static str, Data>,
    pass: Pass,
}

impl Scenario {
    fn set(&mut self, name: &'static str, dtype: DType, shape: &[usize], values: &[f32]) {
        let exact = Strided::plain(if dtype == DType::I32 { dtype } else { DType::F32 }, shape, values);
        self.tensors.insert(name, Data { tested: Strided::plain(dtype, shape, values), exact, dtype });
    }

    fn set_table(&mut self, name: &'static str, shape: &[usize], entries: &[i32]) {
        self.set(name, DType::I32, shape, &entries.iter().map(|&entry| entry as f32).collect::<Vec<_>>());
    }

    /// Rounds `values`, and gives some tensors odd strides if `is_strided`.
    fn set_rows(
        &mut self,
        random: &mut Rng,
        is_strided: bool,
        tensor: (&'static str, DType, &[usize]),
        values: Vec<f32>,
    ) {
        let (name, dtype, shape) = tensor;
        let values: Vec<f32> = values.into_iter().map(|value| Float::of(dtype).unwrap().round(value)).collect();
        self.set(name, dtype, shape, &values);
        if is_strided {
            self.tensors.get_mut(name).unwrap().tested = Strided::random(random, dtype, shape, &values);
        }
    }

    fn draw(seed: u64, pass: Pass, device: &Device) -> Self {
        let random = &mut Rng::with_seed(seed);
        let dtype = one_of(random, &[DType::BF16, DType::BF16, DType::F16, DType::F32]);
        let is_odd = random.u32(..4) == 0;
        let sizes: &[usize] = if is_odd { &[5, 8, 20, 24, 33, 72] } else { &[32, 32, 48, 64, 64, 96, 128] };
        let [key_dim, value_dim] = [(); 2].map(|()| one_of(random, sizes));
        let key_heads = one_of(random, &[1, 1, 2]);
        let heads = key_heads * one_of(random, &[1, 1, 2, 3]);
        let has_pool = pass == Pass::Forward && random.u32(..3) == 0;
        let has_drafts = has_pool && random.bool();
        let longest = if has_drafts { 4 } else { one_of(random, &[1, 3, 17, 64, 70, 70, 150, 290]) };
        let sequences = if longest > 100 { random.usize(1..3) } else { random.usize(1..5) };

        let state_layout = one_of(random, &[StateLayout::KeyFirst, StateLayout::KeyFirst, StateLayout::ValueFirst]);
        let options = Options { scale: random.bool().then_some(-0.3), l2_norm: random.u32(..4) > 0, state_layout };
        let mut scenario = Self { options, tensors: BTreeMap::new(), pass };
        let [mut batch, mut tokens] = [sequences, longest];
        if random.u32(..3) == 0 {
            let mut offsets = vec![one_of(random, &[0, 0, 2])];
            for sequence in 0..sequences {
                let length =
                    if sequence == sequences / 2 { longest } else { random.usize(..=longest) * random.usize(..2) };
                offsets.push(offsets[sequence] + length as i32);
            }
            [batch, tokens] = [1, offsets[sequences] as usize + one_of(random, &[0, 0, 3])];
            scenario.set_table("cu_seqlens", &[sequences + 1], &offsets);
        }

        let key_shape = [batch, tokens, key_heads, key_dim];
        let value_shape = [batch, tokens, heads, value_dim];
        let g_shape = &[batch, tokens, heads, key_dim][..random.usize(3..=4)];
        let [g_type, beta_type] = [(); 2].map(|()| one_of(random, &[DType::F32, DType::F32, dtype]));
        let inputs: [(_, _, &[usize]); 5] = [
            ("q", dtype, &key_shape),
            ("k", dtype, &key_shape),
            ("v", dtype, &value_shape),
            ("g", g_type, g_shape),
            ("beta", beta_type, &g_shape[..3]),
        ];
        let is_strided = random.u32(..3) == 0;
        let steepest = one_of(random, &[0.0, 0.05, 0.05, 1.0, 1.0, 20.0, 200.0]);
        let most_beta = one_of(random, &[1.0, 2.0]);
        let key_size = if options.l2_norm { 1.0 } else { 0.6 / (key_dim as f32).sqrt() };
        for tensor @ (name, _, shape) in inputs {
            let mut values = normal(random.u64(..), shape.iter().product(), DType::F32);
            for value in &mut values {
                *value = match name {
                    "k" => *value * key_size,
                    // Mild decays lie between steep ones, so that errors in the steep ones' sums would show.
                    "g" => -steepest * random.f32().powi(4),
                    "beta" => most_beta * random.f32(),
                    _ => *value,
                };
            }
            scenario.set_rows(random, is_strided, tensor, values);
        }

        // A GPU wants outputs that are as well aligned as its inputs.
        let has_strided_outputs = is_strided && !device.is_cuda();
        let mut add_output = |random: &mut Rng, tensor: (&'static str, DType, &[usize])| {
            scenario.set_rows(random, has_strided_outputs, tensor, vec![f32::NAN; tensor.2.iter().product()]);
        };
        if pass == Pass::Forward {
            add_output(random, ("out", dtype, &value_shape));
        } else {
            for (name, (_, dtype, shape)) in GRADIENTS.into_iter().zip(inputs) {
                add_output(random, (name, dtype, shape));
            }
            let d_out = normal(random.u64(..), value_shape.iter().product(), dtype);
            scenario.set_rows(random, is_strided, ("d_out", dtype, &value_shape), d_out);
        }

        let slots =
            if has_pool { scenario.draw_slots(random, sequences, has_drafts.then_some(longest)) } else { sequences };
        let state_shape = match state_layout {
            StateLayout::KeyFirst => [slots, heads, key_dim, value_dim],
            StateLayout::ValueFirst => [slots, heads, value_dim, key_dim],
        };
        let states: &[&str] = match pass {
            Pass::Forward if has_pool => &["state"],
            Pass::Forward => &["initial_state", "state"],
            Pass::Backward => &["initial_state", "d_final_state", "d_initial_state"],
        };
        for name in states {
            if has_pool || random.u32(..4) > 0 {
                let values = normal(random.u64(..), state_shape.iter().product(), DType::F32);
                scenario.set(name, DType::F32, &state_shape, &values);
            }
        }
        scenario
    }

    /// Returns the size of the pool, which has a slot that no sequence uses.
    fn draw_slots(&mut self, random: &mut Rng, sequences: usize, drafts: Option<usize>) -> usize {
        let count = sequences * drafts.unwrap_or(1);
        let mut slots: Vec<i32> = (0..=count as i32).collect();
        random.shuffle(&mut slots);
        if count > 1 {
            slots[random.usize(..=count)] = -1;
        }
        let shape: Vec<usize> = [sequences].into_iter().chain(drafts).collect();
        self.set_table("state_indices", &shape, &slots[..count]);
        if let Some(drafts) = drafts.filter(|_| random.u32(..4) > 0) {
            let counts: Vec<i32> = (0..sequences).map(|_| random.i32(1..=drafts as i32)).collect();
            self.set_table("accepted_tokens", &[sequences], &counts);
        }
        count + 1
    }

    fn layout(&self, side: Side, name: &str) -> Option<&Strided> {
        self.tensors.get(name).map(|data| if side == Side::Tested { &data.tested } else { &data.exact })
    }

    fn output_names(&self) -> impl Iterator<Item = &'static str> {
        let names: &[&str] = if self.pass == Pass::Forward { &["out", "state"] } else { &GRADIENTS };
        names.iter().copied().filter(|name| self.tensors.contains_key(name))
    }

    /// The outputs of each kernel that `choose` keeps, by the kernel's name.
    fn results(&self, side: Side, device: &Device, choose: Choose) -> Result<Vec<(String, Vec<Vec<f32>>)>> {
        let upload = |name| self.layout(side, name).unwrap().upload(device);
        let memory: BTreeMap<&str, Tensor> = self.tensors.keys().map(|&name| (name, upload(name))).collect();
        let view = |name: &str| self.layout(side, name).map(|layout| layout.view(&memory[name]));
        let inputs = inputs_of(view);
        let mut results = Vec::new();
        let mut record = |kernel: String, launch: &mut dyn FnMut(Vec<flashcore_runtime::ViewMut>) -> Result<()>| {
            let layouts: Vec<&Strided> = self.output_names().map(|name| self.layout(side, name).unwrap()).collect();
            let mut outputs: Vec<Tensor> = self.output_names().map(upload).collect();
            launch(layouts.iter().zip(&mut outputs).map(|(layout, memory)| layout.view_mut(memory)).collect())?;
            results.push((kernel, layouts.iter().zip(&outputs).map(|(layout, memory)| layout.read(memory)).collect()));
            Ok::<(), Error>(())
        };
        if self.pass == Pass::Forward {
            let call = Call::new(device, &self.options, &inputs)?;
            for candidate in choose.among(&call.problem, device)? {
                let mut candidate = Some(candidate);
                record(candidate.as_ref().unwrap().name.clone(), &mut |views| {
                    let mut views = views.into_iter();
                    let outputs = call.outputs(device, views.next().unwrap(), views.next())?;
                    // SAFETY: the candidate and the outputs are this call's, on this device.
                    unsafe { run(candidate.take().unwrap(), device, &call, &outputs) }
                })?;
            }
        } else {
            let mut inputs = DeltaBackwardInputs::new(inputs, view("d_out").unwrap());
            if let Some(gradient) = view("d_final_state") {
                inputs = inputs.d_final_state(gradient);
            }
            let call = BackwardCall::new(device, &self.options, &inputs)?;
            for candidate in choose.among(&call.problem, device)? {
                let mut candidate = Some(candidate);
                record(candidate.as_ref().unwrap().name.clone(), &mut |views| {
                    let mut views = views.into_iter();
                    let [d_q, d_k, d_v, d_g, d_beta] = std::array::from_fn(|_| views.next().unwrap());
                    let gradients = DeltaGradientsMut { d_q, d_k, d_v, d_g, d_beta, d_initial_state: views.next() };
                    // SAFETY: the candidate and the gradients are this call's, on this device.
                    unsafe { run(candidate.take().unwrap(), device, &call, &call.gradients(device, gradients)?) }
                })?;
            }
        }
        Ok(results)
    }

    fn check(&self, device: &Device, choose: Choose, label: &str) {
        let (_, expected) = self.results(Side::Exact, &Device::cpu(), Choose::Portable).unwrap().remove(0);
        let computed_in = if device.is_cuda() { Float::of(self.tensors["q"].dtype).unwrap() } else { Float::F32 };
        for (kernel, got) in self.results(Side::Tested, device, choose).unwrap() {
            for ((name, got), expected) in self.output_names().zip(got).zip(&expected) {
                let mut deviation = Deviation::default();
                deviation.add(Float::of(self.tensors[name].dtype).unwrap(), &got, expected.iter().map(|&x| x.into()));
                let share = deviation.share();
                let pass = self.pass;
                assert!(
                    share <= error_bound(computed_in),
                    "{label}, {pass:?}: {name} of {kernel} on {device} is {share:e} off"
                );
            }
        }
    }
}

fn inputs_of<'a>(view: impl Fn(&str) -> Option<View<'a>>) -> DeltaInputs<'a> {
    let [q, k, v, g, beta] = ["q", "k", "v", "g", "beta"].map(|name| view(name).unwrap());
    let mut inputs = DeltaInputs::new(q, k, v, g, beta);
    inputs = view("initial_state").map_or(inputs, |state| inputs.initial_state(state));
    inputs = view("cu_seqlens").map_or(inputs, |offsets| inputs.cu_seqlens(offsets));
    inputs = view("state_indices").map_or(inputs, |indices| inputs.state_indices(indices));
    view("accepted_tokens").map_or(inputs, |counts| inputs.accepted_tokens(counts))
}

#[derive(Clone, Copy)]
enum Choose {
    Portable,
    Default,
    /// All of a CPU's kernels, and one of a GPU's by this seed.
    Sample(u64),
}

impl Choose {
    fn among<'a, O: Operation>(self, problem: &'a O, device: &Device) -> Result<Vec<Candidate<'a, O>>> {
        let mut candidates = problem.ranked(Hardware::of(device), Scope::All)?;
        match self {
            Self::Portable => candidates.retain(|candidate| candidate.name == PORTABLE),
            Self::Default => candidates.truncate(1),
            Self::Sample(seed) => candidates = pick(&mut Rng::with_seed(seed), device, candidates),
        }
        Ok(candidates)
    }
}

fn check_seeds(devices: &[Device], pass: Pass, quick: u64) {
    for seed in seeds(quick) {
        let device = &devices[seed as usize % devices.len()];
        Scenario::draw(seed, pass, device).check(device, Choose::Sample(seed), &format!("seed {seed}"));
    }
}

/// With many threads, the kernels also split heads and sequences.
fn cpus() -> [Device; 2] {
    [1, 12].map(|threads| Device::cpu_with_threads(threads).unwrap())
}

fn gpus() -> Vec<Device> {
    flashcore_emulator::install();
    Device::all().split_off(1)
}

#[test]
fn cpu_kernels_match_the_recurrence() {
    check_seeds(&cpus(), Pass::Forward, 80);
}

#[test]
fn cpu_gradients_match_the_recurrence() {
    check_seeds(&cpus(), Pass::Backward, 40);
}

#[test]
fn gpu_kernels_match_the_recurrence() {
    check_seeds(&gpus(), Pass::Forward, 12);
}

#[test]
fn gpu_gradients_match_the_recurrence() {
    check_seeds(&gpus(), Pass::Backward, 6);
}

/// One packed row of `tokens` with one head of 32 × 32, in bf16.
fn plain(pass: Pass, tokens: usize, decay: impl Fn(usize) -> f32) -> Scenario {
    let mut scenario =
        Scenario { options: Options { l2_norm: true, ..Options::default() }, tensors: BTreeMap::new(), pass };
    for (seed, name) in (0..).zip(["q", "k", "v", "out", "d_out", "d_q", "d_k", "d_v"]) {
        scenario.set(name, DType::BF16, &[1, tokens, 1, 32], &normal(seed, tokens * 32, DType::BF16));
    }
    for name in ["beta", "d_beta", "d_g"] {
        scenario.set(name, DType::F32, &[1, tokens, 1], &vec![0.75; tokens]);
    }
    scenario.set("g", DType::F32, &[1, tokens, 1], &(0..tokens).map(decay).collect::<Vec<_>>());
    scenario
}

/// A running sum of these is infinite, or too coarse for the mild decays that follow.
fn check_resets(device: &Device) {
    for pass in [Pass::Forward, Pass::Backward] {
        let resets = [f32::NEG_INFINITY, -1e30, -3e4];
        let decay = |token: usize| if token % 23 == 5 { resets[token % 3] } else { -0.07 };
        plain(pass, 90, decay).check(device, Choose::Default, "resets");
    }
}

#[test]
fn cpu_kernels_take_a_decay_that_clears_the_state() {
    check_resets(&Device::cpu());
}

#[test]
fn gpu_kernels_take_a_decay_that_clears_the_state() {
    check_resets(&gpus()[0]);
}

#[test]
fn cpu_gradients_have_the_same_bits_on_any_number_of_threads() {
    let scenario = plain(Pass::Backward, 1100, |_| -0.01);
    let [one, many] = cpus().map(|cpu| scenario.results(Side::Tested, &cpu, Choose::Default).unwrap());
    assert!(one == many);
    scenario.check(&cpus()[0], Choose::Default, "a long sequence");
}

/// The argument that is blamed when two packed sequences of a pool of 5 slots have these tables.
fn culprit(device: &Device, offsets: [i32; 3], slots: [i32; 4], accepted: [i32; 2]) -> Option<&'static str> {
    let mut scenario = plain(Pass::Forward, 4, |_| -0.1);
    scenario.set("state", DType::F32, &[5, 1, 32, 32], &[0.5; 5 * 32 * 32]);
    scenario.set_table("cu_seqlens", &[3], &offsets);
    scenario.set_table("state_indices", &[2, 2], &slots);
    scenario.set_table("accepted_tokens", &[2], &accepted);
    match scenario.results(Side::Tested, device, Choose::Default) {
        Ok(_) => None,
        Err(Error::InvalidArgument { argument, .. }) => Some(argument),
        Err(error) => panic!("{error}"),
    }
}

fn check_faults(device: &Device) {
    assert_eq!(culprit(device, [0, 2, 4], [0, 1, 2, 3], [1, 2]), None);
    for offsets in [[0, 2, 5], [-1, 1, 3], [2, 1, 3], [0, 3, 4]] {
        assert_eq!(culprit(device, offsets, [0, 1, 2, 3], [1, 2]), Some("cu_seqlens"), "{offsets:?}");
    }
    for slots in [[5, 1, 2, 3], [0, 5, 2, 3], [0, 1, 2, -2]] {
        assert_eq!(culprit(device, [0, 2, 4], slots, [1, 2]), Some("state_indices"), "{slots:?}");
    }
    for accepted in [[0, 1], [1, 3]] {
        assert_eq!(culprit(device, [0, 2, 4], [0, 1, 2, 3], accepted), Some("accepted_tokens"), "{accepted:?}");
    }
    // Slot 1 is shared only if both sequences start from it, since neither has a second token.
    assert_eq!(culprit(device, [0, 1, 2], [0, 1, 2, 1], [2, 2]), Some("state_indices"));
    assert_eq!(culprit(device, [0, 1, 2], [0, 1, 2, 1], [2, 1]), None);
    assert_eq!(culprit(device, [0, 2, 4], [0, 1, -1, 1], [1, 1]), None, "padding uses no slot");
}

#[test]
fn cpu_kernels_name_a_bad_table() {
    check_faults(&Device::cpu());
    assert_eq!(culprit(&Device::cpu(), [0, 2, 4], [0, 1, 2, 1], [1, 1]), Some("state_indices"));
}

#[test]
fn gpu_kernels_name_a_bad_table() {
    check_faults(&gpus()[0]);
}

/// The gradient of so steep a decay is tiny, and must not drown in the rounding of the others.
#[test]
fn gpu_gradients_of_a_steep_decay_keep_their_own_scale() {
    plain(Pass::Backward, 90, |_| -20.0).check(&gpus()[0], Choose::Default, "steep");
}

#[test]
fn the_initial_states_gradient_keeps_its_scale_behind_a_steep_first_decay_in_f16() {
    for columns in [1, 32] {
        let mut scenario = plain(Pass::Backward, 90, |_| 0.0);
        for (seed, name) in (0..).zip(["q", "k", "v", "d_out", "d_q", "d_k", "d_v"]) {
            scenario.set(name, DType::F16, &[1, 90, 1, 32], &normal(seed, 90 * 32, DType::F16));
        }
        for (seed, name) in (9..).zip(["initial_state", "d_initial_state"]) {
            scenario.set(name, DType::F32, &[1, 1, 32, 32], &normal(seed, 32 * 32, DType::F32));
        }
        let gates = Vec::from_iter((0..90 * columns).map(|at| if at < columns { -25.0 } else { -0.07 }));
        for name in ["g", "d_g"] {
            scenario.set(name, DType::F32, &[1, 90, 1, columns][..if columns == 1 { 3 } else { 4 }], &gates);
        }
        scenario.check(&gpus()[0], Choose::Default, "a steep start");
    }
}

/// A block looks for its sequence among 32 at a time.
#[test]
fn gpu_kernels_find_each_of_many_packed_sequences() {
    let mut offsets = vec![1];
    for sequence in 0..40 {
        offsets.push(offsets[sequence] + [0, 1, 17, 70, 3, 0, 16][sequence % 7]);
    }
    for pass in [Pass::Forward, Pass::Backward] {
        let mut scenario = plain(pass, offsets[40] as usize + 2, |_| -0.05);
        scenario.set_table("cu_seqlens", &[offsets.len()], &offsets);
        scenario.check(&gpus()[0], Choose::Default, "many sequences");
    }
}

/// Normalising a key of zeros multiplies it by a thousand, which large values in f16 could not bear.
#[test]
fn gpu_kernels_take_keys_of_zeros_beside_large_values_in_f16() {
    let mut scenario = plain(Pass::Forward, 40, |_| -0.05);
    for (seed, name) in (0..).zip(["q", "k", "v", "out"]) {
        let mut values = normal(seed, 40 * 32, DType::F16);
        match name {
            "k" => values[5 * 32..9 * 32].fill(0.0),
            "v" => values.iter_mut().for_each(|value| *value *= 256.0),
            _ => {}
        }
        scenario.set(name, DType::F16, &[1, 40, 1, 32], &values);
    }
    scenario.check(&gpus()[0], Choose::Default, "keys of zeros");
}
