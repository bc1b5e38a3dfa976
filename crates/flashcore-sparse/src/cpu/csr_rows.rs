//! The inner loop for blocks of 1×1: a row's sums stay in registers while each of its values scales a line.

use flashcore_runtime::cpu::{Simd, WithSimd, mul_add};

/// The most vectors of sums in a row.
pub(super) const ROW_VECTORS: usize = 8;

/// Adds some terms of some rows to `sums`, which has `columns` for each row.
///
/// For each place, `right` reaches `columns` aligned f32 from `place · pitch` on, in at most [`ROW_VECTORS`] vectors.
pub(super) struct Rows<'a> {
    /// Where each row ends among all of the matrix's values, and the number of the first value that is given.
    pub ends: &'a [u32],
    pub first: usize,
    pub values: &'a [f32],
    pub places: &'a [u32],
    pub right: *const f32,
    pub pitch: usize,
    pub columns: usize,
    pub sums: &'a mut [f32],
}

/// Some neighbouring columns that are worked on at once.
trait Lanes<S: Simd> {
    type Values: Copy;

    fn add(simd: S, factor: f32, values: Self::Values, sums: Self::Values) -> Self::Values;
}

/// A whole vector.
struct Wide;

/// Fewer columns than a vector, which the compiler puts in a shorter one. A mask would still touch the next cache line.
struct Narrow<const COUNT: usize>;

impl<S: Simd> Lanes<S> for Wide {
    type Values = S::f32s;

    #[inline(always)]
    fn add(simd: S, factor: f32, values: S::f32s, sums: S::f32s) -> S::f32s {
        mul_add(simd, simd.splat_f32s(factor), values, sums)
    }
}

impl<S: Simd, const COUNT: usize> Lanes<S> for Narrow<COUNT> {
    type Values = [f32; COUNT];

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
            return match self.columns.div_ceil(S::F32_LANES) {
                1 => self.all::<S, Wide, 1, 4>(simd),
                2 => self.all::<S, Wide, 2, 2>(simd),
                3 => self.all::<S, Wide, 3, 2>(simd),
                4 => self.all::<S, Wide, 4, 1>(simd),
                5 | 6 => self.all::<S, Wide, 6, 1>(simd),
                _ => self.all::<S, Wide, ROW_VECTORS, 1>(simd),
            };
        }
        match self.columns {
            1 => self.all::<S, Narrow<1>, 1, 4>(simd),
            2 => self.all::<S, Narrow<2>, 1, 4>(simd),
            3 => self.all::<S, Narrow<2>, 2, 2>(simd),
            4 => self.all::<S, Narrow<4>, 1, 4>(simd),
            5..8 => self.all::<S, Narrow<4>, 2, 2>(simd),
            8 => self.all::<S, Narrow<8>, 1, 4>(simd),
            _ => self.all::<S, Narrow<8>, 2, 2>(simd),
        }
    }
}

impl Rows<'_> {
    /// A row's columns are `PARTS` runs, of which the last move back to end with the row. Each has `CHAINS` sums, to
    /// hide their latency.
    #[inline(always)]
    fn all<S: Simd, L: Lanes<S>, const PARTS: usize, const CHAINS: usize>(self, simd: S) {
        let lanes = size_of::<L::Values>() / size_of::<f32>();
        let offsets: [usize; PARTS] = std::array::from_fn(|part| (part * lanes).min(self.columns - lanes));
        let count = self.values.len().min(self.places.len());
        let mut term = 0;
        for (&end, totals) in self.ends.iter().zip(self.sums.chunks_exact_mut(self.columns)) {
            let end = (end as usize).saturating_sub(self.first).min(count);
            let totals = totals.as_mut_ptr();
            // SAFETY: the type's invariant. Each term is below `count`, each run ends within its row, and zero bits
            // are zeros.
            unsafe {
                let mut sums: [[L::Values; PARTS]; CHAINS] = std::mem::zeroed();
                macro_rules! add {
                    ($term:expr, $sums:expr) => {
                        let factor = *self.values.get_unchecked($term);
                        let line = self.right.add(*self.places.get_unchecked($term) as usize * self.pitch);
                        for part in 0..PARTS {
                            let first = line.add(offsets[part]).cast::<L::Values>();
                            // The compiler would merge single values into a gather, which takes twice as long.
                            let values = if lanes == 1 { first.read_volatile() } else { first.read_unaligned() };
                            $sums[part] = L::add(simd, factor, values, $sums[part]);
                        }
                    };
                }
                while term + CHAINS <= end {
                    for (chain, sums) in sums.iter_mut().enumerate() {
                        add!(term + chain, sums);
                    }
                    term += CHAINS;
                }
                while term < end {
                    add!(term, sums[0]);
                    term += 1;
                }
                // Runs may overlap, so all are read before any is written.
                let mut finished = offsets.map(|offset| totals.add(offset).cast::<L::Values>().read_unaligned());
                for part in 0..PARTS {
                    for sums in &sums {
                        finished[part] = L::add(simd, 1.0, sums[part], finished[part]);
                    }
                    totals.add(offsets[part]).cast::<L::Values>().write_unaligned(finished[part]);
                }
            }
        }
    }
}
