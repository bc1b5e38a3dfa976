//! A random call as an inference engine makes them, and its check against the f64 reference.

use std::collections::BTreeMap;

use fastrand::Rng;
use flashcore_kernels::reference::Accuracy;
use flashcore_kernels::{Alignment, AttentionInputs, Call, Layout, Options};
use flashcore_runtime::sample::{normal, stride};
use flashcore_runtime::testing::{Strided, pick, run};
use flashcore_runtime::{DType, Device, Hardware, Operation, Scope, Tensor};

/// The rows that are held against the reference.
const CHECKED_ROWS: usize = 150;
const MASK_BLOCK: usize = 48;

pub fn one_of<T: Copy>(random: &mut Rng, items: &[T]) -> T {
    items[random.usize(..items.len())]
}

/// What a family of scenarios draws from.
#[derive(Clone, Copy)]
pub struct Menu {
    /// Of the queries and of the cache.
    pub types: &'static [[DType; 2]],
    /// Of a key and of a value.
    pub sizes: &'static [[usize; 2]],
    pub groups: &'static [usize],
    pub most_queries: &'static [usize],
    /// Zero is for a cache without pages.
    pub page_sizes: &'static [usize],
    pub is_latent: bool,
    pub selects: bool,
    pub shares_prefixes: bool,
    /// Whether masks, windows and biases may be drawn.
    pub has_rules: bool,
}

pub struct Scenario {
    options: Options,
    tensors: BTreeMap<&'static str, Strided>,
    latent: Option<usize>,
}

/// The sequences of a scenario that is being drawn.
struct Batch {
    queries: Vec<usize>,
    keys: Vec<usize>,
    most_queries: usize,
    /// The keys that each has room for.
    room: usize,
    is_packed: bool,
    page_size: usize,
    /// A row for each sequence. Without pages, each has one that holds all its keys.
    pages: Vec<Vec<usize>>,
}

fn table(shape: &[usize], entries: impl IntoIterator<Item = i64>) -> Strided {
    Strided::plain(DType::I32, shape, &entries.into_iter().map(|entry| entry as f32).collect::<Vec<_>>())
}

impl Batch {
    fn draw(random: &mut Rng, menu: &Menu) -> Self {
        let sequences = if menu.shares_prefixes { random.usize(2..7) } else { random.usize(1..4) };
        let most_queries = one_of(random, menu.most_queries);
        let most_keys = if menu.shares_prefixes { 300 } else { one_of(random, &[40, 200, 450, 700]) };
        let is_packed = random.u32(..3) == 0;
        let page_size = one_of(random, menu.page_sizes);
        let keys_in_page = if page_size == 0 { most_keys } else { page_size };
        let slots = most_keys.div_ceil(keys_in_page);
        let mut order: Vec<usize> = (0..sequences * slots).collect();
        if page_size > 0 {
            random.shuffle(&mut order);
        }
        let mut pages: Vec<Vec<usize>> = order.chunks(slots).map(<[usize]>::to_vec).collect();
        for sequence in (1..sequences).filter(|_| menu.shares_prefixes) {
            let common = one_of(random, &[0, slots / 3, slots / 2, slots / 2, slots]);
            let before = pages[sequence - 1].clone();
            pages[sequence][..common].copy_from_slice(&before[..common]);
        }
        let mut up_to =
            |most: usize, varies: bool| if varies && random.u32(..4) > 0 { random.usize(..=most) } else { most };
        let queries = (0..sequences).map(|_| up_to(most_queries, is_packed)).collect();
        let keys = (0..sequences).map(|_| up_to(most_keys, true).max(up_to(most_keys, true))).collect();
        Self { queries, keys, most_queries, room: slots * keys_in_page, is_packed, page_size, pages }
    }

    fn sequences(&self) -> usize {
        self.keys.len()
    }

    /// The shape of a tensor with these last axes for each query.
    fn per_query(&self, last_axes: &[usize]) -> Vec<usize> {
        let first_axes =
            if self.is_packed { vec![self.queries.iter().sum()] } else { vec![self.sequences(), self.most_queries] };
        [&first_axes, last_axes].concat()
    }

    /// All rows that no sequence has a valid key in are NaN.
    fn cache(&self, random: &mut Rng, dtype: DType, [heads, columns]: [usize; 2]) -> Strided {
        let keys_in_page = self.room / self.pages[0].len();
        let shape = [self.sequences() * self.pages[0].len(), keys_in_page, heads, columns];
        let mut is_valid = vec![false; shape[0] * keys_in_page];
        for (pages, &keys) in self.pages.iter().zip(&self.keys) {
            for key in 0..keys {
                is_valid[pages[key / keys_in_page] * keys_in_page + key % keys_in_page] = true;
            }
        }
        let mut values = normal(random.u64(..), shape.iter().product(), dtype);
        for (row, _) in values.chunks_mut(heads * columns).zip(is_valid).filter(|(_, is_valid)| !is_valid) {
            row.fill(f32::NAN);
        }
        Strided::plain(dtype, &shape, &values)
    }

