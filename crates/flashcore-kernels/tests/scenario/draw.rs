//! Draws a random batch.

use fastrand::Rng;
use flashcore_kernels::{Alignment, Layout, Options};
use flashcore_runtime::DType::{self, BF16, F16, F32};
use flashcore_runtime::sample::normal;
use flashcore_runtime::testing::Strided;

use super::batch::{Batch, PLAIN};
use super::side::{Side, Storage, Table};

pub fn one_of<T: Copy>(random: &mut Rng, items: &[T]) -> T {
    items[random.usize(..items.len())]
}

fn one_in(random: &mut Rng, odds: u32) -> bool {
    random.u32(..odds) == 0
}

/// What a family of batches draws from. An entry that is listed twice is twice as likely.
#[derive(Clone, Copy)]
pub struct Menu {
    /// Of the queries and of the cache.
    pub types: &'static [[DType; 2]],
    /// Of a key and of a value.
    pub sizes: &'static [[usize; 2]],
    /// The query heads for each KV head.
    pub groups: &'static [usize],
    pub most_queries: &'static [usize],
    pub most_keys: &'static [usize],
    /// Zero is for a cache without pages.
    pub page_sizes: &'static [usize],
    pub scales: &'static [Option<f32>],
    pub windows: &'static [[Option<usize>; 2]],
    /// The keys are a cache, which has lengths, and may go with draft tokens. There is no dropout.
    pub is_cache: bool,
    /// Whether a backward pass follows.
    pub has_gradients: bool,
    pub is_latent: bool,
    pub selects: bool,
    /// Then only what goes with a shared prefix is drawn.
    pub shares_prefixes: bool,
    /// Whether masks, biases and sinks may be drawn.
    pub has_masks: bool,
}

/// Every feature that training has too, and pages.
pub const ANY_CALL: Menu = Menu {
    types: &[[F16; 2], [F16; 2], [BF16; 2], [BF16; 2], [F32; 2]],
    sizes: &[
        [64, 64],
        [64, 64],
        [128, 128],
        [128, 128],
        [80, 80],
        [96, 96],
        [192, 128],
        [192, 192],
        [256, 256],
        [40, 24],
        [7, 3],
        [320, 288],
        [512, 512],
    ],
    groups: &[1, 1, 2, 3, 4],
    most_queries: &[1, 1, 3, 70, 130, 200],
    most_keys: &[1, 17, 130, 200, 300, 700],
    page_sizes: &[0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 5, 16, 64, 256],
    scales: &[None, None, None, None, None, Some(0.0), Some(-0.2), Some(0.5), Some(1.0)],
    windows: &[[None; 2], [None; 2], [None; 2], [Some(20), None], [Some(150), Some(9)], [Some(0); 2]],
    is_cache: false,
    has_gradients: false,
    is_latent: false,
    selects: false,
    shares_prefixes: false,
    has_masks: true,
};

impl Menu {
    pub fn draw(&self, random: &mut Rng) -> Batch {
        let sequences = if self.shares_prefixes { random.usize(2..7) } else { random.usize(1..4) };
        let kv_heads = if self.is_latent { 1 } else { random.usize(1..3) };
        let heads = kv_heads * one_of(random, self.groups);
        let is_packed = one_in(random, 3);
        let most_queries = one_of(random, self.most_queries);
        let mut queries = draw_side(random, sequences, most_queries, heads, is_packed);
        if one_in(random, 5) {
            shorten(random, &mut queries);
        }
        let keys = self.draw_keys(random, sequences, kv_heads, is_packed);
        let [dtype, cache_dtype] = one_of(random, self.types);
        let mut batch = Batch {
            cache_dtype,
            head_dims: one_of(random, self.sizes),
            is_latent: self.is_latent,
            // One odd tensor among so many takes a call off its best kernel, so half of the batches have none.
            lay: if self.is_cache || random.bool() { PLAIN } else { Strided::random },
            fills_padding: !one_in(random, 4),
            has_d_lse: one_in(random, 3),
            ..Batch::plain(dtype, queries, keys, 0, self.draw_options(random))
        };
        if !self.has_gradients && !self.is_cache && batch.keys.storage == Storage::Batched {
            batch.broadcasts = [one_in(random, 6), one_in(random, 6)];
        }
        if self.selects {
            batch.selected = Some(draw_selection(random, &batch));
        }
        add_scales(random, &mut batch);
        if self.has_masks {
            self.add_masks(random, &mut batch);
        }
        batch
    }

