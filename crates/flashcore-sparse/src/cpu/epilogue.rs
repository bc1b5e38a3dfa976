//! Turns sums into outputs: `activation(alpha · sum + beta · old + bias)`, times the same without activation if gated.

use std::f32::consts::LOG2_E;

use flashcore_runtime::cpu::{Arena, HostArray, Simd, WithSimd, exp2, mul_add, transpose};
use flashcore_runtime::{View, with_stored};

use super::store::LineWriter;
use super::work::{Work, runs};
use crate::call::Operands;
use crate::definition::offset;
use crate::options::Activation;

/// The most values that are stored at once. It is a multiple of every vector's lanes.
const LINE: usize = 320;
/// The lines that are transposed at once, for an output that runs across the sums.
const TURNED: usize = 8;

/// The working memory of a [`Store`]. The output is complete only when this has been dropped.
pub(super) struct Buffers<'a> {
    turned: [&'a mut [f32]; 2],
    values: &'a mut [f32],
    gated: &'a mut [f32],
    addend: &'a mut [f32],
    writer: LineWriter,
}

impl<'a> Buffers<'a> {
    pub const BYTES: usize = (2 * TURNED + 3) * LINE * size_of::<f32>();

    pub fn new(arena: &mut Arena<'a>) -> Self {
        let turned = [arena.take(TURNED * LINE), arena.take(TURNED * LINE)];
        let values = arena.take(LINE);
        // Whole vectors of it are activated, and stale values could be slow to work on.
        values.fill(0.0);
        Self { turned, values, gated: arena.take(LINE), addend: arena.take(LINE), writer: LineWriter::default() }
    }
}

/// A rectangle of sums. One of its strides is 1.
#[derive(Clone, Copy)]
pub(super) struct Sums<'a> {
    /// Those of the product, and those of the second one if it is gated.
    pub values: [&'a [f32]; 2],
    pub strides: [usize; 2],
    pub size: [usize; 2],
}

/// Finishes some sums, and stores them from `corner` of the output on.
///
/// The operands are host memory, and that part of the output is inside it and this thread's alone.
pub(super) struct Store<'a, 'memory> {
    pub work: &'a Work<'a>,
    pub corner: [usize; 4],
    pub sums: Sums<'a>,
    pub buffers: &'a mut Buffers<'memory>,
}

/// A run of the output along one axis.
#[derive(Clone, Copy)]
struct Line {
    start: [usize; 4],
    axis: usize,
}

impl Line {
    /// # Safety
    /// `view` is host memory that has the line.
    #[inline(always)]
    unsafe fn add_from(self, view: &View, factor: f32, values: &mut [f32], buffer: &mut [f32]) {
        let first = offset(view, self.start);
        let stride = view.strides()[self.axis];
        let buffer = &mut buffer[..values.len()];
        // SAFETY: the caller's promise.
        unsafe {
            if stride == 0 {
                buffer.fill(HostArray::of(view).get(first));
            } else {
                HostArray::of(view).read(first, stride, buffer);
            }
        }
        for (value, addend) in values.iter_mut().zip(buffer) {
            *value += factor * *addend;
        }
    }

    /// Sets `values` to what is activated.
    ///
    /// # Safety
    /// The operands are host memory that has the line.
    #[inline(always)]
    unsafe fn add_up(self, operands: &Operands, sums: &[f32], values: &mut [f32], buffer: &mut [f32]) {
        for (value, sum) in values.iter_mut().zip(sums) {
            *value = operands.alpha * sum;
        }
        // SAFETY: the caller's promise; a bias broadcasts to the output.
        unsafe {
            if operands.product.reads_output {
                self.add_from(&operands.out, operands.beta, values, buffer);
            }
            if let Some(bias) = &operands.bias {
                self.add_from(bias, 1.0, values, buffer);
            }
        }
    }
}

