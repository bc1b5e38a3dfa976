//! What the benchmark, the audit and the bundle need of an operation.

use std::any::Any;

use anyhow::Result;
use flashcore_api::{DType, Stream, Tensor, Tuner, TuningReport};
use serde::{Deserialize, Serialize};

use crate::inputs::{Inputs, Recipe};

/// An operation with the sizes and settings of one case.
pub trait Operation: std::fmt::Debug + Send + Sync {
    /// Its seeded inputs.
    fn recipe(&self) -> Result<Recipe>;

    /// What one call has to do.
    fn work(&self, recipe: &Recipe) -> Work;

    /// Some elements of its output, in f64. Every contender is compared with them.
    fn exact_sample(&self, recipe: &Recipe) -> Sample;

    /// The row-major result of a plan's last run.
    fn read(&self, planned: &Planned) -> Result<Vec<f32>> {
        Ok(planned.output.to_f32()?)
    }

    /// Holds a row-major result to FlashCore's own bounds. The inputs are on the host.
    fn check(&self, inputs: &Inputs, out: &[f32]) -> Result<Verdict>;

    /// The names of all kernels that serve it.
    fn kernels(&self, inputs: &Inputs) -> Result<Vec<String>>;

    /// Finds and saves its fastest kernel.
    fn tune(&self, inputs: &Inputs, tuner: Tuner) -> Result<TuningReport>;

    /// Plans it, with the kernel that dispatch picks unless one is named.
    fn plan(&self, inputs: &Inputs, kernel: Option<&str>) -> Result<Planned>;

    /// Something that runs a plan on these inputs, with all that a caller would prepare once already done.
    fn runner<'a>(&self, inputs: &'a Inputs) -> Runner<'a>;

    /// Its validated call, for listing kernels without a GPU.
    fn call<'a>(&self, inputs: &'a Inputs) -> Result<Call<'a>>;

    /// The module of `python/peers` that has its peers, and the settings that it reads.
    fn python_peers(&self) -> (&'static str, serde_json::Value);

    /// If it is a sparse matrix times the tensor `b`, which NVIDIA's libraries compute too: the output's type.
    fn gemm_output(&self) -> Option<DType> {
        None
    }

    /// Whether its kernels may round weights to 8 bits, so that no row need come near the portable kernel's.
    fn has_8_bit_products(&self) -> bool {
        false
    }

    /// Its place among cases that differ in one size.
    fn curve(&self) -> Option<Curve> {
        None
    }
}

/// What one call has to do.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Work {
    /// For pairs that are visible, elements that are stored inside the matrix, and blocks that meet.
    pub useful_flops: f64,
    /// Of the inputs and the output, each counted once.
    pub bytes: f64,
    /// The sequences of attention.
    pub sequences: Option<usize>,
    /// The stored share of a sparse matrix.
    pub density: Option<f64>,
    /// Whether real calls find their inputs in no cache, so that timed ones must not either.
    pub is_cold: bool,
}

/// Some elements of an output.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Sample {
    /// Their row-major places.
    pub places: Vec<usize>,
    /// Their values.
    pub values: Vec<f64>,
}

/// How a result compares with the f64 reference.
#[derive(Clone, Copy, Debug)]
pub struct Verdict {
    /// The largest error among the elements that were compared.
    pub error: f64,
    /// Whether it is within FlashCore's bounds.
    pub is_accurate: bool,
}

/// FlashCore's plan, with its output.
pub struct Planned {
    /// The name of its kernel.
    pub kernel: String,
    /// The device memory that it takes beyond inputs and output.
    pub workspace_bytes: usize,
    /// Its main output.
    pub output: Tensor,
    /// The operation's own type of plan.
    pub(crate) plan: Box<dyn Any>,
}

/// Runs a plan of the same case.
pub type Runner<'a> = Box<dyn Fn(&mut Planned, &Stream) -> Result<()> + 'a>;

/// A validated call, or of the delta rule the problem that it poses on a GPU.
#[allow(missing_docs, clippy::large_enum_variant)]
pub enum Call<'a> {
    Attention(flashcore_kernels::Call<'a>),
    Backward(flashcore_kernels::BackwardCall<'a>),
    Delta(flashcore_kernels::delta::Problem),
    DeltaBackward(flashcore_kernels::delta::Backward),
    Product(flashcore_sparse::Call<'a>),
}

/// The size that a case varies along a curve.
#[derive(Clone, Copy, Debug)]
pub enum Curve {
    /// The keys of a decoding step, against bandwidth.
    Keys(usize),
    /// The length of a sequence, against useful FLOP/s.
    Length(usize),
    /// The rows of a matrix, against useful FLOP/s.
    Rows(usize),
    /// The density, against the rate of a dense product of this many FLOPs.
    Density(f64),
}
