//! All that decides which kernels can serve a call, as a plain value.

use flashcore_runtime::check::{expect_as_planned as same, invalid};
use flashcore_runtime::sample::sizes_up_to;
use flashcore_runtime::{DType, Mistake, Result};

use crate::Layout;

/// The longest sequence and the most rows. A position plus a shift plus a window then fits an i32.
pub(crate) const MAX_LENGTH: usize = 1 << 29;
pub(crate) const MAX_HEAD_DIM: usize = 1024;

/// How freely the rows of `q`, `k` and `v` can be read, from least to most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Access {
    Elements,
    /// Rows are contiguous and start at multiples of 16 bytes.
    Aligned,
    /// And no stride is zero.
    Tma,
}

/// How sequences are stored, and their heads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Storage {
    pub dtype: DType,
    pub layout: Layout,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub value_dim: usize,
    pub packed_queries: bool,
    pub packed_keys: bool,
    pub key_counts: bool,
    pub page_size: Option<usize>,
}

/// What happens to the scores.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Scoring {
    pub scale_bits: u32,
    pub softcap_bits: u32,
    /// The keys seen before and after a query's own place. A causal mask is 0 after.
    pub window: [Option<usize>; 2],
    pub bottom_right: bool,
    pub mask: Option<DType>,
    pub block_mask: Option<[usize; 2]>,
    pub alibi: bool,
    pub sinks: bool,
}

impl Scoring {
    pub fn scale(&self) -> f32 {
        f32::from_bits(self.scale_bits)
    }

    pub fn softcap(&self) -> Option<f32> {
        Some(f32::from_bits(self.softcap_bits)).filter(|&cap| cap != 0.0)
    }

    /// Whether anything but a window changes or hides scores.
    pub fn is_elaborate(&self) -> bool {
        self.softcap().is_some() || self.mask.is_some() || self.block_mask.is_some() || self.alibi
    }
}

/// The sizes that may shrink from a plan to its runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Sizes {
    pub sequences: usize,
    /// The extent of `q`'s row axis: each sequence's queries, or all of a packed batch's.
    pub query_rows: usize,
    pub max_queries: usize,
    pub max_keys: usize,
}

/// A validated attention problem.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Problem {
    pub(crate) storage: Storage,
    pub(crate) scoring: Scoring,
    pub(crate) sizes: Sizes,
    pub(crate) query_heads: usize,
    pub(crate) access: Access,
    pub(crate) batch_invariant: bool,
}

impl Problem {
    /// The query heads that share a KV head.
    pub(crate) fn group(&self) -> usize {
        (self.query_heads / self.storage.kv_heads).max(1)
    }

    /// The extent of `q`'s batch axis.
    pub(crate) fn query_batches(&self) -> usize {
        if self.storage.packed_queries { 1 } else { self.sizes.sequences }
    }

    pub(crate) fn output_rows(&self) -> usize {
        self.query_batches() * self.query_heads * self.sizes.query_rows
    }

    /// What problems that share a tuning have in common. A batch-invariant one has none: it must not depend on sizes.
    pub fn class(&self) -> Option<String> {
        let Self { storage, scoring, sizes, query_heads, access, .. } = self;
        let [sequences, queries, keys] =
            [sizes.sequences, sizes.query_rows, sizes.max_keys].map(usize::next_power_of_two);
        let [before, after] =
            scoring.window.map(|side| side.map(|side| if side == 0 { 0 } else { side.next_power_of_two() }));
        let features = [
            storage.packed_queries.then(|| "packed_q".into()),
            storage.packed_keys.then(|| "packed_k".into()),
            storage.key_counts.then(|| "lengths".into()),
            storage.page_size.map(|size| format!("page={size}")),
            before.map(|keys| format!("before={keys}")),
            after.map(|keys| format!("after={keys}")),
            scoring.mask.map(|dtype| format!("mask={dtype}")),
            scoring.block_mask.map(|[rows, columns]| format!("blocks={rows}x{columns}")),
            scoring.softcap().map(|_| "softcap".into()),
            scoring.alibi.then(|| "alibi".into()),
            (*access != Access::Tma).then(|| format!("{access:?}").to_lowercase()),
        ];
        let Storage { dtype, kv_heads, head_dim, value_dim, .. } = storage;
        let sizes = format!(
            "attention {dtype} heads={query_heads}/{kv_heads} d={head_dim}/{value_dim} b={sequences} q={queries} k={keys}"
        );
        (!self.batch_invariant)
            .then(|| features.into_iter().flatten().fold(sizes, |class, feature: String| format!("{class} {feature}")))
    }

