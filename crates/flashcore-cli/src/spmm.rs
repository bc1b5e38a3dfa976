//! `flashcore spmm`.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use flashcore_api::{BsrTensor, DType, Device, Matmul, Tensor};
use flashcore_sparse::files::{Array, check_output, read_dense, read_sparse, write_tensors};

use crate::common::{Float, RunOptions, block_shape};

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
    /// The sparse matrix: .mtx, .mtx.gz, SciPy's .npz, .smtx, a dense .npy, or PyTorch's BSR or CSR in .safetensors
    a: PathBuf,
    /// The dense matrix or vector: .npy, a Matrix Market array, or .safetensors with one tensor
    b: PathBuf,
    /// Regroup A into this block shape [default: the file's own, else chosen from the pattern]
    #[arg(long, value_name = "RxC", value_parser = block_shape)]
    block: Option<[usize; 2]>,
    /// The type that the operands are rounded to [default: B's; f32 for f64 and integers]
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
        let (matrix, dense) = (read_sparse(&self.a, self.block)?.matrix, read_dense(&self.b)?);
        let (a_name, b_name) = (self.a.display().to_string(), self.b.display().to_string());
        ensure!(
            matches!(dense.shape.len(), 1 | 2),
            "{b_name}: expected a matrix or a vector, found shape {:?}",
            dense.shape
        );
        let dtype = self
            .dtype
            .map(DType::from)
            .or(dense.scalar.dtype().filter(|dtype| dtype.is_float() && dtype.size() > 1))
            .unwrap_or(DType::F32);
        Ok(Loaded {
            matmul: Matmul::new().out_dtype(self.out_dtype.into()),
            a: matrix.to_device(device, dtype).context(a_name)?,
            b: dense.to_device("values", device, dtype).context(b_name)?,
            is_finite: matrix.values().iter().copied().chain(dense.values()).all(f64::is_finite),
        })
    }
}

impl Arguments {
    pub fn run(self) -> Result<String> {
        let (device, out_dtype) = (self.run.device.open()?, DType::from(self.problem.out_dtype));
        check_output(&self.run.output, out_dtype.into())?;
        let Loaded { matmul, a, b, is_finite } = self.problem.load(&device)?;
        let plan = self.run.kernel.iter().fold(matmul, Matmul::kernel).plan(&device, (&a, &b))?;
        let mut c = plan.new_output((&a, &b))?;
        let report = self.run.execute(&device, plan.kernel(), |stream| plan.run(stream, (&a, &b), &mut c))?;
        let c = Array::of(&c)?;
        let lost = c.values().filter(|value| !value.is_finite()).count();
        if lost > 0 {
            let cause = if is_finite { "" } else { ", or come from operands that are not finite" };
            eprintln!("warning: {lost} results are infinite or NaN: they overflow {out_dtype}{cause}");
        }
        write_tensors(&self.run.output, &[("c", &c)])?;
        Ok(report)
    }
}
