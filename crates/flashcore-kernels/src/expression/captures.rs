//! The tensors and scalars that rules read in one call.

use flashcore_runtime::check::{expect_device, expect_dtype, invalid};
use flashcore_runtime::{DType, Device, Mistake, Result, View, apply, device_struct};

use super::program::{MAX_AXES, MAX_SCALARS, MAX_TABLES, Program, Rules, WORDS, stride_word};

/// An offset into a table, and a place in its gradient, is an i32.
const MAX_ELEMENTS: usize = i32::MAX as usize;

/// What rules capture, each kind in the order that their builder declared it. Changing these compiles nothing.
///
/// ```
/// # use flashcore_kernels::rules::Captures;
/// # use flashcore_runtime::{Device, Tensor};
/// let slopes = Tensor::from_slice(&Device::best()?, &[0.5_f32, 0.25], &[2])?;
/// let captures = Captures::new().table(&slopes).int(256);
/// # Ok::<(), flashcore_runtime::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Captures<'a> {
    tables: [Option<View<'a>>; MAX_TABLES],
    are_long: [bool; MAX_TABLES],
    scalars: [(DType, u32); MAX_SCALARS],
    /// These count all that were given, which may be too many.
    table_count: usize,
    scalar_count: usize,
}

impl Default for Captures<'_> {
    fn default() -> Self {
        Self::new()
    }
}

impl<'a> Captures<'a> {
    /// None.
    pub const fn new() -> Self {
        Self {
            tables: [None; MAX_TABLES],
            are_long: [false; MAX_TABLES],
            scalars: [(DType::I32, 0); MAX_SCALARS],
            table_count: 0,
            scalar_count: 0,
        }
    }

    /// Adds the next tensor. It has any strides, at least one element, and fewer than 2^31.
    pub fn table(mut self, tensor: impl Into<View<'a>>) -> Self {
        if let Some(slot) = self.tables.get_mut(self.table_count) {
            *slot = Some(tensor.into());
        }
        self.table_count += 1;
        self
    }

    /// Adds the next tensor, which is of i64, as the i32 view of its low words.
    ///
    /// # Safety
    /// Each element of the view is the first half of an aligned i64, which stays readable as long as the view.
    #[doc(hidden)]
    pub unsafe fn long_table(mut self, low_words: View<'a>) -> Self {
        if let Some(is_long) = self.are_long.get_mut(self.table_count) {
            *is_long = true;
        }
        self.table(low_words)
    }

    /// Adds the next scalar. A graph keeps the value that it was captured with; use a table for one that changes.
    pub fn int(self, value: i32) -> Self {
        self.scalar(DType::I32, value as u32)
    }

    /// As [`Self::int`].
    pub fn float(self, value: f32) -> Self {
        self.scalar(DType::F32, value.to_bits())
    }

    fn scalar(mut self, dtype: DType, bits: u32) -> Self {
        if let Some(slot) = self.scalars.get_mut(self.scalar_count) {
            *slot = (dtype, bits);
        }
        self.scalar_count += 1;
        self
    }
}

/// Rules, with captures that were checked against them.
#[derive(Clone, Copy)]
pub(crate) struct Bound<'a> {
    pub rules: Rules,
    captures: &'a Captures<'a>,
}

impl<'a> Bound<'a> {
    pub fn new(device: &Device, rules: Rules, captures: Option<&'a Captures<'a>>) -> Result<Self> {
        static NONE: Captures = Captures::new();
        let captures = captures.unwrap_or(&NONE);
        let Program { tables, scalars, .. } = rules.0;
        if [captures.table_count, captures.scalar_count] != [tables.len(), scalars.len()] {
            let expected = format!("the rules' {} tables and {} scalars", tables.len(), scalars.len());
            let got = format!("{} and {}", captures.table_count, captures.scalar_count);
            return Err(invalid(Mistake::Value, "captures", expected, got));
        }
        for (index, (&declared, (given, _))) in scalars.iter().zip(captures.scalars).enumerate() {
            if declared != given {
                return Err(invalid(Mistake::DType, "captures", format!("type {declared} for scalar {index}"), given));
            }
        }
        for (index, (declared, view)) in tables.iter().zip(captures.tables.iter().flatten()).enumerate() {
            expect_device("captures", view, device)?;
            expect_dtype("captures", view, declared.dtype)?;
            if declared.is_long != captures.are_long[index] {
                let expected = format!("the declared width of integers for table {index}");
                return Err(invalid(Mistake::DType, "captures", expected, "another"));
            }
            let shape = view.shape();
            let elements = shape.iter().fold(1_usize, |count, &extent| count.saturating_mul(extent));
            let along = |(extent, stride): (&usize, &usize)| extent.saturating_sub(1).saturating_mul(*stride);
            let span = shape.iter().zip(view.strides()).map(along).fold(0, usize::saturating_add);
            if shape.len() != declared.axes || elements == 0 || elements.max(span) > MAX_ELEMENTS {
                let expected = format!("{} axes that span 1 to 2^31 - 1 elements for table {index}", declared.axes);
                return Err(invalid(Mistake::Shape, "captures", expected, format!("shape {shape:?}")));
            }
        }
        Ok(Self { rules, captures })
    }

    pub fn table(&self, index: usize) -> Option<&'a View<'a>> {
        self.captures.tables.get(index)?.as_ref()
    }

    /// One of the words that `program` lays out.
    pub(super) fn word(&self, slot: usize) -> u32 {
        if slot < MAX_SCALARS {
            return self.captures.scalars[slot].1;
        }
        let axis = (slot - MAX_SCALARS) / 2;
        let Some(view) = self.table(axis / MAX_AXES).filter(|view| axis % MAX_AXES < view.shape().len()) else {
            return 0;
        };
        let is_stride = slot == stride_word(axis / MAX_AXES, axis % MAX_AXES);
        (if is_stride { view.strides()[axis % MAX_AXES] } else { view.shape()[axis % MAX_AXES] - 1 }) as u32
    }
}

/// `Captures` in `evaluate.cuh`. The CPU reads the same.
#[derive(Clone, Copy)]
#[apply(device_struct)]
pub(crate) struct DeviceCaptures {
    pub(super) tables: [u64; MAX_TABLES],
    pub(super) words: [u32; WORDS],
}

impl DeviceCaptures {
    #[inline]
    pub fn of(bound: Option<&Bound>) -> Self {
        let Some(bound) = bound else { return Self { tables: [0; MAX_TABLES], words: [0; WORDS] } };
        Self {
            tables: bound.captures.tables.map(|view| view.map_or(0, |view| view.as_ptr() as u64)),
            words: std::array::from_fn(|slot| bound.word(slot)),
        }
    }
}
