//! What only the CPU has a kernel for: a merge of many parts at once, and the backward pass.

use flashcore_runtime::check::{expect_cpu, expect_dtype, invalid};
use flashcore_runtime::{Device, Mistake, Result, View, ViewMut};

use super::call::{FIRST, MERGED, SECOND, expect_like};
use super::cpu;
use crate::problem::Results;

const STACK: [&str; 2] = ["out_partial", "lse_partial"];

/// The `(out, lse)` of attention over each of some sets of keys, or their gradients.
pub enum Parts<V> {
    /// Two of them.
    Pair([(V, V); 2]),
    /// Any number of them, along one more axis before the others.
    Stack((V, V)),
}

impl<'a> Parts<ViewMut<'a>> {
    fn into_views(self) -> Parts<View<'a>> {
        let views = |(out, lse): (ViewMut<'a>, ViewMut<'a>)| (out.into_view(), lse.into_view());
        match self {
            Self::Pair(pair) => Parts::Pair(pair.map(views)),
            Self::Stack(stack) => Parts::Stack(views(stack)),
        }
    }
}

impl<'a> Parts<View<'a>> {
    /// Each must have the shape of the `out` that they merge into.
    fn checked(self, shape: &[usize], device: &Device) -> Result<Vec<Results<'a>>> {
        let (out, lse) = match self {
            Self::Pair([first, second]) => {
                expect_dtype(SECOND[0], &second.0, first.0.dtype())?;
                return Ok(vec![
                    expect_like(shape, FIRST, first, device)?,
                    expect_like(shape, SECOND, second, device)?,
                ]);
            }
            Self::Stack(stack) => stack,
        };
        let Some(&count) = out.shape().first().filter(|&count| lse.shape().first() == Some(count)) else {
            let got = format!("shape {:?} beside {:?}", lse.shape(), out.shape());
            return Err(invalid(Mistake::Shape, STACK[1], "as many splits as out_partial has", got));
        };
        let split = |view: View<'a>, index: usize| {
            view.narrow(0, index..index + 1)?.with_strides(&view.shape()[1..], &view.strides()[1..])
        };
        (0..count).map(|index| expect_like(shape, STACK, (split(out, index)?, split(lse, index)?), device)).collect()
    }

    /// Merges them on the CPU. The result may have another type.
    pub fn merge(self, device: &Device, (out, lse): (ViewMut, ViewMut)) -> Result<()> {
        let cpu = expect_cpu(device)?;
        let out = out.into_view();
        let parts = self.checked(out.shape(), device)?;
        let merged = expect_like(out.shape(), MERGED, (out, lse.into_view()), device)?;
        // SAFETY: all were checked to be on the CPU and of one shape, and the result is borrowed for writing.
        unsafe { cpu::merge(cpu, cpu.isas()[0], &parts, &merged, None) };
        Ok(())
    }

    /// Finds their gradients on the CPU, from those of their merge.
    pub fn backward(self, device: &Device, upstream: (View, View), gradients: Parts<ViewMut>) -> Result<()> {
        let cpu = expect_cpu(device)?;
        let shape = upstream.0.shape();
        let parts = self.checked(shape, device)?;
        let gradients = gradients.into_views().checked(shape, device)?;
        if gradients.len() != parts.len() {
            return Err(invalid(Mistake::Shape, "gradients", format!("{} parts", parts.len()), gradients.len()));
        }
        let upstream = expect_like(shape, ["d_out", "d_lse"], upstream, device)?;
        // SAFETY: all were checked to be on the CPU and of one shape, and the gradients are borrowed for writing.
        unsafe { cpu::merge(cpu, cpu.isas()[0], &parts, &upstream, Some(&gradients)) };
        Ok(())
    }
}
