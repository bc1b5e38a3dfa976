//! Brings rows into cache while a kernel computes on others.

use std::cell::Cell;
use std::ops::Range;

use flashcore_runtime::cpu::{CACHE_LINE, prefetch};

use super::rows::{Rows, with_usual_count};

/// Those of Q, K, V, the output and the mask.
const MAX_SOURCES: usize = 5;

#[derive(Clone, Copy, Default)]
struct Source<'a> {
    starts: &'a [*const u8],
    /// The cache lines of each.
    lines: usize,
}

/// Fetches a few rows of each source at each step. Asked for all at once, the core would wait for them.
#[derive(Default)]
pub(crate) struct Prefetcher<'a> {
    sources: [Source<'a>; MAX_SOURCES],
    count: usize,
    most_rows: usize,
    rows_per_step: usize,
    done: Cell<usize>,
}

impl<'a> Prefetcher<'a> {
    /// Adds those of `range` that `rows` has.
    #[inline(always)]
    pub fn add(&mut self, rows: &'a Rows, range: Range<usize>) {
        let starts = rows.starts().get(range.start..range.end.min(rows.len())).unwrap_or_default();
        self.sources[self.count] = Source { starts, lines: rows.contiguous_bytes().div_ceil(CACHE_LINE) };
        self.count += 1;
        self.most_rows = self.most_rows.max(starts.len());
    }

    /// Sets its pace, so that it ends within this many steps.
    #[inline(always)]
    pub fn spread_over(&mut self, steps: usize) {
        self.rows_per_step = self.most_rows.div_ceil(steps.max(1));
    }

    #[inline(always)]
    pub fn step(&self) {
        if self.done.get() < self.most_rows {
            self.fetch_some();
        }
    }

    #[inline(never)]
    fn fetch_some(&self) {
        let first = self.done.replace(self.done.get() + self.rows_per_step);
        for source in self.sources.iter().take(self.count) {
            let end = source.starts.len().min(first + self.rows_per_step);
            let Some(starts) = source.starts.get(first..end) else { continue };
            with_usual_count(
                source.lines,
                #[inline(always)]
                |lines| {
                    for start in starts {
                        prefetch(*start, lines * CACHE_LINE);
                    }
                },
            );
        }
    }
}
