//! The path for many queries. They lie along the vector lanes, in panels of a few vectors. So the softmax needs no sum
//! across lanes, and K and V are broadcast from the rows that they are stored in.
//!
//! Each tile of K and V is packed once, and each panel then takes three steps: `Sᵀ = K·Qᵀ`, the softmax of `Sᵀ`, and
//! `Oᵀ += Vᵀ·Pᵀ`.

use std::ops::Range;

use bytemuck::{Zeroable, cast_slice, cast_slice_mut};
use flashcore_runtime::cpu::{
    Arena, Lines, PANEL_VECTORS, Panel, Scalars, Scratch, Simd, Word, columns_of_square, mul_add, multiply, outlined,
    tile_rows,
};

use super::softmax::{Softmax, VECTORS_AT_ONCE};
use super::task::{Destination, KeyTile, Sums, Task};
use crate::host::{AcrossQueries, Block, Class, Fetcher, TILE_KEYS, Tile};
use crate::problem::MaskType;

/// The fewest rows of the next tile that one panel fetches. A mask may leave only a few panels to fetch them all.
const LEAST_FETCHED_KEYS: usize = 16;

/// # Safety
/// `S` comes from an instruction set that has `word` for the task's type.
#[inline(always)]
pub(super) unsafe fn attend<S: Simd>(simd: S, word: Word, task: &Task, destination: &mut Destination) {
    let sizes = Sizes::new::<S>(task, word);
    let mut scratch = Scratch::new(sizes.scratch_vectors::<S>() * size_of::<S::f32s>());
    let mut arena = scratch.arena();
    let panels = arena.take::<Panel<S>>(sizes.panels * sizes.panel_lines::<S>());
    let mut prefill = Prefill::new(simd, word, task, sizes, &mut arena);

    for index in 0..sizes.panels {
        outlined(
            simd,
            #[inline(always)]
            || prefill.start_panel(&mut QueryPanel::new(task, sizes, panels, index)),
        );
    }
    let mut next = task.tile_from(simd, task.keys.start);
    while let Some(tile) = &next {
        outlined(
            simd,
            #[inline(always)]
            || prefill.pack(tile),
        );
        let keys = tile.keys.clone();
        next = task.tile_from(simd, keys.end);
        let is_last = next.is_none();
        if is_last {
            next = task.tile_of_next(simd);
        }
        let mut upcoming = Upcoming { tile: next.as_ref(), fetched_keys: 0, ending: is_last.then_some(&*destination) };
        for index in 0..sizes.panels {
            // SAFETY: the caller's promise.
            unsafe { prefill.visit(&mut QueryPanel::new(task, sizes, panels, index), &keys, &mut upcoming) };
        }
        if is_last {
            break;
        }
    }
    for index in 0..sizes.panels {
        outlined(
            simd,
            #[inline(always)]
            || prefill.finish_panel(&QueryPanel::new(task, sizes, panels, index), destination),
        );
    }
}

/// What is wanted after the packed tile, and is fetched during its products.
struct Upcoming<'a> {
    tile: Option<&'a KeyTile>,
    fetched_keys: usize,
    /// If the task ends then, where its rows go. The next task's queries are wanted too.
    ending: Option<&'a Destination<'a>>,
}

#[derive(Clone, Copy)]
struct Sizes {
    /// The words of a query or a key.
    depth: usize,
    /// The vectors of a packed query or key, and of a packed value.
    key_pitch: usize,
    value_pitch: usize,
    /// The vectors that the task's rows fill, and the panels that hold those.
    vectors: usize,
    panels: usize,
    /// Each panel's share of the next tile to fetch.
    fetched_keys: usize,
}

impl Sizes {
    #[inline(always)]
    fn new<S: Simd>(task: &Task, word: Word) -> Self {
        let storage = &task.context.host.problem.storage;
        let depth = word.count(storage.head_dim);
        let vectors = task.block.len().div_ceil(S::F32_LANES);
        let panels = vectors.div_ceil(PANEL_VECTORS);
        Self {
            depth,
            key_pitch: depth.div_ceil(S::F32_LANES),
            value_pitch: storage.value_dim.div_ceil(S::F32_LANES),
            vectors,
            panels,
            fetched_keys: TILE_KEYS.div_ceil(panels).max(LEAST_FETCHED_KEYS),
        }
    }

