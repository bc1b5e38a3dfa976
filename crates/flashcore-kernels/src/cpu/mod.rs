//! How the CPU reads a call, in parts that any pass over its scores can share. Each imports only those before it:
//!
//! - `configuration`: what a tuned kernel can be set to.
//! - `batch`, `call` and `serving`: its lengths and pages, and its values one at a time.
//! - `padding`: the rows of the results that no query has.
//! - `rows`, `prefetcher` and `block`: rows of a tensor, their way into cache, and the queries that are taken together.
//! - `dropout`: the weights that are dropped.
//! - `selection`: a call with selected keys, as one without.
//! - `fragment` and `places`: scores in vectors, and a user's rules over them.
//! - `mask_summary` and `visibility`: which tiles of scores are empty, full or partial, and what a partial one hides.
//! - `rules`: how dot products become logits.
//! - `packed` and `products`: a tile's rows as an operand, and its two products with a panel of queries.
//! - `combine`: the parts of a row's softmax, put together.

mod batch;
mod block;
mod call;
mod combine;
mod configuration;
mod dropout;
mod fragment;
mod mask_summary;
mod packed;
mod padding;
mod places;
mod prefetcher;
mod products;
mod rows;
mod rules;
mod selection;
mod serving;
mod visibility;

pub(crate) use batch::{HostBatch, Sequence};
pub(crate) use block::Block;
pub(crate) use call::{CpuInputs, Query, write_row};
pub(crate) use combine::{PartialOutput, SoftmaxStats};
pub(crate) use configuration::{Configuration, Shared};
pub(crate) use dropout::Dropper;
pub(crate) use fragment::{AcrossQueries, AlongKeys, Fragment, VECTORS_AT_ONCE};
pub(crate) use mask_summary::MaskSummary;
pub(crate) use packed::Packed;
pub(crate) use places::Places;
pub(crate) use prefetcher::Prefetcher;
pub(crate) use products::{KeyRanges, panel_rows};
pub(crate) use rows::{MAX_ROWS, Rows, TILE_KEYS, with_usual_count};
pub(crate) use rules::{Rules, Weigher};
pub(crate) use selection::{Biases, with_selection};
pub(crate) use visibility::{Class, Tile, Visibility};
