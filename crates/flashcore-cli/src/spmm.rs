//! `flashcore spmm`.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use flashcore_api::{BsrTensor, DType, Device, Matmul, Tensor};
use flashcore_sparse::files::{Array, Scalar, check_output, read_dense, write_tensors};

use crate::common::{Float, RunOptions, note};
use crate::matrix_file::MatrixFile;

/// Multiply a sparse matrix by a dense one, and write `c`
#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    problem: Problem,
    #[command(flatten)]
    run: RunOptions,
}

#[derive(clap::Args)]
pub struct Problem {
    #[command(flatten)]
    a: MatrixFile,
    /// The dense matrix or vector: .npy, a Matrix Market array, or .safetensors with one tensor
    #[arg(value_name = "DENSE")]
    b: PathBuf,
    /// The type that the operands are rounded to [default: DENSE's; f32 for f64 and integers]
    #[arg(long, value_enum)]
    dtype: Option<Float>,
    /// The type of the result
    #[arg(long, value_enum, default_value = "f32")]
    out_dtype: Float,
}

pub struct Loaded {
    pub matmul: Matmul,
    pub a: BsrTensor,
    pub b: Tensor,
    is_finite: bool,
}

impl Problem {
    pub fn load(&self, device: &Device) -> Result<Loaded> {
        let matrix = self.a.read()?.matrix;
        let dense = read_dense(&self.b)?;
        let [a_name, b_name] = [&self.a.path, &self.b].map(|path| path.display().to_string());
        let shape = &dense.shape;
        ensure!(matches!(shape.len(), 1 | 2), "{b_name}: expected a matrix or a vector, found shape {shape:?}");
        let own_dtype = dense.scalar.dtype().filter(|dtype| dtype.is_float() && dtype.size() > 1);
        let dtype = self.dtype.map(DType::from).or(own_dtype).unwrap_or(DType::F32);
        Ok(Loaded {
            matmul: Matmul::new().out_dtype(self.out_dtype.into()),
            a: matrix.to_device(device, dtype).context(a_name)?,
            b: dense.to_device("dense values", device, dtype).context(b_name)?,
            is_finite: matrix.values().iter().copied().chain(dense.values()).all(f64::is_finite),
        })
    }
}

impl Arguments {
    pub fn run(self) -> Result<String> {
        let device = self.run.device.open()?;
        let out_dtype = DType::from(self.problem.out_dtype);
        check_output(&self.run.output, Scalar::of(out_dtype)?)?;
        let Loaded { matmul, a, b, is_finite } = self.problem.load(&device)?;
        let plan = self.run.kernel.iter().fold(matmul, Matmul::kernel).plan(&device, (&a, &b))?;
        let mut c = plan.new_output((&a, &b))?;
        let report = self.run.execute(&device, plan.kernel(), |stream| plan.run(stream, (&a, &b), &mut c))?;
        let c = Array::of(&c)?;
        let lost = c.values().filter(|value| !value.is_finite()).count();
        if lost > 0 {
            let cause = if is_finite { "" } else { ", or come from operands that are not finite" };
            note(format!("warning: {lost} results are infinite or NaN: they overflow {out_dtype}{cause}"));
        }
        write_tensors(&self.run.output, &[("c", &c)])?;
        Ok(report)
    }
}
