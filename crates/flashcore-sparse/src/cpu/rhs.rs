//! Packs the right factor into the RHS panels that the inner loops read. Each is a few vectors wide, and has a line for
//! each k step.

use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering};

use bytemuck::cast_slice_mut;
use flashcore_runtime::cpu::{
    CACHE_LINE, HostArray, Isa, MAX_LANES, Packing, Scratch, Simd, Stored, WithSimd, pair_exact, prefetch_near,
    transpose,
};
use flashcore_runtime::{Result, with_stored};

use super::lhs::read_run;
use super::work::{Threads, Work, runs};
use crate::definition::offset;
use crate::schedule::Indices;

/// The f32 values of the panels that are packed at once, which the last-level cache should hold.
const BAND_FLOATS: usize = 4 << 20;
/// The most lines of a panel that are filled at once.
const RUN: usize = 64;
/// The columns that are transposed at once.
const TURNED: usize = 8;
/// How many terms ahead a factor with adjacent columns is prefetched. Each may lie in a page of its own.
const TERMS_AHEAD: usize = 16;
/// Panels start on a cache line.
const LINE_FLOATS: usize = 16;

/// What a panel's lines come from. A panel is a list of strips, which all have as many lines.
#[derive(Clone, Copy, PartialEq)]
enum Strips {
    /// One, with all of a dense factor's k.
    Whole,
    /// One for each step, with the part of k that it meets. Time then follows a wide matrix's blocks, not its width.
    Steps,
    /// One for each column of sampled blocks.
    Samples,
    /// One for each stored block.
    Blocks,
}

/// The part of the right factor that a strip holds.
struct Strip {
    plane: usize,
    columns: Range<usize>,
    terms: Range<usize>,
}

#[derive(Clone, Copy)]
pub(super) struct Panels {
    packing: Packing,
    /// The columns of a panel.
    pub width: usize,
    strips: Strips,
    strip_count: usize,
    strip_lines: usize,
    /// The lines of a step.
    pub place_lines: usize,
    /// The neighbouring terms that are put in one lane of successive vectors, and the lanes of those.
    interleave: [usize; 2],
}

impl Panels {
    pub fn new(work: &Work, packing: Packing, width: usize) -> Self {
        let product = &work.operands.product;
        let [left, right] = product.sides;
        let place_lines = packing.packed_len(product.depth);
        let places = product.inner.div_ceil(product.depth.max(1));
        let (strips, strip_count) = if right.blocked {
            (Strips::Blocks, work.operands.factors[1].shape()[1])
        } else if product.sampled {
            (Strips::Samples, right.outer.div_ceil(right.extent))
        } else if left.blocked && work.schedule.step_count() < places {
            (Strips::Steps, work.schedule.step_count())
        } else {
            (Strips::Whole, 1)
        };
        let strip_lines = if strips == Strips::Whole { places * place_lines } else { place_lines };
        Self { packing, width, strips, strip_count, strip_lines, place_lines, interleave: [1, 1] }
    }

    /// For single columns that meet codes with this [interleave](super::codes::Code::INTERLEAVE). They are padded with
    /// zeros to whole chunks.
    pub fn interleaved(self, terms: usize, lanes: usize) -> Self {
        if terms == 1 {
            return self;
        }
        let strip_lines = self.strip_lines.next_multiple_of(self.packing.packed_len(terms * lanes));
        Self { strip_lines, interleave: [terms, lanes], ..self }
    }

    pub fn lines(&self) -> usize {
        self.strip_count * self.strip_lines
    }

    /// Whether its lines are in the order of k, and so of each job's steps.
    pub fn follow_k(&self) -> bool {
        self.strips == Strips::Whole
    }

