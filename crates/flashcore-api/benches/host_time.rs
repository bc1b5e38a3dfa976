//! The host's time for a call, against a driver whose launches do nothing.

use criterion::Criterion;
use flashcore_api::{Attention, BsrMatrix, DType, Device, Matmul, Tensor};

fn main() {
    // SAFETY: there is no other thread yet.
    unsafe { std::env::set_var("FLASHCORE_EMULATOR_INJECT", "idle") };
    flashcore_emulator::install_always();
    let (mut criterion, device) = (Criterion::default().configure_from_args(), Device::cuda(0).unwrap());
    let [q, k, v] = [(); 3].map(|()| Tensor::zeros(&device, DType::F16, &[8, 8, 128, 64]).unwrap());
    let (attention, inputs, stream) = (Attention::new(), (&q, &k, &v), device.default_stream());
    let plan = attention.plan(&device, inputs).unwrap();
    let mut out = plan.new_output(inputs).unwrap().out;
    criterion.bench_function("attention, planned", |bencher| {
        bencher.iter(|| plan.run(&stream, inputs, &mut out, None).unwrap())
    });
    criterion.bench_function("attention, one line", |bencher| bencher.iter(|| attention.run(&device, inputs).unwrap()));

    let a =
        BsrMatrix::from_dense([512; 2], [128; 2], &vec![1; 512 * 512]).unwrap().to_device(&device, DType::F16).unwrap();
    let (matmul, b) = (Matmul::new(), Tensor::zeros(&device, DType::F16, &[512; 2]).unwrap());
    let plan = matmul.plan(&device, (&a, &b)).unwrap();
    let mut out = plan.new_output((&a, &b)).unwrap();
    criterion
        .bench_function("product, planned", |bencher| bencher.iter(|| plan.run(&stream, (&a, &b), &mut out).unwrap()));
    criterion.bench_function("product, one line", |bencher| bencher.iter(|| matmul.run(&device, (&a, &b)).unwrap()));
}
