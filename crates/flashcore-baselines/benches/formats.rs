//! The conversion to Blocked-ELL, which a race does for each case before it times anything.

use criterion::Criterion;
use flashcore_baselines::formats::Blocks;
use flashcore_runtime::DType;
use flashcore_sparse::sample;

fn main() {
    let matrix = sample::matrix(1, [2048; 2], [512, 112], DType::F16, |_| 4).unwrap();
    let blocks = Blocks::rounded(&matrix, DType::F16).unwrap();
    let mut criterion = Criterion::default().configure_from_args();
    criterion.bench_function("to Blocked-ELL", |bencher| bencher.iter(|| blocks.squares(16).blocked_ell()));
}
