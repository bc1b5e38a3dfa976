//! Weighs the schedules of products whose block rows differ in length.

use anyhow::Result;
use flashcore_api::{BsrView, DType, Device, MatmulInputs, Pattern, Tensor, View};
use flashcore_runtime::cuda::Specs;
use flashcore_sparse::{Call, Options, TileAssignment, sample};

use super::balance::{Balance, Perfect, busiest_longest_first};

/// Rows and columns: square, a transformer's two MLP matrices, and odd.
const SHAPES: [[usize; 2]; 4] = [[8192, 8192], [14336, 4096], [4096, 14336], [3000, 5000]];
const BLOCKS: [[usize; 2]; 5] = [[16, 16], [32, 32], [64, 64], [128, 128], [512, 112]];
/// Of the dense factor.
const WIDTHS: [usize; 5] = [4, 72, 512, 2100, 8192];
const DENSITIES: [f64; 3] = [0.02, 0.1, 0.3];
/// No value is read, so lines overlap at the least distance that TMA can address.
const LINE_STRIDE: usize = 8;
/// A wave is one tile of 128 × 128 × 1,024 for each SM, whichever tiles the kernel has.
const FULL_TILE_WORK: f64 = 128.0 * 128.0 * 1024.0;

/// A way for rows to differ: each one's weight, from its rank among them as a share, and how many there are.
type Skew = (&'static str, fn(f64, f64) -> f64);

const SKEWS: [Skew; 4] = [
    ("Zipf", |rank, rows| 1.0 / (rank * rows + 1.0)),
    ("a triangle", |rank, _| 1.0 - rank),
    ("a few full rows", |rank, _| if rank < 0.03 { 50.0 } else { 1.0 }),
    ("half empty", |rank, _| if rank < 0.5 { 1.0 + rank } else { 0.0 }),
];

fn pattern(shape: [usize; 2], block: [usize; 2], density: f64, (_, weight): Skew) -> Result<Pattern> {
    let grid = [0, 1].map(|axis| shape[axis].div_ceil(block[axis]));
    let rows = grid[0] as f64;
    let mut weights = Vec::from_iter((0..grid[0]).map(|rank| weight(rank as f64 / rows, rows)));
    fastrand::Rng::with_seed(1).shuffle(&mut weights);
    let blocks_for_each_weight = density * rows * grid[1] as f64 / weights.iter().sum::<f64>();
    let count = |row: usize| (weights[row] * blocks_for_each_weight).round() as usize;
    let places = sample::matrix(1, grid, [1, 1], DType::BF16, count)?;
    Ok(Pattern::new(shape, block, places.pattern().row_starts(), places.pattern().columns())?)
}

/// Those inside the matrix.
fn stored_elements(pattern: &Pattern) -> usize {
    let inside = |place: [usize; 2], axis: usize| {
        let side = pattern.block()[axis];
        side.min(pattern.shape()[axis] - place[axis] * side)
    };
    pattern.blocks().map(|place| inside(place, 0) * inside(place, 1)).sum()
}

fn overlapping<'a>(memory: &'a Tensor, shape: &[usize]) -> Result<View<'a>> {
    let mut strides = vec![LINE_STRIDE; shape.len()];
    strides[shape.len() - 1] = 1;
    Ok(memory.view().with_strides(shape, &strides)?)
}

/// `useful_work` is the product's multiply-adds: its stored elements times the width of its dense factor.
fn weigh(name: String, assignment: TileAssignment, useful_work: f64) -> Balance {
    let sms = assignment.work_of_sms.len() as f64;
    let busiest_sm = assignment.work_of_sms.iter().copied().fold(0.0, f64::max);
    let perfect = Perfect {
        waves: useful_work / sms / FULL_TILE_WORK,
        balance: assignment.work_of_sms.iter().sum::<f64>() / sms / busiest_sm,
        useful: useful_work / sms / busiest_sm,
    };
    let cycles = Vec::from_iter(assignment.units.iter().map(|&(_, cycles)| cycles.round() as u64));
    let mut loads = vec![0; assignment.workers];
    for (&(worker, _), cycles) in assignment.units.iter().zip(&cycles) {
        loads[worker] += cycles;
    }
    Balance {
        name,
        kernel: assignment.kernel,
        busiest: loads.into_iter().max().unwrap_or(0),
        ideal: busiest_longest_first(cycles, assignment.workers),
        perfect: Some(perfect),
        broken_rule: None,
    }
}

/// Each matrix meets each width: as a linear layer at every other one, and else as the left factor.
pub(super) fn sweep(specs: Specs) -> Result<Vec<Balance>> {
    let host = Device::cpu();
    let memory = Tensor::zeros(&host, DType::BF16, &[1 << 22])?;
    let options = Options::default();
    let mut balances = Vec::new();
    let matrices = SHAPES.into_iter().flat_map(|shape| BLOCKS.map(|block| (shape, block)));
    for (number, ((shape, block), skew)) in matrices.flat_map(|matrix| SKEWS.map(|skew| (matrix, skew))).enumerate() {
        let density = DENSITIES[number % DENSITIES.len()];
        let pattern = pattern(shape, block, density, skew)?;
        let sparse = BsrView::new(&pattern, overlapping(&memory, &[pattern.columns().len(), block[0], block[1]])?)?;
        for (turn, width) in WIDTHS.into_iter().enumerate() {
            let (form, inputs) = if (number + turn) % 2 == 0 {
                ("linear", MatmulInputs::new(overlapping(&memory, &[width, shape[1]])?, sparse.transpose()))
            } else {
                ("spmm", MatmulInputs::new(sparse, overlapping(&memory, &[shape[1], width])?))
            };
            let name = format!("{form} {shape:?} by {width}, {density} of {block:?}, {}", skew.0);
            let assignment = TileAssignment::of(&Call::new(&host, &options, &inputs)?.problem, specs)?;
            balances.push(weigh(name, assignment, (stored_elements(&pattern) * width) as f64));
        }
    }
    Ok(balances)
}
