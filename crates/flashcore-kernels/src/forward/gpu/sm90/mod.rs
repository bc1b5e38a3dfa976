//! The configurations of `attention_sm90.cu` that serve a problem, and what the cost model makes of them.

mod feed;
mod fp8;
mod latent;
mod launch;
mod resources;
mod tunings;

use flashcore_runtime::compile::Source;
use flashcore_runtime::cuda::Specs;
use flashcore_runtime::{Rank, Scope};

use self::feed::Feed;
use self::launch::Sm90Params;
use self::resources::Resources;
use self::tunings::{DEFAULT, Shape, THREE_STAGES, TUNINGS, Tuning};
use super::cost::{LARGE_SIZES, StepCycles, cycles};
use super::factors::Factors;
use super::params::Params;
use super::variant::Variant;
use crate::gpu::FILES;
use crate::problem::{Problem, Sizes};
use crate::schedule::Tiling;

const MAX_HEAD_DIM: usize = 256;

/// An SM's tensor cores do this many multiply-adds a cycle through `wgmma`.
const MULTIPLY_ADDS_PER_CYCLE: f64 = 2048.0;
/// An SM has 16 exponentials a cycle, and the softmax's other work takes a little of that.
const SCORES_PER_CYCLE: f64 = 14.0;
/// The output is rescaled between two products, by the SM's f32 lanes.
const RESCALED_PER_CYCLE: f64 = 128.0;
/// The waits of a step that only other warpgroups can hide, and those that nothing can.
const HIDEABLE_LATENCY: f64 = 400.0;
const STEP_LATENCY: f64 = 100.0;
/// A tuning that the model cannot judge ranks just behind its tile's default.
const UNMODELLED: f64 = 1.05;
/// FlashAttention-3 gains about this much from overlapping the softmax.
const WITHOUT_OVERLAP: f64 = 1.15;
/// A tile that would be one more kernel for a model must win by this much.
const OFF_THE_MENU: f64 = 2.0;

/// A step of a generation: the sizes that the small tile is chosen for.
const DECODING_SIZES: Sizes = Sizes { query_rows: 1, max_queries: 1, ..LARGE_SIZES };

const SHORT_PROMPT: Shape = Shape { consumers: 1, keys: 128 };

struct Configuration<'a> {
    problem: &'a Problem,
    feed: Feed,
    shape: Shape,
    tuning: &'a Tuning,
    tiling: Tiling,
    resources: Resources,
}

pub(super) fn variants(problem: &Problem, specs: &Specs, scope: Scope) -> Vec<Variant> {
    if !specs.target.has_wgmma() {
        return Vec::new();
    }
    let mut variants = variants_in_16_bits(problem, specs, scope);
    variants.extend(fp8::variants(problem, specs, scope));
    variants.extend(latent::variants(problem, specs));
    variants
}

