//! All that decides which kernels can serve a product, as a plain value.

use flashcore_runtime::check::{expect_as_planned, invalid};
use flashcore_runtime::sample::sizes_up_to;
use flashcore_runtime::{Mistake, Result};

use crate::pattern::Pattern;
use crate::product::{Access, Groups, Product};

pub(crate) const FACTOR_NAMES: [&str; 2] = ["a", "b"];
pub(crate) const SCALE_NAMES: [&str; 2] = ["scale_a", "scale_b"];

/// Up to this size, classes end at powers of two, which is where one tile gives way to the next. Above it they also end
/// halfway, since the number of waves then decides.
const LARGEST_SMALL_CLASS: usize = 128;

/// A sparse factor's pattern, and the axis of it that the output keeps.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Blocks {
    pub pattern: Pattern,
    pub outer_axis: usize,
}

/// A validated product.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Problem {
    pub(crate) product: Product,
    pub(crate) blocks: [Option<Blocks>; 2],
    pub(crate) sampled: Option<Pattern>,
}

/// The largest size of the class that `size` is in.
fn class_top(size: usize) -> usize {
    let power = size.next_power_of_two();
    let halfway = power / 4 * 3;
    if size == 0 {
        0
    } else if size > LARGEST_SMALL_CLASS && size <= halfway {
        halfway
    } else {
        power
    }
}

/// A pattern's part of the name of a tuning's class.
fn describe(pattern: &Pattern) -> String {
    let [rows, columns] = pattern.block();
    let block_rows = pattern.grid()[0];
    let longest = (0..block_rows).map(|row| pattern.row(row).len()).max().unwrap_or(0);
    let mean = pattern.columns().len().div_ceil(block_rows.max(1));
    let skew = if longest > 2 * mean { ",skewed" } else { "" };
    format!("{rows}x{columns}*{}{skew}", mean.next_power_of_two())
}

fn expect_at_most(name: &'static str, what: &str, planned: usize, given: usize) -> Result<()> {
    if given > planned {
        return Err(invalid(Mistake::Shape, name, format!("at most the plan's {planned} {what}"), given));
    }
    Ok(())
}

impl Problem {
    /// Whether a run writes every element of its output and reads none.
    pub fn overwrites_all_output(&self) -> bool {
        !self.product.reads_output && !self.product.sampled
    }

    /// Whether it has offsets, which only a run can check.
    pub fn is_grouped(&self) -> bool {
        self.product.groups.is_some()
    }

    /// What problems that share a tuning have in common.
    pub(crate) fn class(&self) -> String {
        let product = &self.product;
        let [a, b] = [0, 1].map(|side| self.describe_factor(side));
        let sizes = [product.batches, product.sides[0].outer, product.sides[1].outer, product.inner];
        let [batches, m, n, k] = sizes.map(usize::next_power_of_two);
        let mut class =
            format!("matmul {}>{} batch={batches} m={m} n={n} k={k} a={a} b={b}", product.float, product.out);
        if let Some(pattern) = &self.sampled {
            class += &format!(" sampled={}", describe(pattern));
        }
        match product.groups {
            None => {}
            Some(Groups::Inner) => class += " groups=k",
            Some(Groups::Rows { gathered, gated }) => class += &format!(" groups=m gathered={gathered} gated={gated}"),
        }
        class
    }

    fn describe_factor(&self, side: usize) -> String {
        let blocks = self.blocks[side].as_ref().map_or("dense".into(), |blocks| describe(&blocks.pattern));
        let side = self.product.sides[side];
        let order = if side.k_major { "along_k" } else { "across_k" };
        let format = side.quantization.map_or(String::new(), |format| format!(",{format}"));
        format!("{blocks},{order},{:?}{format}", side.access).to_lowercase()
    }

    /// Whether its tokens lie along k, as in the gradient of a weight. Its runs may then have fewer.
    fn inner_varies(&self) -> bool {
        self.product.sampled || self.product.groups == Some(Groups::Inner)
    }

    /// Whether a side's length is a count of tokens, and not one of a weight's sizes.
    fn outer_varies(&self, side: usize) -> bool {
        let factor = &self.product.sides[side];
        match self.product.groups {
            Some(Groups::Rows { .. }) => side == 0,
            Some(Groups::Inner) => false,
            None => !factor.blocked && factor.quantization.is_none() && !self.product.sampled,
        }
    }

    /// The largest problem of its class of sizes.
    #[inline]
    pub(crate) fn top_of_class(&self) -> Self {
        let mut product = self.product;
        for (at, side) in product.sides.iter_mut().enumerate() {
            if self.outer_varies(at) {
                *side = side.with_outer(class_top(side.outer));
            }
        }
        if self.inner_varies() {
            product.inner = class_top(product.inner);
            product.depth = product.inner;
        }
        if product.groups.is_none() {
            product.batches = class_top(product.batches);
        }
        Self { product, ..self.clone() }
    }

    /// Itself, and a range of the problems with a smaller dense factor.
    pub(crate) fn with_smaller_sizes(&self) -> Vec<Self> {
        let mut problems = vec![self.clone(), self.top_of_class()];
        if let Some(side) = (0..2).find(|&side| self.outer_varies(side)) {
            for outer in sizes_up_to(self.product.sides[side].outer).skip(1) {
                let mut smaller = self.clone();
                smaller.product.sides[side] = self.product.sides[side].with_outer(outer);
                problems.push(smaller);
            }
        }
        problems
    }

    /// Checks that a kernel built for this problem can run `other`: the same, but for a smaller batch or dense factor.
    pub(crate) fn expect_admitted(&self, other: &Self) -> Result<()> {
        let planned = &self.product;
        let given = &other.product;
        expect_as_planned(Mistake::DType, "a", "type", planned.float, given.float)?;
        if self.inner_varies() {
            expect_at_most("a", "columns", planned.inner, given.inner)?;
        } else {
            expect_as_planned(Mistake::Shape, "a", "columns", planned.inner, given.inner)?;
        }
        expect_as_planned(Mistake::DType, "bias", "type", planned.bias, given.bias)?;
        expect_as_planned(Mistake::Value, "sampled_at", "pattern", &self.sampled, &other.sampled)?;
        expect_as_planned(Mistake::Value, "offsets", "groups", planned.groups, given.groups)?;
        expect_at_most("a or b", "matrices in a batch", planned.batches, given.batches)?;
        for (side, name) in FACTOR_NAMES.into_iter().enumerate() {
            expect_as_planned(Mistake::Value, name, "pattern", &self.blocks[side], &other.blocks[side])?;
            let planned = planned.sides[side];
            let given = given.sides[side];
            expect_as_planned(Mistake::DType, SCALE_NAMES[side], "format", planned.quantization, given.quantization)?;
            expect_at_most(name, ["rows", "columns"][side], planned.outer, given.outer)?;
            let is_readable = given.access >= planned.access && given.k_major == planned.k_major;
            if planned.access > Access::Elements && !is_readable && !other.product.is_empty() {
                let expected = "the plan's memory order, in lines at multiples of 16 bytes";
                return Err(invalid(Mistake::Stride, name, expected, "other strides or alignment"));
            }
        }
        Ok(())
    }
}
