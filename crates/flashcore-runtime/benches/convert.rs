//! Widening 16-bit values, which every CPU kernel starts with.

use criterion::{Criterion, Throughput};
use flashcore_runtime::DType;
use flashcore_runtime::cpu::from_bytes;

fn main() {
    let (mut criterion, bytes) = (Criterion::default().configure_from_args(), vec![0x3c; 1 << 16]);
    let mut group = criterion.benchmark_group("widen");
    group.throughput(Throughput::Bytes(bytes.len() as u64));
    for dtype in [DType::F16, DType::BF16] {
        group.bench_function(dtype.to_string(), |bencher| bencher.iter(|| from_bytes(dtype, &bytes).unwrap()));
    }
}
