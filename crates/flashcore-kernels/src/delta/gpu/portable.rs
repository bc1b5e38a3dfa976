//! Configures `delta_portable.cu` and `delta_portable_backward.cu`, which serve every problem.

use flashcore_runtime::cuda::Specs;
use flashcore_runtime::{Float, PORTABLE, Rank};

use super::grid::{Grid, Launch};
use super::launcher::Schedule;
use super::sources::Sources;
use super::workspace::{SPAN, Workspace, segments};
use crate::delta::problem::Problem;

const WARPS: usize = 4;
/// Each block has a state in the workspace, so there are no more of them than keep an SM busy.
const BLOCKS_PER_SM: usize = 4;

fn state_bytes(problem: &Problem) -> usize {
    problem.key_dim * problem.value_dim * size_of::<f32>()
}

fn schedule(sources: &Sources, entry: &'static str, workspace: Workspace) -> Schedule {
    let grid = Grid::Persistent { most: BLOCKS_PER_SM * sources.specs.multiprocessors };
    Schedule {
        name: PORTABLE.into(),
        rank: Rank::PORTABLE,
        launches: vec![Launch { source: sources.kernel(entry, WARPS, 0), grid }],
        main: 0,
        workspace: Workspace {
            states: (grid.blocks(sources.problem) * state_bytes(sources.problem)) as u64,
            ..workspace
        },
        reports_faults: sources.problem.may_fault(),
    }
}

pub(super) fn forward(problem: &Problem, specs: &Specs) -> Schedule {
    schedule(&Sources { problem, specs, partial: Float::F32 }, "delta_portable", Workspace::default())
}

pub(super) fn backward(problem: &Problem, specs: &Specs) -> Schedule {
    let sources = Sources { problem, specs, partial: Float::F32 };
    let common = Workspace::for_gradients(problem, Float::F32, problem.key_dim);
    let workspace = Workspace {
        checkpoints: (segments(problem, SPAN) * problem.value_heads * state_bytes(problem)) as u64,
        d_values: common.errors,
        // With either kind of decay, a term of dg waits here between the two passes over a row.
        d_gates: common.d_betas,
        ..common
    };
    let mut schedule = schedule(&sources, "delta_portable_backward", workspace);
    schedule.launches.push(sources.finish(problem.key_dim));
    schedule
}
