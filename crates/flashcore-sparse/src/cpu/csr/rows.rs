//! SpMM's inner loops. A row's sums stay in registers while each of its values scales a line.

use std::hint::select_unpredictable;
use std::marker::PhantomData;

use flashcore_runtime::cpu::{CACHE_LINE, MAX_LANES, Simd, Stored, WithSimd, mul_add, prefetch_near, sum_each};
use flashcore_runtime::{Float, bf16, with_stored};

use super::dense::Lines;

/// The most vectors of sums in a row.
pub(super) const ROW_VECTORS: usize = 8;
/// The most entries ahead that a line is prefetched.
const LOOKAHEAD: usize = 32;
/// The places that [`Rows`] reads past its values' own: those ahead of each of four chains.
pub(super) const PLACE_PADDING: usize = LOOKAHEAD + 4;
/// The vectors of a single column's products that are added up whatever the row's length.
const UNCONDITIONAL_VECTORS: usize = 2;
/// What [`Dots`] reads past its products.
pub(super) const PRODUCT_PADDING: usize = UNCONDITIONAL_VECTORS * MAX_LANES;

/// A line and a value for the terms past a row's end.
static ZEROS: [f32; ROW_VECTORS * MAX_LANES] = [0.0; _];

/// Adds some terms of some rows to `sums`, which has `columns` for each row.
///
/// `places` has [`PLACE_PADDING`] more than `values`. The line at each value's place has `columns`, which fit
/// [`ROW_VECTORS`] vectors, and are not f16 if they do not fill one.
pub(super) struct Rows<'a> {
    /// Where each row ends among all of the matrix's values, and the number of the first value that is given.
    pub ends: &'a [u32],
    pub first: usize,
    pub values: &'a [f32],
    pub places: &'a [u32],
    pub lines: Lines,
    /// Whether the lines are unlikely to be in L2.
    pub prefetches: bool,
    pub columns: usize,
    pub sums: &'a mut [f32],
}

/// Some neighbouring columns that are worked on at once.
trait Lanes<S: Simd> {
    type Stored;
    type Values: Copy;

    /// # Safety
    /// `first` reaches that many columns.
    unsafe fn load(first: *const Self::Stored) -> Self::Values;

    fn add(simd: S, factor: f32, values: Self::Values, sums: Self::Values) -> Self::Values;
}

/// A whole vector.
struct Wide<T>(PhantomData<T>);

/// Fewer columns than a vector, which the compiler puts in a shorter one. A mask would still touch the next cache line.
struct Narrow<T, const COUNT: usize>(PhantomData<T>);

impl<S: Simd, T: Stored> Lanes<S> for Wide<T> {
    type Stored = T;
    type Values = S::f32s;

    #[inline(always)]
    unsafe fn load(first: *const T) -> S::f32s {
        // SAFETY: the caller's promise.
        unsafe { T::load::<S>(first) }
    }

    #[inline(always)]
    fn add(simd: S, factor: f32, values: S::f32s, sums: S::f32s) -> S::f32s {
        mul_add(simd, simd.splat_f32s(factor), values, sums)
    }
}

impl<S: Simd, T: Stored, const COUNT: usize> Lanes<S> for Narrow<T, COUNT> {
    type Stored = T;
    type Values = [f32; COUNT];

    #[inline(always)]
    unsafe fn load(first: *const T) -> [f32; COUNT] {
        // SAFETY: the caller's promise.
        let stored = unsafe { first.cast::<[T; COUNT]>().read_unaligned() };
        let mut values = [0.0; COUNT];
        for lane in 0..COUNT {
            values[lane] = stored[lane].widen();
        }
        values
    }

    #[inline(always)]
    fn add(_: S, factor: f32, values: [f32; COUNT], mut sums: [f32; COUNT]) -> [f32; COUNT] {
        for lane in 0..COUNT {
            sums[lane] += factor * values[lane];
        }
        sums
    }
}

