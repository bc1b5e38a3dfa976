//! A task with few queries or few keys, where moving rows about would take longer than the products.
//!
//! Keys lie along the vector lanes for `S = Q·Kᵀ` and `dP = dO·Vᵀ`, and columns for `dV = Pᵀ·dO`, `dK = dSᵀ·Q` and
//! `dQ = dS·K`. So only K and V are transposed, no sum is zeroed first, and the last product that adds to some rows of
//! a gradient stores them. A lone query wastes no lanes.

use std::ops::Range;

use flashcore_runtime::Result;
use flashcore_runtime::cpu::{Arena, Packing, Scratch, Simd, columns_of_square, outlined};

use super::facts::BlockFacts;
use super::panels::{Sizes, Width};
use super::product::{Epilogue, Extent, Matrix, Operands, multiply};
use super::short_scores::{DropoutWords, RowSums, Scores, Softmax, Trapezoid};
use super::task::{Output, Task};
use crate::backward::rows::RowFacts;
use crate::cpu::{Block, MAX_ROWS, Packed, Prefetcher, Rows, TILE_KEYS};

/// It takes a unit that has at most this many rows, or at most this many keys.
const MOST_ROWS: usize = 256;
const MOST_KEYS: usize = 256;
/// Rows that are a multiple of this many bytes apart would share too few sets of L1.
const CONFLICTING_BYTES: usize = 1024;
/// The fewest rows and keys for [`prefetches`].
const LEAST_PREFETCHING_SIDE: usize = 16;
/// The rows and keys for which the five products take about one tile.
const ROWS_PER_PREFETCH: usize = 4;

/// Whether the products of this many rows and keys take long enough to fetch the next ones meanwhile.
#[inline(always)]
pub(super) fn prefetches(rows: usize, keys: usize) -> bool {
    rows.min(keys) >= LEAST_PREFETCHING_SIDE
}

/// Whether it serves a task. That depends on nothing but the task's sequence, so neither do the sequence's bits.
#[inline(always)]
pub(super) fn takes(task: &Task) -> bool {
    let rows = task.context.rows;
    let problem = rows.inputs.problem;
    let scoring = &problem.scoring;
    let sequence = &task.unit.sequence;
    let is_short = sequence.queries.len() * problem.group() <= MOST_ROWS || sequence.keys.len() <= MOST_KEYS;
    let changes_scores = scoring.alibi || scoring.softcap().is_some() || scoring.score_rule().is_some();
    if !is_short || changes_scores || sequence.queries.is_empty() {
        return false;
    }
    let mut has_coarse_lse = false;
    for band in task.bands() {
        task.block(band).for_each(
            #[inline(always)]
            |_, query| has_coarse_lse |= rows.is_coarse(rows.lse(&query)),
        );
    }
    !has_coarse_lse
}

