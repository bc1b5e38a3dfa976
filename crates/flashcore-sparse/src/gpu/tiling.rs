//! How jobs are cut into tiles.

use flashcore_runtime::cuda::Specs;

use super::job_lengths::SplitK;
use super::scaling::{Scaling, quantized_first};
use crate::product::Product;

/// The values of k in a stage of any kernel's pipeline.
pub(super) const STAGE_DEPTH: usize = 64;
/// The shared memory that the system takes for each block.
const RESERVED_SHARED_BYTES: usize = 1024;

#[derive(Clone, Copy, Debug)]
pub(super) struct Tiling {
    /// As the kernel sees it, which may be swapped.
    pub product: Product,
    /// The lines of each factor that a tile loads.
    pub tile: [usize; 2],
    pub scaling: Scaling,
    /// The side along which the two blocks of a cluster have neighbouring tiles. They multicast the other side.
    pub cluster_side: Option<usize>,
    pub units_per_block: usize,
    pub blocks_per_sm: usize,
    /// Whether blocks loop over tiles, which hides a tile's first loads behind the last one's epilogue.
    pub persistent: bool,
    /// Whether a job is a window of several block rows, as long as the tile's side 1.
    pub in_row_windows: bool,
    pub pdl: bool,
    pub split_k: Option<SplitK>,
    /// The most panels that a dense factor is cut into.
    pub most_panels: usize,
}

impl Tiling {
    /// A plain grid, with no clusters and no split-K.
    pub fn new(product: Product, tile: [usize; 2], blocks_per_sm: usize) -> Self {
        Self {
            product,
            tile,
            scaling: Scaling::EachTerm,
            cluster_side: None,
            units_per_block: 1,
            blocks_per_sm,
            persistent: false,
            in_row_windows: false,
            pdl: false,
            split_k: None,
            most_panels: usize::MAX,
        }
    }

    /// The same with this many `outputs` in a tile, for which a gated side loads twice as many lines.
    pub fn with_outputs(product: Product, mut outputs: [usize; 2], blocks_per_sm: usize) -> Self {
        if product.is_gated() {
            outputs[usize::from(!product.swapped)] *= 2;
        }
        Self::new(product, outputs, blocks_per_sm)
    }

    pub fn with_pdl(self, specs: &Specs) -> Self {
        Self { pdl: specs.has_pdl(), ..self }
    }

    /// A run's product, which may be smaller than the plan's, with the jobs that this tiling has.
    pub fn adapt(&self, mut product: Product) -> Product {
        if self.in_row_windows {
            product.sides[1].extent = self.product.sides[1].extent;
        }
        product
    }

    /// The part of a kernel's name that says what its tiles are.
    pub fn name(&self) -> String {
        format!("{}x{}{}", self.tile[0], self.tile[1], if self.product.swapped { "_swapped" } else { "" })
    }

    /// The side of the tokens, in a grouped product of rows.
    pub fn token_side(&self) -> usize {
        usize::from(self.product.swapped)
    }

    /// The length of a tile of the output.
    pub fn outputs(&self, side: usize) -> usize {
        if self.product.is_gated() && side != self.token_side() { self.tile[side] / 2 } else { self.tile[side] }
    }

    pub fn cluster_blocks(&self) -> usize {
        if self.cluster_side.is_some() { 2 } else { 1 }
    }

    /// The blocks that each load a part of this side's tile, and multicast it to all of them.
    pub fn multicast_blocks(&self, side: usize) -> usize {
        if self.cluster_side == Some(1 - side) { self.cluster_blocks() } else { 1 }
    }

    /// The most tokens in a job of a grouped product of rows. They are of one expert, so that the blocks of a cluster
    /// can each take a tile of them and multicast that expert's weights.
    pub fn span_tokens(&self) -> usize {
        self.tile[self.token_side()] * self.multicast_blocks(1 - self.token_side())
    }

    /// The bytes that this many of a factor's elements take.
    pub fn bytes_of(&self, side: usize, elements: usize) -> usize {
        match self.product.sides[side].quantization {
            Some(format) => (elements * format.codes.bits()).div_ceil(8),
            None => elements * self.product.float.size(),
        }
    }

    /// The bytes of a factor that a tile takes for `depth` values of k. Its lines beyond the job are not loaded.
    pub fn loaded_bytes(&self, side: usize, depth: usize) -> usize {
        let lines = self.tile[side].min(self.product.sides[side].extent * self.tile[side] / self.outputs(side));
        self.bytes_of(side, lines * depth)
    }

    /// The shared memory that each of an SM's blocks may have.
    pub fn shared_bytes(&self, specs: &Specs) -> usize {
        (specs.shared_bytes + RESERVED_SHARED_BYTES) / self.blocks_per_sm - RESERVED_SHARED_BYTES
    }

    /// The side that is cut into panels, of which L2 holds one while all jobs go through it.
    pub fn panel_side(&self) -> usize {
        if self.product.has_row_groups() {
            1 - self.token_side()
        } else {
            usize::from(!self.product.only_right_is_blocked())
        }
    }

    /// How many units the GPU works on at once. A worker is the cluster, block or warp that has one of them.
    pub fn workers(&self, specs: &Specs) -> usize {
        (specs.multiprocessors * self.blocks_per_sm * self.units_per_block / self.cluster_blocks()).max(1)
    }

    /// The SM of one of a worker's blocks, if the first wave goes round the SMs in order.
    pub fn sm_of(&self, worker: usize, cluster_rank: usize, specs: &Specs) -> usize {
        (worker / self.units_per_block * self.cluster_blocks() + cluster_rank) % specs.multiprocessors
    }

    /// Whether another tiling is bound to do better: its stores fill only parts of sectors, or it takes large blocks a
    /// warp at a time, without tensor cores.
    pub fn is_wasteful(&self) -> bool {
        const SECTOR_BYTES: usize = 32;
        const LARGE_BLOCK: usize = 256;
        let product = &self.product;
        let [rows, columns] = product.sides.map(|side| side.extent);
        if self.units_per_block > 1 {
            let has_large_blocks =
                product.sides.iter().all(|side| !side.blocked || side.extent * product.depth >= LARGE_BLOCK);
            has_large_blocks && product.float.half().is_some()
        } else if product.swapped {
            rows < 8 || (self.tile[1] > columns && product.out.half().is_some())
        } else {
            self.tile[1] < columns && self.outputs(1) * product.out.size() < SECTOR_BYTES
        }
    }
}

/// The `shapes` worth trying for each orientation: none whose tile a smaller one in the list covers as well.
pub(super) fn orientations<T: Copy>(product: &Product, shapes: &[T], tile: fn(T) -> [usize; 2]) -> Vec<(Product, T)> {
    let swaps = match quantized_first(product) {
        Some(product) => &[product.swapped][..],
        // Experts have enough weights for either side of a tile, and these kernels want their gates as columns.
        None if product.groups.is_some() => &[false],
        None => &[false, true],
    };
    let mut found = Vec::new();
    for &swapped in swaps {
        let product = product.oriented(swapped);
        let count = |tile: [usize; 2]| {
            let tiling = Tiling::new(product, tile, 1);
            [0, 1].map(|side| product.sides[side].extent.div_ceil(tiling.outputs(side)))
        };
        for &shape in shapes {
            let own = tile(shape);
            let is_smaller = |other: &[usize; 2]| *other != own && other[0] <= own[0] && other[1] <= own[1];
            if !shapes.iter().map(|&other| tile(other)).filter(is_smaller).any(|other| count(other) == count(own)) {
                found.push((product, shape));
            }
        }
    }
    found
}
