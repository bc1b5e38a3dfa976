//! Which keys of a batch no query sees, worked out without the library, so that the tests can poison them.

use flashcore_kernels::Alignment;
use flashcore_runtime::check::padded;
use flashcore_runtime::{DType, Device};

use super::{Batch, Row};

/// What hidden rows hold, in turn.
pub const POISONS: [f32; 4] = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY, 3e38];

/// A dense mask, or one of blocks.
struct Mask {
    /// They are 0 along the axes that it is broadcast along.
    strides: [usize; 4],
    block: [usize; 2],
    is_open: Vec<bool>,
}

impl Mask {
    fn of(batch: &Batch, name: &str, block: [usize; 2]) -> Option<Self> {
        let mask = batch.extras.get(name)?;
        let memory = mask.upload(&Device::cpu());
        let view = mask.view(&memory);
        let hidden = if view.dtype() == DType::Bool { 0.0 } else { f32::NEG_INFINITY };
        let is_open = memory.to_f32().unwrap().into_iter().map(|entry| entry != hidden).collect();
        let [shape, strides] = [view.shape(), view.strides()].map(|of_axes| padded(of_axes, 1));
        let strides = std::array::from_fn(|axis| if shape[axis] == 1 { 0 } else { strides[axis] });
        Some(Self { strides, block, is_open })
    }

    fn shows(&self, sequence: usize, head: usize, position: usize, key: usize) -> bool {
        let place = [sequence, head, position / self.block[0], key / self.block[1]];
        self.is_open[place.iter().zip(self.strides).map(|(index, stride)| index * stride).sum::<usize>()]
    }
}

pub struct Visibility<'a> {
    batch: &'a Batch,
    masks: Vec<Mask>,
}

impl<'a> Visibility<'a> {
    pub fn of(batch: &'a Batch) -> Self {
        let masks = [Mask::of(batch, "mask", [1, 1]), Mask::of(batch, "block_mask", batch.mask_block)];
        Self { batch, masks: masks.into_iter().flatten().collect() }
    }

    /// The queries that have a key in their windows.
    fn positions(&self, key: Row) -> impl Iterator<Item = usize> {
        let Batch { options, queries, keys, .. } = self.batch;
        let queries = queries.valid[key.sequence].end;
        let is_bottom_right = options.alignment == Some(Alignment::BottomRight);
        let shift = if is_bottom_right { keys.valid[key.sequence].end as isize - queries as isize } else { 0 };
        let [before, after] = options.window.map(|reach| reach.map_or(isize::MAX, |reach| reach as isize));
        let after = if options.causal { 0 } else { after };
        (0..queries)
            .filter(move |&position| (-before..=after).contains(&(key.row as isize - position as isize - shift)))
    }

    pub fn is_in_a_window(&self, key: Row) -> bool {
        self.positions(key).next().is_some()
    }

    pub fn is_seen(&self, key: Row) -> bool {
        let group = self.batch.queries.heads / self.batch.keys.heads;
        let shows = |head, position| self.masks.iter().all(|mask| mask.shows(key.sequence, head, position, key.row));
        let is_shown = |position| (key.head * group..(key.head + 1) * group).any(|head| shows(head, position));
        !(self.batch.is_ruled_out)(key.row) && self.positions(key).any(is_shown)
    }
}