/// # Safety
/// `S` comes from an instruction set that has the packing of the task's sizes, and [`takes`] holds.
#[inline(always)]
pub(super) unsafe fn compute<S: Simd>(simd: S, task: &Task) -> Result<()> {
    let sizes = task.context.sizes;
    let blocks = task.bands().flat_map(|band| {
        let end = band.end;
        band.step_by(MAX_ROWS).map(move |first| first..end.min(first + MAX_ROWS))
    });
    // After one block a tile's sums are complete, so all tiles can use the same memory.
    let slots = if blocks.clone().nth(1).is_some() { task.most_tiles() } else { 1 };
    let slot_vectors = TILE_KEYS * (sizes.key.strips.pitch + sizes.value.strips.pitch);
    let vectors = Tiles::<S>::vectors(sizes) + MAX_ROWS * sizes.key.strips.pitch + slots * slot_vectors;
    let mut scratch = Scratch::try_new(vectors * size_of::<S::f32s>() + slots)?;
    let mut arena = scratch.arena();
    let mut tiles = Tiles::new(simd, task, &mut arena);
    let query_sums = arena.take::<S::f32s>(MAX_ROWS * sizes.key.strips.pitch);
    let key_sums = arena.take::<S::f32s>(slots * slot_vectors);
    let has_key_sums = arena.take::<u8>(slots);
    has_key_sums.fill(0);

    let mut blocks = blocks.peekable();
    while let Some(rows) = blocks.next() {
        let block = &task.block(rows);
        let next_rows = blocks.peek();
        tiles.start(block);
        let mut has_query_sums = false;
        let mut all_keys = task.tiles().enumerate().peekable();
        if all_keys.peek().is_none() {
            let nothing = Trapezoid::whole(block.len(), 0);
            let output = Some(&task.d_q::<S>(block));
            // SAFETY: the caller's promise.
            unsafe { tiles.add_to_queries(&nothing, (query_sums, false), output, &Prefetcher::default()) };
        }
        while let Some((index, keys)) = all_keys.next() {
            let next_keys = all_keys.peek().map(|(_, keys)| keys);
            let mut upcoming = Upcoming::default();
            if prefetches(block.len(), task.unit.sequence.keys.len()) {
                upcoming.locate(task, block, next_rows, next_keys);
            }
            let prefetcher = &upcoming.prefetcher((block.len() + keys.len()) / ROWS_PER_PREFETCH);
            // SAFETY: the caller's promise.
            let trapezoid = &unsafe { tiles.visit(block, &keys, prefetcher) };
            let is_seen = trapezoid.keys() > 0;

            let slot = index.min(slots - 1);
            if is_seen || next_rows.is_none() {
                let sums = (&mut key_sums[slot * slot_vectors..][..slot_vectors], has_key_sums[slot] != 0);
                // SAFETY: the caller's promise.
                unsafe { tiles.add_to_keys(trapezoid, &keys, sums, next_rows.is_none(), prefetcher) };
                has_key_sums[slot] = next_rows.is_some().into();
            }
            if is_seen || next_keys.is_none() {
                let output = if next_keys.is_none() { Some(&task.d_q::<S>(block)) } else { None };
                // SAFETY: the caller's promise.
                unsafe { tiles.add_to_queries(trapezoid, (query_sums, has_query_sums), output, prefetcher) };
                has_query_sums = true;
            }
        }
    }
    Ok(())
}

/// The rows that the next visit will pack.
#[derive(Default)]
struct Upcoming {
    queries: Option<[Rows; 3]>,
    keys: Option<[Rows; 2]>,
}

impl Upcoming {
    /// `next_keys` follow in this block, and `next_rows` in this task.
    #[inline(always)]
    fn locate(
        &mut self,
        task: &Task,
        block: &Block,
        next_rows: Option<&Range<usize>>,
        next_keys: Option<&Range<usize>>,
    ) {
        if let Some(keys) = next_keys {
            self.keys = Some(task.keys_of(block, keys, 0));
            return;
        }
        let next_block = if let Some(rows) = next_rows {
            task.block(rows.clone())
        } else {
            let Some(unit) = task.next.filter(|unit| !unit.sequence.queries.is_empty()) else { return };
            let rows = unit.sequence.queries.len() * task.context.rows.inputs.problem.group();
            let first_block = Task { unit, ..*task }.block(0..rows.min(MAX_ROWS));
            if !unit.sequence.keys.is_empty() {
                self.keys = Some(task.keys_of(&first_block, &(0..unit.sequence.keys.len().min(TILE_KEYS)), 0));
            }
            first_block
        };
        let call = task.context.rows.call;
        // SAFETY: all have the rows of `q`, in host memory.
        self.queries = Some(unsafe {
            [next_block.rows_of(&call.forward.q), next_block.rows_of(&call.d_out), next_block.rows_of(&call.out)]
        });
    }

    #[inline(always)]
    fn prefetcher(&self, steps: usize) -> Prefetcher<'_> {
        let mut prefetcher = Prefetcher::default();
        for rows in self.queries.iter().flatten().chain(self.keys.iter().flatten()) {
            prefetcher.add(rows, 0..MAX_ROWS);
        }
        if self.queries.is_some() || self.keys.is_some() {
            prefetcher.spread_over(steps);
        }
        prefetcher
    }
}

/// Rows in both forms that products take: to sum along each, and to sum across them. In f32 those are one.
struct Operand<'a, S: Simd> {
    along: Packed<'a, S>,
    across: Packed<'a, S>,
    width: Width,
    /// The vectors from one row of `along` to the next.
    pitch: usize,
}

