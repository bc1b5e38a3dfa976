//! Runs each ready-made rule, and prints how many of its blocks are skipped and how many need no test.

mod ready_made;

use flashcore_api::rules::{BlockClasses, Captures, Rules};
use flashcore_api::{Attention, AttentionInputs, DType, Device, Result, Tensor};

const HEADS: usize = 2;
const SIDE: i32 = 32;
const TOKENS: usize = (SIDE * SIDE) as usize;
const DRAFTS: usize = 4;

fn count_true(table: &Tensor) -> Result<usize> {
    Ok(table.to_bytes()?.into_iter().filter(|&entry| entry != 0).count())
}

fn attend_with_mask(device: &Device, name: &str, rules: Rules, captures: &Captures, queries: usize) -> Result<()> {
    let q = Tensor::zeros(device, DType::BF16, &[1, HEADS, queries, 64])?;
    let kv = Tensor::zeros(device, DType::BF16, &[1, HEADS, TOKENS, 64])?;
    let classes = BlockClasses::new(device, rules, captures, [1, HEADS, queries, TOKENS], [128, 128])?;
    let inputs = classes.add_to(AttentionInputs::new(&q, &kv, &kv).captures(captures));
    let result = Attention::new().rules(rules).run(device, inputs)?;

    // All scores are 0, so a row's `lse` is the logarithm of the keys that it sees.
    let seen = result.lse.to_f32()?[queries - 1].exp().round();
    let blocks: usize = classes.open.shape().iter().product();
    let empty = blocks - count_true(&classes.open)?;
    let full = count_true(&classes.full)?;
    println!("{name}: the last query sees {seen} keys; of {blocks} blocks, {empty} are empty and {full} full");
    Ok(())
}

fn main() -> Result<()> {
    let device = &Device::best()?;
    let ints = |values: &[i32]| Tensor::from_slice(device, values, &[values.len()]);

    let documents = ints(&(0..SIDE * SIDE).map(|token| token / 300).collect::<Vec<_>>())?;
    attend_with_mask(device, "documents", ready_made::documents()?, &Captures::new().table(&documents), TOKENS)?;
    attend_with_mask(device, "prefix-LM", ready_made::prefix_lm()?, &Captures::new().table(&ints(&[300])?), TOKENS)?;
    let sizes = Captures::new().int(128).int(2);
    attend_with_mask(device, "local and global", ready_made::local_and_global()?, &sizes, TOKENS)?;
    attend_with_mask(device, "neighbourhood", ready_made::neighbourhood(SIDE, SIDE, 3)?, &Captures::new(), TOKENS)?;

    // Drafts 1 and 2 follow draft 0, and draft 3 follows draft 1.
    let descends = [[1, 0, 0, 0], [1, 1, 0, 0], [1, 0, 1, 0], [1, 1, 0, 1]];
    let descends = Tensor::from_bytes(device, DType::Bool, descends.as_flattened(), &[DRAFTS, DRAFTS])?;
    let cached = ints(&[(TOKENS - DRAFTS) as i32])?;
    let tree = Captures::new().table(&cached).table(&descends);
    attend_with_mask(device, "draft tree", ready_made::draft_tree()?, &tree, DRAFTS)?;

    // A score rule hides nothing, so it has no classes.
    let buckets = ints(&ready_made::t5_bucket_table(32, 128))?;
    let biases = Tensor::from_slice(device, &[1.0_f32; 32 * HEADS], &[32, HEADS])?;
    let x = Tensor::zeros(device, DType::BF16, &[1, HEADS, TOKENS, 64])?;
    let captures = Captures::new().table(&buckets).table(&biases);
    let inputs = AttentionInputs::new(&x, &x, &x).captures(&captures);
    let result = Attention::new().rules(ready_made::t5_bias()?).run(device, inputs)?;
    println!("T5: biases of 1 raise lse from {:.3} to {:.3}", (TOKENS as f32).ln(), result.lse.to_f32()?[0]);
    Ok(())
}
