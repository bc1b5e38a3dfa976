//! Your own score and mask rules, compiled into the kernels. `docs/rules.md` explains them.
//!
//! ```
//! use flashcore_api::rules::{BlockClasses, Captures, RuleBuilder};
//! use flashcore_api::{Attention, AttentionInputs, DType, Device, Tensor};
//!
//! // A query sees the earlier keys of its own document.
//! let rule = RuleBuilder::new();
//! let document = rule.table(DType::I32, 1);
//! let [query, key] = [rule.query(), rule.key()];
//! let is_seen = document.int_at(&[query]).equals(document.int_at(&[key])) & key.at_most(query);
//! let rules = rule.build(None, Some(is_seen))?;
//!
//! let device = Device::best()?;
//! let documents: Vec<i32> = (0..512).map(|token| token / 200).collect();
//! let documents = Tensor::from_slice(&device, &documents, &[512])?;
//! let captures = Captures::new().table(&documents);
//! // Once, for all layers.
//! let classes = BlockClasses::new(&device, rules, &captures, [1, 2, 512, 512], [128, 128])?;
//!
//! let x = Tensor::zeros(&device, DType::F16, &[1, 2, 512, 64])?;
//! let inputs = classes.add_to(AttentionInputs::new(&x, &x, &x).captures(&captures));
//! let result = Attention::new().rules(rules).run(&device, inputs)?;
//! // Token 201 sees itself and token 200.
//! assert!((result.lse.to_f32()?[201] - 2_f32.ln()).abs() < 1e-3);
//! # Ok::<(), flashcore_api::Error>(())
//! ```

pub use flashcore_kernels::rules::{Bool, Captures, Float, Int, Operand, RuleBuilder, Rules, Table};
#[doc(hidden)]
pub use flashcore_kernels::rules::{Long, MAX_TABLES, SharedRules};
use flashcore_kernels::{ClassifyCall, ReadListsCall};

use crate::plan_cache::OWN_PLANS;
use crate::policy::Policy;
use crate::{AttentionInputs, DType, Device, PlanCache, Result, Stream, Tensor, View, ViewMut};

/// Which blocks of scores a mask rule leaves empty, and which full. Without these, attention evaluates the rule for every
/// score. The [module](self) has an example.
#[derive(Debug)]
#[non_exhaustive]
pub struct BlockClasses {
    /// bool, of [`Self::shape`]: whether the rule shows any score of a block.
    pub open: Tensor,
    /// The same: whether it shows all.
    pub full: Tensor,
    /// The queries and keys of a block.
    pub block: [usize; 2],
    /// The queries and keys that were classed.
    pub lengths: [usize; 2],
}

impl BlockClasses {
    /// Classes the blocks on the default stream. `scores` is the sequences, heads, queries and keys of the calls that
    /// will use them; in a packed batch, those of the longest sequence. Blocks of 128×128 suit all kernels.
    pub fn new(
        device: &Device,
        rules: Rules,
        captures: &Captures,
        scores: [usize; 4],
        block: [usize; 2],
    ) -> Result<Self> {
        let shape = Self::shape(device, rules, captures, scores, block)?;
        let mut open = Tensor::on_default_stream(device, DType::Bool, &shape)?;
        let mut full = Tensor::on_default_stream(device, DType::Bool, &shape)?;
        let outputs = (open.view_mut(), full.view_mut());
        OWN_PLANS.with(|plans| plans.classify(&device.default_stream(), rules, captures, scores, block, outputs))?;
        Ok(Self { open, full, block, lengths: [scores[2], scores[3]] })
    }

    /// That of both tensors: the sequences, heads and blocks, with 1 for either of the first two that the mask ignores.
    pub fn shape(
        device: &Device,
        rules: Rules,
        captures: &Captures,
        scores: [usize; 4],
        block: [usize; 2],
    ) -> Result<[usize; 4]> {
        Ok(ClassifyCall::new(device, rules, captures, scores, block)?.shape)
    }

    /// Gives them to a call, as its [`block_mask`](AttentionInputs::block_mask) and
    /// [`full_blocks`](AttentionInputs::full_blocks). It is then refused if it has longer sequences than were classed,
    /// or if its mask tells sequences or heads apart and only one was classed.
    pub fn add_to<'a>(&'a self, inputs: AttentionInputs<'a>) -> AttentionInputs<'a> {
        inputs.block_mask(&self.open, self.block).full_blocks(&self.full).block_mask_lengths(self.lengths)
    }
}

impl PlanCache {
    /// As [`BlockClasses::new`], into your contiguous `open` and `full`. It allocates nothing, and a graph can hold it.
    pub fn classify(
        &self,
        stream: &Stream,
        rules: Rules,
        captures: &Captures,
        scores: [usize; 4],
        block: [usize; 2],
        (open, full): (ViewMut, ViewMut),
    ) -> Result<()> {
        let call = ClassifyCall::new(stream.device(), rules, captures, scores, block)?;
        let results = call.results(stream.device(), open, full)?;
        // SAFETY: the call and its results were checked against the stream's device.
        unsafe { self.classify.run(stream, &Policy::default(), &call, &results) }
    }

    /// Fills `open` and `full` from PyTorch's form of them: for the partial blocks and then any full ones, each row's
    /// count of blocks and its columns.
    #[doc(hidden)]
    pub fn read_block_lists(
        &self,
        stream: &Stream,
        lists: [Option<[View; 2]>; 2],
        (open, full): (ViewMut, ViewMut),
    ) -> Result<()> {
        let (call, results) = ReadListsCall::new(stream.device(), lists, open, full)?;
        // SAFETY: the call and its results were checked against the stream's device.
        unsafe { self.read_lists.run(stream, &Policy::default(), &call, &results) }
    }
}
