//! The sequences of a random call: their lengths, pages and selected keys, and their caches.

use std::collections::BTreeMap;
use std::ops::Range;

use fastrand::Rng;
use flashcore_kernels::Options;
use flashcore_runtime::DType;
use flashcore_runtime::sample::normal;
use flashcore_runtime::testing::Strided;

use crate::hidden;
use crate::menu::{Menu, one_of};

pub struct Batch {
    /// Those that each has room for, and with `q_lens` the valid ones.
    queries: Vec<usize>,
    valid_queries: Option<Vec<usize>>,
    pub keys: Vec<Range<usize>>,
    pub most_queries: usize,
    /// The keys that each has room for.
    pub room: usize,
    /// In a packed batch, the tokens before the first sequence and after the last.
    packing: Option<[usize; 2]>,
    pub page_size: usize,
    /// A row for each sequence. Without pages, each has one that holds all its keys.
    pages: Vec<Vec<usize>>,
    /// A row for each token.
    selected: Option<(usize, Vec<i64>)>,
    options: Options,
}

pub fn table(shape: &[usize], entries: impl IntoIterator<Item = i64>) -> Strided {
    Strided::plain(DType::I32, shape, &entries.into_iter().map(|entry| entry as f32).collect::<Vec<_>>())
}

impl Batch {
    pub fn draw(random: &mut Rng, menu: &Menu, options: Options) -> Self {
        let sequences = if menu.shares_prefixes { random.usize(2..7) } else { random.usize(1..4) };
        let most_queries = one_of(random, menu.most_queries);
        let most_keys = if menu.shares_prefixes { 300 } else { one_of(random, &[40, 200, 450, 700]) };
        let packing = one_of(random, &[None, None, None, None, Some([0, 0]), Some([2, 35])]);
        let page_size = one_of(random, menu.page_sizes);
        let keys_in_page = if page_size == 0 { most_keys } else { page_size };
        let slots = most_keys.div_ceil(keys_in_page);
        let mut order: Vec<usize> = (0..sequences * slots).collect();
        if page_size > 0 {
            random.shuffle(&mut order);
        }
        let mut pages: Vec<Vec<usize>> = order.chunks(slots).map(<[usize]>::to_vec).collect();
        for sequence in (1..sequences).filter(|_| menu.shares_prefixes) {
            let common = one_of(random, &[0, slots / 3, slots / 2, slots / 2, slots]);
            let before = pages[sequence - 1].clone();
            pages[sequence][..common].copy_from_slice(&before[..common]);
        }
        let has_q_lens = random.u32(..5) == 0;
        let is_left_padded = !menu.shares_prefixes && random.u32(..4) == 0;
        let mut up_to =
            |most: usize, varies: bool| if varies && random.u32(..4) > 0 { random.usize(..=most) } else { most };
        let queries: Vec<usize> = (0..sequences).map(|_| up_to(most_queries, packing.is_some())).collect();
        let valid_queries = has_q_lens.then(|| queries.iter().map(|&queries| up_to(queries, true)).collect());
        let ends = (0..sequences).map(|_| up_to(most_keys, true).max(up_to(most_keys, true)));
        let keys = ends.map(|end| if is_left_padded { end / 3..end } else { 0..end }).collect();
        let room = slots * keys_in_page;
        let mut batch = Self {
            queries,
            valid_queries,
            keys,
            most_queries,
            room,
            packing,
            page_size,
            pages,
            selected: None,
            options,
        };
        batch.selected = menu.selects.then(|| batch.draw_selection(random));
        batch
    }

    /// Keys in any order, with empty slots among them, and one of them twice.
    fn draw_selection(&self, random: &mut Rng) -> (usize, Vec<i64>) {
        let slots = one_of(random, &[5, 64, 150, 300]);
        let mut entries = vec![-1; self.tokens() * slots];
        for (sequence, keys) in self.keys.iter().enumerate() {
            for token in self.tokens_of(sequence) {
                let empty = vec![-1; slots.max(keys.end + 20) - keys.end];
                let mut row: Vec<i64> = (0..keys.end as i64).chain(empty).collect();
                random.shuffle(&mut row);
                row[1] = row[0];
                entries[token * slots..][..slots].copy_from_slice(&row[..slots]);
            }
        }
        (slots, entries)
    }

    pub fn sequences(&self) -> usize {
        self.keys.len()
    }

