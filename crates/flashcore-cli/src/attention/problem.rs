//! The options and the input file of `flashcore attention`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;
use flashcore_api::{Alignment, Attention, AttentionInputs, DType, Device, Error, Input, InputKind, Layout, Tensor};
use flashcore_sparse::files::{Array, Scalar, read_tensors};

use crate::common::{block_shape, note};

/// The tensors that only the backward pass reads.
const GRADIENTS: [&str; 2] = ["d_out", "d_lse"];

/// The optional inputs that a file may hold. The seed is an option, and full blocks need a rule.
fn optional_inputs() -> Vec<&'static str> {
    let inputs = Input::ALL.iter().filter(|input| !matches!(input, Input::DropoutSeed | Input::FullBlocks));
    inputs.map(|input| input.name()).collect()
}

#[derive(Clone, Copy, ValueEnum)]
enum Order {
    Bhsd,
    Bshd,
}

#[derive(Clone, Copy, ValueEnum)]
enum Corner {
    /// Query i stands at key i, as in PyTorch
    TopLeft,
    /// The last query stands at the last key, as in FlashAttention
    BottomRight,
}

#[derive(clap::Args)]
pub struct Problem {
    #[arg(value_name = "IN.safetensors", help = format!("Holds q, k and v; and any of {}", optional_inputs().join(", ")))]
    input: PathBuf,
    /// The axis order of the batched q, k, v and out
    #[arg(long, value_enum, default_value = "bhsd")]
    layout: Order,
    /// What the dot products are multiplied by [default: 1/√D]
    #[arg(long, value_name = "X", allow_hyphen_values = true)]
    scale: Option<f32>,
    /// Turn each scaled score s into C·tanh(s/C); 0 is off
    #[arg(long, value_name = "C", allow_hyphen_values = true, default_value = "0")]
    softcap: f32,
    /// Hide the keys after each query's own place
    #[arg(long)]
    causal: bool,
    /// Show each query L keys before its place and R after; -1 is unbounded
    #[arg(long, value_name = "L,R", allow_hyphen_values = true, value_parser = window)]
    window: Option<[Option<usize>; 2]>,
    /// Where queries stand among the keys; needed with --causal, --window or ALiBi when their numbers differ
    #[arg(long, value_enum)]
    align: Option<Corner>,
    /// The queries and keys in a block of block_mask
    #[arg(long, value_name = "RxC", value_parser = block_shape)]
    mask_block: Option<[usize; 2]>,
    /// Make each sequence's bits independent of the rest of the batch
    #[arg(long)]
    batch_invariant: bool,
    /// Zero each weight with this probability
    #[arg(long, value_name = "P", allow_hyphen_values = true, default_value = "0")]
    dropout: f32,
    /// Decides which weights --dropout zeroes
    #[arg(long, value_name = "N", default_value = "0")]
    seed: u64,
    /// From the input's d_out, and its d_lse if it has one, also compute d_q, d_k, d_v, d_mask and d_sinks. --repeat then
    /// times both passes
    #[arg(long)]
    pub backward: bool,
    /// There is no v: a key's value is its first N columns
    #[arg(long, value_name = "N")]
    latent: Option<usize>,
    /// Read the first pages that neighbouring sequences have in common only once
    #[arg(long)]
    share_prefixes: bool,
}

pub struct Loaded {
    pub attention: Attention,
    pub tensors: BTreeMap<&'static str, Tensor>,
}

fn window(text: &str) -> Result<[Option<usize>; 2]> {
    match text.split_once(',').map(|(before, after)| [before, after].map(|side| side.trim().parse::<i64>())) {
        Some([Ok(before @ -1..), Ok(after @ -1..)]) => Ok([before, after].map(|side| side.try_into().ok())),
        _ => bail!("expected a window of two numbers from -1 up, such as 128,0"),
    }
}

impl Problem {
    pub fn load(&self, device: &Device) -> Result<Loaded> {
        let arrays = read_tensors(&self.input)?;
        let gradients: &[&str] = if self.backward { &GRADIENTS } else { &[] };
        let mut tensors = upload(device, &arrays, gradients).with_context(|| self.input.display().to_string())?;
        if self.dropout != 0.0 {
            let words = [self.seed as i32, (self.seed >> 32) as i32];
            tensors.insert("dropout_seed", Tensor::from_slice(device, &words, &[2])?);
        }
        let mut attention = self.attention();
        // The library cannot see lengths that are on a device. Where they agree, so do both alignments.
        if let Err(Error::InvalidArgument { argument: "alignment", .. }) =
            attention.kernels(device, self.inputs(&tensors)?)
        {
            ensure!(
                self.lengths_agree(&arrays)?,
                "a sequence's queries and keys differ in number, so a causal mask, a window or ALiBi needs --align \
                 top-left or --align bottom-right"
            );
            attention = attention.align(Alignment::TopLeft);
        }
        Ok(Loaded { attention, tensors })
    }

