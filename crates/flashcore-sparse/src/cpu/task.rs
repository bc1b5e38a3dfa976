//! One thread's share of a product: it cuts its pieces into LHS panels, sums them a stack at a time, and stores each stack.

use std::ops::Range;

use flashcore_runtime::View;
use flashcore_runtime::cpu::{MAX_LANES, Scratch};

use super::block_gemv::{BlockGemv, ContiguousBlocks};
use super::blocking::Blocking;
use super::epilogue::{Buffers, Store, Sums};
use super::gemm::{Gemm, Segment};
use super::gemv::Gemv;
use super::lhs::{LhsPanel, PackLhs, Prefetch};
use super::method::{Method, Settings};
use super::rhs::Band;
use super::work::{Work, runs};
use crate::definition::offset;
use crate::schedule::Job;

/// Keeps lines of sums on cache lines, and out of each other's sets.
const PADDING: usize = 16;

pub(super) struct Task<'a> {
    pub settings: Settings,
    pub work: &'a Work<'a>,
    pub blocking: &'a Blocking,
    pub batch: usize,
    pub band: &'a Band<'a>,
}

/// Some rows of one job, and those of the task's columns that the job has.
struct Piece {
    job: Job,
    rows: Range<usize>,
    columns: usize,
}

/// An LHS panel, and where its sums go.
struct Placed<'a> {
    lhs: LhsPanel<'a>,
    first_row: usize,
    columns: usize,
}

/// The working memory for one LHS panel.
struct Room<'a> {
    /// For an LHS panel that cannot be read where it lies.
    packed: &'a mut [f32],
    /// The corner and the size of the LHS panel of one step that `packed values` holds.
    holds: Option<(*const u8, [usize; 2])>,
    segments: &'a mut [Segment],
}

impl<'a> Task<'a> {
    /// # Safety
    /// The operands are host memory, and the band holds this batch of them. No other thread has this part of the
    /// output.
    pub unsafe fn run(&self, pieces: Range<usize>) {
        let Blocking { stack_pieces, piece_rows, lhs_steps, lhs_terms, .. } = *self.blocking;
        let stack_floats = self.pitch() * if self.is_gemv() { self.columns() } else { stack_pieces * piece_rows };
        let gated_floats = if self.work.gated.is_some() { stack_floats } else { 0 };
        let lhs_floats = piece_rows * lhs_steps * lhs_terms;
        let segments = Segment::room_for(lhs_steps, lhs_terms);
        let floats = stack_floats + gated_floats + lhs_floats;
        let mut scratch = Scratch::new(size_of::<f32>() * floats + size_of::<Segment>() * segments + Buffers::BYTES);
        let mut arena = scratch.arena();
        let sums = arena.take::<f32>(stack_floats);
        let gated_sums = arena.take::<f32>(gated_floats);
        let mut room = Room { packed: arena.take(lhs_floats), holds: None, segments: arena.take(segments) };
        let mut buffers = Buffers::new(&mut arena);
        let contiguous_blocks = self.contiguous_blocks();
        for stack in runs(pieces, stack_pieces) {
            // SAFETY: the caller's promise. The block GEMV has a piece for each job.
            unsafe {
                if let Some(blocks) = contiguous_blocks {
                    let jobs = stack.clone();
                    self.settings.isa.run(BlockGemv { blocks, jobs, band: self.band, sums, pitch: self.pitch() });
                } else {
                    self.add_up(&self.work.operands.factors[0], stack.clone(), sums, &mut room);
                }
                if let Some(gated) = &self.work.gated {
                    self.add_up(&gated.factors[0], stack.clone(), gated_sums, &mut room);
                }
                self.store(stack, [sums, gated_sums], &mut buffers);
            }
        }
    }