    /// Those of a [`QueryPanel`]: its peaks, its sums, `Qᵀ` and `Oᵀ`.
    #[inline(always)]
    fn panel_lines<S: Simd>(self) -> usize {
        2 + (self.key_pitch + self.value_pitch) * S::F32_LANES
    }

    /// The panels and the scores, a tile of K and of V, and a vector's rows of biases.
    #[inline(always)]
    fn scratch_vectors<S: Simd>(self) -> usize {
        (self.panels * self.panel_lines::<S>() + TILE_KEYS) * PANEL_VECTORS
            + TILE_KEYS * (self.key_pitch + self.value_pitch + 1)
    }

    /// The first vector of a panel. One vector alone multiplies slowly, so the last two panels share four evenly.
    #[inline(always)]
    fn first_vector(self, panel: usize) -> usize {
        let first = self.vectors.min(panel * PANEL_VECTORS);
        if panel > 0 && first + 1 == self.vectors { first - 1 } else { first }
    }
}

/// Up to a panel's width of a task's rows, and what they keep from tile to tile.
struct QueryPanel<'a, S: Simd> {
    block: Block<'a>,
    first_row: usize,
    vectors: usize,
    peaks: &'a mut Panel<S>,
    sums: &'a mut Panel<S>,
    /// A line for each word of a query.
    queries: &'a mut [Panel<S>],
    /// A line for each column of the output.
    out: &'a mut [Panel<S>],
}

impl<'a, S: Simd> QueryPanel<'a, S> {
    #[inline(always)]
    fn new(task: &Task<'a>, sizes: Sizes, all: &'a mut [Panel<S>], index: usize) -> Self {
        let vectors = sizes.first_vector(index)..sizes.first_vector(index + 1);
        let rows = vectors.start * S::F32_LANES..task.block.len().min(vectors.end * S::F32_LANES);
        let lines = &mut all[index * sizes.panel_lines::<S>()..][..sizes.panel_lines::<S>()];
        let [peaks, sums, rest @ ..] = lines else { unreachable!("a panel has its peaks and sums") };
        let (queries, out) = rest.split_at_mut(sizes.key_pitch * S::F32_LANES);
        Self { first_row: rows.start, block: task.block.part(rows), vectors: vectors.len(), peaks, sums, queries, out }
    }
}

/// A task's working memory.
struct Prefill<'a, S: Simd> {
    simd: S,
    word: Word,
    task: &'a Task<'a>,
    sizes: Sizes,
    /// A line for each key of a tile: its scores, and then its weights.
    scores: &'a mut [Panel<S>],
    /// The packed tile. Before the first and after the last, these hold a panel's queries and its output.
    k: &'a mut [S::f32s],
    v: &'a mut [S::f32s],
    biases: &'a mut [S::f32s],
    /// Each one's [`Word::least_term`], which tells a product whether it may flush subnormal numbers.
    least_query: f32,
    least_key: f32,
    least_value: f32,
    /// The largest magnitudes, which bound the scores. They are found only where a bias may outweigh a tile.
    largest_key: Option<f32>,
    largest_query: f32,
}

impl<'a, S: Simd> Prefill<'a, S> {
    #[inline(always)]
    fn new(simd: S, word: Word, task: &'a Task<'a>, sizes: Sizes, arena: &mut Arena<'a>) -> Self {
        Self {
            simd,
            word,
            task,
            sizes,
            scores: arena.take(TILE_KEYS),
            k: arena.take(TILE_KEYS * sizes.key_pitch),
            v: arena.take(TILE_KEYS * sizes.value_pitch),
            biases: arena.take(TILE_KEYS),
            least_query: f32::MAX,
            least_key: f32::MAX,
            least_value: f32::MAX,
            largest_key: None,
            largest_query: 0.0,
        }
    }

