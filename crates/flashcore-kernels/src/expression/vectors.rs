//! Rules over a fragment of a CPU's scores. It takes one operation at a time across the whole fragment, so that
//! interpreting costs little beside computing.

use std::f32::consts::LOG2_E;
use std::f64::consts::{LN_2, LN_10};

use bytemuck::{Zeroable, cast_slice, cast_slice_mut};
use flashcore_runtime::cpu::{Exponential, Scalar, Scratch, Simd, Stored, outlined, tanh};
use flashcore_runtime::{bf16, f16};

use super::captures::{Bound, DeviceCaptures};
use super::diagonals::RowRun;
use super::node::{MAX_OPERANDS, Op};
use super::program::Routine;
use super::scalars::{exp, exp2, join, ln, of_longs, pow, principal_angle, quotient, saturate, word};
use super::schedule::{Register, Step};

/// The most keys of a grid, and so its most vectors.
const KEYS: usize = 64;
const SIGN_BIT: u32 = 1 << 31;

/// Vectors that lie `step` bytes apart. With a step of 0 one vector stands for all.
#[derive(Clone, Copy)]
pub(crate) struct Strided<S: Simd> {
    pub first: *mut S::f32s,
    step: isize,
}

impl<S: Simd> Strided<S> {
    /// `step` counts vectors.
    #[inline(always)]
    pub fn new(first: *mut S::f32s, step: usize) -> Self {
        Self { first, step: (step * size_of::<S::f32s>()) as isize }
    }

    #[inline(always)]
    fn at(self, index: usize) -> *mut S::f32s {
        self.first.wrapping_byte_offset(index as isize * self.step)
    }
}

/// Which score each lane of each of some vectors stands for.
#[derive(Clone, Copy)]
pub(crate) struct Grid<S: Simd> {
    pub sequence: usize,
    /// The bits of each lane's head and query.
    pub heads: S::f32s,
    pub queries: S::f32s,
    /// There if the lanes have rows that are in order.
    pub rows: Option<RowRun>,
    pub first_key: usize,
    /// Whether each lane has the next key. Otherwise each vector has.
    pub has_keys_along_lanes: bool,
    /// Those of up to 64 keys.
    pub vectors: usize,
}

/// One routine with one call's captures.
pub(crate) struct Evaluator {
    routine: &'static Routine,
    captures: DeviceCaptures,
    /// The values of the constants, which both schedules number alike.
    constants: Scratch,
}

impl Evaluator {
    /// # Safety
    /// The captured tensors are host memory, and outlive it.
    pub unsafe fn new(routine: &'static Routine, bound: &Bound) -> Self {
        let schedule = &routine.schedule;
        let captures = DeviceCaptures::of(Some(bound));
        let mut constants = Scratch::new(schedule.singles * size_of::<f32>());
        let values = constants.arena().take::<f32>(schedule.singles);
        let simd = Scalar::new();
        let first = values.as_mut_ptr();
        let locate = |register| match register {
            Register::Single(index) => Strided::new(first.wrapping_add(index), 0),
            _ => unreachable!("what does not vary is one vector"),
        };
        let grid = Grid {
            sequence: 0,
            heads: 0.0,
            queries: 0.0,
            rows: None,
            first_key: 0,
            has_keys_along_lanes: true,
            vectors: 1,
        };
        for step in &schedule.once {
            // SAFETY: the caller's promise, and there is a value for each single register.
            unsafe { run(simd, step, &captures, &grid, 1, locate) };
        }
        Self { routine, captures, constants }
    }

    /// Writes the routine's value at each place of `grid` to `output`.
    ///
    /// # Safety
    /// Both have the grid's vectors, and `output` is writable. They may be the same.
    #[inline(always)]
    pub unsafe fn evaluate<S: Simd>(&self, simd: S, grid: &Grid<S>, scores: Strided<S>, output: Strided<S>) {
        outlined(
            simd,
            #[inline(always)]
            // SAFETY: the caller's promise.
            || unsafe { self.evaluate_inline(simd, grid, scores, output) },
        );
    }

