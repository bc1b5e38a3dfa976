//! A batch as training has it, in any layout, and the check of its backward pass. All padding is poisoned, and so is
//! what no query sees of K and V.

pub mod expressions;
mod hidden;

use std::collections::BTreeMap;
use std::ops::Range;

use fastrand::Rng;
use flashcore_kernels::backward_reference::Accuracy;
use flashcore_kernels::rules::Captures;
use flashcore_kernels::{AttentionInputs, BackwardCall, BackwardInputs, Call, Layout, Options, reference};
use flashcore_runtime::sample::normal;
use flashcore_runtime::testing::{Strided, pick, run};
use flashcore_runtime::{Candidate, DType, Device, Hardware, Operation, Result, Scope, Tensor};

use self::hidden::{POISONS, Visibility};

/// The rows of each gradient that are held against the reference.
const CHECKED_ROWS: usize = 60;
const TABLES: [&str; 4] = ["table_0", "table_1", "table_2", "table_3"];

/// One side of a batch: its queries, or its keys.
#[derive(Clone, Debug)]
pub struct Side {
    /// The rows that each sequence has room for, and those of them that are valid.
    pub room: Vec<usize>,
    pub valid: Vec<Range<usize>>,
    /// If it is packed: the rows after the last sequence.
    pub trailing: Option<usize>,
    pub heads: usize,
}

/// A valid row of a side, counted from the start of its sequence's room.
#[derive(Clone, Copy)]
struct Row {
    sequence: usize,
    head: usize,
    row: usize,
}

impl Side {
    pub fn even(sequences: usize, rows: usize, heads: usize) -> Self {
        Self { room: vec![rows; sequences], valid: vec![0..rows; sequences], trailing: None, heads }
    }

    pub fn packed(lengths: &[usize], trailing: usize, heads: usize) -> Self {
        Self {
            room: lengths.to_vec(),
            valid: lengths.iter().map(|&rows| 0..rows).collect(),
            trailing: Some(trailing),
            heads,
        }
    }

    pub fn longest(&self) -> usize {
        self.room.iter().copied().max().unwrap_or(0)
    }

    /// Without the last axis.
    fn shape(&self, layout: Layout) -> Vec<usize> {
        match self.trailing {
            Some(trailing) => vec![self.room.iter().sum::<usize>() + trailing, self.heads],
            None if layout == Layout::Bhsd => vec![self.room.len(), self.heads, self.longest()],
            None => vec![self.room.len(), self.longest(), self.heads],
        }
    }

    /// The rows of a tensor, row-major. Those of padding are `None`.
    fn rows(&self, layout: Layout) -> Vec<Option<Row>> {
        let heads_first = self.trailing.is_none() && layout == Layout::Bhsd;
        let mut rows = Vec::new();
        for (sequence, (&room, valid)) in self.room.iter().zip(&self.valid).enumerate() {
            for at in 0..room * self.heads {
                let (head, row) = if heads_first { (at / room, at % room) } else { (at % self.heads, at / self.heads) };
                rows.push(valid.contains(&row).then_some(Row { sequence, head, row }));
            }
        }
        rows.resize(self.shape(layout).iter().product(), None);
        rows
    }

