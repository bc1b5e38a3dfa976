//! The LHS panel: the part of the left factor that one call of an inner loop multiplies, and the prefetch of the next.

use flashcore_runtime::cpu::{CACHE_LINE, HostArray, MAX_LANES, Packing, Simd, Stored, WithSimd, load_first, prefetch};
use flashcore_runtime::{Float, f16, with_stored};

use super::scales::BlockScales;
use crate::quantization::{Axis, Codes};
use crate::schedule::Indices;

/// Terms further apart than this would crowd into a few sets of L1.
const FURTHEST_TERMS: usize = 512;
/// How far a loop that reads memory in order prefetches into L1, in bytes.
pub(super) const STREAM_LEAD: usize = 8192;
/// How far ahead listed blocks are prefetched as they are packed.
const BLOCKS_AHEAD: usize = 24;

/// How the values of an LHS panel are stored.
#[derive(Clone, Copy)]
pub(super) enum Storage<'a> {
    Float(Float),
    Quantized(Codes, &'a BlockScales),
}

impl Storage<'_> {
    /// The bytes of an element, which is one value, or a byte of codes.
    #[inline(always)]
    pub fn size(self) -> usize {
        match self {
            Self::Float(float) => float.size(),
            Self::Quantized(..) => 1,
        }
    }

    /// The axis along which two values share an element, if they do.
    #[inline(always)]
    fn paired_axis(self) -> Option<Axis> {
        match self {
            Self::Quantized(Codes::E2M1(axis), _) => Some(axis),
            Self::Float(_) | Self::Quantized(Codes::E4M3, _) => None,
        }
    }

    /// The element that holds the value at `[row, term]`.
    #[inline(always)]
    pub fn element_of(self, [row, term]: [usize; 2]) -> [usize; 2] {
        match self.paired_axis() {
            None => [row, term],
            Some(Axis::Outer) => [row / 2, term],
            Some(Axis::K) => [row, term / 2],
        }
    }
}

/// The same rows and terms of each of some steps.
#[derive(Clone, Copy)]
pub(super) struct LhsPanel<'a> {
    pub storage: Storage<'a>,
    /// Its first row and term in the whole factor, or in a stored block.
    pub origin: [usize; 2],
    /// Where the first row and term would lie in block 0.
    pub first: *const u8,
    pub blocks: Indices<'a>,
    pub block_bytes: usize,
    /// The distances between elements.
    pub row_bytes: usize,
    pub term_bytes: usize,
    pub steps: usize,
    pub rows: usize,
    pub terms: usize,
    /// A step's first term meets the line `first_line + place · place_lines` of a panel.
    pub places: Indices<'a>,
    pub first_line: usize,
    pub place_lines: usize,
}

impl<'a> LhsPanel<'a> {
    /// The address of a step's first row and term.
    #[inline(always)]
    pub fn corner(&self, step: usize) -> *const u8 {
        self.first.wrapping_add(self.blocks.get(step) * self.block_bytes)
    }

    #[inline(always)]
    pub fn line(&self, step: usize) -> usize {
        self.first_line + self.places.get(step) * self.place_lines
    }

    #[inline(always)]
    pub fn has_adjacent_terms(&self) -> bool {
        self.term_bytes == self.storage.size() || self.terms == 1
    }

    #[inline(always)]
    pub fn has_adjacent_rows(&self) -> bool {
        self.row_bytes == self.storage.size() || self.rows == 1
    }

    /// Whether its values are read a term at a time, and not a row at a time.
    #[inline(always)]
    pub fn is_column_major(&self) -> bool {
        match self.storage.paired_axis() {
            Some(axis) => axis == Axis::Outer,
            None => !self.has_adjacent_terms() && self.has_adjacent_rows(),
        }
    }

    /// Whether each step is one run of memory, row by row.
    #[inline(always)]
    fn has_dense_steps(&self) -> bool {
        self.has_adjacent_terms() && (self.row_bytes == self.terms * self.storage.size() || self.rows == 1)
    }

