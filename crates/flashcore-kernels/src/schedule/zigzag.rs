//! Evens out a static causal schedule of a few waves.
//!
//! A zigzag over tiles of evenly falling lengths balances an even number of waves. Otherwise the blocks that got the longest
//! tiles get a short one too, and end up to an eighth late. So the blocks form two bands, each with a zigzag of its own. The
//! first takes an even number of waves of the longest tiles, and the rest of the blocks share all the short ones.

use flashcore_runtime::{apply, device_struct};

/// Beyond this, one zigzag is within about 1% of even.
const MOST_WAVES: usize = 10;
/// The sizes of the first band that are tried, up to the one at which its blocks get less than their share.
const TRIED_SIZES: usize = 4;

/// `FirstBand` in `work.cuh`. It has no blocks if one zigzag does as well.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[apply(device_struct)]
pub(super) struct FirstBand {
    pub blocks: u32,
    pub waves: u32,
}

/// A call's tiles in LPT order.
pub(super) struct Tiles<F> {
    pub row_tiles: usize,
    /// The tiles that each row tile has.
    pub head_tiles: usize,
    /// The steps of a row tile, the longest being 0.
    pub steps_of_rank: F,
    /// Whether the longest leaves a warpgroup idle.
    pub longest_is_short: bool,
}

impl FirstBand {
    pub fn new(tiles: &Tiles<impl Fn(usize) -> usize>, blocks: usize) -> Self {
        let waves = tiles.row_tiles.saturating_mul(tiles.head_tiles) / blocks;
        if !(2..MOST_WAVES).contains(&waves) {
            return Self::default();
        }
        // The second band's blocks get more tiles, so the bands must pay whatever a tile costs beside its steps. That is
        // about one step where all goes well. The other guess is two, with a third saved by an idle warpgroup.
        let steps = Vec::from_iter((0..tiles.row_tiles).map(|rank| (tiles.steps_of_rank)(rank) as u32));
        let mut costs = [1, 2].map(|overhead| Vec::from_iter(steps.iter().map(|steps| 3 * (steps + overhead))));
        if tiles.longest_is_short {
            costs[1][0] -= costs[1][0] / 3;
        }
        let mut loads = vec![0; blocks];
        let mut busiest = |band: Self| costs.each_ref().map(|costs| band.busiest(costs, tiles.head_tiles, &mut loads));

        let waves = waves / 2 * 2;
        let even_size = even_size(&costs[0], tiles.head_tiles, waves, blocks).min(blocks - 1);
        let plain = busiest(Self::default());
        let mut best = (plain[0] + plain[1], Self::default());
        for size in (1..=even_size).rev().take(TRIED_SIZES) {
            let band = Self { blocks: size as u32, waves: waves as u32 };
            let [low, high] = busiest(band);
            if low <= plain[0] && high <= plain[1] && low + high < best.0 {
                best = (low + high, band);
            }
        }
        best.1
    }

    /// The most that any block gets of tiles with these costs, each `copies` times. `take_item` deals them in the same way.
    fn busiest(self, costs: &[u32], copies: usize, loads: &mut [u32]) -> u32 {
        loads.fill(0);
        let in_first = (self.blocks * self.waves) as usize;
        let (first, second) = loads.split_at_mut(self.blocks as usize);
        let mut item = 0;
        while item < costs.len() * copies {
            let (band, place) = if item < in_first { (&mut *first, item) } else { (&mut *second, item - in_first) };
            let size = band.len();
            let start = place % size;
            let end = size.min(start + copies - item % copies);
            let run = if (place / size).is_multiple_of(2) { start..end } else { size - end..size - start };
            let cost = costs[item / copies];
            for load in &mut band[run] {
                *load += cost;
            }
            item += end - start;
        }
        loads.iter().copied().max().unwrap_or(0)
    }
}

/// The fewest blocks that `waves` of the longest tiles leave with no more than a block's share, on average.
fn even_size(costs: &[u32], copies: usize, waves: usize, blocks: usize) -> usize {
    let total = costs.iter().map(|&cost| cost as usize).sum::<usize>() * copies;
    let mut tiles = costs.iter().flat_map(|&cost| std::iter::repeat_n(cost as usize, copies));
    let mut taken = 0;
    for size in 1..blocks {
        taken += tiles.by_ref().take(waves).sum::<usize>();
        if taken * blocks <= total * size {
            return size;
        }
    }
    blocks
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_bands_even_out_what_one_zigzag_cannot() {
        let balance = |row_tiles: usize| {
            let steps_of_rank = |rank: usize| 2 * (row_tiles - rank);
            let band = FirstBand::new(&Tiles { row_tiles, head_tiles: 8, steps_of_rank, longest_is_short: false }, 132);
            let costs = Vec::from_iter((0..row_tiles).map(|rank| steps_of_rank(rank) as u32 + 1));
            let mean = f64::from(8 * costs.iter().sum::<u32>()) / 132.0;
            [FirstBand::default(), band].map(|band| mean / f64::from(band.busiest(&costs, 8, &mut [0; 132])))
        };
        let [plain, banded] = balance(44);
        assert!(plain < 0.9 && banded > 0.95, "{plain} and {banded}");
        assert!((1..200).map(balance).all(|[plain, banded]| banded >= plain));
    }
}
