//! How the producer of a Hopper kernel fills its stages.

use flashcore_runtime::compile::Source;
use flashcore_runtime::{Float, Format};

use super::launch::{box_keys, launch, launch_without_maps};
use crate::forward::gpu::factors::Factors;
use crate::forward::gpu::variant::Launch;
use crate::problem::{Access, Problem};
use crate::schedule::Tiling;

/// A producer warp issues an instruction every other cycle, which is this many threads' instructions in each.
const INSTRUCTIONS_PER_WARP_CYCLE: f64 = 16.0;
/// `gathering_warps` in `gather.cuh`, and `widening_warps` in `widen.cuh`.
const GATHERING_WARPS: f64 = 2.0;
const WIDENING_WARPS: f64 = 3.0;
/// What a thread spends on gathering a value, and on moving one that TMA has loaded.
const INSTRUCTIONS_TO_GATHER: f64 = 0.5;
const INSTRUCTIONS_TO_MOVE: f64 = 0.2;
/// The wait for a step's gathered copies, which only a third stage hides.
const COPY_LATENCY: f64 = 800.0;
/// The producer's work takes issue slots and shared-memory bandwidth from the consumers, so it never hides entirely.
const EXPOSED_SHARE: f64 = 0.1;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Feed {
    /// By TMA, in boxes of this many keys: `producer.cuh`.
    Tma(usize),
    /// The same from an 8-bit cache, which three more warps widen: `widen.cuh`.
    Widened(usize),
    /// By `cp.async`: `gather.cuh`.
    Gathered,
}

/// The warps that issue TMA copies.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum LoadingWarps {
    One = 1,
    /// One for Q and K, and one for V.
    Two = 2,
}

impl Feed {
    /// By TMA, if that can address the problem.
    pub fn by_tma(problem: &Problem, tiling: &Tiling) -> Option<Self> {
        if problem.access != Access::Tma || tiling.selects {
            return None;
        }
        box_keys(problem, tiling).map(Self::Tma)
    }

    /// The feeds that serve 16-bit products on the problem, the best first.
    pub fn for_16_bits(problem: &Problem, tiling: &Tiling) -> Vec<Self> {
        let storage = &problem.storage;
        if storage.query == Format::Float(Float::F32) || problem.access < Access::Aligned {
            return Vec::new();
        }
        match Self::by_tma(problem, tiling) {
            Some(by_tma) if !storage.cache.is_8_bit() => vec![by_tma],
            Some(Self::Tma(keys)) if !storage.query.is_8_bit() => vec![Self::Widened(keys), Self::Gathered],
            _ => vec![Self::Gathered],
        }
    }

    /// Whether the producer's warps only issue TMA copies.
    pub fn is_tma(self) -> bool {
        matches!(self, Self::Tma(_))
    }

    /// What a step takes, if its consumers alone would need `computing` cycles.
    pub fn cycles(self, problem: &Problem, tiling: &Tiling, factors: Factors, stages: usize, computing: f64) -> f64 {
        let storage = &problem.storage;
        let cycles_of =
            |instructions: f64, warps: f64| instructions * tiling.keys as f64 / (warps * INSTRUCTIONS_PER_WARP_CYCLE);
        let producing = match self {
            Self::Tma(_) => return computing,
            Self::Widened(_) => {
                let columns = [storage.head_dim, tiling.value_columns];
                let moving = INSTRUCTIONS_TO_MOVE * (columns[0] + columns[1]) as f64;
                cycles_of(moving + factors.widening(storage.cache, columns), WIDENING_WARPS)
            }
            Self::Gathered => {
                // K takes longest, or the later columns of a latent key.
                let columns = storage.head_dim - if tiling.column_slices > 1 { tiling.value_columns / 2 } else { 0 };
                let each_key = INSTRUCTIONS_TO_GATHER * columns as f64 + factors.widening(storage.cache, [columns, 0]);
                let latency = if stages > 2 { 0.0 } else { COPY_LATENCY };
                cycles_of(each_key, GATHERING_WARPS) / tiling.blocks_per_tile as f64 + latency
            }
        };
        computing.max(producing) + EXPOSED_SHARE * producing
    }

    /// Adds the settings that the producer's headers read, but for the hints to L2.
    pub fn configure(self, source: Source, tiling: &Tiling, loading_warps: LoadingWarps) -> Source {
        let box_keys = match self {
            Self::Tma(keys) | Self::Widened(keys) => keys,
            Self::Gathered => tiling.keys,
        };
        source
            .set("gathers", self == Self::Gathered)
            .set("widens", matches!(self, Self::Widened(_)))
            .set("box_keys", box_keys)
            .set("loading_warps", loading_warps as usize)
    }

    pub fn launch(self) -> Launch {
        if self == Self::Gathered { launch_without_maps } else { launch }
    }

    /// Its part of a kernel's name.
    pub fn suffix(self) -> &'static str {
        match self {
            Self::Tma(_) => "",
            Self::Widened(_) => "_widened",
            Self::Gathered => "_gathered",
        }
    }
}

/// The settings of a producer that loops over each tile's steps and gives L2 no hints.
pub(super) fn with_plain_loads(source: Source) -> Source {
    source.set("single_pass", false).set("cache_hints", false).set("keys_are_reused", false)
}
