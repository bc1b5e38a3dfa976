//! Writes new keys and values into a cache in host memory, and prepares the queries.

use std::ops::Range;

use flashcore_runtime::cpu::HostArray;
use flashcore_runtime::{Candidate, Kernel, PORTABLE, Rank, Result, Run, View};

use super::call::{Append, AppendCall, Role, Transfer};
use super::rotary::Rotary;
use crate::cpu::{HostBatch, Sequence};
use crate::problem::{Culprit, MAX_HEAD_DIM, extents, offset};

pub(super) fn candidate<'a>() -> Candidate<'a, Append> {
    Candidate::on_cpu(PORTABLE.into(), Rank::PORTABLE, |_| Ok(CopyRows))
}

struct CopyRows;

impl Kernel<Append> for CopyRows {
    unsafe fn run(&self, _: &Run, call: &AppendCall, (): &()) -> Result<()> {
        if let Some(old_lens) = &call.old_lens {
            // SAFETY: this kernel's device is the host.
            unsafe { count_new_keys(call, old_lens) };
        }
        // SAFETY: this kernel's device is the host.
        let batch = unsafe { HostBatch::new(&call.batch) }?;
        // Nothing is written unless every token has room, a position and a page.
        for_each_token(call, &batch, |_| {})?;
        batch.expect_pages(|sequence| first_new_key(sequence).unwrap_or(0)..sequence.keys.len())?;
        let mut buffers = Buffers { row: [0.0; _], cos: [0.0; _], sin: [0.0; _] };
        // SAFETY: the call's tensors are host memory, and the token is one of them.
        for_each_token(call, &batch, |token| unsafe { token.transfer(&batch, &mut buffers) })
    }
}

/// Fills the batch's lengths. A length that was bad stays so, for [`HostBatch`] to refuse.
///
/// # Safety
/// The call's tables are host memory, and `old_lens` are its own.
unsafe fn count_new_keys(call: &AppendCall, old_lens: &View) {
    let tables = &call.batch.tables;
    let Some(new_lens) = &tables.kv_lens else { return };
    // SAFETY: the caller's promise. The tables are contiguous i32, with an entry for each sequence and one more offset.
    let entry = |table: &View, index: usize| unsafe { table.as_ptr().cast::<i32>().add(index).read_volatile() };
    for index in 0..call.batch.sizes.sequences {
        let new_keys = match &tables.cu_seqlens_q {
            Some(starts) => entry(starts, index + 1).saturating_sub(entry(starts, index)),
            None => call.batch.sizes.query_rows as i32,
        };
        let old = entry(old_lens, index);
        let length = if old < 0 { old } else { old.saturating_add(new_keys) };
        // SAFETY: as for `entry`, and this table is borrowed for writing.
        unsafe { new_lens.as_ptr().cast::<i32>().cast_mut().add(index).write(length) };
    }
}

/// One row of a transfer, which is within its tensors and the rotary tables.
struct Token<'a> {
    transfer: &'a Transfer<'a>,
    sequence: &'a Sequence,
    row: usize,
    key: usize,
    /// With its position, if it is rotated.
    rotary: Option<(&'a Rotary<'a>, usize)>,
}

struct Buffers {
    row: [f32; MAX_HEAD_DIM],
    cos: [f32; MAX_HEAD_DIM / 2],
    sin: [f32; MAX_HEAD_DIM / 2],
}

fn for_each_token(call: &AppendCall, batch: &HostBatch, mut visit: impl FnMut(&Token)) -> Result<()> {
    for index in 0..call.batch.sizes.sequences {
        let sequence = &batch.sequence(index);
        let is_unused = sequence.keys.is_empty() && call.batch.sizes.max_keys > 0 && batch.page(index, 0) == -1;
        if is_unused {
            continue;
        }
        let first_key = first_new_key(sequence)?;
        for transfer in call.transfers() {
            for (row, key) in rows_of(call, transfer, sequence).zip(first_key..) {
                let mut token = Token { transfer, sequence, row, key, rotary: None };
                if let Some(rotary) = call.rotary.as_ref().filter(|_| transfer.role != Role::Values) {
                    token.rotary = Some((rotary, token.position(rotary, first_key)?));
                }
                visit(&token);
            }
        }
    }
    Ok(())
}