    /// Whether each step is one run of memory, in the order of [`Self::packed`].
    #[inline(always)]
    pub fn has_steps_in_packed_order(&self) -> bool {
        if self.is_column_major() { self.term_bytes == self.rows * self.storage.size() } else { self.has_dense_steps() }
    }

    /// Prefetches the start of a block some steps later, if its blocks are listed. Their list goes on past its steps.
    #[inline(always)]
    pub fn prefetch_listed(&self, step: usize) {
        if let Some(&block) = self.blocks.listed.and_then(|list| list.get(step + BLOCKS_AHEAD)) {
            prefetch(self.first.wrapping_add(block as usize * self.block_bytes), 1);
        }
    }

    /// As [`Packing::least_magnitude`].
    ///
    /// # Safety
    /// It is live memory that holds pairs, and its spans have no gaps.
    #[inline(always)]
    pub unsafe fn least_magnitude(&self) -> f32 {
        let mut least = f32::MAX;
        let spans = self.spans();
        for span in 0..spans.count {
            // SAFETY: the caller's promise, and packed values are aligned.
            let packed =
                unsafe { std::slice::from_raw_parts(spans.start(span).cast(), spans.bytes / size_of::<f32>()) };
            least = least.min(Packing::Bf16Pairs.least_magnitude(packed));
        }
        least
    }

    /// Itself as packed values, if it already is so packed.
    pub fn as_packed(&self, packing: Packing) -> Option<Self> {
        let Storage::Float(float) = self.storage else { return None };
        let fits = match (packing, float) {
            (Packing::F32, Float::F32) => self.term_bytes <= FURTHEST_TERMS,
            (Packing::F32, Float::F16 | Float::BF16) | (Packing::Bf16Pairs, Float::F16 | Float::F32) => false,
            (Packing::Bf16Pairs, Float::BF16) => {
                let is_aligned = (self.first.addr() | self.block_bytes | self.row_bytes).is_multiple_of(4);
                let has_no_gaps = self.has_dense_steps() || (self.steps == 1 && self.has_adjacent_terms());
                is_aligned && has_no_gaps && self.terms.is_multiple_of(2)
            }
        };
        let terms = packing.packed_len(self.terms);
        fits.then_some(Self {
            storage: Storage::Float(Float::F32),
            terms,
            term_bytes: self.term_bytes * packing.k_per_lane(),
            ..*self
        })
    }

    /// The panel once it has been packed into `buffer`. The order of rows and terms in memory is kept.
    pub fn packed(&self, packing: Packing, buffer: &[f32]) -> Self {
        let terms = packing.packed_len(self.terms);
        let [row_len, term_stride] = if self.is_column_major() { [1, self.rows] } else { [terms, 1] };
        assert!(self.steps * self.rows * terms <= buffer.len());
        Self {
            storage: Storage::Float(Float::F32),
            first: buffer.as_ptr().cast(),
            blocks: Indices::counting_from(0),
            block_bytes: 4 * self.rows * terms,
            row_bytes: 4 * row_len,
            term_bytes: 4 * term_stride,
            terms,
            ..*self
        }
    }

    /// The elements along its rows and its terms.
    #[inline(always)]
    fn elements(&self) -> [usize; 2] {
        self.storage.element_of([self.rows - 1, self.terms - 1]).map(|last| last + 1)
    }

