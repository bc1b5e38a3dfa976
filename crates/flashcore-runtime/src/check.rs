//! Checks that every operation makes on its arguments.

use crate::cpu::Cpu;
use crate::cuda::note_use;
pub use crate::error::{invalid, try_with_capacity, try_zeroed};
use crate::{Backend, DType, Device, Mistake, Result, View};

/// The shape of `view`, which must have the `N` axes that `axes` names.
#[inline]
pub fn expect_rank<const N: usize>(name: &'static str, view: &View, axes: &str) -> Result<[usize; N]> {
    let wrong = |_| invalid(Mistake::Shape, name, format!("{N} axes {axes}"), format!("shape {:?}", view.shape()));
    view.shape().try_into().map_err(wrong)
}

/// Checks the shape of `view`.
#[inline]
pub fn expect_shape(name: &'static str, view: &View, shape: &[usize]) -> Result<()> {
    if view.shape() == shape {
        return Ok(());
    }
    Err(invalid(Mistake::Shape, name, format!("shape {shape:?}"), format!("{:?}", view.shape())))
}

/// Checks the element type of `view`.
#[inline]
pub fn expect_dtype(name: &'static str, view: &View, dtype: DType) -> Result<()> {
    if view.dtype() == dtype {
        return Ok(());
    }
    Err(invalid(Mistake::DType, name, format!("type {dtype}"), view.dtype()))
}

/// Checks that `view` is memory of `device`. Every view that a kernel is given must pass here, which is also how a
/// [`Graph`](crate::Graph) under capture learns what to keep alive.
#[inline]
pub fn expect_device(name: &'static str, view: &View, device: &Device) -> Result<()> {
    if view.cuda_ordinal() != device.cuda_ordinal() {
        let place =
            |gpu: Option<usize>| gpu.map_or("host memory".into(), |ordinal| format!("memory of cuda:{ordinal}"));
        return Err(invalid(Mistake::Device, name, place(device.cuda_ordinal()), place(view.cuda_ordinal())));
    }
    if let Some(owner) = view.owner() {
        note_use(owner);
    }
    Ok(())
}

/// The cores of `device`, for work that only the CPU has a kernel for.
pub fn expect_cpu(device: &Device) -> Result<&Cpu> {
    match Backend::of(device) {
        Backend::Cpu(cpu) => Ok(cpu),
        Backend::Cuda(_) => Err(invalid(Mistake::Device, "device", "the CPU", device)),
    }
}

/// `values` as the last of four, after copies of `fill`.
#[inline]
pub fn padded(values: &[usize], fill: usize) -> [usize; 4] {
    let mut four = [fill; 4];
    four[4 - values.len()..].copy_from_slice(values);
    four
}

/// Checks that `view` broadcasts to `to`, and gives it four axes, with a stride of zero along each that repeats.
#[inline]
pub fn broadcast<'a>(
    name: &'static str,
    view: View<'a>,
    types: &[DType],
    to: [usize; 4],
    device: &Device,
) -> Result<View<'a>> {
    expect_device(name, &view, device)?;
    if !types.contains(&view.dtype()) {
        let names: Vec<_> = types.iter().map(DType::to_string).collect();
        return Err(invalid(Mistake::DType, name, format!("type {}", names.join(" or ")), view.dtype()));
    }
    let shape = padded(view.shape(), 1);
    let mut strides = padded(view.strides(), 0);
    for axis in 0..4 {
        if shape[axis] == 1 {
            strides[axis] = 0;
        } else if shape[axis] != to[axis] {
            let expected = format!("a shape that broadcasts to {to:?}");
            return Err(invalid(Mistake::Shape, name, expected, format!("{:?}", view.shape())));
        }
    }
    view.with_strides(&shape, &strides)
}

/// Checks that a run's argument has the property that its plan was made for.
#[inline]
pub fn expect_as_planned<T: PartialEq + std::fmt::Debug>(
    mistake: Mistake,
    argument: &'static str,
    what: &str,
    planned: T,
    got: T,
) -> Result<()> {
    if planned == got {
        return Ok(());
    }
    Err(invalid(mistake, argument, format!("the plan's {what} ({planned:?})"), format!("{got:?}")))
}
