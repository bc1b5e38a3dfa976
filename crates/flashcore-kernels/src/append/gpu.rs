//! Launches `append.cu`.

use flashcore_runtime::check::invalid;
use flashcore_runtime::compile::Source;
use flashcore_runtime::cuda::{Divisor, Function, Operand, Specs};
use flashcore_runtime::{
    Candidate, Float, Float8, Format, Kernel, Mistake, PORTABLE, Rank, Result, Run, View, apply, device_struct,
};

use super::call::{Append, AppendCall, Transfer};
use super::rotary::Rotary;
use crate::gpu::{DeviceBatch, DeviceScale, FILES};
use crate::problem::extents;

const THREADS: usize = 128;
/// The columns that a thread takes at once where it can.
const PIECE_COLUMNS: usize = 8;

/// `Tensor` in the kernel.
#[derive(Clone, Copy, Default)]
#[apply(device_struct)]
struct TypedOperand {
    data: u64,
    batch_stride: u64,
    head_stride: u64,
    row_stride: u64,
    column_stride: u64,
    dtype: u32,
}

impl TypedOperand {
    fn of(view: View) -> Self {
        let dtype = match Format::of(view.dtype()).expect("the call checked its types") {
            Format::Float(Float::F16) => 0,
            Format::Float(Float::BF16) => 1,
            Format::Float(Float::F32) => 2,
            Format::Float8(Float8::E4M3) => 3,
            Format::Float8(Float8::E5M2) => 4,
        };
        let [batch_stride, head_stride, row_stride, column_stride] =
            std::array::from_fn(|axis| view.strides()[axis] as u64);
        Self { data: view.as_ptr() as u64, batch_stride, head_stride, row_stride, column_stride, dtype }
    }
}

#[derive(Default)]
#[apply(device_struct)]
struct DeviceRotary {
    cos: TypedOperand,
    sin: TypedOperand,
    positions: Operand,
    rows: u32,
    pairs: u32,
    first_column: u32,
    is_interleaved: u32,
    queries_share_position: u32,
}

impl DeviceRotary {
    fn of(rotary: Rotary) -> Self {
        Self {
            cos: TypedOperand::of(rotary.cos),
            sin: TypedOperand::of(rotary.sin),
            positions: Operand::of(rotary.positions),
            rows: rotary.rows() as u32,
            pairs: rotary.pairs() as u32,
            first_column: rotary.first_column as u32,
            is_interleaved: rotary.is_interleaved.into(),
            queries_share_position: rotary.queries_share_position.into(),
        }
    }
}

#[derive(Clone, Copy, Default)]
#[apply(device_struct)]
struct DeviceTransfer {
    from: TypedOperand,
    to: TypedOperand,
    scale: DeviceScale,
    role: u32,
    rows: u32,
    heads: u32,
    columns: u32,
    is_in_eights: u32,
}

impl DeviceTransfer {
    fn of(transfer: &Transfer, rotary: Option<&Rotary>) -> Self {
        let [_, heads, rows, columns] = extents(&transfer.from);
        let is_in_eights =
            is_in_pieces(&transfer.from) && is_in_pieces(&transfer.to) && rotary.is_none_or(turns_whole_pieces);
        Self {
            from: TypedOperand::of(transfer.from),
            to: TypedOperand::of(transfer.to),
            scale: DeviceScale::of(transfer.scale),
            role: transfer.role as u32,
            rows: rows as u32,
            heads: heads as u32,
            columns: columns as u32,
            is_in_eights: is_in_eights.into(),
        }
    }
}

/// Whether each row is whole pieces, at multiples of their size or of 16 bytes.
fn is_in_pieces(view: &View) -> bool {
    let size = view.dtype().size();
    let is_aligned = |bytes: usize| bytes.is_multiple_of((PIECE_COLUMNS * size).min(16));
    view.strides()[3] == 1
        && view.shape()[3].is_multiple_of(PIECE_COLUMNS)
        && is_aligned(view.as_ptr().addr())
        && (0..3).all(|axis| view.shape()[axis] <= 1 || is_aligned(view.strides()[axis] * size))
}

/// Whether a piece's partners are its own columns, or another whole piece.
fn turns_whole_pieces(rotary: &Rotary) -> bool {
    let run = if rotary.is_interleaved { 2 * rotary.pairs() } else { rotary.pairs() };
    rotary.first_column.is_multiple_of(PIECE_COLUMNS) && run.is_multiple_of(PIECE_COLUMNS)
}

#[apply(device_struct)]
struct AppendParams {
    transfers: [DeviceTransfer; 3],
    rotary: DeviceRotary,
    batch: DeviceBatch,
    new_lens: u64,
    rows: Divisor,
}

pub(super) fn candidate<'a>(Append { storage }: &Append, specs: &Specs) -> Candidate<'a, Append> {
    let source = Source::new::<AppendParams>("append", FILES, THREADS, 0).with_pdl(specs.has_pdl());
    let source = DeviceBatch::configure(source, storage, false);
    let sources = vec![source.clone()];
    Candidate::on_gpu(PORTABLE.into(), Rank::PORTABLE, sources, move |gpu| Ok(Launcher(gpu.function(&source)?)))
}

struct Launcher(Function);

impl Kernel<Append> for Launcher {
    unsafe fn run(&self, run: &Run, call: &AppendCall, (): &()) -> Result<()> {
        let mut transfers = [DeviceTransfer::default(); 3];
        let mut count = 0;
        let mut rows = 0;
        for transfer in call.transfers().filter(|transfer| !transfer.from.is_empty()) {
            transfers[count] = DeviceTransfer::of(transfer, call.rotary.as_ref());
            count += 1;
            rows = rows.max(transfer.from.shape()[2]);
        }
        let sequences = call.batch.sizes.sequences;
        if sequences == 0 || (count == 0 && call.old_lens.is_none()) {
            return Ok(());
        }
        // Even with no new tokens, a block writes the new lengths.
        let rows = rows.max(1);
        let mut batch = call.batch;
        let new_lens = call.old_lens.and_then(|old_lens| batch.tables.kv_lens.replace(old_lens));
        let tokens = rows * if call.batch.storage.packed_queries { 1 } else { sequences };
        if tokens > i32::MAX as usize {
            return Err(invalid(Mistake::Shape, "new_k", "fewer than 2^31 tokens", tokens));
        }
        let params = AppendParams {
            transfers,
            rotary: call.rotary.map(DeviceRotary::of).unwrap_or_default(),
            batch: DeviceBatch::of(&batch, run.fault_word),
            new_lens: new_lens.map_or(0, |view| view.as_ptr() as u64),
            rows: Divisor::new(rows),
        };
        // SAFETY: the caller's promise; the kernel checks each length, page and position before it writes.
        unsafe { self.0.launch_grid(run.stream, [tokens as u32, count.max(1) as u32, 1], &params) }
    }

    fn reports_faults(&self) -> bool {
        true
    }
}
