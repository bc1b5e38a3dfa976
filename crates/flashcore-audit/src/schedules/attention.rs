//! Traces attention's schedule for a shape, and weighs it.

use std::collections::HashSet;

use anyhow::Result;
use flashcore_api::{Alignment, AttentionInputs, BackwardInputs, DType, Device, Tensor, View};
use flashcore_kernels::{BackwardCall, Call, Options, Trace, TracedItem, trace_default_schedule};
use flashcore_runtime::cuda::Specs;
use flashcore_runtime::{Hardware, Operation, Scope};

use super::balance::{Balance, Perfect, busiest_in_order, busiest_longest_first};
use super::shapes::{Form, MASK_BLOCK, MODELS, Model, Shape};

/// From this many waves of full tiles on, none may have its keys split.
const ENOUGH_WAVES: f64 = 0.8;
/// For prompts of every length and for decoding.
const MOST_KERNELS_OF_A_MODEL: usize = 4;
const WARPGROUP_ROWS: usize = 64;
const KEYS_OF_A_DECODING_TILE: f64 = 512.0;
const PAGE_SIZE: usize = 16;
/// Q, K and V are never read, so their rows overlap at the least distance that TMA can address.
const ROW_STRIDE: usize = 8;

/// A shape's tensors on the device.
pub(super) struct Tensors {
    values: Tensor,
    lse: Tensor,
    query_starts: Tensor,
    key_starts: Tensor,
    key_counts: Tensor,
    block_mask: Option<Tensor>,
    /// The scheduler follows no page, so every sequence has this one row of them.
    pages: Tensor,
}

impl Tensors {
    pub fn new(device: &Device, shape: &Shape) -> Result<Self> {
        let table = |entries: Vec<usize>| {
            let entries: Vec<i32> = entries.into_iter().map(|entry| entry as i32).collect();
            Tensor::from_slice(device, &entries, &[entries.len()])
        };
        let starts = |side: usize| {
            let before = |count| shape.lengths[..count].iter().map(|lengths: &[usize; 2]| lengths[side]).sum();
            table((0..=shape.lengths.len()).map(before).collect())
        };
        let rows = if shape.form == Form::Packed { shape.total(1) } else { shape.longest(1).max(shape.total(0)) };
        let side = shape.longest(0).div_ceil(MASK_BLOCK);
        let mut block_mask = None;
        if let Some(mask) = &shape.block_mask {
            block_mask = Some(Tensor::from_slice(device, mask, &[mask.len() / side / side, side, side])?);
        }
        Ok(Self {
            values: Tensor::for_output(device, DType::BF16, &[ROW_STRIDE * (rows + 1024)])?,
            lse: Tensor::for_output(device, DType::F32, &[1])?,
            query_starts: starts(0)?,
            key_starts: starts(1)?,
            key_counts: table(shape.lengths.iter().map(|[_, keys]| *keys).collect())?,
            block_mask,
            pages: table(vec![0; shape.longest(1).div_ceil(PAGE_SIZE)])?,
        })
    }

