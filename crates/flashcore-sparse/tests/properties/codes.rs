//! Every code and every scale of every format, against values that are worked out here from their bits.

use flashcore_runtime::testing::run;
use flashcore_runtime::{DType, Device, Hardware, Operation, Scope, Tensor};
use flashcore_sparse::{Call, GroupedInputs, Options, QuantizedView};

use crate::formats::Format;

/// Each column of the product has one code somewhere among this many zeros, and one scale.
const DEPTH: usize = 128;
const COLUMNS: usize = 512;

/// A float with a sign, subnormals and no infinity.
fn minifloat(code: u8, exponent_bits: u32, fraction_bits: u32) -> f64 {
    let bias = (1 << (exponent_bits - 1)) - 1;
    let exponent = i32::from(code >> fraction_bits) & ((1 << exponent_bits) - 1);
    let fraction = f64::from(code & ((1 << fraction_bits) - 1)) / f64::from(1 << fraction_bits);
    let magnitude = (fraction + f64::from(exponent.min(1))) * 2_f64.powi(exponent.max(1) - bias);
    if code >> (exponent_bits + fraction_bits) == 1 { -magnitude } else { magnitude }
}

fn value_of(dtype: DType, code: u8) -> f64 {
    match (dtype, code) {
        (DType::E4M3, 0x7f | 0xff) | (DType::E8M0, 0xff) => f64::NAN,
        (DType::E4M3, _) => minifloat(code, 4, 3),
        (DType::E8M0, _) => 2_f64.powi(i32::from(code) - 127),
        _ => minifloat(code, 2, 1),
    }
}

/// Multiplies `tokens` rows of ones by weights that have all of the format's codes and, with 4 bits, all of its scales.
pub fn check_every_code(device: &Device, format: Format, dtype: DType, tokens: usize) {
    let per_byte = if format.codes == DType::E4M3 { 1 } else { 2 };
    let grid = [1, COLUMNS.div_ceil(format.block[0]), DEPTH.div_ceil(format.block[1])];
    let mut bytes = vec![0_u8; COLUMNS * DEPTH / per_byte];
    let mut scale_bytes = Vec::new();
    let mut expected = Vec::new();
    for column in 0..COLUMNS {
        let at = column * DEPTH + column * 5 % DEPTH;
        let (code, scale) = if per_byte == 1 {
            (column as u8, 0.25)
        } else {
            // Each scale meets two codes.
            let byte = (column / 2) as u8;
            scale_bytes.extend(vec![byte; grid[2]]);
            ((column + column / 16) as u8 % 16, value_of(format.scales, byte))
        };
        bytes[at / per_byte] = code << (4 * (at % per_byte));
        expected.push((value_of(format.codes, code) * scale) as f32);
    }
    let values = Tensor::from_bytes(device, format.codes, &bytes, &[1, COLUMNS, DEPTH / per_byte]).unwrap();
    let scales = match per_byte {
        1 => Tensor::from_f32(device, format.scales, &vec![0.25; grid[1] * grid[2]], &grid).unwrap(),
        _ => Tensor::from_bytes(device, format.scales, &scale_bytes, &grid).unwrap(),
    };
    let one = Tensor::from_slice(device, &[1.0_f32], &[1]).unwrap();
    let mut weights = QuantizedView::new(&values, &scales, format.block).transpose();
    if format.has_global_scale {
        weights = weights.with_global_scale(&one);
    }
    let ones = Tensor::from_f32(device, dtype, &vec![1.0; tokens * DEPTH], &[tokens, DEPTH]).unwrap();
    let ends = Tensor::from_slice(device, &[tokens as i32], &[1]).unwrap();
    let call = Call::grouped(device, &Options::default(), &GroupedInputs::new(&ones, weights, &ends)).unwrap();

    let mut candidates = call.problem.ranked(Hardware::of(device), Scope::Defaults).unwrap();
    if device.is_cuda() {
        candidates.truncate(1);
    }
    for candidate in candidates {
        let context = format!("{} on {device}, {format:?} by {tokens} tokens of {dtype}", candidate.name);
        let mut out = Tensor::zeros(device, DType::F32, &call.output_shape()).unwrap();
        let operands = call.with_output(device, out.view_mut()).unwrap();
        // SAFETY: the candidate and the operands are this call's, on this device.
        unsafe { run(candidate, device, &call, &operands) }.expect(&context);
        for (at, got) in out.to_f32().unwrap().into_iter().enumerate() {
            let column = at % COLUMNS;
            let wanted = expected[column];
            assert!(
                got == wanted || (got.is_nan() && wanted.is_nan()),
                "{context}: {got:e} for {wanted:e} in {column}"
            );
        }
    }
}
