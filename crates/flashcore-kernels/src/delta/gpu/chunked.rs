//! Configures the chunked kernels of both passes. Each of them asserts the size of its shared memory against these.

use flashcore_runtime::compile::Source;
use flashcore_runtime::cuda::Specs;
use flashcore_runtime::{Rank, Scope, Tier};

use super::grid::{Grid, Launch};
use super::launcher::Schedule;
use super::recurrent::{MOST_KEY_COLUMNS, mean_tokens};
use super::sources::{Pass, Sources};
use super::workspace::{CHUNK, SPAN, Workspace, segments};
use crate::delta::problem::{Decay, Problem, States};

/// The consumer warps that a block of the scan may have, the most first. More of them share each copy of the keys.
const CONSUMERS: [usize; 3] = [4, 2, 1];
/// The scan takes wider blocks as long as this share of the SMs still gets one.
const FULL_ENOUGH: f64 = 0.9;
/// Three chunks ahead cover the latency of device memory.
const MOST_SCAN_STAGES: usize = 4;
const GRADIENT_STAGES: usize = 2;
const GRADIENT_WARPS: usize = SPAN / CHUNK;
/// The second launch and the pipeline's start cost about as much as this many tokens do in the recurrent kernel. At a
/// large batch, so many tokens also still hide behind the traffic of the states there.
const START_COST: f64 = 8.0;
/// Of an f32 for each token of a chunk.
const VECTOR_BYTES: usize = CHUNK * size_of::<f32>();
/// `TokenScalars` in `record.cuh`.
const SCALARS_BYTES: usize = 5 * VECTOR_BYTES;
/// C++ has no empty arrays.
const UNUSED_ARRAY_BYTES: usize = 16;

struct Chunked<'a> {
    sources: Sources<'a>,
    problem: &'a Problem,
    pass: Pass,
    key_steps: usize,
    value_steps: usize,
    /// Of 16 × 16 elements.
    square_bytes: usize,
}

