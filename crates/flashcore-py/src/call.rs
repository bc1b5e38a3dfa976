//! An attention call, as `_call.py` packs it.

use std::sync::Arc;

use flashcore_api::rules::Captures;
use flashcore_api::{Alignment, Attention, AttentionInputs, Input, InputKind, Layout, View};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString, PyTuple};

use crate::error::bad_argument;
use crate::fields::Fields;
use crate::rules::Built;
use crate::tensors::Site;

type Object<'py> = Bound<'py, PyAny>;

/// The places of two fields in `Call`. Its options follow them.
const INPUTS: usize = 4;
const CAPTURES: usize = 5;

/// Each optional input's name, its axes, and whether it has a gradient.
#[pyfunction]
pub fn attention_inputs() -> Vec<(&'static str, &'static str, bool)> {
    Input::ALL.iter().map(|input| (input.name(), input.axes(), input.kind() == InputKind::Differentiable)).collect()
}

/// The Python objects of a call. They keep its tensors alive while other threads run.
pub struct Objects<'py> {
    fields: Vec<Object<'py>>,
    inputs: Vec<(Input, Object<'py>)>,
    captures: Vec<Object<'py>>,
}

impl<'py> Objects<'py> {
    pub fn of(call: &Bound<'py, PyTuple>) -> PyResult<Self> {
        let mut inputs = Vec::new();
        for (name, tensor) in call.get_item(INPUTS)?.cast::<PyDict>()? {
            if !tensor.is_none() {
                let name = name.cast::<PyString>()?.to_cow()?;
                let unknown = || bad_argument::<PyTypeError>(&name, "attention has no such input");
                inputs.push((Input::named(&name).ok_or_else(unknown)?, tensor));
            }
        }
        let captures = Vec::from_iter(call.get_item(CAPTURES)?.cast::<PyTuple>()?);
        Ok(Self { fields: Vec::from_iter(call), inputs, captures })
    }

    /// Whether K and V have no scales, or the very same tensor.
    fn share_a_scale(&self) -> bool {
        let find = |wanted| self.inputs.iter().find(|(input, _)| *input == wanted).map(|(_, tensor)| tensor.as_ptr());
        find(Input::KScale) == find(Input::VScale)
    }
}

pub struct Call<'a> {
    pub site: Site,
    pub attention: Attention,
    pub inputs: AttentionInputs<'a>,
}

/// The rules that a [`Call`] points to, and what they capture.
pub type HeldRules<'a> = Option<(Arc<Built>, Captures<'a>)>;

#[derive(PartialEq)]
pub enum Pass {
    Forward,
    Backward,
}

/// The columns of `v`, if those are the first of `k`, as in MLA. The kernels then read each key once.
fn latent_columns(k: &View, v: &View) -> Option<usize> {
    if k.as_ptr() != v.as_ptr() || k.dtype() != v.dtype() || k.strides() != v.strides() {
        return None;
    }
    let (&key_columns, keys) = k.shape().split_last()?;
    let (&value_columns, values) = v.shape().split_last()?;
    (keys == values && (1..key_columns).contains(&value_columns)).then_some(value_columns)
}

/// Reads the options from `heads_first` to `kernel_name`, and gives the probability of dropout too.
fn read_options(fields: &mut Fields) -> PyResult<(Attention, f32)> {
    let layout = if fields.value("heads_first")? { Layout::Bhsd } else { Layout::Bshd };
    let mut attention = Attention::new().layout(layout);
    if let Some(is_bottom_right) = fields.value("align")? {
        attention = attention.align(if is_bottom_right { Alignment::BottomRight } else { Alignment::TopLeft });
    }
    if let Some(scale) = fields.value("scale")? {
        attention = attention.scale(scale);
    }
    // A negative side is unbounded.
    let before = fields.value::<i64>("window")?.try_into().ok();
    let after = fields.value::<i64>("window")?.try_into().ok();
    attention = attention.window(before, after).softcap(fields.value("softcap")?);
    let dropout = fields.value("dropout")?;
    if fields.value("batch_invariant")? {
        attention = attention.batch_invariant();
    }
    if fields.value("share_prefixes")? {
        attention = attention.share_prefixes();
    }
    if let Some(name) = fields.value::<Option<String>>("kernel")? {
        attention = attention.kernel(name);
    }
    Ok((attention.dropout(dropout), dropout))
}

impl<'a> Call<'a> {
    /// Any rules are kept in `held`.
    pub fn read(threads: usize, objects: &'a Objects, held: &'a mut HeldRules<'a>, pass: Pass) -> PyResult<Self> {
        let mut fields = Fields::new(&objects.fields);
        let q = fields.next("q")?;
        let site = Site::of("q", q, threads, &[])?;
        let q = site.read("q", q)?;
        let k = site.read("k", fields.next("k")?)?;
        let v = site.read("v", fields.next("v")?)?;
        let mask = fields.view(&site, "mask")?;
        let mut fields = Fields::new(&objects.fields[CAPTURES + 1..]);
        let (mut attention, dropout) = read_options(&mut fields)?;

        let is_inference = pass == Pass::Forward && dropout == 0.0;
        let latent = latent_columns(&k, &v).filter(|_| is_inference && objects.share_a_scale());
        let mut inputs = match latent {
            Some(columns) => AttentionInputs::latent(q, k, columns),
            None => AttentionInputs::new(q, k, v),
        };
        if let Some(mask) = mask {
            inputs.set(Input::Mask, mask);
        }
        for (input, tensor) in &objects.inputs {
            if latent.is_none() || *input != Input::VScale {
                inputs.set(*input, site.read(input.name(), tensor)?);
            }
        }
        if let Some(shape) = fields.value("block_size")? {
            inputs.set_block_shape(shape);
        }
        if let Some(lengths) = fields.value("block_mask_lengths")? {
            inputs = inputs.block_mask_lengths(lengths);
        }

        let text: String = fields.value("rules")?;
        if !text.is_empty() {
            let scalars = fields.value::<Option<Vec<f64>>>("rule_scalars")?.unwrap_or_default();
            let built = Built::of(&text, inputs.index_bound(), &scalars)?;
            let captures = built.captures(&site, &objects.captures, &scalars)?;
            let (built, captures) = held.insert((built, captures));
            inputs = inputs.captures(captures);
            // SAFETY: `held` outlives the call, and no caller keeps `attention` past it.
            attention = attention.rules(unsafe { built.rules() });
        }
        Ok(Self { site, attention, inputs })
    }
}
