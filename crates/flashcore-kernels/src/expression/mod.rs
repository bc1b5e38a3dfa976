//! Users' own score and mask rules. Each part imports only those before it:
//!
//! - `node`: the operations, and a graph of them.
//! - `derivative`: a graph's derivatives, as more nodes.
//! - `diagonals` and `schedule`: how the CPU takes a routine through its registers.
//! - `program`: the routines of a pair of rules.
//! - `recorder`, `values`, `table`, `builder` and `long`: the typed way to write those.
//! - `captures`: the tensors and scalars that they read in one call.
//! - `scalars`, `reference` and `vectors`: their evaluation, for one lane, for one score in f64 and for a fragment.
//!   `cuda/expression` is the GPU's.

mod builder;
mod captures;
mod derivative;
mod diagonals;
mod long;
mod node;
mod program;
mod recorder;
mod reference;
mod scalars;
mod schedule;
mod table;
mod values;
mod vectors;

pub use captures::Captures;
pub(crate) use captures::{Bound, DeviceCaptures};
pub(crate) use diagonals::RowRun;
pub use long::Long;
pub(crate) use program::Routine;
pub use program::{MAX_TABLES, Rules, SharedRules};
pub use recorder::RuleBuilder;
pub(crate) use reference::Indices;
pub use table::Table;
pub use values::{Bool, Float, Int, Operand};
pub(crate) use vectors::{Evaluator, Grid, Strided};
