//! The cells of attention and of its cache. Tensors are `[batch, tokens, heads, head size]`.

use candle_core::{Context, D, DType, Result, Tensor, Var};
use candle_nn::attention::{AttnMask, flash_attn_varlen_cpu};
use candle_nn::ops::{softmax, softmax_last_dim};
use flashcore_candle::{append_kv, flash_attn, flash_attn_varlen, flash_attn_varlen_paged_windowed};
use serde_json::Value;

use crate::cell::{CPU, Cell, integers};
use crate::race::{Contender, race};

const PAGE: usize = 16;

struct Inputs {
    ours: [Tensor; 3],
    stock: [Tensor; 3],
    scale: f32,
    is_causal: bool,
    /// That of a causal mask, if it hides any key.
    bias: Option<Tensor>,
}

impl Inputs {
    fn new(cell: &Cell) -> Result<Self> {
        let [batch, queries, keys, size] = cell.sizes(["batch", "queries", "keys", "head_size"])?;
        let [heads, kv_heads, causal] = cell.sizes(["heads", "kv_heads", "causal"])?;
        let leaf = |x: Tensor| if cell.is_training { Var::from_tensor(&x).map(Var::into_inner) } else { Ok(x) };
        let pair = |tokens: usize, heads: usize| -> Result<[Tensor; 2]> {
            let values = cell.values((batch, tokens, heads, size))?;
            Ok([leaf(values.clone())?, leaf(cell.for_stock(&values)?)?])
        };
        let pairs = [pair(queries, heads)?, pair(keys, kv_heads)?, pair(keys, kv_heads)?];
        let [ours, stock] = [0, 1].map(|side| pairs.each_ref().map(|pair| pair[side].clone()));
        let bias_at = |at: usize| if at % keys + queries > at / keys + keys { f32::NEG_INFINITY } else { 0.0 };
        let bias = Tensor::from_iter((0..queries * keys).map(bias_at), CPU)?.reshape((queries, keys))?;
        let bias = Some(cell.for_stock(&bias)?).filter(|_| causal == 1 && queries > 1);
        Ok(Self { ours, stock, scale: (size as f32).powf(-0.5), is_causal: causal == 1, bias })
    }

    /// Two products and a softmax. A KV head's query heads are folded into rows, so no key is repeated.
    fn unfused(&self) -> Result<Tensor> {
        let [q, k, v] = &self.stock;
        let (batch, queries, heads, size) = q.dims4()?;
        let (_, keys, kv_heads, _) = k.dims4()?;
        let by_head = |x: &Tensor| x.transpose(1, 2)?.contiguous();
        let rows = (by_head(q)? * f64::from(self.scale))?.reshape((batch, kv_heads, (), size))?;
        let mut scores = rows.matmul(&by_head(k)?.t()?)?.reshape((batch, heads, queries, keys))?;
        if let Some(bias) = &self.bias {
            scores = scores.broadcast_add(bias)?;
        }
        // The fused softmax has no gradient.
        let weights = if q.is_variable() { softmax(&scores, D::Minus1)? } else { softmax_last_dim(&scores)? };
        let out = weights.reshape((batch, kv_heads, (), keys))?.matmul(&by_head(v)?)?;
        out.reshape((batch, heads, queries, size))?.transpose(1, 2)
    }

    fn fused(&self) -> Result<Tensor> {
        let [q, k, v] = &self.stock;
        let mask =
            if self.bias.is_some() { AttnMask::causal_with_offset(k.dim(1)? - q.dim(1)?) } else { AttnMask::None };
        if q.dtype() != DType::F32 {
            return self.fused_varlen();
        }
        candle_nn::attention::flash_attn::<f32>(q, k, v, self.scale, mask, None, None)?.transpose(1, 2)
    }

    fn fused_varlen(&self) -> Result<Tensor> {
        let [q, k, v] = &self.stock;
        let [queries, keys] = [q.dim(1)?, k.dim(1)?];
        let lengths = |length: usize| Tensor::full(length as u32, q.dim(0)?, CPU);
        let [q_lens, kv_lens] = [lengths(queries)?, lengths(keys)?];
        let [rows, k, v] = [q.flatten_to(1)?, k.flatten_to(1)?, v.flatten_to(1)?];
        let Self { scale, is_causal, .. } = *self;
        let out =
            flash_attn_varlen_cpu(&rows, &k, &v, None, &q_lens, &kv_lens, queries, keys, scale, is_causal, None, None);
        out?.reshape(q.shape())
    }

