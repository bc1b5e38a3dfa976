//! One thread's share of a product: it cuts its pieces into LHS panels, and sums and stores them a stack at a time.

use std::ops::{ControlFlow, Range};

use flashcore_runtime::View;
use flashcore_runtime::cpu::{MAX_LANES, Packing, Scratch};

use super::block_gemv::{BlockGemv, ContiguousBlocks};
use super::blocking::Blocking;
use super::dequantize::{Dequantize, Scaling};
use super::epilogue::{Buffers, Store, Sums};
use super::gemm::{Gemm, Segment};
use super::gemv::Gemv;
use super::lhs::{LhsPanel, PackLhs, Prefetch, Storage};
use super::method::{Method, Settings};
use super::rhs::Band;
use super::scaled_gemv::ScaledGemv;
use super::scales::BlockScales;
use super::work::{Work, runs};
use crate::call::Operands;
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

/// The left factor of the product, or of the one that a gate multiplies.
struct Left<'a> {
    view: &'a View<'a>,
    storage: Storage<'a>,
    /// The row of the view at which the product starts.
    first_row: usize,
    global_scale: Option<f32>,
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
    /// The corner and the size of the LHS panel of one step that `packed` holds.
    holds: Option<(*const u8, [usize; 2])>,
    segments: &'a mut [Segment],
    /// Ones, unless tiles scale their sums.
    row_scales: &'a mut [f32],
}

impl<'a> Task<'a> {
    /// # Safety
    /// The operands are host memory, and the band holds this batch of them. No other thread has this part of the
    /// output.
    pub unsafe fn run(&self, pieces: Range<usize>) {
        let Blocking { stack_pieces, piece_rows, lhs_steps, lhs_terms, .. } = *self.blocking;
        let stack_floats = self.pitch() * if self.is_gemv() { self.columns() } else { stack_pieces * piece_rows };
        let gated_floats = if self.work.gated.is_some() { stack_floats } else { 0 };
        let lhs_floats = ScaledGemv::room_for(piece_rows, lhs_steps * lhs_terms);
        let segments = Segment::room_for(lhs_steps, lhs_terms);
        let floats = stack_floats + gated_floats + lhs_floats + piece_rows;
        let mut scratch = Scratch::new(size_of::<f32>() * floats + size_of::<Segment>() * segments + Buffers::BYTES);
        let mut arena = scratch.arena();
        let sums = arena.take::<f32>(stack_floats);
        let gated_sums = arena.take::<f32>(gated_floats);
        let mut room = Room {
            packed: arena.take(lhs_floats),
            holds: None,
            segments: arena.take(segments),
            row_scales: arena.take(piece_rows),
        };
        room.row_scales.fill(1.0);
        let mut buffers = Buffers::new(&mut arena);
        let contiguous_blocks = self.contiguous_blocks();
        let scales = self.work.weights.each_ref().map(|weights| Some(BlockScales::new(weights.as_ref()?, self.batch)));
        // SAFETY: the caller's promise. The block GEMV has a piece for each job.
        unsafe {
            let left = self.left(&self.work.operands, 0, &scales);
            let gated = self.work.gated.as_ref().map(|gated| self.left(gated, 1, &scales));
            for stack in runs(pieces.clone(), stack_pieces) {
                if let Some(blocks) = contiguous_blocks {
                    let jobs = stack.clone();
                    self.settings.isa.run(BlockGemv { blocks, jobs, band: self.band, sums, pitch: self.pitch() });
                } else {
                    let next_stack = if stack.end < pieces.end { self.first_panel(&left, stack.end) } else { None };
                    if let Some(gated) = &gated {
                        self.add_up(&left, stack.clone(), self.first_panel(gated, stack.start), sums, &mut room);
                        self.add_up(gated, stack.clone(), next_stack, gated_sums, &mut room);
                    } else {
                        self.add_up(&left, stack.clone(), next_stack, sums, &mut room);
                    }
                }
                self.store(stack, [sums, gated_sums], &mut buffers);
            }
        }
    }

