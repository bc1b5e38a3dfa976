//! A case with its inputs on a device.

use std::sync::Arc;

use anyhow::{Result, ensure};
use flashcore_api::{Device, Tensor, Tuner, TuningReport};
use flashcore_runtime::Float;
use flashcore_runtime::compare::values_agree;

use crate::case::Case;
use crate::inputs::Inputs;
use crate::operation::{Call, Planned, Runner, Sample, Verdict, Work};

/// The fewest elements that share one scale when two results are compared, since a single sum may cancel to nothing.
const LEAST_COMPARED: usize = 64;

/// A case with its inputs on one device.
pub struct Workload {
    /// What the inputs are for.
    pub case: Case,
    /// Its tensors.
    pub inputs: Inputs,
}

impl Workload {
    /// A case's inputs, on the host.
    pub fn generate(case: &Case) -> Result<Self> {
        Self::on(&Device::cpu(), case)
    }

    /// A case's inputs, on `device`.
    pub fn on(device: &Device, case: &Case) -> Result<Self> {
        let recipe = Arc::new(case.operation.recipe()?);
        Ok(Self { case: case.clone(), inputs: Inputs::new(recipe, device)? })
    }

    /// A copy on `device`.
    pub fn to(&self, device: &Device) -> Result<Self> {
        Ok(Self { case: self.case.clone(), inputs: Inputs::new(self.inputs.recipe.clone(), device)? })
    }

    /// What one call has to do.
    pub fn work(&self) -> Work {
        self.case.operation.work(&self.inputs.recipe)
    }

    /// Some elements of its output, in f64.
    pub fn exact_sample(&self) -> Sample {
        self.case.operation.exact_sample(&self.inputs.recipe)
    }

    /// Holds a row-major result to FlashCore's own bounds. The workload is on the host.
    pub fn check(&self, out: &[f32]) -> Result<Verdict> {
        self.case.operation.check(&self.inputs, out)
    }

    /// Its validated call, for listing kernels without a GPU.
    pub fn call(&self) -> Result<Call<'_>> {
        self.case.operation.call(&self.inputs)
    }

    /// The names of all kernels that serve it.
    pub fn kernels(&self) -> Result<Vec<String>> {
        self.case.operation.kernels(&self.inputs)
    }

    /// Finds and saves its fastest kernel.
    pub fn tune(&self, tuner: Tuner) -> Result<TuningReport> {
        self.case.operation.tune(&self.inputs, tuner)
    }

    /// Plans it, with the kernel that dispatch picks unless one is named.
    pub fn plan(&self, kernel: Option<&str>) -> Result<Planned> {
        self.case.operation.plan(&self.inputs, kernel)
    }

    /// Something that runs a plan on these inputs.
    pub fn runner(&self) -> Runner<'_> {
        self.case.operation.runner(&self.inputs)
    }

    /// Runs a plan into an output of zeros, so that what an earlier run left there cannot pass for its result.
    pub fn result_of(&self, planned: &mut Planned) -> Result<Vec<f32>> {
        let device = &self.inputs.device;
        planned.output = Tensor::zeros(device, planned.output.dtype(), planned.output.shape())?;
        self.runner()(planned, &device.default_stream())?;
        self.case.operation.read(planned)
    }

    /// Runs one kernel twice on `device`, and compares it with itself, the portable kernel and the f64 reference. The
    /// workload is on the host.
    pub fn check_kernel(&self, device: &Device, kernel: &str) -> Result<()> {
        let workload = self.to(device)?;
        let mut planned = workload.plan(Some(kernel))?;
        let out = workload.result_of(&mut planned)?;
        let wanted = workload.result_of(&mut workload.plan(Some("portable"))?)?;
        // Row by row, since a causal mask's first rows are a hundred times as large as its last.
        let mut row_length = planned.output.shape().last().copied().unwrap_or(1).max(LEAST_COMPARED);
        if self.case.operation.has_8_bit_products() {
            row_length = out.len();
        }
        let float = Float::expect("out", planned.output.dtype())?;
        let rows = out.chunks(row_length).zip(wanted.chunks(row_length));
        let wrong: Vec<usize> = rows
            .enumerate()
            .filter(|(_, (got, wanted))| !values_agree(got, wanted, float))
            .map(|(row, _)| row)
            .collect();
        ensure!(
            wrong.is_empty(),
            "{kernel} disagrees with the portable kernel in {} of {} rows of {row_length} elements, from row {} to {}",
            wrong.len(),
            out.len().div_ceil(row_length),
            wrong[0],
            wrong[wrong.len() - 1],
        );
        let verdict = self.check(&out)?;
        ensure!(verdict.is_accurate, "{kernel} is off by {:e}, which is beyond its bound", verdict.error);
        ensure!(workload.result_of(&mut planned)? == out, "{kernel} gives other bits in a second run");
        Ok(())
    }
}
