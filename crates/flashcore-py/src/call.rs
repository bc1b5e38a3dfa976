//! An attention call, as `_call.py` packs it.

use flashcore_api::{Alignment, Attention, AttentionInputs, Layout, View};
use pyo3::conversion::FromPyObjectOwned;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;

use crate::tensors::{Site, Tensor};

pub struct Call<'a> {
    pub site: Site,
    pub attention: Attention,
    pub inputs: AttentionInputs<'a>,
}

impl<'a> Call<'a> {
    /// Reads the fields in their order.
    pub fn read(threads: usize, fields: &'a [Bound<PyAny>]) -> PyResult<Self> {
        let mut fields = Fields(fields.iter());
        let q = fields.next("q")?;
        let site = Site::of("q", q, threads, &[])?;
        let q = site.read("q", q)?;
        let k = site.read("k", fields.next("k")?)?;
        let v = site.read("v", fields.next("v")?)?;
        let mut call = Self { site, attention: Attention::new(), inputs: AttentionInputs::new(q, k, v) };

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
        fields.next("dropout")?;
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
        Ok(call)
    }

    /// Adds the next field to the inputs, unless it is `None`.
    fn add(
        &mut self,
        fields: &mut Fields<'a, '_>,
        name: &'static str,
        set: impl FnOnce(AttentionInputs<'a>, View<'a>) -> AttentionInputs<'a>,
    ) -> PyResult<()> {
        let tensor = fields.next(name)?;
        if !tensor.is_none() {
            self.inputs = set(self.inputs, self.site.read(name, tensor)?);
        }
        Ok(())
    }
}

struct Fields<'a, 'py>(std::slice::Iter<'a, Bound<'py, PyAny>>);

impl<'a, 'py> Fields<'a, 'py> {
    fn next(&mut self, name: &str) -> PyResult<Tensor<'a, 'py>> {
        self.0.next().ok_or_else(|| PyTypeError::new_err(format!("{name}: missing from the call")))
    }

    fn value<T: FromPyObjectOwned<'py>>(&mut self, name: &str) -> PyResult<T> {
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
