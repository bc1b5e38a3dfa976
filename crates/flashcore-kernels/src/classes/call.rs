//! Validates a call that classes blocks.

use flashcore_runtime::check::{expect_device, expect_dtype, expect_shape, invalid};
use flashcore_runtime::{DType, Device, Mistake, Result, View, ViewMut};

use crate::expression::{Bound, Captures, Rules};
use crate::problem::{MAX_LENGTH, expect_contiguous};

/// A GPU's grid has a block of threads for each.
pub(super) const MAX_BLOCKS: usize = 1 << 30;

/// The problem of classing blocks by these rules' mask.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Classify(pub(super) Rules);

/// Validated arguments.
pub struct ClassifyCall<'a> {
    pub(super) problem: Classify,
    pub(super) bound: Bound<'a>,
    /// The queries and the keys of all, and of a block.
    pub(super) lengths: [usize; 2],
    pub(super) block: [usize; 2],
    /// That of both results. It has one sequence, or one head, where the mask is the same for all.
    pub shape: [usize; 4],
}

impl<'a> ClassifyCall<'a> {
    /// `scores` is the sequences, heads, queries and keys.
    pub fn new(
        device: &Device,
        rules: Rules,
        captures: &'a Captures<'a>,
        scores: [usize; 4],
        block: [usize; 2],
    ) -> Result<Self> {
        if rules.0.mask.is_none() {
            return Err(invalid(Mistake::Value, "rules", "a mask to class blocks by", "none"));
        }
        if block.contains(&0) {
            return Err(invalid(Mistake::Shape, "block", "a shape of at least 1x1", format!("{block:?}")));
        }
        let [sequences, heads, queries, keys] = scores;
        let [by_sequence, by_head] = rules.mask_varies();
        let block = block.map(|side| side.min(MAX_LENGTH));
        let shape = [
            if by_sequence { sequences } else { 1 },
            if by_head { heads } else { 1 },
            queries.div_ceil(block[0]),
            keys.div_ceil(block[1]),
        ];
        let blocks = shape.iter().fold(1_usize, |count, &extent| count.saturating_mul(extent));
        if scores.iter().any(|&extent| extent > MAX_LENGTH) || blocks > MAX_BLOCKS {
            let expected = "extents of at most 2^29, in at most 2^30 blocks";
            return Err(invalid(Mistake::Shape, "scores", expected, format!("{scores:?}")));
        }
        let bound = Bound::new(device, rules, Some(captures))?;
        Ok(Self { problem: Classify(rules), bound, lengths: [queries, keys], block, shape })
    }

    /// Checks the outputs, which stay borrowed as long as the result.
    pub fn results<'b>(&self, device: &Device, open: ViewMut<'b>, full: ViewMut<'b>) -> Result<[View<'b>; 2]> {
        expect_tables(device, &self.shape, open, full)
    }
}

pub(super) fn expect_tables<'b>(
    device: &Device,
    shape: &[usize],
    open: ViewMut<'b>,
    full: ViewMut<'b>,
) -> Result<[View<'b>; 2]> {
    let views = [open.into_view(), full.into_view()];
    for (name, view) in ["open", "full"].into_iter().zip(&views) {
        expect_device(name, view, device)?;
        expect_dtype(name, view, DType::Bool)?;
        expect_shape(name, view, shape)?;
        expect_contiguous(name, view)?;
    }
    Ok(views)
}
