//! How a backward call is cut into tasks. The cut depends only on sizes and on the number of threads, and all partial sums
//! are added in order, so the bits do not depend on timing.
//!
//! A unit is one KV head of one sequence. Units that add to the same entries of a mask's gradient form a chain, and run one
//! after another; several copies of that gradient make more and shorter chains. Without one, each unit is a chain.
//!
//! With too few chains for the threads, each unit is split by bands of queries, by tiles of keys, or both. The first
//! leaves partial sums of `d_k` and `d_v`, and the second of `d_q`.

use std::ops::Range;

use super::mask_sums::MaskSums;
use crate::backward::rows::HostRows;
use crate::cpu::{CpuInputs, Sequence, TILE_KEYS};

/// Enough tasks for each thread that uneven ones even out.
const TASKS_PER_THREAD: usize = 4;
/// The rows of the widest vector, and the fewest that a split by queries gets.
const VECTOR_ROWS: usize = 16;
const LEAST_SPLIT_ROWS: usize = 2 * VECTOR_ROWS;
/// The entries of copies of a mask's gradient that each thread may have.
const COPIED_ENTRIES: usize = 1 << 20;

/// Loading and storing a row costs as much as this many more of its scores, and a softmax as this many more columns.
const ROW_COST: usize = 8;
const SOFTMAX_COST: usize = 32;
/// The same for a key of a split by queries, and for a query of a split by keys, which every split packs again.
const PARTIAL_KEY_COST: usize = 24;
const PARTIAL_QUERY_COST: usize = 48;
/// The [`work`] that takes about as long as handing some to another core.
const LEAST_SHARED_WORK: usize = 1 << 18;
/// The work beside which a thread's claim of a task costs nothing.
const LEAST_CLAIMED_WORK: usize = 1 << 17;
/// The share of a task by which the last thread is expected to end late, if all tasks are alike.
const LATENESS: f32 = 0.25;

/// About the time that these rows and keys of a unit take.
fn work(inputs: &CpuInputs, rows: usize, keys: usize) -> usize {
    let storage = &inputs.problem.storage;
    let columns = storage.head_dim + storage.value_dim + SOFTMAX_COST;
    ((rows + ROW_COST) * (keys + ROW_COST)).saturating_mul(columns)
}

/// That of one of the sequence's units.
pub(super) fn work_of(inputs: &CpuInputs, sequence: &Sequence) -> usize {
    work(inputs, sequence.queries.len() * inputs.problem.group(), sequence.keys.len())
}

/// The work above which a unit of a ragged batch would keep the other threads waiting. Its sequence then gets a
/// schedule of its own.
pub(super) fn long_work(rows: &HostRows, threads: usize) -> Option<usize> {
    let inputs = &rows.inputs;
    let problem = inputs.problem;
    let heads = problem.storage.kv_heads;
    if !problem.is_ragged() || problem.batch_invariant || rows.call.problem.mask_gradient || heads >= 2 * threads {
        return None;
    }
    let works = (0..problem.sizes.sequences).map(|index| work_of(inputs, &inputs.batch.sequence(index)));
    let half_share = works.fold(0, usize::saturating_add) / (2 * threads) * heads;
    (threads > 1).then_some(half_share.max(TASKS_PER_THREAD * threads * LEAST_SHARED_WORK / heads))
}

pub(super) struct Unit {
    pub sequence: Sequence,
    pub kv_head: usize,
}

/// One of `count` shares of a run of pieces. They are dealt back and forth, so under a causal mask all have equal work.
#[derive(Clone, Copy)]
pub(super) struct Split {
    pub index: usize,
    pub count: usize,
}

impl Split {
    pub const WHOLE: Self = Self { index: 0, count: 1 };

    /// Its pieces of `0..total`, if each has `size`.
    #[inline(always)]
    pub fn pieces(self, total: usize, size: usize) -> impl Iterator<Item = Range<usize>> + Clone {
        let place = move |turn: usize| if turn.is_multiple_of(2) { self.index } else { self.count - 1 - self.index };
        let firsts = (0..).map(move |turn| (turn * self.count + place(turn)) * size);
        firsts.take_while(move |&first| first < total).map(move |first| first..total.min(first + size))
    }