fn first_new_key(sequence: &Sequence) -> Result<usize> {
    let keys = sequence.keys.len();
    let new_keys = sequence.queries.len();
    keys.checked_sub(new_keys)
        .ok_or_else(|| Culprit::KvLens.error(sequence.index, format!("{keys} with {new_keys} new keys")))
}

fn rows_of(call: &AppendCall, transfer: &Transfer, sequence: &Sequence) -> Range<usize> {
    if call.batch.storage.packed_queries || transfer.role != Role::Queries {
        sequence.queries.clone()
    } else {
        0..transfer.from.shape()[2]
    }
}

impl Token<'_> {
    fn position(&self, rotary: &Rotary, first_key: usize) -> Result<usize> {
        let is_shared = rotary.queries_share_position && self.transfer.role == Role::Queries;
        let mut position = if is_shared { first_key } else { self.key } as i64;
        if let Some(table) = &rotary.positions {
            let place = offset(table, self.sequence.query_batch, 0, self.row);
            // SAFETY: the table is i32 host memory, with an entry for each row.
            position = unsafe { table.as_ptr().cast::<i32>().add(place).read_volatile() }.into();
        }
        if !(0..rotary.rows() as i64).contains(&position) {
            return Err(Culprit::Rotary.error(self.sequence.index, format!("{position} of {} rows", rotary.rows())));
        }
        Ok(position as usize)
    }

    /// # Safety
    /// Its tensors are host memory, and `batch` is their call's.
    unsafe fn transfer(&self, batch: &HostBatch, buffers: &mut Buffers) {
        let Transfer { role, from, to, scale } = self.transfer;
        let Self { sequence, row, key, .. } = *self;
        let [_, heads, _, columns] = extents(from);
        // SAFETY: the caller's promise, and each use is for a row of the view.
        let read =
            |view: &View, start, into: &mut [f32]| unsafe { HostArray::of(view).read(start, view.strides()[3], into) };
        if let Some((rotary, position)) = self.rotary {
            read(&rotary.cos, offset(&rotary.cos, 0, 0, position), &mut buffers.cos[..rotary.pairs()]);
            read(&rotary.sin, offset(&rotary.sin, 0, 0, position), &mut buffers.sin[..rotary.pairs()]);
        }
        let values = &mut buffers.row[..columns];
        for head in 0..heads {
            read(from, offset(from, sequence.query_batch, head, row), values);
            if let Some((rotary, _)) = self.rotary {
                rotate(rotary, &buffers.cos, &buffers.sin, values);
            }
            if let Some(scale) = scale {
                let mut divisor = [0.0];
                read(scale, offset(scale, sequence.index, head, 0), &mut divisor);
                values.iter_mut().for_each(|value| *value /= divisor[0]);
            }
            let start = match role {
                Role::Keys | Role::Values => batch.key_offset(to, sequence, head, key),
                Role::Queries => offset(to, sequence.query_batch, head, row),
            };
            // SAFETY: the caller's promise, and the row is within a view that is borrowed for writing.
            unsafe { HostArray::of(to).write(start, to.strides()[3], values) };
        }
    }
}

fn rotate(rotary: &Rotary, cos: &[f32], sin: &[f32], row: &mut [f32]) {
    let turn =
        |x: &mut f32, y: &mut f32, (cos, sin): (&f32, &f32)| (*x, *y) = (*x * cos - *y * sin, *y * cos + *x * sin);
    let columns = &mut row[rotary.first_column..][..2 * rotary.pairs()];
    let angles = cos.iter().zip(sin);
    if rotary.is_interleaved {
        for ([x, y], angle) in columns.as_chunks_mut().0.iter_mut().zip(angles) {
            turn(x, y, angle);
        }
    } else {
        let (firsts, seconds) = columns.split_at_mut(rotary.pairs());
        for ((x, y), angle) in firsts.iter_mut().zip(seconds).zip(angles) {
            turn(x, y, angle);
        }
    }
}
