//! An attention call, as `_call.py` packs it.

use std::sync::Arc;

use flashcore_api::rules::Captures;
use flashcore_api::{Alignment, Attention, AttentionInputs, Layout, View};
use pyo3::conversion::FromPyObjectOwned;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::rules::Built;
use crate::tensors::{Site, Tensor};

/// The fields for captured tensors.
const TABLES: usize = 8;

pub struct Call<'a> {
    pub site: Site,
    pub attention: Attention,
    pub inputs: AttentionInputs<'a>,
}

/// The rules that a [`Call`] points to, and what they capture.
pub type Ruled<'a> = Option<(Arc<Built>, Captures<'a>)>;

#[derive(PartialEq)]
pub enum Pass {
    Forward,
    Backward,
}

/// Whether `v` is the first columns of `k`, with the same scale. The kernels then read each key once.
fn is_latent(packed: &Bound<PyTuple>, k: &View, v: &View) -> PyResult<bool> {
    if k.as_ptr() != v.as_ptr() || k.dtype() != v.dtype() || k.strides() != v.strides() {
        return Ok(false);
    }
    let (Some((key_columns, keys)), Some((value_columns, values))) = (k.shape().split_last(), v.shape().split_last())
    else {
        return Ok(false);
    };
    let is_part = keys == values && (1..*key_columns).contains(value_columns);
    Ok(is_part
        && packed.getattr("k_scale")?.is(packed.getattr("v_scale")?)
        && !packed.getattr("dropout")?.is_truthy()?)
}

impl<'a> Call<'a> {
    /// Reads `fields`, which are those of `packed`, in their order. Any rules are kept in `ruled`.
    pub fn read(
        threads: usize,
        packed: &Bound<PyTuple>,
        fields: &'a [Bound<PyAny>],
        ruled: &'a mut Ruled<'a>,
        pass: Pass,
    ) -> PyResult<Self> {
        let mut fields = Fields::new(fields);
        let q = fields.next("q")?;
        let site = Site::of("q", q, threads, &[])?;
        let q = site.read("q", q)?;
        let k = site.read("k", fields.next("k")?)?;
        let v = site.read("v", fields.next("v")?)?;
        let is_latent = pass == Pass::Forward && is_latent(packed, &k, &v)?;
        let inputs = match v.shape().last() {
            Some(&columns) if is_latent => AttentionInputs::latent(q, k, columns),
            _ => AttentionInputs::new(q, k, v),
        };
        let mut call = Self { site, attention: Attention::new(), inputs };

        let layout = if fields.value("heads_first")? { Layout::Bhsd } else { Layout::Bshd };
        let alignment = if fields.value("bottom_right")? { Alignment::BottomRight } else { Alignment::TopLeft };
        call.attention = call.attention.layout(layout).align(alignment);
        if let Some(scale) = fields.value("scale")? {
            call.attention = call.attention.scale(scale);
        }
        call.attention = call.attention.window(fields.window_side()?, fields.window_side()?);
        call.add(&mut fields, "mask", AttentionInputs::mask)?;
        call.attention = call.attention.softcap(fields.value("softcap")?);
        call.add(&mut fields, "alibi_slopes", AttentionInputs::alibi_slopes)?;
        call.add(&mut fields, "sinks", AttentionInputs::sinks)?;
        call.add(&mut fields, "kv_lens", AttentionInputs::kv_lens)?;
        call.add(&mut fields, "cu_seqlens_q", AttentionInputs::cu_seqlens_q)?;
        call.add(&mut fields, "cu_seqlens_k", AttentionInputs::cu_seqlens_k)?;
        call.add(&mut fields, "page_table", AttentionInputs::page_table)?;
        fields.next("spelling")?;
        call.attention = call.attention.dropout(fields.value("dropout")?);
        call.add(&mut fields, "q_lens", AttentionInputs::q_lens)?;
        call.add(&mut fields, "kv_starts", AttentionInputs::kv_starts)?;
        let block = [fields.value("block_size")?, fields.value("block_size")?];
        call.add(&mut fields, "block_mask", |inputs, mask| inputs.block_mask(mask, block))?;
        if fields.value("batch_invariant")? {
            call.attention = call.attention.batch_invariant();
        }
        if let Some(name) = fields.value::<Option<String>>("kernel")? {
            call.attention = call.attention.kernel(name);
        }
        call.add(&mut fields, "dropout_seed", AttentionInputs::dropout_seed)?;
        call.add(&mut fields, "q_scale", AttentionInputs::q_scale)?;
        call.add(&mut fields, "k_scale", AttentionInputs::k_scale)?;
        call.add(&mut fields, "v_scale", |inputs, scale| if is_latent { inputs } else { inputs.v_scale(scale) })?;
        call.add(&mut fields, "key_indices", AttentionInputs::key_indices)?;
        call.add(&mut fields, "draft_mask", AttentionInputs::draft_mask)?;
        if fields.value("share_prefixes")? {
            call.attention = call.attention.share_prefixes();
        }
        call.add(&mut fields, "full_blocks", AttentionInputs::full_blocks)?;
        let text: String = fields.value("rules")?;
        let scalars = fields.value::<Option<Vec<f64>>>("rule_scalars")?.unwrap_or_default();
        let tables = fields.several("tables", TABLES)?;
        if !text.is_empty() {
            let built = Built::of(&text, call.inputs.index_bound(), &scalars)?;
            let captures = built.captures(&call.site, tables, &scalars)?;
            let (built, captures) = ruled.insert((built, captures));
            call.inputs = call.inputs.captures(captures);
            // SAFETY: `ruled` outlives the call, and no caller keeps `attention` past it.
            call.attention = call.attention.rules(unsafe { built.rules() });
        }
        if let Some(lengths) = fields.value("block_mask_lengths")? {
            call.inputs = call.inputs.block_mask_lengths(lengths);
        }
        Ok(call)
    }

