//! Indices where their owner keeps them, in either width.

use std::ops::Range;

use flashcore_runtime::check::invalid;
use flashcore_runtime::cpu::Cpu;
use flashcore_runtime::{Error, Mistake, Result};

use crate::passes::{all, filled};
use crate::pattern::{checked_indices, checked_starts};

/// A list of indices that nothing has checked.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub enum IndexList<'a> {
    I32(&'a [i32]),
    I64(&'a [i64]),
}

/// Evaluates `$body` with `$slice` as the list's slice, and `$unsigned` as the unsigned type of its width. A negative
/// index is too large in that type.
macro_rules! with_slice {
    ($list:expr, $slice:ident: $unsigned:ident => $body:expr) => {
        match $list {
            IndexList::I32($slice) => {
                #[allow(dead_code)]
                type $unsigned = u32;
                $body
            }
            IndexList::I64($slice) => {
                #[allow(dead_code)]
                type $unsigned = u64;
                $body
            }
        }
    };
}

impl<'a> From<&'a [u32]> for IndexList<'a> {
    /// A pattern's numbers are all below 2³¹.
    fn from(list: &'a [u32]) -> Self {
        Self::I32(bytemuck::cast_slice(list))
    }
}

impl IndexList<'_> {
    #[inline(always)]
    pub(crate) fn len(self) -> usize {
        with_slice!(self, list: U => list.len())
    }

    #[inline(always)]
    pub(crate) fn get(self, at: usize) -> usize {
        with_slice!(self, list: U => list[at] as U as usize)
    }

    /// The address of an index that need not exist, and its size.
    #[inline(always)]
    pub(crate) fn memory_at(self, at: usize) -> (*const u8, usize) {
        with_slice!(self, list: U => (list.as_ptr().wrapping_add(at).cast(), size_of::<U>()))
    }

    /// Fills `into` with the indices from `first` on, and returns whether all are below `end`, which is at most 2³¹.
    #[inline(always)]
    pub(crate) fn read(self, first: usize, end: usize, into: &mut [u32]) -> bool {
        with_slice!(self, list: U => {
            // An index is in range if neither it nor its distance from the last has the sign bit. Unlike a comparison
            // of 64 bits, that is vectorised on every target.
            let last = (end as U).wrapping_sub(1);
            let mut signs: U = 0;
            for (&index, narrow) in list[first..][..into.len()].iter().zip(into) {
                *narrow = index as u32;
                signs |= index as U | last.wrapping_sub(index as U);
            }
            signs.leading_zeros() > 0
        })
    }

    /// For offsets that rise from 0: the line that has this entry.
    #[inline(always)]
    fn line_of(self, entry: usize) -> usize {
        with_slice!(self, starts: U => starts.partition_point(|&start| start as usize <= entry) - 1)
    }

    /// For offsets that rise from 0: fills `into` with the line of each entry from `first` on.
    #[inline(always)]
    pub(crate) fn expand(self, first: usize, into: &mut [u32]) {
        /// Writing this many whatever the line's length spares most lines a mispredicted branch.
        const AT_ONCE: usize = 32;
        let mut line = self.line_of(first);
        let mut at = 0;
        while at < into.len() {
            let end = (self.get(line + 1) - first).min(into.len());
            match into[at..].first_chunk_mut::<AT_ONCE>() {
                Some(run) if end - at <= AT_ONCE => *run = [line as u32; AT_ONCE],
                _ => into[at..end].fill(line as u32),
            }
            at = end;
            line += 1;
        }
    }

    /// For offsets that rise from 0: the line of each entry.
    pub(crate) fn expanded(self, cpu: Option<&Cpu>) -> Result<Vec<u32>> {
        filled(cpu, self.get(self.len() - 1), |run, part| self.expand(run.start, part))
    }

    /// Its indices, which must be below `end`.
    pub(crate) fn narrowed(self, cpu: Option<&Cpu>, name: &'static str, end: usize) -> Result<Vec<u32>> {
        let narrow = filled(cpu, self.len(), |run, part| {
            if !self.read(run.start, end, part) {
                part.fill(u32::MAX);
            }
        })?;
        if all(cpu, narrow.len(), |run| narrow[run].first() != Some(&u32::MAX)) {
            return Ok(narrow);
        }
        Err(self.out_of_range(name, end))
    }

    /// Whether it has the same indices as `other`.
    pub fn equals(self, cpu: Option<&Cpu>, other: &[u32]) -> bool {
        // With no early exit, the compiler vectorises it.
        let is_same = |run: Range<usize>| {
            with_slice!(self, list: U => {
                let pairs = list[run.clone()].iter().zip(&other[run]);
                pairs.fold(0, |differing, (&own, &other)| differing | (own as U ^ U::from(other))) == 0
            })
        };
        self.len() == other.len() && all(cpu, other.len(), is_same)
    }

    pub(crate) fn expect_below(self, cpu: Option<&Cpu>, name: &'static str, end: usize) -> Result<()> {
        let is_below = |run: Range<usize>| with_slice!(self, list: U => list[run].iter().fold(true, |all, &index| all & ((index as U) < end as U)));
        if all(cpu, self.len(), is_below) { Ok(()) } else { Err(self.out_of_range(name, end)) }
    }

    /// The error for a list that was found to have an index that is not below `end`.
    pub(crate) fn out_of_range(self, name: &'static str, end: usize) -> Error {
        with_slice!(self, list: U => checked_indices(name, list, end)).err().unwrap_or_else(|| changed(name))
    }

    /// Checks that it rises from 0 to `total` over `lines` lines.
    pub(crate) fn expect_starts(self, cpu: Option<&Cpu>, name: &'static str, lines: usize, total: usize) -> Result<()> {
        let rises = |run: Range<usize>| {
            with_slice!(self, list: U => {
                let pairs = list[run.clone()].iter().zip(&list[run.start + 1..]);
                pairs.fold(0, |signs, (&start, &end)| signs | end | end.wrapping_sub(start)) >= 0
            })
        };
        if self.len() == lines + 1 && self.get(0) == 0 && self.get(lines) == total && all(cpu, lines, rises) {
            return Ok(());
        }
        Err(with_slice!(self, list: U => checked_starts(name, list, lines, total))
            .err()
            .unwrap_or_else(|| changed(name)))
    }
}

fn changed(name: &'static str) -> Error {
    invalid(Mistake::Index, name, "indices that stay as they are during a product", "some that changed")
}