    #[inline(always)]
    unsafe fn evaluate_inline<S: Simd>(&self, simd: S, grid: &Grid<S>, scores: Strided<S>, output: Strided<S>) {
        let rows = grid.rows.filter(|rows| rows.has_few_heads() && grid.vectors > 0 && !grid.has_keys_along_lanes);
        let by_diagonals = self.routine.by_diagonals.as_ref().zip(rows);
        let schedule = by_diagonals.map_or(&self.routine.schedule, |(schedule, _)| schedule);
        // The key before a row's own is at the same distance from it as its own is from the next position. So the last key
        // stands for all, against further rows.
        let [heads, further_rows] = rows.map_or([0; 2], |rows| [rows.heads, rows.heads * (grid.vectors - 1)]);
        let diagonal_vectors = 1 + further_rows.div_ceil(S::F32_LANES);
        let key_vectors = KEYS / S::F32_LANES;
        assert!(grid.vectors <= if grid.has_keys_along_lanes { key_vectors } else { KEYS });
        let first_keys = schedule.singles;
        let first_full = first_keys + schedule.key_registers * key_vectors;
        let first_diagonals = first_full + schedule.full_registers * grid.vectors;
        let vectors = first_diagonals + schedule.diagonal_registers * diagonal_vectors;
        let mut scratch = Scratch::new(vectors * size_of::<S::f32s>());
        let memory = scratch.arena().take::<S::f32s>(vectors);
        let constants = self.constants.first_part::<f32>(self.routine.schedule.singles);
        for &index in &schedule.constants {
            memory[index] = simd.splat_f32s(constants[index]);
        }

        if let Some((_, rows)) = by_diagonals {
            let length = diagonal_vectors * S::F32_LANES;
            let (heads, rest) = cast_slice_mut::<_, u32>(&mut memory[first_diagonals..]).split_at_mut(length);
            let (queries, rest) = rest.split_at_mut(length);
            rows.fill(heads, queries);
            rest[..length].fill((grid.first_key + grid.vectors - 1) as u32);
        }

        let first = memory.as_mut_ptr();
        let at = |index: usize, step: usize| Strided::<S>::new(first.wrapping_add(index), step);
        let locate = |register| match register {
            Register::Single(index) => at(index, 0),
            Register::Keys(index) => at(first_keys + index * key_vectors, 1),
            Register::Full(index) => at(first_full + index * grid.vectors, 1),
            Register::Diagonals(index) => at(first_diagonals + index * diagonal_vectors, 1),
            Register::Sliding(index) => {
                let diagonals = first.wrapping_add(first_diagonals + index * diagonal_vectors);
                let step = -((heads * size_of::<f32>()) as isize);
                Strided { first: diagonals.wrapping_byte_add(further_rows * size_of::<f32>()), step }
            }
            Register::Input => scores,
            Register::Output => output,
        };
        // SAFETY: the caller's promise, and the memory has all of the schedule's registers.
        unsafe {
            for (index, step) in schedule.outer.iter().chain(&schedule.inner).enumerate() {
                if index == schedule.outer.len() {
                    for &[keys, full] in &schedule.spreads {
                        spread(simd, grid, locate(Register::Keys(keys)).first, locate(Register::Full(full)).first);
                    }
                }
                let count = match step.result {
                    Register::Single(_) => 1,
                    Register::Keys(_) => key_vectors,
                    Register::Diagonals(_) => diagonal_vectors,
                    _ => grid.vectors,
                };
                run(simd, step, &self.captures, grid, count, locate);
            }
        }
    }
}

/// # Safety
/// `keys` has a value for each of 64 keys, and `full` the grid's vectors.
#[inline(always)]
unsafe fn spread<S: Simd>(simd: S, grid: &Grid<S>, keys: *const S::f32s, full: *mut S::f32s) {
    for index in 0..grid.vectors {
        // SAFETY: the caller's promise.
        unsafe {
            *full.add(index) = if grid.has_keys_along_lanes {
                *keys.add(index)
            } else {
                simd.splat_f32s(*keys.cast::<f32>().add(index))
            };
        }
    }
}

/// Applies `function`, which the compiler vectorises, to the bits of each lane.
#[inline(always)]
fn by_lane<S: Simd>(operands: [S::f32s; MAX_OPERANDS], function: impl Fn(u32, u32, u32, u32) -> u32) -> S::f32s {
    let mut result = [S::f32s::zeroed()];
    let bits = cast_slice::<_, u32>(&operands);
    for (lane, value) in cast_slice_mut::<_, u32>(&mut result).iter_mut().enumerate() {
        *value = function(
            bits[lane],
            bits[S::F32_LANES + lane],
            bits[2 * S::F32_LANES + lane],
            bits[3 * S::F32_LANES + lane],
        );
    }
    result[0]
}

