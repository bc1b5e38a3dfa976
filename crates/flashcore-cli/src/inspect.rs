//! `flashcore inspect`.

use std::fmt::Write;

use anyhow::{Context, Result};
use flashcore_api::{Keep, Pattern};
use flashcore_sparse::BLOCK_CHOICES;
use flashcore_sparse::files::{Array, DenseBlocks, Matrix, StoredMatrix, read_matrix};
use serde_json::{Value, json};

use crate::matrix_file::{MatrixFile, summary};

/// The most lines and characters of the drawing.
const CANVAS: [usize; 2] = [32, 64];
const SHADES: [char; 4] = ['░', '▒', '▓', '█'];
/// The densities for which the kept norm is shown.
const DENSITIES: [f64; 5] = [0.9, 0.75, 0.5, 0.25, 0.1];

/// Show a matrix's size, density, row balance and pattern, and recommend a block shape; for a dense one, also how much of
/// its norm pruning would keep
#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    input: MatrixFile,
    /// Report as one JSON object
    #[arg(long)]
    json: bool,
}

/// How the values that are not zero would lie in blocks of one shape.
struct Fill {
    block: [usize; 2],
    blocks: usize,
    density: f64,
    /// The share of the blocks' elements that are not zero.
    fill: f64,
}

/// The numbers of blocks in the block rows.
struct Balance {
    shortest: u32,
    longest: u32,
    mean: f64,
    empty_rows: usize,
}

/// The share of the norm that blocks of one shape keep at each of [`DENSITIES`].
struct NormKept {
    block: [usize; 2],
    shares: Vec<f64>,
}

struct Report {
    stored: StoredMatrix,
    nonzeros: Pattern,
    recommended: [usize; 2],
    balance: Balance,
    fills: Vec<Fill>,
    norms: Vec<NormKept>,
}

impl Arguments {
    pub fn run(self) -> Result<String> {
        let MatrixFile { path, tensor, block } = &self.input;
        let matrix = read_matrix(path, tensor.as_deref())?;
        let report = Report::new(matrix, *block).with_context(|| path.display().to_string())?;
        if self.json { Ok(report.as_json().to_string()) } else { report.as_text() }
    }
}

fn norms_kept(matrix: &Array, asked: Option<[usize; 2]>) -> Result<Vec<NormKept>> {
    let mut norms = Vec::new();
    for block in BLOCK_CHOICES.into_iter().chain(asked.filter(|block| !BLOCK_CHOICES.contains(block))) {
        let blocks = DenseBlocks::new(matrix, block)?;
        let shares = DENSITIES.iter().map(|&density| Ok(blocks.prune(Keep::Density(density))?.1));
        norms.push(NormKept { block, shares: shares.collect::<Result<_>>()? });
    }
    Ok(norms)
}

fn shape_name([rows, columns]: [usize; 2]) -> String {
    format!("{rows}x{columns}")
}

impl Balance {
    fn of(pattern: &Pattern) -> Self {
        let lengths = || pattern.row_starts().windows(2).map(|pair| pair[1] - pair[0]);
        Self {
            shortest: lengths().min().unwrap_or(0),
            longest: lengths().max().unwrap_or(0),
            mean: pattern.columns().len() as f64 / lengths().len().max(1) as f64,
            empty_rows: lengths().filter(|&length| length == 0).count(),
        }
    }
}

impl Report {
    fn new(matrix: Matrix, block: Option<[usize; 2]>) -> Result<Self> {
        let norms = if let Matrix::Dense(array) = &matrix { norms_kept(array, block)? } else { Vec::new() };
        let stored = matrix.into_sparse(block)?;
        let nonzeros = stored.matrix.nonzeros()?;
        let mut fills = Vec::new();
        for block in BLOCK_CHOICES {
            let regrouped = nonzeros.regroup(block)?;
            let blocks = regrouped.columns().len();
            let fill = nonzeros.columns().len() as f64 / (blocks * block[0] * block[1]).max(1) as f64;
            fills.push(Fill { block, blocks, density: regrouped.density(), fill });
        }
        let balance = Balance::of(stored.matrix.pattern());
        Ok(Self { recommended: nonzeros.recommended_block()?, stored, nonzeros, balance, fills, norms })
    }

