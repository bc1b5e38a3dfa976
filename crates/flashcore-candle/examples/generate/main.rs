//! Generates text from a Llama model with a paged cache, and checks it against attention from candle's own operations.
//!
//! ```sh
//! hf download HuggingFaceTB/SmolLM2-135M-Instruct config.json tokenizer.json model.safetensors --local-dir smollm2
//! cargo run --release --example generate -- smollm2 "The capital of France is" "Once upon a time"
//! ```
//!
//! With `--8-bit` before the folder, the cache is E4M3.

mod llama;
mod paged;
mod stock;

use std::path::Path;

use candle_core::{D, DType, Device, Error, IndexOp, Result, Tensor, bail};
use tokenizers::Tokenizer;

use crate::llama::Llama;
use crate::paged::PagedCache;

const NEW_TOKENS: usize = 20;
/// f32 sums in another order, through every layer, on logits of some tens.
const LOGIT_TOLERANCE: f32 = 1e-3;
/// Rounding to 8 bits moves the logits, so there only the predictions are compared: by their mean divergence, in nats.
const MOST_DIVERGENCE: f32 = 0.05;

fn main() -> Result<()> {
    let mut arguments: Vec<String> = std::env::args().skip(1).collect();
    let mut cache_type = DType::F32;
    if arguments.first().is_some_and(|first| first == "--8-bit") {
        arguments.remove(0);
        cache_type = DType::F8E4M3;
    }
    let Some((folder, prompts @ [_, ..])) = arguments.split_first() else {
        bail!("usage: generate [--8-bit] FOLDER PROMPT...")
    };
    let device = Device::cuda_if_available(0)?;
    let model = Llama::load(Path::new(folder), &device)?;
    let tokenizer = Tokenizer::from_file(Path::new(folder).join("tokenizer.json")).map_err(Error::msg)?;
    let encode = |prompt: &String| match tokenizer.encode(prompt.as_str(), true).map_err(Error::msg)?.get_ids() {
        [] => bail!("a prompt is empty"),
        tokens => Ok(tokens.to_vec()),
    };
    let mut sequences = prompts.iter().map(encode).collect::<Result<Vec<_>>>()?;

    let logits = generate(&model, &mut sequences, cache_type)?;
    for (number, tokens) in sequences.iter().enumerate() {
        println!("{:?}", tokenizer.decode(tokens, false).map_err(Error::msg)?);
        compare_with_stock(&model, tokens, &logits.i(number)?, cache_type)?;
    }
    Ok(())
}

/// Extends each sequence greedily. Returns the logits behind the new tokens, `[sequences, new tokens, vocabulary]`.
fn generate(model: &Llama, sequences: &mut [Vec<u32>], cache_type: DType) -> Result<Tensor> {
    let lengths: Vec<usize> = sequences.iter().map(|prompt| prompt.len() + NEW_TOKENS).collect();
    let mut cache = PagedCache::new(model, &lengths, cache_type)?;
    // Prompts differ in length, so each fills its pages alone. After that all decode in one batch.
    let prefill = |(number, prompt): (usize, &Vec<u32>)| cache.forward(number, std::slice::from_ref(prompt));
    let mut steps = vec![Tensor::cat(&sequences.iter().enumerate().map(prefill).collect::<Result<Vec<_>>>()?, 0)?];
    loop {
        let chosen = steps[steps.len() - 1].argmax_keepdim(D::Minus1)?.to_vec2::<u32>()?;
        sequences.iter_mut().zip(&chosen).for_each(|(sequence, token)| sequence.extend(token));
        if steps.len() == NEW_TOKENS {
            flashcore_candle::check_lengths()?;
            return Tensor::stack(&steps, 1);
        }
        steps.push(cache.forward(0, &chosen)?);
    }
}

fn compare_with_stock(model: &Llama, tokens: &[u32], logits: &Tensor, cache_type: DType) -> Result<()> {
    let read = tokens[..tokens.len() - 1].to_vec();
    let hidden = model.hidden(&[read], &[0], |_, q, k, v| stock::causal_attention(q, k, v))?;
    let stock = model.logits(&hidden.i((0, tokens.len() - 1 - NEW_TOKENS..))?)?;
    let difference = (&stock - logits)?.abs()?.max_all()?.to_scalar::<f32>()?;
    let same_tokens = stock.argmax(D::Minus1)?.to_vec1::<u32>()? == tokens[tokens.len() - NEW_TOKENS..];
    let log_softmax = |logits: &Tensor| logits.broadcast_sub(&logits.log_sum_exp(D::Minus1)?.unsqueeze(1)?);
    let wanted = log_softmax(&stock)?;
    let divergence = (wanted.exp()? * (&wanted - log_softmax(logits)?)?)?.sum(1)?.mean(0)?.to_scalar::<f32>()?;
    println!(
        "  against stock attention: logits within {difference:.1e}, divergence {divergence:.1e}, same tokens: {same_tokens}"
    );
    let agree = match cache_type {
        DType::F32 => same_tokens && difference <= LOGIT_TOLERANCE,
        _ => divergence <= MOST_DIVERGENCE,
    };
    if agree { Ok(()) } else { bail!("the two attentions disagree") }
}
