//! The sequences of an attention case, and where they lie in its tensors.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use serde::Serialize;

use crate::inputs::{PERIOD, Periodic};
use crate::settings::Settings;

/// Tables are built on the host an entry at a time, and hold 32-bit offsets.
const MAX_TOKENS: usize = 1 << 28;

/// How a tensor holds the tokens of its sequences.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Storage {
    /// `[sequences, heads, tokens, size]`, with room for the longest.
    Batched,
    /// `[tokens, heads, size]`, end to end.
    Packed,
    /// `[pages, page size, heads, size]`.
    Paged,
}

#[derive(Clone, Debug, Serialize)]
pub struct Batch {
    /// Of each sequence.
    pub queries: Vec<usize>,
    /// The valid ones of each sequence.
    pub keys: Vec<usize>,
    pub query_storage: Storage,
    pub key_storage: Storage,
    page_size: usize,
    /// The first pages of every sequence, which are the same ones.
    prefix_pages: usize,
    /// The keys that each sequence has room for.
    room: Vec<usize>,
    has_lengths: bool,
    /// The running totals of `queries`, of `keys` and of each sequence's own pages, from 0 on.
    query_starts: Vec<usize>,
    key_starts: Vec<usize>,
    page_starts: Vec<usize>,
}

fn running_totals(counts: impl IntoIterator<Item = usize>) -> Vec<usize> {
    let mut totals = vec![0];
    for count in counts {
        totals.push(totals[totals.len() - 1] + count);
    }
    totals
}

pub fn longest(lengths: &[usize]) -> usize {
    lengths.iter().copied().max().unwrap_or(0)
}

fn are_equal(lengths: &[usize]) -> bool {
    lengths.iter().all(|&length| length == lengths[0])
}

/// One length stands for all.
fn for_each_sequence(name: &str, lengths: Vec<usize>, sequences: usize) -> Result<Vec<usize>> {
    let given = lengths.len();
    ensure!(given == 1 || given == sequences, "{name}: expected 1 length or {sequences}, found {given}");
    ensure!(sequences * longest(&lengths) <= MAX_TOKENS, "{name}: the batch has room for more than 2^28 tokens");
    Ok(if given == 1 { vec![lengths[0]; sequences] } else { lengths })
}

impl Batch {
    /// Queries of different lengths are packed, as a server has them. So are their keys, unless those are paged.
    pub fn parse(settings: &mut Settings) -> Result<Self> {
        let queries = settings.lengths("q")?.context("q= is missing")?;
        let room = settings.lengths("k")?.unwrap_or_else(|| queries.clone());
        let sequences = settings.size("b")?.unwrap_or(queries.len().max(room.len()));
        let queries = for_each_sequence("q", queries, sequences)?;
        let room = for_each_sequence("k", room, sequences)?;
        let length = settings.size("length")?;
        let keys = length.map_or_else(|| room.clone(), |length| vec![length; sequences]);
        ensure!(keys.iter().zip(&room).all(|(keys, room)| keys <= room), "length: it is more than k");

        let page = settings.size("page")?;
        let page_size = page.unwrap_or(1);
        let prefix = settings.size("prefix")?.unwrap_or(0);
        let prefix_fits = prefix == 0 || (page.is_some() && keys.iter().all(|&keys| prefix <= keys));
        ensure!(prefix_fits && prefix.is_multiple_of(page_size), "prefix: expected whole pages, within each sequence");
        let prefix_pages = prefix / page_size;
        let query_storage = if are_equal(&queries) { Storage::Batched } else { Storage::Packed };
        let key_storage = if page.is_some() { Storage::Paged } else { query_storage };
        let has_lengths = match key_storage {
            Storage::Batched => length.is_some() || !are_equal(&keys),
            Storage::Packed => false,
            Storage::Paged => true,
        };
        Ok(Self {
            query_starts: running_totals(queries.iter().copied()),
            key_starts: running_totals(keys.iter().copied()),
            page_starts: running_totals(room.iter().map(|room| room.div_ceil(page_size) - prefix_pages)),
            queries,
            keys,
            query_storage,
            key_storage,
            page_size,
            prefix_pages,
            room,
            has_lengths,
        })
    }