/// One step, for `count` vectors.
///
/// # Safety
/// Its registers have that many, and the captured tensors are live host memory.
#[inline(always)]
unsafe fn run<S: Simd>(
    simd: S,
    step: &Step,
    captures: &DeviceCaptures,
    grid: &Grid<S>,
    count: usize,
    locate: impl Fn(Register) -> Strided<S>,
) {
    let result = locate(step.result);
    let [first, second, third] = [locate(step.operands[0]), locate(step.operands[1]), locate(step.operands[2])];
    let fourth = locate(step.operands[3]);
    let immediate = step.immediate;
    let splat = |bits: u32| simd.splat_f32s(f32::from_bits(bits));
    macro_rules! each {
        (|$index:ident, $operands:pat_param| $value:expr) => {
            for $index in 0..count {
                // SAFETY: the caller's promise.
                let $operands = unsafe {
                    [
                        first.at($index).read_unaligned(),
                        second.at($index).read_unaligned(),
                        third.at($index).read_unaligned(),
                        fourth.at($index).read_unaligned(),
                    ]
                };
                let value = $value;
                // SAFETY: the caller's promise.
                unsafe { *result.at($index) = value };
            }
        };
    }
    macro_rules! vectors {
        (|$a:pat_param, $b:pat_param| $value:expr) => {
            each!(|index, [$a, $b, _, _]| $value)
        };
    }
    macro_rules! bits {
        (|$a:pat_param, $b:pat_param, $c:pat_param| $value:expr) => {
            each!(|index, operands| by_lane::<S>(
                operands,
                #[inline(always)]
                |$a, $b, $c, _| $value
            ))
        };
    }
    macro_rules! longs {
        ($op:expr) => {
            each!(|index, operands| by_lane::<S>(
                operands,
                #[inline(always)]
                |a, b, c, d| word(of_longs($op, join(a, b), join(c, d)), immediate)
            ))
        };
    }
    macro_rules! ints {
        (|$a:pat_param, $b:pat_param| $value:expr) => {
            bits!(|a, b, _| {
                let [$a, $b] = [a as i32, b as i32];
                i32::from($value) as u32
            })
        };
    }
    macro_rules! floats {
        (|$a:pat_param, $b:pat_param| $bits:expr) => {
            bits!(|a, b, _| {
                let [$a, $b] = [f32::from_bits(a), f32::from_bits(b)];
                $bits
            })
        };
    }
    macro_rules! load {
        ($entry:ty, $to_bits:expr) => {
            load!($entry, 0, $to_bits)
        };
        ($entry:ty, $skipped:literal, $to_bits:expr) => {{
            let table = (captures.tables[immediate as usize] as *const $entry).wrapping_add($skipped);
            // SAFETY: the caller's promise, and an offset comes from clamped indices.
            bits!(|offset, _, _| $to_bits(unsafe { table.add(offset as usize).read_unaligned() }))
        }};
    }
    match step.op {
        Op::Score => unreachable!("the score is read where it lies"),
        Op::Sequence => vectors!(|_, _| splat(grid.sequence as u32)),
        Op::Head => vectors!(|_, _| grid.heads),
        Op::Query => vectors!(|_, _| grid.queries),
        Op::Key => each!(|index, _| ascending::<S>(grid.first_key + index * S::F32_LANES)),
        Op::IntLiteral | Op::FloatLiteral => vectors!(|_, _| splat(immediate)),
        Op::IntWord | Op::FloatWord => vectors!(|_, _| splat(captures.words[immediate as usize])),
        Op::LoadF16 => load!(f16, |entry: f16| entry.widen().to_bits()),
        Op::LoadBF16 => load!(bf16, |entry: bf16| entry.widen().to_bits()),
        Op::LoadF32 | Op::LoadInt | Op::LoadLow => load!(u32, std::convert::identity),
        Op::LoadHigh => load!(u32, 1, std::convert::identity),
        Op::LoadBool => load!(u8, |entry: u8| u32::from(entry != 0)),
        Op::Copy => vectors!(|a, _| a),
        Op::ToFloat => bits!(|a, _, _| (a as i32 as f32).to_bits()),
        Op::ToInt => floats!(|a, _| a as i32 as u32),
        Op::ToLong => floats!(|a, _| word(a as i64, immediate)),
        Op::IntAbs => ints!(|a, _| a.wrapping_abs()),
        Op::Abs => bits!(|a, _, _| a & !SIGN_BIT),
        Op::Negate => bits!(|a, _, _| a ^ SIGN_BIT),
        Op::Floor => floats!(|a, _| a.floor().to_bits()),
        Op::Round => floats!(|a, _| a.round_ties_even().to_bits()),
        Op::RoundToF16 => floats!(|a, _| f16::from_f32_const(a).widen().to_bits()),
        Op::RoundToBF16 => floats!(|a, _| bf16::from_f32_const(a).widen().to_bits()),
        Op::Sqrt => floats!(|a, _| a.sqrt().to_bits()),
        Op::Exp => floats!(|a, _| exp(a).to_bits()),
        Op::Exp2 => floats!(|a, _| exp2(a.into()).to_bits()),
        Op::Log | Op::Log2 | Op::Log10 => {
            let ln_base = if step.op == Op::Log2 { LN_2 } else { LN_10 };
            let factor = if step.op == Op::Log { 1.0 } else { ln_base.recip() };
            floats!(|a, _| ((ln(a) * factor) as f32).to_bits())
        }
        Op::Tanh => vectors!(|a, _| tanh(simd, a)),
        Op::Sigmoid => vectors!(|a, _| sigmoid(simd, a)),
        Op::PrincipalAngle => floats!(|a, _| principal_angle(a).to_bits()),
        Op::IntAdd => bits!(|a, b, _| a.wrapping_add(b)),
        Op::IntSub => bits!(|a, b, _| a.wrapping_sub(b)),
        Op::IntMul => bits!(|a, b, _| a.wrapping_mul(b)),
        Op::IntDiv => ints!(|a, b| quotient(a, b) as i32),
        Op::IntRem => ints!(|a, b| if b == 0 { 0 } else { a.wrapping_sub((quotient(a, b) as i32).wrapping_mul(b)) }),
        Op::IntMin => ints!(|a, b| a.min(b)),
        Op::IntMax => ints!(|a, b| a.max(b)),
        Op::And => bits!(|a, b, _| a & b),
        Op::Or => bits!(|a, b, _| a | b),
        Op::Xor => bits!(|a, b, _| a ^ b),
        Op::IntLess => ints!(|a, b| a < b),
        Op::IntAtMost => ints!(|a, b| a <= b),
        Op::IntEqual => ints!(|a, b| a == b),
        Op::LongToFloat => bits!(|a, b, _| (join(a, b) as f32).to_bits()),
        Op::Saturate => bits!(|a, b, _| saturate(join(a, b)) as u32),
        Op::Add => vectors!(|a, b| simd.add_f32s(a, b)),
        Op::Sub => vectors!(|a, b| simd.sub_f32s(a, b)),
        Op::Mul => vectors!(|a, b| simd.mul_f32s(a, b)),
        Op::Div => vectors!(|a, b| simd.div_f32s(a, b)),
        Op::Fmod => floats!(|a, b| (a % b).to_bits()),
        Op::Pow => floats!(|a, b| pow(a, b).to_bits()),
        Op::Min => floats!(|a, b| if (a <= b) | a.is_nan() { a } else { b }.to_bits()),
        Op::Max => floats!(|a, b| if (a >= b) | a.is_nan() { a } else { b }.to_bits()),
        Op::Less => floats!(|a, b| u32::from(a < b)),
        Op::AtMost => floats!(|a, b| u32::from(a <= b)),
        Op::Equal => floats!(|a, b| u32::from(a == b)),
        Op::Select => bits!(|a, b, c| if a != 0 { b } else { c }),
        Op::LongAdd => longs!(Op::LongAdd),
        Op::LongSub => longs!(Op::LongSub),
        Op::LongMul => longs!(Op::LongMul),
        Op::LongDiv => each!(|index, operands| long_quotients::<S>(operands, immediate)),
        Op::LongPow => longs!(Op::LongPow),
        Op::LongLess => longs!(Op::LongLess),
    }
}

