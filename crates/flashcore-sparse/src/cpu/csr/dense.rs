//! A dense factor as contiguous lines, of which each entry meets one. It is packed only where that makes its lines
//! readable or nearer.

use std::ops::Range;

use flashcore_runtime::check::try_zeroed;
use flashcore_runtime::cpu::{CACHE_LINE, HostArray, Isa, Scratch, Simd, Stored, WithSimd, load_first, transpose};
use flashcore_runtime::{Float, Result, View, with_stored};

use crate::cpu::work::Threads;
use crate::index_list::IndexList;

/// The bytes of the panels that are packed at once, which the last-level cache should hold.
const BAND_BYTES: usize = 16 << 20;
/// A thread does not keep a larger copy's memory for its next product.
const MOST_KEPT_BYTES: usize = 64 << 20;
/// The values that are packed at once, and the most columns among them.
const TILE: usize = 4096;
const TILE_COLUMNS: usize = 64;
/// Packing a vector takes about as long as this many multiply-adds.
const PACKING_STEPS: usize = 8;

/// Each matrix of the batch is cut into panels of `width` columns.
#[derive(Clone, Copy)]
pub(super) struct Dense<'a> {
    pub view: &'a View<'a>,
    pub float: Float,
    /// The view's axes that count the lines, and the columns within a line.
    pub axes: [usize; 2],
    pub line_count: usize,
    pub columns: usize,
    pub width: usize,
    /// A last panel with fewer columns than this starts earlier instead.
    pub least_width: usize,
    /// The type to pack it in, unless it is read where it lies.
    pub packed: Option<Float>,
    /// The lines to pack, if not all. Each has been checked.
    pub picked: Option<IndexList<'a>>,
}

/// A panel's lines.
#[derive(Clone, Copy)]
pub(super) struct Lines {
    pub address: usize,
    pub float: Float,
    /// The bytes between them.
    pub pitch: usize,
}

/// Some neighbouring panels, ready to be read.
pub(super) struct Band<'a> {
    dense: Dense<'a>,
    panels: Range<usize>,
    /// That of the packed panels, which one of these holds.
    address: usize,
    _memory: (Option<Scratch>, Vec<u8>),
}

impl<'a> Dense<'a> {
    /// All of each line, as one panel.
    pub fn new(view: &'a View<'a>, float: Float, axes: [usize; 2], [line_count, columns]: [usize; 2]) -> Self {
        let width = columns.max(1);
        Self { view, float, axes, line_count, columns, width, least_width: 0, packed: None, picked: None }
    }

    fn strides(&self) -> [usize; 2] {
        self.axes.map(|axis| self.view.strides()[axis])
    }

    pub fn has_contiguous_lines(&self) -> bool {
        self.strides()[1] == 1 || self.columns <= 1
    }

    /// Whether each of its lines starts at a multiple of this many values.
    pub fn is_aligned_to(&self, values: usize) -> bool {
        ((self.view.as_ptr().addr() / self.float.size()) | self.strides()[0]).is_multiple_of(values)
    }

    pub fn panels_per_batch(&self) -> usize {
        self.columns.div_ceil(self.width).max(1)
    }

    /// A panel's batch and columns, and how many of those the panel before it has too.
    pub fn panel(&self, panel: usize) -> (usize, Range<usize>, usize) {
        let own = panel % self.panels_per_batch() * self.width;
        let first = own.min(self.columns.saturating_sub(self.least_width));
        (panel / self.panels_per_batch(), first..self.columns.min(own + self.width), own - first)
    }

    fn packed_lines(&self) -> usize {
        self.picked.map_or(self.line_count, IndexList::len)
    }

    /// The bytes between packed lines. None of them crosses more cache lines than it must.
    fn pitch(&self, float: Float) -> usize {
        let bytes = self.width.min(self.columns).max(1) * float.size();
        bytes.next_power_of_two().min(bytes.next_multiple_of(CACHE_LINE))
    }

    fn panel_bytes(&self, float: Float) -> usize {
        (self.packed_lines() * self.pitch(float)).next_multiple_of(CACHE_LINE)
    }

    /// The most panels of a band.
    pub fn band_panels(&self) -> usize {
        self.packed.map_or(usize::MAX, |float| (BAND_BYTES / self.panel_bytes(float).max(1)).max(1))
    }

    /// # Safety
    /// The view is host memory that has these panels.
    pub unsafe fn band(self, isa: Isa, threads: Threads, panels: Range<usize>) -> Result<Band<'a>> {
        let Some(float) = self.packed else {
            return Ok(Band { dense: self, panels, address: 0, _memory: (None, Vec::new()) });
        };
        let bytes = panels.len() * self.panel_bytes(float);
        let mut memory = (None, Vec::new());
        let address = if bytes <= MOST_KEPT_BYTES {
            memory.0.insert(Scratch::try_new(bytes)?).arena().take::<u8>(bytes).as_mut_ptr() as usize
        } else {
            memory.1 = try_zeroed(&[bytes + CACHE_LINE])?;
            (memory.1.as_mut_ptr() as usize).next_multiple_of(CACHE_LINE)
        };
        let band = Band { dense: self, panels, address, _memory: memory };
        let [lines, columns] = band.tile();
        let grid = [self.packed_lines().div_ceil(lines), self.width.min(self.columns).div_ceil(columns)];
        let tiles = band.panels.len() * grid[0] * grid[1];
        let tasks = threads.tasks_for(PACKING_STEPS * bytes / float.size() / isa.lanes()).min(tiles);
        threads.for_each(tasks, |task| {
            isa.run(Pack { band: &band, grid, tiles: tiles * task / tasks..tiles * (task + 1) / tasks });
        });
        Ok(band)
    }
}

