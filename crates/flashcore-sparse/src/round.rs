//! Rounds a matrix's values to the type that it is multiplied or saved in.

use flashcore_runtime::check::{invalid, try_with_capacity};
use flashcore_runtime::{DType, Float, Float8, Mistake, Result};

/// The nearest values of `dtype`, ties to even. A finite value that would become infinite is an error, and those that
/// become zero get a warning.
pub fn round_all(name: &'static str, values: impl ExactSizeIterator<Item = f64>, dtype: DType) -> Result<Vec<f32>> {
    let float = Float::expect("dtype", dtype)?;
    let mut rounded = try_with_capacity(values.len())?;
    let mut nonzeros = 0_usize;
    let mut lost = 0_usize;
    for value in values {
        let nearest = round_once(value, float);
        if nearest.is_infinite() && value.is_finite() {
            return Err(invalid(
                Mistake::Value,
                name,
                format!("values within the range of {dtype}"),
                format!("{value:e}"),
            ));
        }
        nonzeros += usize::from(value != 0.0);
        lost += usize::from(value != 0.0 && nearest == 0.0);
        rounded.push(nearest);
    }
    if lost > 0 {
        tracing::warn!(
            "{name}: {lost} of the {nonzeros} that are not zero are too small for {dtype}, and round to zero"
        );
    }
    Ok(rounded)
}

/// The nearest E4M3 values to `values` over their block's scale, and that scale for each block of `area` values.
pub(crate) fn quantize_blocks(values: &[f64], area: usize) -> Result<(Vec<f32>, Vec<f32>)> {
    let format = Float8::E4M3;
    let mut codes = try_with_capacity(values.len())?;
    let mut scales = try_with_capacity(values.len() / area)?;
    for block in values.chunks(area) {
        // `max` passes over NaN, which then stays NaN without spoiling the rest of its block.
        let largest = block.iter().fold(0.0, |largest, value| value.abs().max(largest));
        if (largest as f32).is_infinite() {
            return Err(invalid(
                Mistake::Value,
                "values",
                "finite f32 values, to scale into e4m3",
                format!("{largest:e}"),
            ));
        }
        let scale = ((largest / f64::from(format.largest())) as f32).max(f32::MIN_POSITIVE);
        scales.push(scale);
        codes.extend(block.iter().map(|value| format.widen(format.narrow(round_to_odd(value / f64::from(scale))))));
    }
    Ok((codes, scales))
}

fn round_once(value: f64, float: Float) -> f32 {
    if float == Float::F32 { value as f32 } else { float.round(round_to_odd(value)) }
}

/// Rounding twice could make a tie where there was none. An odd last bit remembers that digits were lost.
fn round_to_odd(value: f64) -> f32 {
    let single = value as f32;
    if f64::from(single) == value || !single.is_finite() {
        return single;
    }
    let towards_zero = single.to_bits() - u32::from(f64::from(single).abs() > value.abs());
    f32::from_bits(towards_zero | 1)
}