    /// For each step, which run of [`Self::place_lines`] lines it meets.
    pub fn places<'a>(&self, work: &'a Work) -> Indices<'a> {
        if self.strips == Strips::Steps { Indices::counting_from(0) } else { work.schedule.steps()[1] }
    }

    /// The distance between panels. It is an odd number of cache lines, so that they do not share sets of L1.
    fn pitch(&self) -> usize {
        ((self.lines() * self.width).div_ceil(LINE_FLOATS) | 1) * LINE_FLOATS
    }

    fn strip(&self, work: &Work, at: usize) -> Strip {
        let product = &work.operands.product;
        let right = product.sides[1];
        let whole = Strip { plane: 0, columns: 0..right.outer, terms: 0..product.inner };
        match self.strips {
            Strips::Whole => whole,
            Strips::Steps => {
                let first = work.schedule.steps()[1].get(at) * product.depth;
                Strip { terms: first..product.inner.min(first + product.depth), ..whole }
            }
            Strips::Samples => Strip { columns: at * right.extent..right.outer.min((at + 1) * right.extent), ..whole },
            Strips::Blocks => Strip { plane: at, columns: 0..right.extent, terms: 0..product.depth },
        }
    }

    /// The panels that all of the factor's columns fill.
    pub fn count(&self, work: &Work) -> usize {
        work.operands.product.sides[1].extent.div_ceil(self.width)
    }

    /// Packs one batch's panels a band at a time, and gives each band to `multiply`. A band has a multiple of
    /// `together` panels, unless it is the last.
    ///
    /// # Safety
    /// The operands are host memory, and have this batch. The packing suits them.
    pub unsafe fn for_each_band(
        &self,
        on: (Isa, Threads),
        work: &Work,
        batch: usize,
        together: usize,
        multiply: impl Fn(&Band),
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.for_each_band_in(0..self.count(work), on, work, batch, together, multiply) }
    }

    /// As [`Self::for_each_band`], of some of the panels.
    ///
    /// # Safety
    /// As for that.
    pub unsafe fn for_each_band_in(
        &self,
        all: Range<usize>,
        (isa, threads): (Isa, Threads),
        work: &Work,
        batch: usize,
        together: usize,
        multiply: impl Fn(&Band),
    ) -> Result<()> {
        let count = all.len();
        let pitch = self.pitch();
        let bands = count.div_ceil((BAND_FLOATS / pitch).max(together));
        let band_panels = count.div_ceil(bands).next_multiple_of(together).min(count);
        // The block GEMV loads a whole vector from the last line on.
        let floats = band_panels * pitch + LINE_FLOATS;
        let mut scratch = Scratch::try_new(floats * size_of::<f32>())?;
        let memory = scratch.arena().take::<f32>(floats);
        for panels in runs(all, band_panels) {
            let address = memory.as_mut_ptr() as usize;
            // Packing a vector takes about as long as this many multiply-adds.
            const PACKING_STEPS: usize = 8;
            let tasks = threads.tasks_for(PACKING_STEPS * panels.len() * pitch / isa.lanes());
            let chunk_lines = self.packing.packed_len(self.interleave[0] * self.interleave[1]);
            let task_lines = self.lines().div_ceil(tasks).max(1).next_multiple_of(chunk_lines.max(TURNED));
            // Positive numbers are in the order of their bits.
            let bits = [f32::MAX, 0.0].map(|magnitude| AtomicU32::new(magnitude.to_bits()));
            threads.for_each(self.lines().div_ceil(task_lines), |task| {
                let lines = task * task_lines..self.lines().min((task + 1) * task_lines);
                let [least, largest] =
                    isa.run(PackRhs { layout: self, work, batch, panels: panels.clone(), lines, address });
                bits[0].fetch_min(least.to_bits(), Ordering::Relaxed);
                bits[1].fetch_max(largest.to_bits(), Ordering::Relaxed);
            });
            let [least_magnitude, largest_magnitude] = bits.map(|bits| f32::from_bits(bits.into_inner()));
            multiply(&Band { largest_magnitude, values: memory, pitch, width: self.width, panels, least_magnitude });
        }
        Ok(())
    }
}

/// Puts each chunk of a column in the order of [`Code::load_part`](super::codes::Code::load_part).
fn interleave<T: Copy + Default, const PER_LANE: usize>(column: &mut [T], [terms, lanes]: [usize; 2]) {
    const MOST_TERMS: usize = 8 * MAX_LANES;
    let parts = terms / PER_LANE;
    let mut in_order = [T::default(); MOST_TERMS];
    for chunk in column.chunks_exact_mut(terms * lanes) {
        in_order[..chunk.len()].copy_from_slice(chunk);
        for (part, vector) in chunk.as_chunks_mut::<PER_LANE>().0.chunks_exact_mut(lanes).enumerate() {
            for (lane, own) in vector.iter_mut().zip(in_order.chunks_exact(terms)) {
                *lane = std::array::from_fn(|term| own[part + term * parts]);
            }
        }
    }
}

