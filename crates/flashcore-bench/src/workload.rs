//! A case's tensors on a device, FlashCore's plan for them, and the check of a result.

use std::collections::BTreeMap;

use anyhow::Result;
use flashcore_api::{
    AttentionInputs, AttentionOutput, AttentionPlan, BsrMatrix, BsrTensor, DType, Device, MatmulInputs, MatmulPlan,
    Stream, Tensor, Tuner, TuningReport,
};
use flashcore_runtime::sample;
use sha2::{Digest, Sha256};

use crate::case::{Attention, Case, Form, MASK_BLOCK, Operation, Product};
use crate::inputs::{attention_tensors, product_matrices, seeded};

const SOFTCAP: f32 = 30.0;

/// A case's inputs on one device.
pub struct Workload {
    /// What they are for.
    pub case: Case,
    /// Where they are.
    pub device: Device,
    /// The dense ones.
    pub tensors: BTreeMap<&'static str, Tensor>,
    /// The sparse ones, or the pattern of a sampled output.
    pub matrices: Vec<BsrMatrix>,
    sparse: Vec<BsrTensor>,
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
#[allow(missing_docs)]
pub enum Planned {
    Attention(AttentionPlan, AttentionOutput),
    Product(MatmulPlan, Tensor),
}

/// The SHA-256 of some bytes, in hexadecimal.
pub fn sha256(parts: impl IntoIterator<Item = Result<Vec<u8>>>) -> Result<String> {
    let hash = parts.into_iter().try_fold(Sha256::new(), |hash, part| part.map(|bytes| hash.chain_update(bytes)))?;
    Ok(hash.finalize().iter().map(|byte| format!("{byte:02x}")).collect())
}

impl Workload {
    /// A case's inputs, on the host.
    pub fn generate(case: &Case) -> Result<Self> {
        let (tensors, matrices) = match &case.operation {
            Operation::Attention(attention) => (attention_tensors(attention, case.dtype)?, Vec::new()),
            Operation::Product(product @ Product { m, n, k, .. }) => {
                let shapes: &[(&str, [usize; 2])] = match product.form {
                    Form::Spmm => &[("b", [*k, *n])],
                    Form::Linear => &[("a", [*n, *k])],
                    Form::Sampled => &[("a", [*m, *k]), ("b", [*k, *n])],
                    Form::Spgemm => &[],
                };
                let tensors =
                    shapes.iter().zip(3..).map(|((name, shape), seed)| Ok((*name, seeded(seed, case.dtype, shape)?)));
                (tensors.collect::<Result<_>>()?, product_matrices(product, case.dtype)?)
            }
        };
        Self::new(case, &Device::cpu(), tensors, matrices)
    }

    fn new(
        case: &Case,
        device: &Device,
        tensors: BTreeMap<&'static str, Tensor>,
        matrices: Vec<BsrMatrix>,
    ) -> Result<Self> {
        let sparse = matrices.iter().map(|matrix| matrix.to_device(device, case.dtype)).collect::<Result<_, _>>()?;
        Ok(Self { case: case.clone(), device: device.clone(), tensors, matrices, sparse })
    }

    /// A copy on `device`.
    pub fn to(&self, device: &Device) -> Result<Self> {
        let copy = |tensor: &Tensor| Tensor::from_bytes(device, tensor.dtype(), &tensor.to_bytes()?, tensor.shape());
        let tensors = self.tensors.iter().map(|(&name, tensor)| Ok((name, copy(tensor)?))).collect::<Result<_>>()?;
        Self::new(&self.case, device, tensors, self.matrices.clone())
    }

    /// The SHA-256 of all of it.
    pub fn sha256(&self) -> Result<String> {
        let indices =
            self.matrices.iter().flat_map(|matrix| [matrix.pattern().row_starts(), matrix.pattern().columns()]);
        let values = self
            .matrices
            .iter()
            .map(|matrix| Ok(matrix.values().iter().flat_map(|value| value.to_le_bytes()).collect()));
        let indices = indices.map(|indices| Ok(indices.iter().flat_map(|index| index.to_le_bytes()).collect()));
        sha256(self.tensors.values().map(|tensor| Ok(tensor.to_bytes()?)).chain(indices).chain(values))
    }

