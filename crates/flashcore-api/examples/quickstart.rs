//! Both operations, on the best device there is.

use flashcore_api::{Attention, BsrMatrix, DType, Device, Keep, Matmul, Result, Tensor};

fn main() -> Result<()> {
    let device = Device::best()?;
    let values: Vec<f32> = (0..256 * 256).map(|at| (at as f32).sin()).collect();

    let [q, k, v] = [(); 3].map(|()| Tensor::from_f32(&device, DType::F16, &values, &[1, 8, 128, 64]));
    let attended = Attention::new().causal().run(&device, (&q?, &k?, &v?))?;
    println!("attention gives {:?}", attended.out);

    let weights = BsrMatrix::from_dense([256, 256], [64, 64], &values)?.prune(Keep::Density(0.25))?;
    let weights = weights.to_device(&device, DType::F16)?;
    let x = Tensor::from_f32(&device, DType::F16, &values, &[256, 256])?;
    println!("the product gives {:?}", Matmul::new().run(&device, (&weights, &x))?);
    Ok(())
}
