//! A pool of pages that several sequences share.

use candle_core::{DType, IndexOp, Result, Tensor};
use flashcore_candle::{Attention, CacheUpdate};

use crate::llama::Llama;

const PAGE_SIZE: usize = 16;
/// E4M3 then reaches ±56, which holds SmolLM2's keys and values. A checkpoint made for such a cache brings its own scales.
const SCALE_OF_8_BITS: f32 = 0.125;

pub struct PagedCache<'a> {
    model: &'a Llama,
    /// Each layer's keys and values.
    layers: Vec<(Tensor, Tensor)>,
    /// If they have 8 bits.
    scale: Option<Tensor>,
    /// Each sequence's row of the page table, and its tokens so far.
    pages: Vec<Vec<u32>>,
    lengths: Vec<usize>,
    next_page: u32,
}

impl<'a> PagedCache<'a> {
    /// A pool for sequences that will reach these lengths.
    pub fn new(model: &'a Llama, final_lengths: &[usize], dtype: DType) -> Result<Self> {
        let needs = final_lengths.iter().map(|length| length.div_ceil(PAGE_SIZE));
        let shape = (needs.clone().sum(), PAGE_SIZE, model.kv_heads, model.head_size);
        let pool = || Tensor::zeros(shape, dtype, &model.device);
        Ok(Self {
            model,
            layers: (0..model.layers).map(|_| Ok((pool()?, pool()?))).collect::<Result<_>>()?,
            scale: if dtype == DType::F8E4M3 { Some(Tensor::new(&[SCALE_OF_8_BITS], &model.device)?) } else { None },
            pages: vec![vec![0; needs.max().unwrap_or(0)]; final_lengths.len()],
            lengths: vec![0; final_lengths.len()],
            next_page: 0,
        })
    }

    /// Feeds a row of `tokens` to each sequence from `first` on, and returns the logits of what follows.
    pub fn forward(&mut self, first: usize, tokens: &[Vec<u32>]) -> Result<Tensor> {
        let batch = first..first + tokens.len();
        let starts = self.lengths[batch.clone()].to_vec();
        batch.clone().for_each(|sequence| self.grow(sequence, tokens[0].len()));
        let kv_lens = self.lengths[batch.clone()].iter().map(|&length| length as u32);
        let kv_lens = Tensor::from_iter(kv_lens, &self.model.device)?;
        let page_table = Tensor::new(self.pages[batch].to_vec(), &self.model.device)?;

        let mut update = CacheUpdate::new(&kv_lens).page_table(&page_table);
        let mut attention = Attention::new().causal().kv_lens(&kv_lens).page_table(&page_table);
        if let Some(scale) = &self.scale {
            update = update.k_scale(scale).v_scale(scale);
            attention = attention.k_scale(scale).v_scale(scale);
        }
        let hidden = self.model.hidden(tokens, &starts, |layer, q, k, v| {
            let (k_cache, v_cache) = &self.layers[layer];
            update.append((k, v), (k_cache, v_cache))?;
            attention.forward(q, k_cache, v_cache)
        })?;
        self.model.logits(&hidden.i((.., tokens[0].len() - 1))?)
    }

    fn grow(&mut self, sequence: usize, tokens: usize) {
        let held = self.lengths[sequence].div_ceil(PAGE_SIZE);
        self.lengths[sequence] += tokens;
        for page in &mut self.pages[sequence][held..self.lengths[sequence].div_ceil(PAGE_SIZE)] {
            *page = self.next_page;
            self.next_page += 1;
        }
    }
}