    fn draw_options(&self, random: &mut Rng) -> Options {
        let is_top_left = !self.shares_prefixes && one_in(random, if self.is_cache { 4 } else { 2 });
        Options {
            layout: one_of(random, &[Layout::Bhsd, Layout::Bshd]),
            scale: one_of(random, self.scales),
            softcap: if self.has_masks && one_in(random, 5) { 5.0 } else { 0.0 },
            causal: random.bool(),
            window: if self.shares_prefixes { [None; 2] } else { one_of(random, self.windows) },
            alignment: Some(if is_top_left { Alignment::TopLeft } else { Alignment::BottomRight }),
            batch_invariant: !self.is_cache && one_in(random, 8),
            dropout: if !self.is_cache && one_in(random, 4) { 0.3 } else { 0.0 },
            shares_prefixes: self.shares_prefixes,
            ..Options::default()
        }
    }

    fn draw_keys(&self, random: &mut Rng, sequences: usize, heads: usize, queries_are_packed: bool) -> Side {
        let most = one_of(random, self.most_keys);
        let mut keys = match one_of(random, self.page_sizes) {
            0 => draw_side(random, sequences, most, heads, queries_are_packed && !self.is_cache),
            page_size => Side::paged(self.draw_pages(random, sequences, most.div_ceil(page_size)), page_size, heads),
        };
        keys.has_lengths |= self.is_cache;
        if keys.has_lengths || one_in(random, 4) {
            // The longer of two draws, so that most sequences take several steps.
            for valid in &mut keys.valid {
                let mut length = || if one_in(random, 4) { valid.end } else { random.usize(..=valid.end) };
                valid.end = length().max(length());
            }
        }
        if !self.shares_prefixes && one_in(random, 5) {
            keys.valid.iter_mut().for_each(|valid| valid.start = random.usize(..=valid.end));
        }
        keys
    }

    fn draw_pages(&self, random: &mut Rng, sequences: usize, slots: usize) -> Vec<Vec<usize>> {
        let mut order: Vec<usize> = (0..sequences * slots).collect();
        random.shuffle(&mut order);
        let mut pages: Vec<Vec<usize>> = order.chunks(slots).map(<[usize]>::to_vec).collect();
        for sequence in (1..sequences).filter(|_| self.shares_prefixes) {
            let common = one_of(random, &[0, slots / 3, slots / 2, slots / 2, slots]);
            let before = pages[sequence - 1].clone();
            pages[sequence][..common].copy_from_slice(&before[..common]);
        }
        pages
    }

    fn add_masks(&self, random: &mut Rng, batch: &mut Batch) {
        let heads = batch.queries.heads;
        let per_head: Vec<f32> = (0..heads).map(|_| random.f32() / 4.0).collect();
        let per_head = Strided::plain(F32, &[heads], &per_head);
        if one_in(random, 5) {
            batch.extras.insert("sinks", per_head.clone());
        }
        if self.is_cache && one_in(random, 5) {
            let shape = [batch.queries.token_shape(), vec![batch.queries.longest().min(16)]].concat();
            let shown: Vec<f32> = (0..shape.iter().product()).map(|_| f32::from(!one_in(random, 4))).collect();
            batch.extras.insert("draft_mask", Strided::plain(DType::Bool, &shape, &shown));
        }
        if self.shares_prefixes {
            return;
        }
        if one_in(random, 5) {
            batch.extras.insert("alibi_slopes", per_head);
        }
        if one_in(random, 3) {
            let own_type = if batch.dtype.size() == 1 { BF16 } else { batch.dtype };
            let dtype = one_of(random, &[DType::Bool, F32, own_type]);
            batch.mask_gradient = dtype != DType::Bool && !one_in(random, 4);
            batch.extras.insert("mask", draw_mask(random, batch, dtype, [1, 1]));
        }
        if one_in(random, 5) {
            batch.mask_block = one_of(random, &[[16, 16], [48, 48], [64, 128], [1, 50]]);
            batch.extras.insert("block_mask", draw_mask(random, batch, DType::Bool, batch.mask_block));
        }
    }
}

