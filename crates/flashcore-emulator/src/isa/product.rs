//! The operands and the arithmetic that `mma.sync` and `wgmma` share.

use std::sync::LazyLock;

use half::{bf16, f16};

use super::decoder::Decoder;
use super::float8::{Float8, add_coarsely};
use crate::fault::Result;
use crate::machine::{Slot, Step};

/// The steps along k of a product of 8-bit values. One of 16-bit values has half as many.
const MOST_STEPS: usize = 32;

/// 16 rows of A, or 8 columns of B, by the steps along k.
pub(super) type Fragment<const ROWS: usize> = [[f32; ROWS]; MOST_STEPS];

/// The type of an operand, as the value of each bit pattern.
#[derive(Clone, Copy)]
pub(super) enum Format {
    Half(&'static [f32; 1 << 16]),
    Byte(&'static [f32; 1 << 8]),
}

impl Format {
    fn decode(d: &mut Decoder) -> Result<Self> {
        fn table(value: fn(u16) -> f32) -> Box<[f32; 1 << 16]> {
            (0..=u16::MAX).map(value).collect::<Box<[f32]>>().try_into().expect("one value for each pattern")
        }
        static F16: LazyLock<Box<[f32; 1 << 16]>> = LazyLock::new(|| table(|bits| f16::from_bits(bits).to_f32()));
        static BF16: LazyLock<Box<[f32; 1 << 16]>> = LazyLock::new(|| table(|bits| bf16::from_bits(bits).to_f32()));
        match d.kind()?.0 {
            "f16" => Ok(Self::Half(&F16)),
            "bf16" => Ok(Self::Half(&BF16)),
            name => Float8::named(name).map(|float| Self::Byte(float.values())).ok_or_else(|| d.unknown()),
        }
    }

    /// Takes the types of the sum, of A and of B. Only 8-bit operands may differ.
    pub fn of_operands(d: &mut Decoder) -> Result<[Self; 2]> {
        let has_f32_sums = d.kind()?.0 == "f32";
        let formats = [Self::decode(d)?, Self::decode(d)?];
        let go_together = match formats {
            [Self::Half(a), Self::Half(b)] => std::ptr::eq(a, b),
            [a, b] => a.size() == b.size(),
        };
        if has_f32_sums && go_together { Ok(formats) } else { Err(d.unknown()) }
    }

    /// Of a value, in bytes.
    pub fn size(self) -> usize {
        match self {
            Self::Half(_) => 2,
            Self::Byte(_) => 1,
        }
    }

    /// The steps along k of one product.
    pub fn steps(self) -> usize {
        MOST_STEPS / self.size()
    }

    /// The value at place `at` of `bytes`.
    #[inline]
    pub fn value(self, bytes: &[u8], at: usize) -> f32 {
        match self {
            Self::Half(values) => values[usize::from(u16::from_le_bytes([bytes[2 * at], bytes[2 * at + 1]]))],
            Self::Byte(values) => values[usize::from(bytes[at])],
        }
    }

    /// An operand held in registers. Each register is 8 rows of 16 bytes, and they run down the rows first.
    pub fn fragment<const ROWS: usize>(self, step: &Step, registers: &[Slot]) -> Fragment<ROWS> {
        let values_in_word = 4 / self.size();
        let mut fragment = [[0.0; ROWS]; MOST_STEPS];
        for (index, &slot) in registers.iter().enumerate() {
            for (lane, word) in step.read::<u32>(slot).into_iter().enumerate() {
                let row = lane / 4 + 8 * (index % (ROWS / 8));
                let first_step = values_in_word * (lane % 4 + 4 * (index / (ROWS / 8)));
                for at in 0..values_in_word {
                    fragment[first_step + at][row] = self.value(&word.to_le_bytes(), at);
                }
            }
        }
        fragment
    }

    /// A 16×8 tile of `a · b + c`, as its four registers.
    pub fn multiply_add(self, a: &Fragment<16>, b: &Fragment<8>, mut c: [[f32; 32]; 4]) -> [[f32; 32]; 4] {
        for row in 0..16 {
            let place = |column: usize| (2 * (row / 8) + column % 2, 4 * (row % 8) + column / 2);
            let before = std::array::from_fn(|column| c[place(column).0][place(column).1]);
            let after = match self {
                Self::Half(_) => add_finely(before, a, row, b),
                Self::Byte(_) => add_coarsely(before, &std::array::from_fn(|k| a[k][row]), b),
            };
            for (column, sum) in after.into_iter().enumerate() {
                c[place(column).0][place(column).1] = sum;
            }
        }
        c
    }
}

/// Tensor cores add 16-bit products with bits to spare, and round the sum toward zero.
#[inline]
fn add_finely(before: [f32; 8], a: &Fragment<16>, row: usize, b: &Fragment<8>) -> [f32; 8] {
    const DROPPED_BITS: u32 = f64::MANTISSA_DIGITS - f32::MANTISSA_DIGITS;
    let mut sums = [0.0; 8];
    for (a, b) in a.iter().zip(b).take(MOST_STEPS / 2) {
        for (sum, &b) in sums.iter_mut().zip(b) {
            *sum += f64::from(a[row]) * f64::from(b);
        }
    }
    std::array::from_fn(|column| {
        let sum = sums[column] + f64::from(before[column]);
        f64::from_bits(sum.to_bits() >> DROPPED_BITS << DROPPED_BITS) as f32
    })
}
