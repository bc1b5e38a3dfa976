//! Validates a backward call once, and puts its tensors in the one axis order that kernels see.

use flashcore_runtime::check::{expect_device, expect_dtype, expect_shape, invalid, padded};
use flashcore_runtime::{DType, Device, Float, Mistake, Result, View, ViewMut};

use super::inputs::{BackwardInputs, GradientsMut};
use super::problem::Backward;
use crate::expression::MAX_TABLES;
use crate::problem::{AttentionInputs, Call, MaskType, Options, Problem, access, canonical, expect_contiguous};

/// The gradients in their order. Those of the captured tables follow.
const NAMES: [&str; 5] = ["d_q", "d_k", "d_v", "d_mask", "d_sinks"];
pub(super) const FIRST_TABLE: usize = NAMES.len();
pub(super) const GRADIENTS: usize = FIRST_TABLE + MAX_TABLES;

/// Validated inputs. Every view is `[batch, head, row, column]`; `lse` and `d_lse` have one column.
pub struct BackwardCall<'a> {
    /// The problem that it poses.
    pub problem: Backward,
    pub(crate) forward: Call<'a>,
    pub(crate) out: View<'a>,
    pub(crate) lse: View<'a>,
    pub(crate) d_out: View<'a>,
    pub(crate) d_lse: Option<View<'a>>,
    /// The tensors that have gradients, as the caller shaped them: `q`, `k`, `v`, the mask, the sinks and the tables.
    given: [Option<View<'a>>; GRADIENTS],
}

/// The writable outputs of a [`BackwardCall`], with four axes each. `d_sinks` has its heads along the second.
#[derive(Clone, Copy)]
pub struct GradientViews<'a> {
    pub(crate) d_q: View<'a>,
    pub(crate) d_k: View<'a>,
    pub(crate) d_v: View<'a>,
    pub(crate) d_mask: Option<View<'a>>,
    pub(crate) d_sinks: Option<View<'a>>,
    /// These are contiguous, and keep their own axes.
    pub(crate) d_tables: [Option<View<'a>>; MAX_TABLES],
}

impl<'a> BackwardCall<'a> {
    /// Checks all that can be checked without reading a tensor.
    pub fn new(device: &Device, options: &Options, inputs: &BackwardInputs<'a>) -> Result<Self> {
        let forward = Call::new(device, options, &inputs.forward)?;
        expect_differentiable(&forward.problem, inputs.mask_gradient)?;
        let d_out = forward.like_out("d_out", inputs.d_out, device)?;
        let access = forward.problem.access.min(access(&d_out));
        let AttentionInputs { q, k, v, mask, sinks, .. } = inputs.forward;
        let mut given = [None; GRADIENTS];
        given[..FIRST_TABLE].copy_from_slice(&[
            Some(q),
            Some(k),
            Some(v),
            mask.filter(|_| inputs.mask_gradient),
            sinks,
        ]);
        for table in (0..=MAX_TABLES).filter(|&table| inputs.table_gradients[table]) {
            let view =
                forward.rules.and_then(|rules| rules.table(table)).filter(|view| Float::of(view.dtype()).is_some());
            let mistake =
                || invalid(Mistake::Value, "table_gradient", "one of the captured tables of floats", "another");
            let view = *view.ok_or_else(mistake)?;
            given[FIRST_TABLE + table] = Some(view);
        }
        let tables = &given[FIRST_TABLE..];
        Ok(Self {
            problem: Backward {
                forward: Problem { access, ..forward.problem },
                key_rows: forward.batch.k.shape()[2],
                mask_gradient: inputs.mask_gradient,
                table_gradients: std::array::from_fn(|table| tables[table].is_some()),
                table_elements: tables.iter().flatten().map(|view| view.shape().iter().product::<usize>()).sum(),
            },
            out: forward.like_out("out", inputs.out, device)?,
            lse: forward.like_lse("lse", inputs.lse, device)?,
            d_out,
            d_lse: inputs.d_lse.map(|d_lse| forward.like_lse("d_lse", d_lse, device)).transpose()?,
            given,
            forward,
        })
    }

    /// The type and shape of `d_q`, `d_k`, `d_v`, and if the call has them, of `d_mask`, `d_sinks` and the tables'.
    pub fn gradient_forms(&self) -> [Option<(DType, &[usize])>; GRADIENTS] {
        let dtype = |at: usize| if at < 3 { self.forward.dtype() } else { DType::F32 };
        std::array::from_fn(|at| Some((dtype(at), self.given[at].as_ref()?.shape())))
    }

    /// Gives each of the call's gradients the next of `items`, in the order of [`Self::gradient_forms`].
    pub fn sort_gradients<T>(&self, mut items: impl Iterator<Item = T>) -> [Option<T>; GRADIENTS] {
        self.given.map(|given| given.and_then(|_| items.next()))
    }

    /// Checks the outputs, which stay borrowed as long as the result.
    pub fn gradients<'b>(&self, device: &Device, gradients: GradientsMut<'b>) -> Result<GradientViews<'b>> {
        let GradientsMut { d_q, d_k, d_v, d_mask, d_sinks, d_tables: [d_tables @ .., out_of_range] } = gradients;
        if out_of_range.is_some() {
            return Err(invalid(Mistake::Value, "d_table", "one of the captured tables", "another"));
        }
        let mut all = [Some(d_q), Some(d_k), Some(d_v), d_mask, d_sinks].into_iter().chain(d_tables);
        self.sorted_gradients(device, std::array::from_fn(|_| all.next().flatten()))
    }

    /// The same, for outputs in the order of [`Self::gradient_forms`].
    pub fn sorted_gradients<'b>(
        &self,
        device: &Device,
        gradients: [Option<ViewMut<'b>>; GRADIENTS],
    ) -> Result<GradientViews<'b>> {
        let views = gradients.map(|view| view.map(ViewMut::into_view));
        for (at, (view, form)) in views.iter().zip(self.gradient_forms()).enumerate() {
            let name = NAMES.get(at).copied().unwrap_or("d_table");
            let Some(view) = view else {
                if form.is_some() && name != "d_sinks" {
                    return Err(invalid(Mistake::Value, name, "a tensor, as the inputs ask for it", "none"));
                }
                continue;
            };
            let Some((dtype, shape)) = form else {
                return Err(invalid(Mistake::Value, name, "none, as the inputs have no such gradient", "a tensor"));
            };
            if at >= FIRST_TABLE {
                expect_contiguous(name, view)?;
            }
            expect_device(name, view, device)?;
            expect_dtype(name, view, dtype)?;
            expect_shape(name, view, shape)?;
        }
        self.arrange(views)
    }

    /// Gives four axes to views of the shapes and in the order of [`Self::gradient_forms`].
    pub(super) fn arrange<'b>(&self, views: [Option<View<'b>>; GRADIENTS]) -> Result<GradientViews<'b>> {
        let [Some(d_q), Some(d_k), Some(d_v), d_mask, d_sinks, d_tables @ ..] = views else {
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
            d_tables,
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
