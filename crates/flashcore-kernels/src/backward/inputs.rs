//! The tensors of a backward call, as the caller gives them.

use flashcore_runtime::{View, ViewMut};

use crate::expression::MAX_TABLES;
use crate::problem::AttentionInputs;

/// What the backward pass reads: the inputs of the forward pass, its results, and their gradients.
///
/// `out` and `lse` may also be those of attention over more keys than the inputs hold, as after a merge. The gradients are
/// then those keys' share, which is what ring attention needs.
///
/// ```
/// # use flashcore_kernels::BackwardInputs;
/// # use flashcore_runtime::{DType, Device, Tensor};
/// let device = Device::best()?;
/// let x = Tensor::zeros(&device, DType::BF16, &[1, 8, 128, 64])?;
/// let [q, k, v, out, d_out] = [&x; 5];
/// let lse = Tensor::zeros(&device, DType::F32, &[1, 8, 128])?;
/// let inputs = BackwardInputs::new((q, k, v), out, &lse, d_out);
/// # Ok::<(), flashcore_runtime::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct BackwardInputs<'a> {
    pub(crate) forward: AttentionInputs<'a>,
    pub(crate) out: View<'a>,
    pub(crate) lse: View<'a>,
    pub(crate) d_out: View<'a>,
    pub(crate) d_lse: Option<View<'a>>,
    pub(crate) mask_gradient: bool,
    /// The last stands for every index that is out of range.
    pub(crate) table_gradients: [bool; MAX_TABLES + 1],
}

impl<'a> BackwardInputs<'a> {
    /// `d_out` has the shape and the type of `out`. The inputs have no page table.
    pub fn new(
        inputs: impl Into<AttentionInputs<'a>>,
        out: impl Into<View<'a>>,
        lse: impl Into<View<'a>>,
        d_out: impl Into<View<'a>>,
    ) -> Self {
        Self {
            forward: inputs.into(),
            out: out.into(),
            lse: lse.into(),
            d_out: d_out.into(),
            d_lse: None,
            mask_gradient: false,
            table_gradients: [false; MAX_TABLES + 1],
        }
    }

    /// The gradient of `lse`, of its shape and type, if the loss depends on that too.
    pub fn d_lse(self, d_lse: impl Into<View<'a>>) -> Self {
        Self { d_lse: Some(d_lse.into()), ..self }
    }

    /// Asks for the gradient of a float mask too, which costs about half as much again.
    pub fn mask_gradient(self) -> Self {
        Self { mask_gradient: true, ..self }
    }

    /// The same for one of the float tables that the rules capture, by its number among them.
    pub fn table_gradient(mut self, table: usize) -> Self {
        self.table_gradients[table.min(MAX_TABLES)] = true;
        self
    }
}

/// Where the backward pass writes. Every element is written: what no query sees gets zeros.
///
/// ```
/// # use flashcore_kernels::GradientsMut;
/// # use flashcore_runtime::{DType, Device, Tensor};
/// let device = Device::best()?;
/// let zeros = || Tensor::zeros(&device, DType::BF16, &[1, 8, 128, 64]);
/// let [mut d_q, mut d_k, mut d_v] = [zeros()?, zeros()?, zeros()?];
/// let gradients = GradientsMut::new(&mut d_q, &mut d_k, &mut d_v);
/// # Ok::<(), flashcore_runtime::Error>(())
/// ```
#[derive(Debug)]
#[must_use]
pub struct GradientsMut<'a> {
    pub(crate) d_q: ViewMut<'a>,
    pub(crate) d_k: ViewMut<'a>,
    pub(crate) d_v: ViewMut<'a>,
    pub(crate) d_mask: Option<ViewMut<'a>>,
    pub(crate) d_sinks: Option<ViewMut<'a>>,
    /// The last stands for every index that is out of range.
    pub(crate) d_tables: [Option<ViewMut<'a>>; MAX_TABLES + 1],
}

impl<'a> GradientsMut<'a> {
    /// Each has the shape and the type of its tensor, and any strides.
    pub fn new(d_q: impl Into<ViewMut<'a>>, d_k: impl Into<ViewMut<'a>>, d_v: impl Into<ViewMut<'a>>) -> Self {
        Self {
            d_q: d_q.into(),
            d_k: d_k.into(),
            d_v: d_v.into(),
            d_mask: None,
            d_sinks: None,
            d_tables: Default::default(),
        }
    }

    /// f32, of the mask's shape: it sums over the axes that the mask is broadcast along. The inputs must have asked for
    /// it with [`BackwardInputs::mask_gradient`].
    pub fn d_mask(self, d_mask: impl Into<ViewMut<'a>>) -> Self {
        Self { d_mask: Some(d_mask.into()), ..self }
    }

    /// f32, `[Hq]`, if there are sinks and their gradient is wanted.
    pub fn d_sinks(self, d_sinks: impl Into<ViewMut<'a>>) -> Self {
        Self { d_sinks: Some(d_sinks.into()), ..self }
    }

    /// Contiguous f32, of a captured table's shape. The inputs must have asked for it with
    /// [`BackwardInputs::table_gradient`].
    pub fn d_table(mut self, table: usize, d_table: impl Into<ViewMut<'a>>) -> Self {
        self.d_tables[table.min(MAX_TABLES)] = Some(d_table.into());
        self
    }
}
