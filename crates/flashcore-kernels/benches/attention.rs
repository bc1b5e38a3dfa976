//! Each CPU kernel at S=512, as FLOPs a second.

use criterion::{Criterion, Throughput};
use flashcore_kernels::{Call, Options, candidates};
use flashcore_runtime::sample::normal;
use flashcore_runtime::{DType, Device, Scope, Tensor};

fn main() {
    let (mut criterion, device, shape) = (Criterion::default().configure_from_args(), Device::cpu(), [1, 8, 512, 64]);
    let [q, k, v, mut out] = [1, 2, 3, 4]
        .map(|seed| Tensor::from_f32(&device, DType::F16, &normal(seed, 8 * 512 * 64, DType::F16), &shape).unwrap());
    let (call, mut out) = (Call::new(&device, &Options::default(), &(&q, &k, &v).into()).unwrap(), out.view_mut());
    let (results, mut group) = (call.results(&device, &mut out, None).unwrap(), criterion.benchmark_group("attention"));
    group.throughput(Throughput::Elements(4 * 8 * 512 * 512 * 64));
    for candidate in candidates(&call.problem, &device, Scope::Defaults)
        .into_iter()
        .filter(|candidate| !candidate.name.starts_with(['s', 'p']))
    {
        let kernel = (candidate.build)().unwrap();
        group.bench_function(candidate.name, |bencher| {
            // SAFETY: the kernel was built for this call, on this device.
            bencher.iter(|| unsafe { kernel.run(&device.default_stream(), &call, &results, None) }.unwrap())
        });
    }
}
