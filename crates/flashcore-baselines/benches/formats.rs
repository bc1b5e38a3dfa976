//! The conversion to Blocked-ELL, which a race does for each case before it times anything.

use criterion::Criterion;
use flashcore_baselines::formats::BlockedEll;
use flashcore_runtime::DType;
use flashcore_sparse::sample;

fn main() {
    let matrix = sample::matrix(1, [2048; 2], [512, 112], DType::F16, |_| 4).unwrap();
    Criterion::default()
        .configure_from_args()
        .bench_function("to Blocked-ELL", |bencher| bencher.iter(|| BlockedEll::of(&matrix.regroup([16; 2]).unwrap())));
}
