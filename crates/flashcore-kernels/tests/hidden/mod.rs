//! What the property tests put where no query may look.

use std::ops::Range;

use flashcore_kernels::{Alignment, Options};

/// The keys in the window of the query at `position`, in a sequence with these valid queries and keys.
pub fn window(options: &Options, queries: usize, keys: &Range<usize>, position: usize) -> Range<usize> {
    let shift =
        if options.alignment == Some(Alignment::BottomRight) { keys.end as isize - queries as isize } else { 0 };
    let place = position as isize + shift;
    let [before, after] = options.window;
    let after = if options.causal { Some(0) } else { after };
    let start = before.map_or(0, |before| place - before as isize);
    let end = after.map_or(isize::MAX, |after| place + after as isize + 1);
    let clamped = |key: isize| key.clamp(keys.start as isize, keys.end as isize) as usize;
    clamped(start)..clamped(end)
}

/// Fills each row of `values` that is not used with NaN or an infinity.
pub fn poison(values: &mut [f32], columns: usize, is_used: &[bool]) {
    for (row, values) in values.chunks_mut(columns).enumerate().filter(|&(row, _)| !is_used[row]) {
        values.fill([f32::NAN, f32::INFINITY, f32::NEG_INFINITY][row % 3]);
    }
}

/// An entry of a page table that is in no cache.
pub fn freed_page(slot: usize) -> i64 {
    [-1, 1 << 23][slot % 2]
}
