//! `flashcore list`.

use std::fmt::Write;
use std::path::PathBuf;

use anyhow::Result;
use flashcore_sparse::files::{Checkpoint, Listed, printable};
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
            return Ok(in_ascii(&json!({"tensors": checkpoint.tensor_count(), "matrices": matrices}).to_string()));
        }
        let names = Vec::from_iter(matrices.iter().map(|matrix| printable(&matrix.name)));
        let width = names.iter().map(|name| name.chars().count()).max().unwrap_or(0).min(100);
        let mut text = String::new();
        for (name, matrix) in names.iter().zip(&matrices) {
            let shape = matrix.shape.map_or("?".into(), |[rows, columns]| format!("{rows} x {columns}"));
            let blocks = matrix
                .blocks
                .map_or("dense".into(), |[count, rows, columns]| format!("{count} blocks of {rows}x{columns}"));
            writeln!(text, "{name:width$}  {shape:>15}  {:5} {blocks}, {}", matrix.dtype, matrix.role)?;
        }
        Ok(format!("{text}{} matrices among {} tensors", matrices.len(), checkpoint.tensor_count()))
    }
}

/// JSON's own escapes leave some characters that steer a terminal.
fn in_ascii(json: &str) -> String {
    let escape = |unit: u16| match u8::try_from(unit) {
        Ok(byte @ b' '..=b'~') => char::from(byte).to_string(),
        _ => format!("\\u{unit:04x}"),
    };
    json.encode_utf16().map(escape).collect()
}

fn as_json(matrix: &Listed) -> serde_json::Value {
    json!({
        "name": matrix.name,
        "shape": matrix.shape,
        "dtype": matrix.dtype,
        "role": matrix.role.to_string(),
        "blocks": matrix.blocks.map(|[count, ..]| count),
        "block": matrix.blocks.map(|[_, rows, columns]| [rows, columns]),
    })
}
