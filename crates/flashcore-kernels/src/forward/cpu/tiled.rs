//! The tuned CPU kernel: how its work is cut into tasks. `prefill` and `decode` compute them.

use std::ops::Range;

use flashcore_runtime::cpu::{Cpu, Isa, Scratch, Word, panel_width};
use flashcore_runtime::{Candidate, Float, Kernel, Result, Run, Scope, View};

use super::decode::{self, Decode};
use super::prefill::Prefill;
use super::scores::Rules;
use crate::host::{Host, Query, Sequence, write_row};
use crate::merge::{self, MergeCall};
use crate::problem::{Call, Layout, Problem, Results};

/// The keys that are widened and scored together. With a panel of queries they stay in L1.
pub(super) const TILE_KEYS: usize = 64;
/// The most query rows in a task. Each task widens all its keys, so taller ones widen less.
const TASK_ROWS: [usize; 4] = [96, 192, 384, 768];
const MIN_SPLIT_KEYS: usize = 4 * TILE_KEYS;
/// Enough tasks for each thread that uneven ones even out.
const TASKS_PER_THREAD: usize = 4;

pub(super) fn candidates<'a>(problem: &Problem, cpu: &Cpu, scope: Scope) -> Vec<Candidate<'a, Problem>> {
    // Decode is bound by memory, and always widens.
    let only_decodes =
        !problem.storage.packed_queries && problem.sizes.query_rows * problem.group() <= decode::MAX_ROWS;
    let float = if only_decodes { Float::F32 } else { problem.storage.float };
    let mut candidates = Vec::new();
    for (rank, isa) in cpu.isas().into_iter().enumerate() {
        let usual = if isa.lanes() == 16 { 384 } else { 192 };
        let mut heights = vec![(String::new(), usual)];
        if scope == Scope::All && rank == 0 {
            heights
                .extend(TASK_ROWS.into_iter().filter(|&rows| rows != usual).map(|rows| (format!("_rows{rows}"), rows)));
        }
        for (place, &word) in isa.words(float).iter().enumerate() {
            for &(ref suffix, most_rows) in &heights {
                let name = format!("{}_attention{}{suffix}", isa.name(), word.suffix());
                let cost = (1 + place) as f64 * 1e3_f64.powi(rank as i32);
                candidates.push(Candidate::on_cpu(name, cost, move |_| Ok(Configuration { isa, word, most_rows })));
            }
        }
    }
    candidates
}

struct Configuration {
    isa: Isa,
    word: Word,
    most_rows: usize,
}

/// The tasks of one run.
struct Tiled<'a> {
    cpu: &'a Cpu,
    isa: Isa,
    /// One of `isa`'s, for the problem's type.
    word: Word,
    task_rows: usize,
    splits: usize,
    /// The KV heads that one task decodes.
    decoded_heads: usize,
}

impl<'a> Tiled<'a> {
    fn new(problem: &Problem, cpu: &'a Cpu, &Configuration { isa, word, most_rows }: &Configuration) -> Self {
        let (panel, rows) = (panel_width(isa.lanes()), problem.sizes.query_rows * problem.group());
        let (heads, wanted) =
            (problem.query_batches().max(1) * problem.storage.kv_heads, TASKS_PER_THREAD * cpu.threads());
        let tasks_per_head = rows.div_ceil(most_rows).max(if cpu.threads() > 1 { wanted.div_ceil(heads) } else { 1 });
        let task_rows = rows.div_ceil(tasks_per_head).max(1).next_multiple_of(panel);
        let most_splits = match problem.batch_invariant || problem.storage.query_counts || cpu.threads() == 1 {
            true => 1,
            false => (problem.sizes.max_keys / MIN_SPLIT_KEYS).max(1),
        };
        // Where a token's heads lie together, a task that took only one would use a little of each page of memory.
        let (storage, sequences) = (&problem.storage, problem.sizes.sequences.max(1));
        let heads_lie_together = storage.layout == Layout::Bshd || storage.packed_keys || storage.page_size.is_some();
        let decodes = storage.packed_queries || rows <= decode::MAX_ROWS;
        let most_heads =
            if heads_lie_together && decodes && problem.scoring.block_mask.is_none() { decode::MAX_HEADS } else { 1 };
        let leaves_enough_tasks =
            |heads: usize| (storage.kv_heads / heads).saturating_mul(sequences * most_splits) >= cpu.threads();
        let decoded_heads = (1..=most_heads)
            .rfind(|&heads| storage.kv_heads.is_multiple_of(heads) && leaves_enough_tasks(heads))
            .unwrap_or(1);
        let tasks = (heads * rows.div_ceil(task_rows) / decoded_heads).max(sequences);
        let splits = wanted.div_ceil(tasks).min(most_splits);
        Self { cpu, isa, word, task_rows, splits, decoded_heads }
    }

