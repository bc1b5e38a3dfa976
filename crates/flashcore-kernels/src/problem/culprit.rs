//! The errors for a length or a page that is out of range, which only a run can find.

use std::fmt::Display;

use flashcore_runtime::check::invalid;
use flashcore_runtime::{Error, Mistake};

/// A GPU reports `(sequence + 1) * CULPRITS + culprit`. Sequences past this one are reported as this one.
const LAST_REPORTED_SEQUENCE: usize = (1 << 27) - 1;
const CULPRITS: usize = 16;

/// The arguments whose values can be at fault, numbered as in `sequence.cuh`. A bad value can put earlier ones out of
/// range as well, and the greatest number is the one that is reported.
#[derive(Clone, Copy)]
pub(crate) enum Culprit {
    KeyIndices,
    Rotary,
    PageTable,
    KvStarts,
    KvLens,
    QLens,
    CuSeqlensK,
    CuSeqlensQ,
}

impl Culprit {
    const ALL: [Self; 8] = [
        Self::KeyIndices,
        Self::Rotary,
        Self::PageTable,
        Self::KvStarts,
        Self::KvLens,
        Self::QLens,
        Self::CuSeqlensK,
        Self::CuSeqlensQ,
    ];

    pub fn error(self, sequence: impl Display, got: impl Display) -> Error {
        let offsets = "offsets that do not decrease, and stay within the tensor and any mask";
        let (argument, expected) = match self {
            Self::KeyIndices => ("key_indices", "indices of the sequence's valid keys, or -1"),
            Self::Rotary => ("rotary", "positions that the tables of cosines and sines have rows for"),
            Self::CuSeqlensQ => ("cu_seqlens_q", offsets),
            Self::CuSeqlensK => ("cu_seqlens_k", offsets),
            Self::KvLens => ("kv_lens", "a length that the cache has room for, and that counts any appended keys"),
            Self::PageTable => ("page_table", "pages that are in the cache"),
            Self::KvStarts => ("kv_starts", "a start that is not past the end of the sequence's keys"),
            Self::QLens => ("q_lens", "a length that the queries have room for"),
        };
        invalid(Mistake::Index, argument, expected, format!("{got} for sequence {sequence}"))
    }

    /// The error that a GPU meant by its fault word.
    pub fn from_word(word: u32) -> Error {
        let culprit = Self::ALL[word as usize % CULPRITS % Self::ALL.len()];
        let sequence = (word as usize / CULPRITS).saturating_sub(1);
        let or_later = if sequence == LAST_REPORTED_SEQUENCE { " or a later one" } else { "" };
        culprit.error(format_args!("{sequence}{or_later}"), "a value out of range")
    }
}
