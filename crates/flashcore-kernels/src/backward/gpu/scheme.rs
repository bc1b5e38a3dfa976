//! How a backward kernel tiles and orders its work.

use flashcore_runtime::Scope;
use flashcore_runtime::cuda::Specs;

use crate::backward::problem::Backward;
use crate::problem::Problem;
use crate::schedule::Tiling;

/// A choice that the cost model cannot judge ranks just behind the default.
const UNMODELLED: f64 = 1.05;

/// What the launches of one backward call must agree on.
#[derive(Clone, Copy)]
pub(super) struct Scheme {
    pub tiling: Tiling,
    /// The portable kernel works in f32 throughout, and takes no work tiles.
    pub is_exact: bool,
    /// Whether a head's key tiles start, and add to dQ, from the last to the first.
    pub last_keys_first: bool,
    /// Whether long key tiles are cut into parts.
    pub cuts: bool,
    /// The values of dK and dV that a thread holds.
    pub place_values: usize,
    /// The panels of columns in which the `mma.sync` kernels take heads that are too wide for shared memory.
    pub panels: usize,
}

impl Scheme {
    pub fn new(problem: &Problem, specs: &Specs, [rows, keys]: [usize; 2]) -> Self {
        let plain = Tiling::new(problem, specs, [rows, keys], problem.storage.value_dim);
        Self {
            tiling: Tiling { packed_heads: 1, sorts: false, split_kv: false, ..plain },
            is_exact: false,
            // Masks often show the first keys to every query. All other tiles would wait for those if they came first.
            last_keys_first: problem.scoring.has_masks(),
            // Where a tile is cut depends on the rest of the batch.
            cuts: !problem.batch_invariant,
            place_values: 0,
            panels: 1,
        }
    }

    /// Itself, and for the tuner the other ways to schedule the same tiles; each with a suffix for its name, and a factor
    /// for its cost.
    pub fn with_tunings(self, scope: Scope) -> Vec<(Self, &'static str, f64)> {
        let mut schemes = vec![(self, "", 1.0)];
        if scope == Scope::All {
            schemes.push((Self { last_keys_first: !self.last_keys_first, ..self }, "_reversed", UNMODELLED));
        }
        if scope == Scope::All && self.cuts {
            schemes.push((Self { cuts: false, ..self }, "_uncut", UNMODELLED));
        }
        schemes
    }

    /// The steps of a typical sequence and head, counting those that a tile's edge leaves partly empty.
    pub fn typical_steps(&self, problem: &Backward) -> f64 {
        // The choice of a batch-invariant kernel must not depend on sizes.
        const LONG: usize = 4096;
        let forward = &problem.forward;
        let Tiling { rows, keys, .. } = self.tiling;
        let query_count = if forward.batch_invariant { LONG } else { forward.typical_queries().max(1) };
        let key_count = if forward.batch_invariant { LONG } else { forward.typical_keys().max(1) };
        let all_row_tiles = query_count.div_ceil(rows) as f64;
        // A key tile that starts within a tile of queries takes all of that.
        let overhang = if keys.is_multiple_of(rows) { 0.0 } else { 0.5 };
        let row_tiles = match forward.scoring.window {
            [None, None] => all_row_tiles,
            [Some(before), Some(after)] => (before + after + keys) as f64 / rows as f64 + 0.5 + overhang,
            _ => all_row_tiles - query_count.min(key_count).saturating_sub(keys) as f64 / (2 * rows) as f64 + overhang,
        };
        key_count.div_ceil(keys) as f64 * row_tiles.min(all_row_tiles)
    }
}
