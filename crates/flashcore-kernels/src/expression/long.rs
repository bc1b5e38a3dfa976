//! Whole numbers of 64 bits. Each carries the range that it can lie in, and is one i32 wherever that range fits one.

use std::ops::{Add, BitAnd, BitOr, BitXor, Div, Mul, Neg, Rem, Sub};

use super::node::{HIGH_WORD, LOW_WORD, Op};
use super::recorder::RuleBuilder;
use super::table::Table;
use super::values::{Bool, Float, Int};

/// The least and the greatest. An i128 holds any sum or product of two i64.
type Range = [i128; 2];

const INTS: Range = [i32::MIN as i128, i32::MAX as i128];
const LONGS: Range = [i64::MIN as i128, i64::MAX as i128];

/// An i64 in a rule. Arithmetic wraps. `/` and `%` round down, and give 0 for a divisor of 0.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Long<'b> {
    low: Int<'b>,
    /// There unless the range fits an i32.
    high: Option<Int<'b>>,
    range: Range,
}

impl<'b> Long<'b> {
    /// The rule means nothing in a call where `value` is outside `range`.
    pub fn within(value: Int<'b>, range: [i32; 2]) -> Self {
        Self { low: value, high: None, range: range.map(i128::from) }
    }

    /// A constant, which is compiled in.
    pub fn literal(builder: &'b RuleBuilder, value: i64) -> Self {
        Self::new([value.into(); 2], builder.int(value as i32), || builder.int((value >> 32) as i32))
    }

    /// An entry of a [`RuleBuilder::long_table`].
    pub fn at(table: Table<'b>, indices: &[Int]) -> Self {
        let [low, high] = table.look_up_long(indices).map(Int);
        Self::new(LONGS, low, || high)
    }

    /// As Rust's `as i64`: towards zero, saturating, and 0 for NaN.
    pub fn of_float(value: Float<'b>) -> Self {
        let word = |which| Int(value.0.builder.node(Op::ToLong, &[value.0], which));
        Self::new(LONGS, word(LOW_WORD), || word(HIGH_WORD))
    }

    /// The nearest f32.
    pub fn to_float(self) -> Float<'b> {
        match self.high {
            Some(high) => Float(self.low.0.binary(Op::LongToFloat, high.0)),
            None => self.low.to_float(),
        }
    }

    /// The nearest i32.
    pub fn saturated(self) -> Int<'b> {
        match self.high {
            Some(high) => Int(self.low.0.binary(Op::Saturate, high.0)),
            None => self.low,
        }
    }

    /// Wraps it into `least..=most`, which are the values of an integer type of up to 32 bits.
    pub fn wrapped(self, [least, most]: [i32; 2]) -> Self {
        if contains([least.into(), most.into()], self.range) {
            return self;
        }
        let mask = most.wrapping_sub(least);
        let value = if mask == -1 { self.low } else { ((self.low - least) & mask) + least };
        Self::within(value, [least, most])
    }

    /// As an index into an axis of `extent` entries: a negative one counts from the end.
    pub fn counted_from_end(self, extent: impl FnOnce() -> Int<'b>) -> Self {
        if self.range[0] >= 0 {
            return self;
        }
        let index = self.saturated();
        Self::within((index + extent()).when(index.less_than(0), index), [i32::MIN, i32::MAX])
    }

    /// Itself where `condition` holds, and `otherwise` elsewhere.
    pub fn when(self, condition: Bool<'b>, otherwise: Self) -> Self {
        let range = [self.range[0].min(otherwise.range[0]), self.range[1].max(otherwise.range[1])];
        self.choose(condition, otherwise, range)
    }

    /// `self < other`.
    pub fn less_than(self, other: Self) -> Bool<'b> {
        match self.comparable_ints(other) {
            Some([a, b]) => a.less_than(b),
            None => Bool(self.word_of(Op::LongLess, other, LOW_WORD).0),
        }
    }

    /// `self <= other`.
    pub fn at_most(self, other: Self) -> Bool<'b> {
        match self.comparable_ints(other) {
            Some([a, b]) => a.at_most(b),
            None => !other.less_than(self),
        }
    }

    /// `self == other`.
    pub fn equals(self, other: Self) -> Bool<'b> {
        match self.comparable_ints(other) {
            Some([a, b]) => a.equals(b),
            None => self.low.equals(other.low) & self.high_word().equals(other.high_word()),
        }
    }

    /// The lesser of the two.
    pub fn min(self, other: Self) -> Self {
        let range = [0, 1].map(|end| self.range[end].min(other.range[end]));
        if contains(INTS, range) {
            return Self { low: self.saturated().min(other.saturated()), high: None, range };
        }
        self.choose(self.less_than(other), other, range)
    }

    /// The greater of the two.
    pub fn max(self, other: Self) -> Self {
        let range = [0, 1].map(|end| self.range[end].max(other.range[end]));
        if contains(INTS, range) {
            return Self { low: self.saturated().max(other.saturated()), high: None, range };
        }
        other.choose(self.less_than(other), self, range)
    }

    /// Its magnitude.
    pub fn abs(self) -> Self {
        let range = [0, self.magnitude()];
        match self.high {
            Some(high) => (-self).choose(high.less_than(0), self, range),
            None => Self::new(range, self.low.abs(), || self.builder().int(0)),
        }
    }

    /// A negative exponent gives the whole part of the result, and 0 for a base of 0.
    pub fn pow(self, exponent: Self) -> Self {
        let greatest_exponent = u32::try_from(exponent.range[1].max(0)).unwrap_or(u32::MAX);
        let most = self.magnitude().max(1).saturating_pow(greatest_exponent);
        self.both_words_of(Op::LongPow, exponent, [if self.range[0] < 0 { -most } else { 0 }, most])
    }

    /// `range` is that of the result before it wraps.
    fn new(range: Range, low: Int<'b>, high: impl FnOnce() -> Int<'b>) -> Self {
        if contains(INTS, range) {
            return Self { low, high: None, range };
        }
        Self { low, high: Some(high()), range: if contains(LONGS, range) { range } else { LONGS } }
    }

    fn builder(self) -> &'b RuleBuilder {
        self.low.0.builder
    }

    fn magnitude(self) -> i128 {
        self.range[1].max(-self.range[0])
    }

    fn high_word(self) -> Int<'b> {
        match self.high {
            Some(high) => high,
            None if self.range[0] >= 0 => self.builder().int(0),
            None => self.builder().int(-1).when(self.low.less_than(0), 0),
        }
    }

    fn word_of(self, op: Op, other: Self, which: u32) -> Int<'b> {
        let operands = [self.low, self.high_word(), other.low, other.high_word()].map(|word| word.0);
        Int(self.builder().node(op, &operands, which))
    }

    fn both_words_of(self, op: Op, other: Self, range: Range) -> Self {
        Self::new(range, self.word_of(op, other, LOW_WORD), || self.word_of(op, other, HIGH_WORD))
    }

    fn choose(self, condition: Bool<'b>, otherwise: Self, range: Range) -> Self {
        let high = || self.high_word().when(condition, otherwise.high_word());
        Self::new(range, self.low.when(condition, otherwise.low), high)
    }

    /// Whether no i32 that was saturated can equal it, or its negative.
    fn is_inside_ints(self) -> bool {
        self.magnitude() < INTS[1]
    }

    /// Two i32 that are in the order of these. So a position meets a 64-bit offset in one comparison for each score.
    fn comparable_ints(self, other: Self) -> Option<[Int<'b>; 2]> {
        let are_ints = self.high.is_none() && other.high.is_none();
        (are_ints || self.is_inside_ints() || other.is_inside_ints()).then(|| [self.saturated(), other.saturated()])
    }

    /// What any bitwise operation gives: no more bits than the wider one has.
    fn bitwise(self, other: Self, op: Op) -> Self {
        let ends = [self.range, other.range].concat();
        let bits = ends.iter().fold(0, |bits, &end| bits | if end < 0 { !end } else { end });
        let most = (bits as u128 + 1).next_power_of_two() as i128 - 1;
        let mut range = [if self.range[0].min(other.range[0]) < 0 { !most } else { 0 }, most];
        for [least, most] in [self.range, other.range] {
            if op == Op::And && least >= 0 {
                range = [0, range[1].min(most)];
            }
        }
        let of = |a: Int<'b>, b: Int<'b>| Int(a.0.binary(op, b.0));
        Self::new(range, of(self.low, other.low), || of(self.high_word(), other.high_word()))
    }
}

