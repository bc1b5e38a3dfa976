//! Rounds a matrix's values to the type that it is multiplied or saved in.

use flashcore_runtime::check::{invalid, try_with_capacity};
use flashcore_runtime::{DType, Float, Mistake, Result};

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

fn round_once(value: f64, float: Float) -> f32 {
    let mut single = value as f32;
    // Rounding twice could make a tie where there was none. An odd last bit remembers that digits were lost.
    if float.half().is_some() && f64::from(single) != value && single.is_finite() {
        let towards_zero = single.to_bits() - u32::from(f64::from(single).abs() > value.abs());
        single = f32::from_bits(towards_zero | 1);
    }
    float.round(single)
}