    /// Its part of `all`, if that is cut into `count` runs.
    #[inline(always)]
    pub fn run_of(self, all: Range<usize>) -> Range<usize> {
        if self.count == 1 {
            return all;
        }
        all.start + all.len() * self.index / self.count..all.start + all.len() * (self.index + 1) / self.count
    }
}

pub(super) struct Schedule<'a> {
    inputs: &'a CpuInputs<'a>,
    first_sequence: usize,
    /// It leaves out the sequences that have more work than this.
    most_work: usize,
    /// Of the others.
    pub most_queries: usize,
    pub most_keys: usize,
    pub is_threaded: bool,
    /// The sequences and the KV heads that have their own entries of the mask's gradient, and those that share each.
    distinct: [usize; 2],
    sharing: [usize; 2],
    /// Of that gradient. The first is the output.
    pub copies: usize,
    /// Several, if they are so short that claiming each would take a part of its time.
    pub chains_per_task: usize,
    pub query_splits: usize,
    pub key_splits: usize,
    /// A band has whole positions, so no two share a row of a mask.
    pub band_positions: usize,
}

impl<'a> Schedule<'a> {
    /// `height` is the most rows in a band.
    pub fn new(
        rows: &'a HostRows<'a>,
        d_mask: Option<MaskSums>,
        (sequences, most_work): (Range<usize>, usize),
        threads: usize,
        height: usize,
    ) -> Self {
        let inputs = &rows.inputs;
        let problem = inputs.problem;
        let counts = [sequences.len(), problem.storage.kv_heads];
        let is_shared = |axis: usize| d_mask.is_some_and(|d_mask| d_mask.shape[axis] == 1);
        let mut schedule = Self {
            inputs,
            first_sequence: sequences.start,
            most_work,
            most_queries: 0,
            most_keys: 0,
            is_threaded: false,
            distinct: [0, 1].map(|axis| if is_shared(axis) { 1 } else { counts[axis] }),
            sharing: [0, 1].map(|axis| if is_shared(axis) { counts[axis] } else { 1 }),
            copies: 1,
            chains_per_task: 1,
            query_splits: 1,
            key_splits: 1,
            band_positions: (height / problem.group()).max(1),
        };
        let total_work = schedule.measure(sequences).saturating_mul(problem.storage.kv_heads);
        schedule.is_threaded = threads > 1 && total_work >= LEAST_SHARED_WORK;
        if !schedule.is_threaded {
            return schedule;
        }
        let wanted_tasks = TASKS_PER_THREAD * threads;
        schedule.chains_per_task = (schedule.chains() / wanted_tasks.max(total_work / LEAST_CLAIMED_WORK)).max(1);
        if problem.batch_invariant {
            return schedule;
        }

        if let Some(d_mask) = d_mask.filter(|_| schedule.chains() < wanted_tasks) {
            let wanted = wanted_tasks.div_ceil(schedule.chains()).next_multiple_of(threads);
            let affordable = 1 + threads * COPIED_ENTRIES / d_mask.entries().max(1);
            schedule.copies = wanted.min(affordable).min(schedule.sharing[0] * schedule.sharing[1]);
        }
        let are_even = !problem.is_ragged() && schedule.chains().is_multiple_of(threads);
        if schedule.chains() < wanted_tasks && !are_even {
            // An exact delta needs all of a row's keys.
            schedule.split(threads, [!is_shared(2), !is_shared(3) && !rows.call.problem.refines_deltas()]);
        }
        schedule
    }

    /// Finds the most queries and keys, and returns the work of one KV head of each sequence.
    fn measure(&mut self, sequences: Range<usize>) -> usize {
        let count = sequences.len();
        let (measured, alike) = if self.inputs.problem.is_ragged() { (count, 1) } else { (1, count) };
        let mut total = 0_usize;
        for index in sequences.take(measured) {
            let sequence = self.inputs.batch.sequence(index);
            let work = work_of(self.inputs, &sequence);
            if work <= self.most_work {
                self.most_queries = self.most_queries.max(sequence.queries.len());
                self.most_keys = self.most_keys.max(sequence.keys.len());
                total = total.saturating_add(work);
            }
        }
        total.saturating_mul(alike)
    }