    fn as_json(&self) -> Value {
        let pattern = self.stored.matrix.pattern();
        let Balance { shortest, longest, mean, empty_rows } = self.balance;
        let fill = |fill: &Fill| json!({"block": fill.block, "blocks": fill.blocks, "density": fill.density, "fill": fill.fill});
        let mut norms = Vec::new();
        for NormKept { block, shares } in &self.norms {
            norms.extend(
                DENSITIES
                    .iter()
                    .zip(shares)
                    .map(|(density, share)| json!({"block": block, "density": density, "share": share})),
            );
        }
        json!({
            "shape": pattern.shape(),
            "block": pattern.block(),
            "blocks": pattern.columns().len(),
            "density": pattern.density(),
            "dtype": self.stored.scalar.to_string(),
            "nonzeros": self.nonzeros.columns().len(),
            "recommended_block": self.recommended,
            "fills": Vec::from_iter(self.fills.iter().map(fill)),
            "blocks_per_row": {"min": shortest, "mean": mean, "max": longest, "empty_rows": empty_rows},
            "norm_kept": norms,
        })
    }

    fn as_text(&self) -> Result<String> {
        let Balance { shortest, longest, mean, empty_rows } = self.balance;
        let count = self.nonzeros.columns().len();
        let mut text = summary(self.stored.matrix.pattern());
        let percent = 100.0 * self.nonzeros.density();
        writeln!(text, "\n{count} non-zero values of {}, {percent:.3}% of the matrix", self.stored.scalar)?;
        write!(text, "row balance: {shortest} to {longest} blocks in a block row, {mean:.1} on average; ")?;
        writeln!(text, "{empty_rows} block rows are empty\n")?;
        writeln!(text, "{:>8} {:>12} {:>9} {:>7}", "block", "blocks", "density", "fill")?;
        for &Fill { block, blocks, density, fill } in &self.fills {
            writeln!(text, "{:>8} {blocks:>12} {:>8.2}% {:>6.1}%", shape_name(block), 100.0 * density, 100.0 * fill)?;
        }
        writeln!(text, "\nrecommended: --block {}\n", shape_name(self.recommended))?;
        if !self.norms.is_empty() {
            let percents =
                |shares: &[f64]| String::from_iter(shares.iter().map(|share| format!(" {:>6.1}%", 100.0 * share)));
            writeln!(
                text,
                "share of the Frobenius norm that `prune` would keep:\n{:>8}{}",
                "density",
                percents(&DENSITIES)
            )?;
            for NormKept { block, shares } in &self.norms {
                writeln!(text, "{:>8}{}", shape_name(*block), percents(shares))?;
            }
            text.push('\n');
        }
        Ok(text + &draw(&self.nonzeros))
    }
}

/// Shades each cell by its non-zeros, against the fullest cell. A character is about twice as tall as wide.
fn draw(nonzeros: &Pattern) -> String {
    let [rows, columns] = nonzeros.shape();
    let width = rows.div_ceil(2 * CANVAS[0]).max(columns.div_ceil(CANVAS[1])).max(1);
    let height = if width == 1 && rows <= CANVAS[0] { 1 } else { 2 * width };
    let mut counts = vec![vec![0_usize; columns.div_ceil(width)]; rows.div_ceil(height)];
    for [row, column] in nonzeros.blocks() {
        counts[row / height][column / width] += 1;
    }
    let fullest = counts.iter().flatten().copied().max().unwrap_or(0);
    let shade = |&count: &usize| if count == 0 { '·' } else { SHADES[(SHADES.len() * count).div_ceil(fullest) - 1] };
    let lines: String = counts.iter().flat_map(|line| line.iter().map(shade).chain(['\n'])).collect();
    format!("each character is {height}x{width} values:\n{lines}")
}
