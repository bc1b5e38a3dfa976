//! Runs a backward kernel with the launches around it.

use std::sync::Arc;

use flashcore_runtime::compile::Source;
use flashcore_runtime::cuda::{Function, Gpu, Specs};
use flashcore_runtime::{Kernel, Result, Run};

use super::params::Params;
use super::scheme::Scheme;
use super::tables::{self, Conversion};
use super::variant::{Launch, Variant};
use super::workspace::{Arrays, records};
use super::{portable, sm80};
use crate::backward::call::{BackwardCall, GradientViews};
use crate::backward::problem::{Backward, has_offsets};
use crate::gpu::FILES;
use crate::problem::{Problem, extents};
use crate::schedule::Preparation;

const THREADS: usize = 256;
const SINK_THREADS: usize = 1024;
/// About as many blocks of `refine_lse.cu` as an SM holds.
const REFINING_BLOCKS_PER_SM: usize = 3;

/// The kernels around the main one, as sources or loaded.
struct Helpers<T> {
    prepare_rows: T,
    /// For the portable kernel it refines the deltas too.
    refine_lse: Option<T>,
    finish_queries: Option<T>,
    clear_padding: Option<T>,
    sink_gradient: Option<T>,
    refine_deltas: Option<T>,
    mask_gradient: Option<T>,
    table_gradients: Option<T>,
    convert_table: Option<T>,
}

pub(super) fn prepare_source(problem: &Problem, scheme: &Scheme) -> Source {
    Params::configure(Source::new::<Params>("prepare_rows", FILES, THREADS, 0), problem, scheme)
        .set("last_keys_first", scheme.last_keys_first)
        .set("batch_invariant", problem.batch_invariant)
}

impl Helpers<Source> {
    fn new(problem: &Backward, scheme: &Scheme) -> Self {
        let forward = &problem.forward;
        let source =
            |entry, threads| Params::configure(Source::new::<Params>(entry, FILES, threads, 0), forward, scheme);
        // The portable kernel writes all gradients but the sinks' itself.
        let is_tuned = !scheme.is_exact;
        let has_tables = problem.table_gradients.contains(&true);
        let refine_lse = || {
            if is_tuned {
                sm80::refine_source("refine_lse", forward, scheme)
            } else {
                portable::refine_source(problem, scheme)
            }
        };
        Self {
            prepare_rows: prepare_source(forward, scheme),
            refine_lse: has_offsets(forward).then(refine_lse),
            finish_queries: is_tuned.then(|| source("finish_queries", THREADS)),
            clear_padding: forward.is_ragged().then(|| source("clear_padding", THREADS)),
            sink_gradient: forward.scoring.sinks.then(|| source("sink_gradient", SINK_THREADS)),
            refine_deltas: (is_tuned && problem.refines_deltas())
                .then(|| sm80::refine_source("refine_deltas", forward, scheme)),
            mask_gradient: (is_tuned && problem.mask_gradient).then(|| sm80::mask_gradient_source(forward, scheme)),
            table_gradients: (is_tuned && has_tables).then(|| sm80::table_gradients_source(problem, scheme)),
            convert_table: has_tables.then(|| tables::convert_source(scheme)),
        }
    }

    fn load(&self, gpu: &Arc<Gpu>) -> Result<Helpers<Function>> {
        let load = |source: &Option<Source>| source.as_ref().map(|source| gpu.function(source)).transpose();
        Ok(Helpers {
            prepare_rows: gpu.function(&self.prepare_rows)?,
            refine_lse: load(&self.refine_lse)?,
            finish_queries: load(&self.finish_queries)?,
            clear_padding: load(&self.clear_padding)?,
            sink_gradient: load(&self.sink_gradient)?,
            refine_deltas: load(&self.refine_deltas)?,
            mask_gradient: load(&self.mask_gradient)?,
            table_gradients: load(&self.table_gradients)?,
            convert_table: load(&self.convert_table)?,
        })
    }
}

pub(super) struct Launcher {
    scheme: Scheme,
    specs: Specs,
    /// Classes the masks. Its part of the workspace comes last.
    preparation: Preparation,
    main: Function,
    launch: Launch,
    helpers: Helpers<Function>,
    array_bytes: usize,
    is_ragged: bool,
}