    /// Takes the splits with which the last thread should end soonest.
    fn split(&mut self, threads: usize, [splits_queries, splits_keys]: [bool; 2]) {
        let problem = self.inputs.problem;
        let rows = self.most_queries * problem.group();
        let tiles = self.most_keys.div_ceil(TILE_KEYS);
        let lateness = if problem.is_ragged() { 1.0 } else { LATENESS };
        let time = |[query_splits, key_splits]: [usize; 2]| {
            let own_rows = self.most_queries.div_ceil(query_splits) * problem.group();
            let own_keys = self.most_keys.min(tiles.div_ceil(key_splits) * TILE_KEYS);
            let task = work(
                self.inputs,
                own_rows + usize::from(query_splits > 1) * PARTIAL_KEY_COST,
                own_keys + usize::from(key_splits > 1) * PARTIAL_QUERY_COST,
            );
            let waves = (self.chains() * query_splits * key_splits).div_ceil(threads);
            let second_loop = usize::from(query_splits * key_splits > 1) * LEAST_SHARED_WORK;
            (waves as f32 + lateness) * task as f32 + second_loop as f32
        };
        let most_splits = (TASKS_PER_THREAD * threads).div_ceil(self.chains());
        let most_by_queries = if splits_queries { (rows / LEAST_SPLIT_ROWS).min(self.most_queries) } else { 1 };
        let most_by_keys = if splits_keys { tiles } else { 1 };
        let mut best = [1, 1];
        let mut least_time = time(best);
        for query_splits in 1..=most_splits.min(most_by_queries).max(1) {
            for key_splits in 1..=(most_splits / query_splits).min(most_by_keys).max(1) {
                let own_time = time([query_splits, key_splits]);
                if own_time < least_time {
                    best = [query_splits, key_splits];
                    least_time = own_time;
                }
            }
        }
        [self.query_splits, self.key_splits] = best;

        // Each split needs as many bands as the others, and under a causal mask a late one for each early one.
        let bands = self.most_queries.div_ceil(self.band_positions);
        if self.query_splits > 1 && bands < TASKS_PER_THREAD * self.query_splits {
            let turns = if problem.scoring.window == [None; 2] { 1 } else { 2 };
            let positions = self.most_queries.div_ceil(bands.next_multiple_of(turns * self.query_splits));
            self.band_positions = positions.next_multiple_of(VECTOR_ROWS.div_ceil(problem.group()));
        }
    }

    pub fn chains(&self) -> usize {
        self.copies * self.distinct[0] * self.distinct[1]
    }

    /// The units of the longest chain.
    pub fn steps(&self) -> usize {
        (self.sharing[0] * self.sharing[1]).div_ceil(self.copies)
    }

    /// The copy of the mask's gradient that a chain adds to, and the sequence and KV head of its entries there.
    #[inline]
    pub fn place(&self, chain: usize) -> [usize; 3] {
        let [sequences, heads] = self.distinct;
        let row = chain / heads;
        if row < sequences { [0, row, chain % heads] } else { [row / sequences, row % sequences, chain % heads] }
    }

    /// A unit of a chain, unless the chain is shorter or its sequence is left out.
    #[inline]
    pub fn unit(&self, chain: usize, step: usize) -> Option<Unit> {
        let [copy, mut index, mut kv_head] = self.place(chain);
        if copy >= self.copies {
            return None;
        }
        let [sequences, heads] = self.sharing;
        let sharer = Split { index: copy, count: self.copies }.run_of(0..sequences * heads).nth(step)?;
        if sharer > 0 {
            index += sharer / heads;
            kv_head += sharer % heads;
        }
        let sequence = self.inputs.batch.sequence(self.first_sequence + index);
        // The lengths are compared too, since the partial sums have no room for one that has changed.
        let fits = sequence.queries.len() <= self.most_queries && sequence.keys.len() <= self.most_keys;
        (fits && work_of(self.inputs, &sequence) <= self.most_work).then_some(Unit { sequence, kv_head })
    }

    /// The splits by queries and by keys that a unit has work for.
    pub fn splits_of(&self, unit: &Unit) -> [usize; 2] {
        let bands = unit.sequence.queries.len().div_ceil(self.band_positions);
        let tiles = unit.sequence.keys.len().div_ceil(TILE_KEYS);
        [bands.clamp(1, self.query_splits), tiles.clamp(1, self.key_splits)]
    }
}