/// Most i64 that a rule divides would fit an i32, and only those can be divided a vector at a time.
#[inline(always)]
fn long_quotients<S: Simd>(operands: [S::f32s; MAX_OPERANDS], which: u32) -> S::f32s {
    let excess = by_lane::<S>(
        operands,
        #[inline(always)]
        |a, b, c, d| b.wrapping_add(a >> 31) | d.wrapping_add(c >> 31),
    );
    if cast_slice::<_, u32>(&[excess]).iter().fold(0, |all, lane| all | lane) == 0 {
        return by_lane::<S>(
            operands,
            #[inline(always)]
            |a, _, c, _| word(quotient(a as i32, c as i32), which),
        );
    }
    by_lane::<S>(operands, |a, b, c, d| word(of_longs(Op::LongDiv, join(a, b), join(c, d)), which))
}

/// The bits of `first` and the numbers after it.
#[inline(always)]
fn ascending<S: Simd>(first: usize) -> S::f32s {
    let mut vector = [S::f32s::zeroed()];
    for (lane, value) in cast_slice_mut::<_, u32>(&mut vector).iter_mut().enumerate() {
        *value = (first as u32).wrapping_add(lane as u32);
    }
    vector[0]
}

#[inline(always)]
fn sigmoid<S: Simd>(simd: S, x: S::f32s) -> S::f32s {
    let one = simd.splat_f32s(1.0);
    let [decay] = Exponential::<126>::new(LOG2_E).of_each(simd, [simd.neg_f32s(simd.abs_f32s(x))]);
    let numerator = simd.select_f32s(simd.greater_than_f32s(x, simd.splat_f32s(0.0)), one, decay);
    simd.div_f32s(numerator, simd.add_f32s(one, decay))
}