impl Band<'_> {
    pub fn lines(&self, panel: usize) -> Lines {
        let dense = &self.dense;
        if let Some(float) = dense.packed {
            let address = self.address + (panel - self.panels.start) * dense.panel_bytes(float);
            return Lines { address, float, pitch: dense.pitch(float) };
        }
        let (batch, columns, _) = dense.panel(panel);
        let size = dense.float.size();
        let address = dense.view.as_ptr() as usize + (batch * dense.view.strides()[0] + columns.start) * size;
        Lines { address, float: dense.float, pitch: dense.strides()[0] * size }
    }

    /// The lines and columns that are packed at once.
    fn tile(&self) -> [usize; 2] {
        let columns = self.dense.width.min(self.dense.columns).next_power_of_two().min(TILE_COLUMNS);
        [TILE / columns, columns]
    }
}

/// Packs some tiles of a band, whose panels each have a `grid` of them.
///
/// The view is host memory, and no other thread has these tiles.
struct Pack<'a> {
    band: &'a Band<'a>,
    grid: [usize; 2],
    tiles: Range<usize>,
}

impl WithSimd for Pack<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self { band, grid, tiles } = self;
        let dense = &band.dense;
        let [line_stride, column_stride] = dense.strides();
        let [tile_lines, tile_columns] = band.tile();
        let mut scratch = Scratch::new(2 * TILE * size_of::<f32>());
        let mut arena = scratch.arena();
        let by_column = arena.take::<f32>(TILE);
        let staged = arena.take::<f32>(TILE);
        for tile in tiles {
            let panel = band.panels.start + tile / (grid[0] * grid[1]);
            let (batch, panel_columns, _) = dense.panel(panel);
            let first_line = tile / grid[1] % grid[0] * tile_lines;
            let first_column = tile % grid[1] * tile_columns;
            let lines = tile_lines.min(dense.packed_lines() - first_line);
            let columns = tile_columns.min(panel_columns.len().saturating_sub(first_column));
            if columns == 0 {
                continue;
            }
            let corner = batch * dense.view.strides()[0] + (panel_columns.start + first_column) * column_stride;
            let from = HostArray::of(dense.view).skip(corner);
            let Lines { address, float, pitch } = band.lines(panel);
            let address = address + first_line * pitch + first_column * float.size();
            let pitch = pitch / float.size();
            // A tile that has whole lines is one run of the panel, and f32 then needs no second copy.
            let is_one_run = grid[1] == 1;
            let is_direct = is_one_run && float == Float::F32;
            let into_pitch = if is_one_run { pitch } else { tile_columns };
            // SAFETY: the type's invariant. The tile lies inside both the factor and the band.
            unsafe {
                let into = match is_direct {
                    true => std::slice::from_raw_parts_mut(address as *mut f32, lines * pitch),
                    false => &mut staged[..lines * into_pitch],
                };
                let is_whole = dense.picked.is_none();
                if is_whole && into_pitch == 1 {
                    from.read(first_line * line_stride, line_stride, into);
                } else if is_whole && [line_stride, column_stride, into_pitch] == [columns, 1, columns] {
                    from.read(first_line * line_stride, 1, into);
                } else if is_whole && line_stride == 1 {
                    for (column, run) in by_column.chunks_exact_mut(tile_lines).take(columns).enumerate() {
                        from.read(first_line + column * column_stride, 1, &mut run[..lines]);
                    }
                    transpose(simd, [columns, lines], (by_column, tile_lines), (into, into_pitch));
                } else {
                    let is_narrow = column_stride == 1 && columns <= S::F32_LANES;
                    for (at, line) in (first_line..first_line + lines).enumerate() {
                        let line = dense.picked.map_or(line, |picked| picked.get(line).min(dense.line_count - 1));
                        let run = &mut into[at * into_pitch..];
                        if is_narrow && run.len() >= S::F32_LANES {
                            // The lanes past the line fall on later ones, which are yet to be written.
                            let values = with_stored!(dense.float, T => {
                                load_first::<S, T>(dense.view.as_ptr().cast::<T>().add(corner + line * line_stride), columns)
                            });
                            f32::store(simd, run.as_mut_ptr(), values);
                        } else {
                            from.read(line * line_stride, column_stride, &mut run[..columns]);
                        }
                    }
                }
                let to = HostArray::new(address as *const u8, float.dtype());
                if !is_one_run {
                    for (line, run) in into.chunks_exact(into_pitch).enumerate() {
                        to.write(line * pitch, 1, &run[..columns]);
                    }
                } else if !is_direct {
                    to.write(0, 1, into);
                }
            }
        }
    }
}
