//! How a product is cut so that its parts stay in the caches.
//!
//! A task has a few panels and a run of **pieces**, which are the rows of jobs. It takes the pieces a **stack** at a
//! time, and k a **chunk** at a time. A chunk of the RHS panels then stays in L2 while the stack goes by, and an
//! LHS panel stays in L1 while it meets each of them.

use flashcore_runtime::cpu::{MAX_LANES, PANEL_VECTORS, Packing};

use super::block_gemv::ContiguousBlocks;
use super::codes::{Code, with_code};
use super::dequantize::Scaling;
use super::method::{LEAST_SCALED_TERMS, MOST_GEMV_COLUMNS, MOST_SCALED_GEMV_COLUMNS, Method, Settings};
use super::rhs::Panels;
use super::wide_gemv::WIDE_TILE_ROWS;
use super::work::Work;

/// An LHS panel's rows and packed values, for tiles. Its lines of one panel then fill half of L1.
const GEMM_LHS: [usize; 2] = [64, 128];
/// The same for whole blocks. A panel of few rows has further blocks, up to this many packed values.
const BSR_LHS: [usize; 2] = [128, 256];
const BSR_LHS_VALUES: usize = 2048;
/// Where its rows are neighbours in memory, short runs of them a power of two apart would crowd into a few sets of L2.
/// For one panel, whose time is that of reading, and for more.
const COLUMN_MAJOR_LHS: [[usize; 2]; 2] = [[256, 32], [128, 64]];
/// For dot products, whose sums cross the lanes once for each LHS panel.
const DOT_LHS: [usize; 2] = [16, 512];
/// A dense panel is longer, as far as its columns of the right factor fit in this much of L1. For one token a row then
/// usually fits whole, so that a panel is one run of memory, which arrives a quarter faster.
const L1_FLOATS: usize = 8192;
/// One column is read from L2 fast enough, and so allows rows this long.
const LONGEST_STREAMED_ROW: usize = 32768;
/// For quantized weights, whose rows also usually fit whole.
const SCALED_DOT_LHS: [usize; 2] = [16, 2048];
/// The values in an LHS panel whose rows lie along the lanes, and its most rows. A line of them should be a long run
/// of memory.
const AXPY_LHS_VALUES: usize = 8192;
const MOST_AXPY_ROWS: usize = 1024;
/// Pieces have a multiple of this many rows. Where rows are neighbours in memory, they have at least a few cache lines.
const ROW_UNIT: usize = 16;
const LEAST_COLUMN_MAJOR_ROWS: usize = 64;
/// The packed values that a row should have in a chunk, to make up for loading and storing its sums.
const ROW_STEPS_IN_CHUNK: usize = 256;
/// Blocks with fewer rows than this need more of them.
const TILE_ROWS: usize = 8;
/// The most columns of a task with tiles.
const MOST_COLUMNS: usize = 288;
/// The rows of a stack that meets one chunk. Its sums stay near, and fill whole lines of a transposed output.
const SHORT_STACK: usize = 64;

#[derive(Clone, Copy)]
pub(super) struct Blocking {
    pub panels: Panels,
    pub task_panels: usize,
    pub piece_rows: usize,
    pub job_pieces: usize,
    pub stack_pieces: usize,
    /// The terms of a chunk: whole steps, if the left factor has blocks.
    pub chunk_terms: usize,
    /// The most steps in an LHS panel, and terms of each.
    pub lhs_steps: usize,
    pub lhs_terms: usize,
    /// Whether the [wide GEMV](super::wide_gemv) takes each piece whole, with no LHS panels.
    pub is_wide_gemv: bool,
}

/// The least length, a multiple of `unit`, that cuts `total` into as few runs as `most` does.
pub(super) fn even(total: usize, most: usize, unit: usize) -> usize {
    total.div_ceil(total.div_ceil(most).max(1)).max(1).next_multiple_of(unit)
}

/// The vectors of a panel. Two for each of two panels are faster than three and one.
fn panel_vectors(vectors: usize) -> usize {
    if vectors == PANEL_VECTORS + 1 { 2 } else { vectors.min(PANEL_VECTORS) }
}