    /// Itself with room for more keys, if it has so few queries that it is a step of a generation. One plan then serves
    /// the whole generation.
    pub fn with_room_to_grow(&self) -> Self {
        let is_decoding = self.sizes.query_rows <= 4 && !self.is_ragged();
        let max_keys =
            if is_decoding { self.sizes.max_keys.next_power_of_two().max(1 << 15) } else { self.sizes.max_keys };
        Self { sizes: Sizes { max_keys, ..self.sizes }, ..*self }
    }

    /// Itself, and a range of the problems that it admits.
    pub fn smaller(&self) -> Vec<Self> {
        let mut problems = Vec::new();
        for sequences in sizes_up_to(self.sizes.sequences) {
            for query_rows in sizes_up_to(self.sizes.query_rows) {
                let keys = sizes_up_to(self.sizes.max_keys).filter(|&keys| keys >= query_rows.min(self.sizes.max_keys));
                let sizes = keys.map(|max_keys| Sizes { sequences, query_rows, max_queries: query_rows, max_keys });
                problems.extend(
                    sizes.flat_map(|sizes| [Self { sizes, ..*self }, Self { sizes, ..*self }.with_room_to_grow()]),
                );
            }
        }
        problems.dedup();
        problems
    }

    /// Whether `q` is packed, so that it may have rows outside every sequence.
    pub fn is_packed(&self) -> bool {
        self.storage.packed_queries
    }

    /// Whether lengths are read from tensors, so that a run on a GPU can find a bad one.
    pub fn is_ragged(&self) -> bool {
        self.storage.packed_queries || self.storage.packed_keys || self.storage.key_counts
    }

    /// Checks that a kernel built for this problem can run `other`: the same but for smaller sizes.
    pub fn admits(&self, other: &Self) -> Result<()> {
        self.storage.admits(&other.storage)?;
        let (planned, given) = (&self.scoring, &other.scoring);
        same(Mistake::Shape, "q", "heads", self.query_heads, other.query_heads)?;
        same(Mistake::DType, "mask", "type", planned.mask, given.mask)?;
        same(Mistake::Shape, "block_mask", "block", planned.block_mask, given.block_mask)?;
        same(Mistake::Value, "alibi_slopes", "presence", planned.alibi, given.alibi)?;
        same(Mistake::Value, "sinks", "presence", planned.sinks, given.sinks)?;
        for (argument, what, most, got) in [
            ("q", "sequences", self.sizes.sequences, other.sizes.sequences),
            ("q", "queries", self.sizes.query_rows, other.sizes.query_rows),
            ("k", "keys", self.sizes.max_keys, other.sizes.max_keys),
        ] {
            if got > most {
                return Err(invalid(Mistake::Shape, argument, format!("at most the plan's {most} {what}"), got));
            }
        }
        if other.access < self.access {
            let expected = "contiguous rows at multiples of 16 bytes and no new stride of zero, as in the plan";
            return Err(invalid(Mistake::Stride, "q, k or v", expected, "other strides or alignment"));
        }
        Ok(())
    }
}

impl Storage {
    pub fn admits(&self, other: &Self) -> Result<()> {
        same(Mistake::DType, "k", "type", self.dtype, other.dtype)?;
        same(Mistake::Shape, "k", "heads", self.kv_heads, other.kv_heads)?;
        same(Mistake::Shape, "k", "head size", self.head_dim, other.head_dim)?;
        same(Mistake::Shape, "v", "head size", self.value_dim, other.value_dim)?;
        same(Mistake::Value, "cu_seqlens_q", "presence", self.packed_queries, other.packed_queries)?;
        same(Mistake::Value, "cu_seqlens_k", "presence", self.packed_keys, other.packed_keys)?;
        same(Mistake::Value, "kv_lens", "presence", self.key_counts, other.key_counts)?;
        same(Mistake::Shape, "page_table", "page size", self.page_size, other.page_size)
    }
}
