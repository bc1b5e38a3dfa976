//! `flashcore list`.

use std::fmt::Write;
use std::path::PathBuf;

use anyhow::Result;
use flashcore_sparse::files::{Checkpoint, Listed};
use serde_json::json;

/// List the matrices of a checkpoint, without reading them
#[derive(clap::Args)]
pub struct Arguments {
    /// A .safetensors file, an index of shards, or a folder that holds either
    checkpoint: PathBuf,
    /// Report as one JSON object
    #[arg(long)]
    json: bool,
}

impl Arguments {
    pub fn run(self) -> Result<String> {
        let checkpoint = Checkpoint::open(&self.checkpoint)?;
        let matrices = checkpoint.matrices()?;
        if self.json {
            let matrices = Vec::from_iter(matrices.iter().map(as_json));
            return Ok(json!({"tensors": checkpoint.tensor_count(), "matrices": matrices}).to_string());
        }
        // A name comes from the file, and must not disturb a terminal.
        let names = Vec::from_iter(matrices.iter().map(|matrix| matrix.name.escape_debug().to_string()));
        let width = names.iter().map(|name| name.chars().count()).max().unwrap_or(0).min(100);
        let mut text = String::new();
        for (name, matrix) in names.iter().zip(&matrices) {
            let shape = matrix.shape.map_or("?".into(), |[rows, columns]| format!("{rows} x {columns}"));
            let blocks = matrix
                .blocks
                .map_or("dense".into(), |[count, rows, columns]| format!("{count} blocks of {rows}x{columns}"));
            writeln!(text, "{name:width$}  {shape:>15}  {:5} {blocks}", matrix.dtype)?;
        }
        Ok(format!("{text}{} matrices among {} tensors", matrices.len(), checkpoint.tensor_count()))
    }
}

fn as_json(matrix: &Listed) -> serde_json::Value {
    json!({
        "name": matrix.name,
        "shape": matrix.shape,
        "dtype": matrix.dtype,
        "blocks": matrix.blocks.map(|[count, ..]| count),
        "block": matrix.blocks.map(|[_, rows, columns]| [rows, columns]),
    })
}