fn draw_side(random: &mut Rng, sequences: usize, most_rows: usize, heads: usize, is_packed: bool) -> Side {
    if !is_packed {
        return Side::even(sequences, most_rows, heads);
    }
    let mut lengths: Vec<usize> = (0..sequences).map(|_| random.usize(..=most_rows)).collect();
    if !one_in(random, 4) {
        lengths[random.usize(..sequences)] = most_rows;
    }
    Side { storage: Storage::Packed(one_of(random, &[[0, 0], [0, 5], [2, 35]])), ..Side::packed(&lengths, 0, heads) }
}

fn shorten(random: &mut Rng, side: &mut Side) {
    side.has_lengths = true;
    side.valid.iter_mut().for_each(|valid| valid.end = random.usize(..=valid.end));
}

/// A mask over blocks of this size that hides about a third of them and some whole columns, and is broadcast along some axes.
fn draw_mask(random: &mut Rng, batch: &Batch, dtype: DType, [rows, columns]: [usize; 2]) -> Strided {
    let Batch { queries, keys, .. } = batch;
    let full = [queries.sequences(), queries.heads, queries.longest().div_ceil(rows), keys.longest().div_ceil(columns)];
    let shape = full.map(|extent| if one_in(random, 3) { 1 } else { extent });
    let hidden = if dtype == DType::Bool { 0.0 } else { f32::NEG_INFINITY };
    let mut values = normal(random.u64(..), shape.iter().product(), dtype);
    values.iter_mut().filter(|value| **value < -0.4).for_each(|value| *value = hidden);
    for row in values.chunks_mut(shape[3].max(1)) {
        row.iter_mut().skip(4).step_by(9).for_each(|value| *value = hidden);
    }
    Strided::random(random, dtype, &shape, &values)
}

/// Keys in any order, with empty slots among them, and one of them twice.
fn draw_selection(random: &mut Rng, batch: &Batch) -> Table {
    let slots = one_of(random, &[5, 64, 150, 300]);
    let shape = [batch.queries.token_shape(), vec![slots]].concat();
    let mut entries = vec![-1; shape.iter().product()];
    for (sequence, keys) in batch.keys.valid.iter().enumerate() {
        let first = batch.queries.first_token(sequence);
        for token in first..first + batch.queries.room[sequence] {
            let empty = vec![-1; slots.max(keys.end + 20) - keys.end];
            let mut row: Vec<i64> = (0..keys.end as i64).chain(empty).collect();
            random.shuffle(&mut row);
            row[1] = row[0];
            entries[token * slots..][..slots].copy_from_slice(&row[..slots]);
        }
    }
    (shape, entries)
}

/// Those of 8-bit tensors. They are mostly near 1, and now and then negative or zero.
fn add_scales(random: &mut Rng, batch: &mut Batch) {
    let all = [
        ("q_scale", batch.dtype, &batch.queries),
        ("k_scale", batch.cache_dtype, &batch.keys),
        ("v_scale", batch.cache_dtype, &batch.keys),
    ];
    for (name, dtype, side) in all.into_iter().take(if batch.is_latent { 2 } else { 3 }) {
        if dtype.size() == 1 && !one_in(random, 5) {
            let shapes = [[1, 1], [1, side.heads], [1, side.heads], [side.sequences(), side.heads]];
            let shape = &one_of(random, &shapes)[random.usize(..2)..];
            let mut draw = |_| (0.3 + random.f32()) * one_of(random, &[1.0, 1.0, 1.0, 1.0, 1.0, 1.0, -1.0, 0.0]);
            let scales: Vec<f32> = (0..shape.iter().product()).map(&mut draw).collect();
            batch.extras.insert(name, Strided::plain(F32, shape, &scales));
        }
    }
}