/// Some neighbouring panels, packed.
#[derive(Clone)]
pub(super) struct Band<'a> {
    values: &'a [f32],
    /// The distance between panels.
    pub pitch: usize,
    pub width: usize,
    /// Which of all the panels they are.
    pub panels: Range<usize>,
    /// As [`Packing::least_magnitude`].
    pub least_magnitude: f32,
    /// No magnitude is larger. It is found only for single columns of pairs.
    pub largest_magnitude: f32,
}

impl Band<'_> {
    /// Counting from its first.
    #[inline(always)]
    pub fn panel(&self, at: usize) -> &[f32] {
        &self.values[at * self.pitch..]
    }

    /// At most `count` of its panels, after the first `skipped`.
    pub fn part(&self, skipped: usize, count: usize) -> Self {
        let first = self.panels.start + skipped;
        Self {
            values: &self.values[skipped * self.pitch..],
            panels: first..self.panels.end.min(first + count),
            ..*self
        }
    }
}

/// Fills some lines of each of a band's panels, and returns their magnitudes as a [`Band`] has them, least first.
///
/// The operands are host memory. `address` has room for the band, and no other thread has these lines of it.
/// They are whole chunks of an interleave.
struct PackRhs<'a> {
    layout: &'a Panels,
    work: &'a Work<'a>,
    batch: usize,
    panels: Range<usize>,
    lines: Range<usize>,
    address: usize,
}

impl WithSimd for PackRhs<'_> {
    type Output = [f32; 2];

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) -> [f32; 2] {
        let Panels { packing, width, strip_lines, .. } = *self.layout;
        let pitch = self.layout.pitch();
        let turned = &mut [[0.0; RUN]; TURNED];
        let mut least = f32::MAX;
        let mut line = self.lines.start;
        while line < self.lines.end {
            let strip = self.layout.strip(self.work, line / strip_lines);
            let within = line % strip_lines;
            let count = (self.lines.end - line).min(strip_lines - within).min(RUN);
            let first_term = strip.terms.end.min(strip.terms.start + within * packing.k_per_lane());
            let terms = first_term..strip.terms.end.min(first_term + count * packing.k_per_lane());
            for (at, panel) in self.panels.clone().enumerate() {
                let first_column = strip.columns.end.min(strip.columns.start + panel * width);
                let columns = first_column..strip.columns.end.min(first_column + width);
                // SAFETY: the type's invariant, and these columns and terms are inside the factor.
                unsafe {
                    let first = (self.address as *mut f32).add(at * pitch + line * width);
                    let into = std::slice::from_raw_parts_mut(first, count * width);
                    // Lines past the matrix meet a block's padding, and stale columns could be slow to multiply.
                    if columns.len() < width || packing.packed_len(terms.len()) < count {
                        into.fill(0.0);
                    }
                    self.copy(simd, &Strip { plane: strip.plane, columns, terms: terms.clone() }, into, turned);
                    least = least.min(packing.least_magnitude(into));
                }
            }
            line += count;
        }
        [least, if width == 1 { self.finish_columns() } else { f32::INFINITY }]
    }
}

