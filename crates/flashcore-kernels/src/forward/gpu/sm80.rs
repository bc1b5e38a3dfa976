//! The configurations of `attention_sm80.cu`.

use flashcore_runtime::Scope;
use flashcore_runtime::compile::{Source, Target};
use flashcore_runtime::cuda::Specs;

use super::{FILES, Params, Tiling, Variant, launch_plain};
use crate::Problem;
use crate::problem::Access;

/// Warps, query rows and keys of a tile. Those with 32 rows a warp use each fragment of K and V twice.
const SHAPES: [[usize; 3]; 7] =
    [[4, 128, 64], [4, 128, 32], [4, 64, 128], [4, 64, 64], [4, 64, 32], [4, 64, 16], [2, 32, 16]];
/// Wider values are cut into slices, each of which computes the scores again.
const MAX_VALUE_COLUMNS: usize = 256;
/// The registers of a thread that accumulators may take without spills.
const ACCUMULATOR_REGISTERS: usize = 176;

pub(super) fn variants(problem: &Problem, specs: &Specs, scope: Scope) -> Vec<Variant> {
    let storage = problem.storage;
    if storage.float.half().is_none() {
        return Vec::new();
    }
    let value_columns = storage.value_dim.div_ceil(storage.value_dim.div_ceil(MAX_VALUE_COLUMNS)).next_multiple_of(16);
    let (head_chunks, value_chunks) = (storage.head_dim.div_ceil(64), value_columns.div_ceil(64));
    let aligned = problem.access >= Access::Aligned;
    let spare = if problem.scoring.is_elaborate() || storage.page_size.is_some() || !aligned { 48 } else { 0 };
    let variant = |&[warps, rows, keys]: &[usize; 3]| {
        let (row_groups, shared_bytes) = (rows / warps / 16, 128 * (head_chunks * (rows + keys) + value_chunks * keys));
        if shared_bytes > specs.shared_bytes || row_groups * (keys + value_columns) / 2 + spare > ACCUMULATOR_REGISTERS
        {
            return None;
        }
        let blocks_per_sm = ((specs.shared_bytes + 1024) / (shared_bytes + 1024)).min(2);
        // An SM does 2,048 FLOPs a cycle at best; ldmatrix and the softmax take their share of the issue slots.
        let products = (rows * keys * (storage.head_dim.next_multiple_of(16) + value_columns)) as f64 / 1024.0;
        let alone =
            products * (1.0 + 0.5 / row_groups as f64) * (4 / warps) as f64 + (rows * keys) as f64 / 12.0 + 300.0;
        let cycles = [alone, if blocks_per_sm > 1 { 0.75 * alone } else { alone }];
        let (tiling, cost) = Tiling::new(rows, keys, value_columns, blocks_per_sm).fit(problem, specs, cycles);
        let source = Source::new::<Params>("attention_sm80", FILES, 32 * warps, shared_bytes);
        Some(Variant {
            name: format!("sm80_attention_{rows}x{keys}"),
            // Until both are measured, Hopper prefers its own kernel wherever that serves.
            cost: if specs.target == Target::HOPPER { 1e3 * cost } else { cost },
            tiling,
            source: Params::configure(source, problem, &tiling).set("aligned", aligned),
            launch: launch_plain,
        })
    };
    // The narrow tiles are there for wide heads, and only slow others down.
    SHAPES.iter().filter_map(variant).take(if scope == Scope::All { 5 } else { 4 }).collect()
}
