//! Writes new keys and values into a cache in host memory, and prepares the queries.

use std::ops::Range;
use std::sync::OnceLock;

use flashcore_runtime::cpu::{E4M3, E5M2, HostArray, Isa, Simd, Stored, WithSimd};
use flashcore_runtime::{Candidate, DType, Kernel, PORTABLE, Rank, Result, Run, View};

use super::call::{Append, AppendCall, Role, Transfer};
use super::rotary::Rotary;
use crate::cpu::{HostBatch, Sequence};
use crate::problem::{Culprit, MAX_HEAD_DIM, extents, offset};

/// A long sequence is cut into spans of about this many values, so that many threads can share it.
const VALUES_PER_SPAN: usize = 8 << 10;

pub(super) fn candidate<'a>() -> Candidate<'a, Append> {
    Candidate::on_cpu(PORTABLE.into(), Rank::PORTABLE, |cpu| Ok(CopyRows(cpu.isas()[0])))
}

struct CopyRows(Isa);

impl Kernel<Append> for CopyRows {
    unsafe fn run(&self, run: &Run, call: &AppendCall, (): &()) -> Result<()> {
        if let Some(old_lens) = &call.old_lens {
            // SAFETY: this kernel's device is the host.
            unsafe { count_new_keys(call, old_lens) };
        }
        // SAFETY: this kernel's device is the host.
        let batch = &unsafe { HostBatch::new(&call.batch) }?;
        let token_values: usize = call.transfers().map(|x| x.from.shape()[1] * x.from.shape()[3]).sum();
        // Nothing is written unless every token has room, a position and a page.
        let spans = checked_spans(call, batch, VALUES_PER_SPAN.div_ceil(token_values.max(1)))?;
        batch.expect_pages(|sequence| first_new_key(sequence).unwrap_or(0)..sequence.keys.len())?;

        let tokens: usize = spans.iter().map(|span| span.tokens.len()).sum();
        // A position can only have gone out of range if its table lies in the cache, or another thread wrote it.
        let failure = OnceLock::new();
        run.cpu().for_each_run(spans.len(), tokens.div_ceil(spans.len().max(1)) * token_values, |indices| {
            if let Err(error) = self.0.run(WriteSpans { call, batch, spans: &spans[indices] }) {
                failure.get_or_init(|| error);
            }
        });
        failure.into_inner().map_or(Ok(()), Err)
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

/// Some new tokens of one sequence, counted from its first new one.
#[derive(Clone)]
struct Span {
    sequence: Sequence,
    first_key: usize,
    tokens: Range<usize>,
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

/// All the new tokens, in spans of up to `span_tokens`, if each has room and a position.
fn checked_spans(call: &AppendCall, batch: &HostBatch, span_tokens: usize) -> Result<Vec<Span>> {
    let mut spans = Vec::with_capacity(call.batch.sizes.sequences);
    for index in 0..call.batch.sizes.sequences {
        let sequence = batch.sequence(index);
        let is_unused = sequence.keys.is_empty() && call.batch.sizes.max_keys > 0 && batch.page(index, 0) == -1;
        if is_unused {
            continue;
        }
        let first_key = first_new_key(&sequence)?;
        let count = call.transfers().map(|transfer| rows_of(call, transfer, &sequence).len()).max().unwrap_or(0);
        let mut span = Span { sequence, first_key, tokens: 0..count };
        if let Some(rotary) = &call.rotary {
            span.expect_positions(call, rotary)?;
        }
        for first in (0..count).step_by(span_tokens) {
            span.tokens = first..count.min(first + span_tokens);
            spans.push(span.clone());
        }
    }
    Ok(spans)
}

impl Span {
    fn expect_positions(&self, call: &AppendCall, rotary: &Rotary) -> Result<()> {
        for transfer in call.transfers().filter(|transfer| transfer.role != Role::Values) {
            let count = rows_of(call, transfer, &self.sequence).len();
            // Without a table they never fall, so the first that might be too large tells.
            let suspect = rotary.rows().saturating_sub(self.first_key);
            let tokens = if rotary.positions.is_some() { 0..count } else { suspect..count.min(suspect + 1) };
            for index in tokens {
                self.token(call, transfer, index)?;
            }
        }
        Ok(())
    }

    /// The transfer must have a row for it.
    #[inline(always)]
    fn token<'a>(&'a self, call: &'a AppendCall, transfer: &'a Transfer, index: usize) -> Result<Token<'a>> {
        let row = rows_of(call, transfer, &self.sequence).start + index;
        let mut token = Token { transfer, sequence: &self.sequence, row, key: self.first_key + index, rotary: None };
        if let Some(rotary) = call.rotary.as_ref().filter(|_| transfer.role != Role::Values) {
            token.rotary = Some((rotary, token.position(rotary, self.first_key)?));
        }
        Ok(token)
    }
}

/// Its call is in host memory.
struct WriteSpans<'a> {
    call: &'a AppendCall<'a>,
    batch: &'a HostBatch<'a>,
    spans: &'a [Span],
}

