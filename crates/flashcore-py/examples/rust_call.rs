//! Prints the microseconds of the Rust call that `call_overhead.py` sets the Python ones against.

use std::time::Instant;

use flashcore_api::{Attention, DType, Device, Result, Tensor};

const CALLS: u32 = 500;
const BATCHES: usize = 200;

fn main() -> Result<()> {
    let device = if std::env::args().any(|argument| argument == "cuda") { Device::cuda(0)? } else { Device::cpu() };
    let x = Tensor::from_f32(&device, DType::F16, &[1.0; 64], &[1, 1, 1, 64])?;
    let plan = Attention::new().plan(&device, (&x, &x, &x))?;
    let stream = device.default_stream();
    let mut out = plan.new_output((&x, &x, &x))?.out;
    let mut best = f64::INFINITY;
    for _ in 0..BATCHES {
        let start = Instant::now();
        for _ in 0..CALLS {
            plan.run(&stream, (&x, &x, &x), out.view_mut(), None)?;
        }
        best = best.min(start.elapsed().as_secs_f64() * 1e6 / f64::from(CALLS));
    }
    println!("{best}");
    Ok(())
}