impl<'a, S: Simd> Operand<'a, S> {
    /// Those of both forms.
    #[inline(always)]
    fn pitches(packing: Packing, width: Width) -> [usize; 2] {
        if packing != Packing::F32 {
            return [width.packed_pitch, width.strips.pitch];
        }
        let conflicts = (width.packed_pitch * size_of::<S::f32s>()).is_multiple_of(CONFLICTING_BYTES);
        [width.packed_pitch + usize::from(conflicts), 0]
    }

    #[inline(always)]
    fn new(simd: S, packing: Packing, width: Width, arena: &mut Arena<'a>) -> Self {
        let [pitch, across_pitch] = Self::pitches(packing, width);
        let along = Packed::new(simd, packing, pitch, arena);
        Self { along, across: Packed::new(simd, packing, across_pitch, arena), width, pitch }
    }

    /// `count` may be above their number, and the last row is then repeated.
    #[inline(always)]
    fn pack(&mut self, rows: &Rows, count: usize) {
        self.along.pack_along(rows, count);
        if self.along.packing() != Packing::F32 {
            self.across.pack_across(rows);
        }
    }

    #[inline(always)]
    fn across_mut(&mut self) -> &mut Packed<'a, S> {
        if self.along.packing() == Packing::F32 { &mut self.along } else { &mut self.across }
    }

    /// For the product of `factors` with its rows. The strides are those of a row and of a step of `factors`.
    #[inline(always)]
    fn weighted_by(&self, factors: &[S::f32s], [row_stride, step_stride]: [usize; 2]) -> Operands {
        let packing = self.along.packing();
        let (rows, pitch) =
            if packing == Packing::F32 { (&self.along, self.pitch) } else { (&self.across, self.width.strips.pitch) };
        Operands {
            a: factors.as_ptr().cast(),
            row_stride,
            step_stride,
            b: rows.values().as_ptr(),
            b_pitch: pitch * S::F32_LANES,
            packing,
            // A factor that is too small to count beside the largest may be flushed.
            least_product: rows.least_magnitude,
        }
    }
}

/// A tile's rows of K or V with the keys along the lanes: a row for each k step.
struct Transposed<'a, S: Simd> {
    memory: &'a mut [S::f32s],
    pitch: usize,
    least_magnitude: f32,
}

impl<'a, S: Simd> Transposed<'a, S> {
    #[inline(always)]
    fn new(width: Width, arena: &mut Arena<'a>) -> Self {
        Self { memory: arena.take(TILE_KEYS * width.packed_pitch), pitch: 0, least_magnitude: 0.0 }
    }

    /// `rows` holds this many vectors of keys.
    #[inline(always)]
    fn fill(&mut self, simd: S, rows: &Operand<S>, vectors: usize) {
        self.pitch = vectors;
        self.least_magnitude = rows.along.least_magnitude;
        outlined(
            simd,
            #[inline(always)]
            || {
                let lanes = S::F32_LANES;
                for vector in 0..vectors {
                    for square in 0..rows.width.packed_pitch {
                        let values = &rows.along.values()[(vector * lanes * rows.pitch + square) * lanes..];
                        let steps = self.memory[square * lanes * vectors..][..lanes * vectors].as_mut_ptr();
                        for (step, &column) in
                            columns_of_square(simd, values, rows.pitch * lanes)[..lanes].iter().enumerate()
                        {
                            // SAFETY: the slice has a square's steps, and each of those has this vector.
                            unsafe { *steps.add(step * vectors + vector) = column };
                        }
                    }
                }
            },
        );
    }

    /// For the dot products of `rows` with its keys.
    #[inline(always)]
    fn dotted_with(&self, rows: &Operand<S>) -> Operands {
        Operands {
            a: rows.along.values().as_ptr(),
            row_stride: rows.pitch * S::F32_LANES,
            step_stride: 1,
            b: self.memory.as_ptr().cast(),
            b_pitch: self.pitch * S::F32_LANES,
            packing: rows.along.packing(),
            least_product: rows.along.least_magnitude * self.least_magnitude,
        }
    }
}

