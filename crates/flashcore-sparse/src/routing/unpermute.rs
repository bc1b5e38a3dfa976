//! The weighted sum of each token's results from its experts.

use flashcore_runtime::check::{
    expect_as_planned, expect_device, expect_dtype, expect_rank, expect_shape, invalid, padded,
};
use flashcore_runtime::compile::Folder;
use flashcore_runtime::cpu::HostArray;
use flashcore_runtime::cuda::{Divisor, Function, Operand, rows_are_aligned};
use flashcore_runtime::{
    Candidate, DType, Device, Float, Hardware, Kernel, Mistake, Operation, PORTABLE, Rank, Result, Run, Scope, View,
    ViewMut, apply, device_struct,
};

use super::{MOST_ITEMS, THREADS, source};
use crate::gpu::FILES;

/// The columns that a GPU's thread takes, where rows allow it.
const WIDE_PIECE: usize = 8;
/// The columns that a CPU sums at a time, on the stack.
const CPU_PIECE: usize = 1024;
/// Enough values to be worth handing to another thread.
const VALUES_PER_TASK: usize = 64 << 10;

/// The problem of the sum: its types, and how wide its loads can be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Unpermute {
    results: Float,
    weights: Float,
    out: Float,
    piece: usize,
}

/// A validated sum. Each view has two axes of length 1 before its own, and `out` is writable.
pub struct UnpermuteCall<'a> {
    problem: Unpermute,
    results: View<'a>,
    places: View<'a>,
    weights: View<'a>,
    out: View<'a>,
}

impl<'a> UnpermuteCall<'a> {
    /// `results` is `[tokens · top_k, columns]`, `weights` is `[tokens, top_k]`, and `out` is `[tokens, columns]`. `places` is
    /// as [`PermuteCall`](super::PermuteCall) writes it. One that is out of range makes its token NaN.
    pub fn new(
        device: &Device,
        results: View<'a>,
        places: View<'a>,
        weights: View<'a>,
        out: ViewMut<'a>,
    ) -> Result<Self> {
        let out = out.into_view();
        for (name, view) in [("results", &results), ("places", &places), ("weights", &weights), ("out", &out)] {
            expect_device(name, view, device)?;
        }
        let [tokens, columns] = expect_rank("out", &out, "[tokens, columns]")?;
        let [_, top_k] = expect_rank("weights", &weights, "[tokens, top_k]")?;
        let pairs = tokens.saturating_mul(top_k);
        expect_shape("weights", &weights, &[tokens, top_k])?;
        expect_shape("results", &results, &[pairs, columns])?;
        expect_shape("places", &places, &[pairs])?;
        expect_dtype("places", &places, DType::I32)?;
        let is_in_pieces = columns.is_multiple_of(WIDE_PIECE) && rows_are_aligned(&results) && rows_are_aligned(&out);
        let problem = Unpermute {
            results: Float::expect("results", results.dtype())?,
            weights: Float::expect("weights", weights.dtype())?,
            out: Float::expect("out", out.dtype())?,
            piece: if is_in_pieces { WIDE_PIECE } else { 1 },
        };
        if pairs.max(columns).max(tokens * columns / problem.piece) > MOST_ITEMS {
            return Err(invalid(Mistake::Shape, "results", "up to 2^30 rows, and pieces of output", pairs));
        }
        let four_axes = |view: View<'a>| view.with_strides(&padded(view.shape(), 1), &padded(view.strides(), 0));
        let stride = places.strides()[0];
        let places = places.with_strides(&[1, 1, tokens, top_k], &[0, 0, top_k.wrapping_mul(stride), stride])?;
        Ok(Self { problem, results: four_axes(results)?, places, weights: four_axes(weights)?, out: four_axes(out)? })
    }

    /// The tokens, the choices of each, and the columns.
    fn sizes(&self) -> [usize; 3] {
        [self.out.shape()[2], self.weights.shape()[3], self.out.shape()[3]]
    }

