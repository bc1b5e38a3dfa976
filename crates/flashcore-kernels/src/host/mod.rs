//! How the CPU reads a call: its lengths and pages, then its rows.

mod batch;
mod call;

pub(crate) use batch::{HostBatch, Sequence};
pub(crate) use call::{Host, Query, write_row};