impl Launcher {
    /// The main kernel, then those around it.
    pub fn sources(problem: &Backward, variant: &Variant) -> Vec<Source> {
        let Helpers {
            prepare_rows,
            refine_lse,
            finish_queries,
            clear_padding,
            sink_gradient,
            refine_deltas,
            mask_gradient,
            table_gradients,
            convert_table,
        } = Helpers::new(problem, &variant.tiling);
        let mut sources = vec![variant.source.clone(), prepare_rows];
        sources.extend([refine_lse, finish_queries, clear_padding, sink_gradient].into_iter().flatten());
        sources.extend([refine_deltas, mask_gradient, table_gradients, convert_table].into_iter().flatten());
        sources.extend(Preparation::sources(&problem.forward, &variant.tiling.tiling));
        sources
    }

    pub fn new(gpu: &Arc<Gpu>, problem: &Backward, variant: Variant) -> Result<Self> {
        let Variant { tiling: scheme, source, launch, .. } = variant;
        Ok(Self {
            scheme,
            specs: gpu.specs,
            preparation: Preparation::new(gpu, gpu.specs, &problem.forward, scheme.tiling)?,
            main: gpu.function(&source)?,
            launch,
            helpers: Helpers::new(problem, &scheme).load(gpu)?,
            array_bytes: Arrays::lay_out(problem, &scheme, &gpu.specs, 0).1 as usize,
            is_ragged: problem.is_ragged(),
        })
    }

    fn refining_blocks(&self, gradients: &GradientViews, records: usize) -> usize {
        if self.scheme.is_exact {
            portable::refine_blocks(gradients)
        } else {
            records.min(REFINING_BLOCKS_PER_SM * self.specs.multiprocessors)
        }
    }

    fn main_blocks(&self, gradients: &GradientViews, arrays: &Arrays) -> usize {
        let tiling = &self.scheme.tiling;
        if self.scheme.is_exact {
            portable::blocks(gradients)
        } else if tiling.persistent {
            tiling.resident_blocks(&self.specs).min(arrays.work_list.capacity as usize)
        } else {
            arrays.work_list.capacity as usize
        }
    }
}

impl Kernel<Backward> for Launcher {
    unsafe fn run(&self, run: &Run, call: &BackwardCall, gradients: &GradientViews) -> Result<()> {
        let problem = &call.problem.forward;
        let (arrays, _) = Arrays::lay_out(&call.problem, &self.scheme, &self.specs, run.workspace);
        let after_arrays = Run { workspace: run.workspace + self.array_bytes as u64, ..*run };
        // SAFETY: the caller's promise, and the preparation was made for this kernel's problem.
        let (_, work) = unsafe { self.preparation.queue(&after_arrays, &call.forward) }?;
        let params = Params::new(call, gradients, work, arrays);
        let launch = |function: Option<&Function>, blocks: usize| match function {
            // SAFETY: the caller's promise, and all were compiled for one problem and one scheme.
            Some(function) if blocks > 0 => unsafe { function.launch(run.stream, blocks, &params) },
            _ => Ok(()),
        };
        let helpers = &self.helpers;
        let records = records(problem, &self.scheme);
        let [query_rows, key_rows] = [gradients.d_q, gradients.d_k].map(|view| view.shape()[0] * view.shape()[2]);

        let convert_tables = |conversion| match &helpers.convert_table {
            // SAFETY: as above.
            Some(function) => unsafe {
                tables::convert(function, run.stream, conversion, (gradients, params.table_sums))
            },
            None => Ok(()),
        };

        convert_tables(Conversion::Clear)?;
        launch(Some(&helpers.prepare_rows), 1 + records)?;
        launch(helpers.refine_lse.as_ref(), self.refining_blocks(gradients, records))?;
        let blocks = self.main_blocks(gradients, &arrays);
        if blocks > 0 {
            // SAFETY: as above.
            unsafe { (self.launch)(&self.main, run.stream, blocks, call, &self.scheme, params) }?;
        }
        launch(helpers.finish_queries.as_ref(), records)?;
        launch(helpers.clear_padding.as_ref(), query_rows.max(key_rows).div_ceil(THREADS))?;
        if gradients.d_sinks.is_some() {
            launch(helpers.sink_gradient.as_ref(), problem.query_heads)?;
        }
        launch(helpers.refine_deltas.as_ref(), records)?;
        if let Some(d_mask) = &gradients.d_mask {
            launch(helpers.mask_gradient.as_ref(), sm80::mask_gradient_blocks(extents(d_mask), &self.scheme.tiling))?;
        }
        launch(helpers.table_gradients.as_ref(), records)?;
        convert_tables(Conversion::Store)
    }

    fn workspace_bytes(&self) -> usize {
        self.array_bytes + self.preparation.workspace_bytes()
    }

    fn reports_faults(&self) -> bool {
        self.is_ragged
    }
}
