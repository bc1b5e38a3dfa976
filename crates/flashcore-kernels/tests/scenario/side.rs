//! Where the queries or the keys of a batch lie.

use std::ops::Range;

use flashcore_kernels::Layout;

/// One side of a batch: its queries, or its keys.
#[derive(Clone, Debug)]
pub struct Side {
    /// The rows that each sequence has room for, and those of them that are valid.
    pub room: Vec<usize>,
    pub valid: Vec<Range<usize>>,
    pub storage: Storage,
    pub heads: usize,
    /// Whether a table gives the lengths even if all rows are valid.
    pub has_lengths: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Storage {
    Batched,
    /// With these rows before the first sequence and after the last.
    Packed([usize; 2]),
    /// `pages` has a row for each sequence.
    Paged {
        page_size: usize,
        pages: Vec<Vec<usize>>,
    },
}

/// A row of a side, counted from the start of its sequence's room.
#[derive(Clone, Copy)]
pub struct Row {
    pub sequence: usize,
    pub head: usize,
    pub row: usize,
}

/// The shape and the entries of an integer tensor.
pub type Table = (Vec<usize>, Vec<i64>);

fn list(entries: impl Iterator<Item = usize>) -> Table {
    let entries: Vec<i64> = entries.map(|entry| entry as i64).collect();
    (vec![entries.len()], entries)
}

impl Side {
    fn new(room: Vec<usize>, storage: Storage, heads: usize) -> Self {
        Self { valid: room.iter().map(|&rows| 0..rows).collect(), room, storage, heads, has_lengths: false }
    }

    pub fn even(sequences: usize, rows: usize, heads: usize) -> Self {
        Self::new(vec![rows; sequences], Storage::Batched, heads)
    }

    pub fn packed(lengths: &[usize], trailing: usize, heads: usize) -> Self {
        Self::new(lengths.to_vec(), Storage::Packed([0, trailing]), heads)
    }

    pub fn paged(pages: Vec<Vec<usize>>, page_size: usize, heads: usize) -> Self {
        let room = pages.iter().map(|pages| pages.len() * page_size).collect();
        Self { has_lengths: true, ..Self::new(room, Storage::Paged { page_size, pages }, heads) }
    }

    pub fn sequences(&self) -> usize {
        self.room.len()
    }

    pub fn longest(&self) -> usize {
        self.room.iter().copied().max().unwrap_or(0)
    }

    /// Where a sequence's room starts among all tokens.
    pub fn first_token(&self, sequence: usize) -> usize {
        let leading = if let Storage::Packed([leading, _]) = self.storage { leading } else { 0 };
        leading + self.room[..sequence].iter().sum::<usize>()
    }

    /// The shape of a tensor with one entry for each token, padding included.
    pub fn token_shape(&self) -> Vec<usize> {
        match &self.storage {
            Storage::Batched => vec![self.sequences(), self.longest()],
            Storage::Packed([_, trailing]) => vec![self.first_token(self.sequences()) + trailing],
            Storage::Paged { page_size, pages } => vec![pages.iter().map(Vec::len).sum(), *page_size],
        }
    }

    fn has_heads_first(&self, layout: Layout) -> bool {
        self.storage == Storage::Batched && layout == Layout::Bhsd
    }

    /// The shape of its tensors, without the last axis.
    pub fn shape(&self, layout: Layout) -> Vec<usize> {
        let mut shape = self.token_shape();
        shape.insert(if self.has_heads_first(layout) { 1 } else { shape.len() }, self.heads);
        shape
    }

    pub fn row_count(&self) -> usize {
        self.token_shape().iter().product::<usize>() * self.heads
    }

    /// The number of a row in a row-major tensor.
    pub fn index(&self, layout: Layout, Row { sequence, head, row }: Row) -> usize {
        if self.has_heads_first(layout) {
            return (sequence * self.heads + head) * self.longest() + row;
        }
        let token = match &self.storage {
            Storage::Paged { page_size, pages } => pages[sequence][row / page_size] * page_size + row % page_size,
            _ => self.first_token(sequence) + row,
        };
        token * self.heads + head
    }

    /// Some rows of a sequence, in all heads.
    pub fn rows_of(&self, sequence: usize, rows: Range<usize>) -> impl Iterator<Item = Row> {
        rows.flat_map(move |row| (0..self.heads).map(move |head| Row { sequence, head, row }))
    }

    /// For each row of a row-major tensor, whether it is a valid row of some sequence for which `is_used` holds.
    pub fn used_rows(&self, layout: Layout, is_used: impl Fn(Row) -> bool) -> Vec<bool> {
        let mut used = vec![false; self.row_count()];
        for (sequence, valid) in self.valid.iter().enumerate() {
            for row in self.rows_of(sequence, valid.clone()).filter(|&row| is_used(row)) {
                used[self.index(layout, row)] = true;
            }
        }
        used
    }

    /// Its offsets, lengths and starts, where it needs them.
    pub fn tables(&self) -> [Option<Table>; 3] {
        let is_packed = matches!(self.storage, Storage::Packed(_));
        let ends_early = self.valid.iter().zip(&self.room).any(|(valid, &room)| valid.end < room);
        let starts_late = self.valid.iter().any(|valid| valid.start > 0);
        [
            is_packed.then(|| list((0..=self.sequences()).map(|sequence| self.first_token(sequence)))),
            (self.has_lengths || ends_early).then(|| list(self.valid.iter().map(|valid| valid.end))),
            starts_late.then(|| list(self.valid.iter().map(|valid| valid.start))),
        ]
    }
}
