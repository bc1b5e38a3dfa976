//! The GPU's kernels. Their CUDA is in `cuda/delta`.
//!
//! | kernel | serves | launches |
//! | --- | --- | --- |
//! | recurrent | a few tokens of each sequence, and drafts | `delta_recurrent` |
//! | chunked | prompts | `delta_prepare`, `delta_scan` |
//! | chunked backward | training | `delta_prepare`, `delta_scan`, `delta_gradients`, `delta_finish` |
//! | portable | all else | `delta_portable`; or `delta_portable_backward`, `delta_finish` |

mod chunked;
mod grid;
mod launcher;
mod params;
mod portable;
mod recurrent;
mod sources;
mod workspace;

use flashcore_runtime::cuda::Specs;
use flashcore_runtime::{Candidate, Result, Scope, Tier};

use self::launcher::Schedule;
use self::sources::Pass;
use super::problem::{Backward, Problem};

pub(super) fn candidates<'a>(problem: &Problem, specs: Specs, scope: Scope) -> Result<Vec<Candidate<'a, Problem>>> {
    let mut schedules = chunked::schedules(problem, Pass::Forward, &specs, scope);
    if let Some(recurrent) = recurrent::schedule(problem, &specs) {
        // With one token for each sequence a chunk is nearly all padding, so the tuner need not try those kernels.
        if recurrent::mean_tokens(problem) <= 1.0 {
            for chunked in schedules.iter_mut().filter(|chunked| chunked.rank > recurrent.rank) {
                chunked.rank.tier = chunked.rank.tier.max(Tier::Fallback);
            }
        }
        schedules.push(recurrent);
    }
    schedules.push(portable::forward(problem, &specs));
    Ok(schedules.into_iter().map(Schedule::into_candidate).collect())
}

pub(super) fn backward_candidates<'a>(
    Backward { forward: problem }: &Backward,
    specs: Specs,
    scope: Scope,
) -> Result<Vec<Candidate<'a, Backward>>> {
    let mut schedules = chunked::schedules(problem, Pass::Backward, &specs, scope);
    schedules.push(portable::backward(problem, &specs));
    Ok(schedules.into_iter().map(Schedule::into_candidate).collect())
}