/// Rows of f32 sums, and whether they hold any yet.
type Sums<'a, S> = (&'a mut [<S as Simd>::f32s], bool);

/// A block of queries, a tile of keys, and their scores.
struct Tiles<'a, S: Simd> {
    simd: S,
    task: &'a Task<'a>,
    /// The keys that any query of the sequence has in its window.
    seen: Range<usize>,
    q: Operand<'a, S>,
    d_out: Operand<'a, S>,
    facts: BlockFacts,
    /// Whether a mask's gradient needs exact deltas, and for a row of several tiles what its delta exceeds that by.
    refines_deltas: bool,
    delta_errors: Option<[f32; MAX_ROWS]>,
    /// The first key of the tile that is packed.
    packed_tile: Option<usize>,
    k: Operand<'a, S>,
    /// V and `out`, each on its way.
    spare: Operand<'a, S>,
    k_transposed: Transposed<'a, S>,
    v_transposed: Transposed<'a, S>,
    scores: Scores<'a, S>,
}

impl<'a, S: Simd> Tiles<'a, S> {
    /// What it takes of an arena.
    #[inline(always)]
    fn vectors(Sizes { packing, key, value, .. }: Sizes) -> usize {
        let of_side = |width: Width| {
            let [along, across] = Operand::<S>::pitches(packing, width);
            2 * MAX_ROWS * (along + across) + TILE_KEYS * width.packed_pitch
        };
        of_side(key) + of_side(value) + Scores::<S>::VECTORS
    }

    #[inline(always)]
    fn new(simd: S, task: &'a Task<'a>, arena: &mut Arena<'a>) -> Self {
        let Sizes { packing, key, value, .. } = task.context.sizes;
        let rows = task.context.rows;
        Self {
            simd,
            task,
            seen: rows.inputs.keys_seen(&task.unit.sequence),
            q: Operand::new(simd, packing, key, arena),
            d_out: Operand::new(simd, packing, value, arena),
            facts: BlockFacts::EMPTY,
            refines_deltas: task.d_mask.is_some() && rows.call.problem.refines_deltas(),
            delta_errors: None,
            packed_tile: None,
            k: Operand::new(simd, packing, key, arena),
            spare: Operand::new(simd, packing, value, arena),
            k_transposed: Transposed::new(key, arena),
            v_transposed: Transposed::new(value, arena),
            scores: Scores::new(simd, arena),
        }
    }

    /// Loads a block.
    #[inline(always)]
    fn start(&mut self, block: &Block) {
        let Self { simd, task, .. } = *self;
        let rows = task.context.rows;
        outlined(
            simd,
            #[inline(always)]
            || {
                // SAFETY: both have the rows of `q`, in host memory.
                unsafe {
                    self.q.pack(&block.rows_of(&rows.call.forward.q), block.len());
                    self.d_out.pack(&block.rows_of(&rows.call.d_out), block.len());
                }
                let form = [self.d_out.width.packed_pitch, self.d_out.pitch];
                self.facts.load(simd, rows, block, form, &self.d_out.along, &mut self.spare.along);
                task.add_to_sinks(block, |row| RowFacts {
                    row_max: 0.0,
                    log_sum: self.facts.log_sums[row].into(),
                    delta: self.facts.deltas[row].into(),
                });
                self.delta_errors = None;
            },
        );
    }

    /// Leaves a tile's `P` and `dS` in the forms that the last three products take, and adds to the mask's gradient.
    ///
    /// # Safety
    /// As for [`compute`].
    #[inline(always)]
    unsafe fn visit(&mut self, block: &Block, keys: &Range<usize>, prefetcher: &Prefetcher) -> Trapezoid {
        let task = self.task;
        let rows = task.context.rows;
        let has_one_tile = block.sequence.keys.len() <= TILE_KEYS;
        if self.refines_deltas && !has_one_tile && self.delta_errors.is_none() {
            let mut sums = RowSums::ZERO;
            for keys in task.tiles() {
                // SAFETY: the caller's promise.
                let trapezoid = unsafe { self.differentiate(block, &keys, prefetcher) };
                self.scores.add_to_sums(&mut sums, &trapezoid);
            }
            self.delta_errors = Some(sums.delta_errors(rows, block, &self.facts));
        }
        // SAFETY: the caller's promise.
        let trapezoid = unsafe { self.differentiate(block, keys, prefetcher) };
        if trapezoid.keys() == 0 {
            return trapezoid;
        }
        if self.refines_deltas && has_one_tile {
            let mut sums = RowSums::ZERO;
            self.scores.add_to_sums(&mut sums, &trapezoid);
            self.delta_errors = Some(sums.delta_errors(rows, block, &self.facts));
        }
        if let Some(d_mask) = task.d_mask {
            // SAFETY: no other task that is running has these entries.
            unsafe { self.scores.add_to_mask(d_mask, (block, keys.start), &trapezoid, self.delta_errors.as_ref()) };
        }
        if task.context.sizes.packing == Packing::Bf16Pairs {
            self.scores.pair_up(&trapezoid);
        }
        trapezoid
    }