    /// The left factor of the work's first product or its second, whose operands these are.
    ///
    /// # Safety
    /// They are host memory.
    unsafe fn left<'l>(
        &'l self,
        operands: &'l Operands,
        product: usize,
        scales: &'l [Option<BlockScales>; 2],
    ) -> Left<'l> {
        let Some((weights, scales)) = self.work.weights[product].as_ref().zip(scales[product].as_ref()) else {
            let storage = Storage::Float(operands.product.float);
            return Left { view: &operands.factors[0], storage, first_row: 0, global_scale: None };
        };
        Left {
            view: &weights.codes,
            storage: Storage::Quantized(weights.format.codes, scales),
            first_row: weights.first_row,
            // SAFETY: the caller's promise.
            global_scale: unsafe { weights.global_scale(self.batch) },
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

    /// Sets `sums` to the products of a stack's rows of `left`. Towards its end it prefetches `following`.
    ///
    /// # Safety
    /// As for [`Self::run`], and `left` has the shape of the left factor.
    unsafe fn add_up(
        &self,
        left: &Left,
        stack: Range<usize>,
        following: Option<LhsPanel>,
        sums: &mut [f32],
        room: &mut Room,
    ) {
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
                _ = self.for_each_lhs_panel(left, &piece, chunk.clone(), |lhs| {
                    if let Some(placed) = &waiting {
                        multiply(placed, Some(&lhs));
                    }
                    waiting = Some(Placed { lhs, first_row, columns: piece.columns });
                    ControlFlow::<()>::Continue(())
                });
                first_row += piece.rows.len();
            }
        }
        if let Some(placed) = &waiting {
            multiply(placed, following.as_ref());
        }
        if let Some(scale) = left.global_scale {
            sums.iter_mut().for_each(|sum| *sum *= scale);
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

    /// The first LHS panel of a stack that starts with this piece, if that has one.
    fn first_panel<'l>(&'l self, left: &Left<'l>, piece: usize) -> Option<LhsPanel<'l>> {
        let chunk = 0..self.blocking.chunk_terms.min(self.work.operands.product.inner);
        self.for_each_lhs_panel(left, &self.piece(piece), chunk, ControlFlow::Break).break_value()
    }

    #[inline]
    fn for_each_lhs_panel<'l, T>(
        &'l self,
        left: &Left<'l>,
        piece: &Piece,
        chunk: Range<usize>,
        mut visit: impl FnMut(LhsPanel<'l>) -> ControlFlow<T>,
    ) -> ControlFlow<T> {
        if piece.rows.is_empty() || piece.columns == 0 {
            return ControlFlow::Continue(());
        }
        let Left { view, storage, first_row, .. } = *left;
        let product = &self.work.operands.product;
        let Blocking { panels, lhs_steps, lhs_terms, .. } = self.blocking;
        let steps = self.steps_in(&piece.job, &chunk);
        let mut terms = 0..product.depth;
        let mut row = first_row + piece.rows.start;
        let mut first_line = 0;
        if !product.has_steps() {
            terms = chunk;
            row += piece.job.place[0] * product.sides[0].extent;
            first_line = piece.job.place[1] * panels.place_lines;
        }
        let size = storage.size();
        let [block_bytes, row_bytes, term_bytes] = [1, 2, 3].map(|axis| view.strides()[axis] * size);
        let blocks = self.work.schedule.steps()[0];
        let places = panels.places(self.work);
        for steps in runs(steps, *lhs_steps) {
            for terms in runs(terms.clone(), *lhs_terms) {
                let origin = [row, terms.start];
                let element = storage.element_of(origin);
                let corner = offset(view, [self.batch, 0, element[0], element[1]]);
                visit(LhsPanel {
                    storage,
                    origin,
                    first: view.as_ptr().cast::<u8>().wrapping_add(corner * size),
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
                })?;
            }
        }
        ControlFlow::Continue(())
    }

    /// # Safety
    /// The LHS panel is live host memory, and the band has its lines.
    unsafe fn multiply(&self, placed: &Placed, prefetch: Prefetch, sums: &mut [f32], room: &mut Room) {
        let Placed { lhs, columns, .. } = placed;
        let Settings { isa, method, .. } = self.settings;
        let packing = method.packing();
        let Self { band, .. } = *self;
        let [columns, pitch] = [*columns, self.pitch()];
        if let (Method::ScaledGemv(_), Storage::Quantized(codes, scales)) = (method, lhs.storage) {
            let gemv = Gemv { lhs, packing, band, columns, sums, pitch, prefetch };
            return isa.run(ScaledGemv { gemv, codes, scales, room: room.packed });
        }
        // SAFETY: the caller's promise.
        let lhs = &unsafe { self.readable(lhs, room) };
        if self.is_gemv() {
            isa.run(Gemv { lhs, packing, band, columns, sums, pitch, prefetch });
        } else {
            let Room { segments, row_scales, .. } = room;
            isa.run(Gemm { lhs, packing, band, columns, sums, pitch, prefetch, segments, row_scales });
        }
    }

    /// An LHS panel as the method's inner loop reads it: where it lies, or else packed into the room.
    ///
    /// # Safety
    /// It is live host memory.
    #[inline]
    unsafe fn readable<'l>(&self, lhs: &LhsPanel<'l>, room: &mut Room) -> LhsPanel<'l> {
        let Settings { isa, method, .. } = self.settings;
        let packing = method.packing();
        let widens_in_place = self.is_gemv() && packing == Packing::F32;
        match lhs.storage {
            Storage::Float(_) if widens_in_place && (lhs.has_adjacent_terms() || lhs.has_adjacent_rows()) => {
                return *lhs;
            }
            Storage::Float(float) => {
                if let Some(in_place) = lhs.as_packed(packing).filter(|_| !widens_in_place) {
                    return in_place;
                }
                let wanted = (lhs.steps == 1).then(|| (lhs.corner(0), [lhs.rows, lhs.terms]));
                if wanted.is_none() || wanted != room.holds {
                    isa.run(PackLhs { float, lhs, packing, buffer: room.packed });
                    room.holds = wanted;
                }
            }
            Storage::Quantized(codes, scales) => {
                let scaling = method.scaling(codes, scales.kind);
                isa.run(Dequantize { lhs, codes, scales, scaling, packing, buffer: room.packed });
                if scaling == Scaling::Sums {
                    let column = scales.index_of(1, lhs.origin[1]);
                    for (row, scale) in (lhs.origin[0]..).zip(&mut room.row_scales[..lhs.rows]) {
                        // SAFETY: the caller's promise, and the panel has one step.
                        *scale = unsafe {
                            scales.read(scales.address(lhs.blocks.get(0), [scales.index_of(0, row), column]))
                        };
                    }
                }
            }
        }
        lhs.packed(packing, room.packed)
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
