//! The stages of `matmul_row_window_sm90.cu`: for each window of block rows, the dense tiles that any of them meets.

use bytemuck::{Pod, Zeroable};
use flashcore_runtime::Result;
use flashcore_runtime::check::try_with_capacity;

use super::tiling::STAGE_DEPTH;
use crate::schedule::{Job, Schedule};

/// A stage has at most this many bytes of stored blocks.
const STAGE_BLOCK_BYTES: usize = 16 << 10;
const RECORD_BLOCKS: usize = 24;

/// What one stage holds, as the kernel's `Word` has it. A slot is a dense tile.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Record {
    /// For each slot, a bit for each block row that meets it.
    masks: [u16; 4],
    pub slot_count: u32,
    pub block_count: u32,
    places: [u32; 4],
    /// In the order of the masks' bits.
    numbers: [u32; RECORD_BLOCKS],
}

pub(super) struct RowWindows {
    /// In each window.
    pub block_rows: usize,
    /// The most in a stage.
    pub stage_blocks: usize,
    pub records: Vec<Record>,
    /// Where each window's records start, and where the last end.
    starts: Vec<usize>,
}

impl RowWindows {
    /// `schedule` has a job for each block row. A window has at most 16 of them, and `block` is a block's shape.
    pub fn new(schedule: &Schedule, block: [usize; 2], block_rows: usize) -> Result<Self> {
        let slots = STAGE_DEPTH / block[1];
        let stage_blocks = (STAGE_BLOCK_BYTES / (2 * block[0] * block[1])).min(RECORD_BLOCKS);
        let count = schedule.job_count().div_ceil(block_rows);
        // Each record but a window's last has at least two blocks.
        let mut records: Vec<Record> = try_with_capacity(schedule.step_count().div_ceil(2) + 2 * count)?;
        let mut starts = try_with_capacity(count + 1)?;
        let [numbers, places] = schedule.steps();
        for window in 0..count {
            starts.push(records.len());
            let rows = window * block_rows..schedule.job_count().min((window + 1) * block_rows);
            let mut blocks = try_with_capacity(schedule.steps_before(rows.end) - schedule.steps_before(rows.start))?;
            for (bit, row) in rows.enumerate() {
                blocks.extend(schedule.job(row).steps.map(|step| (places.get(step), bit, numbers.get(step))));
            }
            blocks.sort_unstable();
            for sharers in blocks.chunk_by(|a, b| a.0 == b.0) {
                let has_room = |record: &Record| {
                    (record.slot_count as usize) < slots && record.block_count as usize + sharers.len() <= stage_blocks
                };
                if !records[starts[window]..].last().is_some_and(has_room) {
                    records.push(Record::zeroed());
                }
                records.last_mut().expect("there is one now").add_slot(sharers);
            }
        }
        starts.push(records.len());
        Ok(Self { block_rows, stage_blocks, records, starts })
    }

    /// Their steps are records.
    pub fn jobs(&self) -> impl Iterator<Item = Job> {
        self.starts.windows(2).enumerate().map(|(window, ends)| Job {
            steps: ends[0]..ends[1],
            place: [window, 0],
            plane: 0,
        })
    }
}

impl Record {
    /// Each of `blocks` is its place along k, which they share, its block row within the window, and its number.
    fn add_slot(&mut self, blocks: &[(usize, usize, usize)]) {
        let slot = self.slot_count as usize;
        self.slot_count += 1;
        for &(place, row, number) in blocks {
            self.places[slot] = place as u32;
            self.masks[slot] |= 1 << row;
            self.numbers[self.block_count as usize] = number as u32;
            self.block_count += 1;
        }
    }
}