    /// The useful FLOPs: for pairs that are visible, elements that are stored inside the matrix, and blocks that meet.
    pub fn flops(&self) -> f64 {
        let stored = || self.matrices[0].pattern().stored_elements();
        2.0 * match self.case.operation {
            Operation::Attention(case) => {
                case.batch * case.heads * case.visible_pairs() * (case.head_dim + case.value_dim)
            }
            Operation::Product(Product { form: Form::Spmm | Form::Linear, n, .. }) => stored() * n,
            Operation::Product(Product { form: Form::Sampled, k, .. }) => stored() * k,
            Operation::Product(Product { form: Form::Spgemm, k, .. }) => {
                let mut row_lengths = vec![0; k];
                self.matrices[1].entries().for_each(|([row, _], _)| row_lengths[row] += 1);
                self.matrices[0].entries().map(|([_, column], _)| row_lengths[column]).sum()
            }
        } as f64
    }

    /// The bytes of its inputs and its output, each counted once.
    pub fn bytes(&self) -> f64 {
        let dense =
            self.tensors.values().map(|tensor| tensor.shape().iter().product::<usize>() * tensor.dtype().size());
        let (sparse, size) =
            (self.matrices.iter().map(|matrix| matrix.values().len()).sum::<usize>(), self.case.dtype.size());
        let rest = match self.case.operation {
            Operation::Attention(case) => case.batch * case.heads * case.queries * case.value_dim * size,
            Operation::Product(case) if case.form == Form::Sampled => sparse * self.out_dtype().size(),
            Operation::Product(case) => sparse * size + case.m * case.n * self.out_dtype().size(),
        };
        (dense.sum::<usize>() + rest) as f64
    }

    /// The type of its output.
    pub fn out_dtype(&self) -> DType {
        if matches!(self.case.operation, Operation::Product(Product { narrow: false, .. })) {
            DType::F32
        } else {
            self.case.dtype
        }
    }

    fn attention_inputs(&self) -> AttentionInputs<'_> {
        let inputs = AttentionInputs::new(&self.tensors["q"], &self.tensors["k"], &self.tensors["v"]);
        self.tensors.iter().fold(inputs, |inputs, (&name, tensor)| match name {
            "kv_lens" => inputs.kv_lens(tensor),
            "page_table" => inputs.page_table(tensor),
            "block_mask" => inputs.block_mask(tensor, [MASK_BLOCK; 2]),
            "alibi_slopes" => inputs.alibi_slopes(tensor),
            "sinks" => inputs.sinks(tensor),
            _ => inputs,
        })
    }

