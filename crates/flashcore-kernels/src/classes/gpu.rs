//! Launches `classify_rule.cu`.

use flashcore_runtime::compile::Source;
use flashcore_runtime::cuda::{Divisor, Function, Specs};
use flashcore_runtime::{Candidate, Kernel, PORTABLE, Rank, Result, Run, View, apply, device_struct};

use super::call::{Classify, ClassifyCall};
use crate::expression::{DeviceCaptures, Rules};
use crate::gpu::FILES;

const THREADS: usize = 256;

#[apply(device_struct)]
struct ClassifyRuleParams {
    captures: DeviceCaptures,
    open: u64,
    full: u64,
    heads: Divisor,
    block_rows: Divisor,
    block_columns: Divisor,
    queries: u32,
    keys: u32,
    rows: u32,
    columns: u32,
}

pub(super) fn candidate<'a>(problem: &Classify, specs: &Specs) -> Candidate<'a, Classify> {
    let source = Source::new::<ClassifyRuleParams>("classify_rule", FILES, THREADS, 0);
    let source = Rules::configure(Some(problem.0), source).with_pdl(specs.has_pdl());
    let sources = vec![source.clone()];
    Candidate::on_gpu(PORTABLE.into(), Rank::PORTABLE, sources, move |gpu| Ok(Launcher(gpu.function(&source)?)))
}

struct Launcher(Function);

impl Kernel<Classify> for Launcher {
    unsafe fn run(&self, run: &Run, call: &ClassifyCall, results: &[View; 2]) -> Result<()> {
        let blocks = call.shape.iter().product();
        if blocks == 0 {
            return Ok(());
        }
        let [open, full] = results.map(|view| view.as_ptr() as u64);
        let [heads, block_rows, block_columns] = [1, 2, 3].map(|axis| Divisor::new(call.shape[axis]));
        let [queries, keys] = call.lengths.map(|length| length as u32);
        let [rows, columns] = call.block.map(|side| side as u32);
        let captures = DeviceCaptures::of(Some(&call.bound));
        let params =
            ClassifyRuleParams { captures, open, full, heads, block_rows, block_columns, queries, keys, rows, columns };
        // SAFETY: the caller's promise.
        unsafe { self.0.launch(run.stream, blocks, &params) }
    }
}
