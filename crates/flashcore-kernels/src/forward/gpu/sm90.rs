//! The configurations and the tensor maps of `attention_sm90.cu`.

use flashcore_runtime::compile::{Source, Target};
use flashcore_runtime::cuda::{Function, Specs, TensorMap};
use flashcore_runtime::{Result, Scope, Stream};

use super::{FILES, Params, Tiling, Variant};
use crate::problem::Access;
use crate::{Call, Problem};

const MAX_HEAD_DIM: usize = 256;
/// A box must cover whole repeats of the swizzle.
const MIN_BOX_KEYS: usize = 8;

/// Warpgroups of 64 query rows, and the keys of a tile.
const SHAPES: [[usize; 2]; 9] = [[3, 192], [3, 128], [2, 176], [2, 128], [2, 96], [2, 80], [2, 64], [1, 128], [1, 64]];
const SINGLE_PASS_SHAPES: [[usize; 2]; 5] = [[2, 256], [2, 128], [1, 256], [1, 128], [1, 64]];

/// What only a measurement can decide.
#[derive(Clone, Copy)]
struct Tuning {
    /// The end of the kernel's name.
    suffix: &'static str,
    stages: usize,
    take_turns: bool,
    overlap_softmax: bool,
    persistent: bool,
    /// Of each eight pairs of exponentials, those that a polynomial computes.
    polynomial_pairs: usize,
    /// Whether a launch may start while the one before it ends.
    early_start: bool,
    cache_hints: bool,
    split_factor: f64,
    cluster_blocks: usize,
    /// Whether one tile holds all the keys. With no loop and one stage, more blocks fit on an SM.
    single_pass: bool,
}

const DEFAULT: Tuning = Tuning {
    suffix: "",
    stages: 2,
    take_turns: true,
    overlap_softmax: true,
    persistent: true,
    polynomial_pairs: 0,
    early_start: false,
    cache_hints: false,
    split_factor: 1.0,
    cluster_blocks: 1,
    single_pass: false,
};

const SINGLE_PASS: Tuning = Tuning {
    suffix: "_single",
    stages: 1,
    take_turns: false,
    overlap_softmax: false,
    persistent: false,
    single_pass: true,
    ..DEFAULT
};

const TUNINGS: [Tuning; 15] = [
    DEFAULT,
    Tuning { suffix: "_stages3", stages: 3, ..DEFAULT },
    Tuning { suffix: "_free", take_turns: false, ..DEFAULT },
    Tuning { suffix: "_serial", overlap_softmax: false, ..DEFAULT },
    Tuning { suffix: "_plain", persistent: false, ..DEFAULT },
    Tuning { suffix: "_poly1", polynomial_pairs: 1, ..DEFAULT },
    Tuning { suffix: "_poly2", polynomial_pairs: 2, ..DEFAULT },
    Tuning { suffix: "_early", early_start: true, ..DEFAULT },
    Tuning { suffix: "_early_poly1", early_start: true, polynomial_pairs: 1, ..DEFAULT },
    Tuning { suffix: "_hints", cache_hints: true, ..DEFAULT },
    Tuning { suffix: "_fewer", split_factor: 0.5, ..DEFAULT },
    Tuning { suffix: "_more", split_factor: 2.0, ..DEFAULT },
    Tuning { suffix: "_pair", cluster_blocks: 2, ..DEFAULT },
    SINGLE_PASS,
    Tuning { suffix: "_single_early", early_start: true, ..SINGLE_PASS },
];

#[repr(C)]
struct Sm90Params {
    maps: [TensorMap; 3],
    common: Params,
}

pub(super) fn variants(problem: &Problem, specs: &Specs, scope: Scope) -> Vec<Variant> {
    let storage = problem.storage;
    let serves = specs.target == Target::HOPPER
        && storage.float.half().is_some()
        && problem.access == Access::Tma
        && storage.head_dim.max(storage.value_dim) <= MAX_HEAD_DIM;
    let tunings = if scope == Scope::All { &TUNINGS[..] } else { &TUNINGS[..1] };
    let mut variants: Vec<Variant> = Vec::new();
    let with_shapes = |&tuning: &Tuning| {
        let shapes = if tuning.single_pass { &SINGLE_PASS_SHAPES[..] } else { &SHAPES[..] };
        shapes.iter().map(move |&shape| (shape, tuning))
    };
    for (shape, tuning) in tunings.iter().filter(|_| serves).flat_map(with_shapes) {
        // A tuning that changes nothing for this problem would be timed twice.
        let is_new = |new: &Variant| variants.iter().all(|old| old.source != new.source || old.tiling != new.tiling);
        let new = variant(problem, specs, shape, tuning).filter(is_new);
        variants.extend(new);
    }
    variants
}