fn variants_in_16_bits(problem: &Problem, specs: &Specs, scope: Scope) -> Vec<Variant> {
    let storage = &problem.storage;
    if storage.head_dim.max(storage.value_dim) > MAX_HEAD_DIM || problem.selected_keys.is_some() {
        return Vec::new();
    }
    let menu = menu(problem, specs);
    let mut variants: Vec<Variant> = Vec::new();
    for tuning in TUNINGS.iter().filter(|tuning| is_modelled(problem, tuning) || scope == Scope::All) {
        for &shape in tuning.shapes() {
            let Some(configuration) = Configuration::new(problem, specs, shape, tuning) else { continue };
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

fn is_modelled(problem: &Problem, tuning: &Tuning) -> bool {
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
        fitting.min_by(|a, b| a.cost(specs).total_cmp(&b.cost(specs))).map(|best| best.shape)
    };
    Some(Menu([LARGE_SIZES, DECODING_SIZES].into_iter().filter_map(best_for).collect()))
}

impl<'a> Configuration<'a> {
    fn new(problem: &'a Problem, specs: &Specs, shape: Shape, tuning: &'a Tuning) -> Option<Self> {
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
        let feed = Feed::for_16_bits(problem, &tiling)?;
        if feed == Feed::Gathered && (tuning.single_pass || tuning.cluster_blocks > 1 || tuning.cache_hints) {
            return None;
        }
        let resources = Resources::new(problem, specs, shape, tuning, &tiling, feed)?;
        tiling.blocks_per_sm = resources.blocks_per_sm;
        Some(Self { problem, feed, shape, tuning, tiling, resources })
    }

    fn cost(&self, specs: &Specs) -> f64 {
        let Self { problem, feed, shape, tuning, tiling, .. } = self;
        let columns = problem.storage.head_dim.next_multiple_of(16) + tiling.value_columns;
        let products = (tiling.rows * tiling.keys * columns) as f64 / MULTIPLY_ADDS_PER_CYCLE;
        let computing = step_cycles(tiling, shape.consumers, products);
        let fed = |computing| feed.cycles(problem, tiling, Factors::of(&problem.storage), tuning.stages, computing);
        let step = StepCycles { alone: fed(computing.alone), among_others: fed(computing.among_others) };
        let mut cost = cycles(problem, tiling, specs, &step);
        if !is_modelled(problem, tuning) {
            cost *= UNMODELLED;
        }
        if !tuning.overlap_softmax && !tuning.single_pass {
            cost *= WITHOUT_OVERLAP;
        }
        cost
    }

    fn variant(&self, specs: &Specs) -> Variant {
        let Self { problem, feed, shape, tuning, tiling, resources } = self;
        let keys_are_reused = problem.sizes.query_rows * problem.group() > tiling.rows;
        let source = Source::new::<Sm90Params>("attention_sm90", FILES, resources.threads, resources.shared_bytes);
        let factors = Factors::of(&problem.storage);
        let source = feed
            .configure(Params::configure(source, problem, tiling, factors, tuning.polynomial_pairs), tiling)
            .set("latent", false)
            .set("stages", tuning.stages)
            .set("query_stages", resources.query_stages)
            .set("single_pass", tuning.single_pass)
            .set("take_turns", tuning.take_turns && shape.consumers > 1)
            .set("overlap_softmax", tuning.overlap_softmax)
            .set("cache_hints", tuning.cache_hints)
            .set("keys_are_reused", tuning.cache_hints && keys_are_reused)
            .with_register_split(resources.producer_registers, resources.consumer_registers)
            .with_wgmma(factors.key, tiling.keys)
            .with_wgmma(factors.value, tiling.value_columns);
        let name = format!("sm90_attention_{}x{}{}{}", tiling.rows, tiling.keys, feed.suffix(), tuning.suffix);
        Variant { name, rank: Rank::preferred(self.cost(specs)), tiling: *tiling, source, launch: feed.launch() }
    }
}

/// What a step costs `consumers` warpgroups of 64 rows each, if its products take this many cycles.
fn step_cycles(tiling: &Tiling, consumers: usize, products: f64) -> StepCycles {
    let softmax = (tiling.rows * tiling.keys) as f64 / SCORES_PER_CYCLE;
    let rescaling = (tiling.rows * tiling.value_columns) as f64 / RESCALED_PER_CYCLE;
    // The more warpgroups an SM holds, the more of the lesser part hides behind the greater.
    let step = |warpgroups: usize| {
        let exposed = (products.min(softmax) + HIDEABLE_LATENCY) / warpgroups.pow(2) as f64;
        products.max(softmax) + exposed + rescaling + STEP_LATENCY
    };
    StepCycles { alone: step(consumers), among_others: step(consumers * tiling.blocks_per_sm) }
}

/// Whether all keys fit one step, and would not fit a much narrower one.
fn suits_single_pass(problem: &Problem, shape: Shape) -> bool {
    let keys = problem.sizes.max_keys;
    // A batch-invariant kernel must not depend on the sizes.
    !problem.batch_invariant && keys <= shape.keys && (2 * keys > shape.keys || shape.keys <= SHORT_PROMPT.keys)
}
