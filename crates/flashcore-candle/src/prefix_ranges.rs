//! `mm_prefix_ranges`: runs of tokens, such as an image's, in which each sees all the others whatever the window.
//!
//! A query's window and its ranges all hold its own place, so together they are one run of keys. A mask rule reads the two
//! ends of that run from a table.

use std::ops::Range;

use candle_core::{DType, Result, Tensor, bail};
use flashcore_api::Input;
use flashcore_api::rules::{RuleBuilder, Rules};

use crate::attention::Attention;
use crate::place::to_candle;

const BLOCK: usize = 128;

pub(crate) struct PrefixMask {
    /// i32, `[batch, queries, 2]`: each query's first key, and the one after its last.
    runs: Tensor,
    /// u8, `[batch, 1, block rows, block columns]`.
    open: Tensor,
    full: Tensor,
}

/// The steps of `offsets`, which are each at most `most`.
fn lengths(name: &str, offsets: &Tensor, most: usize) -> Result<Vec<usize>> {
    let offsets: Vec<i64> = offsets.to_device(&candle_core::Device::Cpu)?.to_dtype(DType::I64)?.to_vec1()?;
    let length = |pair: &[i64]| match usize::try_from(pair[1] - pair[0]) {
        Ok(length) if length <= most => Ok(length),
        _ => bail!("flashcore: {name}: expected steps of 0 to {most}, got {} after {}", pair[1], pair[0]),
    };
    offsets.windows(2).map(length).collect()
}

/// The keys that the query at `place` sees.
fn seen_keys(place: i64, [before, after]: [Option<usize>; 2], ranges: &[Vec<i32>], keys: usize) -> Range<usize> {
    let reach = |side: Option<usize>| i64::from(side.and_then(|side| i32::try_from(side).ok()).unwrap_or(i32::MAX));
    let mut seen = place - reach(before)..place + reach(after) + 1;
    for range in ranges.iter().map(|ends| i64::from(ends[0])..i64::from(ends[1])) {
        if range.contains(&place) {
            seen = seen.start.min(range.start)..seen.end.max(range.end);
        }
    }
    let within_keys = |key: i64| key.clamp(0, keys as i64) as usize;
    within_keys(seen.start)..within_keys(seen.end)
}

fn rules() -> flashcore_api::Result<Rules> {
    let rule = RuleBuilder::new();
    let runs = rule.table(flashcore_api::DType::I32, 3);
    let [first, end] = [0, 1].map(|which| runs.int_at(&[rule.sequence(), rule.query(), rule.int(which)]));
    rule.build(None, Some(rule.key().at_least(first) & rule.key().less_than(end)))
}

impl PrefixMask {
    /// It reads the three tensors on the host. `room` is the most queries and keys that a sequence can have.
    pub fn new(ranges: &Tensor, offsets: [&Tensor; 2], room: [usize; 2], window: [Option<usize>; 2]) -> Result<Self> {
        let queries = lengths("seqlens_q", offsets[0], room[0])?;
        let keys = lengths("seqlens_k", offsets[1], room[1])?;
        let batch = keys.len();
        if ranges.dtype() != DType::I32 || !matches!(ranges.dims(), &[sequences, _, 2] if sequences == batch) {
            let got = (ranges.dims(), ranges.dtype());
            bail!("flashcore: mm_prefix_ranges: expected [{batch}, ranges, 2] of i32, got {got:?}");
        }
        let longest = |lengths: &[usize]| lengths.iter().copied().fold(1, usize::max);
        let most_queries = longest(&queries);
        let rows = most_queries.div_ceil(BLOCK);
        let columns = longest(&keys).div_ceil(BLOCK);

        let mut runs = vec![[0_i32; 2]; batch * most_queries];
        let mut open = vec![0_u8; batch * rows * columns];
        let mut full = vec![1_u8; open.len()];
        for (sequence, (ranges, &count)) in ranges.to_vec3::<i32>()?.iter().zip(&queries).enumerate() {
            let first_place = keys[sequence] as i64 - count as i64;
            for query in 0..count {
                let seen = seen_keys(first_place + query as i64, window, ranges, keys[sequence]);
                runs[sequence * most_queries + query] = [seen.start as i32, seen.end as i32];
                for column in 0..columns {
                    let block = (sequence * rows + query / BLOCK) * columns + column;
                    let block_keys = column * BLOCK..(column + 1) * BLOCK;
                    open[block] |= u8::from(seen.start < block_keys.end && block_keys.start < seen.end);
                    full[block] &= u8::from(seen.start <= block_keys.start && block_keys.end <= seen.end);
                }
            }
        }
        let device = ranges.device();
        Ok(Self {
            runs: Tensor::from_vec(runs.into_flattened(), (batch, most_queries, 2), device)?,
            open: Tensor::from_vec(open, (batch, 1, rows, columns), device)?,
            full: Tensor::from_vec(full, (batch, 1, rows, columns), device)?,
        })
    }

    /// It takes the place of the window.
    pub fn add_to<'a>(&'a self, attention: Attention<'a>) -> Result<Attention<'a>> {
        let attention = attention.window(None, None).block_mask(&self.open, [BLOCK; 2]);
        let mut attention = attention.with(Input::FullBlocks, &self.full);
        attention.call.set_rules(rules().map_err(to_candle)?, &self.runs);
        Ok(attention)
    }
}