    fn product_inputs(&self, form: Form) -> MatmulInputs<'_> {
        match form {
            Form::Spmm => MatmulInputs::new(&self.sparse[0], &self.tensors["b"]),
            Form::Linear => MatmulInputs::new(&self.tensors["a"], self.sparse[0].view().transpose()),
            Form::Sampled => {
                MatmulInputs::new(&self.tensors["a"], &self.tensors["b"]).sampled_at(self.sparse[0].pattern())
            }
            Form::Spgemm => MatmulInputs::new(&self.sparse[0], &self.sparse[1]),
        }
    }

    fn attention(case: &Attention) -> flashcore_api::Attention {
        let attention = flashcore_api::Attention::new().window(case.window, case.causal.then_some(0));
        attention.align(flashcore_api::Alignment::BottomRight).softcap(attention_options(case).softcap)
    }

    fn matmul(&self) -> flashcore_api::Matmul {
        flashcore_api::Matmul::new().out_dtype(self.out_dtype())
    }

    /// Its validated call, for the reference and for listing kernels without a GPU.
    pub fn call(&self) -> Result<Call<'_>> {
        Ok(match &self.case.operation {
            Operation::Attention(case) => Call::Attention(flashcore_kernels::Call::new(
                &self.device,
                &attention_options(case),
                &self.attention_inputs(),
            )?),
            Operation::Product(case) => {
                let options = flashcore_sparse::Options { out_dtype: self.out_dtype(), ..Default::default() };
                Call::Product(flashcore_sparse::Call::new(&self.device, &options, &self.product_inputs(case.form))?)
            }
        })
    }

    /// The names of all kernels that serve it.
    pub fn kernels(&self) -> Result<Vec<String>> {
        Ok(match &self.case.operation {
            Operation::Attention(case) => Self::attention(case).kernels(&self.device, self.attention_inputs())?,
            Operation::Product(case) => self.matmul().kernels(&self.device, self.product_inputs(case.form))?,
        })
    }

    /// Tunes it.
    pub fn tune(&self, tuner: Tuner) -> Result<TuningReport> {
        Ok(match &self.case.operation {
            Operation::Attention(case) => Self::attention(case).tune(&self.device, self.attention_inputs(), tuner)?,
            Operation::Product(case) => self.matmul().tune(&self.device, self.product_inputs(case.form), tuner)?,
        })
    }

    /// Plans it, with the kernel that dispatch picks unless one is named.
    pub fn plan(&self, kernel: Option<&str>) -> Result<Planned> {
        Ok(match &self.case.operation {
            Operation::Attention(case) => {
                let plan = kernel
                    .into_iter()
                    .fold(Self::attention(case), flashcore_api::Attention::kernel)
                    .plan(&self.device, self.attention_inputs())?;
                let output = plan.new_output(self.attention_inputs())?;
                Planned::Attention(plan, output)
            }
            Operation::Product(case) => {
                let plan = kernel
                    .into_iter()
                    .fold(self.matmul(), flashcore_api::Matmul::kernel)
                    .plan(&self.device, self.product_inputs(case.form))?;
                let output = plan.new_output(self.product_inputs(case.form))?;
                Planned::Product(plan, output)
            }
        })
    }

    /// Something that runs `planned` on these inputs, with all that a caller would prepare once already done.
    pub fn runner<'a>(&'a self) -> impl Fn(&mut Planned, &Stream) -> Result<()> + 'a {
        let inputs = match self.case.operation {
            Operation::Attention(_) => (Some(self.attention_inputs()), None),
            Operation::Product(case) => (None, Some(self.product_inputs(case.form))),
        };
        move |planned, stream| match (planned, inputs) {
            (Planned::Attention(plan, output), (Some(inputs), _)) => {
                Ok(plan.run(stream, inputs, &mut output.out, None)?)
            }
            (Planned::Product(plan, output), (_, Some(inputs))) => Ok(plan.run(stream, inputs, output)?),
            _ => anyhow::bail!("the plan is for the other operation"),
        }
    }

    /// Compares a sample of a row-major result with the f64 reference. The workload is on the host.
    pub fn check(&self, out: &[f32]) -> Result<Verdict> {
        Ok(match (self.call()?, self.case.operation) {
            (Call::Attention(call), Operation::Attention(case)) => {
                let rows = ((1 << 26) / (case.keys * case.head_dim)).clamp(8, 512);
                let accuracy = flashcore_kernels::reference::Accuracy::of(
                    &call,
                    out,
                    None,
                    sample::stride(out.len() / case.value_dim, rows),
                )?;
                let within_tolerance =
                    self.case.dtype != DType::F16 || case.biased || accuracy.share_of_f16_tolerance <= 1.0;
                Verdict { error: accuracy.out.error, is_accurate: accuracy.is_within_bounds() && within_tolerance }
            }
            (Call::Product(call), _) => {
                let accuracy =
                    flashcore_sparse::reference::Accuracy::of(&call, out, None, sample::stride(out.len(), 1024))?;
                Verdict { error: accuracy.error, is_accurate: accuracy.is_within_bounds() }
            }
            _ => unreachable!("a call is of its case's operation"),
        })
    }
}

fn attention_options(case: &Attention) -> flashcore_kernels::Options {
    flashcore_kernels::Options {
        causal: case.causal,
        window: [case.window, None],
        alignment: Some(flashcore_api::Alignment::BottomRight),
        softcap: if case.biased { SOFTCAP } else { 0.0 },
        ..Default::default()
    }
}

/// A validated call of either operation.
#[allow(missing_docs, clippy::large_enum_variant)]
pub enum Call<'a> {
    Attention(flashcore_kernels::Call<'a>),
    Product(flashcore_sparse::Call<'a>),
}

impl Planned {
    /// The name of its kernel.
    pub fn kernel(&self) -> &str {
        match self {
            Self::Attention(plan, _) => plan.kernel(),
            Self::Product(plan, _) => plan.kernel(),
        }
    }

    /// The device memory that it takes beyond inputs and output.
    pub fn workspace_bytes(&self) -> usize {
        match self {
            Self::Attention(plan, _) => plan.workspace_bytes(),
            Self::Product(plan, _) => plan.workspace_bytes(),
        }
    }

    /// Its main output.
    pub fn output(&self) -> &Tensor {
        match self {
            Self::Attention(_, output) => &output.out,
            Self::Product(_, output) => output,
        }
    }
}
