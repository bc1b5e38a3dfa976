//! The typed values of an expression, and their operations.

use std::f32::consts::FRAC_1_PI;

use super::node::{Op, SHARES_TIES};
use super::recorder::{RuleBuilder, Value};

/// An i32 in a rule. Arithmetic wraps. `/` and `%` round down, as in Python, and give 0 for a divisor of 0.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Int<'b>(pub(super) Value<'b>);

/// An f32 in a rule.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Float<'b>(pub(super) Value<'b>);

/// A truth in a rule. It has `&`, `|`, `^` and `!`.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Bool<'b>(pub(super) Value<'b>);

/// A `T`, or a plain number that stands for one.
pub trait Operand<'b, T> {
    #[doc(hidden)]
    fn in_rule(self, builder: &'b RuleBuilder) -> T;
}

macro_rules! operands {
    ($($value:ident from $plain:ident as $op:ident by $bits:expr),*) => {$(
        impl<'b> Operand<'b, $value<'b>> for $value<'b> {
            fn in_rule(self, _: &'b RuleBuilder) -> Self {
                self
            }
        }

        impl<'b> Operand<'b, $value<'b>> for $plain {
            fn in_rule(self, builder: &'b RuleBuilder) -> $value<'b> {
                $value(builder.node(Op::$op, &[], $bits(self)))
            }
        }

        impl<'b> $value<'b> {
            fn with(self, op: Op, other: impl Operand<'b, Self>) -> Value<'b> {
                self.0.binary(op, other.in_rule(self.0.builder).0)
            }

            /// Itself where `condition` holds, and `otherwise` elsewhere.
            pub fn when(self, condition: Bool<'b>, otherwise: impl Operand<'b, Self>) -> Self {
                let builder = self.0.builder;
                Self(builder.node(Op::Select, &[condition.0, self.0, otherwise.in_rule(builder).0], 0))
            }
        }
    )*};
}

operands!(
    Int from i32 as IntLiteral by i32::cast_unsigned,
    Float from f32 as FloatLiteral by f32::to_bits,
    Bool from bool as IntLiteral by u32::from
);

macro_rules! operators {
    ($value:ident and $plain:ident: $($trait:ident $method:ident $op:ident),*) => {$(
        impl<'b, T: Operand<'b, $value<'b>>> std::ops::$trait<T> for $value<'b> {
            type Output = Self;

            fn $method(self, other: T) -> Self {
                Self(self.with(Op::$op, other))
            }
        }

        impl<'b> std::ops::$trait<$value<'b>> for $plain {
            type Output = $value<'b>;

            fn $method(self, other: $value<'b>) -> $value<'b> {
                std::ops::$trait::$method(self.in_rule(other.0.builder), other)
            }
        }
    )*};
}

operators!(Int and i32: Add add IntAdd, Sub sub IntSub, Mul mul IntMul, Div div IntDiv, Rem rem IntRem);
operators!(Int and i32: BitAnd bitand And, BitOr bitor Or, BitXor bitxor Xor);
operators!(Float and f32: Add add Add, Sub sub Sub, Mul mul Mul, Div div Div);
operators!(Bool and bool: BitAnd bitand And, BitOr bitor Or, BitXor bitxor Xor);

macro_rules! ordering {
    ($value:ident: $less:ident $at_most:ident $equal:ident $min:ident $max:ident $abs:ident) => {
        impl<'b> $value<'b> {
            /// `self < other`.
            pub fn less_than(self, other: impl Operand<'b, Self>) -> Bool<'b> {
                Bool(self.with(Op::$less, other))
            }

            /// `self <= other`.
            pub fn at_most(self, other: impl Operand<'b, Self>) -> Bool<'b> {
                Bool(self.with(Op::$at_most, other))
            }

            /// `self > other`.
            pub fn greater_than(self, other: impl Operand<'b, Self>) -> Bool<'b> {
                other.in_rule(self.0.builder).less_than(self)
            }

            /// `self >= other`.
            pub fn at_least(self, other: impl Operand<'b, Self>) -> Bool<'b> {
                other.in_rule(self.0.builder).at_most(self)
            }

            /// `self == other`.
            pub fn equals(self, other: impl Operand<'b, Self>) -> Bool<'b> {
                Bool(self.with(Op::$equal, other))
            }

            /// The lesser of the two.
            pub fn min(self, other: impl Operand<'b, Self>) -> Self {
                Self(self.with(Op::$min, other))
            }

            /// The greater of the two.
            pub fn max(self, other: impl Operand<'b, Self>) -> Self {
                Self(self.with(Op::$max, other))
            }

            /// The nearest value from `least` to `most`.
            pub fn clamp(self, least: impl Operand<'b, Self>, most: impl Operand<'b, Self>) -> Self {
                self.max(least).min(most)
            }

            /// Its magnitude.
            pub fn abs(self) -> Self {
                Self(self.0.unary(Op::$abs))
            }
        }
    };
}

ordering!(Int: IntLess IntAtMost IntEqual IntMin IntMax IntAbs);
ordering!(Float: Less AtMost Equal Min Max Abs);

impl std::ops::Neg for Int<'_> {
    type Output = Self;

    fn neg(self) -> Self {
        0 - self
    }
}

impl std::ops::Neg for Float<'_> {
    type Output = Self;

    fn neg(self) -> Self {
        Self(self.0.unary(Op::Negate))
    }
}

impl std::ops::Not for Bool<'_> {
    type Output = Self;

    fn not(self) -> Self {
        self ^ true
    }
}

impl<'b> Bool<'b> {
    /// 1 or 0.
    pub fn to_int(self) -> Int<'b> {
        Int(self.0)
    }
}

impl<'b> Int<'b> {
    /// The nearest f32.
    pub fn to_float(self) -> Float<'b> {
        Float(self.0.unary(Op::ToFloat))
    }
}

macro_rules! functions {
    ($($(#[$doc:meta])* $method:ident $op:ident),*) => {$(
        $(#[$doc])*
        pub fn $method(self) -> Self {
            Self(self.0.unary(Op::$op))
        }
    )*};
}

impl<'b> Float<'b> {
    functions!(
        /// The greatest whole number that is not above it.
        floor Floor,
        /// Its square root.
        sqrt Sqrt,
        /// `e` to its power.
        exp Exp,
        /// Its natural logarithm.
        ln Log,
        /// Its hyperbolic tangent.
        tanh Tanh,
        /// `1 / (1 + exp(-self))`.
        sigmoid Sigmoid
    );

    /// As Rust's `as i32`: towards zero, saturating, and 0 for NaN.
    pub fn to_int(self) -> Int<'b> {
        Int(self.0.unary(Op::ToInt))
    }

    /// Its sine, within 10⁻⁶ for magnitudes up to 10²⁰. It counts as about 35 operations.
    pub fn sin(self) -> Self {
        self.sine_after(0.0)
    }

    /// As [`Self::sin`], for the cosine.
    pub fn cos(self) -> Self {
        self.sine_after(0.5)
    }

    /// `sin(self + half_turns · π)`, by the Taylor series about the nearest multiple of π.
    fn sine_after(self, half_turns: f32) -> Self {
        // A multiple of the first part is exact.
        const PI_HIGH: f32 = 3.140_625;
        const PI_LOW: f32 = (std::f64::consts::PI - PI_HIGH as f64) as f32;
        const SERIES: [f32; 5] = [-1.0 / 39_916_800.0, 1.0 / 362_880.0, -1.0 / 5040.0, 1.0 / 120.0, -1.0 / 6.0];
        let angle = Self(self.0.unary(Op::PrincipalAngle));
        let nearest = (angle * FRAC_1_PI + (half_turns + 0.5)).floor();
        let turns = nearest - half_turns;
        let rest = angle - turns * PI_HIGH - turns * PI_LOW;
        let square = rest * rest;
        let mut series = SERIES[0].in_rule(self.0.builder);
        for coefficient in SERIES.into_iter().skip(1) {
            series = series * square + coefficient;
        }
        let sine = rest + rest * square * series;
        sine.when((nearest.to_int() & 1).equals(0), -sine)
    }
}

/// What the Python package needs besides, for a rule to mean what it does in PyTorch.
#[doc(hidden)]
impl<'b> Float<'b> {
    functions!(
        /// The nearest whole number, and the even one at a tie.
        round Round,
        /// The nearest f16. Its slope passes unchanged.
        round_to_f16 RoundToF16,
        /// The same for bf16.
        round_to_bf16 RoundToBF16,
        /// 2 to its power.
        exp2 Exp2,
        /// Its logarithm to the base 2.
        log2 Log2,
        /// Its logarithm to the base 10.
        log10 Log10,
        /// The same value, with no slope.
        detach Copy
    );

    /// For a base that is not negative.
    pub fn pow(self, exponent: Self) -> Self {
        Self(self.with(Op::Pow, exponent))
    }

    /// The exact remainder of a quotient that is rounded towards zero.
    pub fn fmod(self, divisor: Self) -> Self {
        Self(self.with(Op::Fmod, divisor))
    }

    /// As [`Self::min`], but at a tie each operand has half of the slope.
    pub fn min_sharing_ties(self, other: Self) -> Self {
        Self(self.0.builder.node(Op::Min, &[self.0, other.0], SHARES_TIES))
    }

    /// The same for [`Self::max`].
    pub fn max_sharing_ties(self, other: Self) -> Self {
        Self(self.0.builder.node(Op::Max, &[self.0, other.0], SHARES_TIES))
    }
}
