//! One kernel in one configuration.

use std::rc::Rc;

use flashcore_runtime::compile::Source;
use flashcore_runtime::cuda::{Function, Specs};
use flashcore_runtime::{Rank, Result, Stream, Tier};

use super::cost::Estimate;
use super::job_lengths::JobLengths;
use super::params::Params;
use super::row_windows::RowWindows;
use super::tiling::Tiling;
use crate::call::Operands;
use crate::product::Product;
use crate::schedule::Schedule;

/// What each kernel lists its variants for.
pub(super) struct Request<'a> {
    pub product: Product,
    pub schedule: &'a Schedule,
    pub lengths: JobLengths,
    pub specs: Specs,
}

impl Request<'_> {
    /// The start of a kernel's name.
    pub fn family(&self, target: &str) -> String {
        format!("{target}_{}", if self.product.groups.is_some() { "grouped" } else { "matmul" })
    }
}

/// One launch. `params` was made from the operands, for the tiling that the function was compiled with.
pub(super) struct Launch<'a> {
    pub function: &'a Function,
    pub stream: &'a Stream,
    pub blocks: usize,
    pub operands: &'a Operands<'a>,
    pub tiling: &'a Tiling,
    pub params: Params,
}

/// Launches a kernel, with whatever its parameter holds beyond [`Params`].
///
/// # Safety
/// All that the launch addresses stays valid until it has run.
pub(super) type Queue = unsafe fn(&Launch) -> Result<()>;

/// The [`Queue`] of a kernel that takes [`Params`] alone.
pub(super) unsafe fn queue_plain(launch: &Launch) -> Result<()> {
    // SAFETY: as for `Queue`.
    unsafe { launch.function.launch(launch.stream, launch.blocks, &launch.params) }
}

pub(super) struct Variant {
    pub name: String,
    pub tier: Tier,
    pub estimate: Estimate,
    pub source: Source,
    pub queue: Queue,
    /// Its jobs, if they are not the schedule's own.
    pub windows: Option<Rc<RowWindows>>,
    /// The cycles in which it widens a stage of quantized weights, if they outlast the tensor cores' work on it.
    pub exposed_widening: Option<usize>,
}

impl Variant {
    /// For a kernel that takes [`Params`] alone, and has the schedule's jobs.
    pub fn new(name: String, estimate: Estimate, source: Source) -> Self {
        let source = Params::configure(source, &estimate.tiling);
        let tier = if estimate.is_balanced { Tier::Preferred } else { Tier::Alternative };
        Self { name, tier, estimate, source, queue: queue_plain, windows: None, exposed_widening: None }
    }

    /// Takes the cycles of a stage's widening, and of its products.
    pub fn with_widening(self, widening: usize, multiplying: usize) -> Self {
        Self { exposed_widening: (widening > multiplying).then_some(widening), ..self }
    }

    pub fn rank(&self) -> Rank {
        Rank { tier: self.tier, cost: self.estimate.cost }
    }
}
