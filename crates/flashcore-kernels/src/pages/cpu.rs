//! Copies pages in host memory.

use std::collections::HashMap;

use flashcore_runtime::{Candidate, Kernel, PORTABLE, Rank, Result, Run};

use super::call::{CopyPages, CopyPagesCall, bad_pair};

const NO_PAGE: i32 = -1;

pub(super) fn candidate<'a>() -> Candidate<'a, CopyPages> {
    Candidate::on_cpu(PORTABLE.into(), Rank::PORTABLE, |_| Ok(CopyRuns))
}

struct CopyRuns;

impl Kernel<CopyPages> for CopyRuns {
    unsafe fn run(&self, _: &Run, call: &CopyPagesCall, (): &()) -> Result<()> {
        // SAFETY: this kernel's device is the host, and the pages were checked.
        unsafe {
            for [from, to] in checked_pairs(call)? {
                copy_page(call, from, to);
            }
        }
        Ok(())
    }
}

/// Those that copy anything, if all are right.
///
/// # Safety
/// The call's pairs are host memory.
unsafe fn checked_pairs(call: &CopyPagesCall) -> Result<Vec<[usize; 2]>> {
    let strides = call.pairs.strides();
    let mut pairs = Vec::new();
    let mut uses: HashMap<i32, usize> = HashMap::new();
    for index in 0..call.pairs.shape()[0] {
        // SAFETY: the caller's promise, and the table has this entry.
        let entry = |side: usize| unsafe {
            call.pairs.as_ptr().cast::<i32>().add(index * strides[0] + side * strides[1]).read()
        };
        let pair = [entry(0), entry(1)];
        if !pair.contains(&NO_PAGE) && pair[0] != pair[1] {
            pairs.push((index, pair));
            for page in pair {
                *uses.entry(page).or_default() += 1;
            }
        }
    }
    for &(index, [from, to]) in &pairs {
        if uses[&to] > 1 || [from, to].iter().any(|&page| page < 0 || page as usize >= call.pages()) {
            return Err(bad_pair(index, format!("{from} to {to} of {} pages", call.pages())));
        }
    }
    Ok(pairs.into_iter().map(|(_, pair)| pair.map(|page| page as usize)).collect())
}

/// # Safety
/// The call's cache is host memory that has both pages.
unsafe fn copy_page(call: &CopyPagesCall, from: usize, to: usize) {
    let CopyPagesCall { extents, strides, unit_bytes, page_stride, .. } = *call;
    let is_contiguous = strides[2] == unit_bytes;
    let runs = if is_contiguous { 1 } else { extents[2] };
    let run_bytes = if is_contiguous { extents[2] * unit_bytes } else { unit_bytes };
    let cache = call.cache.as_ptr().cast::<u8>().cast_mut();
    for line in 0..extents[0] * extents[1] {
        for run in 0..runs {
            let offset = line / extents[1] * strides[0] + line % extents[1] * strides[1] + run * strides[2];
            let in_page = |page: usize| cache.wrapping_add(page * page_stride + offset);
            // SAFETY: the caller's promise, and the cache is borrowed for writing.
            unsafe { std::ptr::copy(in_page(from), in_page(to), run_bytes) };
        }
    }
}
