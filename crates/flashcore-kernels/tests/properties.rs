//! Random shapes, strides and combinations of features against the f64 reference, on every device. Whatever no query
//! sees is poisoned.

mod hidden;

use std::collections::BTreeMap;
use std::ops::Range;

use fastrand::Rng;
use flashcore_kernels::reference::Accuracy;
use flashcore_kernels::{Alignment, AttentionInputs, Call, Layout, Options};
use flashcore_runtime::sample::normal;
use flashcore_runtime::testing::{Strided, pick, run, seeds};
use flashcore_runtime::{DType, Device, Hardware, Operation, Scope, Tensor};

struct Scenario {
    options: Options,
    tensors: BTreeMap<&'static str, Strided>,
    mask_block: [usize; 2],
}

const DTYPES: [DType; 6] = [DType::F16, DType::F16, DType::F16, DType::BF16, DType::BF16, DType::F32];

fn one_of<T: Copy>(random: &mut Rng, items: &[T]) -> T {
    items[random.usize(..items.len())]
}

fn table(shape: &[usize], entries: impl IntoIterator<Item = usize>) -> Strided {
    Strided::plain(DType::I32, shape, &entries.into_iter().map(|entry| entry as f32).collect::<Vec<_>>())
}

fn starts(lengths: &[usize]) -> Strided {
    table(&[lengths.len() + 1], (0..=lengths.len()).map(|count| lengths[..count].iter().sum()))
}

/// A dense mask or a block mask, over sequences, heads, queries and keys.
struct Mask {
    block: [usize; 4],
    shape: [usize; 4],
    shows: Vec<bool>,
}

impl Mask {
    fn shows(&self, place: [usize; 4]) -> bool {
        // An axis of one entry broadcasts.
        self.shows[(0..4).fold(0, |at, axis| at * self.shape[axis] + place[axis] / self.block[axis] % self.shape[axis])]
    }
}

/// What each sequence's valid queries see.
struct Sight {
    options: Options,
    queries: Vec<usize>,
    keys: Vec<Range<usize>>,
    masks: Vec<Mask>,
}

impl Sight {
    /// Visits the sequence, head and key of each score in a window, or with `heeds_masks` of each that they show too.
    fn for_each_score(&self, heads: usize, heeds_masks: bool, mut visit: impl FnMut(usize, usize, usize)) {
        for (sequence, (&queries, keys)) in self.queries.iter().zip(&self.keys).enumerate() {
            for (head, position) in (0..heads * queries).map(|row| (row / queries, row % queries)) {
                for key in hidden::window(&self.options, queries, keys, position) {
                    if !heeds_masks || self.masks.iter().all(|mask| mask.shows([sequence, head, position, key])) {
                        visit(sequence, head, key);
                    }
                }
            }
        }
    }
}