    /// Loads a panel's queries, and empties the rest of it.
    #[inline(always)]
    fn start_panel(&mut self, panel: &mut QueryPanel<S>) {
        let Self { simd, word, .. } = *self;
        let context = self.task.context;
        let lanes = S::F32_LANES;
        let pitch = self.sizes.key_pitch;
        let packed = &mut self.k[..panel.vectors * lanes * pitch];
        self.task.queries(&panel.block).pack_along(simd, word, 0..panel.vectors * lanes, packed, pitch);
        let packed = cast_slice_mut::<_, f32>(packed);
        word.apply_sign(context.rules.query_sign, packed);
        self.least_query = self.least_query.min(word.least_term(packed));
        if matches!(context.host.problem.scoring.mask, Some(MaskType::Additive(_))) {
            // This order keeps a NaN.
            self.largest_query = std::cmp::max_by(self.largest_query, word.largest_term(packed), f32::total_cmp);
        }
        for vector in 0..panel.vectors {
            for (square, lines) in panel.queries.chunks_exact_mut(lanes).enumerate() {
                let columns =
                    columns_of_square(simd, &packed[(vector * lanes * pitch + square) * lanes..], pitch * lanes);
                for (line, column) in lines.iter_mut().zip(&columns) {
                    line[vector] = *column;
                }
            }
        }
        *panel.peaks = [simd.splat_f32s(f32::NEG_INFINITY); PANEL_VECTORS];
        *panel.sums = Zeroable::zeroed();
        panel.out.fill(Zeroable::zeroed());
    }

    #[inline(always)]
    fn pack(&mut self, tile: &KeyTile) {
        let Self { simd, word, sizes, .. } = *self;
        let keys = tile.keys.len().next_multiple_of(VECTORS_AT_ONCE);
        tile.k.pack_along(simd, word, 0..keys, self.k, sizes.key_pitch);
        self.least_key = word.least_term(cast_slice(&self.k[..keys * sizes.key_pitch]));
        self.largest_key = None;
        tile.v.pack_across(simd, word, self.v, sizes.value_pitch);
        self.least_value = word.least_term(cast_slice(&self.v[..word.count(tile.keys.len()) * sizes.value_pitch]));
    }

    /// Adds the packed tile, which has these keys, to a panel.
    ///
    /// # Safety
    /// As for [`attend`].
    #[inline(always)]
    unsafe fn visit(&mut self, panel: &mut QueryPanel<S>, keys: &Range<usize>, upcoming: &mut Upcoming) {
        let context = self.task.context;
        let Some(class) = context.visibility.classify(self.simd, &panel.block, keys) else { return };
        if self.is_outweighed(panel, keys.len(), class) {
            return;
        }
        let mask = context.visibility.mask(&panel.block, keys, class);
        let visible = context.visibility.visible(self.simd, &panel.block, keys, class, mask.as_ref(), VECTORS_AT_ONCE);
        let alibi = context.rules.alibi(&panel.block, keys.start);
        let bias = mask.as_ref().filter(|_| class.has_bias());
        let tile = Tile { visible: visible.as_ref(), bias, alibi: alibi.as_ref() };
        let Some(stairs) = Stairs::new::<S>(&tile, panel.block.len(), keys.len()) else { return };

        let out;
        let next_queries;
        let mut fetcher = Fetcher::default();
        if let Some(next) = upcoming.tile {
            let first = upcoming.fetched_keys;
            upcoming.fetched_keys += self.sizes.fetched_keys;
            fetcher.add(&next.k, first..upcoming.fetched_keys);
            fetcher.add(&next.v, first..upcoming.fetched_keys);
        }
        if let Some(destination) = upcoming.ending {
            out = destination.rows(&panel.block);
            next_queries = self.task.queries_of_next(panel.first_row..panel.first_row + panel.block.len());
            for rows in [&out, &next_queries].into_iter().flatten() {
                fetcher.add(rows, 0..rows.len());
            }
        } else if let Some(mask) = &mask {
            fetcher.add_following(mask);
        }
        let product_rows = stairs.scored_end(PANEL_VECTORS - 1) - stairs.start + context.host.problem.storage.value_dim;
        fetcher.spread_over(product_rows / tile_rows(S::F32_LANES));

        // SAFETY: the caller's promise.
        unsafe {
            self.score(panel, stairs, &fetcher);
            let corrections = self.weigh(panel, &tile, stairs);
            self.add_values(panel, stairs, corrections, &fetcher);
        }
    }

