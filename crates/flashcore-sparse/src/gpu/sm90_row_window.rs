//! The configurations and the tensor maps of `matmul_row_window_sm90.cu`.

use std::rc::Rc;

use flashcore_runtime::compile::Source;
use flashcore_runtime::cuda::TensorMap;
use flashcore_runtime::{Half, Result, apply, device_struct};

use super::cost::{Estimate, StepCost};
use super::job_lengths::JobLengths;
use super::params::Params;
use super::row_windows::RowWindows;
use super::sm90::{BARRIER_PAIR_BYTES, MAX_STAGES, factor_map, is_batched, serves};
use super::sources::FILES;
use super::tiling::{STAGE_DEPTH, Tiling};
use super::variant::{Launch, Request, Variant};
use crate::product::Product;

/// The sides of a block that are short enough to gain.
const BLOCK_SIDES: [usize; 2] = [16, 32];
/// The rows of a window. The first is the most that a consumer's registers hold.
const WINDOW_ROWS: [usize; 2] = [256, 128];
/// The lines of the dense factor in a tile. With fewer than half of the last, the blocks are most of what is loaded.
const DENSE_LINES: [usize; 2] = [128, 64];
/// With an even share of registers, ptxas would wait after each wgmma.
const PRODUCER_REGISTERS: usize = 40;
const CONSUMER_REGISTERS: usize = 216;
/// No wgmma takes fewer cycles than this, and reading 64 lines of a dense tile into registers takes as many.
const WGMMA_CYCLES: f64 = 16.0;
/// Testing a stage's masks.
const STAGE_CYCLES: f64 = 150.0;

#[apply(device_struct)]
struct RowWindowParams {
    factors: [TensorMap; 2],
    common: Params,
    batched: [u32; 2],
}

pub(super) fn variants(request: &Request) -> Result<Vec<Variant>> {
    let mut variants = Vec::new();
    let product = request.product.oriented(!request.product.sparse_first().swapped);
    let [dense, sparse] = product.sides;
    let block = [sparse.extent, product.depth];
    let is_plain_spmm = sparse.blocked && !dense.blocked && sparse.quantization.is_none();
    let suits = is_plain_spmm && block.iter().all(|side| BLOCK_SIDES.contains(side));
    let Some(half) = serves(&product, &request.specs).filter(|_| suits) else { return Ok(variants) };
    for rows in WINDOW_ROWS {
        let wanted = DENSE_LINES.into_iter().filter(|lines| dense.outer > lines / 2);
        let mut windows = None;
        for lines in wanted {
            if windows.is_none() {
                windows = Some(Rc::new(RowWindows::new(request.schedule, block, rows / block[0])?));
            }
            for persistent in [true, false] {
                let windows = windows.clone().expect("they have been listed");
                variants.push(variant(request, product, half, [lines, rows], persistent, windows));
            }
        }
    }
    Ok(variants)
}

fn variant(
    request: &Request,
    mut product: Product,
    half: Half,
    tile: [usize; 2],
    persistent: bool,
    windows: Rc<RowWindows>,
) -> Variant {
    let block_rows = std::mem::replace(&mut product.sides[1].extent, tile[1]);
    let consumers = tile[0] / 64;
    // An SM has the registers for two consumers. In separate blocks, they hide each other's epilogue.
    let blocks_per_sm = 2 / consumers;
    let tiling = Tiling { persistent, in_row_windows: true, ..Tiling::new(product, tile, blocks_per_sm) };
    let block_bytes = 2 * block_rows * product.depth;
    // A stage has its dense tiles and then its stored blocks. The barriers follow the last stage.
    let blocks_at = tiling.bytes_of(0, STAGE_DEPTH * tile[0]);
    let stage_bytes = blocks_at + windows.stage_blocks * block_bytes;
    let stages = (tiling.shared_bytes(&request.specs) / (stage_bytes + BARRIER_PAIR_BYTES)).min(MAX_STAGES);
    let barriers_at = stages * stage_bytes;
    let shared_bytes = barriers_at + stages * BARRIER_PAIR_BYTES;

    let records = windows.records.len().max(1) as f64;
    let slots = windows.records.iter().map(|record| f64::from(record.slot_count)).sum::<f64>() / records;
    let blocks = request.schedule.step_count() as f64 / records;
    let step = StepCost {
        depth: STAGE_DEPTH,
        arithmetic: (slots + blocks) * (consumers * product.depth / 16) as f64 * WGMMA_CYCLES + STAGE_CYCLES,
        loaded_bytes: slots * (2 * tile[0] * product.depth) as f64 + blocks * block_bytes as f64,
        hides_stores: false,
    };
    let estimate =
        Estimate::best(tiling, &JobLengths::of(windows.jobs().map(|job| job.steps.len())), &request.specs, step);

    let source = Source::new::<RowWindowParams>("matmul_row_window_sm90", FILES, 128 * (consumers + 1), shared_bytes)
        .with_register_split(PRODUCER_REGISTERS, CONSUMER_REGISTERS)
        .set("stages", stages)
        .set("block_rows", block_rows)
        .set("blocks_at", blocks_at)
        .set("stage_bytes", stage_bytes)
        .set("barriers_at", barriers_at)
        .with_wgmma(half, block_rows);
    let name = format!("sm90_matmul_row_window_{}x{}{}", tile[0], tile[1], if persistent { "_persistent" } else { "" });
    Variant { queue, windows: Some(windows), ..Variant::new(name, estimate, source) }
}

unsafe fn queue(launch: &Launch) -> Result<()> {
    let Launch { function, operands, tiling, .. } = *launch;
    let [dense, sparse] = &operands.factors;
    let [dense_is_k_major, sparse_is_k_major] = tiling.product.sides.map(|side| side.k_major);
    let depth = tiling.product.depth;
    let dense_lines = if dense_is_k_major { tiling.tile[0] } else { 64 };
    let factors = [
        factor_map(function.gpu(), dense, dense_is_k_major, dense_lines, depth)?,
        factor_map(function.gpu(), sparse, sparse_is_k_major, sparse.shape()[2], depth)?,
    ];
    let params = RowWindowParams { factors, common: launch.params, batched: operands.factors.map(is_batched) };
    // SAFETY: as for `Queue`; the maps describe the call's own tensors, and one of an empty tensor is never read.
    unsafe { function.launch(launch.stream, launch.blocks, &params) }
}
