//! Users' rules for one call, and the classes of its blocks.

mod steps;

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::Arc;

use flashcore_api::rules::{BlockClasses, Captures, Rules, SharedRules};
use pyo3::prelude::*;
use steps::{Bounds, Declarations};

use crate::plans::PLANS;
use crate::tensors::{Site, Tensor};

/// Far more than a model has. A thread forgets them all at this many, and building one again takes microseconds.
const MOST_TEXTS: usize = 128;
const MOST_BOUNDS_FOR_A_TEXT: usize = 4;
/// Two of the first multiply within an i32, and four of the second add. So few tiers keep kernels from being compiled again.
const TIERS: [i32; 3] = [(1 << 15) - 1, (1 << 29) - 1, i32::MAX];

/// The rules of a text, for calls within some bounds.
pub struct Built {
    shared: SharedRules,
    bounds: Bounds,
    declarations: Declarations,
}

fn tier(magnitude: f64) -> i32 {
    TIERS.into_iter().find(|&tier| magnitude <= tier.into()).unwrap_or(i32::MAX)
}

impl Bounds {
    fn of(declarations: &Declarations, index_bound: usize, scalars: &[f64]) -> Self {
        let kinds = scalars.iter().zip(&declarations.scalars_are_ints);
        Self {
            places: tier(index_bound.saturating_sub(1) as f64),
            scalars: kinds.map(|(scalar, &is_int)| if is_int { tier(scalar.abs()) } else { 0 }).collect(),
        }
    }
}

impl Built {
    /// For a call whose sequences, heads, queries and keys are all below `index_bound`.
    pub fn of(text: &str, index_bound: usize, scalars: &[f64]) -> PyResult<Arc<Self>> {
        thread_local! {
            static KNOWN: RefCell<HashMap<String, Vec<Arc<Built>>>> = RefCell::default();
        }
        let suits = |built: &&Arc<Self>| built.bounds == Bounds::of(&built.declarations, index_bound, scalars);
        if let Some(known) = KNOWN.with_borrow(|known| known.get(text)?.iter().find(suits).cloned()) {
            return Ok(known);
        }
        let declarations = Declarations::of(text);
        let bounds = Bounds::of(&declarations, index_bound, scalars);
        let built = Arc::new(Self { shared: steps::build(text, &bounds)?, bounds, declarations });
        KNOWN.with_borrow_mut(|known| {
            if known.len() == MOST_TEXTS {
                known.clear();
            }
            let of_text = known.entry(text.into()).or_default();
            of_text.insert(0, built.clone());
            of_text.truncate(MOST_BOUNDS_FOR_A_TEXT);
        });
        Ok(built)
    }

    /// # Safety
    /// As for [`SharedRules::rules`].
    pub unsafe fn rules(&self) -> Rules {
        // SAFETY: the caller's promise.
        unsafe { self.shared.rules() }
    }

    pub fn captures<'a>(&self, site: &Site, tables: &'a [Bound<PyAny>], scalars: &[f64]) -> PyResult<Captures<'a>> {
        let mut captures = Captures::new();
        for (at, table) in tables.iter().enumerate() {
            captures = if self.declarations.tables_are_long.get(at) == Some(&true) {
                // SAFETY: the view is of the low words of aligned i64.
                unsafe { captures.long_table(site.read_low_words("captures", table)?) }
            } else {
                captures.table(site.read("captures", table)?)
            };
        }
        for (at, &scalar) in scalars.iter().enumerate() {
            let is_int = self.declarations.scalars_are_ints.get(at) == Some(&true);
            captures = if is_int { captures.int(scalar as i32) } else { captures.float(scalar as f32) };
        }
        Ok(captures)
    }
}

/// Fills two new bool tensors with whether the mask shows any score of each block, and all. `allocate` makes each from
/// its shape, on the device of `like`.
#[pyfunction]
#[pyo3(signature = (threads, like, traced, scores, block, allocate, /))]
pub fn classify<'py>(
    threads: usize,
    like: &Bound<'py, PyAny>,
    traced: (String, Vec<Bound<'py, PyAny>>, Vec<f64>),
    scores: [usize; 4],
    block: [usize; 2],
    allocate: &Bound<'py, PyAny>,
) -> PyResult<[Bound<'py, PyAny>; 2]> {
    let py = like.py();
    let (text, tables, scalars) = &traced;
    let site = Site::of("device", like, threads, &[])?;
    let built = Built::of(text, scores.into_iter().fold(0, usize::max), scalars)?;
    let captures = built.captures(&site, tables, scalars)?;
    // SAFETY: `built` outlives both uses.
    let rules = unsafe { built.rules() };
    let shape = site.run(py, |stream| BlockClasses::shape(stream.device(), rules, &captures, scores, block))?;
    let [open, full] = [allocate.call1((shape,))?, allocate.call1((shape,))?];
    let views = (site.write("open", &open)?, site.write("full", &full)?);
    site.run(py, |stream| PLANS.with(|plans| plans.classify(stream, rules, &captures, scores, block, views)))?;
    Ok([open, full])
}

/// Fills `open` and `full` from the counts and the indices of a `BlockMask`'s partial blocks, and of its full ones.
#[pyfunction]
#[pyo3(signature = (threads, open, full, counts, indices, full_counts, full_indices, /))]
pub fn read_block_lists(
    threads: usize,
    open: Tensor,
    full: Tensor,
    counts: Tensor,
    indices: Tensor,
    full_counts: Option<Tensor>,
    full_indices: Option<Tensor>,
) -> PyResult<()> {
    const NAME: &str = "block_mask";
    let site = Site::of(NAME, open, threads, &[])?;
    let mut lists = [None; 2];
    for (list, given) in lists.iter_mut().zip([Some((counts, indices)), full_counts.zip(full_indices)]) {
        if let Some((counts, indices)) = given {
            *list = Some([site.read(NAME, counts)?, site.read(NAME, indices)?]);
        }
    }
    let tables = (site.write(NAME, open)?, site.write(NAME, full)?);
    site.run(open.py(), |stream| PLANS.with(|plans| plans.read_block_lists(stream, lists, tables)))
}