    /// Whether the mask puts all of a tile's logits so far below the panel's peaks that each weight would be 0.
    #[inline(always)]
    fn is_outweighed(&mut self, panel: &QueryPanel<S>, keys: usize, class: Class) -> bool {
        let Some(bias) = class.faint_bias() else { return false };
        if self.largest_key.is_none() {
            self.largest_key = Some(self.word.largest_term(cast_slice(&self.k[..keys * self.sizes.key_pitch])));
        }
        let context = self.task.context;
        let largest_term = self.largest_query * self.largest_key.unwrap_or(f32::NAN);
        let dot_product = largest_term * context.host.problem.storage.head_dim as f32;
        let peaks = &cast_slice::<_, f32>(panel.peaks.as_slice())[..panel.block.len()];
        peaks.iter().fold(true, |all, &peak| all & context.rules.is_weightless(dot_product, bias, peak))
    }

    /// `Sᵀ = K·Qᵀ`, a stair at a time.
    ///
    /// # Safety
    /// As for [`attend`].
    #[inline(always)]
    unsafe fn score(&mut self, panel: &QueryPanel<S>, stairs: Stairs, fetcher: &Fetcher) {
        let pitch = self.sizes.key_pitch * S::F32_LANES;
        let mut start = stairs.start;
        for first_vector in 0..panel.vectors {
            let end = stairs.scored_end(first_vector);
            if start == end {
                continue;
            }
            let values = &cast_slice(self.k)[start * pitch..];
            let least_product = self.least_query * self.least_key;
            let keys = Scalars::<false> { values, pitch, word: self.word, least_product };
            let queries = QueryLines { lines: &panel.queries[..self.sizes.depth], first_vector, fetcher };
            // SAFETY: the caller's promise.
            unsafe {
                multiply(
                    self.simd,
                    &mut self.scores[start..end],
                    panel.vectors - first_vector,
                    keys,
                    queries,
                    #[inline(always)]
                    |_, product, _| product,
                );
            }
            start = end;
        }
    }

    /// Turns the scores into weights, and returns what the panel's earlier output must be multiplied by.
    #[inline(always)]
    fn weigh(&mut self, panel: &mut QueryPanel<S>, tile: &Tile, stairs: Stairs) -> Panel<S> {
        let Self { simd, word, .. } = *self;
        let rules = &self.task.context.rules;
        outlined(
            simd,
            #[inline(always)]
            || {
                let mut corrections = Panel::<S>::zeroed();
                for (vector, correction) in corrections.iter_mut().enumerate().take(panel.vectors) {
                    let lines = &mut self.scores[stairs.start..stairs.scored_end(vector)];
                    let mut scores = AcrossQueries { lines, vector, first_key: stairs.start };
                    rules.apply(simd, tile, &mut scores, self.biases);
                    let softmax = Softmax { peak: &mut panel.peaks[vector], sum: &mut panel.sums[vector] };
                    *correction = softmax.absorb(simd, rules.weigher, word, &mut scores);
                }
                corrections
            },
        )
    }

    /// `Oᵀ = Oᵀ·corrections + Vᵀ·Pᵀ`.
    ///
    /// # Safety
    /// As for [`attend`].
    #[inline(always)]
    unsafe fn add_values(&self, panel: &mut QueryPanel<S>, stairs: Stairs, corrections: Panel<S>, fetcher: &Fetcher) {
        let Self { simd, word, .. } = *self;
        let pitch = self.sizes.value_pitch * S::F32_LANES;
        let ends = stairs.ends.map(|end| word.count(end - stairs.start));
        let weights = WeightLines { lines: &self.scores[stairs.start..][..ends[PANEL_VECTORS - 1]], ends, fetcher };
        let values = &cast_slice(self.v)[word.count(stairs.start) * pitch..];
        // The largest weight is 1, and one that is too small to count beside it may be lost.
        let values = Scalars::<true> { values, pitch, word, least_product: self.least_value };
        // SAFETY: the caller's promise.
        unsafe {
            multiply(
                simd,
                &mut panel.out[..self.task.context.host.problem.storage.value_dim],
                panel.vectors,
                values,
                weights,
                #[inline(always)]
                move |old, product, vector| mul_add(simd, old, corrections[vector], product),
            );
        }
    }