    /// Its tables, by the names of those for offsets, lengths and starts.
    fn tables(&self, [offsets, lengths, starts]: [&'static str; 3]) -> Vec<(&'static str, Strided)> {
        let mut tables = Vec::new();
        if self.trailing.is_some() {
            tables.push((offsets, table((0..=self.room.len()).map(|count| self.room[..count].iter().sum()))));
        }
        if self.valid.iter().zip(&self.room).any(|(valid, &room)| valid.end < room) {
            tables.push((lengths, table(self.valid.iter().map(|valid| valid.end))));
        }
        if self.valid.iter().any(|valid| valid.start > 0) {
            tables.push((starts, table(self.valid.iter().map(|valid| valid.start))));
        }
        tables
    }
}

fn table(entries: impl Iterator<Item = usize>) -> Strided {
    let entries: Vec<f32> = entries.map(|entry| entry as f32).collect();
    Strided::plain(DType::I32, &[entries.len()], &entries)
}

/// How tensors lie in memory.
pub type Lay = fn(&mut Rng, DType, &[usize], &[f32]) -> Strided;
pub const PLAIN: Lay = |_, dtype, shape, values| Strided::plain(dtype, shape, values);

pub struct Batch {
    pub options: Options,
    pub dtype: DType,
    pub queries: Side,
    pub keys: Side,
    /// Of Q and K, and of V.
    pub head_dims: [usize; 2],
    pub lay: Lay,
    /// Any of `mask`, `block_mask`, `alibi_slopes` and `sinks`.
    pub extras: BTreeMap<&'static str, Strided>,
    pub mask_block: [usize; 2],
    pub has_d_lse: bool,
    pub mask_gradient: bool,
    /// What the rules of [`expressions`] capture, and the numbers of those whose gradients are wanted.
    pub tables: Vec<Strided>,
    pub table_gradients: Vec<usize>,
    /// Whether the mask rule hides a key from all queries.
    pub is_ruled_out: fn(usize) -> bool,
    /// What `d_out` is multiplied by.
    pub loss_scale: f32,
}

/// A batch with all its tensors, the forward pass's results among them.
pub struct Prepared<'a> {
    batch: &'a Batch,
    tensors: BTreeMap<&'static str, Strided>,
}

type Memory = BTreeMap<&'static str, Tensor>;

impl Batch {
    pub fn plain(dtype: DType, queries: Side, keys: Side, head_dim: usize, options: Options) -> Self {
        Self {
            options,
            dtype,
            queries,
            keys,
            head_dims: [head_dim; 2],
            lay: PLAIN,
            extras: BTreeMap::new(),
            mask_block: [1, 1],
            has_d_lse: false,
            mask_gradient: false,
            tables: Vec::new(),
            table_gradients: Vec::new(),
            is_ruled_out: |_| false,
            loss_scale: 1.0,
        }
    }

    /// A tensor of `side`'s rows, from row-major `values`. With no `columns` it has no last axis. Padding is
    /// poisoned, and so are the rows that are not `in_use`.
    fn tensor(
        &self,
        random: &mut Rng,
        (side, in_use): (&Side, &dyn Fn(Row) -> bool),
        dtype: DType,
        columns: Option<usize>,
        mut values: Vec<f32>,
    ) -> Strided {
        let rows = values.chunks_mut(columns.unwrap_or(1)).zip(side.rows(self.options.layout));
        for ((values, row), poison) in rows.zip(POISONS.into_iter().cycle()) {
            if !row.is_some_and(in_use) {
                values.fill(poison);
            }
        }
        let shape: Vec<usize> = side.shape(self.options.layout).into_iter().chain(columns).collect();
        (self.lay)(random, dtype, &shape, &values)
    }

    pub fn prepare(&self, random: &mut Rng) -> Prepared<'_> {
        let [head_dim, value_dim] = self.head_dims.map(Some);
        let mut tensors = self.extras.clone();
        tensors.extend(TABLES.into_iter().zip(self.tables.clone()));
        tensors.extend(self.queries.tables(["cu_seqlens_q", "q_lens", "none"]));
        tensors.extend(self.keys.tables(["cu_seqlens_k", "kv_lens", "kv_starts"]));
        tensors.insert("dropout_seed", table([random.usize(..1 << 24), random.usize(..1 << 24)].into_iter()));
        let visibility = Visibility::of(self);
        let queries: (_, &dyn Fn(Row) -> bool) = (&self.queries, &|_| true);
        for (name, side, dtype, columns) in [
            ("q", queries, self.dtype, head_dim),
            ("k", (&self.keys, &|key| visibility.is_seen(key)), self.dtype, head_dim),
            ("v", (&self.keys, &|key| visibility.is_in_a_window(key)), self.dtype, value_dim),
            ("d_out", queries, self.dtype, value_dim),
            ("d_lse", queries, DType::F32, None),
        ] {
            let count = side.0.shape(self.options.layout).iter().product::<usize>() * columns.unwrap_or(1);
            let factor = if name == "d_out" { self.loss_scale } else { 1.0 };
            let values = normal(random.u64(..), count, dtype).into_iter().map(|value| factor * value).collect();
            tensors.insert(name, self.tensor(random, side, dtype, columns, values));
        }
        let mut prepared = Prepared { batch: self, tensors };
        let [out, lse] = prepared.forward();
        prepared.tensors.insert("out", self.tensor(random, queries, self.dtype, value_dim, out));
        prepared.tensors.insert("lse", self.tensor(random, queries, DType::F32, None, lse));
        prepared
    }
}

