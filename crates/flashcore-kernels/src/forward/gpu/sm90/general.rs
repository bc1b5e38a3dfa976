//! The configurations of `attention_sm90.cu` that serve a problem, and what the cost model makes of them.

use flashcore_runtime::cuda::Specs;
use flashcore_runtime::{Rank, Scope};

use super::cost::{MULTIPLY_ADDS_PER_CYCLE, UNMODELLED, WITHOUT_OVERLAP, WITHOUT_STAGED_MASK, step_cycles};
use super::feed::Feed;
use super::resources::{Demand, MAX_HEAD_DIM, Resources};
use super::tunings::{CONSUMER_ROWS, DEFAULT, K_STEP, Shape, THREE_STAGES, TUNINGS, Tuning};
use crate::forward::gpu::cost::{LARGE_SIZES, StepCycles, cycles};
use crate::forward::gpu::factors::Factors;
use crate::forward::gpu::params::Params;
use crate::forward::gpu::variant::Variant;
use crate::problem::{Problem, Sizes};
use crate::schedule::Tiling;

/// A tile that would be one more kernel for a model must win by this much.
const OFF_THE_MENU: f64 = 2.0;

/// A step of a generation: the sizes that the small tile is chosen for.
const DECODING_SIZES: Sizes = Sizes { query_rows: 1, max_queries: 1, ..LARGE_SIZES };

/// Shared memory serves 128 bytes a cycle. FlashAttention-3's 128×80 step at D=256 takes 95% of that, and none of its others
/// takes more.
const SHARED_BYTES_PER_CYCLE: f64 = 0.95 * 128.0;

const SHORT_PROMPT: Shape = Shape { consumers: 1, keys: 128 };

struct Configuration<'a> {
    demand: Demand<'a>,
    resources: Resources,
}

pub(super) fn variants(problem: &Problem, specs: &Specs, scope: Scope) -> Vec<Variant> {
    let storage = &problem.storage;
    if storage.head_dim.max(storage.value_dim) > MAX_HEAD_DIM || problem.selected_keys.is_some() {
        return Vec::new();
    }
    let menu = menu(problem, specs);
    let mut variants: Vec<Variant> = Vec::new();
    for tuning in TUNINGS.iter().filter(|tuning| may_be_modelled(problem, tuning) || scope == Scope::All) {
        for &shape in tuning.shapes() {
            let Some(configuration) = Configuration::new(problem, specs, shape, tuning) else { continue };
            if scope != Scope::All && !configuration.is_modelled() {
                continue;
            }
            let mut variant = configuration.variant(specs);
            if menu.as_ref().is_some_and(|menu| !menu.has(shape, tuning)) {
                variant.rank.cost *= OFF_THE_MENU;
            }
            // A tuning that changes nothing for this problem would be timed twice.
            if variants.iter().all(|other| other.source != variant.source || other.tiling != variant.tiling) {
                variants.push(variant);
            }
        }
    }
    variants
}

/// The model knows what a third stage gains a producer that gathers and widens.
fn may_be_modelled(problem: &Problem, tuning: &Tuning) -> bool {
    tuning.is_modelled || (problem.storage.cache.is_8_bit() && tuning.suffix == THREE_STAGES.suffix)
}

/// A language model meets every length, and each tile shape costs it a compilation. So it keeps to three: the best for
/// prompts, the best for decoding, and one for short prompts in a single pass.
struct Menu(Vec<Shape>);

impl Menu {
    fn has(&self, shape: Shape, tuning: &Tuning) -> bool {
        if tuning.single_pass { shape == SHORT_PROMPT } else { self.0.contains(&shape) }
    }
}

