//! Reading Matrix Market, as bytes a second, and regrouping what was read.

use criterion::{Criterion, Throughput};
use flashcore_runtime::DType;
use flashcore_sparse::{BsrMatrix, sample};

fn main() {
    let (mut criterion, folder) =
        (Criterion::default().sample_size(10).configure_from_args(), tempfile::tempdir().unwrap());
    let (matrix, path) =
        (sample::matrix(1, [100_000; 2], [1, 1], DType::F32, |_| 10).unwrap(), folder.path().join("a.mtx"));
    matrix.write(&path).unwrap();
    let mut group = criterion.benchmark_group("matrix market");
    group.throughput(Throughput::Bytes(path.metadata().unwrap().len()));
    group.bench_function("read", |bencher| bencher.iter(|| BsrMatrix::read(&path, None).unwrap()));
    group.bench_function("regroup", |bencher| bencher.iter(|| matrix.regroup([2, 2]).unwrap()));
}