impl WithSimd for WriteSpans<'_> {
    type Output = Result<()>;

    #[inline(always)]
    fn with_simd<S: Simd>(self, _: S) -> Result<()> {
        let Self { call, batch, spans } = self;
        let mut buffers = Buffers { row: [0.0; _], cos: [0.0; _], sin: [0.0; _] };
        for span in spans {
            for transfer in call.transfers() {
                let count = rows_of(call, transfer, &span.sequence).len();
                for index in span.tokens.start..span.tokens.end.min(count) {
                    // SAFETY: the call's tensors are host memory, and the token is one of them.
                    unsafe { span.token(call, transfer, index)?.transfer(batch, &mut buffers) };
                }
            }
        }
        Ok(())
    }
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
    #[inline(always)]
    unsafe fn transfer(&self, batch: &HostBatch, buffers: &mut Buffers) {
        let Transfer { role, from, to, scale } = self.transfer;
        let Self { sequence, row, key, .. } = *self;
        let [_, heads, _, columns] = extents(from);
        let source = offset(from, sequence.query_batch, 0, row);
        let target = match role {
            Role::Keys | Role::Values => batch.key_offset(to, sequence, 0, key),
            Role::Queries => offset(to, sequence.query_batch, 0, row),
        };
        let is_unchanged = self.rotary.is_none() && scale.is_none() && from.dtype() == to.dtype();
        // SAFETY: the caller's promise. Each row is within its view, and `to` is borrowed for writing.
        unsafe {
            if is_unchanged && from.strides()[3] == 1 && to.strides()[3] == 1 {
                return copy_heads(from, source, to, target);
            }
            if let Some((rotary, position)) = self.rotary {
                read(&rotary.cos, offset(&rotary.cos, 0, 0, position), &mut buffers.cos[..rotary.pairs()]);
                read(&rotary.sin, offset(&rotary.sin, 0, 0, position), &mut buffers.sin[..rotary.pairs()]);
            }
            let values = &mut buffers.row[..columns];
            for head in 0..heads {
                read(from, source + head * from.strides()[1], values);
                if let Some((rotary, _)) = self.rotary {
                    rotate(rotary, &buffers.cos, &buffers.sin, values);
                }
                if let Some(scale) = scale {
                    let divisor = HostArray::of(scale).get(offset(scale, sequence.index, head, 0));
                    for value in values.iter_mut() {
                        *value /= divisor;
                    }
                }
                write(to, target + head * to.strides()[1], values);
            }
        }
    }
}

/// Copies each head of one token, from and to these offsets.
///
/// # Safety
/// Both views are host memory of one type, with contiguous rows and that token. `to` is writable.
#[inline(always)]
unsafe fn copy_heads(from: &View, source: usize, to: &View, target: usize) {
    let [_, heads, _, columns] = extents(from);
    let size = from.dtype().size();
    let are_adjacent = from.strides()[1] == columns && to.strides()[1] == columns;
    let (runs, run_values) = if are_adjacent { (1, heads * columns) } else { (heads, columns) };
    for run in 0..runs {
        let address = |view: &View, start| view.as_ptr().wrapping_byte_add((start + run * view.strides()[1]) * size);
        // SAFETY: the caller's promise.
        unsafe { address(from, source).cast::<u8>().copy_to(address(to, target).cast_mut().cast(), run_values * size) };
    }
}

/// # Safety
/// `view` is host memory with a row of that many columns at `start`.
#[inline(always)]
unsafe fn read(view: &View, start: usize, values: &mut [f32]) {
    // SAFETY: the caller's promise.
    unsafe { HostArray::of(view).read(start, view.strides()[3], values) }
}

/// # Safety
/// As for [`read`], and `view` is writable.
#[inline(always)]
unsafe fn write(view: &View, start: usize, values: &[f32]) {
    /// `HostArray` does this out of line, and so with the narrowest vectors.
    #[inline(always)]
    unsafe fn narrow<T: Stored>(view: &View, start: usize, values: &[f32]) {
        let first = view.as_ptr().cast::<T>().cast_mut();
        for (at, &value) in values.iter().enumerate() {
            // SAFETY: as for `write`, and the row is contiguous.
            unsafe { first.add(start + at).write(T::narrow(value)) };
        }
    }

    // SAFETY: the caller's promise.
    unsafe {
        match (view.dtype(), view.strides()[3]) {
            (DType::E4M3, 1) => narrow::<E4M3>(view, start, values),
            (DType::E5M2, 1) => narrow::<E5M2>(view, start, values),
            (_, stride) => HostArray::of(view).write(start, stride, values),
        }
    }
}

#[inline(always)]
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
