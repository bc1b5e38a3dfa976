//! Copies pages in host memory.

use std::ops::Range;

use flashcore_runtime::check::try_zeroed;
use flashcore_runtime::{Candidate, Kernel, PORTABLE, Rank, Result, Run};

use super::call::{CopyPages, CopyPagesCall, bad_pair};

const NO_PAGE: i32 = -1;
/// A longer stretch of a page is cut, so that many threads can share a few large pages.
const PIECE_BYTES: usize = 32 << 10;
/// A copy moves this many bytes in the time that other work takes for a value.
const BYTES_PER_VALUE: usize = 4;

pub(super) fn candidate<'a>() -> Candidate<'a, CopyPages> {
    Candidate::on_cpu(PORTABLE.into(), Rank::PORTABLE, |_| Ok(CopyRuns))
}

struct CopyRuns;

impl Kernel<CopyPages> for CopyRuns {
    unsafe fn run(&self, run: &Run, call: &CopyPagesCall, (): &()) -> Result<()> {
        // SAFETY: this kernel's device is the host.
        let pairs = unsafe { checked_pairs(call) }?;
        let page = Stretches::of(call);
        let pieces = page.count() * page.pieces_each();
        let piece_values = page.bytes.div_ceil(page.pieces_each().max(1)).div_ceil(BYTES_PER_VALUE);
        run.cpu().for_each_run(pairs.len() * pieces, piece_values, |indices| {
            let cache = call.cache.as_ptr().cast::<u8>().cast_mut();
            for index in indices {
                let piece = page.piece(index % pieces);
                let [from, to] =
                    pairs[index / pieces].map(|page| cache.wrapping_add(page * call.page_stride + piece.start));
                // SAFETY: the pages were checked to be in the cache, which is host memory and borrowed for writing.
                // No other pair uses the one that is written.
                unsafe { std::ptr::copy(from, to, piece.len()) };
            }
        });
        Ok(())
    }
}

/// A page as contiguous stretches of bytes, along three axes.
struct Stretches {
    bytes: usize,
    extents: [usize; 3],
    strides: [usize; 3],
}

impl Stretches {
    fn of(call: &CopyPagesCall) -> Self {
        let mut page = Self { bytes: call.unit_bytes, extents: call.extents, strides: call.strides };
        for axis in (0..3).rev() {
            if page.strides[axis] == page.bytes {
                page.bytes *= std::mem::replace(&mut page.extents[axis], 1);
            }
        }
        page
    }

    fn count(&self) -> usize {
        self.extents.iter().product()
    }

    fn pieces_each(&self) -> usize {
        self.bytes.div_ceil(PIECE_BYTES)
    }

    /// Its bytes within a page.
    fn piece(&self, mut index: usize) -> Range<usize> {
        let mut take = |extent: usize| {
            if extent == 1 {
                return 0;
            }
            let place = index % extent;
            index /= extent;
            place
        };
        let within = take(self.pieces_each()) * PIECE_BYTES;
        let stretch: usize = (0..3).rev().map(|axis| take(self.extents[axis]) * self.strides[axis]).sum();
        stretch + within..stretch + self.bytes.min(within + PIECE_BYTES)
    }
}

/// Those that copy anything, if all are right.
///
/// # Safety
/// The call's pairs are host memory.
unsafe fn checked_pairs(call: &CopyPagesCall) -> Result<Vec<[usize; 2]>> {
    let strides = call.pairs.strides();
    let mut pairs = Vec::new();
    let is_page = |page: &i32| usize::try_from(*page).is_ok_and(|page| page < call.pages());
    let bit_of = |page: i32| (page as usize / 64, 1_u64 << (page % 64));
    // A bit for each page that a pair names, and one for each that several do.
    let mut named: Vec<[u64; 2]> = try_zeroed(&[call.pages().div_ceil(64)])?;
    for index in 0..call.pairs.shape()[0] {
        // SAFETY: the caller's promise, and the table has this entry.
        let entry = |side: usize| unsafe {
            call.pairs.as_ptr().cast::<i32>().add(index * strides[0] + side * strides[1]).read()
        };
        let pair = [entry(0), entry(1)];
        if !pair.contains(&NO_PAGE) && pair[0] != pair[1] {
            pairs.push((index, pair));
            for (word, bit) in pair.into_iter().filter(is_page).map(bit_of) {
                let [once, again] = &mut named[word];
                *again |= *once & bit;
                *once |= bit;
            }
        }
    }
    for &(index, [from, to]) in &pairs {
        let is_shared = |(word, bit): (usize, u64)| named[word][1] & bit != 0;
        if !is_page(&from) || !is_page(&to) || is_shared(bit_of(to)) {
            return Err(bad_pair(index, format!("{from} to {to} of {} pages", call.pages())));
        }
    }
    Ok(pairs.into_iter().map(|(_, pair)| pair.map(|page| page as usize)).collect())
}