impl WithSimd for Rows<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        if self.columns >= S::F32_LANES {
            return with_stored!(self.lines.float, T => match self.columns.div_ceil(S::F32_LANES) {
                1 => self.all::<S, Wide<T>, 1, 4>(simd),
                2 => self.all::<S, Wide<T>, 2, 2>(simd),
                3 => self.all::<S, Wide<T>, 3, 2>(simd),
                4 => self.all::<S, Wide<T>, 4, 1>(simd),
                5 | 6 => self.all::<S, Wide<T>, 6, 1>(simd),
                _ => self.all::<S, Wide<T>, ROW_VECTORS, 1>(simd),
            });
        }
        if self.lines.float == Float::BF16 { self.narrow::<S, bf16>(simd) } else { self.narrow::<S, f32>(simd) }
    }
}

impl Rows<'_> {
    #[inline(always)]
    fn narrow<S: Simd, T: Stored>(self, simd: S) {
        match self.columns {
            2 => self.all::<S, Narrow<T, 2>, 1, 4>(simd),
            3 => self.all::<S, Narrow<T, 2>, 2, 2>(simd),
            4 => self.all::<S, Narrow<T, 4>, 1, 4>(simd),
            5..8 => self.all::<S, Narrow<T, 4>, 2, 2>(simd),
            8 => self.all::<S, Narrow<T, 8>, 1, 4>(simd),
            _ => self.all::<S, Narrow<T, 8>, 2, 2>(simd),
        }
    }

    /// A row's columns are `PARTS` runs, of which the last move back to end with the row. Each has `CHAINS` sums, to
    /// hide their latency.
    #[inline(always)]
    fn all<S: Simd, L: Lanes<S>, const PARTS: usize, const CHAINS: usize>(self, simd: S) {
        let lanes = size_of::<L::Values>() / size_of::<f32>();
        let mut offsets = [0; PARTS];
        for (part, offset) in offsets.iter_mut().enumerate().skip(1) {
            *offset = (part * lanes).min(self.columns - lanes);
        }
        let cache_lines = (PARTS * lanes * size_of::<L::Stored>()).div_ceil(CACHE_LINE);
        let lookahead = (LOOKAHEAD / cache_lines).max(LOOKAHEAD / 4);
        let count = self.values.len();
        assert!(self.places.len() >= count + PLACE_PADDING && self.columns >= lanes);
        let values = self.values.as_ptr();
        let first_line = self.lines.address as *const u8;
        let mut term = 0;
        for (&end, totals) in self.ends.iter().zip(self.sums.chunks_exact_mut(self.columns)) {
            let end = (end as usize).saturating_sub(self.first).clamp(term, count);
            let totals = totals.as_mut_ptr();
            // SAFETY: the type's invariant. Only terms below `count` are read, each run ends within its row, and zero
            // bits are zeros.
            unsafe {
                let line_of =
                    |term: usize| first_line.wrapping_add(*self.places.get_unchecked(term) as usize * self.lines.pitch);
                let mut sums: [[L::Values; PARTS]; CHAINS] = std::mem::zeroed();
                macro_rules! add {
                    ($term:expr, $value:expr, $line:expr, $sums:expr) => {
                        if self.prefetches {
                            let later = line_of($term + lookahead);
                            for at in 0..cache_lines {
                                prefetch_near(later.wrapping_add(at * CACHE_LINE));
                            }
                        }
                        let line = $line.cast::<L::Stored>();
                        for part in 0..PARTS {
                            $sums[part] = L::add(simd, *$value, L::load(line.add(offsets[part])), $sums[part]);
                        }
                    };
                }
                while term + CHAINS <= end {
                    for (chain, sums) in sums.iter_mut().enumerate() {
                        add!(term + chain, values.add(term + chain), line_of(term + chain), sums);
                    }
                    term += CHAINS;
                }
                // The rest takes no branch, which would mostly be mispredicted.
                for (chain, sums) in sums.iter_mut().enumerate().take(CHAINS - 1) {
                    let is_term = term + chain < end;
                    let value = select_unpredictable(is_term, values.wrapping_add(term + chain), ZEROS.as_ptr());
                    let line = select_unpredictable(is_term, line_of(term + chain), ZEROS.as_ptr().cast());
                    add!(term + chain, value, line, sums);
                }
                term = end;
                // Runs may overlap, so all are read before any is written.
                let mut finished = sums[0];
                for part in 0..PARTS {
                    for sums in &sums[1..] {
                        finished[part] = L::add(simd, 1.0, sums[part], finished[part]);
                    }
                    let before = totals.add(offsets[part]).cast::<L::Values>().read_unaligned();
                    finished[part] = L::add(simd, 1.0, finished[part], before);
                }
                for part in 0..PARTS {
                    totals.add(offsets[part]).cast::<L::Values>().write_unaligned(finished[part]);
                }
            }
        }
    }
}

