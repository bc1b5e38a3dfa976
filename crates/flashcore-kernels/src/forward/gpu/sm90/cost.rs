//! What one step of a Hopper kernel costs, in an SM's cycles.

use crate::forward::gpu::cost::StepCycles;
use crate::schedule::Tiling;

/// An SM's tensor cores do this many multiply-adds a cycle through `wgmma`.
pub(super) const MULTIPLY_ADDS_PER_CYCLE: f64 = 2048.0;
/// What a step takes beyond its products: the part of the softmax and of the output's rescaling that ping-pong does not hide,
/// and its waits. The three are fitted to FlashAttention-3's published times (arXiv 2407.08608). At 16k tokens those give
/// 4,400 cycles for a step of 192×192 at D=64, 4,100 for 128×176 at D=128 and 3,250 for 128×80 at D=256, at 1.83 GHz. A GPU
/// that throttles takes the same time in fewer cycles, so only their ratios to memory's rate hold everywhere.
const EXPOSED_SCORES_PER_CYCLE: f64 = 21.0;
const RESCALED_PER_CYCLE: f64 = 256.0;
pub(super) const STEP_LATENCY: f64 = 200.0;
/// What a warpgroup waits in addition if the SM has no other. This is an estimate.
const LONE_WARPGROUP_LATENCY: f64 = 400.0;
/// A tuning that the model cannot judge ranks just behind its tile's default.
pub(super) const UNMODELLED: f64 = 1.05;
/// FlashAttention-3 gains about this much from overlapping the softmax.
pub(super) const WITHOUT_OVERLAP: f64 = 1.15;
/// The cost of a `_serial` tuning over that of the same tile with the overlap. Some tiles have no registers for that.
pub const SERIAL_COST: f64 = UNMODELLED * WITHOUT_OVERLAP;
/// A dense mask that is not staged puts the latency of its global loads on the softmax's critical path.
pub(super) const WITHOUT_STAGED_MASK: f64 = 1.2;

/// What a step costs `consumers` warpgroups of 64 rows each, if its products take this many cycles.
pub(super) fn step_cycles(tiling: &Tiling, consumers: usize, products: f64) -> StepCycles {
    let softmax = (tiling.rows * tiling.keys) as f64 / EXPOSED_SCORES_PER_CYCLE;
    let rescaling = (tiling.rows * tiling.value_columns) as f64 / RESCALED_PER_CYCLE;
    let overlapped = products + softmax + rescaling + STEP_LATENCY;
    let step = |warpgroups: usize| if warpgroups == 1 { overlapped + LONE_WARPGROUP_LATENCY } else { overlapped };
    StepCycles { alone: step(consumers), among_others: step(consumers * tiling.blocks_per_sm) }
}
