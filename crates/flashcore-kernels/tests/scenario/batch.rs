//! The description of one call.

use std::collections::BTreeMap;
use std::ops::Range;

use fastrand::Rng;
use flashcore_kernels::{Alignment, Options};
use flashcore_runtime::DType;
use flashcore_runtime::testing::Strided;

use super::side::{Side, Storage, Table};

/// How tensors lie in memory.
pub type Lay = fn(&mut Rng, DType, &[usize], &[f32]) -> Strided;
pub const PLAIN: Lay = |_, dtype, shape, values| Strided::plain(dtype, shape, values);

/// Entries of a page table that are in no cache.
const FREED_PAGES: [i64; 2] = [-1, 1 << 23];

pub struct Batch {
    pub options: Options,
    /// Of the queries, and of the keys and values.
    pub dtype: DType,
    pub cache_dtype: DType,
    pub queries: Side,
    pub keys: Side,
    /// Of Q and K, and of V.
    pub head_dims: [usize; 2],
    pub is_latent: bool,
    /// Whether all sequences read the first one's K, and its V, through a stride of zero.
    pub broadcasts: [bool; 2],
    pub lay: Lay,
    /// Optional inputs, by name, but for the lengths, offsets and indices.
    pub extras: BTreeMap<&'static str, Strided>,
    pub mask_block: [usize; 2],
    /// `key_indices`, with a row for each token.
    pub selected: Option<Table>,
    pub fills_padding: bool,
    pub has_d_lse: bool,
    pub mask_gradient: bool,
    /// What the rules capture, and the numbers of those whose gradients are wanted.
    pub tables: Vec<Strided>,
    pub table_gradients: Vec<usize>,
    /// Whether the mask rule hides a key from all queries.
    pub is_ruled_out: fn(usize) -> bool,
    /// What `d_out` is multiplied by.
    pub loss_scale: f32,
}

impl Batch {
    pub fn plain(dtype: DType, queries: Side, keys: Side, head_dim: usize, options: Options) -> Self {
        Self {
            options,
            dtype,
            cache_dtype: dtype,
            queries,
            keys,
            head_dims: [head_dim; 2],
            is_latent: false,
            broadcasts: [false; 2],
            lay: PLAIN,
            extras: BTreeMap::new(),
            mask_block: [1, 1],
            selected: None,
            fills_padding: false,
            has_d_lse: false,
            mask_gradient: false,
            tables: Vec::new(),
            table_gradients: Vec::new(),
            is_ruled_out: |_| false,
            loss_scale: 1.0,
        }
    }

    /// The valid keys in the window of a sequence's query.
    pub fn window(&self, sequence: usize, position: usize) -> Range<usize> {
        let keys = &self.keys.valid[sequence];
        let is_bottom_right = self.options.alignment == Some(Alignment::BottomRight);
        let shift = if is_bottom_right { keys.end as isize - self.queries.valid[sequence].end as isize } else { 0 };
        let place = position as isize + shift;
        let [before, after] = self.options.window;
        let after = if self.options.causal { Some(0) } else { after };
        let start = before.map_or(0, |before| place - before as isize);
        let end = after.map_or(isize::MAX, |after| place + after as isize + 1);
        let clamped = |key: isize| key.clamp(keys.start as isize, keys.end as isize) as usize;
        clamped(start)..clamped(end)
    }

    /// The keys in the window of any of a sequence's queries.
    pub fn keys_in_windows(&self, sequence: usize) -> Range<usize> {
        let Some(last) = self.queries.valid[sequence].end.checked_sub(1) else { return 0..0 };
        self.window(sequence, 0).start..self.window(sequence, last).end
    }

    /// With the pages freed that their sequence does not see.
    fn page_table(&self) -> Option<Table> {
        let Storage::Paged { page_size, pages } = &self.keys.storage else { return None };
        let mut entries = Vec::new();
        for (sequence, pages) in pages.iter().enumerate() {
            let seen = self.keys_in_windows(sequence);
            for (slot, &page) in pages.iter().enumerate() {
                let is_used = seen.start.max(slot * page_size) < seen.end.min((slot + 1) * page_size);
                entries.push(if is_used { page as i64 } else { FREED_PAGES[slot % 2] });
            }
        }
        Some((vec![pages.len(), pages[0].len()], entries))
    }

    /// Its lengths, offsets, pages and selected keys, by name.
    pub fn index_tables(&self) -> Vec<(&'static str, Table)> {
        let [cu_seqlens_q, q_lens, _] = self.queries.tables();
        let [cu_seqlens_k, kv_lens, kv_starts] = self.keys.tables();
        let tables = [
            ("cu_seqlens_q", cu_seqlens_q),
            ("q_lens", q_lens),
            ("cu_seqlens_k", cu_seqlens_k),
            ("kv_lens", kv_lens),
            ("kv_starts", kv_starts),
            ("page_table", self.page_table()),
            ("key_indices", self.selected.clone()),
        ];
        tables.into_iter().filter_map(|(name, table)| Some((name, table?))).collect()
    }
}

pub fn index_tensor((shape, entries): &Table) -> Strided {
    Strided::plain(DType::I32, shape, &entries.iter().map(|&entry| entry as f32).collect::<Vec<_>>())
}
