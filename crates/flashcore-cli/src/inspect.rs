//! `flashcore inspect`.

use std::fmt::Write;
use std::path::PathBuf;

use anyhow::Result;
use flashcore_api::Pattern;
use flashcore_sparse::BLOCK_CHOICES;
use flashcore_sparse::files::read_sparse;
use serde_json::json;

use crate::common::block_shape;

/// The most lines and characters of the drawing.
const CANVAS: [usize; 2] = [32, 64];
const SHADES: [char; 4] = ['░', '▒', '▓', '█'];

/// Show a sparse matrix's size, density, row balance and pattern, and recommend a block shape
#[derive(clap::Args)]
pub struct Arguments {
    /// The matrix, in any format that `spmm` reads
    input: PathBuf,
    /// Regroup into this block shape [default: the file's own, else chosen from the pattern]
    #[arg(long, value_name = "RxC", value_parser = block_shape)]
    block: Option<[usize; 2]>,
    /// Report as one JSON object
    #[arg(long)]
    json: bool,
}

pub fn summary(pattern: &Pattern) -> String {
    let ([rows, columns], [height, width]) = (pattern.shape(), pattern.block());
    format!(
        "{rows} x {columns}, {} stored blocks of {height}x{width}, density {:.3}%",
        pattern.columns().len(),
        100.0 * pattern.density()
    )
}

impl Arguments {
    pub fn run(self) -> Result<String> {
        let stored = read_sparse(&self.input, self.block)?;
        let (pattern, nonzeros) = (stored.matrix.pattern(), stored.matrix.nonzeros()?);
        let (count, recommended) = (nonzeros.columns().len(), nonzeros.recommended_block()?);
        let lengths = || pattern.row_starts().windows(2).map(|pair| pair[1] - pair[0]);
        let (shortest, longest) = (lengths().min().unwrap_or(0), lengths().max().unwrap_or(0));
        let (mean, empty) =
            (pattern.columns().len() as f64 / lengths().len().max(1) as f64, lengths().filter(|&n| n == 0).count());
        let mut fills = Vec::new();
        for block in BLOCK_CHOICES {
            let regrouped = nonzeros.regroup(block)?;
            let blocks = regrouped.columns().len();
            fills.push((
                block,
                blocks,
                regrouped.density(),
                count as f64 / (blocks * block[0] * block[1]).max(1) as f64,
            ));
        }
        if self.json {
            let fills = fills.iter().map(|(block, blocks, density, fill)| json!({"block": block, "blocks": blocks, "density": density, "fill": fill}));
            let report = json!({
                "shape": pattern.shape(), "block": pattern.block(), "blocks": pattern.columns().len(), "density": pattern.density(),
                "dtype": stored.scalar.to_string(), "nonzeros": count, "recommended_block": recommended, "fills": fills.collect::<Vec<_>>(),
                "blocks_per_row": {"min": shortest, "mean": mean, "max": longest, "empty_rows": empty},
            });
            return Ok(report.to_string());
        }
        let mut text = format!(
            "{}\n{count} non-zero values of {}, {:.3}% of the matrix\n",
            summary(pattern),
            stored.scalar,
            100.0 * nonzeros.density()
        );
        writeln!(
            text,
            "row balance: {shortest} to {longest} blocks in a block row, {mean:.1} on average; {empty} block rows are empty\n"
        )?;
        writeln!(text, "{:>8} {:>12} {:>9} {:>7}", "block", "blocks", "density", "fill")?;
        for ([rows, columns], blocks, density, fill) in fills {
            writeln!(
                text,
                "{:>8} {blocks:>12} {:>8.2}% {:>6.1}%",
                format!("{rows}x{columns}"),
                100.0 * density,
                100.0 * fill
            )?;
        }
        Ok(format!("{text}\nrecommended: --block {}x{}\n\n{}", recommended[0], recommended[1], draw(&nonzeros)))
    }
}

/// Shades each cell by its non-zeros, against the fullest cell. A character is about twice as tall as wide.
fn draw(nonzeros: &Pattern) -> String {
    let shape = nonzeros.shape();
    let side = shape[0].div_ceil(2 * CANVAS[0]).max(shape[1].div_ceil(CANVAS[1])).max(1);
    let cell = [if side == 1 && shape[0] <= CANVAS[0] { 1 } else { 2 * side }, side];
    let mut counts = vec![vec![0_usize; shape[1].div_ceil(cell[1])]; shape[0].div_ceil(cell[0])];
    nonzeros.blocks().for_each(|[row, column]| counts[row / cell[0]][column / cell[1]] += 1);
    let fullest = counts.iter().flatten().copied().max().unwrap_or(0);
    let shade = |&count: &usize| if count == 0 { '·' } else { SHADES[(SHADES.len() * count).div_ceil(fullest) - 1] };
    let lines: String = counts.iter().flat_map(|line| line.iter().map(shade).chain(['\n'])).collect();
    format!("each character is {}x{} values:\n{lines}", cell[0], cell[1])
}
