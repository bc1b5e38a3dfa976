//! The candle face of `cargo xtask bench sweep`. It reads a JSON list of cells, races the adapter against candle's own
//! operations on each, and prints a JSON list of outcomes.

mod attention;
mod cell;
mod layers;
mod race;

use candle_core::{Result, bail};
use serde_json::{Value, json};

use crate::cell::Cell;

fn run(request: &Value) -> Result<Value> {
    let cell = &Cell::new(request)?;
    match request["family"].as_str() {
        Some("flash_attn" | "decode") => attention::batched(cell),
        Some("flash_attn_varlen") => attention::packed(cell),
        Some("paged") => attention::paged(cell),
        Some("append_kv") => attention::append(cell),
        Some("copy_pages") => attention::copy_pages(cell),
        Some("BlockSparseLinear") => layers::sparse(cell),
        Some("GroupedMatmul") => layers::experts(cell),
        Some("DeltaRule") => layers::delta_rule(cell),
        _ => bail!("family: {} is not known", request["family"]),
    }
}

fn main() -> serde_json::Result<()> {
    let requests: Vec<Value> = serde_json::from_reader(std::io::stdin())?;
    let outcome = |request| run(request).unwrap_or_else(|error| json!({ "failure": error.to_string() }));
    serde_json::to_writer(std::io::stdout(), &Vec::from_iter(requests.iter().map(outcome)))
}
