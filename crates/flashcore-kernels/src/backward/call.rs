//! Validates a backward call once, and puts its tensors in the one axis order that kernels see.

use flashcore_runtime::check::{expect_device, expect_dtype, expect_shape, invalid, padded};
use flashcore_runtime::{DType, Device, Mistake, Result, View, ViewMut};

use super::inputs::{BackwardInputs, GradientsMut};
use super::problem::Backward;
use crate::problem::{Call, MaskType, Options, Problem, access, canonical};

/// Validated inputs. Every view is `[batch, head, row, column]`; `lse` and `d_lse` have one column.
pub struct BackwardCall<'a> {
    /// The problem that it poses.
    pub problem: Backward,
    pub(crate) forward: Call<'a>,
    pub(crate) out: View<'a>,
    pub(crate) lse: View<'a>,
    pub(crate) d_out: View<'a>,
    pub(crate) d_lse: Option<View<'a>>,
    /// The tensors that have gradients, as the caller shaped them: `q`, `k`, `v`, the mask and the sinks.
    given: [Option<View<'a>>; 5],
}

/// The writable outputs of a [`BackwardCall`], with four axes each. `d_sinks` has its heads along the second.
#[derive(Clone, Copy)]
pub struct GradientViews<'a> {
    pub(crate) d_q: View<'a>,
    pub(crate) d_k: View<'a>,
    pub(crate) d_v: View<'a>,
    pub(crate) d_mask: Option<View<'a>>,
    pub(crate) d_sinks: Option<View<'a>>,
}

impl<'a> BackwardCall<'a> {
    /// Checks all that can be checked without reading a tensor.
    pub fn new(device: &Device, options: &Options, inputs: &BackwardInputs<'a>) -> Result<Self> {
        let forward = Call::new(device, options, &inputs.forward)?;
        expect_differentiable(&forward.problem, inputs.mask_gradient)?;
        let d_out = forward.like_out("d_out", inputs.d_out, device)?;
        let access = forward.problem.access.min(access(&d_out));
        let given = &inputs.forward;
        Ok(Self {
            problem: Backward {
                forward: Problem { access, ..forward.problem },
                key_rows: forward.batch.k.shape()[2],
                mask_gradient: inputs.mask_gradient,
            },
            out: forward.like_out("out", inputs.out, device)?,
            lse: forward.like_lse("lse", inputs.lse, device)?,
            d_out,
            d_lse: inputs.d_lse.map(|d_lse| forward.like_lse("d_lse", d_lse, device)).transpose()?,
            given: [
                Some(given.q),
                Some(given.k),
                Some(given.v),
                given.mask.filter(|_| inputs.mask_gradient),
                given.sinks,
            ],
            forward,
        })
    }

    /// The type and shape of `d_q`, `d_k`, `d_v`, and if the call has them, of `d_mask` and `d_sinks`.
    pub fn gradient_forms(&self) -> [Option<(DType, &[usize])>; 5] {
        let types = [self.forward.dtype(), self.forward.dtype(), self.forward.dtype(), DType::F32, DType::F32];
        std::array::from_fn(|at| Some((types[at], self.given[at].as_ref()?.shape())))
    }

    /// Gives each of the call's gradients the next of `items`, in the order of [`Self::gradient_forms`].
    pub fn sort_gradients<T>(&self, mut items: impl Iterator<Item = T>) -> [Option<T>; 5] {
        self.given.map(|given| given.and_then(|_| items.next()))
    }

    /// Checks the outputs, which stay borrowed as long as the result.
    pub fn gradients<'b>(&self, device: &Device, gradients: GradientsMut<'b>) -> Result<GradientViews<'b>> {
        let GradientsMut { d_q, d_k, d_v, d_mask, d_sinks } = gradients;
        if self.problem.mask_gradient && d_mask.is_none() {
            return Err(invalid(Mistake::Value, "d_mask", "a tensor, as the inputs ask for it", "none"));
        }
        let views = [Some(d_q), Some(d_k), Some(d_v), d_mask, d_sinks].map(|view| view.map(ViewMut::into_view));
        let names = ["d_q", "d_k", "d_v", "d_mask", "d_sinks"];
        for ((name, view), form) in names.into_iter().zip(&views).zip(self.gradient_forms()) {
            let Some(view) = view else { continue };
            let Some((dtype, shape)) = form else {
                return Err(invalid(Mistake::Value, name, "none, as the inputs have no such gradient", "a tensor"));
            };
            expect_device(name, view, device)?;
            expect_dtype(name, view, dtype)?;
            expect_shape(name, view, shape)?;
        }
        self.arrange(views)
    }

    /// Gives four axes to views of the shapes and in the order of [`Self::gradient_forms`].
    pub(super) fn arrange<'b>(&self, views: [Option<View<'b>>; 5]) -> Result<GradientViews<'b>> {
        let [Some(d_q), Some(d_k), Some(d_v), d_mask, d_sinks] = views else {
            return Err(invalid(Mistake::Value, "gradients", "those of q, k and v", "fewer"));
        };
        let storage = &self.forward.problem.storage;
        let with_four_axes = |view: View<'b>| view.with_strides(&padded(view.shape(), 1), &padded(view.strides(), 0));
        let along_heads =
            |view: View<'b>| view.with_strides(&[1, view.shape()[0], 1, 1], &[0, view.strides()[0], 0, 0]);
        Ok(GradientViews {
            d_q: canonical("d_q", d_q, storage.layout, storage.packed_queries)?,
            d_k: canonical("d_k", d_k, storage.layout, storage.packed_keys)?,
            d_v: canonical("d_v", d_v, storage.layout, storage.packed_keys)?,
            d_mask: d_mask.map(with_four_axes).transpose()?,
            d_sinks: d_sinks.map(along_heads).transpose()?,
        })
    }
}

fn expect_differentiable(problem: &Problem, mask_gradient: bool) -> Result<()> {
    problem.expect_trainable("a backward pass")?;
    if problem.storage.page_size.is_some() {
        return Err(invalid(Mistake::Value, "page_table", "none in the backward pass", "a paged cache"));
    }
    if problem.query_heads == 0 {
        return Err(invalid(Mistake::Shape, "q", "at least one head in the backward pass", 0));
    }
    match problem.scoring.mask {
        None if mask_gradient => Err(invalid(Mistake::Value, "mask", "one, as its gradient is asked for", "none")),
        Some(MaskType::Boolean) if mask_gradient => {
            Err(invalid(Mistake::DType, "mask", "a float type, as its gradient is asked for", DType::Bool))
        }
        _ => Ok(()),
    }
}
