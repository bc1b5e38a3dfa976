//! The weighted sum of each token's results from its experts.

use std::ops::Range;

use flashcore_runtime::check::{
    expect_as_planned, expect_cpu, expect_device, expect_dtype, expect_rank, expect_shape, invalid, padded,
};
use flashcore_runtime::compile::Folder;
use flashcore_runtime::cpu::{HostRow, Isa, Simd, WithSimd, dot_rows, sum_rows};
use flashcore_runtime::cuda::{Divisor, Function, Operand, rows_are_aligned};
use flashcore_runtime::{
    Candidate, DType, Device, Float, Hardware, Kernel, Mistake, Operation, PORTABLE, Rank, Result, Run, Scope, View,
    ViewMut, apply, device_struct,
};

use super::{MOST_ITEMS, THREADS, source};
use crate::gpu::FILES;

/// The columns that a GPU's thread takes, where rows allow it.
const WIDE_PIECE: usize = 8;
/// A CPU cuts wider rows, so that many threads can share a few tokens.
const CPU_PIECE: usize = 1024;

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
        Self::checked(device, results, places, weights, out.into_view())
    }

    fn checked(device: &Device, results: View<'a>, places: View<'a>, weights: View<'a>, out: View<'a>) -> Result<Self> {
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

    /// The row of `results` for one of a token's choices, unless its place is out of range.
    ///
    /// # Safety
    /// The call is in host memory, and has this token and choice.
    #[inline(always)]
    unsafe fn place(&self, token: usize, choice: usize) -> Option<usize> {
        // SAFETY: the caller's promise.
        let place = unsafe { self.places.as_ptr().cast::<u32>().add(offset(&self.places, token, choice)).read() };
        Some(place as usize).filter(|&place| place < self.results.shape()[2])
    }

    /// On the CPU, fills the gradients of `results` and `weights`, given in that order, from that of their sum.
    /// `places` must name each row once.
    pub fn backward(
        device: &Device,
        [results, places, weights, d_out]: [View<'a>; 4],
        gradients: [ViewMut<'a>; 2],
    ) -> Result<()> {
        let cpu = expect_cpu(device)?;
        let call = Self::checked(device, results, places, weights, d_out)?;
        let [d_results, d_weights] = gradients.map(ViewMut::into_view);
        let Self { results: d_results, weights: d_weights, .. } =
            Self::checked(device, d_results, places, d_weights, d_out)?;
        let [tokens, top_k, columns] = call.sizes();
        expect_shape("d_weights", &d_weights, call.weights.shape())?;
        let isa = cpu.isas()[0];
        let gradients = &[d_results, d_weights];
        cpu.for_each_run(tokens * top_k, 2 * columns, |pairs| isa.run(Differentiate { call: &call, gradients, pairs }));
        Ok(())
    }
}

#[inline(always)]
fn offset(view: &View, row: usize, column: usize) -> usize {
    row * view.strides()[2] + column * view.strides()[3]
}

#[inline(always)]
fn row_at(view: &View, row: usize, column: usize) -> HostRow {
    HostRow::of(view).skip(offset(view, row, column))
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
            return Ok(vec![Candidate::on_cpu(PORTABLE.into(), Rank::PORTABLE, |cpu| Ok(SumRows(cpu.isas()[0])))]);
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

struct SumRows(Isa);

impl Kernel<Unpermute> for SumRows {
    unsafe fn run(&self, run: &Run, call: &UnpermuteCall, (): &()) -> Result<()> {
        let [tokens, top_k, columns] = call.sizes();
        let pieces = tokens * columns.div_ceil(CPU_PIECE);
        run.cpu().for_each_run(pieces, (top_k + 1) * columns.min(CPU_PIECE), |pieces| self.0.run(Sum { call, pieces }));
        Ok(())
    }
}

/// Its call is in host memory, and no other task has these pieces of the tokens' rows.
struct Sum<'a> {
    call: &'a UnpermuteCall<'a>,
    pieces: Range<usize>,
}

impl WithSimd for Sum<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let UnpermuteCall { results, weights, out, .. } = self.call;
        let [_, top_k, columns] = self.call.sizes();
        let [first_result, first_weight, first_out] = [results, weights, out].map(HostRow::of);
        let token_pieces = columns.div_ceil(CPU_PIECE);
        // Each choice's weight, and where its piece starts.
        let mut terms = vec![(0.0, 0); top_k];
        for piece in self.pieces {
            let token = piece / token_pieces;
            let first = piece % token_pieces * CPU_PIECE;
            // SAFETY: the type's invariant, and each place is checked.
            unsafe {
                for (choice, term) in terms.iter_mut().enumerate() {
                    *term = match self.call.place(token, choice) {
                        Some(row) => {
                            (first_weight.skip(offset(weights, token, choice)).get(), offset(results, row, first))
                        }
                        None => (f32::NAN, offset(results, 0, first)),
                    };
                }
                let terms = terms.iter().map(|&(weight, start)| (weight, first_result.skip(start)));
                sum_rows(simd, terms, first_out.skip(offset(out, token, first)), CPU_PIECE.min(columns - first));
            }
        }
    }
}

/// Its call, whose `out` is the sum's gradient, is in host memory. So are the gradients of its results and its weights,
/// which are writable. No other task has these pairs of a token and a choice.
struct Differentiate<'a> {
    call: &'a UnpermuteCall<'a>,
    gradients: &'a [View<'a>; 2],
    pairs: Range<usize>,
}

impl WithSimd for Differentiate<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let UnpermuteCall { results, weights, out: d_out, .. } = self.call;
        let [d_results, d_weights] = self.gradients;
        let [_, top_k, columns] = self.call.sizes();
        for (token, choice) in self.pairs.map(|pair| (pair / top_k, pair % top_k)) {
            let d_weight = row_at(d_weights, token, choice);
            let upstream = row_at(d_out, token, 0);
            // SAFETY: the type's invariant, and each place is checked.
            unsafe {
                let Some(place) = self.call.place(token, choice) else {
                    d_weight.set(f32::NAN);
                    continue;
                };
                d_weight.set(dot_rows(simd, upstream, row_at(results, place, 0), columns));
                let term = (row_at(weights, token, choice).get(), upstream);
                sum_rows(simd, std::iter::once(term), row_at(d_results, place, 0), columns);
            }
        }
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