impl Scenario {
    fn draw(random: &mut Rng, dtypes: &[DType]) -> Self {
        let dtype = one_of(random, dtypes);
        let (head_dim, value_dim) = one_of(
            random,
            &[
                (64, 64),
                (64, 64),
                (128, 128),
                (128, 128),
                (80, 80),
                (192, 128),
                (256, 256),
                (40, 24),
                (7, 3),
                (320, 288),
            ],
        );
        let (sequences, kv_heads) = (random.usize(1..4), random.usize(1..3));
        let heads = kv_heads * one_of(random, &[1, 1, 2, 3, 4]);
        let (most_queries, most_keys) =
            (one_of(random, &[1, 1, 3, 70, 130, 200]), one_of(random, &[1, 17, 130, 200, 300, 700]));
        let mut sometimes = |odds| random.u32(..odds) == 0;
        let (packed, paged, has_lengths, has_mask, has_blocks, alibi, sinks) =
            (sometimes(4), sometimes(4), sometimes(4), sometimes(5), sometimes(6), sometimes(6), sometimes(6));
        let options = Options {
            layout: one_of(random, &[Layout::Bhsd, Layout::Bshd]),
            scale: one_of(random, &[None, None, None, None, Some(0.0), Some(-0.2), Some(1.0)]),
            softcap: one_of(random, &[0.0, 0.0, 0.0, 0.0, 5.0]),
            causal: random.bool(),
            window: one_of(
                random,
                &[[None; 2], [None; 2], [None; 2], [Some(20), None], [Some(150), Some(9)], [Some(0); 2]],
            ),
            alignment: Some(one_of(random, &[Alignment::TopLeft, Alignment::BottomRight])),
            batch_invariant: random.u32(..8) == 0,
            dropout: one_of(random, &[0.0, 0.0, 0.0, 0.0, 0.3]),
            ..Options::default()
        };
        let mut lengths = |most: usize, vary: bool| {
            (0..sequences)
                .map(|_| if vary && random.u32(..4) > 0 { random.usize(..=most) } else { most })
                .collect::<Vec<_>>()
        };
        let (queries, keys) = (lengths(most_queries, packed), lengths(most_keys, packed || paged || has_lengths));
        let batched = |heads, rows, columns| {
            if options.layout == Layout::Bhsd {
                vec![sequences, heads, rows, columns]
            } else {
                vec![sequences, rows, heads, columns]
            }
        };

        let mut tensors = BTreeMap::new();
        let shape =
            if packed { vec![queries.iter().sum(), heads, head_dim] } else { batched(heads, most_queries, head_dim) };
        let values = normal(random.u64(..), shape.iter().product(), dtype);
        tensors.insert("q", Strided::random(random, dtype, &shape, &values));
        tensors.extend(packed.then(|| ("cu_seqlens_q", starts(&queries))));

        let page_size = one_of(random, &[1, 5, 16, 64, 256]);
        let (per_sequence, mut capacity) = (most_keys.div_ceil(page_size), most_keys);
        let mut pages: Vec<usize> = (0..sequences * per_sequence).collect();
        random.shuffle(&mut pages);
        // They are laid out again once it is known what the queries see.
        let mut caches = Vec::new();
        for (name, columns) in [("k", head_dim), ("v", value_dim)] {
            let shape = match (paged, packed) {
                (true, _) => vec![pages.len(), page_size, kv_heads, columns],
                (false, true) => vec![keys.iter().sum(), kv_heads, columns],
                _ => batched(kv_heads, most_keys, columns),
            };
            let values = normal(random.u64(..), shape.iter().product(), dtype);
            let layout = random.clone();
            tensors.insert(name, Strided::random(random, dtype, &shape, &values));
            let is_shared = !(paged || packed || has_lengths) && random.u32(..6) == 0;
            caches.push((name, shape, values, layout, is_shared));
        }
        if paged {
            capacity = per_sequence * page_size;
        }
        tensors.extend((packed && !paged).then(|| ("cu_seqlens_k", starts(&keys))));
        tensors.extend(
            (paged || (has_lengths && !packed)).then(|| ("kv_lens", table(&[sequences], keys.iter().copied()))),
        );

        let mut sight = Sight { options, queries, keys: keys.iter().map(|&keys| 0..keys).collect(), masks: Vec::new() };
        if !paged && random.u32(..5) == 0 {
            sight.keys = keys.iter().map(|&keys| random.usize(..=keys)..keys).collect();
            tensors.insert("kv_starts", table(&[sequences], sight.keys.iter().map(|keys| keys.start)));
        }
        if random.u32(..6) == 0 {
            sight.queries = sight.queries.iter().map(|&queries| random.usize(..=queries)).collect();
            tensors.insert("q_lens", table(&[sequences], sight.queries.clone()));
        }

        let mask_block = one_of(random, &[[16, 16], [64, 128], [1, 50]]);
        for (name, [rows, columns]) in [("mask", [1, 1]), ("block_mask", mask_block)]
            .into_iter()
            .zip([has_mask, has_blocks])
            .filter(|pair| pair.1 && !packed)
            .map(|pair| pair.0)
        {
            let shape = [sequences, heads, most_queries.div_ceil(rows), capacity.div_ceil(columns)]
                .map(|extent| if random.u32(..4) == 0 { 1 } else { extent });
            let kind = if name == "mask" { one_of(random, &[DType::Bool, DType::F32, dtype]) } else { DType::Bool };
            let hidden = if kind == DType::Bool { 0.0 } else { f32::NEG_INFINITY };
            let values: Vec<f32> = normal(random.u64(..), shape.iter().product(), dtype)
                .into_iter()
                .map(|x| if x < -0.3 { hidden } else { x })
                .collect();
            tensors.insert(name, Strided::random(random, kind, &shape, &values));
            let shows = values.iter().map(|&entry| entry != hidden).collect();
            sight.masks.push(Mask { block: [1, 1, rows, columns], shape, shows });
        }

        let row_of = |sequence: usize, head: usize, key: usize| match (paged, packed, options.layout) {
            (true, ..) => {
                (pages[sequence * per_sequence + key / page_size] * page_size + key % page_size) * kv_heads + head
            }
            (_, true, _) => (keys[..sequence].iter().sum::<usize>() + key) * kv_heads + head,
            (.., Layout::Bhsd) => (sequence * kv_heads + head) * most_keys + key,
            _ => (sequence * most_keys + key) * kv_heads + head,
        };
        let mut is_page_used = vec![false; pages.len()];
        for (name, shape, mut values, mut layout, is_shared) in caches {
            let columns = shape[shape.len() - 1];
            let mut is_used = vec![false; values.len() / columns];
            sight.for_each_score(heads, name == "k", |sequence, head, key| {
                is_used[row_of(if is_shared { 0 } else { sequence }, head / (heads / kv_heads), key)] = true;
                is_page_used[sequence * per_sequence + key / page_size] = true;
            });
            hidden::poison(&mut values, columns, &is_used);
            let laid = Strided::random(&mut layout, dtype, &shape, &values);
            tensors.insert(name, if is_shared { laid.broadcast(0) } else { laid });
        }
        if paged {
            let entry = |at: usize| if is_page_used[at] { pages[at] as f32 } else { hidden::freed_page(at) as f32 };
            let entries: Vec<f32> = (0..pages.len()).map(entry).collect();
            tensors.insert("page_table", Strided::plain(DType::I32, &[sequences, per_sequence], &entries));
        }

        let per_head: Vec<f32> = (0..heads).map(|_| random.f32() / 4.0).collect();
        tensors.extend(
            [("alibi_slopes", alibi), ("sinks", sinks)]
                .into_iter()
                .filter(|pair| pair.1)
                .map(|(name, _)| (name, Strided::plain(DType::F32, &[heads], &per_head))),
        );
        tensors.insert("dropout_seed", table(&[2], [random.usize(..1 << 24), random.usize(..1 << 24)]));
        Self { options, tensors, mask_block }
    }