    fn view(&self, shape: &[usize]) -> Result<View<'_>> {
        let mut strides = vec![ROW_STRIDE; shape.len()];
        strides[shape.len() - 1] = 1;
        Ok(self.values.view().with_strides(shape, &strides)?)
    }

    /// Q, and all inputs.
    fn inputs(&self, shape: &Shape) -> Result<(View<'_>, AttentionInputs<'_>)> {
        let model = shape.model;
        let sequences = shape.lengths.len();
        let q = match shape.form {
            Form::Batched | Form::Decoding => self.view(&[sequences, model.heads, shape.longest(0), model.head_dim])?,
            Form::Packed | Form::Serving => self.view(&[shape.total(0), model.heads, model.head_dim])?,
        };
        let cache = match shape.form {
            Form::Batched => self.view(&[sequences, model.kv_heads, shape.longest(1), model.head_dim])?,
            Form::Packed => self.view(&[shape.total(1), model.kv_heads, model.head_dim])?,
            Form::Decoding | Form::Serving => self.view(&[1, PAGE_SIZE, model.kv_heads, model.head_dim])?,
        };
        let pages = self.pages.view().with_strides(&[sequences, self.pages.shape()[0]], &[0, 1])?;
        let plain = AttentionInputs::new(q, cache, cache);
        let mut inputs = match shape.form {
            Form::Batched => plain,
            Form::Packed => plain.cu_seqlens_q(&self.query_starts).cu_seqlens_k(&self.key_starts),
            Form::Decoding => plain.kv_lens(&self.key_counts).page_table(pages),
            Form::Serving => plain.cu_seqlens_q(&self.query_starts).kv_lens(&self.key_counts).page_table(pages),
        };
        if let Some(mask) = &self.block_mask {
            inputs = inputs.block_mask(mask, [MASK_BLOCK; 2]);
        }
        Ok((q, inputs))
    }

    pub fn call(&self, device: &Device, shape: &Shape) -> Result<Call<'_>> {
        Ok(Call::new(device, &options(shape), &self.inputs(shape)?.1)?)
    }

    pub fn backward_call(&self, device: &Device, shape: &Shape) -> Result<BackwardCall<'_>> {
        let (q, inputs) = self.inputs(shape)?;
        let rows = &q.shape()[..q.shape().len() - 1];
        let lse = self.lse.view().with_strides(rows, &vec![0; rows.len()])?;
        Ok(BackwardCall::new(device, &options(shape), &BackwardInputs::new(inputs, q, lse, q))?)
    }
}

fn options(shape: &Shape) -> Options {
    Options { causal: shape.is_causal, alignment: Some(Alignment::BottomRight), ..Options::default() }
}

/// A whole tile counts one step more, for its first QKᵀ, its last PV and its store. Stream-K is bound by memory, and its
/// loads go on meanwhile.
fn work(item: &TracedItem) -> u64 {
    u64::from(item.steps + if item.stream_k_steps == 0 { item.tiles } else { 0 })
}

/// The same, counted once for each warpgroup that has rows.
fn work_in_rows(item: &TracedItem) -> u64 {
    u64::from(item.warpgroup_steps + if item.stream_k_steps == 0 { item.warpgroup_tiles } else { 0 })
}

fn busiest(trace: &Trace, work: fn(&TracedItem) -> u64) -> u64 {
    if !trace.is_static {
        return busiest_in_order(trace.items.iter().map(work), trace.resident_blocks);
    }
    let mut loads = vec![0; trace.resident_blocks];
    for item in &trace.items {
        loads[item.block as usize] += work(item);
    }
    loads.into_iter().max().unwrap_or(0)
}

/// LPT order for whole tiles. Stream-K that splits any tile is held to a perfect split, which fills every gap.
fn longest_first(trace: &Trace) -> u64 {
    let splits = trace.items.iter().any(|item| item.stream_k_steps > 0 && item.tiles != item.stream_k_tiles);
    let whole = trace.items.iter().filter(|item| !splits || item.stream_k_steps == 0).map(work);
    let total: u64 = trace.items.iter().map(work).sum();
    busiest_longest_first(whole.collect(), trace.resident_blocks).max(total.div_ceil(trace.resident_blocks as u64))
}

/// The scores that the shape's queries see. Reading a key costs about as much as one warpgroup's scores for it, so a
/// sequence with fewer rows counts as that many.
fn useful_scores(shape: &Shape) -> f64 {
    let Model { heads, kv_heads, .. } = shape.model;
    let of_sequence = |&[queries, keys]: &[usize; 2]| {
        let hidden = if shape.is_causal { queries * (queries - 1) / 2 } else { 0 };
        let seen = shape.scores_in_open_blocks().unwrap_or(heads * (queries * keys - hidden));
        seen.max(kv_heads * WARPGROUP_ROWS * keys)
    };
    shape.lengths.iter().map(of_sequence).sum::<usize>() as f64
}

