//! `flashcore attention`.

mod backward;
mod problem;

use anyhow::Result;
use flashcore_api::Attention;
use flashcore_sparse::files::{Array, Scalar, check_output, write_tensors};

pub use self::backward::Upstream;
pub use self::problem::Problem;
use crate::common::RunOptions;

/// Compute attention, and write `out` and `lse`
#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    problem: Problem,
    #[command(flatten)]
    run: RunOptions,
}

impl Arguments {
    pub fn run(self) -> Result<String> {
        let device = self.run.device.open()?;
        let loaded = self.problem.load(&device)?;
        let inputs = self.problem.inputs(&loaded.tensors)?;
        check_output(&self.run.output, Scalar::of(inputs.output().0)?)?;
        if self.problem.backward {
            return backward::run(&device, &loaded, inputs, &self.run);
        }
        let plan = self.run.kernel.iter().fold(loaded.attention.clone(), Attention::kernel).plan(&device, inputs)?;
        let mut output = plan.new_output(inputs)?;
        let report = self.run.execute(&device, plan.kernel(), |stream| {
            plan.run(stream, inputs, &mut output.out, Some(output.lse.view_mut()))
        })?;
        plan.check()?;
        write_tensors(&self.run.output, &[("out", &Array::of(&output.out)?), ("lse", &Array::of(&output.lse)?)])?;
        Ok(report)
    }
}
