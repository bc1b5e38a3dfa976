//! Holds the cost model to times that others have measured.

use anyhow::{Context, Result};
use flashcore_api::Device;
use flashcore_kernels::SERIAL_COST;
use flashcore_runtime::cuda::Specs;
use flashcore_runtime::{Hardware, Operation, Scope};

use super::attention::Tensors;
use super::shapes::{Form, Model, Shape};

/// FlashAttention-3's forward pass in f16 on an H100 SXM, not causal (Shah et al., arXiv 2407.08608): for each head size, its
/// tile and its TFLOPS at each of [`LENGTHS`]. Its loop has the same floating-point instructions as FlashCore's.
const FLASH_ATTENTION_3: [(usize, [usize; 2], [f64; 3]); 3] = [
    (64, [192, 192], [333.0, 460.0, 497.0]),
    (128, [128, 176], [467.0, 625.0, 648.0]),
    (256, [128, 80], [482.0, 707.0, 756.0]),
];
const LENGTHS: [usize; 3] = [512, 2048, 16_384];
/// Each of its batches has this many tokens, and each token this many columns in all heads.
const TOKENS: usize = 16_384;
const HIDDEN_SIZE: usize = 2048;
/// The paper fixes the clock to this (appendix C.1).
const CYCLES_PER_SECOND: f64 = 1.83e9;
const MOST_ERROR: f64 = 0.05;

/// Prints the model's rates beside each published one, and returns those that are too far apart.
pub(super) fn cost_model_faults(device: &Device, specs: Specs) -> Result<Vec<String>> {
    println!(
        "| head size | length | FlashAttention-3's TFLOPS | the cost model's, for its tile | for the default kernel |"
    );
    println!("{}|", "| --- ".repeat(5));
    let mut faults = Vec::new();
    for (head_dim, [rows, keys], rates) in FLASH_ATTENTION_3 {
        for (length, published) in LENGTHS.into_iter().zip(rates) {
            let heads = HIDDEN_SIZE / head_dim;
            let model = Model { name: "FlashAttention-3's benchmark", heads, kv_heads: heads, head_dim };
            let modelled = |queries: usize, start_of_name: &str| {
                let lengths = vec![[queries, length]; TOKENS / length];
                let shape = Shape { is_causal: false, ..Shape::causal(model, Form::Batched, lengths) };
                let problem = Tensors::new(device, &shape)?.call(device, &shape)?.problem;
                let ranked = problem.ranked(Hardware::Gpu(specs), Scope::All)?;
                let found = ranked.into_iter().find(|candidate| candidate.name.starts_with(start_of_name));
                let kernel = found.with_context(|| format!("{shape} has no kernel {start_of_name}"))?;
                // FlashAttention-3 overlaps the softmax at every tile.
                let cycles = kernel.rank.cost / if kernel.name.ends_with("_serial") { SERIAL_COST } else { 1.0 };
                let rate = (4 * length * TOKENS * HIDDEN_SIZE) as f64 / cycles * CYCLES_PER_SECOND / 1e12;
                anyhow::Ok((kernel.name, rate))
            };
            // FlashAttention-3 leaves no warpgroup idle in a sequence's last tile.
            let (_, same_tile) = modelled(length.next_multiple_of(rows), &format!("sm90_attention_{rows}x{keys}"))?;
            let (name, default) = modelled(length, "")?;
            println!("| {head_dim} | {length} | {published} | {same_tile:.0} | {default:.0} ({name}) |");
            // The default kernel can gain no more than the scores that FlashAttention-3 computes as padding.
            let padding =
                (length.next_multiple_of(rows) * length.next_multiple_of(keys)) as f64 / (length * length) as f64;
            let is_close = |rate: f64, gain: f64| (1.0 - MOST_ERROR..=gain + MOST_ERROR).contains(&(rate / published));
            if !is_close(same_tile, 1.0) || !is_close(default, padding) {
                let rates = format!("{same_tile:.0} and {default:.0} TFLOPS");
                faults.push(format!("the cost model gives {rates} at D={head_dim} and {length}, and not {published}"));
            }
        }
    }
    println!();
    Ok(faults)
}
