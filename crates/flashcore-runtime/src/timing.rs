//! Summaries of measured times.

/// The median and the tail of some times, in microseconds.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub struct Percentiles {
    pub p50_us: f64,
    pub p95_us: f64,
    pub p99_us: f64,
}

impl Percentiles {
    /// By nearest rank, or `None` if there are no times.
    pub fn of(seconds: &[f64]) -> Option<Self> {
        let mut sorted = seconds.to_vec();
        sorted.sort_by(f64::total_cmp);
        let rank = |percent: usize| Some(1e6 * sorted.get((sorted.len() * percent).div_ceil(100).checked_sub(1)?)?);
        Some(Self { p50_us: rank(50)?, p95_us: rank(95)?, p99_us: rank(99)? })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_by_nearest_rank() {
        let seconds: Vec<f64> = (1..=200).rev().map(f64::from).collect();
        assert_eq!(Percentiles::of(&seconds), Some(Percentiles { p50_us: 100e6, p95_us: 190e6, p99_us: 198e6 }));
        assert_eq!(Percentiles::of(&[2.0]), Some(Percentiles { p50_us: 2e6, p95_us: 2e6, p99_us: 2e6 }));
        assert_eq!(Percentiles::of(&[]), None);
    }
}
