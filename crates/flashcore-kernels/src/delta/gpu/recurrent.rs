//! Configures `delta_recurrent.cu`, which decodes.

use flashcore_runtime::cuda::Specs;
use flashcore_runtime::{Rank, Tier};

use super::grid::{Grid, Launch};
use super::launcher::Schedule;
use super::sources::{Sources, WARP};
use super::workspace::{CHUNK, Workspace};
use crate::delta::problem::Problem;

const WARPS: usize = 4;
/// What its registers allow at a key size of 128.
const BLOCKS_PER_SM: usize = 3;
/// A warp's 16 columns of such a state are 128 registers of each thread.
pub(super) const MOST_KEY_COLUMNS: usize = 256;
/// On longer sequences the chunked kernels are so far ahead that the tuner need not try this one.
const MOST_TUNED_TOKENS: f64 = 256.0;

/// The tokens of a sequence in the mean. Costs count the time that this kernel takes for one.
pub(super) fn mean_tokens(problem: &Problem) -> f64 {
    problem.total_tokens() as f64 / problem.sequences.max(1) as f64
}

/// Each wave of blocks takes a mean sequence's tokens. In a packed batch one sequence may have nearly all, and outlast them.
fn cost(problem: &Problem, specs: &Specs, grid: Grid) -> f64 {
    let waves = grid.blocks(problem).div_ceil(BLOCKS_PER_SM * specs.multiprocessors).max(1);
    let longest = if problem.packed { problem.tokens.saturating_sub(problem.sequences) } else { 0 };
    mean_tokens(problem).max(longest as f64 / waves as f64).max(1.0)
}

pub(super) fn schedule(problem: &Problem, specs: &Specs) -> Option<Schedule> {
    if problem.key_dim > MOST_KEY_COLUMNS {
        return None;
    }
    let block_columns = CHUNK * WARPS;
    // Each warp stages one token: q, k, the decays, v, and β in a piece of its own.
    let token_bytes = (3 * problem.key_dim.next_multiple_of(WARP) + block_columns) * size_of::<f32>() + 16;
    let source =
        Sources { problem, specs, partial: problem.float }.kernel("delta_recurrent", WARPS, WARPS * token_bytes);
    let grid = Grid::Heads { blocks: problem.value_dim.div_ceil(block_columns) };
    let tier = if mean_tokens(problem) > MOST_TUNED_TOKENS { Tier::Fallback } else { Tier::Preferred };
    Some(Schedule {
        name: "sm80_delta_recurrent".into(),
        rank: Rank { tier, cost: cost(problem, specs, grid) },
        launches: vec![Launch { source, grid }],
        main: 0,
        workspace: Workspace::default(),
        reports_faults: problem.may_fault(),
    })
}
