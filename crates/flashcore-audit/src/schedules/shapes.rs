//! The attention shapes that the schedule audit sweeps: what models and servers bring.

use fastrand::Rng;

#[derive(Clone, Copy)]
pub(super) struct Model {
    pub name: &'static str,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
}

const fn model(name: &'static str, heads: usize, kv_heads: usize, head_dim: usize) -> Model {
    Model { name, heads, kv_heads, head_dim }
}

pub(super) const MODELS: [Model; 8] = [
    model("Llama 3 8B", 32, 8, 128),
    model("Llama 2 7B", 32, 32, 128),
    model("Llama 3 70B", 64, 8, 128),
    model("Qwen2 7B", 28, 4, 128),
    model("Gemma 2 9B", 16, 8, 256),
    model("Phi-3 mini", 32, 32, 96),
    model("SmolLM2 135M", 9, 3, 64),
    model("GPT-2", 12, 12, 64),
];

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Form {
    /// Equal sequences, whose lengths the host knows.
    Batched,
    /// Packed queries and keys.
    Packed,
    /// Batched queries over a paged cache.
    Decoding,
    /// Packed queries over a paged cache.
    Serving,
}

pub(super) struct Shape {
    pub model: Model,
    pub form: Form,
    pub is_causal: bool,
    /// The queries and the keys of each sequence.
    pub lengths: Vec<[usize; 2]>,
    /// Whether each block of [`MASK_BLOCK`] queries and keys is open, for one head or for all in turn.
    pub block_mask: Option<Vec<bool>>,
}

pub(super) const MASK_BLOCK: usize = 128;

impl Shape {
    pub fn causal(model: Model, form: Form, lengths: Vec<[usize; 2]>) -> Self {
        Self { model, form, is_causal: true, lengths, block_mask: None }
    }

    pub fn total(&self, side: usize) -> usize {
        self.lengths.iter().map(|lengths| lengths[side]).sum()
    }

    /// Over all heads, if there is a block mask.
    pub fn scores_in_open_blocks(&self) -> Option<usize> {
        let mask = self.block_mask.as_ref()?;
        let length = self.longest(0);
        let side = length.div_ceil(MASK_BLOCK);
        let extent = |block: usize| MASK_BLOCK.min(length - block % side * MASK_BLOCK);
        let open = (0..mask.len()).filter(|&at| mask[at]).map(|at| extent(at / side) * extent(at));
        Some(open.sum::<usize>() * self.model.heads / (mask.len() / side / side))
    }

    pub fn longest(&self, side: usize) -> usize {
        self.lengths.iter().map(|lengths| lengths[side]).max().unwrap_or(0)
    }
}

impl std::fmt::Display for Shape {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let [queries, keys] = [0, 1].map(|side| self.total(side));
        write!(f, "{}, {} sequences, {queries} queries, {keys} keys", self.model.name, self.lengths.len())
    }
}

/// Spread evenly over the octaves between the two, as real lengths are.
fn length_between(random: &mut Rng, least: usize, most: usize) -> usize {
    (least as f64 * (most as f64 / least as f64).powf(random.f64())) as usize
}

fn for_each_model(count: usize, seed: u64, draw: impl Fn(&mut Rng, Model) -> Shape) -> Vec<Shape> {
    let mut random = Rng::with_seed(seed);
    MODELS.into_iter().flat_map(|model| vec![model; count]).map(|model| draw(&mut random, model)).collect()
}

fn prompts(random: &mut Rng, most_sequences: usize, longest: usize) -> Vec<[usize; 2]> {
    (0..length_between(random, 2, most_sequences)).map(|_| [length_between(random, 16, longest); 2]).collect()
}

fn decoding(random: &mut Rng) -> Vec<[usize; 2]> {
    (0..length_between(random, 1, 200)).map(|_| [1, length_between(random, 100, 32_768)]).collect()
}

fn one_prompt() -> Vec<Shape> {
    // The step is prime, so the lengths fall anywhere in a tile. Pairs of tiles do worst at the first.
    let lengths = || [1152].into_iter().chain((131..8192).step_by(139));
    let of_model = |model| lengths().map(move |length| Shape::causal(model, Form::Batched, vec![[length; 2]]));
    MODELS.into_iter().flat_map(of_model).collect()
}

/// Eight heads of 64 columns, not causal.
fn latency_grid() -> Vec<Shape> {
    let encoder = model("an encoder", 8, 8, 64);
    let cell =
        |length, batch| Shape { is_causal: false, ..Shape::causal(encoder, Form::Batched, vec![[length; 2]; batch]) };
    [128, 256, 512].into_iter().flat_map(|length| [8, 16, 32].map(|batch| cell(length, batch))).collect()
}

fn equal_sequences(random: &mut Rng, model: Model) -> Shape {
    let lengths = vec![[length_between(random, 200, 4096); 2]; length_between(random, 2, 12)];
    Shape { is_causal: random.u32(..3) > 0, ..Shape::causal(model, Form::Batched, lengths) }
}

