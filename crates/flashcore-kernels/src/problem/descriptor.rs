//! All that decides which kernels can serve a call, as a plain value.

use flashcore_runtime::check::{expect_as_planned as same, invalid};
use flashcore_runtime::sample::sizes_up_to;
use flashcore_runtime::{DType, Float, Format, Mistake, Result};

use super::dropout::Dropout;
use super::options::Layout;
use crate::expression::{Routine, Rules};

/// The longest sequence and the most rows. A position plus a shift plus a window then fits an i32.
pub(crate) const MAX_LENGTH: usize = 1 << 29;
pub(crate) const MAX_HEAD_DIM: usize = 1024;
/// A step of a generation has at most this many queries in each sequence.
const DECODED_QUERIES: usize = 4;
/// All steps of a generation up to this many keys are of one class.
const DECODED_KEYS: usize = 1 << 15;
/// In a packed batch the count of sequences says little about the work, so its classes are this far apart.
const PACKED_SEQUENCES_STEP: usize = 16;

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
    /// The type of the output. Only `query` and `cache` say how the inputs are stored.
    pub float: Float,
    pub query: Format,
    pub cache: Format,
    /// Whether a value is the first columns of its key.
    pub latent: bool,
    pub layout: Layout,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub value_dim: usize,
    pub packed_queries: bool,
    pub packed_keys: bool,
    pub has_q_lens: bool,
    pub has_kv_lens: bool,
    pub has_kv_starts: bool,
    pub page_size: Option<usize>,
}

/// What a dense mask holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum MaskType {
    Boolean,
    Additive(Float),
}

impl MaskType {
    pub fn dtype(self) -> DType {
        match self {
            Self::Boolean => DType::Bool,
            Self::Additive(float) => float.dtype(),
        }
    }
}

/// What happens to the scores.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Scoring {
    pub scale_bits: u32,
    pub softcap_bits: u32,
    /// The keys seen before and after a query's own place. A causal mask is 0 after.
    pub window: [Option<usize>; 2],
    pub bottom_right: bool,
    pub mask: Option<MaskType>,
    pub block_mask: Option<[usize; 2]>,
    pub alibi: bool,
    pub sinks: bool,
    pub dropout: Option<Dropout>,
    pub draft_mask: bool,
    /// Whether there are 8-bit values, whose scales go into the scores and the output.
    pub has_scales: bool,
    pub rules: Option<Rules>,
}

impl Scoring {
    pub fn scale(&self) -> f32 {
        f32::from_bits(self.scale_bits)
    }

    pub fn softcap(&self) -> Option<f32> {
        Some(f32::from_bits(self.softcap_bits)).filter(|&cap| cap != 0.0)
    }