    /// # Safety
    /// It is in host memory, no other thread has this token, and the columns from `first` on are no fewer than `sums`.
    unsafe fn sum(&self, token: usize, first: usize, sums: &mut [f32], values: &mut [f32]) {
        let [tokens, top_k, _] = self.sizes();
        let offset = |view: &View, row: usize, column: usize| row * view.strides()[2] + column * view.strides()[3];
        let Self { results, places, weights, out, .. } = self;
        sums.fill(0.0);
        // SAFETY: the caller's promise, and each place is checked before it is used.
        unsafe {
            for choice in 0..top_k {
                let place = places.as_ptr().cast::<u32>().add(offset(places, token, choice)).read() as usize;
                if place >= tokens * top_k {
                    sums.fill(f32::NAN);
                    break;
                }
                let weight = HostArray::of(weights).get(offset(weights, token, choice));
                HostArray::of(results).read(offset(results, place, first), results.strides()[3], values);
                for (sum, value) in sums.iter_mut().zip(&*values) {
                    *sum += weight * value;
                }
            }
            HostArray::of(out).write(offset(out, token, first), out.strides()[3], sums);
        }
    }
}

impl Operation for Unpermute {
    type Call<'a> = UnpermuteCall<'a>;
    /// The output is part of the call.
    type Outputs<'a> = ();

    const FILES: &'static Folder = FILES;

    fn of<'c>(call: &'c UnpermuteCall<'_>) -> &'c Self {
        &call.problem
    }

    fn candidates(&self, hardware: Hardware, _: Scope) -> Result<Vec<Candidate<'_, Self>>> {
        let Hardware::Gpu(specs) = hardware else {
            return Ok(vec![Candidate::on_cpu(PORTABLE.into(), Rank::PORTABLE, |_| Ok(SumRows))]);
        };
        let source = source::<Params>("unpermute", &specs)
            .set_type("Result", self.results.dtype())
            .set_type("Weight", self.weights.dtype())
            .set_type("Out", self.out.dtype())
            .set("piece", self.piece);
        let sources = vec![source.clone()];
        Ok(vec![Candidate::on_gpu(PORTABLE.into(), Rank::PORTABLE, sources, move |gpu| {
            gpu.function(&source).map(Launcher)
        })])
    }

    fn admits(&self, other: &Self) -> Result<()> {
        expect_as_planned(Mistake::DType, "results", "types and alignment", self, other)
    }
}

struct SumRows;

impl Kernel<Unpermute> for SumRows {
    unsafe fn run(&self, run: &Run, call: &UnpermuteCall, (): &()) -> Result<()> {
        let [tokens, top_k, columns] = call.sizes();
        let tokens_per_task = VALUES_PER_TASK.div_ceil((top_k * columns).max(1));
        run.cpu().for_each(tokens.div_ceil(tokens_per_task), |task| {
            let mut sums = [0.0; CPU_PIECE];
            let mut values = [0.0; CPU_PIECE];
            for token in (task * tokens_per_task..tokens).take(tokens_per_task) {
                for first in (0..columns).step_by(CPU_PIECE) {
                    let width = CPU_PIECE.min(columns - first);
                    // SAFETY: this kernel's device is the host, and the token is this task's.
                    unsafe { call.sum(token, first, &mut sums[..width], &mut values[..width]) };
                }
            }
        });
        Ok(())
    }
}

#[apply(device_struct)]
struct Params {
    results: Operand,
    places: Operand,
    weights: Operand,
    out: Operand,
    pieces: Divisor,
    threads: u32,
    top_k: u32,
    rows: u32,
}

struct Launcher(Function);

impl Kernel<Unpermute> for Launcher {
    unsafe fn run(&self, run: &Run, call: &UnpermuteCall, (): &()) -> Result<()> {
        if call.out.is_empty() {
            return Ok(());
        }
        let [tokens, top_k, columns] = call.sizes();
        let pieces = columns / call.problem.piece;
        let params = Params {
            results: Operand::of(call.results),
            places: Operand::of(call.places),
            weights: Operand::of(call.weights),
            out: Operand::of(call.out),
            pieces: Divisor::new(pieces),
            threads: (tokens * pieces) as u32,
            top_k: top_k as u32,
            rows: (tokens * top_k) as u32,
        };
        // SAFETY: the caller's promise; the kernel checks each place before it reads.
        unsafe { self.0.launch(run.stream, (tokens * pieces).div_ceil(THREADS), &params) }
    }
}
