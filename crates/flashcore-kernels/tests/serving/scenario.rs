//! A random call as an inference engine makes them, and its check against the f64 reference.

use std::collections::BTreeMap;
use std::ops::Range;

use fastrand::Rng;
use flashcore_kernels::reference::Accuracy;
use flashcore_kernels::{Alignment, AttentionInputs, Call, Layout, Options, Problem};
use flashcore_runtime::sample::{normal, stride};
use flashcore_runtime::testing::{Strided, pick, run};
use flashcore_runtime::{Candidate, DType, Device, Hardware, Operation, Result, Scope, Tensor};

use crate::batch::{Batch, table};
use crate::faults::{Fault, faults};
use crate::menu::{Menu, one_of};

/// The rows that are held against the reference.
const CHECKED_ROWS: usize = 150;
/// What the results hold before a run.
const UNWRITTEN: f32 = 1024.0;
const MASK_BLOCK: usize = 48;

pub struct Scenario {
    options: Options,
    tensors: BTreeMap<&'static str, Strided>,
    latent: Option<usize>,
    batch: Batch,
    fills_padding: bool,
}

/// Mostly near 1, and now and then negative or zero.
fn scales(random: &mut Rng, sequences: usize, heads: usize) -> Strided {
    let shape = &one_of(random, &[[1, 1], [1, heads], [1, heads], [sequences, heads]])[random.usize(..2)..];
    let mut draw = |_| (0.3 + random.f32()) * one_of(random, &[1.0, 1.0, 1.0, 1.0, 1.0, 1.0, -1.0, 0.0]);
    Strided::plain(DType::F32, shape, &(0..shape.iter().product()).map(&mut draw).collect::<Vec<_>>())
}

fn booleans(random: &mut Rng, shape: &[usize]) -> Strided {
    let values: Vec<f32> = (0..shape.iter().product()).map(|_| f32::from(random.u32(..4) > 0)).collect();
    Strided::plain(DType::Bool, shape, &values)
}

fn draw_options(random: &mut Rng, menu: &Menu) -> Options {
    let has_window = menu.has_window || (menu.has_rules && !menu.shares_prefixes && random.u32(..6) == 0);
    let is_top_left = menu.has_window && random.u32(..3) == 0;
    Options {
        layout: Layout::Bshd,
        scale: one_of(random, &[None, None, None, Some(-0.05)]),
        causal: random.bool(),
        window: if has_window { [Some(one_of(random, &[20, 70, 150])), Some(9)] } else { [None; 2] },
        alignment: Some(if is_top_left { Alignment::TopLeft } else { Alignment::BottomRight }),
        shares_prefixes: menu.shares_prefixes,
        ..Options::default()
    }
}

/// Row-major results.
struct Outcome {
    out: Vec<f32>,
    lse: Vec<f32>,
}

impl Scenario {
    pub fn draw(random: &mut Rng, menu: &Menu) -> Self {
        let [query_type, cache_type] = one_of(random, menu.types);
        let [head_dim, value_dim] = one_of(random, menu.sizes);
        let kv_heads = if menu.is_latent { 1 } else { random.usize(1..3) };
        let heads = kv_heads * one_of(random, menu.groups);
        let options = draw_options(random, menu);
        let batch = Batch::draw(random, menu, options);

        let tables = batch.tables().into_iter().map(|(name, (shape, entries))| (name, table(&shape, entries)));
        let mut tensors = BTreeMap::from_iter(tables);
        let shape = batch.per_query(&[heads, head_dim]);
        let queries = normal(random.u64(..), shape.iter().product(), query_type);
        tensors.insert("q", Strided::plain(query_type, &shape, &queries));
        tensors.insert("k", batch.cache(random, cache_type, [kv_heads, head_dim]));
        if !menu.is_latent {
            tensors.insert("v", batch.cache(random, cache_type, [kv_heads, value_dim]));
        }
        for (name, of, dtype, heads) in [
            ("q_scale", "q", query_type, heads),
            ("k_scale", "k", cache_type, kv_heads),
            ("v_scale", "v", cache_type, kv_heads),
        ] {
            if dtype.size() == 1 && tensors.contains_key(of) && random.u32(..5) > 0 {
                tensors.insert(name, scales(random, batch.sequences(), heads));
            }
        }
        let latent = menu.is_latent.then_some(value_dim);
        let mut scenario = Self { options, tensors, latent, batch, fills_padding: random.u32(..4) > 0 };
        if menu.has_rules {
            scenario.add_rules(random, heads, menu);
        }
        scenario
    }