    /// Computes `P` and `dS` within the trapezoid that it returns.
    ///
    /// # Safety
    /// As for [`compute`].
    #[inline(always)]
    unsafe fn differentiate(&mut self, block: &Block, keys: &Range<usize>, prefetcher: &Prefetcher) -> Trapezoid {
        let Self { simd, task, .. } = *self;
        let inputs = &task.context.rows.inputs;
        let visibility = &task.context.visibility;
        let keys = &(keys.start..keys.end.min(self.seen.end));
        let rows = block.len();
        outlined(
            simd,
            #[inline(always)]
            || {
                let class = if keys.is_empty() { None } else { visibility.classify(simd, block, keys) };
                let Some(class) = class else { return Trapezoid::whole(rows, 0) };
                let mask = visibility.mask(block, keys, class);
                let (mut visible, trapezoid) = match visibility.visible(simd, block, keys, class, mask.as_ref(), 1) {
                    Some(visible) => (visible, Trapezoid::around(&visible[..rows], keys.len())),
                    None => ([u64::MAX >> (TILE_KEYS - keys.len()); MAX_ROWS], Trapezoid::whole(rows, keys.len())),
                };
                if trapezoid.keys() == 0 {
                    return trapezoid;
                }
                visible[rows..].fill(0);
                self.pack(block, keys);

                let products = [
                    (&self.q, &self.k_transposed, &mut *self.scores.weights),
                    (&self.d_out, &self.v_transposed, &mut *self.scores.gradients),
                ];
                for (queries, keys, scores) in products {
                    let operands = keys.dotted_with(queries);
                    let epilogue = Epilogue { old: None, new: Matrix::of::<S>(scores, keys.pitch), factor: 1.0 };
                    for (rows, keys) in trapezoid.parts() {
                        let extent =
                            Extent { rows, vectors: keys.div_ceil(S::F32_LANES), steps: 0..queries.width.depth };
                        // SAFETY: the caller's promise, and the trapezoid lies within what is packed.
                        unsafe { multiply(simd, &operands, &epilogue, &extent, prefetcher) };
                    }
                }
                let dropout = DropoutWords::new(inputs, block, keys.start);
                let softmax = Softmax {
                    rows,
                    scale: inputs.problem.scoring.scale(),
                    visible: &visible,
                    bias: mask.as_ref().filter(|_| class.has_bias()),
                    dropout: dropout.as_ref(),
                    facts: &self.facts,
                    keeps_weights: self.refines_deltas,
                };
                self.scores.differentiate(&softmax, &trapezoid);
                trapezoid
            },
        )
    }

    #[inline(always)]
    fn pack(&mut self, block: &Block, keys: &Range<usize>) {
        if self.packed_tile.replace(keys.start) == Some(keys.start) {
            return;
        }
        let [k, v] = &self.task.keys_of(block, keys, self.seen.start);
        let vectors = keys.len().div_ceil(S::F32_LANES);
        self.scores.pitch = vectors;
        self.k.pack(k, vectors * S::F32_LANES);
        self.k_transposed.fill(self.simd, &self.k, vectors);
        self.spare.along.pack_along(v, vectors * S::F32_LANES);
        self.v_transposed.fill(self.simd, &self.spare, vectors);
        // Keys behind a mask may hold anything. A query that does see a NaN gets it from its score.
        let k = self.k.across_mut();
        if self.task.context.rows.inputs.problem.scoring.has_masks() && !k.largest_magnitude().is_finite() {
            k.clear_non_finite();
        }
    }

