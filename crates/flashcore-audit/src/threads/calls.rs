//! The calls that the benchmark has no case for. Their tensors are zeros wherever the values decide nothing.

use anyhow::Result;
use flashcore_api::rules::{BlockClasses, Captures, RuleBuilder};
use flashcore_api::{
    Attention, AttentionInputs, BackwardInputs, CacheUpdate, DType, DeltaInputs, DeltaRule, Device, Layout, Matmul,
    MatmulInputs, PlanCache, QuantizedView, Rotary, Tensor,
};

/// Counts what it is given, which it may run more than once.
pub type Measure<'a> = &'a mut dyn FnMut(&mut dyn FnMut() -> Result<()>) -> Result<()>;

fn zeros(device: &Device, shape: &[usize]) -> Result<Tensor> {
    Ok(Tensor::zeros(device, DType::F32, shape)?)
}

/// Gradients of zero would be skipped.
fn varied(device: &Device, shape: &[usize]) -> Result<Tensor> {
    let values = flashcore_runtime::sample::normal(0, shape.iter().product(), DType::F32);
    Ok(Tensor::from_slice(device, &values, shape)?)
}

fn integers(device: &Device, shape: &[usize], value: impl Fn(usize) -> usize) -> Result<Tensor> {
    let values: Vec<i32> = (0..shape.iter().product()).map(|at| value(at) as i32).collect();
    Ok(Tensor::from_slice(device, &values, shape)?)
}

pub fn padded_attention(device: &Device, measure: Measure) -> Result<()> {
    let x = zeros(device, &[1, 8, 2048, 32])?;
    let mut out = zeros(device, x.shape())?;
    let length = integers(device, &[1], |_| 384)?;
    let inputs = AttentionInputs::new(&x, &x, &x).q_lens(&length).kv_lens(&length).fill_padding();
    let plan = Attention::new().plan(device, inputs)?;
    measure(&mut || Ok(plan.run(&device.default_stream(), inputs, &mut out, None)?))
}

fn backward(
    device: &Device,
    measure: Measure,
    attention: &Attention,
    inputs: AttentionInputs,
    d_out: &Tensor,
    ask: fn(BackwardInputs) -> BackwardInputs,
) -> Result<()> {
    let result = attention.run(device, inputs)?;
    let inputs = ask(BackwardInputs::new(inputs, &result.out, &result.lse, d_out));
    let plan = attention.plan_backward(device, inputs)?;
    let mut gradients = plan.new_gradients(inputs)?;
    measure(&mut || Ok(plan.run(&device.default_stream(), inputs, &mut gradients)?))
}

pub fn mask_gradient(device: &Device, measure: Measure, shape: [usize; 4]) -> Result<()> {
    let x = varied(device, &[2, 4, shape[3], 16])?;
    let mask = zeros(device, &shape)?;
    let inputs = AttentionInputs::new(&x, &x, &x).mask(&mask);
    backward(device, measure, &Attention::new(), inputs, &x, |inputs| inputs.mask_gradient())
}

pub fn table_gradient(device: &Device, measure: Measure) -> Result<()> {
    let [heads, tokens] = [4, 384];
    let rule = RuleBuilder::new();
    let bias = rule.table(DType::F32, 2).float_at(&[rule.head(), rule.key() - rule.query() + tokens as i32]);
    let attention = Attention::new().rules(rule.build(Some(rule.score() + bias), None)?);
    let x = varied(device, &[1, heads, tokens, 16])?;
    let table = zeros(device, &[heads, 2 * tokens])?;
    let sinks = zeros(device, &[heads])?;
    let captures = Captures::new().table(&table);
    let inputs = AttentionInputs::new(&x, &x, &x).captures(&captures).sinks(&sinks);
    backward(device, measure, &attention, inputs, &x, |inputs| inputs.table_gradient(0))
}

pub fn append(device: &Device, measure: Measure) -> Result<()> {
    let tokens = 4096;
    let shape = [1, tokens, 8, 128];
    let new = zeros(device, &shape)?;
    let mut k = Tensor::zeros(device, DType::BF16, &shape)?;
    let mut v = Tensor::zeros(device, DType::BF16, &shape)?;
    let angles = zeros(device, &[tokens, 64])?;
    let length = integers(device, &[1], |_| tokens)?;
    let plans = PlanCache::new();
    measure(&mut || {
        let update = CacheUpdate::new((&new, &new), (&mut k, &mut v), &length).rotary(Rotary::new(&angles, &angles));
        Ok(plans.append(Layout::Bshd, &device.default_stream(), update)?)
    })
}

pub fn merge(device: &Device, measure: Measure) -> Result<()> {
    let [out, lse] = [zeros(device, &[1, 8, 2048, 128])?, zeros(device, &[1, 8, 2048])?];
    let [mut merged, mut merged_lse] = [zeros(device, out.shape())?, zeros(device, lse.shape())?];
    let part = (out.view(), lse.view());
    measure(&mut || {
        Ok(flashcore_api::merge(&device.default_stream(), part, part, (merged.view_mut(), merged_lse.view_mut()))?)
    })
}

pub fn copy_pages(device: &Device, measure: Measure) -> Result<()> {
    let copies = 32;
    let mut cache = zeros(device, &[2 * copies, 256, 8, 128])?;
    let pairs = integers(device, &[copies, 2], |at| at)?;
    let plans = PlanCache::new();
    measure(&mut || Ok(plans.copy_pages(&device.default_stream(), &mut cache, &pairs)?))
}

