//! Which keys of a batch no query sees, worked out without the library, so that the tests can poison them.

use flashcore_runtime::check::padded;
use flashcore_runtime::{DType, Device};

use super::batch::Batch;
use super::side::Row;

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

    /// Whether it is in some query's window, and some query has selected it or none selects at all.
    pub fn is_read(&self, key: Row) -> bool {
        let queries = &self.batch.queries;
        let is_selected = self.batch.selected.as_ref().is_none_or(|(shape, entries)| {
            let slots = shape[shape.len() - 1];
            let own = &entries[queries.first_token(key.sequence) * slots..][..queries.valid[key.sequence].end * slots];
            own.contains(&(key.row as i64))
        });
        is_selected && self.batch.keys_in_windows(key.sequence).contains(&key.row)
    }

    /// Whether the masks also show it to such a query.
    pub fn is_seen(&self, key: Row) -> bool {
        let group = self.batch.queries.heads / self.batch.keys.heads;
        let shows = |head, position| self.masks.iter().all(|mask| mask.shows(key.sequence, head, position, key.row));
        let is_shown = |position| (key.head * group..(key.head + 1) * group).any(|head| shows(head, position));
        let is_in_window = |&position: &usize| self.batch.window(key.sequence, position).contains(&key.row);
        let mut positions = self.batch.queries.valid[key.sequence].clone().filter(is_in_window);
        self.is_read(key) && !(self.batch.is_ruled_out)(key.row) && positions.any(is_shown)
    }
}