    pub fn sequences(&self) -> usize {
        self.queries.len()
    }

    pub fn total_queries(&self) -> usize {
        self.query_starts[self.sequences()]
    }

    pub fn total_keys(&self) -> usize {
        self.key_starts[self.sequences()]
    }

    /// Those of a common prefix count once.
    pub fn distinct_keys(&self) -> usize {
        self.total_keys() - (self.sequences() - 1) * self.prefix_pages * self.page_size
    }

    fn total_pages(&self) -> usize {
        self.prefix_pages + self.page_starts[self.sequences()]
    }

    /// The keys that the longest sequence has room for.
    pub fn most_room(&self) -> usize {
        longest(&self.room)
    }

    /// Whether its tensors say all there is to say, with no table of lengths or pages.
    pub fn is_plain(&self) -> bool {
        self.key_storage == Storage::Batched && !self.has_lengths
    }

    /// Whether all sequences are alike.
    pub fn is_even(&self) -> bool {
        are_equal(&self.queries) && are_equal(&self.keys)
    }

    pub fn query_shape(&self, heads: usize, size: usize) -> Vec<usize> {
        if self.query_storage == Storage::Packed {
            vec![self.total_queries(), heads, size]
        } else {
            vec![self.sequences(), heads, self.queries[0], size]
        }
    }

    pub fn key_shape(&self, heads: usize, size: usize) -> Vec<usize> {
        match self.key_storage {
            Storage::Batched => vec![self.sequences(), heads, self.most_room(), size],
            Storage::Packed => vec![self.total_keys(), heads, size],
            Storage::Paged => vec![self.total_pages(), self.page_size, heads, size],
        }
    }

    /// The row of `q`, and of the output, that holds one query.
    pub fn query_row(&self, sequence: usize, head: usize, heads: usize, position: usize) -> usize {
        if self.query_storage == Storage::Packed {
            (self.query_starts[sequence] + position) * heads + head
        } else {
            (sequence * heads + head) * self.queries[0] + position
        }
    }

    /// The rows of `k` and `v` that hold one head of one sequence.
    pub fn key_rows(&self, sequence: usize, head: usize, heads: usize) -> Vec<usize> {
        let most_room = self.most_room();
        let row = |key: usize| match self.key_storage {
            Storage::Batched => (sequence * heads + head) * most_room + key,
            Storage::Packed => (self.key_starts[sequence] + key) * heads + head,
            Storage::Paged => {
                let page = self.page(sequence, key / self.page_size);
                (page * self.page_size + key % self.page_size) * heads + head
            }
        };
        (0..self.keys[sequence]).map(row).collect()
    }

    /// A prime stride scatters each sequence's pages through the cache. Entries past its last page are 0.
    fn page(&self, sequence: usize, number: usize) -> usize {
        let place = if number < self.prefix_pages { number } else { self.page_starts[sequence] + number };
        if place < self.prefix_pages + self.page_starts[sequence + 1] { place * PERIOD % self.total_pages() } else { 0 }
    }

    /// The integer tensors that say where the sequences lie, by the names that attention's inputs have.
    pub fn tables(&self) -> BTreeMap<&'static str, Periodic> {
        let list = |values: &[usize]| Periodic::integers(values.iter().copied(), &[values.len()]);
        let mut tables = BTreeMap::new();
        if self.query_storage == Storage::Packed {
            tables.insert("cu_seqlens_q", list(&self.query_starts));
        }
        if self.key_storage == Storage::Packed {
            tables.insert("cu_seqlens_k", list(&self.key_starts));
        }
        if self.has_lengths {
            tables.insert("kv_lens", list(&self.keys));
        }
        if self.key_storage == Storage::Paged {
            let width = self.most_room().div_ceil(self.page_size);
            let pages = (0..self.sequences() * width).map(|place| self.page(place / width, place % width));
            tables.insert("page_table", Periodic::integers(pages, &[self.sequences(), width]));
        }
        tables
    }
}