impl PackRhs<'_> {
    /// Interleaves its lines of single columns, and returns a bound on their magnitudes.
    #[inline(always)]
    fn finish_columns(&self) -> f32 {
        let Panels { packing, interleave: order, .. } = *self.layout;
        let mut largest = if packing == Packing::Bf16Pairs { 0.0 } else { f32::INFINITY };
        for at in 0..self.panels.len() {
            // SAFETY: the type's invariant.
            let lines = unsafe {
                let first = (self.address as *mut f32).add(at * self.layout.pitch() + self.lines.start);
                std::slice::from_raw_parts_mut(first, self.lines.len())
            };
            match packing {
                Packing::F32 if order[0] > 1 => interleave::<u32, 1>(cast_slice_mut(lines), order),
                Packing::F32 => {}
                Packing::Bf16Pairs => {
                    if order[0] > 1 {
                        interleave::<u16, 2>(cast_slice_mut(lines), order);
                    }
                    // A NaN counts as infinite.
                    largest = largest.max(packing.largest_magnitude(lines).min(f32::INFINITY));
                }
            }
        }
        largest
    }

    /// # Safety
    /// The part lies inside the factor.
    #[inline(always)]
    unsafe fn copy<S: Simd>(&self, simd: S, part: &Strip, into: &mut [f32], turned: &mut [[f32; RUN]; TURNED]) {
        let Panels { packing, width, .. } = *self.layout;
        let float = self.work.operands.product.float;
        let view = &self.work.operands.factors[1];
        let column_stride = view.strides()[2];
        let term_stride = view.strides()[3];
        let terms = part.terms.len();
        let corner = offset(view, [self.batch, part.plane, 0, part.terms.start]);
        let array = HostArray::of(view);
        let address = |offset: usize| view.as_ptr().cast::<u8>().wrapping_add(offset * float.size());
        if terms == 0 || part.columns.is_empty() {
            return;
        }
        // SAFETY: the caller's promise, and the work's lines were checked.
        unsafe {
            if column_stride == 1 && width > 1 && self.work.gather.is_none() {
                let mut done = 0;
                if part.columns.len() >= S::F32_LANES {
                    done = terms / packing.k_per_lane();
                    let first = address(corner + part.columns.start);
                    let size = [done, part.columns.len()];
                    with_stored!(float, T => copy_lines::<S, T>(simd, packing, size, (first.cast(), term_stride), (into, width)));
                }
                for (at, line) in into.chunks_exact_mut(width).take(packing.packed_len(terms)).enumerate().skip(done) {
                    let term = at * packing.k_per_lane();
                    let first = corner + term * term_stride + part.columns.start;
                    let line = &mut line[..part.columns.len()];
                    if packing == Packing::F32 {
                        read_run::<S>(packing, float, address(first), line.len(), line);
                    } else {
                        let second = (term + 1 < terms).then(|| array.skip(first + term_stride));
                        packing.read_across(array.skip(first), second, 1, line);
                    }
                }
                return;
            }
            for columns in runs(part.columns.clone(), TURNED) {
                for (column, turned) in columns.clone().zip(&mut *turned) {
                    let first = corner + self.work.right_line(column) * column_stride;
                    let packed = if width == 1 { &mut *into } else { turned };
                    if term_stride == 1 {
                        read_run::<S>(packing, float, address(first), terms, packed);
                        array.prefetch(first + terms, terms);
                    } else {
                        packing.read_along(array, first, term_stride, terms, packed);
                    }
                }
                if width > 1 {
                    let to = &mut into[columns.start - part.columns.start..];
                    transpose(
                        simd,
                        [columns.len(), packing.packed_len(terms)],
                        (turned.as_flattened(), RUN),
                        (to, width),
                    );
                }
            }
        }
    }
}

/// Packs lines from a factor with adjacent columns. Each side comes with the distance between its terms or lines.
///
/// # Safety
/// The factor has the terms of these lines and these columns, which fill a vector or more. The packing suits it.
#[inline(always)]
unsafe fn copy_lines<S: Simd, T: Stored>(
    simd: S,
    packing: Packing,
    [lines, columns]: [usize; 2],
    (first, term_stride): (*const T, usize),
    (into, width): (&mut [f32], usize),
) {
    let ahead = TERMS_AHEAD * term_stride;
    for line in 0..lines {
        let to = into[line * width..][..columns].as_mut_ptr();
        let from = first.wrapping_add(line * packing.k_per_lane() * term_stride);
        for term in 0..packing.k_per_lane() {
            let later = from.wrapping_add(ahead + term * term_stride).cast::<u8>();
            for cache_line in 0..(later.addr() % CACHE_LINE + columns * size_of::<T>()).div_ceil(CACHE_LINE) {
                prefetch_near(later.wrapping_add(cache_line * CACHE_LINE));
            }
        }
        for vector in 0..columns.div_ceil(S::F32_LANES) {
            // The last one moves back to end with the line.
            let at = (vector * S::F32_LANES).min(columns - S::F32_LANES);
            // SAFETY: the caller's promise, and the vector ends within the columns.
            unsafe {
                let mut values = T::load::<S>(from.add(at));
                if packing == Packing::Bf16Pairs {
                    values = pair_exact(simd, values, T::load::<S>(from.add(term_stride + at)));
                }
                f32::store(simd, to.add(at), values);
            }
        }
    }
}
