//! Reads the lists of PyTorch's `BlockMask` into tables of open and full blocks. It is cheap enough for every call, so
//! no table is kept that another stream, a graph or a change in place could find out of date.

use std::ops::Range;

use flashcore_runtime::check::{broadcast, invalid, padded};
use flashcore_runtime::compile::{Folder, Source};
use flashcore_runtime::cuda::{Divisor, Function, Operand};
use flashcore_runtime::{
    Candidate, DType, Device, Hardware, Kernel, Mistake, Operation, PORTABLE, Rank, Result, Run, Scope, View, ViewMut,
    apply, device_struct,
};

use super::call::{MAX_BLOCKS, expect_tables};
use crate::gpu::FILES;

const THREADS: usize = 128;
const NAME: &str = "block_mask";

/// The problem of reading lists. One kernel serves them all.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ReadLists;

/// Validated arguments.
pub struct ReadListsCall<'a> {
    /// The partial blocks and the full ones. Each is the counts, with one column, and the indices.
    lists: [Option<[View<'a>; 2]>; 2],
    /// That of both tables.
    shape: [usize; 4],
}

impl<'a> ReadListsCall<'a> {
    /// Returns the checked tables too.
    pub fn new<'b>(
        device: &Device,
        mut lists: [Option<[View<'a>; 2]>; 2],
        open: ViewMut<'b>,
        full: ViewMut<'b>,
    ) -> Result<(Self, [View<'b>; 2])> {
        let given = open.as_view();
        let shape = padded(given.shape(), 1);
        let rank = given.shape().len();
        let tables = expect_tables(device, &shape[4 - rank..], open, full)?;
        let [sequences, heads, rows, columns] = shape;
        for [counts, indices] in lists.iter_mut().flatten() {
            let width = indices.shape().last().copied().unwrap_or(1);
            if counts.shape().len() > 3 || width.max(columns).max(sequences * heads * rows) > MAX_BLOCKS {
                let expected = "a count for each of up to 2^30 rows, of up to 2^30 blocks";
                return Err(invalid(Mistake::Shape, NAME, expected, format!("counts of shape {:?}", counts.shape())));
            }
            let [_, extents @ ..] = padded(counts.shape(), 1);
            let [_, strides @ ..] = padded(counts.strides(), 0);
            let column = counts
                .with_strides(&[extents[0], extents[1], extents[2], 1], &[strides[0], strides[1], strides[2], 0])?;
            *counts = broadcast(NAME, column, &[DType::I32], [sequences, heads, rows, 1], device)?;
            *indices = broadcast(NAME, *indices, &[DType::I32], [sequences, heads, rows, width], device)?;
        }
        Ok((Self { lists, shape }, tables))
    }

    fn rows(&self) -> usize {
        self.shape[..3].iter().product()
    }
}

impl Operation for ReadLists {
    type Call<'a> = ReadListsCall<'a>;
    /// Whether each block is open, and whether it is full. Both are writable and contiguous.
    type Outputs<'a> = [View<'a>; 2];

    const FILES: &'static Folder = FILES;

    fn of<'c>(_: &'c ReadListsCall<'_>) -> &'c Self {
        &Self
    }

    fn candidates(&self, hardware: Hardware, _: Scope) -> Result<Vec<Candidate<'_, Self>>> {
        let Hardware::Gpu(specs) = hardware else {
            return Ok(vec![Candidate::on_cpu(PORTABLE.into(), Rank::PORTABLE, |_| Ok(OnCpu))]);
        };
        let source = Source::new::<ReadListsParams>("read_lists", FILES, THREADS, 0);
        let source = source.with_pdl(specs.has_pdl());
        let sources = vec![source.clone()];
        Ok(vec![Candidate::on_gpu(PORTABLE.into(), Rank::PORTABLE, sources, move |gpu| {
            Ok(OnGpu(gpu.function(&source)?))
        })])
    }

    fn admits(&self, _: &Self) -> Result<()> {
        Ok(())
    }
}

struct OnCpu;

impl Kernel<ReadLists> for OnCpu {
    unsafe fn run(&self, run: &Run, call: &ReadListsCall, tables: &[View; 2]) -> Result<()> {
        if !tables[0].is_empty() {
            // SAFETY: this kernel's device is the host, and no other task has these rows.
            run.cpu().for_each_run(call.rows(), call.shape[3], |rows| unsafe { call.read_rows(rows, tables) });
        }
        Ok(())
    }
}

impl ReadListsCall<'_> {
    /// # Safety
    /// It is in host memory with its tables, and no other thread has these rows of them.
    unsafe fn read_rows(&self, run: Range<usize>, tables: &[View; 2]) {
        let [_, heads, rows, columns] = self.shape;
        let tables = tables.map(|table| table.as_ptr().cast::<u8>().cast_mut());
        for row in run {
            let [sequence, head, block_row] = [row / rows / heads, row / rows % heads, row % rows];
            let entry = |view: &View, column: usize| {
                let place = [sequence, head, block_row, column];
                let offset: usize = place.iter().zip(view.strides()).map(|(index, stride)| index * stride).sum();
                // SAFETY: the view is of i32 in host memory, and has this row and column.
                unsafe { view.as_ptr().cast::<i32>().add(offset).read_unaligned() }
            };
            // SAFETY: the tables are distinct, contiguous and writable bytes, and have this row.
            let mut flags =
                tables.map(|first| unsafe { std::slice::from_raw_parts_mut(first.add(row * columns), columns) });
            flags.iter_mut().for_each(|flags| flags.fill(0));
            for (class, list) in self.lists.iter().enumerate() {
                let Some([counts, indices]) = list else { continue };
                for at in 0..indices.shape()[3].min(entry(counts, 0).max(0) as usize) {
                    let column = entry(indices, at) as usize;
                    if column < columns {
                        // A full block is open too.
                        flags[0][column] = 1;
                        flags[class][column] = 1;
                    }
                }
            }
        }
    }
}

#[apply(device_struct)]
struct ReadListsParams {
    counts: [Operand; 2],
    indices: [Operand; 2],
    open: u64,
    full: u64,
    heads: Divisor,
    rows: Divisor,
    widths: [u32; 2],
    columns: u64,
}

struct OnGpu(Function);

impl Kernel<ReadLists> for OnGpu {
    unsafe fn run(&self, run: &Run, call: &ReadListsCall, tables: &[View; 2]) -> Result<()> {
        if tables[0].is_empty() {
            return Ok(());
        }
        let params = ReadListsParams {
            counts: call.lists.map(|list| Operand::of(list.map(|[counts, _]| counts))),
            indices: call.lists.map(|list| Operand::of(list.map(|[_, indices]| indices))),
            open: tables[0].as_ptr() as u64,
            full: tables[1].as_ptr() as u64,
            heads: Divisor::new(call.shape[1]),
            rows: Divisor::new(call.shape[2]),
            widths: call.lists.map(|list| list.map_or(0, |[_, indices]| indices.shape()[3] as u32)),
            columns: call.shape[3] as u64,
        };
        // SAFETY: the caller's promise.
        unsafe { self.0.launch(run.stream, call.rows(), &params) }
    }
}