    fn attention(&self) -> Attention {
        let [before, after] = self.window.unwrap_or_default();
        let layout = [Layout::Bhsd, Layout::Bshd][self.layout as usize];
        let mut attention =
            Attention::new().layout(layout).softcap(self.softcap).window(before, after).dropout(self.dropout);
        if let Some(scale) = self.scale {
            attention = attention.scale(scale);
        }
        if let Some(corner) = self.align {
            attention = attention.align([Alignment::TopLeft, Alignment::BottomRight][corner as usize]);
        }
        if self.share_prefixes {
            attention = attention.share_prefixes();
        }
        attention = if self.causal { attention.causal() } else { attention };
        if self.batch_invariant { attention.batch_invariant() } else { attention }
    }

    pub fn inputs<'a>(&self, tensors: &'a BTreeMap<&str, Tensor>) -> Result<AttentionInputs<'a>> {
        let mut inputs = match (self.latent, tensors.get("v")) {
            (None, Some(v)) => AttentionInputs::new(&tensors["q"], &tensors["k"], v),
            (Some(value_dim), None) => AttentionInputs::latent(&tensors["q"], &tensors["k"], value_dim),
            (None, None) => {
                bail!("the tensor v is missing, which only --latent does without; there are {:?}", tensors.keys())
            }
            (Some(_), Some(_)) => bail!("--latent takes the values from k, so the input must have no tensor v"),
        };
        for (&name, tensor) in tensors {
            if let Some(input) = Input::named(name) {
                inputs.set(input, tensor);
            }
        }
        if tensors.contains_key("block_mask") {
            inputs.set_block_shape(self.mask_block.context("block_mask needs --mask-block RxC")?);
        }
        ensure!(
            self.mask_block.is_none() || tensors.contains_key("block_mask"),
            "--mask-block needs a tensor block_mask in the input"
        );
        Ok(inputs)
    }

    /// Whether each sequence has as many keys as queries. The shapes have been checked.
    fn lengths_agree(&self, arrays: &BTreeMap<String, Array>) -> Result<bool> {
        let table = |name| arrays.get(name).map(|array| array.integers(name)).transpose();
        let [counts, cu_seqlens_q, cu_seqlens_k] = [table("kv_lens")?, table("cu_seqlens_q")?, table("cu_seqlens_k")?];
        let length = |name: &str, starts: &Option<Vec<i64>>, at: usize| match starts {
            Some(starts) => starts[at + 1].saturating_sub(starts[at]),
            None => arrays[name].shape[2 - self.layout as usize] as i64,
        };
        let sequences = cu_seqlens_q.as_ref().map_or(arrays["q"].shape[0], |starts| starts.len() - 1);
        let keys = |at: usize| counts.as_ref().map_or_else(|| length("k", &cu_seqlens_k, at), |counts| counts[at]);
        let query_counts = table("q_lens")?;
        let queries =
            |at: usize| query_counts.as_ref().map_or_else(|| length("q", &cu_seqlens_q, at), |counts| counts[at]);
        Ok((0..sequences).all(|at| queries(at) == keys(at)))
    }
}

fn upload(
    device: &Device,
    arrays: &BTreeMap<String, Array>,
    gradients: &[&'static str],
) -> Result<BTreeMap<&'static str, Tensor>> {
    if let Some(missing) = ["q", "k"].iter().find(|&&name| !arrays.contains_key(name)) {
        bail!("the tensor {missing} is missing; there are {:?}", arrays.keys());
    }
    let known = [&["q", "k", "v"], &optional_inputs()[..], gradients].concat();
    for name in arrays.keys().filter(|name| !known.contains(&name.as_str())) {
        let why = if GRADIENTS.contains(&name.as_str()) { "needs --backward" } else { "is not an input of attention" };
        note(format!("warning: the tensor {name:?} {why}, and is not used"));
    }
    let mut tensors = BTreeMap::new();
    for (name, array) in known.into_iter().filter_map(|name| Some((name, arrays.get(name)?))) {
        let tensor = if Input::named(name).is_some_and(|input| input.kind() == InputKind::Indices) {
            // What i32 cannot hold stays out of range, which matters only if it is used.
            let entries =
                array.integers(name)?.into_iter().map(|entry| entry.clamp(i32::MIN.into(), i32::MAX.into()) as i32);
            Tensor::from_slice(device, &entries.collect::<Vec<_>>(), &array.shape).context(name)?
        } else {
            // NumPy's default type is taken as `spmm` takes it.
            let dtype = if array.scalar == Scalar::F64 { Some(DType::F32) } else { array.scalar.dtype() };
            let dtype = dtype.with_context(|| format!("{name}: the type {} is not supported", array.scalar))?;
            array.to_device(name, device, dtype)?
        };
        tensors.insert(name, tensor);
    }
    Ok(tensors)
}
