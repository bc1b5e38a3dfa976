//! Each CPU kernel at S=512, as FLOPs a second.

use criterion::{Criterion, Throughput};
use flashcore_kernels::{Call, Options};
use flashcore_runtime::sample::normal;
use flashcore_runtime::{DType, Device, Hardware, Operation, Place, Runner, Scope, Tensor};

const SHAPE: [usize; 4] = [1, 8, 512, 64];

fn main() {
    let device = Device::cpu();
    let stream = device.default_stream();
    let runner = Runner::default();
    let count = SHAPE.iter().product();
    let tensor = |seed| Tensor::from_f32(&device, DType::F16, &normal(seed, count, DType::F16), &SHAPE).unwrap();
    let [q, k, v, mut out] = [1, 2, 3, 4].map(tensor);
    let call = Call::new(&device, &Options::default(), &(&q, &k, &v).into()).unwrap();
    let results = call.results(&device, out.view_mut(), None).unwrap();

    let mut criterion = Criterion::default().configure_from_args();
    let mut group = criterion.benchmark_group("attention");
    group.throughput(Throughput::Elements((4 * count * SHAPE[2]) as u64));
    for candidate in call.problem.candidates(Hardware::of(&device), Scope::Defaults).unwrap() {
        let name = candidate.name.clone();
        if name.starts_with("software") || name == "portable" {
            continue;
        }
        let kernel = candidate.build(&device).unwrap();
        // SAFETY: the kernel was built for this call, on this device.
        let run = || unsafe { runner.run(&*kernel, &Place::on(&stream), &call, &results) }.unwrap();
        group.bench_function(name, |bencher| bencher.iter(run));
    }
}