impl Chunked<'_> {
    fn kernel(&self, entry: &'static str, warps: usize, shared_bytes: usize) -> Source {
        let source = self.sources.kernel(entry, warps, shared_bytes);
        source.set("record_bytes", self.record_bytes()).set("backward", self.pass == Pass::Backward)
    }

    fn key_tile_bytes(&self) -> usize {
        self.key_steps * self.square_bytes
    }

    /// A chunk's tile of g, if there is a decay for each key column.
    fn gate_tile_bytes(&self, steps: usize) -> Option<usize> {
        (self.problem.decay == Decay::PerKey).then(|| steps * CHUNK * CHUNK * self.problem.g_float.size())
    }

    /// The part of a record that the scan reads.
    fn scanned_bytes(&self) -> usize {
        let decayed = match self.problem.decay {
            Decay::PerHead => 4 * VECTOR_BYTES,
            Decay::PerKey => self.key_steps * VECTOR_BYTES + 3 * self.key_tile_bytes(),
        };
        2 * self.square_bytes + decayed
    }

    fn record_bytes(&self) -> usize {
        let pair_decays = if self.problem.decay == Decay::PerHead { self.square_bytes } else { 0 };
        self.scanned_bytes() + if self.pass == Pass::Backward { SCALARS_BYTES + pair_decays } else { 0 }
    }

    fn prepare(&self) -> Launch {
        let pairs_bytes = (2 * CHUNK + 8) * VECTOR_BYTES;
        let shared_bytes = pairs_bytes
            + 2 * self.key_tile_bytes()
            + self.gate_tile_bytes(self.key_steps).unwrap_or(UNUSED_ARRAY_BYTES);
        Launch {
            source: self.kernel("delta_prepare", 1, shared_bytes),
            grid: Grid::Segments { tokens: CHUNK, blocks: 1 },
        }
    }

    fn scan_grid(&self, consumers: usize) -> Grid {
        let scans = if self.pass == Pass::Backward { 2 } else { 1 };
        Grid::Heads { blocks: scans * self.value_steps.div_ceil(consumers) }
    }

    fn scan(&self, consumers: usize) -> Launch {
        let own_tiles = if self.problem.decay == Decay::PerHead { 2 * self.key_tile_bytes() } else { 0 };
        let stage_bytes = self.scanned_bytes() + own_tiles + consumers * self.square_bytes;
        let stages = MOST_SCAN_STAGES.min(self.sources.specs.shared_bytes / stage_bytes);
        let source = self.kernel("delta_scan", consumers + 1, stages * stage_bytes).set("stages", stages);
        Launch { source, grid: self.scan_grid(consumers) }
    }

    fn gradients(&self) -> Launch {
        // A stage has 64 bytes of each row of dO, dV and E, and of as many rows of both checkpoints.
        let stage_bytes = 5 * SPAN * 64;
        let chunk_bytes =
            2 * GRADIENT_WARPS * self.square_bytes + self.gate_tile_bytes(GRADIENT_WARPS).unwrap_or(self.square_bytes);
        // `PairProducts`: ten squares each of dP and dA, and each warp's dq and dk of all chunks but one.
        let products_bytes = 20 * self.square_bytes + GRADIENT_WARPS * 2 * (SPAN - CHUNK) * VECTOR_BYTES;
        let inputs_bytes = GRADIENT_WARPS * (chunk_bytes + SCALARS_BYTES + VECTOR_BYTES);
        let bytes = |stages: usize| inputs_bytes + products_bytes.max(stages * stage_bytes);
        // Its registers allow two blocks on an SM, one to load while the other computes. A further stage must not cost that.
        let has_room = self.sources.specs.blocks_that_fit(bytes(GRADIENT_STAGES + 1)) >= 2;
        let stages = GRADIENT_STAGES + usize::from(has_room);
        Launch {
            source: self.kernel("delta_gradients", GRADIENT_WARPS, bytes(stages)).set("stages", stages),
            grid: Grid::Segments { tokens: SPAN, blocks: self.key_steps.div_ceil(GRADIENT_WARPS) },
        }
    }

    fn schedule(&self, consumers: usize, tier: Tier) -> Schedule {
        let Self { problem, .. } = *self;
        let mut launches = vec![self.prepare(), self.scan(consumers)];
        let mut workspace = Workspace::default();
        let mut name = "chunked";
        if self.pass == Pass::Backward {
            name = "backward";
            launches.extend([self.gradients(), self.sources.finish(self.key_steps)]);
            workspace = Workspace::for_gradients(problem, problem.float, self.key_steps);
            let checkpoints = 2 * segments(problem, SPAN) * problem.value_heads;
            workspace.checkpoints = (checkpoints * self.value_steps * self.key_tile_bytes()) as u64;
        }
        workspace.records = (segments(problem, CHUNK) * problem.value_heads * self.record_bytes()) as u64;
        Schedule {
            name: format!("sm80_delta_{name}_{}", CHUNK * consumers),
            rank: Rank { tier, cost: START_COST + mean_tokens(problem) / CHUNK as f64 },
            launches,
            main: 1,
            workspace,
            reports_faults: problem.may_fault(),
        }
    }
}

/// One for each width of the scan's blocks, if all are wanted.
pub(super) fn schedules(problem: &Problem, pass: Pass, specs: &Specs, scope: Scope) -> Vec<Schedule> {
    if problem.key_dim > MOST_KEY_COLUMNS || problem.states == States::PoolPerToken {
        return Vec::new();
    }
    let chunked = Chunked {
        sources: Sources { problem, specs, partial: problem.float },
        problem,
        pass,
        key_steps: problem.key_dim.div_ceil(CHUNK),
        value_steps: problem.value_dim.div_ceil(CHUNK),
        square_bytes: CHUNK * CHUNK * problem.float.size(),
    };
    let widths = CONSUMERS.into_iter().filter(|&consumers| consumers < 2 * chunked.value_steps);
    let fills = |&consumers: &usize| {
        chunked.scan_grid(consumers).blocks(problem) as f64 >= FULL_ENOUGH * specs.multiprocessors as f64
    };
    let default = widths.clone().find(fills).unwrap_or(1);
    let mut schedules = vec![chunked.schedule(default, Tier::Preferred)];
    if scope == Scope::All {
        let others = widths.filter(|&consumers| consumers != default);
        schedules.extend(others.map(|consumers| chunked.schedule(consumers, Tier::Alternative)));
    }
    schedules
}