pub fn classify(device: &Device, measure: Measure) -> Result<()> {
    let scores = [1, 1, 2048, 2048];
    let block = [128, 128];
    let rule = RuleBuilder::new();
    let document = rule.table(DType::I32, 1);
    let rules = rule.build(None, Some(document.int_at(&[rule.query()]).equals(document.int_at(&[rule.key()]))))?;
    let documents = integers(device, &[scores[2]], |token| token / 300)?;
    let captures = Captures::new().table(&documents);
    let BlockClasses { mut open, mut full, .. } = BlockClasses::new(device, rules, &captures, scores, block)?;
    let plans = PlanCache::new();
    measure(&mut || {
        let tables = (open.view_mut(), full.view_mut());
        Ok(plans.classify(&device.default_stream(), rules, &captures, scores, block, tables)?)
    })
}

pub fn read_block_lists(device: &Device, measure: Measure) -> Result<()> {
    let blocks = 256;
    let shape = [1, 32, blocks, blocks];
    let counts = integers(device, &shape[..3], |row| row % blocks + 1)?;
    let columns = integers(device, &shape, |at| at % blocks)?;
    let mut open = Tensor::zeros(device, DType::Bool, &shape)?;
    let mut full = Tensor::zeros(device, DType::Bool, &shape)?;
    let lists = [Some([counts.view(), columns.view()]), None];
    let plans = PlanCache::new();
    measure(&mut || Ok(plans.read_block_lists(&device.default_stream(), lists, (open.view_mut(), full.view_mut()))?))
}

fn product(device: &Device, measure: Measure, inputs: MatmulInputs) -> Result<()> {
    let plan = Matmul::new().plan(device, inputs)?;
    let mut out = plan.new_output(inputs)?;
    measure(&mut || Ok(plan.run(&device.default_stream(), inputs, &mut out)?))
}

fn half_dense(device: &Device, size: usize, block: usize) -> Result<flashcore_api::BsrTensor> {
    let matrix = flashcore_sparse::sample::matrix(0, [size; 2], [block; 2], DType::F32, |_| size / block / 2)?;
    Ok(matrix.to_device(device, DType::F32)?)
}

pub fn batched_product(device: &Device, measure: Measure) -> Result<()> {
    let matrix = half_dense(device, 64, 16)?;
    product(device, measure, MatmulInputs::new(&matrix, &zeros(device, &[512, 64, 32])?))
}

pub fn transposed_product(device: &Device, measure: Measure) -> Result<()> {
    product(device, measure, MatmulInputs::new(&zeros(device, &[1, 2048])?, &zeros(device, &[2048, 4096])?))
}

pub fn quantized_product(device: &Device, measure: Measure) -> Result<()> {
    const SCALE_OF_ONE: u8 = 127;
    let [rows, terms, block] = [4096, 4096, 32];
    let codes = Tensor::zeros(device, DType::E2M1x2, &[rows, terms / 2])?;
    let scale_bytes = vec![SCALE_OF_ONE; rows * terms / block];
    let scales = Tensor::from_bytes(device, DType::E8M0, &scale_bytes, &[rows, terms / block])?;
    let weights = QuantizedView::new(&codes, &scales, [1, block]).transpose();
    product(device, measure, MatmulInputs::new(&Tensor::zeros(device, DType::BF16, &[1, terms])?, weights))
}

pub fn permute(device: &Device, measure: Measure) -> Result<()> {
    let [tokens, top_k, experts] = [65536, 8, 64];
    let choices = integers(device, &[tokens, top_k, 1], |pair| pair * 7 % experts)?;
    let mut offsets = Tensor::zeros(device, DType::I32, &[experts])?;
    let mut gather = Tensor::zeros(device, DType::I32, &[tokens * top_k])?;
    let mut places = Tensor::zeros(device, DType::I32, &[tokens * top_k])?;
    let plans = PlanCache::new();
    measure(&mut || {
        let tables = [offsets.view_mut(), gather.view_mut(), places.view_mut()];
        Ok(plans.permute(&device.default_stream(), choices.view(), tables)?)
    })
}

pub fn unpermute(device: &Device, measure: Measure) -> Result<()> {
    let [tokens, top_k, columns] = [128, 8, 4096];
    let results = Tensor::zeros(device, DType::BF16, &[tokens * top_k, columns])?;
    let places = integers(device, &[tokens * top_k], |pair| pair)?;
    let weights = zeros(device, &[tokens, top_k])?;
    let mut out = Tensor::zeros(device, DType::BF16, &[tokens, columns])?;
    let plans = PlanCache::new();
    let stream = device.default_stream();
    measure(&mut || Ok(plans.unpermute(&stream, results.view(), places.view(), weights.view(), out.view_mut())?))
}

pub fn padded_delta_rule(device: &Device, measure: Measure) -> Result<()> {
    let [tokens, heads, sequences, length] = [1024, 16, 8, 32];
    let x = zeros(device, &[1, tokens, heads, 64])?;
    let gates = zeros(device, &[1, tokens, heads])?;
    let offsets = integers(device, &[sequences + 1], |sequence| sequence * length)?;
    let inputs = DeltaInputs::new(&x, &x, &x, &gates, &gates).cu_seqlens(&offsets);
    let plan = DeltaRule::new().plan(device, inputs)?;
    let mut out = zeros(device, x.shape())?;
    measure(&mut || Ok(plan.run(&device.default_stream(), inputs, &mut out, None)?))
}
