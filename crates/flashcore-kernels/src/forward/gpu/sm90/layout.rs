//! Lays out a Hopper kernel's shared memory. This is the only place that computes offsets: the kernel gets them as settings.

use flashcore_runtime::Format;
use flashcore_runtime::compile::Source;

use super::launch::Sm90Params;
use crate::gpu::FILES;

/// The width of the swizzle. Q, K and V are stored as chunks that hold this much of each row.
pub(super) const ROW_BYTES: usize = 128;
/// The producer may be this many work tiles ahead of the last row that is being written.
pub(super) const HANDOVER_STAGES: usize = 3;
/// Room for a `Handover`, which `pipelines.cuh` checks.
const HANDOVER_BYTES: usize = 128;
/// A stage's full and empty barriers.
const BARRIER_BYTES: usize = 16;

/// The bytes that `rows` by `columns` values take as swizzled chunks.
pub(super) fn tile_bytes(rows: usize, columns: usize, format: Format) -> usize {
    rows * (columns * format.dtype().size()).next_multiple_of(ROW_BYTES)
}

#[derive(Clone, Copy)]
enum Region {
    /// The kernel gets `NAME_at`.
    Buffer { bytes: usize },
    /// The kernel gets `NAME_at`, `NAME_stages`, a stage's size as `NAME_bytes`, and `NAME_barriers_at`.
    Pipeline { stages: usize, stage_bytes: usize },
}

impl Region {
    fn bytes(self) -> usize {
        match self {
            Self::Buffer { bytes } => bytes,
            Self::Pipeline { stages, stage_bytes } => stages * stage_bytes,
        }
    }

    fn barrier_bytes(self) -> usize {
        match self {
            Self::Buffer { .. } => 0,
            Self::Pipeline { stages, .. } => stages * BARRIER_BYTES,
        }
    }
}

/// Regions lie in the order in which they are added, and then come the work tiles and all barriers. Swizzled regions must
/// be added first, since they start at multiples of 1024 bytes.
#[derive(Default)]
pub(super) struct SharedLayout(Vec<(&'static str, Region)>);

impl SharedLayout {
    pub fn pipeline(mut self, name: &'static str, stages: usize, stage_bytes: usize) -> Self {
        self.0.push((name, Region::Pipeline { stages, stage_bytes }));
        self
    }

    pub fn buffer(mut self, name: &'static str, bytes: usize) -> Self {
        self.0.push((name, Region::Buffer { bytes }));
        self
    }

    fn regions(&self) -> impl Iterator<Item = (&'static str, Region)> {
        let handover = Region::Pipeline { stages: HANDOVER_STAGES, stage_bytes: HANDOVER_BYTES };
        self.0.iter().copied().chain([("handover", handover)])
    }

    pub fn bytes(&self) -> usize {
        self.regions().map(|(_, region)| region.bytes() + region.barrier_bytes()).sum()
    }

    /// The kernel `entry` with this layout.
    pub fn source(&self, entry: &'static str, threads: usize) -> Source {
        let mut source = Source::new::<Sm90Params>(entry, FILES, threads, self.bytes());
        let mut offset = 0;
        let mut barriers_offset: usize = self.regions().map(|(_, region)| region.bytes()).sum();
        for (name, region) in self.regions() {
            source = source.set(&format!("{name}_at"), offset);
            if let Region::Pipeline { stages, stage_bytes } = region {
                source = source
                    .set(&format!("{name}_stages"), stages)
                    .set(&format!("{name}_bytes"), stage_bytes)
                    .set(&format!("{name}_barriers_at"), barriers_offset);
            }
            offset += region.bytes();
            barriers_offset += region.barrier_bytes();
        }
        source
    }
}