    /// Its memory. Where a step of several has gaps, they are included.
    #[inline(always)]
    pub fn spans(&self) -> Spans<'a> {
        let size = self.storage.size();
        let [rows, terms] = self.elements();
        let step_bytes = (rows - 1) * self.row_bytes + (terms - 1) * self.term_bytes + size;
        let has_gaps = step_bytes > rows * terms * size;
        let counting = Indices::counting_from(0);
        let mut spans = Spans { first: self.corner(0), places: counting, pitch: 0, bytes: step_bytes, count: 1 };
        if self.steps > 1 && self.blocks.listed.is_none() && step_bytes == self.block_bytes {
            spans.bytes = self.steps * step_bytes;
        } else if self.steps > 1 {
            spans =
                Spans { first: self.first, places: self.blocks, pitch: self.block_bytes, count: self.steps, ..spans };
        } else if has_gaps && self.term_bytes == size {
            spans = Spans { pitch: self.row_bytes, bytes: terms * size, count: rows, ..spans };
        } else if has_gaps && self.row_bytes == size {
            spans = Spans { pitch: self.term_bytes, bytes: rows * size, count: terms, ..spans };
        }
        spans
    }
}

/// Runs of memory of one length.
#[derive(Clone, Copy)]
pub(super) struct Spans<'a> {
    first: *const u8,
    places: Indices<'a>,
    pitch: usize,
    pub bytes: usize,
    pub count: usize,
}

impl Spans<'_> {
    #[inline(always)]
    pub fn start(&self, span: usize) -> *const u8 {
        self.first.wrapping_add(self.places.get(span) * self.pitch)
    }
}

/// Brings an LHS panel into cache a few lines at a time, between the arithmetic of the one before it.
#[derive(Clone, Copy)]
pub(super) struct Prefetch<'a> {
    spans: Spans<'a>,
    next_span: usize,
    at: *const u8,
    end: *const u8,
}

impl<'a> Prefetch<'a> {
    pub fn of(lhs: Option<&LhsPanel<'a>>) -> Self {
        // Past this, most of what came would not be wanted.
        const MOST_GAPS: usize = 4;
        let null = std::ptr::null();
        let mut spans = Spans { first: null, places: Indices::counting_from(0), pitch: 0, bytes: 0, count: 0 };
        if let Some(lhs) = lhs {
            let all = lhs.spans();
            if all.count * all.bytes <= MOST_GAPS * lhs.steps * lhs.rows * lhs.terms * lhs.storage.size() {
                spans = all;
            }
        }
        Self { spans, next_span: 0, at: null, end: null }
    }

    #[inline(always)]
    pub fn starts_at(&self, address: *const u8) -> bool {
        self.spans.first == address
    }

    /// How many lines to take in each of `turns`, to take them all.
    #[inline(always)]
    pub fn lines_for_each_of(&self, turns: usize) -> usize {
        let Spans { first, pitch, bytes, count, .. } = self.spans;
        let straddles = count > 1 && !(first.addr() | pitch).is_multiple_of(CACHE_LINE);
        (count * (bytes.div_ceil(CACHE_LINE) + usize::from(straddles))).div_ceil(turns.max(1))
    }

    #[inline(always)]
    pub fn take(&mut self, lines: usize) {
        for _ in 0..lines {
            if self.at >= self.end {
                if self.next_span == self.spans.count {
                    return;
                }
                self.at = self.spans.start(self.next_span);
                self.end = self.at.wrapping_add(self.spans.bytes);
                // Steps from inside a line would stop short of the span's last one.
                self.at = self.at.wrapping_sub(self.at.addr() % CACHE_LINE);
                self.next_span += 1;
            }
            prefetch(self.at, 1);
            self.at = self.at.wrapping_add(CACHE_LINE);
        }
    }
}

/// Packs an LHS panel into a buffer, in the layout of [`LhsPanel::packed`], and overwrites up to a vector beyond it.
///
/// The LHS panel is live host memory of this type, which the packing suits.
pub(super) struct PackLhs<'a> {
    pub float: Float,
    pub lhs: &'a LhsPanel<'a>,
    pub packing: Packing,
    pub buffer: &'a mut [f32],
}

