//! Holds the cost model to times that others have measured.

use anyhow::Result;
use flashcore_api::Device;
use flashcore_runtime::cuda::Specs;
use flashcore_runtime::{Hardware, Operation, Scope};

use super::attention::Tensors;
use super::shapes::{Form, Model, Shape};

/// FlashAttention-3's forward pass in f16 on an H100 SXM, not causal (Shah et al., arXiv 2407.08608): for each head size,
/// its TFLOPS at each of [`LENGTHS`]. Its loop has the same floating-point instructions as FlashCore's.
const FLASH_ATTENTION_3: [(usize, [f64; 3]); 3] =
    [(64, [333.0, 460.0, 497.0]), (128, [467.0, 625.0, 648.0]), (256, [482.0, 707.0, 756.0])];
const LENGTHS: [usize; 3] = [512, 2048, 16_384];
/// Each of its batches has this many tokens, and each token this many columns in all heads.
const TOKENS: usize = 16_384;
const HIDDEN_SIZE: usize = 2048;
const CYCLES_PER_SECOND: f64 = 1.755e9;
/// The model only has to rank configurations. It is furthest off at D=64 and 512 tokens, where FlashAttention-3's tile of
/// 192×192 pads the keys and FlashCore's does not.
const MOST_ERROR: f64 = 0.2;

/// Prints the model's rate for the default kernel beside each published one, and returns those that are too far apart.
pub(super) fn cost_model_faults(device: &Device, specs: Specs) -> Result<Vec<String>> {
    println!("| head size | length | kernel | the cost model's TFLOPS | FlashAttention-3's, published |");
    println!("{}|", "| --- ".repeat(5));
    let mut faults = Vec::new();
    for (head_dim, rates) in FLASH_ATTENTION_3 {
        for (length, published) in LENGTHS.into_iter().zip(rates) {
            let heads = HIDDEN_SIZE / head_dim;
            let model = Model { name: "FlashAttention-3's benchmark", heads, kv_heads: heads, head_dim };
            let lengths = vec![[length; 2]; TOKENS / length];
            let shape = Shape { is_causal: false, ..Shape::causal(model, Form::Batched, lengths) };
            let problem = Tensors::new(device, &shape)?.call(device, &shape)?.problem;
            let chosen = problem.ranked(Hardware::Gpu(specs), Scope::Defaults)?.remove(0);
            let modelled = (4 * length * TOKENS * HIDDEN_SIZE) as f64 / chosen.rank.cost * CYCLES_PER_SECOND / 1e12;
            println!("| {head_dim} | {length} | {} | {modelled:.0} | {published} |", chosen.name);
            if (modelled / published - 1.0).abs() > MOST_ERROR {
                faults.push(format!("the cost model gives {modelled:.0} TFLOPS for {shape}, and not {published}"));
            }
        }
    }
    println!();
    Ok(faults)
}
