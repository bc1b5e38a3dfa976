//! A continuous-batching loop on an 8-bit paged cache. On a GPU every step is one launch of one captured graph.
//!
//! The model is a single layer of attention over made-up embeddings. `docs/serving.md` walks through it.
#![forbid(unsafe_code)]

mod scheduler;

use flashcore_api::{
    Alignment, Attention, AttentionInputs, CacheUpdate, DType, Device, Graph, PlanCache, Result, Rotary, Stream, Tensor,
};

use self::scheduler::{MAX_PAGES, MAX_SEQUENCES, MAX_TOKENS, PAGE_SIZE, PAGES, Request, Scheduler, Step};

const HEADS: usize = 4;
const KV_HEADS: usize = 2;
const HEAD_DIM: usize = 64;
/// No rotated value exceeds √2, and this makes that E4M3's largest.
const CACHE_SCALE: f32 = std::f32::consts::SQRT_2 / 448.0;
const ROTARY_BASE: f32 = 10_000.0;

/// All that a step reads and writes. A graph holds their addresses, so each is made once and rewritten.
struct Layer {
    plans: PlanCache,
    /// The step's queries, keys and values.
    new: [Tensor; 3],
    rotated_q: Tensor,
    out: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    scale: Tensor,
    cos: Tensor,
    sin: Tensor,
    token_starts: Tensor,
    lengths: Tensor,
    page_table: Tensor,
    page_copies: Tensor,
}

impl Layer {
    fn new(device: &Device) -> Result<Self> {
        let tokens = |heads| Tensor::zeros(device, DType::BF16, &[MAX_TOKENS, heads, HEAD_DIM]);
        let cache = || Tensor::zeros(device, DType::E4M3, &[PAGES, PAGE_SIZE, KV_HEADS, HEAD_DIM]);
        let table = |shape: &[usize]| Tensor::zeros(device, DType::I32, shape);
        Ok(Self {
            plans: PlanCache::new(),
            new: [tokens(HEADS)?, tokens(KV_HEADS)?, tokens(KV_HEADS)?],
            rotated_q: tokens(HEADS)?,
            out: tokens(HEADS)?,
            k_cache: cache()?,
            v_cache: cache()?,
            scale: Tensor::from_slice(device, &[CACHE_SCALE], &[1])?,
            cos: rotary_table(device, f32::cos)?,
            sin: rotary_table(device, f32::sin)?,
            token_starts: table(&[MAX_SEQUENCES + 1])?,
            lengths: table(&[MAX_SEQUENCES])?,
            page_table: table(&[MAX_SEQUENCES, MAX_PAGES])?,
            page_copies: table(&[MAX_SEQUENCES, 2])?,
        })
    }

    /// Queues one step. Nothing in it depends on what the tensors hold, so it can be captured.
    fn queue(&mut self, stream: &Stream) -> Result<()> {
        self.plans.copy_pages(stream, &mut self.k_cache, &self.page_copies)?;
        self.plans.copy_pages(stream, &mut self.v_cache, &self.page_copies)?;

        let [q, k, v] = &self.new;
        let update = CacheUpdate::new((k, v), (&mut self.k_cache, &mut self.v_cache), &self.lengths)
            .cu_seqlens_q(&self.token_starts)
            .page_table(&self.page_table)
            .k_scale(&self.scale)
            .v_scale(&self.scale)
            .rotary(Rotary::new(&self.cos, &self.sin))
            .queries(q, &mut self.rotated_q);
        self.plans.append(Default::default(), stream, update)?;

        let inputs = AttentionInputs::new(&self.rotated_q, &self.k_cache, &self.v_cache)
            .cu_seqlens_q(&self.token_starts)
            .kv_lens(&self.lengths)
            .page_table(&self.page_table)
            .k_scale(&self.scale)
            .v_scale(&self.scale);
        let attention = Attention::new().causal().align(Alignment::BottomRight).share_prefixes();
        self.plans.attention(&attention, stream, inputs, &mut self.out, None)
    }

    fn write(&mut self, stream: &Stream, step: &Step) -> Result<()> {
        for (seed, tensor) in self.new.iter_mut().enumerate() {
            let embedded = embed(&step.tokens, seed, tensor.shape()[1] * HEAD_DIM);
            tensor.write_f32(stream, &embedded)?;
        }
        self.token_starts.write(stream, &step.token_starts)?;
        self.lengths.write(stream, &step.lengths)?;
        self.page_table.write(stream, step.page_table.as_flattened())?;
        self.page_copies.write(stream, step.page_copies.as_flattened())
    }
}

fn rotary_table(device: &Device, function: fn(f32) -> f32) -> Result<Tensor> {
    const PAIRS: usize = HEAD_DIM / 2;
    let shape = [MAX_PAGES * PAGE_SIZE, PAIRS];
    let angle = |place: usize| (place / PAIRS) as f32 / ROTARY_BASE.powf((place % PAIRS) as f32 / PAIRS as f32);
    let values: Vec<f32> = (0..shape[0] * PAIRS).map(angle).map(function).collect();
    Tensor::from_slice(device, &values, &shape)
}

/// Stands for a model's embedding and one of its projections: a row for each token, and zeros up to [`MAX_TOKENS`].
fn embed(tokens: &[u32], seed: usize, width: usize) -> Vec<f32> {
    let mut rows = vec![0.0; MAX_TOKENS * width];
    for (row, &token) in rows.chunks_mut(width).zip(tokens) {
        for (column, value) in row.iter_mut().enumerate() {
            *value = (((token as usize + 1) * (3 * column + seed + 1)) as f32).sin();
        }
    }
    rows
}

/// Stands for the output head: the next token is the largest column of the last one's row.
fn sample(out: &[f32], row: usize) -> u32 {
    let row = &out[row * HEADS * HEAD_DIM..][..HEADS * HEAD_DIM];
    (0..row.len()).max_by(|&a, &b| row[a].total_cmp(&row[b])).unwrap_or(0) as u32
}

fn main() -> Result<()> {
    let device = Device::best()?;
    let stream = device.new_stream()?;
    let mut layer = Layer::new(&device)?;
    let graph = if device.is_cuda() { Some(Graph::capture(&stream, || layer.queue(&stream))?) } else { None };

    let prompt = |length: u32| (0..length).map(|at| at * length % 251).collect();
    let mut waiting = vec![
        Request::new("late", prompt(9), 14),
        Request::new("short", prompt(5), 12),
        Request::new("long", prompt(90), 100),
    ];
    let mut scheduler = Scheduler::new();
    let mut steps = 0;
    while !waiting.is_empty() || !scheduler.running.is_empty() {
        // A request arrives every other step, and the long one forks as it decodes.
        if steps % 2 == 0 && scheduler.has_room() {
            scheduler.running.extend(waiting.pop());
        }
        if steps == 3 {
            let same_token = *scheduler.running[0].tokens.last().expect("it has a prompt");
            scheduler.fork(0, "long, forked", same_token);
        }
        let step = scheduler.next_step();
        layer.write(&stream, &step)?;
        match &graph {
            Some(graph) => graph.launch(&stream)?,
            None => layer.queue(&stream)?,
        }
        let out = layer.out.to_f32()?;
        layer.plans.check()?;
        steps += 1;
        for request in scheduler.finish_step(&step, |row| sample(&out, row)) {
            println!("step {steps}: {} ends with {:?}", request.name, &request.tokens[request.length - 5..]);
        }
    }
    println!("{steps} steps on {device}");
    Ok(())
}