fn contains(outer: Range, inner: Range) -> bool {
    outer[0] <= inner[0] && inner[1] <= outer[1]
}

/// The range of a function that is monotonic in each operand.
fn at_corners(a: Range, b: Range, function: fn(i128, i128) -> i128) -> Range {
    let corners = [function(a[0], b[0]), function(a[0], b[1]), function(a[1], b[0]), function(a[1], b[1])];
    corners.into_iter().fold([i128::MAX, i128::MIN], |[least, most], value| [least.min(value), most.max(value)])
}

/// The low word of each of these depends on the low words alone.
macro_rules! wrapping {
    ($($trait:ident $method:ident $op:ident),*) => {$(
        impl $trait for Long<'_> {
            type Output = Self;

            fn $method(self, other: Self) -> Self {
                let range = at_corners(self.range, other.range, i128::$method);
                Self::new(range, self.low.$method(other.low), || self.word_of(Op::$op, other, HIGH_WORD))
            }
        }
    )*};
}

wrapping!(Add add LongAdd, Sub sub LongSub, Mul mul LongMul);

macro_rules! bitwise {
    ($($trait:ident $method:ident $op:ident),*) => {$(
        impl $trait for Long<'_> {
            type Output = Self;

            fn $method(self, other: Self) -> Self {
                self.bitwise(other, Op::$op)
            }
        }
    )*};
}

bitwise!(BitAnd bitand And, BitOr bitor Or, BitXor bitxor Xor);

impl Neg for Long<'_> {
    type Output = Self;

    fn neg(self) -> Self {
        Self::literal(self.builder(), 0) - self
    }
}

impl Div for Long<'_> {
    type Output = Self;

    fn div(self, divisor: Self) -> Self {
        let range = if divisor.range[0] > 0 {
            at_corners(self.range, divisor.range, i128::div_euclid)
        } else {
            [-self.magnitude(), self.magnitude()]
        };
        let are_ints = self.high.is_none() && divisor.high.is_none() && contains(INTS, range);
        if are_ints || self.is_inside_ints() {
            return Self { low: self.low / divisor.saturated(), high: None, range };
        }
        self.both_words_of(Op::LongDiv, divisor, range)
    }
}

impl Rem for Long<'_> {
    type Output = Self;

    fn rem(self, divisor: Self) -> Self {
        let range = [(divisor.range[0] + 1).min(0), (divisor.range[1] - 1).max(0)];
        if self.high.is_none() && divisor.high.is_none() {
            return Self { low: self.low % divisor.low, high: None, range };
        }
        let zero = Self::literal(self.builder(), 0);
        zero.choose(divisor.equals(zero), self - self / divisor * divisor, range)
    }
}
