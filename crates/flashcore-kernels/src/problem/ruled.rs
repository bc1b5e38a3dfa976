//! What rules, and blocks that were classed by them, need of a call.

use flashcore_runtime::check::{invalid, padded};
use flashcore_runtime::{Mistake, Result, View};

use super::batch::Batch;
use super::inputs::AttentionInputs;
use crate::expression::Rules;

impl AttentionInputs<'_> {
    /// No sequence, head, query or key of the call has so high a number.
    #[doc(hidden)]
    pub fn index_bound(&self) -> usize {
        let longest_axis = |view: &View| view.shape().iter().copied().max().unwrap_or(0);
        let keys = match &self.tables.page_table {
            Some(table) => padded(self.k.shape(), 1)[1].saturating_mul(padded(table.shape(), 1)[3]),
            None => longest_axis(&self.k),
        };
        keys.max(longest_axis(&self.q)).max(self.tables.cu_seqlens_q.as_ref().map_or(0, longest_axis))
    }
}

impl Batch<'_> {
    /// Classes say nothing of scores that they were not made for. Where only the device knows a sequence's length, it
    /// then finds a longer one at fault.
    pub(super) fn expect_classed(
        &mut self,
        open: &View,
        lengths: [usize; 2],
        heads: usize,
        rules: Option<Rules>,
    ) -> Result<()> {
        let varies = rules.map_or([false; 2], Rules::mask_varies);
        let classed = padded(open.shape(), 1);
        for (axis, (count, what)) in
            [(self.sizes.sequences, "sequences (B)"), (heads, "heads (H)")].into_iter().enumerate()
        {
            if varies[axis] && classed[axis] == 1 && count > 1 {
                let expected = format!("one made for all {count} {what}, which its mask rule tells apart");
                return Err(invalid(Mistake::Shape, "block_mask", expected, "one that they share"));
            }
        }

        let given = [self.sizes.max_queries, self.sizes.max_keys];
        if self.storage.packed_queries {
            self.sizes.max_queries = given[0].min(lengths[0]);
        }
        if self.storage.packed_keys || self.storage.page_size.is_some() {
            self.sizes.max_keys = given[1].min(lengths[1]);
        }
        if self.sizes.max_queries > lengths[0] || self.sizes.max_keys > lengths[1] {
            let expected = format!("one made for lengths {given:?}");
            return Err(invalid(Mistake::Shape, "block_mask", expected, format!("one for {lengths:?}")));
        }
        Ok(())
    }
}