    fn upload(&self, device: &Device) -> BTreeMap<&'static str, Tensor> {
        self.tensors.iter().map(|(&name, tensor)| (name, tensor.upload(device))).collect()
    }

    fn call<'a>(&self, device: &Device, memory: &'a BTreeMap<&str, Tensor>) -> Call<'a> {
        let view = |name| self.tensors[name].view(&memory[name]);
        let inputs = self.tensors.keys().fold(
            AttentionInputs::new(view("q"), view("k"), view("v")),
            |inputs, &name| match name {
                "mask" => inputs.mask(view(name)),
                "block_mask" => inputs.block_mask(view(name), self.mask_block),
                "alibi_slopes" => inputs.alibi_slopes(view(name)),
                "sinks" => inputs.sinks(view(name)),
                "dropout_seed" => inputs.dropout_seed(view(name)),
                "kv_lens" => inputs.kv_lens(view(name)),
                "kv_starts" => inputs.kv_starts(view(name)),
                "q_lens" => inputs.q_lens(view(name)),
                "cu_seqlens_q" => inputs.cu_seqlens_q(view(name)),
                "cu_seqlens_k" => inputs.cu_seqlens_k(view(name)),
                "page_table" => inputs.page_table(view(name)),
                _ => inputs,
            },
        );
        Call::new(device, &self.options, &inputs).unwrap()
    }
}

fn check(device: &Device, seed: u64, dtypes: &[DType]) {
    let random = &mut Rng::with_seed(seed);
    let scenario = Scenario::draw(random, dtypes);
    let cpu = Device::cpu();
    let (host_memory, memory) = (scenario.upload(&cpu), scenario.upload(device));
    let (host, call) = (scenario.call(&cpu, &host_memory), scenario.call(device, &memory));
    let (shape, scope) = (call.output_shape(), if device.is_cuda() { Scope::All } else { Scope::Defaults });
    let layouts = [
        Strided::random(random, call.dtype(), &shape, &[]),
        Strided::random(random, DType::F32, &shape[..shape.len() - 1], &[]),
    ];
    for candidate in pick(random, device, call.problem.candidates(Hardware::of(device), scope).unwrap()) {
        let context = format!("seed {seed}, {} on {device}: {:?}", candidate.name, call.problem);
        let [mut out, mut lse] = layouts.each_ref().map(|layout| layout.upload(device));
        let results = call.results(device, layouts[0].view_mut(&mut out), Some(layouts[1].view_mut(&mut lse))).unwrap();
        // SAFETY: the candidate and the results are this call's, on this device.
        unsafe { run(candidate, device, &call, &results) }.expect(&context);
        let accuracy = Accuracy::of(
            &host,
            &layouts[0].read(&out),
            Some(&layouts[1].read(&lse)),
            if shape.iter().product::<usize>() > 20_000 { 7 } else { 1 },
        )
        .unwrap();
        assert!(accuracy.is_within_bounds(), "{context}: {accuracy:?}");
    }
}

#[test]
fn every_cpu_kernel_at_every_width_matches_the_reference() {
    let devices = [1, 3].map(|threads| Device::cpu_with_threads(threads).unwrap());
    seeds(40).for_each(|seed| check(&devices[seed as usize % 2], seed, &DTYPES));
}

/// A lone key in f32 at D=256, whose naive dot product happens to be almost exact.
#[test]
fn lse_is_held_to_the_size_of_its_terms() {
    check(&Device::cpu_with_threads(1).unwrap(), 352, &DTYPES);
}

#[test]
fn cpu_kernels_match_the_reference_in_pairs_of_bf16() {
    let cpu = Device::cpu_with_threads(2).unwrap();
    seeds(20).for_each(|seed| check(&cpu, 1000 + seed, &[DType::BF16]));
}

#[test]
fn gpu_kernels_match_the_reference() {
    flashcore_emulator::install();
    let gpus = Device::all().split_off(1);
    seeds(16).for_each(|seed| check(&gpus[seed as usize % gpus.len()], seed, &DTYPES));
}
