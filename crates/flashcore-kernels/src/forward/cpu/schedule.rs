//! How a call is cut into blocks of queries.

use std::ops::Range;

use flashcore_runtime::cpu::panel_width;

use super::decode;
use crate::cpu::{Block, CpuInputs, MAX_ROWS, Sequence, TILE_KEYS};
use crate::problem::Problem;

/// Enough tasks for each thread that uneven ones even out.
const TASKS_PER_THREAD: usize = 4;
/// The fewest keys that pay for putting the splits of a few rows together, and of many.
const LEAST_DECODED_SPLIT: usize = 2 * TILE_KEYS;
const LEAST_PREFILLED_SPLIT: usize = 16 * TILE_KEYS;
/// The fewest of many rows if threads would otherwise stand idle.
const LEAST_NEEDED_SPLIT: usize = 4 * TILE_KEYS;
/// The multiply-adds that pay for waking a thread.
const LEAST_THREAD_WORK: usize = 1 << 16;
/// Those that take as long as loading, normalising and storing a row.
const ROW_WORK: usize = 1 << 10;

/// Whether no sequence can have more rows than `decode` takes.
pub(super) fn only_decodes(problem: &Problem) -> bool {
    !problem.storage.packed_queries && can_decode(problem, problem.sizes.query_rows)
}

/// Whether `decode` takes a sequence. It depends on nothing else, so neither do the sequence's bits.
pub(super) fn is_decoded(problem: &Problem, sequence: &Sequence) -> bool {
    can_decode(problem, sequence.queries.len())
}

fn can_decode(problem: &Problem, queries: usize) -> bool {
    queries * problem.group() <= decode::MAX_ROWS_PER_HEAD && problem.scoring.dropout.is_none()
}

/// What a [`Block`] borrows.
pub(super) struct Place {
    sequence: Sequence,
    kv_heads: Range<usize>,
    rows: Range<usize>,
}

impl Place {
    pub fn block(&self, inputs: &CpuInputs) -> Block<'_> {
        Block::new(inputs, &self.sequence, self.kv_heads.clone(), self.rows.clone())
    }
}

pub(super) struct Schedule<'a> {
    inputs: &'a CpuInputs<'a>,
    /// Those that are worth using.
    pub threads: usize,
    pub blocks: usize,
    /// The rows of one KV head in a block.
    height: usize,
    /// The blocks that one KV head's rows of `q` are cut into. In a packed batch, some are empty.
    bands: usize,
    /// The KV heads in a block of a sequence that is decoded.
    decoded_heads: usize,
    /// The KV heads from one block's first to the next one's.
    head_step: usize,
    pub wanted_tasks: usize,
    /// The fewest keys of a split, if any block may have too large a share of the work.
    pub least_split: Option<usize>,
}

impl<'a> Schedule<'a> {
    pub fn new(inputs: &'a CpuInputs<'a>, threads: usize, lanes: usize, most_height: usize) -> Self {
        let problem = inputs.problem;
        let storage = &problem.storage;
        let row_work = inputs.batch.most_keys * (storage.head_dim + storage.value_dim) + ROW_WORK;
        let work = problem.output_rows().saturating_mul(row_work);
        let threads = threads.min(work / LEAST_THREAD_WORK).max(1);
        let wanted_tasks = if threads > 1 { TASKS_PER_THREAD * threads } else { 1 };

        let rows = problem.sizes.query_rows * problem.group();
        let heads = problem.query_batches() * storage.kv_heads;
        let wanted_bands = rows.div_ceil(most_height).max(wanted_tasks.div_ceil(heads));
        let height = rows.div_ceil(wanted_bands).next_multiple_of(panel_width(lanes));
        let bands =
            if storage.packed_queries { rows / height + problem.sizes.sequences } else { rows.div_ceil(height) };

        let mostly_decodes =
            problem.output_rows() <= decode::MAX_ROWS_PER_HEAD * storage.kv_heads * problem.sizes.sequences;
        let least_split = if mostly_decodes {
            LEAST_DECODED_SPLIT
        } else if heads * bands * (inputs.batch.most_keys / LEAST_PREFILLED_SPLIT).max(1) < threads {
            LEAST_NEEDED_SPLIT
        } else {
            LEAST_PREFILLED_SPLIT
        };
        let most_splits = if problem.batch_invariant { 1 } else { (inputs.batch.most_keys / least_split).max(1) };
        let decoded_heads = decoded_heads(inputs, lanes, threads.div_ceil(most_splits));
        let heads_per_block = if mostly_decodes { decoded_heads } else { 1 };
        let blocks = (heads * rows.div_ceil(height)).max(storage.kv_heads * problem.sizes.sequences) / heads_per_block;
        let longest_share = inputs.batch.most_keys as f64 / (inputs.batch.mean_keys * blocks as f64);
        let may_split = threads > 1 && most_splits > 1 && longest_share * wanted_tasks as f64 > 1.0;
        let head_step = if only_decodes(problem) { decoded_heads } else { 1 };
        Self {
            inputs,
            threads,
            blocks: heads / head_step * bands,
            height,
            bands,
            decoded_heads,
            head_step,
            wanted_tasks,
            least_split: may_split.then_some(least_split),
        }
    }