fn against_perfect_balance(trace: &Trace, shape: &Shape) -> Perfect {
    let [tile_rows, tile_keys] = trace.tile;
    let blocks = trace.resident_blocks as f64;
    let all_work: u64 = trace.items.iter().map(work_in_rows).sum();
    let most_scores = busiest(trace, |item| item.warpgroup_steps.into()) as usize * WARPGROUP_ROWS * tile_keys;
    // Stream-K can cut long tiles as finely as it likes, so decoding counts a tile for each few steps.
    let tiles_of = |&[queries, keys]: &[usize; 2]| {
        let of_decoding = (shape.model.kv_heads * keys) as f64 / KEYS_OF_A_DECODING_TILE;
        if queries == 1 { of_decoding } else { (shape.model.heads * queries) as f64 / tile_rows as f64 }
    };
    Perfect {
        waves: shape.lengths.iter().map(tiles_of).sum::<f64>() / blocks,
        balance: all_work as f64 / blocks / busiest(trace, work_in_rows) as f64,
        useful: useful_scores(shape) / blocks / most_scores as f64,
    }
}

pub(super) fn balance(device: &Device, specs: Specs, shape: &Shape) -> Result<Balance> {
    let tensors = Tensors::new(device, shape)?;
    let trace = trace_default_schedule(device, specs, &tensors.call(device, shape)?)?;
    let group = shape.model.heads / shape.model.kv_heads;
    let full_tiles_of = |[queries, _]: &[usize; 2]| shape.model.kv_heads * (queries * group / trace.tile[0]);
    let waves = shape.lengths.iter().map(full_tiles_of).sum::<usize>() as f64 / trace.resident_blocks as f64;
    let mut broken_rule = None;
    if waves >= ENOUGH_WAVES && trace.items.iter().any(|item| item.full_splits > 0) {
        broken_rule = Some(format!("it has {waves:.2} waves of full tiles, and splits the keys of some"));
    }
    if !trace.kernel.starts_with("sm90_") {
        broken_rule = Some(format!("it gets {}", trace.kernel));
    }
    Ok(Balance {
        name: shape.to_string(),
        busiest: busiest(&trace, work),
        ideal: longest_first(&trace),
        perfect: Some(against_perfect_balance(&trace, shape)),
        kernel: trace.kernel,
        broken_rule,
    })
}

/// Each kernel costs a compilation, so prompts of every length and the decoding after them should need few.
pub(super) fn models_with_too_many_kernels(device: &Device, specs: Specs) -> Result<Vec<String>> {
    let mut faults = Vec::new();
    for model in MODELS {
        for form in [Form::Batched, Form::Serving] {
            let mut kernels = HashSet::new();
            let lengths = (4..=15).map(|power| (1 << power) - 3);
            let prompts = lengths.clone().map(|length| vec![[length; 2]]);
            let steps = lengths.flat_map(|length| [1, 8, 100].map(|sequences| vec![[1, length]; sequences]));
            for lengths in prompts.chain(steps) {
                let shape = Shape::causal(model, form, lengths);
                let tensors = Tensors::new(device, &shape)?;
                let class = tensors.call(device, &shape)?.problem.rounded_up();
                let mut chosen = class.ranked(Hardware::Gpu(specs), Scope::Defaults)?.remove(0);
                kernels.insert((chosen.name, chosen.sources.remove(0)));
            }
            if kernels.len() > MOST_KERNELS_OF_A_MODEL {
                let names: Vec<&str> = kernels.iter().map(|(name, _)| name.as_str()).collect();
                faults.push(format!("{} needs {} kernels: {}", model.name, names.len(), names.join(", ")));
            }
        }
    }
    Ok(faults)
}
