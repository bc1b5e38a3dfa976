//! The dense masks that models bring, such as `mask=padding`.

use anyhow::{Result, bail, ensure};
use flashcore_api::{DType, bf16, f16};
use serde::Serialize;

use crate::inputs::Periodic;

/// A mask is built on the host an entry at a time.
const MAX_ENTRIES: usize = 1 << 28;
/// An odd number with well-mixed bits: 2⁶⁴ over the golden ratio.
const MIXER: u64 = 0x9e37_79b9_7f4a_7c15;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
enum Kind {
    /// Booleans for each sequence's keys. Lengths fall evenly from all of the keys towards a quarter.
    Padding,
    /// Booleans for each sequence's queries and keys: that, and causality.
    CausalPadding,
    /// The same as 0 and the type's lowest number, as Transformers' eager attention has it.
    Eager,
    /// Booleans for each sequence's queries and keys, of which half are true.
    Random,
    /// A number for each head's queries and keys.
    Bias,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Mask {
    kind: Kind,
    /// Those of the scores: sequences, heads, queries and keys.
    extents: [usize; 4],
}

impl Mask {
    pub fn new(name: &str, extents: [usize; 4]) -> Result<Self> {
        let kind = match name {
            "padding" => Kind::Padding,
            "causal-padding" => Kind::CausalPadding,
            "eager" => Kind::Eager,
            "random" => Kind::Random,
            "bias" => Kind::Bias,
            _ => bail!("mask: expected padding, causal-padding, eager, random or bias"),
        };
        let mask = Self { kind, extents };
        ensure!(
            mask.shape().into_iter().fold(1, usize::saturating_mul) <= MAX_ENTRIES,
            "mask: it has over 2^28 entries"
        );
        Ok(mask)
    }

    fn shape(&self) -> [usize; 4] {
        let [sequences, heads, queries, keys] = self.extents;
        match self.kind {
            Kind::Padding => [sequences, 1, 1, keys],
            Kind::CausalPadding | Kind::Eager | Kind::Random => [sequences, 1, queries, keys],
            Kind::Bias => [1, heads, queries, keys],
        }
    }

    /// Every query sees the first key, since peers differ on a row that sees none.
    pub fn shows(&self, sequence: usize, position: usize, key: usize) -> bool {
        let [sequences, _, queries, keys] = self.extents;
        let is_valid = key < keys - 3 * keys * sequence / (4 * sequences);
        key == 0
            || match self.kind {
                Kind::Padding => is_valid,
                Kind::CausalPadding | Kind::Eager => is_valid && key + queries <= position + keys,
                Kind::Random => {
                    let mixed = (((sequence * queries + position) * keys + key) as u64).wrapping_mul(MIXER);
                    (mixed ^ mixed >> 32).wrapping_mul(MIXER) >> 63 == 0
                }
                Kind::Bias => true,
            }
    }

    /// What its tensor adds to a score that it shows.
    pub fn bias(&self, tensor: &Periodic, head: usize, position: usize, key: usize) -> f64 {
        let [_, _, queries, keys] = self.extents;
        if self.kind == Kind::Bias { tensor.at((head * queries + position) * keys + key) } else { 0.0 }
    }

    pub fn tensor(&self, seed: u64, dtype: DType) -> Result<Periodic> {
        let shape = self.shape();
        let [_, _, rows, keys] = shape;
        let shown = (0..shape.iter().product()).map(|at| self.shows(at / keys / rows, at / keys % rows, at % keys));
        match self.kind {
            Kind::Padding | Kind::CausalPadding | Kind::Random => Ok(Periodic::booleans(shown, &shape)),
            Kind::Eager => {
                let lowest = match dtype {
                    DType::F16 => f16::MIN.to_f32(),
                    DType::BF16 => bf16::MIN.to_f32(),
                    _ => f32::MIN,
                };
                Periodic::floats(shown.map(|is_shown| if is_shown { 0.0 } else { lowest }).collect(), dtype, &shape)
            }
            Kind::Bias => Periodic::normal(seed, dtype, &shape),
        }
    }
}