/// [`Rows`] for a single column of f32 (SpMV). It forms all products first, so that no row's end holds up the loads.
pub(super) struct Dots<'a> {
    pub rows: Rows<'a>,
    /// Room for each value and [`PRODUCT_PADDING`] more.
    pub products: &'a mut [f32],
    /// The address of the indices that will be read next, and the size of each.
    pub upcoming: (*const u8, usize),
}

impl WithSimd for Dots<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        const RUN: usize = CACHE_LINE / size_of::<f32>();
        const LANE_NUMBERS: [u32; PRODUCT_PADDING] = {
            let mut numbers = [0; _];
            let mut lane = 0;
            while lane < PRODUCT_PADDING {
                numbers[lane] = lane as u32;
                lane += 1;
            }
            numbers
        };
        let Self { rows: Rows { ends, first, values, places, lines, sums, .. }, products, upcoming } = self;
        let count = values.len();
        let products = &mut products[..count + PRODUCT_PADDING];
        let column = lines.address as *const u32;
        // SAFETY: the invariant of `Rows`, with lines that follow one another. A plain read would become a gather
        // instruction, which takes twice as long.
        let read = |place: u32| unsafe { column.add(place as usize).read_volatile() };
        let (met, last_met) = bytemuck::cast_slice_mut::<_, u32>(&mut products[..count]).as_chunks_mut::<RUN>();
        let (runs, last_places) = places[..count].as_chunks::<RUN>();
        for (at, (met, places)) in met.iter_mut().zip(runs).enumerate() {
            prefetch_near(values[at * RUN..].as_ptr().cast());
            let later = upcoming.0.wrapping_add(at * RUN * upcoming.1);
            prefetch_near(later);
            prefetch_near(later.wrapping_add(CACHE_LINE));
            for (met, &place) in met.iter_mut().zip(places) {
                // SAFETY: it is a live reference. The compiler would otherwise build vectors a lane at a time.
                unsafe { std::ptr::write_volatile(met, read(place)) };
            }
        }
        for (met, &place) in last_met.iter_mut().zip(last_places) {
            *met = read(place);
        }
        for (product, value) in products.iter_mut().zip(values) {
            *product *= value;
        }

        let zero = simd.splat_f32s(0.0);
        let lane_numbers = S::as_simd_u32s(&const { LANE_NUMBERS }).0;
        let span = UNCONDITIONAL_VECTORS * S::F32_LANES;
        let mut term = 0;
        for (ends, sums) in ends.chunks(8).zip(sums.chunks_mut(8)) {
            let mut vectors = [zero; 8];
            for (&end, vector) in ends.iter().zip(&mut vectors) {
                let end = (end as usize).saturating_sub(first).clamp(term, count);
                let mut parts = [zero; UNCONDITIONAL_VECTORS];
                loop {
                    let left = simd.splat_u32s((end - term) as u32);
                    for (at, part) in parts.iter_mut().enumerate() {
                        // SAFETY: `term` is at most `count`, and the padding has these vectors.
                        let terms = unsafe { f32::load::<S>(products.as_ptr().add(term + at * S::F32_LANES)) };
                        let own = simd.select_f32s(simd.less_than_u32s(lane_numbers[at], left), terms, zero);
                        *part = simd.add_f32s(*part, own);
                    }
                    term += span;
                    if term >= end {
                        break;
                    }
                }
                term = end;
                *vector = simd.add_f32s(parts[0], parts[1]);
            }
            let totals = sum_each(simd, vectors);
            match (sums.first_chunk_mut::<8>(), ends.len()) {
                (Some(sums), 8) => sums.iter_mut().zip(totals).for_each(|(sum, total)| *sum += total),
                _ => sums.iter_mut().zip(&totals[..ends.len()]).for_each(|(sum, total)| *sum += total),
            }
        }
    }
}