    /// Adds the next field to the inputs, unless it is `None`.
    fn add(
        &mut self,
        fields: &mut Fields<'a, '_>,
        name: &'static str,
        set: impl FnOnce(AttentionInputs<'a>, View<'a>) -> AttentionInputs<'a>,
    ) -> PyResult<()> {
        if let Some(view) = fields.view(&self.site, name)? {
            self.inputs = set(self.inputs, view);
        }
        Ok(())
    }
}

/// The fields of a named tuple that are still to be read.
pub struct Fields<'a, 'py>(std::slice::Iter<'a, Bound<'py, PyAny>>);

impl<'a, 'py> Fields<'a, 'py> {
    pub fn new(fields: &'a [Bound<'py, PyAny>]) -> Self {
        Self(fields.iter())
    }

    pub fn next(&mut self, name: &str) -> PyResult<Tensor<'a, 'py>> {
        self.0.next().ok_or_else(|| PyTypeError::new_err(format!("{name}: missing from the call")))
    }

    fn several(&mut self, name: &str, count: usize) -> PyResult<&'a [Bound<'py, PyAny>]> {
        let rest = self.0.as_slice();
        for _ in 0..count {
            self.next(name)?;
        }
        Ok(&rest[..count])
    }

    /// The next field, unless it is `None`.
    pub fn view(&mut self, site: &Site, name: &'static str) -> PyResult<Option<View<'a>>> {
        let tensor = self.next(name)?;
        if tensor.is_none() { Ok(None) } else { site.read(name, tensor).map(Some) }
    }

    pub fn value<T: FromPyObjectOwned<'py>>(&mut self, name: &str) -> PyResult<T> {
        let field = self.next(name)?;
        field.extract::<T>().map_err(|cause| {
            let cause: PyErr = cause.into();
            PyTypeError::new_err(format!("{name}: {}", cause.value(field.py())))
        })
    }

    /// A negative one is unbounded.
    fn window_side(&mut self) -> PyResult<Option<usize>> {
        Ok(self.value::<i64>("window")?.try_into().ok())
    }
}
