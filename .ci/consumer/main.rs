//! A user's program, which `.ci/installs` builds outside the checkout.

use flashcore_api::{Attention, BsrMatrix, DType, Device, Matmul, Result, Tensor};

fn main() -> Result<()> {
    for device in [Device::cpu(), Device::cuda(0)?] {
        let q = Tensor::from_f32(&device, DType::F16, &[0.0; 2], &[1, 1, 2, 1])?;
        let v = Tensor::from_f32(&device, DType::F16, &[1.0, 3.0], &[1, 1, 2, 1])?;
        assert_eq!(Attention::new().causal().run(&device, (&q, &q, &v))?.out.to_f32()?, [1.0, 2.0]);

        let a = BsrMatrix::from_dense([2, 4], [1, 2], &[1.0, 2.0, 0.0, 0.0, 0.0, 0.0, 3.0, 4.0])?;
        let b = Tensor::from_f32(&device, DType::F16, &[1.0; 4], &[4, 1])?;
        assert_eq!(Matmul::new().run(&device, (&a.to_device(&device, DType::F16)?, &b))?.to_f32()?, [3.0, 7.0]);
        println!("both operations are right on {device}");
    }
    Ok(())
}
