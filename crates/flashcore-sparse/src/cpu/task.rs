//! One thread's share of a product: it cuts its pieces into LHS panels, and sums and stores them a stack at a time.

use std::ops::{ControlFlow, Range};

use flashcore_runtime::View;
use flashcore_runtime::cpu::{MAX_LANES, Packing, Scratch};

use super::block_gemv::{BlockGemv, ContiguousBlocks};
use super::blocking::{Blocking, even};
use super::bsr_gemm::{Ahead, BsrGemm};
use super::dequantize::{Dequantize, Scaling};
use super::epilogue::{Buffers, Store, Sums};
use super::gemm::{Gemm, Segment};
use super::gemv::Gemv;
use super::lhs::{LhsPanel, PackLhs, Prefetch, STREAM_LEAD, Storage};
use super::method::{Method, Settings};
use super::rhs::Band;
use super::scaled_axpy::ScaledAxpy;
use super::scaled_gemv::ScaledGemv;
use super::scales::BlockScales;
use super::wide_gemv::WideGemv;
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

impl Left<'_> {
    fn apply_global_scale(&self, sums: &mut [f32]) {
        if let Some(scale) = self.global_scale {
            sums.iter_mut().for_each(|sum| *sum *= scale);
        }
    }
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
    /// For the places of an LHS panel's steps, where the schedule has no list of them.
    places: &'a mut [u32],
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
        let floats = stack_floats + gated_floats + lhs_floats + piece_rows + lhs_steps;
        let mut scratch = Scratch::new(size_of::<f32>() * floats + size_of::<Segment>() * segments + Buffers::BYTES);
        let mut arena = scratch.arena();
        let sums = arena.take::<f32>(stack_floats);
        let gated_sums = arena.take::<f32>(gated_floats);
        let mut room = Room {
            packed: arena.take(lhs_floats),
            holds: None,
            segments: arena.take(segments),
            row_scales: arena.take(piece_rows),
            places: arena.take(lhs_steps),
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
                if matches!(self.settings.method, Method::Bsr(_)) {
                    self.add_up_blocks(&left, stack.clone(), sums, &mut room);
                } else if let Some(blocks) = contiguous_blocks.filter(|_| self.blocking.is_wide_gemv) {
                    sums.fill(0.0);
                    let mut first_row = 0;
                    for Piece { job, rows, .. } in stack.clone().map(|index| self.piece(index)) {
                        let sums = &mut sums[first_row..];
                        first_row += rows.len();
                        if !rows.is_empty() {
                            let Self { band, .. } = *self;
                            self.settings.isa.run(WideGemv {
                                blocks,
                                steps: job.steps,
                                rows,
                                band,
                                sums,
                                pitch: self.pitch(),
                            });
                        }
                    }
                } else if let Some(blocks) = contiguous_blocks {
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
        if self.settings.method != Method::BlockGemv && !self.blocking.is_wide_gemv {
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
        left.apply_global_scale(sums);
    }

    /// As [`Self::add_up`], with LHS panels of whole blocks. Short block rows share one.
    ///
    /// # Safety
    /// As for that.
    unsafe fn add_up_blocks(&self, left: &Left, stack: Range<usize>, sums: &mut [f32], room: &mut Room) {
        let Blocking { job_pieces, chunk_terms, lhs_steps, .. } = *self.blocking;
        let product = &self.work.operands.product;
        let starts = self.work.schedule.starts().expect("a sparse factor has steps");
        let may_share = job_pieces == 1 && chunk_terms >= product.inner;
        if product.inner == 0 {
            sums.fill(0.0);
        }
        for chunk in runs(0..product.inner, chunk_terms) {
            let mut first_row = 0;
            let mut index = stack.start;
            while index < stack.end {
                let piece = self.piece(index);
                let steps = self.steps_in(&piece.job, &chunk);
                let later_ends = if may_share { &starts[index + 2..stack.end + 1] } else { &[] };
                let count = 1 + later_ends.iter().take_while(|&&end| end as usize - steps.start <= lhs_steps).count();
                let sums = &mut sums[first_row * self.pitch()..];
                // SAFETY: the caller's promise, and only the last block row has fewer rows than its blocks.
                let mut multiply = |starts: &[u32], accumulates: bool| unsafe {
                    self.multiply_blocks(left, &piece, starts, accumulates, sums, room);
                };
                if count > 1 {
                    multiply(&starts[index..=index + count], false);
                } else if steps.is_empty() && chunk.start == 0 {
                    multiply(&[steps.start as u32; 2], false);
                } else {
                    for run in runs(steps.clone(), even(steps.len(), lhs_steps, 1)) {
                        multiply(&[run.start as u32, run.end as u32], chunk.start > 0 || run.start > steps.start);
                    }
                }
                first_row += count * piece.rows.len();
                index += count;
            }
        }
        left.apply_global_scale(sums);
    }

    /// Multiplies a piece's rows of the block rows whose steps these `starts` bound.
    ///
    /// # Safety
    /// As for [`Self::add_up`]. The steps fit in an LHS panel, and the sums have those rows of each block row.
    /// The packing holds quantized weights with their scales.
    #[inline]
    unsafe fn multiply_blocks(
        &self,
        left: &Left,
        piece: &Piece,
        starts: &[u32],
        accumulates: bool,
        sums: &mut [f32],
        room: &mut Room,
    ) {
        let steps = starts[0] as usize..starts[starts.len() - 1] as usize;
        if steps.is_empty() || piece.rows.is_empty() {
            return sums[..(starts.len() - 1) * piece.rows.len() * self.pitch()].fill(0.0);
        }
        let Settings { isa, method, .. } = self.settings;
        let packing = method.packing();
        let stored = self.lhs_panel(left, piece, steps.clone(), 0..self.work.operands.product.depth);
        let LhsPanel { block_bytes, row_bytes, .. } = stored;
        let is_in_order = stored.blocks.listed.is_none();
        let lhs = &stored.as_packed(packing).filter(|_| is_in_order).unwrap_or_else(|| {
            let buffer = &mut *room.packed;
            match stored.storage {
                Storage::Float(float) => isa.run(PackLhs { float, lhs: &stored, packing, buffer }),
                Storage::Quantized(codes, scales) => {
                    isa.run(Dequantize { lhs: &stored, codes, scales, scaling: Scaling::Weights, packing, buffer });
                }
            }
            stored.packed(packing, room.packed)
        });
        let mut ahead = Ahead { first: lhs.first, block_bytes: 0, row_bytes: 0 };
        if is_in_order {
            let blocks = self.blocking.lhs_steps + (STREAM_LEAD / 2).checked_div(block_bytes).unwrap_or(0);
            ahead = Ahead { first: stored.corner(0).wrapping_add(blocks * block_bytes), block_bytes, row_bytes };
        }
        let places = stored.places.listed.unwrap_or_else(|| {
            room.places.iter_mut().zip(steps).for_each(|(place, step)| *place = step as u32);
            room.places
        });
        let [columns, pitch] = [piece.columns, self.pitch()];
        isa.run(BsrGemm { lhs, starts, places, packing, band: self.band, columns, sums, pitch, accumulates, ahead });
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
        let product = &self.work.operands.product;
        let steps = self.steps_in(&piece.job, &chunk);
        let terms = if product.has_steps() { 0..product.depth } else { chunk };
        for steps in runs(steps, self.blocking.lhs_steps) {
            for terms in runs(terms.clone(), self.blocking.lhs_terms) {
                visit(self.lhs_panel(left, piece, steps.clone(), terms))?;
            }
        }
        ControlFlow::Continue(())
    }

    #[inline(always)]
    fn lhs_panel<'l>(
        &'l self,
        left: &Left<'l>,
        piece: &Piece,
        steps: Range<usize>,
        terms: Range<usize>,
    ) -> LhsPanel<'l> {
        let Left { view, storage, first_row, .. } = *left;
        let product = &self.work.operands.product;
        let panels = &self.blocking.panels;
        let mut origin = [first_row + piece.rows.start, terms.start];
        let mut first_line = self.settings.method.packing().packed_len(terms.start);
        if !product.has_steps() {
            origin[0] += piece.job.place[0] * product.sides[0].extent;
            first_line += piece.job.place[1] * panels.place_lines;
        }
        let size = storage.size();
        let [block_bytes, row_bytes, term_bytes] = [1, 2, 3].map(|axis| view.strides()[axis] * size);
        let element = storage.element_of(origin);
        let corner = offset(view, [self.batch, 0, element[0], element[1]]);
        LhsPanel {
            storage,
            origin,
            first: view.as_ptr().cast::<u8>().wrapping_add(corner * size),
            blocks: self.work.schedule.steps()[0].skip(steps.start),
            block_bytes,
            row_bytes,
            term_bytes,
            steps: steps.len(),
            rows: piece.rows.len(),
            terms: terms.len(),
            places: panels.places(self.work).skip(steps.start),
            first_line,
            place_lines: panels.place_lines,
        }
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
        if let (Method::Gemv(Packing::F32), Storage::Quantized(codes, scales)) = (method, lhs.storage)
            && let Some(scale_shift) = ScaledAxpy::scale_shift(lhs, codes, scales, isa.lanes())
        {
            let gemv = Gemv { lhs, packing, band, columns, sums, pitch, prefetch };
            return isa.run(ScaledAxpy { gemv, codes, scales, scale_shift, room: room.packed });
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

    /// The corner and the size of some pieces that lie one below another in the output.
    fn rectangle(&self, pieces: Range<usize>) -> ([usize; 4], [usize; 2]) {
        let [first, last] = [pieces.start, pieces.end - 1].map(|index| self.piece(index));
        let jobs = last.job.place[0] - first.job.place[0];
        let rows = jobs * self.work.operands.product.sides[0].extent + last.rows.end - first.rows.start;
        let corner = self.work.output_place(self.batch, &first.job, [first.rows.start, self.first_column()]);
        (corner, [rows, first.columns])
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
            let (corner, size) = self.rectangle(pieces);
            if size[0] > 0 && size[1] > 0 {
                let values = sums.map(|sums| sums.get(first_row * strides[0]..).unwrap_or_default());
                self.settings.isa.run(Store { work: self.work, corner, sums: Sums { values, strides, size }, buffers });
            }
            first_row += size[0];
        }
    }
}