fn chunk_of_prompt(random: &mut Rng, model: Model) -> Shape {
    let queries = length_between(random, 32, 2048);
    let form = if random.bool() { Form::Batched } else { Form::Serving };
    Shape::causal(model, form, vec![[queries, queries + length_between(random, 2048, 32_768)]])
}

fn ragged_prompts(random: &mut Rng, model: Model) -> Shape {
    Shape { is_causal: random.u32(..3) > 0, ..Shape::causal(model, Form::Packed, prompts(random, 40, 4096)) }
}

/// A band, a first column that all see, a few rows that see all, and random blocks.
fn block_masked(random: &mut Rng, model: Model) -> Shape {
    let length = length_between(random, 1500, 6000);
    let side = length.div_ceil(MASK_BLOCK);
    let heads = if random.bool() { 1 } else { model.heads };
    let mut is_open =
        |row: usize, column: usize| row.abs_diff(column) < 2 || column == 0 || row % 11 == 3 || random.u32(..12) == 0;
    let mask = (0..heads * side * side).map(|at| is_open(at / side % side, at % side)).collect();
    Shape { is_causal: false, block_mask: Some(mask), ..Shape::causal(model, Form::Batched, vec![[length; 2]]) }
}

fn uneven_decoding() -> Vec<Shape> {
    let one_long = |model| Shape::causal(model, Form::Decoding, [vec![[1, 1024]; 31], vec![[1, 32_768]]].concat());
    let drawn = |random: &mut Rng, model| {
        let form = if random.bool() { Form::Decoding } else { Form::Serving };
        Shape::causal(model, form, decoding(random))
    };
    MODELS.into_iter().map(one_long).chain(for_each_model(14, 5, drawn)).collect()
}

fn mixed(random: &mut Rng, model: Model) -> Shape {
    let mut lengths = [decoding(random), prompts(random, 5, 4096)].concat();
    random.shuffle(&mut lengths);
    Shape::causal(model, Form::Serving, lengths)
}

/// The sweeps that have limits of their own.
pub(super) const EQUAL_SEQUENCES: &str = "forward: a batch of equal sequences";
pub(super) const CHUNKS: &str = "forward: a chunk of a long prompt";
pub(super) const BLOCK_MASKS: &str = "forward: block masks";
pub(super) const BACKWARD_BLOCK_MASKS: &str = "backward: block masks";

pub(super) fn sweeps() -> Vec<(&'static str, Vec<Shape>)> {
    vec![
        ("forward: one causal prompt of any length", one_prompt()),
        ("forward: the latency grid", latency_grid()),
        (EQUAL_SEQUENCES, for_each_model(10, 1, equal_sequences)),
        (CHUNKS, for_each_model(8, 2, chunk_of_prompt)),
        ("forward: ragged prompts", for_each_model(15, 3, ragged_prompts)),
        (BLOCK_MASKS, for_each_model(3, 4, block_masked)),
        ("forward: uneven decoding", uneven_decoding()),
        ("forward: prompts and decoding in one batch", for_each_model(15, 6, mixed)),
    ]
}

/// Enough tokens for a step of training on one GPU.
fn training_batch(random: &mut Rng, model: Model) -> Shape {
    let length = length_between(random, 400, 8192);
    let sequences = length_between(random, 4096, 12_288).div_ceil(length);
    Shape { is_causal: random.u32(..3) > 0, ..Shape::causal(model, Form::Batched, vec![[length; 2]; sequences]) }
}

fn packed_documents(random: &mut Rng, model: Model) -> Shape {
    let mut left = length_between(random, 4096, 16_384);
    let mut lengths = Vec::new();
    while left > 0 {
        let length = length_between(random, 100, 6000).min(left);
        lengths.push([length; 2]);
        left -= length;
    }
    Shape::causal(model, Form::Packed, lengths)
}

fn one_short_sequence(random: &mut Rng, model: Model) -> Shape {
    Shape::causal(model, Form::Batched, vec![[length_between(random, 500, 3000); 2]])
}

/// An image's patches that attend to a caption.
fn few_keys(random: &mut Rng, model: Model) -> Shape {
    let lengths = vec![[length_between(random, 1024, 8192), length_between(random, 60, 300)]; random.usize(1..4)];
    Shape { is_causal: false, ..Shape::causal(model, Form::Batched, lengths) }
}

pub(super) fn backward_sweeps() -> Vec<(&'static str, Vec<Shape>)> {
    vec![
        ("backward: a batch of equal sequences", for_each_model(3, 7, training_batch)),
        ("backward: packed documents", for_each_model(2, 8, packed_documents)),
        ("backward: one short sequence", for_each_model(2, 9, one_short_sequence)),
        ("backward: few keys", for_each_model(1, 10, few_keys)),
        (BACKWARD_BLOCK_MASKS, for_each_model(1, 11, block_masked)),
    ]
}