    /// # Safety
    /// `results` is writable host memory with a batch for each split of each of the call's.
    unsafe fn compute(&self, host: &Host, results: &Results, splits: usize) {
        let (problem, rules) = (host.problem, Rules::new(&host.problem.scoring));
        let (group, packed, kv_heads) = (problem.group(), problem.storage.packed_queries, problem.storage.kv_heads);
        // This leaves each packed sequence room for its tiles, and needs no prefix sum.
        let first_tile = |index: usize, start: usize| start * group / self.task_rows + index;
        let tiles = match packed {
            true => first_tile(problem.sizes.sequences, problem.sizes.query_rows),
            false => (problem.sizes.query_rows * group).div_ceil(self.task_rows),
        };
        self.cpu.for_each(problem.query_batches() * splits * kv_heads * tiles, |index| {
            // Later rows see more keys, so they go first.
            let (tile, rest) = (tiles - 1 - index % tiles, index / tiles);
            let (kv_head, split, batch) = (rest % kv_heads, rest / kv_heads % splits, rest / kv_heads / splits);
            let sequence = if packed { host.batch.search(tile, first_tile) } else { host.batch.sequence(batch) };
            let skipped = if packed { first_tile(sequence.index, sequence.queries.start) } else { 0 };
            let all_rows = sequence.queries.len() * group;
            let Some(first_row) =
                tile.checked_sub(skipped).map(|tile| tile * self.task_rows).filter(|&row| row < all_rows)
            else {
                return;
            };
            let rows = self.task_rows.min(all_rows - first_row);
            let task = Task { host, results, rules, sequence, kv_head, group, first_row, rows, split, splits };
            if all_rows > decode::MAX_ROWS {
                self.isa.run(Prefill(&task, self.word));
            } else if kv_head % self.decoded_heads == 0 {
                self.isa.run(Decode { first: &task, heads: self.decoded_heads });
            }
        });
    }
}

impl Kernel<Problem> for Configuration {
    unsafe fn run(&self, run: &Run, call: &Call, results: &Results) -> Result<()> {
        // SAFETY: this kernel's device is the host, and the scratch memory has the size that its parts need.
        unsafe {
            let (host, problem) = (Host::new(call)?, &call.problem);
            if problem.output_rows() == 0 || problem.sizes.sequences == 0 {
                return Ok(());
            }
            let tiled = Tiled::new(problem, run.cpu(), self);
            let splits = tiled.splits;
            if splits == 1 {
                tiled.compute(&host, results, 1);
                return Ok(());
            }
            let bytes = MergeCall::split_bytes(splits, problem.output_rows(), problem.storage.value_dim);
            let mut scratch = Scratch::try_new(bytes)?;
            let memory = scratch.arena().take::<u8>(bytes).as_mut_ptr() as usize;
            let (parts, merge) =
                MergeCall::of_splits(run.device, memory, splits, results, call.batch.tables.cu_seqlens_q)?;
            tiled.compute(&host, &parts, splits);
            merge::cpu::merge(run.cpu(), &merge, results);
        }
        Ok(())
    }
}

