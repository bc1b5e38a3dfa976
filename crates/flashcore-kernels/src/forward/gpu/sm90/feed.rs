//! How the producer of a Hopper kernel fills its stages.

use flashcore_runtime::compile::Source;
use flashcore_runtime::{Float, Format};

use super::launch::{box_keys, launch, launch_without_maps};
use crate::forward::gpu::factors::Factors;
use crate::forward::gpu::variant::Launch;
use crate::problem::{Access, Problem};
use crate::schedule::Tiling;

/// The two warps that gather a tile start this many threads' instructions a cycle.
const GATHERED_PER_CYCLE: f64 = 32.0;
/// What a thread spends on copying a value, and on moving it if it is widened.
const INSTRUCTIONS_PER_VALUE: f64 = 0.5;
/// The wait for a step's copies, which only a third stage hides.
const COPY_LATENCY: f64 = 800.0;
/// Gathering takes issue slots and shared memory from the consumers, so it never hides entirely.
const EXPOSED_GATHERING: f64 = 0.1;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Feed {
    /// By TMA, in boxes of this many keys: `producer.cuh`.
    Boxes(usize),
    /// By `cp.async`: `gatherer.cuh`.
    Gathered,
}

impl Feed {
    /// By TMA, if that can address the problem.
    pub fn by_tma(problem: &Problem, tiling: &Tiling) -> Option<Self> {
        if problem.access != Access::Tma || tiling.selects {
            return None;
        }
        box_keys(problem, tiling).map(Self::Boxes)
    }

    /// For products in 16 bits, if any way serves the problem.
    pub fn for_16_bits(problem: &Problem, tiling: &Tiling) -> Option<Self> {
        let storage = &problem.storage;
        if storage.query == Format::Float(Float::F32) || problem.access < Access::Aligned {
            return None;
        }
        let by_tma = if storage.cache.is_8_bit() { None } else { Self::by_tma(problem, tiling) };
        Some(by_tma.unwrap_or(Self::Gathered))
    }

    /// What a step takes, if its consumers alone would need `computing` cycles.
    pub fn cycles(self, problem: &Problem, tiling: &Tiling, factors: Factors, stages: usize, computing: f64) -> f64 {
        let Self::Gathered = self else { return computing };
        let storage = &problem.storage;
        // K takes longest, or the later columns of a latent one.
        let columns = storage.head_dim - if tiling.column_slices > 1 { tiling.value_columns / 2 } else { 0 };
        let instructions = INSTRUCTIONS_PER_VALUE * columns as f64 + factors.widening(storage.cache, [columns, 0]);
        let latency = if stages > 2 { 0.0 } else { COPY_LATENCY };
        let gathering = instructions * tiling.keys as f64 / GATHERED_PER_CYCLE + latency;
        computing.max(gathering) + EXPOSED_GATHERING * gathering
    }

    pub fn configure(self, source: Source, tiling: &Tiling) -> Source {
        match self {
            Self::Boxes(keys) => source.set("gathers", false).set("box_keys", keys),
            Self::Gathered => source.set("gathers", true).set("box_keys", tiling.keys),
        }
    }

    pub fn launch(self) -> Launch {
        if self == Self::Gathered { launch_without_maps } else { launch }
    }

    /// Its part of a kernel's name.
    pub fn suffix(self) -> &'static str {
        if self == Self::Gathered { "_gathered" } else { "" }
    }
}
