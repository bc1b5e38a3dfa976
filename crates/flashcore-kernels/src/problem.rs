//! All that decides which kernels can serve a call, as a plain value.

use flashcore_runtime::check::{expect_as_planned as same, invalid};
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