    /// The queries of all sequences, with any padding.
    pub fn tokens(&self) -> usize {
        self.queries.iter().chain(self.packing.iter().flatten()).sum()
    }

    pub fn tokens_of(&self, sequence: usize) -> Range<usize> {
        let start = self.packing.map_or(0, |[before, _]| before) + self.queries[..sequence].iter().sum::<usize>();
        start..start + self.queries[sequence]
    }

    pub fn valid_tokens_of(&self, sequence: usize) -> Range<usize> {
        let start = self.tokens_of(sequence).start;
        start..start + self.valid_queries.as_ref().unwrap_or(&self.queries)[sequence]
    }

    pub fn window(&self, sequence: usize, position: usize) -> Range<usize> {
        hidden::window(&self.options, self.valid_tokens_of(sequence).len(), &self.keys[sequence], position)
    }

    /// The keys in the window of any of its queries.
    fn keys_seen(&self, sequence: usize) -> Range<usize> {
        let Some(last) = self.valid_tokens_of(sequence).len().checked_sub(1) else { return 0..0 };
        self.window(sequence, 0).start..self.window(sequence, last).end
    }

    /// Whether any of the sequence's queries has selected a key, or none selects at all.
    fn is_selected(&self, sequence: usize, key: usize) -> bool {
        let Some((slots, entries)) = &self.selected else { return true };
        let tokens = self.valid_tokens_of(sequence);
        entries[tokens.start * slots..tokens.end * slots].contains(&(key as i64))
    }

    /// The shape of a tensor with these last axes for each query.
    pub fn per_query(&self, last_axes: &[usize]) -> Vec<usize> {
        let first_axes =
            if self.packing.is_some() { vec![self.tokens()] } else { vec![self.sequences(), self.most_queries] };
        [&first_axes, last_axes].concat()
    }

    /// All rows that no sequence sees are poisoned.
    pub fn cache(&self, random: &mut Rng, dtype: DType, [heads, columns]: [usize; 2]) -> Strided {
        let keys_in_page = self.room / self.pages[0].len();
        let shape = [self.sequences() * self.pages[0].len(), keys_in_page, heads, columns];
        let mut is_used = vec![false; shape[0] * keys_in_page];
        for (sequence, pages) in self.pages.iter().enumerate() {
            for key in self.keys_seen(sequence).filter(|&key| self.is_selected(sequence, key)) {
                is_used[pages[key / keys_in_page] * keys_in_page + key % keys_in_page] = true;
            }
        }
        let mut values = normal(random.u64(..), shape.iter().product(), dtype);
        hidden::poison(&mut values, heads * columns, &is_used);
        Strided::plain(dtype, &shape, &values)
    }

    /// With the pages freed that their sequence does not see.
    fn page_table(&self) -> Vec<i64> {
        let mut entries = Vec::new();
        for (sequence, pages) in self.pages.iter().enumerate() {
            let seen = self.keys_seen(sequence);
            for (slot, &page) in pages.iter().enumerate() {
                let is_used = seen.start.max(slot * self.page_size) < seen.end.min((slot + 1) * self.page_size);
                entries.push(if is_used { page as i64 } else { hidden::freed_page(slot) });
            }
        }
        entries
    }

    /// The shape and the entries of each integer tensor.
    pub fn tables(&self) -> BTreeMap<&'static str, (Vec<usize>, Vec<i64>)> {
        let sequences = self.sequences();
        let list = |entries: Vec<usize>| (vec![entries.len()], entries.into_iter().map(|entry| entry as i64).collect());
        let mut tables = BTreeMap::from([("kv_lens", list(self.keys.iter().map(|keys| keys.end).collect()))]);
        if self.keys.iter().any(|keys| keys.start > 0) {
            tables.insert("kv_starts", list(self.keys.iter().map(|keys| keys.start).collect()));
        }
        if let Some(lengths) = &self.valid_queries {
            tables.insert("q_lens", list(lengths.clone()));
        }
        if let Some([before, _]) = self.packing {
            let ends = (0..sequences).map(|sequence| self.tokens_of(sequence).end);
            tables.insert("cu_seqlens_q", list([before].into_iter().chain(ends).collect()));
        }
        if self.page_size > 0 {
            tables.insert("page_table", (vec![sequences, self.pages[0].len()], self.page_table()));
        }
        if let Some((slots, entries)) = &self.selected {
            tables.insert("key_indices", (self.per_query(&[*slots]), entries.clone()));
        }
        tables
    }
}