    /// Adds `dS·K` to a block's sums, and stores them if there is an output.
    ///
    /// # Safety
    /// As for [`compute`], and the trapezoid is that of the last visit, or empty.
    #[inline(always)]
    unsafe fn add_to_queries(
        &self,
        trapezoid: &Trapezoid,
        sums: Sums<S>,
        output: Option<&Output>,
        prefetcher: &Prefetcher,
    ) {
        let packing = self.task.context.sizes.packing;
        let gradients = if packing == Packing::F32 { &self.scores.gradients } else { &self.scores.spare };
        let operands = self.k.weighted_by(gradients, [packing.packed_len(self.scores.pitch * S::F32_LANES), 1]);
        let parts = trapezoid.parts().map(|(rows, keys)| (rows, 0..packing.packed_len(keys)));
        // SAFETY: the caller's promise.
        unsafe { self.add_product(&operands, parts, (sums, self.k.width), output, prefetcher) };
    }

    /// Adds `dSᵀ·Q` and `Pᵀ·dO` to a tile's sums, and stores them if this block is the last.
    ///
    /// # Safety
    /// As for [`compute`], and the trapezoid is that of the last visit.
    #[inline(always)]
    unsafe fn add_to_keys(
        &self,
        trapezoid: &Trapezoid,
        keys: &Range<usize>,
        (sums, has_sums): Sums<S>,
        is_last: bool,
        prefetcher: &Prefetcher,
    ) {
        let packing = self.task.context.sizes.packing;
        let (d_k, d_v) = sums.split_at_mut(TILE_KEYS * self.q.width.strips.pitch);
        let products = [(&self.d_out, &self.scores.weights, d_v, true), (&self.q, &self.scores.gradients, d_k, false)];
        for (rows, factors, sums, is_of_values) in products {
            let operands = rows.weighted_by(factors, [1, self.scores.pitch * S::F32_LANES]);
            let steps = packing.packed_len(trapezoid.rows());
            // A key takes the rows from the first part that has it. Those that none has take no rows.
            let ends = trapezoid.parts().map(|(rows, keys)| (keys, packing.packed_len(rows.start)));
            let mut start = 0;
            let parts = ends
                .chain([(keys.len(), steps)])
                .map(|(end, first_step)| (std::mem::replace(&mut start, end)..end, first_step..steps));
            let output = match (is_last, is_of_values) {
                (false, _) => None,
                (true, false) => Some(&self.task.d_k::<S>(keys)),
                (true, true) => Some(&self.task.d_v::<S>(keys)),
            };
            // SAFETY: the caller's promise.
            unsafe { self.add_product(&operands, parts, ((sums, has_sums), rows.width), output, prefetcher) };
        }
    }

    /// Each of `parts` has the next rows of the sums, and the steps for those.
    ///
    /// # Safety
    /// As for [`multiply`], and the output has just the rows of all parts.
    #[inline(always)]
    unsafe fn add_product(
        &self,
        operands: &Operands,
        parts: impl Iterator<Item = (Range<usize>, Range<usize>)>,
        ((sums, has_sums), width): (Sums<S>, Width),
        output: Option<&Output>,
        prefetcher: &Prefetcher,
    ) {
        let vectors = width.strips.pitch;
        let own = Matrix::of::<S>(sums, vectors);
        let old = has_sums.then_some(own);
        let epilogue = match output {
            Some(&Output::InPlace(new, factor)) => Epilogue { old, new, factor },
            _ => Epilogue { old, new: own, factor: 1.0 },
        };
        let mut count = 0;
        for (rows, steps) in parts {
            count = rows.end;
            if !rows.is_empty() {
                // SAFETY: the caller's promise.
                unsafe { multiply(self.simd, operands, &epilogue, &Extent { rows, vectors, steps }, prefetcher) };
            }
        }
        if let Some(output @ Output::Rounded(..)) = output {
            // SAFETY: the caller's promise.
            unsafe { output.store(self.simd, &mut sums[..count * vectors], vectors) };
        }
    }
}