impl WithSimd for Store<'_, '_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self { work, corner, sums: Sums { values, strides, size }, buffers } = self;
        let Operands { product, out, .. } = &work.operands;
        let array = HostArray::of(out);
        let is_plain = !product.has_epilogue();
        if is_plain && strides == [size[1], 1] && out.strides()[2..] == strides {
            // SAFETY: the type's invariant.
            return unsafe { array.write(offset(out, corner), 1, &values[0][..size[0] * size[1]]) };
        }

        // Lines run along whichever axis of the output is nearer to contiguous.
        let along = usize::from(size[0] == 1 || (size[1] > 1 && out.strides()[3] <= out.strides()[2]));
        let across = 1 - along;
        let products = if work.gated.is_some() { 2 } else { 1 };
        let [line_stride, stride] = [across, along].map(|axis| out.strides()[2 + axis]);
        let first_out = offset(out, corner);
        for lines in runs(0..size[across], if strides[along] == 1 { size[across] } else { TURNED }) {
            for part in runs(0..size[along], LINE) {
                let length = part.len();
                let first = lines.start * strides[across] + part.start * strides[along];
                let mut sums = values.map(|values| values.get(first..).unwrap_or_default());
                let mut pitch = strides[across];
                if strides[along] != 1 && length > 1 {
                    for (sums, turned) in sums.iter_mut().zip(&mut buffers.turned).take(products) {
                        transpose(simd, [length, lines.len()], (sums, strides[along]), (turned, LINE));
                        *sums = turned;
                    }
                    pitch = LINE;
                }
                let has_vectors = stride == 1 && length >= S::F32_LANES;
                macro_rules! write_lines {
                    ($lines:expr, $from:expr) => {{
                        let first = first_out + (lines.start + $lines.start) * line_stride + part.start;
                        with_stored!(product.out, T => {
                            let to = (out.as_ptr().cast::<T>().cast_mut().add(first), line_stride);
                            buffers.writer.write(simd, [$lines.len(), length], ($from, pitch), to, work.streams_output)
                        })
                    }};
                }
                if is_plain && has_vectors {
                    // SAFETY: the type's invariant.
                    unsafe { write_lines!(0..lines.len(), sums[0]) };
                    continue;
                }
                for at in 0..lines.len() {
                    let mut line = Line { start: corner, axis: 2 + along };
                    line.start[2 + across] += lines.start + at;
                    line.start[2 + along] += part.start;
                    let mut finished = &sums[0][at * pitch..][..length];
                    // SAFETY: the type's invariant.
                    unsafe {
                        if !is_plain {
                            line.add_up(&work.operands, finished, &mut buffers.values[..length], buffers.addend);
                            let padded = &mut buffers.values[..length.next_multiple_of(S::F32_LANES)];
                            for vector in S::as_mut_simd_f32s(padded).0 {
                                *vector = activate(simd, product.activation, *vector);
                            }
                            if let Some(gated) = &work.gated {
                                let factors = &mut buffers.gated[..length];
                                line.add_up(gated, &sums[1][at * pitch..], factors, buffers.addend);
                                buffers.values.iter_mut().zip(factors).for_each(|(value, factor)| *value *= *factor);
                            }
                            finished = &buffers.values[..length];
                        }
                        if has_vectors {
                            write_lines!(at..at + 1, finished);
                        } else {
                            array.write(offset(out, line.start), stride, finished);
                        }
                    }
                }
            }
        }
    }
}

#[inline(always)]
fn activate<S: Simd>(simd: S, activation: Activation, x: S::f32s) -> S::f32s {
    // The normal distribution's tail, by Abramowitz and Stegun's 26.2.17: within 7.5e-8.
    const SERIES: [f32; 5] = [0.530_702_7, -0.726_576, 0.710_706_9, -0.142_248_36, 0.127_414_8];
    const SLOPE: f32 = 0.231_641_9;
    let zero = simd.splat_f32s(0.0);
    let one = simd.splat_f32s(1.0);
    let magnitude = simd.abs_f32s(x);
    let negative = simd.less_than_f32s(x, zero);
    // The share of -|x| that passes.
    let tail = match activation {
        Activation::Identity => return x,
        Activation::Relu => return simd.select_f32s(negative, zero, x),
        Activation::Silu => {
            let decay = exp2(simd, simd.mul_f32s(magnitude, simd.splat_f32s(-LOG2_E)));
            simd.div_f32s(decay, simd.add_f32s(one, decay))
        }
        Activation::Gelu => {
            let t = simd.div_f32s(one, mul_add(simd, magnitude, simd.splat_f32s(SLOPE), one));
            let mut series = zero;
            for coefficient in SERIES {
                series = simd.mul_f32s(simd.add_f32s(series, simd.splat_f32s(coefficient)), t);
            }
            simd.mul_f32s(series, exp2(simd, simd.mul_f32s(simd.mul_f32s(x, x), simd.splat_f32s(-0.5 * LOG2_E))))
        }
    };
    simd.mul_f32s(x, simd.select_f32s(negative, tail, simd.sub_f32s(one, tail)))
}
