//! The plain kernels: the reference's rows, rounded.

use flashcore_runtime::{Candidate, Kernel, Operation, PORTABLE, Rank, Result, Run, View};

use crate::delta::call::{BackwardCall, Call, GradientViews, Outputs};
use crate::delta::host::{Sequences, write_row};
use crate::delta::problem::{Backward, Problem};
use crate::delta::reference;

pub(super) fn candidate<'a, O: Operation>() -> Candidate<'a, O>
where
    Portable: Kernel<O>,
{
    Candidate::on_cpu(PORTABLE.into(), Rank::PORTABLE, |_| Ok(Portable))
}

pub(super) struct Portable;

/// # Safety
/// As for [`write_row`].
unsafe fn write_rounded(view: &View, place: [usize; 3], values: &[f64]) {
    let rounded: Vec<f32> = values.iter().map(|&value| value as f32).collect();
    // SAFETY: the caller's promise.
    unsafe { write_row(view, place, 0, &rounded) }
}

impl Kernel<Problem> for Portable {
    unsafe fn run(&self, run: &Run, call: &Call, outputs: &Outputs) -> Result<()> {
        // SAFETY: this kernel's device is the host, and the outputs are the call's.
        let sequences = unsafe { Sequences::for_run(run.cpu(), call, outputs) }?;
        let sequences = sequences.list();
        let heads = call.problem.value_heads;
        // SAFETY: as above. Checked sequences share no token or slot, so each task has rows of its own.
        run.cpu().for_each(sequences.len() * heads, |task| unsafe {
            let sink = &mut |view: &View, place, values: &[f64]| write_rounded(view, place, values);
            reference::forward(call, outputs, &sequences[task / heads], task % heads, sink);
        });
        Ok(())
    }
}

impl Kernel<Backward> for Portable {
    unsafe fn run(&self, run: &Run, call: &BackwardCall, gradients: &GradientViews) -> Result<()> {
        // SAFETY: this kernel's device is the host, and the gradients are the call's.
        let sequences = unsafe { Sequences::for_backward_run(run.cpu(), &call.forward, gradients) }?;
        let sequences = sequences.list();
        let heads = call.problem.forward.key_heads;
        // SAFETY: as above. Checked sequences share no token, so each task has rows of its own.
        run.cpu().for_each(sequences.len() * heads, |task| unsafe {
            let sink = &mut |view: &View, place, values: &[f64]| write_rounded(view, place, values);
            reference::backward(call, gradients, &sequences[task / heads], task % heads, sink);
        });
        Ok(())
    }
}