    #[inline(always)]
    fn finish_panel(&mut self, panel: &QueryPanel<S>, destination: &mut Destination) {
        let lanes = S::F32_LANES;
        let pitch = self.sizes.value_pitch;
        let out = cast_slice::<_, f32>(panel.out.as_flattened());
        for vector in 0..panel.vectors {
            let rows = &mut self.v[vector * lanes * pitch..][..lanes * pitch];
            for square in 0..pitch {
                let first = (square * lanes * PANEL_VECTORS + vector) * lanes;
                let columns = columns_of_square(self.simd, &out[first..], PANEL_VECTORS * lanes);
                for (lane, column) in columns[..lanes].iter().enumerate() {
                    rows[lane * pitch + square] = *column;
                }
            }
        }
        let peaks = cast_slice(panel.peaks.as_slice());
        let sums = Sums { values: self.v, pitch, peaks, sums: cast_slice(panel.sums.as_slice()) };
        destination.take(self.simd, self.task.context, &panel.block, panel.first_row, sums);
    }
}

/// The keys of a tile that each vector of a panel takes. Under a causal mask, each takes more than the one before.
#[derive(Clone, Copy)]
struct Stairs {
    /// A multiple of the lanes.
    start: usize,
    ends: [usize; PANEL_VECTORS],
}

impl Stairs {
    /// The least that hold all keys which the rows see, if they see any.
    #[inline(always)]
    fn new<S: Simd>(tile: &Tile, rows: usize, keys: usize) -> Option<Self> {
        let Some(visible) = tile.visible else { return Some(Self { start: 0, ends: [keys; PANEL_VECTORS] }) };
        let mut seen = 0;
        let mut ends = [0; PANEL_VECTORS];
        for (vector, end) in ends.iter_mut().enumerate() {
            let first_row = vector * S::F32_LANES;
            for (lane, &keys) in visible[first_row..first_row + S::F32_LANES].iter().enumerate() {
                seen |= if first_row + lane < rows { keys } else { 0 };
            }
            *end = TILE_KEYS - seen.leading_zeros() as usize;
        }
        if seen == 0 {
            return None;
        }
        let start = seen.trailing_zeros() as usize / S::F32_LANES * S::F32_LANES;
        Some(Self { start, ends: ends.map(|end| end.max(start)) })
    }

    /// The softmax takes keys in groups, so a few more are scored, and hidden.
    #[inline(always)]
    fn scored_end(self, vector: usize) -> usize {
        self.ends[vector].next_multiple_of(VECTORS_AT_ONCE)
    }
}

#[derive(Clone, Copy)]
struct QueryLines<'a, S: Simd> {
    lines: &'a [Panel<S>],
    first_vector: usize,
    fetcher: &'a Fetcher<'a>,
}

#[derive(Clone, Copy)]
struct WeightLines<'a, S: Simd> {
    lines: &'a [Panel<S>],
    ends: [usize; PANEL_VECTORS],
    fetcher: &'a Fetcher<'a>,
}

impl<S: Simd> Lines<S> for QueryLines<'_, S> {
    #[inline(always)]
    fn steps(self) -> usize {
        self.lines.len()
    }

    #[inline(always)]
    fn first_vector(self) -> usize {
        self.first_vector
    }

    #[inline(always)]
    unsafe fn line(self, step: usize) -> *const Panel<S> {
        // SAFETY: the caller's promise.
        unsafe { self.lines.as_ptr().add(step) }
    }

    #[inline(always)]
    fn start_rows(self, _: Range<usize>) {
        self.fetcher.step();
    }
}

impl<S: Simd> Lines<S> for WeightLines<'_, S> {
    #[inline(always)]
    fn steps(self) -> usize {
        self.lines.len()
    }

    #[inline(always)]
    fn end_of(self, vector: usize) -> usize {
        self.ends[vector]
    }

    #[inline(always)]
    unsafe fn line(self, step: usize) -> *const Panel<S> {
        // SAFETY: the caller's promise.
        unsafe { self.lines.as_ptr().add(step) }
    }

    #[inline(always)]
    fn start_rows(self, _: Range<usize>) {
        self.fetcher.step();
    }
}
