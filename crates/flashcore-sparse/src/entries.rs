//! A matrix of single values in CSR or COO, whose indices are read where the caller keeps them.
//!
//! Checking that a [`Pattern`](crate::Pattern) still has a tensor's indices takes as long as a product with a few
//! columns. So the CPU's kernels read the caller's own, and check them as they go. Only a product along an axis that
//! is not compressed needs something kept, which is its [`Groups`].

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use arc_swap::ArcSwapOption;
use flashcore_runtime::check::invalid;
use flashcore_runtime::cpu::Cpu;
use flashcore_runtime::{Mistake, Result};

use crate::index_list::IndexList;
use crate::passes::{all, gathered, sort_by_line};
use crate::pattern::{block_count, grid};

/// The places of a matrix's values. They may come in any order, and those given twice add up.
#[derive(Clone, Copy, Debug)]
pub struct Entries<'a> {
    /// The rows and columns of the matrix.
    pub shape: [usize; 2],
    /// Where each row starts if it `is_compressed`, and otherwise each entry's row.
    pub rows: IndexList<'a>,
    /// Each entry's column.
    pub columns: IndexList<'a>,
    /// Whether it is CSR, and not COO.
    pub is_compressed: bool,
}

impl Entries<'_> {
    /// Checks all but each entry's own indices.
    pub(crate) fn check_outline(&self, cpu: &Cpu) -> Result<()> {
        grid(self.shape, [1, 1])?;
        let count = self.columns.len();
        block_count(count)?;
        if self.is_compressed {
            return self.rows.expect_starts(Some(cpu), "row_starts", self.shape[0], count);
        }
        if self.rows.len() != count {
            return Err(invalid(Mistake::Shape, "rows", format!("{count} indices"), self.rows.len()));
        }
        Ok(())
    }

    /// Checks each entry's own indices.
    pub(crate) fn check_places(&self, cpu: &Cpu) -> Result<()> {
        if !self.is_compressed {
            self.rows.expect_below(Some(cpu), "rows", self.shape[0])?;
        }
        self.columns.expect_below(Some(cpu), "columns", self.shape[1])
    }
}

/// Entries in the order of their lines, which are rows or columns.
pub(crate) struct Grouped {
    pub starts: Vec<u32>,
    /// The number of each among the values, and its place along the other axis.
    pub numbers: Vec<u32>,
    pub places: Vec<u32>,
}

impl Grouped {
    /// Those of one line keep their order.
    pub fn new(cpu: Option<&Cpu>, lines: &[u32], line_count: usize, places: &[u32]) -> Result<Self> {
        let (starts, numbers) = sort_by_line(cpu, lines, line_count)?;
        Ok(Self { starts, places: gathered(cpu, places, &numbers)?, numbers })
    }

    /// The entries of compressed rows, by column.
    pub fn by_column(cpu: Option<&Cpu>, row_starts: &[u32], columns: &[u32], column_count: usize) -> Result<Self> {
        Self::new(cpu, columns, column_count, &IndexList::from(row_starts).expanded(cpu)?)
    }
}

/// A checked copy of some [`Entries`], and what has been derived from it.
struct Copied {
    shape: [usize; 2],
    is_compressed: bool,
    rows: Vec<u32>,
    columns: Vec<u32>,
    by_axis: [ArcSwapOption<Grouped>; 2],
}

impl Copied {
    fn grouped(&self, cpu: &Cpu, axis: usize) -> Result<Arc<Grouped>> {
        if let Some(known) = self.by_axis[axis].load_full() {
            return Ok(known);
        }
        let threads = Some(cpu);
        let grouped = Arc::new(if axis == 0 {
            Grouped::new(threads, &self.rows, self.shape[0], &self.columns)?
        } else if self.is_compressed {
            Grouped::by_column(threads, &self.rows, &self.columns, self.shape[1])?
        } else {
            // This way each column's rows rise, so entries of one place are neighbours.
            let by_row = self.grouped(cpu, 0)?;
            let by_column = Grouped::by_column(threads, &by_row.starts, &by_row.places, self.shape[1])?;
            Grouped { numbers: gathered(threads, &by_row.numbers, &by_column.numbers)?, ..by_column }
        });
        self.by_axis[axis].store(Some(grouped.clone()));
        Ok(grouped)
    }
}

/// Keeps the latest [`Entries`] that it was given, sorted by row or by column. Each use compares all their indices, so
/// it cannot go stale. It takes no lock, which a fork could leave held.
#[derive(Default)]
pub struct Groups(ArcSwapOption<Copied>);

impl Groups {
    /// `entries` have a checked outline. Axis 0 is only for those that are not compressed.
    pub(crate) fn along(&self, cpu: &Cpu, entries: &Entries, axis: usize) -> Result<Arc<Grouped>> {
        let &Entries { shape, rows, columns, is_compressed } = entries;
        let threads = Some(cpu);
        if let Some(known) = self.0.load_full()
            && (known.shape, known.is_compressed) == (shape, is_compressed)
            && rows.equals(threads, &known.rows)
            && columns.equals(threads, &known.columns)
        {
            return known.grouped(cpu, axis);
        }
        self.0.store(None);
        let (name, end) = if is_compressed { ("row_starts", columns.len() + 1) } else { ("rows", shape[0]) };
        let rows = rows.narrowed(threads, name, end)?;
        let columns = columns.narrowed(threads, "columns", shape[1])?;
        let copied = Arc::new(Copied { shape, is_compressed, rows, columns, by_axis: Default::default() });
        self.0.store(Some(copied.clone()));
        copied.grouped(cpu, axis)
    }

    /// Sets the flag of each entry whose place an earlier one has too, and returns whether there is any.
    pub fn flag_repeats(&self, cpu: &Cpu, entries: &Entries, flags: &[AtomicBool]) -> Result<bool> {
        entries.check_outline(cpu)?;
        if flags.len() != entries.columns.len() {
            return Err(invalid(Mistake::Shape, "flags", "one for each entry", flags.len()));
        }
        let Grouped { starts, numbers, places } = &*self.along(cpu, entries, 1)?;
        let has_none = |run: Range<usize>| {
            let mut has_none = true;
            for at in run.start.max(1)..run.end {
                if places[at] == places[at - 1] && starts.binary_search(&(at as u32)).is_err() {
                    flags[numbers[at] as usize].store(true, Ordering::Relaxed);
                    has_none = false;
                }
            }
            has_none
        };
        Ok(!all(Some(cpu), places.len(), has_none))
    }
}
