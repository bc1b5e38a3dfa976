//! The tile scheduler as the host sees it: the units of one launch, in the order of `tile.cuh`. A unit is the tiles of
//! one cluster.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use flashcore_runtime::cuda::Specs;

use super::tiling::Tiling;
use crate::product::Product;

/// A panel fills this part of L2, which leaves room for the next, the other factor and the output.
const PANELS_IN_L2: usize = 3;

#[derive(Clone, Copy)]
pub(super) struct Grid {
    pub panels: usize,
    pub panel_tiles: usize,
    pub last_panel_tiles: usize,
    pub other_tiles: usize,
    pub jobs: usize,
    pub batches: usize,
}

impl Grid {
    /// `product` is a run's, which may be smaller than the plan's.
    pub fn new(tiling: &Tiling, product: &Product, jobs: usize, specs: &Specs) -> Self {
        let together = |side: usize| if tiling.cluster_side == Some(side) { tiling.cluster_blocks() } else { 1 };
        let tiles = |side: usize| product.sides[side].extent.div_ceil(tiling.outputs(side) * together(side)).max(1);
        let side = tiling.panel_side();
        let mut panel_tiles = tiles(side);
        if !product.sides[side].blocked {
            // Groups along k each have only their own part of it.
            let inner = if product.groups.is_some() && !product.has_row_groups() {
                product.inner / product.batches.max(1)
            } else {
                product.inner
            };
            let tile_bytes = tiling.bytes_of(side, tiling.tile[side] * together(side) * inner.max(1));
            let fitting = (specs.l2_bytes / PANELS_IN_L2 / tile_bytes).max(1);
            panel_tiles = tiles(side).div_ceil(tiles(side).div_ceil(fitting).min(tiling.most_panels));
        }
        let panels = tiles(side).div_ceil(panel_tiles);
        // A span of tokens is one tile, and says itself which batch it has.
        let has_spans = product.has_row_groups();
        Self {
            panels,
            panel_tiles,
            last_panel_tiles: tiles(side) - (panels - 1) * panel_tiles,
            other_tiles: if has_spans { 1 } else { tiles(1 - side) },
            jobs,
            batches: if has_spans { 1 } else { product.batches },
        }
    }

    /// The units of a batch before its last panel.
    pub fn last_panel_start(&self) -> usize {
        ((self.panels - 1) * self.panel_tiles * self.other_tiles).saturating_mul(self.jobs)
    }

    pub fn batch_units(&self) -> usize {
        self.last_panel_start().saturating_add((self.last_panel_tiles * self.other_tiles).saturating_mul(self.jobs))
    }

    pub fn units(&self) -> usize {
        self.batch_units().saturating_mul(self.batches)
    }

    /// The place of a unit's job in the list, which has the longest first.
    pub fn job_of(&self, unit: usize) -> usize {
        let unit = unit % self.batch_units();
        match unit.checked_sub(self.last_panel_start()) {
            Some(unit) => unit / (self.last_panel_tiles * self.other_tiles),
            None => unit / (self.panel_tiles * self.other_tiles) % self.jobs,
        }
    }

    pub fn blocks(&self, tiling: &Tiling, specs: &Specs) -> usize {
        let units = if tiling.persistent { self.units().min(tiling.workers(specs)) } else { self.units() };
        units.div_ceil(tiling.units_per_block) * tiling.cluster_blocks()
    }
}

/// The units of one of a persistent launch's `workers`, which take each wave in the opposite order to the last.
pub(super) fn persistent_units(worker: usize, workers: usize, units: usize) -> impl Iterator<Item = usize> {
    let unit = move |wave: usize| wave * workers + if wave.is_multiple_of(2) { worker } else { workers - 1 - worker };
    (0..).map(unit).take_while(move |&unit| unit < units)
}

/// The worker that gets each unit, from the units' cycles. In a plain grid the hardware gives each in turn to the first
/// worker that is free.
pub(super) fn assign_units(cycles: &[f64], workers: usize, persistent: bool) -> Vec<usize> {
    let mut assigned = vec![0; cycles.len()];
    if persistent {
        for worker in 0..workers {
            for unit in persistent_units(worker, workers, cycles.len()) {
                assigned[unit] = worker;
            }
        }
        return assigned;
    }
    let mut free_at: BinaryHeap<_> = (0..workers).map(|worker| Reverse((0_u64, worker))).collect();
    for (assigned, cycles) in assigned.iter_mut().zip(cycles) {
        let Reverse((end, worker)) = &mut *free_at.peek_mut().expect("a GPU has a worker");
        *end = end.saturating_add(cycles.ceil() as u64);
        *assigned = *worker;
    }
    assigned
}