fn variant(problem: &Problem, specs: &Specs, [consumers, keys]: [usize; 2], tuning: Tuning) -> Option<Variant> {
    let Tuning { stages, overlap_softmax, cluster_blocks, single_pass, .. } = tuning;
    let (storage, rows) = (problem.storage, 64 * consumers);
    let (head_chunks, value_columns) = (storage.head_dim.div_ceil(64), storage.value_dim.next_multiple_of(64));
    let plain = !problem.is_ragged() && !problem.scoring.is_elaborate();
    // A cluster's blocks must walk the same keys.
    let share_keys = plain && problem.scoring.window == [None; 2] && problem.sizes.query_rows * problem.group() > rows;
    let fills_one_tile = (if keys > 64 { keys / 2 + 1 } else { 0 }..=keys).contains(&problem.sizes.max_keys);
    let is_serial = !overlap_softmax && !single_pass;
    // ptxas spills a serial loop that also walks a block mask.
    let spills = is_serial && problem.scoring.block_mask.is_some();
    if (cluster_blocks > 1 && !share_keys) || (single_pass && !fills_one_tile) || spills {
        return None;
    }
    let [producer_registers, consumer_registers] = match consumers {
        3 => [32, 160],
        _ if plain => [24, 240],
        _ => [56, 224],
    };
    // Scores, their rounded copy if both are live at once, the output, and room for all else.
    let others = if problem.scoring.is_elaborate() {
        72
    } else if plain {
        32
    } else {
        48
    };
    let registers = others
        + match single_pass {
            true => (keys / 2).max(keys / 4 + value_columns / 2) + 16,
            false => keys / 2 + if overlap_softmax { keys / 4 } else { 0 } + value_columns / 2,
        };
    let shared_bytes = |query_stages: usize| {
        let tiles = 128 * (query_stages * head_chunks * rows + stages * keys * (head_chunks + value_columns / 64));
        tiles + 128 * rows + 16 * (query_stages + 2 * stages)
    };
    let fits = |blocks: usize, query_stages| blocks * (shared_bytes(query_stages) + 1024) <= specs.shared_bytes + 1024;
    // Two blocks of five warps put three on one quarter of the SM, which leaves each 168 registers; three leave 128.
    let has_registers = |blocks: usize| consumers == 1 && registers <= [168, 128][blocks - 2];
    let most_blocks = if single_pass { 3 } else { 2 };
    let blocks_per_sm = (2..=most_blocks).rfind(|&blocks| has_registers(blocks) && fits(blocks, 1)).unwrap_or(1);
    let box_keys = box_keys(problem, keys / cluster_blocks);
    if registers > consumer_registers || !fits(1, 1) || box_keys < MIN_BOX_KEYS {
        return None;
    }
    // Lengths that differ are balanced better by the hardware's scheduler than by a fixed share.
    let persistent = tuning.persistent && !problem.is_ragged() && problem.scoring.block_mask.is_none();
    let query_stages = if persistent && fits(blocks_per_sm, 2) { 2 } else { 1 };

    // An SM does 4,096 FLOPs and 16 exponentials a cycle. The more warpgroups it holds, the more of them overlap.
    let products = (rows * keys * (storage.head_dim.next_multiple_of(16) + value_columns)) as f64 / 2048.0;
    let softmax = (rows * keys) as f64 / 14.0;
    let cycles = |warpgroups: usize| {
        products.max(softmax) + (products.min(softmax) + 400.0) / (warpgroups * warpgroups) as f64 + 100.0
    };
    let tiling = Tiling {
        persistent,
        cluster_blocks,
        polynomial_pairs: tuning.polynomial_pairs,
        ..Tiling::new(rows, keys, value_columns, blocks_per_sm)
    };
    let (tiling, cost) = tiling.fit(problem, specs, [cycles(consumers), cycles(consumers * blocks_per_sm)]);

    let tiling = tiling.with_splits_scaled(problem, tuning.split_factor);
    // The model cannot tell tunings apart, so each tile's default comes just before its others.
    let cost = cost * if tuning.suffix.is_empty() { 1.0 } else { 1.05 } * if is_serial { 1.15 } else { 1.0 };

    let threads = 128 * consumers + if consumers == 1 { 32 } else { 128 };
    let source = Source::new::<Sm90Params>("attention_sm90", FILES, threads, shared_bytes(query_stages));
    let source = Params::configure(source, problem, &tiling)
        .set("stages", stages)
        .set("query_stages", query_stages)
        .set("box_keys", box_keys)
        .set("single_pass", single_pass)
        .set("take_turns", tuning.take_turns && consumers > 1)
        .set("overlap_softmax", overlap_softmax)
        .set("cache_hints", tuning.cache_hints)
        .set("keys_are_reused", tuning.cache_hints && problem.sizes.query_rows * problem.group() > rows)
        .with_early_start(tuning.early_start)
        .with_register_split(producer_registers, consumer_registers)
        .with_wgmma(storage.float.half()?, keys)
        .with_wgmma(storage.float.half()?, value_columns);
    Some(Variant { name: format!("sm90_attention_{rows}x{keys}{}", tuning.suffix), cost, tiling, source, launch })
}

/// The keys of one TMA copy: a block's whole share of a tile, or as many as never cross a page's end.
fn box_keys(problem: &Problem, tile_keys: usize) -> usize {
    let divides =
        |keys: &usize| tile_keys.is_multiple_of(*keys) && problem.storage.page_size.unwrap_or(0).is_multiple_of(*keys);
    (1..=tile_keys).rev().filter(|keys| keys.is_multiple_of(MIN_BOX_KEYS)).find(divides).unwrap_or(1)
}

unsafe fn launch(
    function: &Function,
    stream: &Stream,
    blocks: usize,
    call: &Call,
    tiling: &Tiling,
    common: Params,
) -> Result<()> {
    // With the heads inside the positions, one box holds a tile's interleaved rows.
    let query_box = [64, tiling.packed_heads, tiling.rows / tiling.packed_heads];
    let q = TensorMap::new(function.gpu(), &call.q.transpose(1, 2)?, &query_box)?;
    let key_box = [64, box_keys(&call.problem, tiling.keys / tiling.cluster_blocks)];
    // An empty cache has no map of its own. None is read through, but each is prefetched.
    let map = |cache: flashcore_runtime::View| {
        if cache.is_empty() { Ok(q) } else { TensorMap::new(function.gpu(), &cache, &key_box) }
    };
    // SAFETY: as for `Launch`; the maps describe the call's own tensors.
    unsafe {
        function.launch(stream, blocks, &Sm90Params { maps: [q, map(call.batch.k)?, map(call.batch.v)?], common })
    }
}