    /// The most rows in a block.
    pub fn block_rows(&self) -> usize {
        let problem = self.inputs.problem;
        let rows = problem.sizes.query_rows * problem.group();
        rows.min(self.height).max(rows.min(decode::MAX_ROWS_PER_HEAD) * self.decoded_heads)
    }

    /// Whether each thread should go through a share of neighbouring tasks. With few heads, threads rather take tasks
    /// in order: the longest come first, and all threads then have one head's keys in their common cache.
    pub fn has_shares(&self) -> bool {
        let is_packed = self.inputs.problem.storage.packed_queries;
        self.bands == 1 || is_packed || self.blocks / self.bands >= TASKS_PER_THREAD * self.threads
    }

    /// A block's place among the heads, and its band. Long blocks go first, so that the threads end together.
    fn order(&self, index: usize) -> [usize; 2] {
        let last = self.bands - 1;
        // Under a causal mask, later rows see more keys.
        if self.has_shares() || self.inputs.problem.scoring.window[1].is_some() {
            return [index / self.bands, last - index % self.bands];
        }
        // Otherwise only each head's last band is shorter.
        match index.checked_sub(self.blocks / self.bands * last) {
            None => [index / last, index % last],
            Some(head) => [head, last],
        }
    }

    /// Where a block lies, unless it is empty or past the last.
    pub fn place(&self, index: usize) -> Option<Place> {
        if index >= self.blocks {
            return None;
        }
        let problem = self.inputs.problem;
        let group = problem.group();
        let [head, band] = self.order(index);
        let head = head * self.head_step;
        let kv_head = head % problem.storage.kv_heads;

        // This leaves each packed sequence room for its bands, and needs no prefix sum.
        let first_band = |index: usize, first_query: usize| first_query * group / self.height + index;
        let (sequence, own_band) = if problem.storage.packed_queries {
            let sequence = self.inputs.batch.search(band, first_band);
            let own_band = band.checked_sub(first_band(sequence.index, sequence.queries.start));
            (sequence, own_band)
        } else {
            (self.inputs.batch.sequence(head / problem.storage.kv_heads), Some(band))
        };
        let own_band = own_band?;
        let rows = own_band * self.height..(sequence.queries.len() * group).min((own_band + 1) * self.height);
        let kv_heads = if is_decoded(problem, &sequence) { self.decoded_heads } else { 1 };
        if rows.is_empty() || !kv_head.is_multiple_of(kv_heads) {
            return None;
        }
        Some(Place { sequence, kv_heads: kv_head..kv_head + kv_heads, rows })
    }
}

/// Where a token's heads lie together, a block that took only one would use a little of each page of memory. So it
/// takes as many as leave `least_blocks`. It does so too for a few keys, where setting a block up is most of its time.
fn decoded_heads(inputs: &CpuInputs, lanes: usize, least_blocks: usize) -> usize {
    let problem = inputs.problem;
    let kv_heads = problem.storage.kv_heads;
    let gains = inputs.k().strides()[1] < inputs.k().strides()[2] || inputs.batch.most_keys <= TILE_KEYS;
    let may_decode = problem.storage.packed_queries || only_decodes(problem);
    // Heads that have masks of their own would load each other's tiles.
    let differ = |mask: &Option<flashcore_runtime::View>| mask.as_ref().is_some_and(|mask| mask.strides()[1] != 0);
    if !gains || !may_decode || differ(&inputs.call.block_mask) || !decode::reads_in_place(inputs, lanes) {
        return 1;
    }
    let rows_per_head = decode::MAX_ROWS_PER_HEAD.min(problem.sizes.query_rows * problem.group());
    let suits =
        |heads: usize| kv_heads.is_multiple_of(heads) && kv_heads / heads * problem.sizes.sequences >= least_blocks;
    (1..=kv_heads.min(MAX_ROWS / rows_per_head)).rfind(|&heads| suits(heads)).unwrap_or(1)
}
