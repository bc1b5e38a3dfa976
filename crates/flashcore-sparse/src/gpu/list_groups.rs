//! The launch of `list_groups.cu`, which makes the jobs of a grouped product of rows.

use flashcore_runtime::compile::Source;
use flashcore_runtime::cuda::{Function, Specs};
use flashcore_runtime::{Result, Run, apply, device_struct};

use super::params::address_of;
use super::sources::FILES;
use super::tiling::Tiling;
use crate::call::Operands;
use crate::product::Product;

const THREADS: usize = 256;
/// Of a span, and of the count before them.
const SPAN_BYTES: usize = 16;

#[apply(device_struct)]
struct Params {
    offsets: u64,
    gather: u64,
    spans: u64,
    fault_word: u64,
    out: u64,
    row_stride: u64,
    column_stride: u64,
    groups: u32,
    tokens: u32,
    rows_to_gather_from: u32,
    columns: u32,
    halves: u32,
}

pub(super) fn source(tiling: &Tiling, specs: &Specs) -> Source {
    Source::new::<Params>("list_groups", FILES, THREADS, 0)
        .set("span_tokens", tiling.span_tokens())
        .with_pdl(tiling.with_pdl(specs).pdl)
}

/// The most spans that `product` can have: each group, and the tokens after them, may end in a short one.
pub(super) fn most_spans(tiling: &Tiling, product: &Product) -> usize {
    let tokens = product.sides[tiling.token_side()].outer;
    tokens.min(tokens / tiling.span_tokens() + product.batches + 1)
}

pub(super) fn workspace_bytes(tiling: &Tiling) -> usize {
    SPAN_BYTES * (1 + most_spans(tiling, &tiling.product))
}

/// # Safety
/// `function` is from [`source`], for a tiling that admits the operands, and `run` has its workspace and a fault word.
pub(super) unsafe fn queue(function: &Function, run: &Run, operands: &Operands) -> Result<()> {
    let operands = operands.oriented(false)?;
    let out = operands.out;
    let halves = out.dtype().size() / size_of::<u16>();
    let params = Params {
        offsets: address_of(operands.offsets),
        gather: address_of(operands.gather),
        spans: run.workspace,
        fault_word: run.fault_word,
        out: out.as_ptr() as u64,
        row_stride: out.strides()[2].wrapping_mul(halves) as u64,
        column_stride: out.strides()[3].wrapping_mul(halves) as u64,
        groups: operands.product.batches as u32,
        tokens: operands.product.sides[0].outer as u32,
        rows_to_gather_from: operands.factors[0].shape()[2] as u32,
        columns: out.shape()[3] as u32,
        halves: halves as u32,
    };
    // SAFETY: the caller's promise.
    unsafe { function.launch(run.stream, 1, &params) }
}