    fn tables(&self) -> BTreeMap<&'static str, Strided> {
        let sequences = self.sequences();
        let mut tables = BTreeMap::from([("kv_lens", table(&[sequences], self.keys.iter().map(|&keys| keys as i64)))]);
        if self.is_packed {
            let starts = (0..=sequences).map(|count| self.queries[..count].iter().sum::<usize>() as i64);
            tables.insert("cu_seqlens_q", table(&[sequences + 1], starts));
        }
        if self.page_size > 0 {
            let entries = self.pages.iter().flatten().map(|&page| page as i64);
            tables.insert("page_table", table(&[sequences, self.pages[0].len()], entries));
        }
        tables
    }

    /// Distinct keys in any order, with empty slots among them.
    fn key_indices(&self, random: &mut Rng) -> Strided {
        let slots = one_of(random, &[5, 64, 150, 300]);
        let mut entries = Vec::new();
        for (&queries, &keys) in self.queries.iter().zip(&self.keys) {
            for _ in 0..queries {
                let mut row: Vec<i64> = (0..keys as i64).chain(vec![-1; slots.max(keys + 20) - keys]).collect();
                random.shuffle(&mut row);
                entries.extend(&row[..slots]);
            }
        }
        table(&self.per_query(&[slots]), entries)
    }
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

impl Scenario {
    pub fn draw(random: &mut Rng, menu: &Menu) -> Self {
        let [query_type, cache_type] = one_of(random, menu.types);
        let [head_dim, value_dim] = one_of(random, menu.sizes);
        let kv_heads = if menu.is_latent { 1 } else { random.usize(1..3) };
        let heads = kv_heads * one_of(random, menu.groups);
        let batch = Batch::draw(random, menu);

        let mut tensors = batch.tables();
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
        if menu.selects {
            tensors.insert("key_indices", batch.key_indices(random));
        }
        let options = Options {
            layout: Layout::Bshd,
            scale: one_of(random, &[None, None, None, Some(-0.05)]),
            causal: random.bool(),
            alignment: Some(Alignment::BottomRight),
            shares_prefixes: menu.shares_prefixes,
            ..Options::default()
        };
        let mut scenario = Self { options, tensors, latent: menu.is_latent.then_some(value_dim) };
        if menu.has_rules {
            scenario.add_rules(random, &batch, heads, menu);
        }
        scenario
    }

    fn add_rules(&mut self, random: &mut Rng, batch: &Batch, heads: usize, menu: &Menu) {
        let per_head: Vec<f32> = (0..heads).map(|_| random.f32() / 8.0).collect();
        let per_head = Strided::plain(DType::F32, &[heads], &per_head);
        let scores = [batch.most_queries.min(batch.queries.iter().sum()), batch.room];
        // The first three go with a shared prefix.
        for _ in 0..random.usize(..3) {
            let (name, tensor) = match random.u32(..if menu.shares_prefixes { 3 } else { 9 }) {
                0 => ("draft_mask", booleans(random, &batch.per_query(&[batch.most_queries.min(16)]))),
                1 => ("sinks", per_head.clone()),
                2 => return self.options.softcap = 5.0,
                3 => return self.options.window = [Some(70), None],
                4 => ("alibi_slopes", per_head.clone()),
                5 => ("mask", booleans(random, &scores)),
                6 => ("mask", Strided::plain(DType::F32, &scores, &normal(0, scores[0] * scores[1], DType::F32))),
                7 if batch.page_size == 0 => {
                    ("kv_starts", table(&[batch.sequences()], batch.keys.iter().map(|&keys| keys as i64 / 3)))
                }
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
                "kv_starts" => inputs.kv_starts(view(name)),
                "kv_lens" => inputs.kv_lens(view(name)),
                "block_mask" => inputs.block_mask(view(name), [MASK_BLOCK; 2]),
                "mask" => inputs.mask(view(name)),
                "sinks" => inputs.sinks(view(name)),
                "alibi_slopes" => inputs.alibi_slopes(view(name)),
                _ => inputs,
            };
        }
        Call::new(device, &self.options, &inputs).unwrap()
    }

    /// Checks some of the kernels whose names hold `wanted`, and returns whether there are any.
    pub fn check(&self, random: &mut Rng, device: &Device, wanted: &str, label: &str) -> bool {
        let cpu = Device::cpu();
        let upload = |device| self.tensors.iter().map(|(&name, tensor)| (name, tensor.upload(device))).collect();
        let host_memory = upload(&cpu);
        let memory = upload(device);
        let call = self.call(device, &memory);
        let scope = if device.is_cuda() { Scope::All } else { Scope::Defaults };
        let mut candidates = call.problem.candidates(Hardware::of(device), scope).unwrap();
        candidates.retain(|candidate| candidate.name.contains(wanted));
        if candidates.is_empty() {
            return false;
        }
        let shape = call.output_shape();
        let rows = &shape[..shape.len() - 1];
        let out_layout = Strided::random(random, call.dtype(), &shape, &[]);
        let lse_layout = Strided::random(random, DType::F32, rows, &[]);
        for candidate in pick(random, device, candidates) {
            let context = format!("{label}, {} on {device}: {:?}", candidate.name, call.problem);
            let mut out = out_layout.upload(device);
            let mut lse = lse_layout.upload(device);
            let results = call.results(device, out_layout.view_mut(&mut out), Some(lse_layout.view_mut(&mut lse)));
            // SAFETY: the candidate and the results are this call's, on this device.
            unsafe { run(candidate, device, &call, &results.unwrap()) }.expect(&context);
            let all_rows: usize = rows.iter().product();
            let step = if all_rows <= CHECKED_ROWS { 1 } else { stride(all_rows, CHECKED_ROWS) };
            let host = self.call(&cpu, &host_memory);
            let accuracy = Accuracy::of(&host, &out_layout.read(&out), Some(&lse_layout.read(&lse)), step).unwrap();
            assert!(accuracy.is_within_bounds(), "{context}: {accuracy:?}");
        }
        true
    }
}