    pub fn score_rule(&self) -> Option<&'static Routine> {
        self.rules?.0.score.as_ref()
    }

    pub fn mask_rule(&self) -> Option<&'static Routine> {
        self.rules?.0.mask.as_ref()
    }

    /// Whether a logit's derivative by its scaled dot product is anything but 1.
    pub fn has_derivative(&self) -> bool {
        self.softcap().is_some() || self.rules.is_some_and(|rules| rules.0.slope.is_some())
    }

    /// Whether any number at all may be added to a score.
    pub fn has_bias(&self) -> bool {
        matches!(self.mask, Some(MaskType::Additive(_))) || self.score_rule().is_some()
    }

    pub fn has_masks(&self) -> bool {
        self.mask.is_some() || self.block_mask.is_some() || self.mask_rule().is_some()
    }

    /// Whether anything but a window changes or hides scores.
    pub fn is_elaborate(&self) -> bool {
        let has_biases = self.alibi || self.score_rule().is_some();
        self.softcap().is_some() || self.has_masks() || has_biases || self.draft_mask || self.dropout.is_some()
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
    /// The slots that each query has in `key_indices`.
    pub(crate) selected_keys: Option<usize>,
    /// Whether the caller asks for it, and the rules allow it.
    pub(crate) shares_prefixes: bool,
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

    /// The queries of a sequence, if packed ones are all equally long.
    pub(crate) fn typical_queries(&self) -> usize {
        self.sizes.query_rows.div_ceil(if self.storage.packed_queries { self.sizes.sequences.max(1) } else { 1 })
    }

    /// The keys of a sequence, if packed ones are all equally long and caches are full. With selected keys, those of a query.
    pub(crate) fn typical_keys(&self) -> usize {
        let sequences = if self.storage.packed_keys { self.sizes.sequences.max(1) } else { 1 };
        self.selected_keys.unwrap_or(self.sizes.max_keys.div_ceil(sequences))
    }

    /// The most keys that one tile of queries goes through.
    pub(crate) fn most_keys_seen(&self) -> usize {
        let Sizes { max_queries, max_keys, .. } = self.sizes;
        let [before, after] = self.scoring.window.map(|side| side.unwrap_or(max_keys));
        // The first query of a top-left alignment has no key before it.
        let before = if self.scoring.bottom_right { before } else { 0 };
        self.selected_keys.unwrap_or(max_keys.min(before + max_queries + after))
    }

    pub(crate) fn output_rows(&self) -> usize {
        self.query_batches() * self.query_heads * self.sizes.query_rows
    }

    /// The largest sizes of its class: each rounded up to a power of two, or further where the choice of a kernel does
    /// not depend on it.
    pub(crate) fn class_sizes(&self) -> Sizes {
        let mut sequences = self.sizes.sequences.next_power_of_two();
        let query_rows = self.sizes.query_rows.next_power_of_two();
        let mut max_keys = self.sizes.max_keys.next_power_of_two();
        let is_packed = self.storage.packed_queries;
        let is_decoding = query_rows <= DECODED_QUERIES * if is_packed { sequences } else { 1 };
        if is_decoding && !self.storage.packed_keys {
            max_keys = max_keys.max(DECODED_KEYS);
        }
        if is_packed && is_decoding {
            sequences = sequences.max(query_rows);
        } else if is_packed {
            let coarse = PACKED_SEQUENCES_STEP.pow(sequences.ilog2().div_ceil(PACKED_SEQUENCES_STEP.ilog2()));
            sequences = coarse.min(query_rows / (2 * DECODED_QUERIES));
        }
        Sizes { sequences, query_rows, max_queries: query_rows, max_keys }
    }

    /// Its shape and features in a few words, as a tuning table names its class.
    pub(crate) fn describe(&self) -> String {
        let Self { storage, scoring, sizes, query_heads, access, .. } = self;
        let Storage { query, cache, kv_heads, head_dim, value_dim, .. } = storage;
        let mut words = vec![
            format!("attention {query} heads={query_heads}/{kv_heads} d={head_dim}/{value_dim}"),
            format!("b={} q={} k={}", sizes.sequences, sizes.query_rows, sizes.max_keys),
        ];
        let add_flags = |flags: &[(bool, &str)], words: &mut Vec<String>| {
            words.extend(flags.iter().filter(|(is_set, _)| *is_set).map(|(_, name)| name.to_string()));
        };
        add_flags(&[(storage.packed_queries, "packed_q"), (storage.packed_keys, "packed_k")], &mut words);
        add_flags(&[(storage.has_kv_lens || storage.has_q_lens || storage.has_kv_starts, "lengths")], &mut words);
        words.extend(storage.page_size.map(|size| format!("page={size}")));
        for (name, side) in ["before", "after"].into_iter().zip(scoring.window) {
            words.extend(side.map(|keys| format!("{name}={}", if keys == 0 { 0 } else { keys.next_power_of_two() })));
        }
        words.extend(scoring.mask.map(|mask| format!("mask={}", mask.dtype())));
        words.extend(scoring.block_mask.map(|[rows, columns]| format!("blocks={rows}x{columns}")));
        add_flags(&[(scoring.softcap().is_some(), "softcap"), (scoring.alibi, "alibi")], &mut words);
        add_flags(&[(scoring.dropout.is_some(), "dropout")], &mut words);
        add_flags(
            &[(storage.latent, "latent"), (scoring.draft_mask, "drafts"), (self.shares_prefixes, "shared")],
            &mut words,
        );
        words.extend(self.selected_keys.map(|keys| format!("selected={keys}")));
        words.extend(scoring.rules.map(|rules| format!("rules={:016x}", rules.digest())));
        if cache != query {
            words.push(format!("cache={cache}"));
        }
        if *access != Access::Tma {
            words.push(format!("{access:?}").to_lowercase());
        }
        words.join(" ")
    }

    /// Itself and a range of the problems that it admits, each also rounded up to its class.
    pub(crate) fn with_smaller_sizes(&self) -> Vec<Self> {
        let mut problems = Vec::new();
        for sequences in sizes_up_to(self.sizes.sequences) {
            for query_rows in sizes_up_to(self.sizes.query_rows) {
                let least_keys = query_rows.min(self.sizes.max_keys);
                for max_keys in sizes_up_to(self.sizes.max_keys).filter(|&keys| keys >= least_keys) {
                    let exact =
                        Self { sizes: Sizes { sequences, query_rows, max_queries: query_rows, max_keys }, ..*self };
                    problems.push(exact);
                    problems.push(Self { sizes: exact.class_sizes(), ..exact });
                }
            }
        }
        problems.dedup();
        problems
    }

    /// Whether `q` may have rows outside every sequence, which a run does not write.
    pub fn may_skip_rows(&self) -> bool {
        self.storage.packed_queries || self.storage.has_q_lens
    }

    /// Whether a run on a GPU can find a bad length or index.
    pub fn may_find_faults(&self) -> bool {
        self.is_ragged() || self.selected_keys.is_some()
    }

    /// Whether lengths are read from tensors.
    pub fn is_ragged(&self) -> bool {
        self.may_skip_rows() || self.storage.packed_keys || self.storage.has_kv_lens || self.storage.has_kv_starts
    }

    /// Checks that a kernel built for this problem can run `other`: the same but for smaller sizes.
    pub(crate) fn expect_admitted(&self, other: &Self) -> Result<()> {
        self.storage.admits(&other.storage)?;
        same(Mistake::DType, "q", "type", self.storage.query.dtype(), other.storage.query.dtype())?;
        same(Mistake::Value, "latent", "presence", self.storage.latent, other.storage.latent)?;
        let planned = &self.scoring;
        let given = &other.scoring;
        same(Mistake::Shape, "q", "heads", self.query_heads, other.query_heads)?;
        same(Mistake::DType, "mask", "type", planned.mask.map(MaskType::dtype), given.mask.map(MaskType::dtype))?;
        same(Mistake::Shape, "block_mask", "block", planned.block_mask, given.block_mask)?;
        same(Mistake::Value, "alibi_slopes", "presence", planned.alibi, given.alibi)?;
        same(Mistake::Value, "sinks", "presence", planned.sinks, given.sinks)?;
        same(Mistake::Value, "draft_mask", "presence", planned.draft_mask, given.draft_mask)?;
        same(Mistake::Value, "key_indices", "presence", self.selected_keys.is_some(), other.selected_keys.is_some())?;
        for (argument, what, most, got) in [
            ("q", "sequences", self.sizes.sequences, other.sizes.sequences),
            ("q", "queries", self.sizes.query_rows, other.sizes.query_rows),
            ("k", "keys", self.sizes.max_keys, other.sizes.max_keys),
            ("key_indices", "slots", self.selected_keys.unwrap_or(0), other.selected_keys.unwrap_or(0)),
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

/// The type of the output, and of the products, for queries of `format`.
pub(super) fn output_float(format: Format) -> Float {
    if let Format::Float(float) = format { float } else { Float::BF16 }
}

impl Storage {
    /// The bytes that a key and its value take in the cache.
    pub fn key_bytes(&self) -> usize {
        (self.head_dim + if self.latent { 0 } else { self.value_dim }) * self.cache.size()
    }

    pub fn admits(&self, other: &Self) -> Result<()> {
        same(Mistake::DType, "k", "type", self.cache.dtype(), other.cache.dtype())?;
        same(Mistake::Shape, "k", "heads", self.kv_heads, other.kv_heads)?;
        same(Mistake::Shape, "k", "head size", self.head_dim, other.head_dim)?;
        same(Mistake::Shape, "v", "head size", self.value_dim, other.value_dim)?;
        same(Mistake::Value, "cu_seqlens_q", "presence", self.packed_queries, other.packed_queries)?;
        same(Mistake::Value, "cu_seqlens_k", "presence", self.packed_keys, other.packed_keys)?;
        same(Mistake::Value, "q_lens", "presence", self.has_q_lens, other.has_q_lens)?;
        same(Mistake::Value, "kv_starts", "presence", self.has_kv_starts, other.has_kv_starts)?;
        same(Mistake::Value, "kv_lens", "presence", self.has_kv_lens, other.has_kv_lens)?;
        same(Mistake::Shape, "page_table", "page size", self.page_size, other.page_size)
    }
}