    fn contiguous_blocks(&self) -> Option<ContiguousBlocks<'a>> {
        if self.settings.method != Method::BlockGemv {
            return None;
        }
        ContiguousBlocks::of(self.work, self.batch, self.blocking.panels.places(self.work).listed)
    }

    fn is_gemv(&self) -> bool {
        self.settings.method.is_gemv()
    }

    fn first_column(&self) -> usize {
        self.band.panels.start * self.band.width
    }

    fn columns(&self) -> usize {
        self.band.panels.len() * self.band.width
    }

    /// The distance between lines of sums, which are columns for a GEMV, and else rows.
    fn pitch(&self) -> usize {
        // The block GEMV stores a whole vector from the last row on.
        let column = self.blocking.stack_pieces * self.blocking.piece_rows + MAX_LANES;
        let line = if self.is_gemv() { column } else { self.columns() };
        (line.div_ceil(PADDING) | 1) * PADDING
    }

    /// The distances between the sums of neighbouring rows, and of neighbouring columns.
    fn strides(&self) -> [usize; 2] {
        if self.is_gemv() { [1, self.pitch()] } else { [self.pitch(), 1] }
    }

    #[inline]
    fn piece(&self, index: usize) -> Piece {
        let Blocking { job_pieces, piece_rows, .. } = *self.blocking;
        let job = self.work.schedule.job(index / job_pieces);
        let [rows, columns] = self.work.size_of(&job);
        let first = rows.min(index % job_pieces * piece_rows);
        let columns = columns.saturating_sub(self.first_column()).min(self.columns());
        Piece { job, rows: first..rows.min(first + piece_rows), columns }
    }

    /// Sets `sums` to the products of a stack's rows of `left`.
    ///
    /// # Safety
    /// As for [`Self::run`], and `left` has the shape of the left factor.
    unsafe fn add_up(&self, left: &View, stack: Range<usize>, sums: &mut [f32], room: &mut Room) {
        sums.fill(0.0);
        let [row_stride, _] = self.strides();
        // SAFETY: the caller's promise, and each LHS panel lies within `left`.
        let mut multiply = |placed: &Placed, next: Option<&LhsPanel>| unsafe {
            self.multiply(placed, Prefetch::of(next), &mut sums[placed.first_row * row_stride..], room);
        };
        // Each LHS panel waits until the next is known, so that it can fetch that.
        let mut waiting: Option<Placed> = None;
        for chunk in runs(0..self.work.operands.product.inner, self.blocking.chunk_terms) {
            let mut first_row = 0;
            for piece in stack.clone().map(|index| self.piece(index)) {
                self.for_each_lhs_panel(left, &piece, chunk.clone(), |lhs| {
                    if let Some(placed) = &waiting {
                        multiply(placed, Some(&lhs));
                    }
                    waiting = Some(Placed { lhs, first_row, columns: piece.columns });
                });
                first_row += piece.rows.len();
            }
        }
        if let Some(placed) = &waiting {
            multiply(placed, None);
        }
    }

    /// The steps of a job that start in a chunk.
    fn steps_in(&self, job: &Job, chunk: &Range<usize>) -> Range<usize> {
        let product = &self.work.operands.product;
        match self.work.schedule.steps()[1].listed {
            Some(places) if chunk.len() < product.inner => {
                let places = &places[job.steps.clone()];
                let before = |term: usize| places.partition_point(|&place| place as usize * product.depth < term);
                job.steps.start + before(chunk.start)..job.steps.start + before(chunk.end)
            }
            _ => job.steps.clone(),
        }
    }

    #[inline]
    fn for_each_lhs_panel(&self, left: &View, piece: &Piece, chunk: Range<usize>, mut visit: impl FnMut(LhsPanel<'a>)) {
        if piece.rows.is_empty() || piece.columns == 0 {
            return;
        }
        let product = &self.work.operands.product;
        let Blocking { panels, lhs_steps, lhs_terms, .. } = self.blocking;
        let steps = self.steps_in(&piece.job, &chunk);
        let mut terms = 0..product.depth;
        let mut row = piece.rows.start;
        let mut first_line = 0;
        if !product.has_steps() {
            terms = chunk;
            row += piece.job.place[0] * product.sides[0].extent;
            first_line = piece.job.place[1] * panels.place_lines;
        }
        let size = product.float.size();
        let [block_bytes, row_bytes, term_bytes] = [1, 2, 3].map(|axis| left.strides()[axis] * size);
        let blocks = self.work.schedule.steps()[0];
        let places = panels.places(self.work);
        for steps in runs(steps, *lhs_steps) {
            for terms in runs(terms.clone(), *lhs_terms) {
                let corner = offset(left, [self.batch, 0, row, terms.start]);
                visit(LhsPanel {
                    float: product.float,
                    first: left.as_ptr().cast::<u8>().wrapping_add(corner * size),
                    blocks: blocks.skip(steps.start),
                    block_bytes,
                    row_bytes,
                    term_bytes,
                    steps: steps.len(),
                    rows: piece.rows.len(),
                    terms: terms.len(),
                    places: places.skip(steps.start),
                    first_line: first_line + self.settings.method.packing().packed_len(terms.start),
                    place_lines: panels.place_lines,
                });
            }
        }
    }

    /// # Safety
    /// The LHS panel is live host memory, and the band has its lines.
    unsafe fn multiply(&self, placed: &Placed, prefetch: Prefetch, sums: &mut [f32], room: &mut Room) {
        let Placed { lhs, columns, .. } = placed;
        let Settings { isa, method, .. } = self.settings;
        let packing = method.packing();
        let in_place = if self.is_gemv() {
            (lhs.has_adjacent_terms() || lhs.has_adjacent_rows()).then_some(*lhs)
        } else {
            lhs.as_packed(packing)
        };
        let lhs = &in_place.unwrap_or_else(|| {
            let wanted = (lhs.steps == 1).then(|| (lhs.corner(0), [lhs.rows, lhs.terms]));
            if wanted.is_none() || wanted != room.holds {
                isa.run(PackLhs { lhs, packing, buffer: room.packed });
                room.holds = wanted;
            }
            lhs.packed(packing, room.packed)
        });
        let pitch = self.pitch();
        if self.is_gemv() {
            isa.run(Gemv { lhs, band: self.band, columns: *columns, sums, pitch, prefetch });
        } else {
            isa.run(Gemm {
                lhs,
                packing,
                band: self.band,
                columns: *columns,
                sums,
                pitch,
                prefetch,
                segments: room.segments,
            });
        }
    }

    /// # Safety
    /// As for [`Self::run`].
    unsafe fn store(&self, stack: Range<usize>, sums: [&[f32]; 2], buffers: &mut Buffers) {
        let product = &self.work.operands.product;
        let strides = self.strides();
        // Elsewhere the pieces lie one below another.
        let are_scattered = product.sampled || product.sides[1].blocked;
        let mut first_row = 0;
        for pieces in runs(stack.clone(), if are_scattered { 1 } else { stack.len() }) {
            let first = self.piece(pieces.start);
            let rows: usize = pieces.map(|index| self.piece(index).rows.len()).sum();
            if rows > 0 && first.columns > 0 {
                let values = sums.map(|sums| sums.get(first_row * strides[0]..).unwrap_or_default());
                let corner = self.work.output_place(self.batch, &first.job, [first.rows.start, self.first_column()]);
                let sums = Sums { values, strides, size: [rows, first.columns] };
                self.settings.isa.run(Store { work: self.work, corner, sums, buffers });
            }
            first_row += rows;
        }
    }
}