/// An encoder's few shapes each get their own best, so it has none.
fn menu(problem: &Problem, specs: &Specs) -> Option<Menu> {
    if !problem.is_ragged() && problem.scoring.window == [None; 2] {
        return None;
    }
    let best_for = |sizes: Sizes| {
        // Packed tensors hold all sequences' rows.
        let copies = |is_packed: bool| if is_packed { sizes.sequences } else { 1 };
        let query_rows = sizes.query_rows * copies(problem.storage.packed_queries);
        let max_keys = sizes.max_keys * copies(problem.storage.packed_keys);
        let problem = &Problem { sizes: Sizes { query_rows, max_keys, ..sizes }, ..*problem };
        let fitting = DEFAULT.shapes().iter().filter_map(|&shape| Configuration::new(problem, specs, shape, &DEFAULT));
        fitting.min_by(|a, b| a.cost(specs).total_cmp(&b.cost(specs))).map(|best| best.demand.shape)
    };
    Some(Menu([LARGE_SIZES, DECODING_SIZES].into_iter().filter_map(best_for).collect()))
}

impl<'a> Configuration<'a> {
    fn new(problem: &'a Problem, specs: &Specs, shape: Shape, tuning: &'a Tuning) -> Option<Self> {
        let tiling = tiling(problem, specs, shape, tuning)?;
        let needs_tma = tuning.single_pass || tuning.cluster_blocks > 1 || tuning.cache_hints;
        for feed in Feed::for_16_bits(problem, &tiling).into_iter().filter(|feed| feed.is_tma() || !needs_tma) {
            // Only a producer that does nothing but issue TMA copies has warps to spare for the mask.
            let may_stage_mask = problem.scoring.mask.is_some() && feed.is_tma() && !tuning.single_pass;
            for stages_mask in [true, false].into_iter().filter(|&stages_mask| may_stage_mask || !stages_mask) {
                let mut demand = Demand { problem, shape, tuning, tiling, feed, stages_mask };
                if let Some(resources) = demand.resources(specs) {
                    demand.tiling.blocks_per_sm = resources.blocks_per_sm;
                    return Some(Self { demand, resources });
                }
            }
        }
        None
    }

    fn is_modelled(&self) -> bool {
        let Demand { problem, tuning, feed, .. } = self.demand;
        tuning.is_modelled || (feed == Feed::Gathered && may_be_modelled(problem, tuning))
    }

    /// Whether the next tile's first QK^T goes with this tile's last PV. That needs the next Q in time, so the scheduler
    /// must find tiles without reading memory. It also repeats the softmax's code, which only a plain one keeps short.
    fn overlaps_tiles(&self) -> bool {
        let Demand { problem, tuning, tiling, feed, .. } = self.demand;
        let buffers = self.resources.buffers;
        let has_room = buffers.query_stages == 2 && !buffers.output_in_queries;
        let is_plain = feed.is_tma() && !tiling.sorts && !tiling.split_kv && !problem.scoring.is_elaborate();
        tuning.overlap_tiles && tuning.overlap_softmax && has_room && is_plain
    }

    /// The cycles of a step's products. Consumers that take turns keep the tensor cores at work all the time, so with few keys
    /// they are bound by the operands that pass through shared memory.
    fn product_cycles(&self) -> f64 {
        let Demand { problem, shape, tiling, .. } = self.demand;
        let head_columns = problem.storage.head_dim.next_multiple_of(K_STEP);
        let step_values = tiling.keys * (head_columns + tiling.value_columns);
        let multiplying = (tiling.rows * step_values) as f64 / MULTIPLY_ADDS_PER_CYCLE;
        if shape.consumers == 1 {
            return multiplying;
        }
        // K and V are written once, and each consumer reads them and its own Q.
        let query_values = CONSUMER_ROWS * (head_columns - K_STEP * self.resources.held_query_steps);
        let moved_values = step_values + shape.consumers * (step_values + query_values);
        multiplying.max((moved_values * size_of::<u16>()) as f64 / SHARED_BYTES_PER_CYCLE)
    }