    fn race_forward(&self, ours: Contender) -> Result<Value> {
        let peers: [(&str, Contender); 3] = [
            ("candle, unfused", &|| self.unfused()),
            ("candle's flash_attn", &|| self.fused()),
            ("candle's flash_attn_varlen_cpu", &|| self.fused_varlen()),
        ];
        race(ours, &peers)
    }

    /// Where the sequences of a tensor start, once it is packed.
    fn offsets(tensor: &Tensor) -> Result<Tensor> {
        let (batch, tokens, ..) = tensor.dims4()?;
        integers((0..=batch).map(|sequence| sequence * tokens))
    }
}

pub fn batched(cell: &Cell) -> Result<Value> {
    let inputs = Inputs::new(cell)?;
    let [q, k, v] = &inputs.ours;
    let ours = || flash_attn(q, k, v, inputs.scale, inputs.is_causal);
    if !cell.is_training {
        return inputs.race_forward(&ours);
    }
    let d_v = |out: Tensor, v: &Tensor| out.backward()?.get(v).cloned().context("v has no gradient");
    race(&|| d_v(ours()?, v), &[("candle, unfused", &|| d_v(inputs.unfused()?, &inputs.stock[2]))])
}

pub fn packed(cell: &Cell) -> Result<Value> {
    let inputs = Inputs::new(cell)?;
    let [q, k, v] = &inputs.ours;
    let offsets = &Inputs::offsets(q)?;
    let tokens = q.dim(1)?;
    let [rows, k, v] = [q.flatten_to(1)?, k.flatten_to(1)?, v.flatten_to(1)?];
    inputs.race_forward(&|| {
        flash_attn_varlen(&rows, &k, &v, offsets, offsets, tokens, tokens, inputs.scale, inputs.is_causal)?
            .reshape(q.shape())
    })
}

/// The peers get the cache already gathered.
pub fn paged(cell: &Cell) -> Result<Value> {
    let inputs = Inputs::new(cell)?;
    let [q, k, v] = &inputs.ours;
    let (batch, keys, kv_heads, size) = k.dims4()?;
    let pages = keys.div_ceil(PAGE);
    // The pages lie in reverse, so that the table is its own inverse.
    let table = integers((0..batch * pages).rev())?;
    let in_pages = |cache: &Tensor| {
        cache.pad_with_zeros(1, 0, pages * PAGE - keys)?.reshape(((), PAGE, kv_heads, size))?.index_select(&table, 0)
    };
    let [q_offsets, k_offsets] = [Inputs::offsets(q)?, Inputs::offsets(k)?];
    let [rows, k, v, table] = [q.flatten_to(1)?, in_pages(k)?, in_pages(v)?, table.reshape((batch, pages))?];
    let queries = q.dim(1)?;
    inputs.race_forward(&|| {
        let out = flash_attn_varlen_paged_windowed(
            &rows,
            &k,
            &v,
            &q_offsets,
            &k_offsets,
            &table,
            None,
            queries,
            keys,
            inputs.scale,
            None,
            Some(0),
            PAGE,
            None,
        );
        out?.reshape(q.shape())
    })
}

pub fn append(cell: &Cell) -> Result<Value> {
    let [batch, tokens, heads, size] = cell.sizes(["batch", "queries", "kv_heads", "head_size"])?;
    let new = &cell.values((batch, tokens, heads, size))?;
    let cache = || Tensor::zeros((batch, PAGE + tokens, heads, size), cell.dtype, CPU);
    let [ours, stock] = [[cache()?, cache()?], [cache()?, cache()?]];
    let kv_lens = Tensor::full((PAGE + tokens) as u32, batch, CPU)?;
    let by_slices = || {
        stock.iter().try_for_each(|cache| cache.slice_set(new, 1, PAGE))?;
        Ok(stock[1].clone())
    };
    race(
        &|| append_kv((new, new), (&ours[0], &ours[1]), &kv_lens, None).map(|()| ours[1].clone()),
        &[("slice_set", &by_slices)],
    )
}

/// The first half of a cache's pages goes to the second.
pub fn copy_pages(cell: &Cell) -> Result<Value> {
    let [copies, page, heads, size] = cell.sizes(["batch", "queries", "kv_heads", "head_size"])?;
    let ours = &cell.values((2 * copies, page, heads, size))?;
    let stock = &ours.copy()?;
    let sources = &integers(0..copies)?;
    let pairs = Tensor::stack(&[sources, &integers(copies..2 * copies)?], 1)?;
    let by_slices = || stock.slice_set(&stock.index_select(sources, 0)?, 0, copies).map(|()| stock.clone());
    race(&|| flashcore_candle::copy_pages(ours, &pairs).map(|()| ours.clone()), &[("index_select", &by_slices)])
}