impl Blocking {
    /// It leaves at least `tasks` pairs of a piece and a run of panels, where the product is large enough.
    pub fn new(settings: Settings, work: &Work, tasks: usize) -> Self {
        let product = &work.operands.product;
        let [rows, columns] = product.sides.map(|side| side.extent);
        let lanes = settings.isa.lanes();
        let packing = settings.method.packing();
        let is_gemv = settings.method.is_gemv();
        let is_block_gemv = settings.method == Method::BlockGemv;
        let width = if is_gemv { 1 } else { lanes * panel_vectors(columns.div_ceil(lanes)) };
        let format = product.sides[0].quantization;
        let is_scaled_gemv = matches!(settings.method, Method::ScaledGemv(_));
        let interleave =
            format.filter(|_| is_scaled_gemv).map_or(1, |format| with_code!(format.codes, C => C::INTERLEAVE));
        let panels = Panels::new(work, packing, width).interleaved(interleave, lanes);

        let reads_across = !product.sides[0].k_major && !product.has_steps() && !product.sampled;
        let is_bsr = matches!(settings.method, Method::Bsr(_));
        let is_wide_gemv = settings.method == Method::Gemv(Packing::F32)
            && Method::has_wide_blocks(product, lanes)
            && ContiguousBlocks::of(work, 0, panels.places(work).listed).is_some();
        let [most_rows, lhs_len] = if is_bsr {
            [BSR_LHS[0], BSR_LHS[1].max(BSR_LHS_VALUES / rows).max(product.depth)]
        } else if is_wide_gemv {
            [rows, 1]
        } else if !is_gemv && reads_across {
            COLUMN_MAJOR_LHS[usize::from(columns > width)]
        } else if !is_gemv {
            GEMM_LHS
        } else if is_scaled_gemv {
            SCALED_DOT_LHS
        } else if product.sides[0].k_major && !product.has_steps() && !product.sampled {
            [DOT_LHS[0], if columns <= 1 { LONGEST_STREAMED_ROW } else { (L1_FLOATS / columns).max(DOT_LHS[1]) }]
        } else if product.sides[0].k_major {
            DOT_LHS
        } else {
            // Codes are widened in registers, so a panel with as many bytes has more of them.
            let values = AXPY_LHS_VALUES * if format.is_some() { 2 } else { 1 };
            [MOST_AXPY_ROWS, values / rows.clamp(DOT_LHS[0], MOST_AXPY_ROWS)]
        };
        let panel_count = columns.div_ceil(width);
        let jobs = work.schedule.job_count();
        // A GEMV would read the left factor again for each run of panels.
        let most_parts = if is_gemv { 1 } else { panel_count };
        let least_rows = match (reads_across, is_wide_gemv) {
            (true, _) => LEAST_COLUMN_MAJOR_ROWS,
            (_, true) => WIDE_TILE_ROWS,
            _ => ROW_UNIT,
        };
        let most_rows = most_rows.min(rows.div_ceil(tasks.div_ceil(jobs.max(1) * most_parts)).max(least_rows));
        let piece_rows = if is_block_gemv { rows } else { even(rows, most_rows, ROW_UNIT.min(least_rows)).min(rows) };
        let job_pieces = rows.div_ceil(piece_rows);
        let most_terms = lhs_len * packing.k_per_lane();
        let mut lhs_terms = even(product.depth, most_terms, MAX_LANES * interleave.max(2)).min(product.depth).max(1);
        let mut lhs_steps = (most_terms / product.depth.max(1)).max(1);
        if let Some(format) =
            format.filter(|&format| !is_gemv && settings.method.scaling(format.codes, format.scale) == Scaling::Sums)
        {
            // Each row of an LHS panel must have one scale.
            lhs_steps = 1;
            if format.block[1] < product.depth {
                lhs_terms = (1 << format.block[1].trailing_zeros()).min(most_terms);
                debug_assert!(lhs_terms >= LEAST_SCALED_TERMS);
            }
        }

        let most_panels = match settings.method {
            Method::Gemv(_) => MOST_GEMV_COLUMNS * packing.k_per_lane(),
            Method::ScaledGemv(_) => MOST_SCALED_GEMV_COLUMNS,
            // A stack of blocks stays in L2 beside them.
            Method::BlockGemv => (settings.cache_floats / panels.lines().max(1)).clamp(MOST_GEMV_COLUMNS, MOST_COLUMNS),
            Method::Gemm(_) | Method::Bsr(_) | Method::Csr => {
                (MOST_COLUMNS / width).min(panel_count / tasks.div_ceil((jobs * job_pieces).max(1))).max(1)
            }
        };
        let mut task_panels = even(panel_count, most_panels, 1);
        let mut chunks = 1;
        if panels.follow_k() && !is_gemv {
            let row_len = work.schedule.step_count() * panels.place_lines / work.schedule.job_count();
            let most_chunks = (row_len * rows.min(TILE_ROWS) / TILE_ROWS / ROW_STEPS_IN_CHUNK).max(1);
            let panel_floats = (panels.lines() * width).max(1);
            let fitting = (settings.cache_floats * most_chunks / panel_floats).max(1);
            task_panels = even(panel_count, task_panels.min(fitting), 1);
            chunks = (task_panels * panel_floats).div_ceil(settings.cache_floats).min(most_chunks);
        }
        let chunk_unit = if product.has_steps() { product.depth } else { lhs_terms };
        let mut chunk_terms = product.inner.div_ceil(chunks).max(1).next_multiple_of(chunk_unit);
        if product.sampled {
            // The blocks of a row then follow each other with one LHS panel, which is widened once.
            chunk_terms = lhs_terms;
        }

        let has_chunks = chunk_terms < product.inner;
        let stack_rows =
            if has_chunks { settings.cache_floats / 2 / (task_panels * width).max(64) } else { SHORT_STACK };
        Self {
            panels,
            task_panels,
            piece_rows,
            job_pieces,
            stack_pieces: (stack_rows / piece_rows).max(1),
            chunk_terms,
            lhs_steps,
            lhs_terms,
            is_wide_gemv,
        }
    }
}