    fn cost(&self, specs: &Specs) -> f64 {
        let Demand { problem, shape, tuning, tiling, feed, stages_mask } = &self.demand;
        let computing = step_cycles(tiling, shape.consumers, self.product_cycles());
        let fed = |computing| feed.cycles(problem, tiling, Factors::of(&problem.storage), tuning.stages, computing);
        let step = StepCycles { alone: fed(computing.alone), among_others: fed(computing.among_others) };
        let mut cost = cycles(problem, tiling, specs, &step);
        if !self.is_modelled() {
            cost *= UNMODELLED;
        }
        if !tuning.overlap_softmax && !tuning.single_pass {
            cost *= WITHOUT_OVERLAP;
        }
        // A single pass would wait for its one stage just as long.
        if problem.scoring.mask.is_some() && feed.is_tma() && !stages_mask && !tuning.single_pass {
            cost *= WITHOUT_STAGED_MASK;
        }
        cost
    }

    fn variant(&self, specs: &Specs) -> Variant {
        let Demand { problem, shape, tuning, tiling, feed, stages_mask } = &self.demand;
        let Resources { threads, loading_warps, registers, held_query_steps, buffers, layout, .. } = &self.resources;
        let keys_are_reused = problem.sizes.query_rows * problem.group() > tiling.rows;
        let factors = Factors::of(&problem.storage);
        let source = layout.source("attention_sm90", *threads);
        let source = Params::configure(source, problem, tiling, factors, tuning.polynomial_pairs);
        let source = feed
            .configure(source, tiling, *loading_warps)
            .set("output_in_queries", buffers.output_in_queries)
            .set("held_query_steps", held_query_steps)
            .set("stages_mask", stages_mask)
            .set("mask_row_bytes", self.demand.mask_row_bytes())
            .set("single_pass", tuning.single_pass)
            .set("ping_pong", tuning.ping_pong && shape.consumers > 1)
            .set("overlap_softmax", tuning.overlap_softmax)
            .set("overlap_tiles", self.overlaps_tiles())
            .set("cache_hints", tuning.cache_hints)
            .set("keys_are_reused", tuning.cache_hints && keys_are_reused)
            .with_register_split(registers[0], registers[1])
            .with_wgmma(factors.key, tiling.keys)
            .with_wgmma(factors.value, tiling.value_columns);
        let name = format!("sm90_attention_{}x{}{}{}", tiling.rows, tiling.keys, feed.suffix(), tuning.suffix);
        Variant { name, rank: Rank::preferred(self.cost(specs)), tiling: *tiling, source, launch: feed.launch() }
    }
}

/// `None` if the tuning does not suit the problem.
fn tiling(problem: &Problem, specs: &Specs, shape: Shape, tuning: &Tuning) -> Option<Tiling> {
    let value_columns = problem.storage.value_dim.next_multiple_of(tuning.value_multiple);
    let mut tiling = Tiling::new(problem, specs, [shape.rows(), shape.keys], value_columns);
    tiling.persistent = tuning.persistent;
    tiling.cluster_blocks = tuning.cluster_blocks;
    tiling.pdl = tuning.pdl;
    tiling.split_kv &= !tuning.single_pass;
    if tiling.split_kv {
        tiling.ranges_per_block = tuning.ranges_per_block;
    }
    // A cluster's blocks must walk the same keys.
    let tiles_are_alike = !tiling.sorts && !tiling.split_kv && problem.scoring.window == [None; 2];
    if tuning.cluster_blocks > 1 && !(tiles_are_alike && problem.sizes.query_rows > tiling.positions()) {
        return None;
    }
    if tuning.single_pass && !suits_single_pass(problem, shape) {
        return None;
    }
    Some(tiling)
}

/// Whether all keys fit one step, and would not fit a much narrower one.
fn suits_single_pass(problem: &Problem, shape: Shape) -> bool {
    let keys = problem.sizes.max_keys;
    // A batch-invariant kernel must not depend on the sizes.
    !problem.batch_invariant && keys <= shape.keys && (2 * keys > shape.keys || shape.keys <= SHORT_PROMPT.keys)
}
