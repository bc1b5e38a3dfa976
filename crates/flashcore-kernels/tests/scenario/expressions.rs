//! Random rules, with the tables and scalars that they capture.
//!
//! Only whole numbers decide a branch, since a kernel and the reference may round a float to either side of a jump.

use fastrand::Rng;
use flashcore_kernels::rules::{Bool, Float, Int, RuleBuilder, Rules, Table};
use flashcore_runtime::DType;
use flashcore_runtime::sample::normal;
use flashcore_runtime::testing::Strided;

pub const INT_SCALAR: i32 = 37;
pub const FLOAT_SCALAR: f32 = -0.75;
/// The numbers of the tables that can have gradients.
pub const FLOAT_TABLES: [usize; 2] = [0, 1];
const DEPTH: u32 = 3;

struct Drawer<'b> {
    random: Rng,
    rule: &'b RuleBuilder,
    vector: Table<'b>,
    matrix: Table<'b>,
    ints: Table<'b>,
    truths: Table<'b>,
    int_scalar: Int<'b>,
    float_scalar: Float<'b>,
}

impl<'b> Drawer<'b> {
    fn int(&mut self, depth: u32) -> Int<'b> {
        if depth == 0 {
            return match self.random.u32(..9) {
                0 | 1 => self.rule.query(),
                2 | 3 => self.rule.key(),
                4 => self.rule.query() - self.rule.key(),
                5 => self.rule.head(),
                6 => self.rule.sequence(),
                7 => self.int_scalar,
                _ => self.rule.int(self.random.i32(-9..40)),
            };
        }
        let first = self.int(depth - 1);
        match self.random.u32(..11) {
            0 => first + self.int(depth - 1),
            1 => first - self.int(depth - 1),
            2 => first * self.int(0),
            3 => first / self.int(0),
            4 => first % self.int(0),
            5 => first / self.random.i32(1..33),
            6 => first.min(self.int(depth - 1)),
            7 => first.abs(),
            8 => first ^ self.int(0),
            9 => self.ints.int_at(&[first]),
            _ => first.when(self.truth(depth - 1), self.int(0)),
        }
    }

    fn truth(&mut self, depth: u32) -> Bool<'b> {
        let inner = depth.saturating_sub(1);
        match self.random.u32(..if depth == 0 { 4 } else { 7 }) {
            0 => self.int(depth).less_than(self.int(inner)),
            1 => self.int(depth).at_least(self.int(inner)),
            2 => (self.int(depth) % 3).equals(1),
            3 => self.truths.bool_at(&[self.int(inner), self.int(0)]),
            4 => self.truth(inner) & self.truth(inner),
            5 => self.truth(inner) | self.truth(inner),
            _ => !self.truth(inner),
        }
    }

    /// Its magnitude stays near that of a score.
    fn float(&mut self, depth: u32) -> Float<'b> {
        if depth == 0 {
            return match self.random.u32(..7) {
                0 | 1 => self.rule.score(),
                // The CPU works this out once for each diagonal.
                6 => self.matrix.float_at(&[self.rule.head(), self.rule.key() - self.rule.query() + 70]),
                2 => self.vector.float_at(&[self.int(1)]),
                3 => self.matrix.float_at(&[self.int(0), self.int(1)]),
                4 => (self.int(1) % 16).to_float() / 8.0,
                _ => self.float_scalar,
            };
        }
        let first = self.float(depth - 1);
        match self.random.u32(..10) {
            0 => first + self.float(depth - 1),
            1 => first - self.float(0),
            2 => first.tanh() * self.float(depth - 1),
            3 => first / (1.0 + self.float(0).sigmoid()),
            4 => (first * first + 1.0).sqrt(),
            5 => (first * first + 1.0).ln(),
            6 => (-first.sigmoid()).exp(),
            7 => first * self.random.f32(),
            _ => first.when(self.truth(1), self.float(depth - 1)),
        }
    }
}

/// Rules with a score, a mask or both, and their tables. Those are small, so that many lookups are out of range.
pub fn draw(random: &mut Rng, dtype: DType) -> (Rules, Vec<Strided>) {
    let rule = RuleBuilder::new();
    let mut drawer = Drawer {
        random: random.fork(),
        rule: &rule,
        vector: rule.table(DType::F32, 1),
        matrix: rule.table(dtype, 2),
        ints: rule.table(DType::I32, 1),
        truths: rule.table(DType::Bool, 2),
        int_scalar: rule.int_scalar(),
        float_scalar: rule.float_scalar(),
    };
    let kind = random.u32(..4);
    let score = if kind == 0 { None } else { Some(drawer.float(DEPTH) + drawer.float(1)) };
    // A row that sees few keys has a gradient that is all cancellation, so some keys always show.
    let mask = if kind == 1 { None } else { Some(drawer.truth(DEPTH - 1) | (rule.key() % 7).equals(3)) };

    let ints: Vec<f32> = (0..90).map(|_| random.i32(-5..60) as f32).collect();
    let truths: Vec<f32> = (0..13 * 50).map(|_| f32::from(random.bool())).collect();
    let vector = normal(random.u64(..), 41, DType::F32);
    let matrix = normal(random.u64(..), 3 * 150, dtype);
    let tables = vec![
        Strided::random(random, DType::F32, &[41], &vector),
        Strided::random(random, dtype, &[3, 150], &matrix),
        Strided::plain(DType::I32, &[90], &ints),
        Strided::random(random, DType::Bool, &[13, 50], &truths),
    ];
    (rule.build(score, mask).unwrap(), tables)
}
