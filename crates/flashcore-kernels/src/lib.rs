//! Fused attention and the gated delta rule: the problems, their validation, and the kernels that can serve them. It never
//! chooses among those.
//!
//! `problem` says what a call is, `expression` what users' own rules are, `cpu` and `gpu` say how each device reads it,
//! `schedule` how a GPU's blocks share it, and each operation has a folder.
//! Only what `flashcore-api` re-exports is stable.

mod append;
mod backward;
mod classes;
mod cpu;
pub mod delta;
mod expression;
mod forward;
mod gpu;
mod merge;
mod pages;
mod problem;
mod schedule;

pub use append::{Append, AppendCall, CacheUpdate, Rotary};
pub use backward::{
    Backward, BackwardCall, BackwardInputs, BackwardTrace, GradientViews, GradientsMut, TracedWorkTile,
    reference as backward_reference, trace_backward_schedule,
};
pub use classes::{Classify, ClassifyCall, ReadLists, ReadListsCall};
pub use forward::{SERIAL_COST, reference, trace_default_schedule};
pub use gpu::FILES;
pub use merge::{Merge, MergeCall, Parts as MergeParts};
pub use pages::{CopyPages, CopyPagesCall};
pub use problem::{Alignment, AttentionInputs, Call, Input, InputKind, Layout, Options, Problem, Results};
pub use schedule::{Trace, TracedItem};

/// Users' own score and mask rules.
pub mod rules {
    pub use crate::expression::{
        Bool, Captures, Float, Int, Long, MAX_TABLES, Operand, RuleBuilder, Rules, SharedRules, Table,
    };
}
