//! Launches `classify_rule.cu`.

use flashcore_runtime::compile::Source;
use flashcore_runtime::cuda::{Divisor, Function, Specs};
use flashcore_runtime::{Candidate, Kernel, PORTABLE, Result, Run, View};

use super::call::{Classify, ClassifyCall};
use crate::device::{FILES, starts_early};
use crate::expression::{DeviceCaptures, Rules};

const THREADS: usize = 256;

#[repr(C)]
struct ClassifyRuleParams {
    captures: DeviceCaptures,
    open_and_full: [u64; 2],
    extents: [Divisor; 3],
    lengths: [u32; 2],
    block: [u32; 2],
}

pub(super) fn candidate<'a>(problem: &Classify, specs: &Specs) -> Candidate<'a, Classify> {
    let source = Source::new::<ClassifyRuleParams>("classify_rule", FILES, THREADS, 0);
    let source = Rules::configure(Some(problem.0), source).with_early_start(starts_early(specs));
    let sources = vec![source.clone()];
    Candidate::on_gpu(PORTABLE.into(), f64::INFINITY, sources, move |gpu| Ok(Launcher(gpu.function(&source)?)))
}

struct Launcher(Function);

impl Kernel<Classify> for Launcher {
    unsafe fn run(&self, run: &Run, call: &ClassifyCall, results: &[View; 2]) -> Result<()> {
        let blocks = call.shape.iter().product();
        if blocks == 0 {
            return Ok(());
        }
        let params = ClassifyRuleParams {
            captures: DeviceCaptures::of(Some(&call.bound)),
            open_and_full: results.map(|view| view.as_ptr() as u64),
            extents: [1, 2, 3].map(|axis| Divisor::new(call.shape[axis])),
            lengths: call.lengths.map(|length| length as u32),
            block: call.block.map(|side| side as u32),
        };
        // SAFETY: the caller's promise.
        unsafe { self.0.launch(run.stream, blocks, &params) }
    }
}
