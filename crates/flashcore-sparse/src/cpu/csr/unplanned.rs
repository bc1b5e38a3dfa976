//! Products of [`Entries`] on the CPU. They need no plan, since one kernel serves them.

use flashcore_runtime::check::invalid;
use flashcore_runtime::cpu::Cpu;
use flashcore_runtime::{Backend, Device, Mistake, Result, View, ViewMut};

use super::sparse::Csr;
use super::{sddmm, spgemm, spmm};
use crate::call::Call;
use crate::cpu::method::{CACHE_FLOATS, Method, Settings};
use crate::cpu::work::{Threads, Work};
use crate::entries::{Entries, Groups};
use crate::operand::{BsrView, MatmulInputs};
use crate::options::{Activation, Options};
use crate::pattern::Pattern;

/// A matrix of single values, or its transpose.
#[derive(Clone, Copy)]
pub struct EntriesView<'a> {
    /// Their places.
    pub entries: Entries<'a>,
    /// `[entries, 1, 1]`, or a batch of that.
    pub values: View<'a>,
    /// Whether the factor is the transpose.
    pub transposed: bool,
    /// Where to keep the entries if they have to be sorted.
    pub groups: Option<&'a Groups>,
}

impl<'a> EntriesView<'a> {
    /// A pattern that has only its shape, which is all that a call's checks read.
    fn outline(&self, cpu: &Cpu) -> Result<Pattern> {
        self.entries.check_outline(cpu)?;
        BsrView::expect_values(&self.values, [self.entries.columns.len(), 1, 1])?;
        Ok(Pattern::trusted(self.entries.shape, [1, 1], Vec::new(), Vec::new()))
    }

    fn as_factor(&self, outline: &'a Pattern) -> BsrView<'a> {
        BsrView { pattern: outline, values: self.values, scales: None, transposed: self.transposed }
    }

    /// Runs `job` on the factor's rows, or with an `axis` of 1 on its columns.
    fn along(&self, cpu: &Cpu, axis: usize, job: impl FnOnce(Csr) -> Result<()>) -> Result<()> {
        let axis = axis ^ usize::from(self.transposed);
        if axis == 0 && self.entries.is_compressed {
            return job(Csr { starts: self.entries.rows, places: self.entries.columns, numbers: None });
        }
        let grouped = self.groups.unwrap_or(&Groups::default()).along(cpu, &self.entries, axis)?;
        job(Csr::from(&*grouped))
    }
}

fn cpu_of(device: &Device) -> Result<(&Cpu, Settings)> {
    match Backend::of(device) {
        Backend::Cpu(cpu) => {
            Ok((cpu, Settings { isa: cpu.isas()[0], method: Method::Csr, cache_floats: CACHE_FLOATS }))
        }
        Backend::Cuda(_) => Err(invalid(Mistake::Device, "device", "the CPU, where the indices are", device)),
    }
}

fn options_for(out: &ViewMut, activation: Activation) -> Options {
    Options { activation, out_dtype: out.as_view().dtype(), ..Options::default() }
}

/// Fills `out` with the activation of `sparse · dense + bias`, or unless `sparse_first` of `dense · sparse + bias`.
pub fn multiply_entries(
    device: &Device,
    (sparse, dense, sparse_first): (EntriesView, View, bool),
    (bias, activation): (Option<View>, Activation),
    out: ViewMut,
) -> Result<()> {
    let (cpu, settings) = cpu_of(device)?;
    let outline = sparse.outline(cpu)?;
    let factor = sparse.as_factor(&outline);
    let mut inputs = if sparse_first { MatmulInputs::new(factor, dense) } else { MatmulInputs::new(dense, factor) };
    if let Some(bias) = bias {
        inputs = inputs.bias(bias);
    }
    let call = Call::new(device, &options_for(&out, activation), &inputs)?;
    let work = Work::unscheduled(call.with_output(device, out)?.oriented(!sparse_first)?);
    if work.operands.out.is_empty() {
        return sparse.entries.check_places(cpu);
    }
    sparse.along(cpu, usize::from(!sparse_first), |csr| {
        // SAFETY: the operands were checked against the CPU, and the values against the entries.
        unsafe { spmm::multiply(settings, &work, Threads(Some(cpu)), csr) }
    })
}

/// Fills `out` with `a · b`.
pub fn multiply_entry_pair(device: &Device, a: EntriesView, b: EntriesView, out: ViewMut) -> Result<()> {
    let (cpu, settings) = cpu_of(device)?;
    let outlines = [a.outline(cpu)?, b.outline(cpu)?];
    a.entries.check_places(cpu)?;
    b.entries.check_places(cpu)?;
    let inputs = MatmulInputs::new(a.as_factor(&outlines[0]), b.as_factor(&outlines[1]));
    let call = Call::new(device, &options_for(&out, Activation::Identity), &inputs)?;
    let work = Work::unscheduled(call.with_output(device, out)?);
    a.along(cpu, 0, |left| {
        b.along(cpu, 0, |right| {
            // SAFETY: the operands were checked against the CPU, and the values and places against the entries.
            unsafe { spgemm::multiply(settings.isa, &work, Threads(Some(cpu)), [left, right]) };
            Ok(())
        })
    })
}

/// Fills `out`, which is `[entries, 1, 1]` or a batch of that, with `a · b` at each of `entries`.
pub fn sample_entries(device: &Device, entries: &Entries, [a, b]: [View; 2], out: ViewMut) -> Result<()> {
    let (cpu, settings) = cpu_of(device)?;
    entries.check_outline(cpu)?;
    let outline = Pattern::trusted(entries.shape, [1, 1], Vec::new(), Vec::new());
    let inputs = MatmulInputs::new(a, b).sampled_at(&outline);
    let mut call = Call::new(device, &options_for(&out, Activation::Identity), &inputs)?;
    // The outline has no blocks to count.
    call.output.0[1] = Some(entries.columns.len());
    let work = Work::unscheduled(call.with_output(device, out)?);
    if work.operands.out.is_empty() {
        return entries.check_places(cpu);
    }
    // SAFETY: the operands were checked against the CPU and the entries.
    unsafe { sddmm::sample(settings, &work, Threads(Some(cpu)), entries) }
}
