//! Seeded inputs for a case.

use std::collections::BTreeMap;

use anyhow::Result;
use flashcore_api::{BsrMatrix, DType, Device, Tensor};
use flashcore_runtime::cpu::to_bytes;
use flashcore_runtime::sample;

use crate::case::{Attention, Form, MASK_BLOCK, Product};

/// A large tensor repeats this many seeded values. It is prime, so that no two rows or heads are alike.
pub const POOL: usize = 1_048_573;

pub fn seeded(seed: u64, dtype: DType, shape: &[usize]) -> Result<Tensor> {
    let count = shape.iter().fold(1, |count: usize, &extent| count.saturating_mul(extent));
    let pool = to_bytes(dtype, &sample::normal(seed, count.min(POOL), dtype))?;
    let mut bytes: Vec<u8> = flashcore_runtime::check::try_zeroed(&[count, dtype.size()])?;
    bytes.chunks_mut(pool.len()).for_each(|chunk| chunk.copy_from_slice(&pool[..chunk.len()]));
    Ok(Tensor::from_bytes(&Device::cpu(), dtype, &bytes, shape)?)
}

pub fn attention_tensors(case: &Attention, dtype: DType) -> Result<BTreeMap<&'static str, Tensor>> {
    let (cpu, pages) = (Device::cpu(), case.keys.div_ceil(case.page.unwrap_or(1)));
    let cache = |columns| {
        case.page.map_or([case.batch, case.kv_heads, case.keys, columns], |page| {
            [case.batch * pages, page, case.kv_heads, columns]
        })
    };
    let mut tensors = BTreeMap::from([
        ("q", seeded(1, dtype, &[case.batch, case.heads, case.queries, case.head_dim])?),
        ("k", seeded(2, dtype, &cache(case.head_dim))?),
        ("v", seeded(3, dtype, &cache(case.value_dim))?),
    ]);
    if case.page.is_some() || case.length.is_some() {
        tensors
            .insert("kv_lens", Tensor::from_slice(&cpu, &vec![case.valid_keys() as i32; case.batch], &[case.batch])?);
    }
    if case.page.is_some() {
        // A prime stride scatters each sequence's pages through the cache.
        let table: Vec<i32> = (0..case.batch * pages).map(|at| (at * POOL % (case.batch * pages)) as i32).collect();
        tensors.insert("page_table", Tensor::from_slice(&cpu, &table, &[case.batch, pages])?);
    }
    if case.block_period.is_some() {
        let [rows, columns] = [case.queries, case.keys].map(|length| length.div_ceil(MASK_BLOCK));
        let open: Vec<bool> = (0..rows * columns).map(|at| case.is_open(at / columns, at % columns)).collect();
        tensors.insert("block_mask", Tensor::from_slice(&cpu, &open, &[rows, columns])?);
    }
    if case.biased {
        let slopes: Vec<f32> = (1..=case.heads).map(|head| (-8.0 * head as f32 / case.heads as f32).exp2()).collect();
        tensors.insert("alibi_slopes", Tensor::from_slice(&cpu, &slopes, &[case.heads])?);
        tensors.insert("sinks", seeded(4, DType::F32, &[case.heads])?);
    }
    Ok(tensors)
}

pub fn product_matrices(case: &Product, dtype: DType) -> Result<Vec<BsrMatrix>> {
    let rows = case.m.div_ceil(case.block[0]);
    let harmonic: f64 = (1..=rows).map(|rank| 1.0 / rank as f64).sum();
    let mut owed = 0.5;
    let count = |row: usize| {
        // What rounding leaves over goes to the next row, and a prime stride scatters the long ones.
        owed += case.per_row * if case.skewed { rows as f64 / harmonic / (1 + row * POOL % rows) as f64 } else { 1.0 };
        let whole = f64::floor(owed);
        owed -= whole;
        whole as usize
    };
    let shape = [case.m, if case.form == Form::Sampled { case.n } else { case.k }];
    let mut matrices = vec![flashcore_sparse::sample::matrix(1, shape, case.block, dtype, count)?];
    if case.form == Form::Spgemm {
        matrices.push(flashcore_sparse::sample::matrix(2, [case.k, case.n], [case.block[1], 128], dtype, |_| {
            case.per_row as usize
        })?);
    }
    Ok(matrices)
}
