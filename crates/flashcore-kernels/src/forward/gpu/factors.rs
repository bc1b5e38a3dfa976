//! The types that tensor cores multiply for a problem.

use flashcore_runtime::compile::Source;
use flashcore_runtime::{Float, Float8, Format, Half};

use crate::problem::Storage;

/// Widening four 8-bit values takes a thread this many instructions, where the hardware converts them.
const WIDEN_TO_F16: f64 = 2.0;
const WIDEN_TO_BF16: f64 = 8.0;

/// `KeyFactor` and `ValueFactor` in `params.cuh`.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Factors {
    pub key: Format,
    pub value: Format,
}

impl Factors {
    /// Both products in 8 bits.
    pub const BYTES: Self = Self { key: Format::Float8(Float8::E4M3), value: Format::Float8(Float8::E4M3) };

    /// The 16-bit types that hold the operands exactly, or their terms if queries are f32. GPUs widen to f16 fastest,
    /// so values of 8 bits become that even beside bf16 queries.
    pub fn of(storage: &Storage) -> Self {
        let [key, value] = match (storage.query, storage.cache) {
            (Format::Float(Float::F32), _) | (_, Format::Float(Float::BF16)) => [Half::BF16; 2],
            (Format::Float(Float::BF16), _) => [Half::BF16, Half::F16],
            (Format::Float(Float::F16) | Format::Float8(_), _) => [Half::F16; 2],
        };
        Self { key: key.into(), value: value.into() }
    }

    /// For a kernel whose values are its widened keys.
    pub fn shared(self) -> Self {
        Self { value: self.key, ..self }
    }

    /// The instructions of one thread that widen a key and its value, of these many columns.
    pub fn widening(&self, cache: Format, [key_columns, value_columns]: [usize; 2]) -> f64 {
        let each = |factor: Format| match factor {
            _ if factor.size() <= cache.size() => 0.0,
            Format::Float(Float::BF16) => WIDEN_TO_BF16 / 4.0,
            _ => WIDEN_TO_F16 / 4.0,
        };
        each(self.key) * key_columns as f64 + each(self.value) * value_columns as f64
    }

    pub fn configure(&self, source: Source) -> Source {
        source.set_type("KeyFactor", self.key.dtype()).set_type("ValueFactor", self.value.dtype())
    }
}