    fn add_rules(&mut self, random: &mut Rng, heads: usize, menu: &Menu) {
        let batch = &self.batch;
        let per_head: Vec<f32> = (0..heads).map(|_| random.f32() / 8.0).collect();
        let per_head = Strided::plain(DType::F32, &[heads], &per_head);
        let scores = [batch.most_queries.min(batch.tokens()), batch.room];
        // The first three go with a shared prefix.
        for _ in 0..random.usize(..3) {
            let (name, tensor) = match random.u32(..if menu.shares_prefixes { 3 } else { 7 }) {
                0 => ("draft_mask", booleans(random, &batch.per_query(&[batch.most_queries.min(16)]))),
                1 => ("sinks", per_head.clone()),
                2 => return self.options.softcap = 5.0,
                3 => ("alibi_slopes", per_head.clone()),
                4 => ("mask", booleans(random, &scores)),
                5 => ("mask", Strided::plain(DType::F32, &scores, &normal(0, scores[0] * scores[1], DType::F32))),
                _ => ("block_mask", booleans(random, &scores.map(|extent| extent.div_ceil(MASK_BLOCK)))),
            };
            self.tensors.insert(name, tensor);
        }
    }

    fn call<'a>(&self, device: &Device, memory: &'a BTreeMap<&str, Tensor>) -> Call<'a> {
        let view = |name| self.tensors[name].view(&memory[name]);
        let mut inputs = match self.latent {
            Some(value_dim) => AttentionInputs::latent(view("q"), view("k"), value_dim),
            None => AttentionInputs::new(view("q"), view("k"), view("v")),
        };
        for &name in self.tensors.keys() {
            inputs = match name {
                "q_scale" => inputs.q_scale(view(name)),
                "k_scale" => inputs.k_scale(view(name)),
                "v_scale" => inputs.v_scale(view(name)),
                "key_indices" => inputs.key_indices(view(name)),
                "draft_mask" => inputs.draft_mask(view(name)),
                "page_table" => inputs.page_table(view(name)),
                "cu_seqlens_q" => inputs.cu_seqlens_q(view(name)),
                "q_lens" => inputs.q_lens(view(name)),
                "kv_starts" => inputs.kv_starts(view(name)),
                "kv_lens" => inputs.kv_lens(view(name)),
                "block_mask" => inputs.block_mask(view(name), [MASK_BLOCK; 2]),
                "mask" => inputs.mask(view(name)),
                "sinks" => inputs.sinks(view(name)),
                "alibi_slopes" => inputs.alibi_slopes(view(name)),
                _ => inputs,
            };
        }
        Call::new(device, &self.options, &if self.fills_padding { inputs.fill_padding() } else { inputs }).unwrap()
    }

    fn upload(&self, device: &Device) -> BTreeMap<&'static str, Tensor> {
        self.tensors.iter().map(|(&name, tensor)| (name, tensor.upload(device))).collect()
    }

    /// Checks some of the kernels whose names hold `wanted`, and returns whether there are any.
    pub fn check(&self, random: &mut Rng, device: &Device, wanted: &str, label: &str) -> bool {
        let memory = self.upload(device);
        let call = self.call(device, &memory);
        let mut candidates = candidates(&call, device);
        candidates.retain(|candidate| candidate.name.contains(wanted));
        if candidates.is_empty() {
            return false;
        }
        let shape = call.output_shape();
        let layouts = [(call.dtype(), &shape[..]), (DType::F32, &shape[..shape.len() - 1])]
            .map(|(dtype, shape)| Strided::random(random, dtype, shape, &vec![UNWRITTEN; shape.iter().product()]));
        for Candidate { name, .. } in pick(random, device, candidates) {
            let context = format!("{label}, {name} on {device}: {:?}", call.problem);
            let (status, good) = run_named(&name, device, &call, &layouts);
            status.expect(&context);
            self.assert_accurate(&good, &context);
            self.assert_padding(&good, &context);

            let may_skip_keys =
                ["mask", "block_mask", "key_indices"].iter().any(|name| self.tensors.contains_key(name));
            for fault in faults(random, &self.batch, may_skip_keys) {
                let context = format!("bad {}, {context}", fault.name);
                let mut memory = self.upload(device);
                memory.insert(fault.name, fault.table.upload(device));
                let (status, bad) = run_named(&name, device, &self.call(device, &memory), &layouts);
                let error = status.expect_err(&context).to_string();
                assert!(error.starts_with(fault.name), "{context}: {error}");
                if device.is_cuda() {
                    self.assert_spoiled(&fault, bad, &good, &context);
                }
            }
        }
        true
    }

    fn assert_accurate(&self, outcome: &Outcome, context: &str) {
        let cpu = Device::cpu();
        let rows = outcome.lse.len();
        let step = if rows <= CHECKED_ROWS { 1 } else { stride(rows, CHECKED_ROWS) };
        let accuracy =
            Accuracy::of(&self.call(&cpu, &self.upload(&cpu)), &outcome.out, Some(&outcome.lse), step).unwrap();
        assert!(accuracy.is_within_bounds(), "{context}: {accuracy:?}");
    }

    /// Where a token's values lie in a result of this length.
    fn values_of(&self, token: usize, length: usize) -> Range<usize> {
        let count = length / self.batch.tokens();
        token * count..(token + 1) * count
    }

    fn assert_padding(&self, outcome: &Outcome, context: &str) {
        let batch = &self.batch;
        let is_valid = |token| (0..batch.sequences()).any(|sequence| batch.valid_tokens_of(sequence).contains(&token));
        for token in (0..batch.tokens()).filter(|&token| !is_valid(token)) {
            for (values, filler) in [(&outcome.out, 0.0), (&outcome.lse, f32::NEG_INFINITY)] {
                let is_right = |&value: &f32| value == if self.fills_padding { filler } else { UNWRITTEN };
                assert!(values[self.values_of(token, values.len())].iter().all(is_right), "token {token}, {context}");
            }
        }
    }

    /// The fault's own rows are NaN, and all others are right.
    fn assert_spoiled(&self, fault: &Fault, mut bad: Outcome, good: &Outcome, context: &str) {
        for (bad, good) in [(&mut bad.out, &good.out), (&mut bad.lse, &good.lse)] {
            for token in fault.at_risk.clone() {
                for at in self.values_of(token, bad.len()) {
                    assert!(bad[at].is_nan() || !fault.spoiled.contains(&token), "token {token}, {context}");
                    if bad[at].is_nan() {
                        bad[at] = good[at];
                    }
                }
            }
        }
        self.assert_accurate(&bad, context);
    }
}

fn candidates<'a>(call: &'a Call, device: &Device) -> Vec<Candidate<'a, Problem>> {
    let scope = if device.is_cuda() { Scope::All } else { Scope::Defaults };
    call.problem.candidates(Hardware::of(device), scope).unwrap()
}

/// Runs a kernel into results of these layouts.
fn run_named(name: &str, device: &Device, call: &Call, layouts: &[Strided; 2]) -> (Result<()>, Outcome) {
    let candidate = candidates(call, device).into_iter().find(|candidate| candidate.name == name).unwrap();
    let [mut out, mut lse] = layouts.each_ref().map(|layout| layout.upload(device));
    let results = call.results(device, layouts[0].view_mut(&mut out), Some(layouts[1].view_mut(&mut lse))).unwrap();
    // SAFETY: the candidate and the results are this call's, on this device.
    let status = unsafe { run(candidate, device, call, &results) };
    (status, Outcome { out: layouts[0].read(&out), lse: layouts[1].read(&lse) })
}
