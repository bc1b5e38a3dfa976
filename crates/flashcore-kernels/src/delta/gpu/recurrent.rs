//! Configures `delta_recurrent.cu`, which decodes.

use flashcore_runtime::Rank;
use flashcore_runtime::cuda::Specs;

use super::grid::{Grid, Launch};
use super::launcher::Schedule;
use super::sources::{Sources, WARP};
use super::workspace::{CHUNK, Workspace};
use crate::delta::problem::Problem;

const WARPS: usize = 4;
/// A warp's 16 columns of such a state are 128 registers of each thread.
pub(super) const MOST_KEY_COLUMNS: usize = 256;

/// The tokens of a sequence in the mean. Costs count the time that this kernel takes for one.
pub(super) fn mean_tokens(problem: &Problem) -> f64 {
    problem.total_tokens() as f64 / problem.sequences.max(1) as f64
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
    Some(Schedule {
        name: "sm80_delta_recurrent".into(),
        rank: Rank::preferred(mean_tokens(problem).max(1.0)),
        launches: vec![Launch { source, grid: Grid::Heads { blocks: problem.value_dim.div_ceil(block_columns) } }],
        main: 0,
        workspace: Workspace::default(),
        reports_faults: problem.may_fault(),
    })
}