fn run_forward(device: &Device, call: &Call, candidate: Candidate<flashcore_kernels::Problem>) -> [Vec<f32>; 2] {
    let shape = call.output_shape();
    let mut out = Tensor::zeros(device, call.dtype(), &shape).unwrap();
    let mut lse = Tensor::zeros(device, DType::F32, &shape[..shape.len() - 1]).unwrap();
    let results = call.results(device, out.view_mut(), Some(lse.view_mut())).unwrap();
    // SAFETY: the candidate and the results are this call's, on this device.
    unsafe { run(candidate, device, call, &results) }.unwrap();
    [out, lse].map(|tensor| tensor.to_f32().unwrap())
}

impl Prepared<'_> {
    pub fn upload(&self, device: &Device) -> Memory {
        self.tensors.iter().map(|(&name, tensor)| (name, tensor.upload(device))).collect()
    }

    /// A tensor's values, row-major.
    pub fn values(&self, name: &str) -> Vec<f32> {
        self.tensors[name].read(&self.tensors[name].upload(&Device::cpu()))
    }

    /// Raises `lse`, as keys outside the call would.
    pub fn raise_lse(&mut self, by: f32) {
        let values: Vec<f32> = self.values("lse").iter().map(|lse| lse + by).collect();
        let shape = self.batch.queries.shape(self.batch.options.layout);
        self.tensors.insert("lse", Strided::plain(DType::F32, &shape, &values));
    }

    /// Replaces a table of lengths or offsets, which the forward pass has not seen.
    pub fn set_table(&mut self, name: &'static str, entries: &[usize]) {
        self.tensors.insert(name, table(entries.iter().copied()));
    }

    /// What the rules read, if there are any.
    pub fn captures<'m>(&self, memory: &'m Memory) -> Option<Captures<'m>> {
        self.batch.options.rules.as_ref()?;
        let scalars = Captures::new().int(expressions::INT_SCALAR).float(expressions::FLOAT_SCALAR);
        let names = TABLES.into_iter().take(self.batch.tables.len());
        Some(names.fold(scalars, |captures, name| captures.table(self.tensors[name].view(&memory[name]))))
    }

    fn inputs<'m>(&self, memory: &'m Memory, captures: &'m Option<Captures<'m>>) -> AttentionInputs<'m> {
        let view = |name| self.tensors[name].view(&memory[name]);
        let mut inputs = AttentionInputs::new(view("q"), view("k"), view("v"));
        for &name in self.tensors.keys() {
            inputs = match name {
                "mask" => inputs.mask(view(name)),
                "block_mask" => inputs.block_mask(view(name), self.batch.mask_block),
                "alibi_slopes" => inputs.alibi_slopes(view(name)),
                "sinks" => inputs.sinks(view(name)),
                "dropout_seed" => inputs.dropout_seed(view(name)),
                "kv_lens" => inputs.kv_lens(view(name)),
                "kv_starts" => inputs.kv_starts(view(name)),
                "q_lens" => inputs.q_lens(view(name)),
                "cu_seqlens_q" => inputs.cu_seqlens_q(view(name)),
                "cu_seqlens_k" => inputs.cu_seqlens_k(view(name)),
                _ => inputs,
            };
        }
        if let Some(captures) = captures {
            inputs = inputs.captures(captures);
        }
        inputs
    }

    fn forward(&self) -> [Vec<f32>; 2] {
        let cpu = Device::cpu();
        let memory = self.upload(&cpu);
        let captures = self.captures(&memory);
        let call = Call::new(&cpu, &self.batch.options, &self.inputs(&memory, &captures)).unwrap();
        run_forward(&cpu, &call, call.problem.ranked(Hardware::of(&cpu), Scope::Defaults).unwrap().remove(0))
    }

    /// Holds some of a device's forward kernels against the reference.
    pub fn check_forward(&self, random: &mut Rng, device: &Device, scope: Scope, context: &str) {
        let [on_host, on_device] = [&Device::cpu(), device].map(|device| self.upload(device));
        let [host_captures, captures] = [&on_host, &on_device].map(|memory| self.captures(memory));
        let host_call = Call::new(&Device::cpu(), &self.batch.options, &self.inputs(&on_host, &host_captures)).unwrap();
        let call = Call::new(device, &self.batch.options, &self.inputs(&on_device, &captures)).unwrap();
        for candidate in pick(random, device, call.problem.candidates(Hardware::of(device), scope).unwrap()) {
            let name = candidate.name.clone();
            let [out, lse] = run_forward(device, &call, candidate);
            let stride = flashcore_runtime::sample::stride(lse.len(), CHECKED_ROWS);
            let accuracy = reference::Accuracy::of(&host_call, &out, Some(&lse), stride).unwrap();
            assert!(accuracy.is_within_bounds(), "{context}, {name} on {device}: {:?}: {accuracy:?}", call.problem);
        }
    }

    pub fn call<'m>(
        &self,
        device: &Device,
        memory: &'m Memory,
        captures: &'m Option<Captures<'m>>,
    ) -> BackwardCall<'m> {
        let view = |name| self.tensors[name].view(&memory[name]);
        let mut inputs = BackwardInputs::new(self.inputs(memory, captures), view("out"), view("lse"), view("d_out"));
        if self.batch.has_d_lse {
            inputs = inputs.d_lse(view("d_lse"));
        }
        if self.batch.mask_gradient {
            inputs = inputs.mask_gradient();
        }
        for &table in &self.batch.table_gradients {
            inputs = inputs.table_gradient(table);
        }
        BackwardCall::new(device, &self.batch.options, &inputs).unwrap()
    }

    /// Runs one of the call's candidates on outputs that hold NaN, and gives the row-major gradients and any fault.
    pub fn run(
        &self,
        random: &mut Rng,
        device: &Device,
        call: &BackwardCall,
        candidate: Candidate<flashcore_kernels::Backward>,
    ) -> (Vec<Vec<f32>>, Result<()>) {
        let mut layouts = Vec::new();
        for (at, form) in call.gradient_forms().into_iter().enumerate() {
            // After those of Q, K, V, the mask and the sinks come the tables' gradients, which are contiguous.
            let lay = if at < 5 { self.batch.lay } else { PLAIN };
            layouts.extend(form.map(|(dtype, shape)| lay(random, dtype, shape, &[])));
        }
        let mut memory: Vec<Tensor> = layouts.iter().map(|layout| layout.upload(device)).collect();
        let views = layouts.iter().zip(&mut memory).map(|(layout, memory)| layout.view_mut(memory));
        let gradients = call.sorted_gradients(device, call.sort_gradients(views)).unwrap();
        // SAFETY: the candidate and the gradients are this call's, on this device.
        let outcome = unsafe { run(candidate, device, call, &gradients) };
        (layouts.iter().zip(&memory).map(|(layout, memory)| layout.read(memory)).collect(), outcome)
    }

    pub fn assert_accurate(&self, gradients: &[Vec<f32>], context: &str) {
        let cpu = Device::cpu();
        let memory = self.upload(&cpu);
        let captures = self.captures(&memory);
        let call = self.call(&cpu, &memory, &captures);
        let accuracy = Accuracy::of(&call, gradients, CHECKED_ROWS).unwrap();
        assert!(accuracy.is_within_bounds(), "{context}: {:?}: {accuracy:?}", call.problem);
        assert!(gradients.iter().flatten().all(|value| value.is_finite()), "{context}: {:?}: not finite", call.problem);
        let visibility = Visibility::of(self.batch);
        let keys = self.batch.keys.rows(self.batch.options.layout);
        for (gradient, columns) in gradients[1..].iter().zip(self.batch.head_dims) {
            for (values, key) in gradient.chunks(columns).zip(&keys) {
                let is_seen = key.is_some_and(|key| visibility.is_seen(key));
                assert!(is_seen || values.iter().all(|&value| value == 0.0), "{context}: a hidden key has a gradient");
            }
        }
    }
}