/// Some rows of one KV head, against one split of their keys. A KV head's query heads are interleaved by position,
/// so that they share each tile of keys.
#[derive(Clone)]
pub(super) struct Task<'a> {
    pub host: &'a Host<'a>,
    pub rules: Rules,
    pub rows: usize,
    results: &'a Results<'a>,
    sequence: Sequence,
    kv_head: usize,
    group: usize,
    first_row: usize,
    split: usize,
    splits: usize,
}

impl Task<'_> {
    /// The same rows and keys of a later KV head.
    #[inline]
    pub fn of_later_head(&self, by: usize) -> Self {
        Self { kv_head: self.kv_head + by, ..self.clone() }
    }

    #[inline]
    pub fn query(&self, row: usize) -> Query<'_> {
        assert!(row < self.rows);
        let (row, group) = (self.first_row + row, self.group);
        let position = if group == 1 { row } else { row / group };
        Query { sequence: &self.sequence, head: self.kv_head * group + (row - position * group), position }
    }

    /// The keys that any of `rows` has in its window, and those that all have.
    pub fn windows(&self, rows: Range<usize>) -> [Range<usize>; 2] {
        let (first, last) = (self.host.window(&self.query(rows.start)), self.host.window(&self.query(rows.end - 1)));
        [first.start..last.end, last.start..first.end]
    }

    /// Whether the block mask lets any of `rows` see any of `keys`.
    pub fn is_open(&self, rows: Range<usize>, keys: &Range<usize>) -> bool {
        self.host.problem.scoring.block_mask.is_none()
            || self.runs(rows).any(|run| self.host.blocks(&self.query(run.start), keys.clone()).any(|(_, open)| open))
    }

    /// Cuts `rows` into runs that read the same row of the block mask.
    pub fn runs(&self, mut rows: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        let height = match self.host.problem.scoring.block_mask {
            Some([height, _]) if self.group == 1 || self.host.heads_share_blocks() => height.saturating_mul(self.group),
            _ => 1,
        };
        std::iter::from_fn(move || {
            let length = rows.len().min(height - (self.first_row + rows.start) % height);
            rows.start += length;
            (length > 0).then(|| rows.start - length..rows.start)
        })
    }

    /// The tiles of keys that it must visit. They start at fixed multiples, so a row's bits do not depend on the
    /// rows beside it.
    pub fn key_tiles(&self) -> impl Iterator<Item = Range<usize>> {
        let [keys, _] = self.windows(0..self.rows);
        let tiles = keys.start / TILE_KEYS..if keys.is_empty() { 0 } else { keys.end.div_ceil(TILE_KEYS) };
        let share = tiles.len().div_ceil(self.splits);
        (tiles.skip(self.split * share).take(share))
            .map(move |tile| tile * TILE_KEYS..keys.end.min((tile + 1) * TILE_KEYS))
            .filter(|keys| self.is_open(0..self.rows, keys))
    }

    #[inline]
    pub fn key_offset(&self, cache: &View, key: usize) -> usize {
        self.host.batch.key_offset(cache, &self.sequence, self.kv_head, key)
    }

    /// Normalises and stores a row, from its weighted sum of values and the peak and sum of its softmax.
    #[inline(always)]
    pub fn finish(&self, row: usize, values: &mut [f32], peak: f32, sum: f32) {
        let query = self.query(row);
        let (lse, factor) = self.rules.finish(peak, sum, self.host.sink(&query).filter(|_| self.split == 0));
        values.iter_mut().for_each(|value| *value = if sum == 0.0 { 0.0 } else { *value * factor });
        let ([batch, head, row], lse) = (query.place(), if self.results.lse.is_some() { lse() } else { 0.0 });
        // SAFETY: `compute` gives each row of each split to one task.
        unsafe {
            write_row(self.results, [self.split * self.host.problem.query_batches() + batch, head, row], values, lse)
        };
    }
}
