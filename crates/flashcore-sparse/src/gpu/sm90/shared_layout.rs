//! The shared memory of `matmul_sm90.cu`. It is laid out here alone, and the kernel reads the offsets from `Config`.

use flashcore_runtime::compile::Source;
use flashcore_runtime::cuda::Specs;

use super::maps::{STORE_ROW_BYTES, STORE_ROWS};
use crate::gpu::tiling::{STAGE_DEPTH, Tiling};

pub(in crate::gpu) const MAX_STAGES: usize = 8;
/// Two mbarriers: a stage's `full` and `empty`, or those that order the ping-pong consumers.
pub(in crate::gpu) const BARRIER_PAIR_BYTES: usize = 16;
/// A narrower wgmma may still read this many columns of B, so the last stage is padded.
const LEAST_COLUMNS_READ: usize = 16;
/// Shared memory and L1 are one array. This much is left to L1, through which the scales of quantized weights are read.
const SCALE_CACHE_BYTES: usize = 32 << 10;

/// The stages come first, then the buffers through which warps store by TMA, and then the barriers.
pub(super) struct SharedLayout {
    stages: usize,
    stage_bytes: usize,
    /// Where side 1 starts within a stage.
    right_at: usize,
    staging_at: usize,
    barriers_at: usize,
    pingpong_barriers_at: usize,
    pub bytes: usize,
}

impl SharedLayout {
    /// As many stages as fit beside the `staging_buffers` of all warps.
    pub fn new(tiling: &Tiling, staging_buffers: usize, specs: &Specs) -> Self {
        let [left_bytes, right_bytes] = [0, 1].map(|side| tiling.bytes_of(side, STAGE_DEPTH * tiling.tile[side]));
        let stage_bytes = left_bytes + right_bytes;
        let padding_bytes = tiling.bytes_of(1, STAGE_DEPTH * LEAST_COLUMNS_READ.saturating_sub(tiling.tile[1]));
        let staging_bytes = staging_buffers * STORE_ROWS * STORE_ROW_BYTES;
        let mut room = tiling.shared_bytes(specs);
        if tiling.product.quantized().is_some() {
            room -= SCALE_CACHE_BYTES / tiling.blocks_per_sm;
        }
        room -= padding_bytes + staging_bytes + BARRIER_PAIR_BYTES;
        let stages = (room / (stage_bytes + BARRIER_PAIR_BYTES)).min(MAX_STAGES);

        let staging_at = stages * stage_bytes + padding_bytes;
        let barriers_at = staging_at + staging_bytes;
        let pingpong_barriers_at = barriers_at + stages * BARRIER_PAIR_BYTES;
        let bytes = pingpong_barriers_at + BARRIER_PAIR_BYTES;
        Self { stages, stage_bytes, right_at: left_bytes, staging_at, barriers_at, pingpong_barriers_at, bytes }
    }

    pub fn configure(&self, source: Source) -> Source {
        source
            .set("stages", self.stages)
            .set("stage_bytes", self.stage_bytes)
            .set("right_at", self.right_at)
            .set("staging_at", self.staging_at)
            .set("barriers_at", self.barriers_at)
            .set("pingpong_barriers_at", self.pingpong_barriers_at)
    }
}