impl WithSimd for PackLhs<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self { float, lhs, packing, buffer } = self;
        if packing == Packing::F32 && lhs.has_steps_in_packed_order() {
            // SAFETY: the type's invariant.
            return with_stored!(float, T => unsafe { widen_steps::<S, T>(simd, lhs, buffer) });
        }
        let size = float.size();
        let packed = packing.packed_len(lhs.terms);
        let steps = buffer.chunks_exact_mut(lhs.rows * packed).take(lhs.steps);
        for (step, into) in steps.enumerate() {
            let corner = lhs.corner(step);
            let array = |bytes: usize| HostArray::new(corner.wrapping_add(bytes), float.dtype());
            // SAFETY: the type's invariant, and each run lies within the LHS panel.
            unsafe {
                if lhs.has_dense_steps() && lhs.terms.is_multiple_of(packing.k_per_lane()) {
                    read_run::<S>(packing, float, corner, lhs.rows * lhs.terms, into);
                } else if lhs.has_adjacent_terms() {
                    for (row, into) in into.chunks_exact_mut(packed).enumerate() {
                        read_run::<S>(packing, float, corner.add(row * lhs.row_bytes), lhs.terms, into);
                    }
                } else if lhs.has_adjacent_rows() {
                    for (at, into) in into.chunks_exact_mut(lhs.rows).enumerate() {
                        let term = at * packing.k_per_lane();
                        if packing == Packing::F32 {
                            read_run::<S>(packing, float, corner.add(term * lhs.term_bytes), lhs.rows, into);
                        } else {
                            let second = (term + 1 < lhs.terms).then(|| array((term + 1) * lhs.term_bytes));
                            packing.read_across(array(term * lhs.term_bytes), second, 1, into);
                        }
                    }
                } else {
                    for (row, into) in into.chunks_exact_mut(packed).enumerate() {
                        packing.read_along(array(row * lhs.row_bytes), 0, lhs.term_bytes / size, lhs.terms, into);
                    }
                }
            }
        }
    }
}

/// # Safety
/// The LHS panel is live host memory of this type, whose steps are in packed order. `S` comes from `Isa::run`.
#[inline(always)]
unsafe fn widen_steps<S: Simd, T: Stored>(simd: S, lhs: &LhsPanel, buffer: &mut [f32]) {
    let step_values = lhs.rows * lhs.terms;
    assert!(lhs.steps * step_values + MAX_LANES <= buffer.len());
    let is_one_run = lhs.blocks.listed.is_none() && lhs.block_bytes == step_values * size_of::<T>();
    let [count, values] = if is_one_run { [1, lhs.steps * step_values] } else { [lhs.steps, step_values] };
    let whole = values / S::F32_LANES * S::F32_LANES;
    for step in 0..count {
        lhs.prefetch_listed(step);
        let from = lhs.corner(step).cast::<T>();
        // SAFETY: the caller's promise, and the assertion.
        unsafe {
            let to = buffer.as_mut_ptr().add(step * values);
            for at in (0..values / S::F32_LANES).map(|vector| vector * S::F32_LANES) {
                f32::store(simd, to.add(at), T::load::<S>(from.add(at)));
            }
            if whole < values {
                f32::store(simd, to.add(whole), load_first::<S, T>(from.add(whole), values - whole));
            }
        }
    }
}

/// Fills the start of `into` with `terms` adjacent values, packed.
///
/// # Safety
/// They are live host memory of this type, which the packing suits, and `S` comes from `Isa::run`.
#[inline(always)]
pub(super) unsafe fn read_run<S: Simd>(
    packing: Packing,
    float: Float,
    first: *const u8,
    terms: usize,
    into: &mut [f32],
) {
    let mut done = 0;
    // SAFETY: the caller's promise.
    unsafe {
        if packing == Packing::F32 && float == Float::F16 {
            // This converts a whole vector at a time.
            for chunk in into[..terms].chunks_exact_mut(S::F32_LANES) {
                chunk.as_mut_ptr().cast::<S::f32s>().write_unaligned(f16::load::<S>(first.cast::<f16>().add(done)));
                done += S::F32_LANES;
            }
        }
        if done < terms {
            packing.read_along(HostArray::new(first, float.dtype()), done, 1, terms - done, &mut into[done..]);
        }
    }
}
