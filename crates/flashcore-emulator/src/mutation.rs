//! Deliberate faults in a kernel's synchronisation, to show that the emulator would catch real ones.

use serde::{Deserialize, Serialize};

/// What a [`Mutation`] does to its instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Change {
    /// It does nothing; a wait succeeds at once.
    Remove,
    /// A wait leaves one more group unfinished.
    OneMorePending,
    /// A wait is for the other phase.
    OtherParity,
    /// A count of arrivals or bytes is this much larger.
    Count(i32),
    /// A wait for bulk stores covers their reads and not their writes.
    ReadsOnly,
    /// A load or an atomic does not acquire.
    NoAcquire,
    /// A store or an atomic does not release.
    NoRelease,
    /// An access or a fence for the whole GPU is only for its block.
    BlockScope,
}

impl Change {
    /// The changes that apply to the instruction whose opcode starts `origin`. Most have none.
    pub(crate) fn all_for(origin: &str) -> Vec<Self> {
        let opcode = origin.split(' ').next().unwrap_or_default();
        let has = |word: &str| opcode.split('.').any(|own| own == word);
        let mut changes = match opcode.split('.').next().unwrap_or_default() {
            "mbarrier" if has("try_wait") => vec![Self::Remove, Self::OtherParity],
            "mbarrier" if has("init") => vec![Self::Remove, Self::Count(1), Self::Count(-1)],
            "mbarrier" if has("expect_tx") => vec![Self::Remove, Self::Count(16), Self::Count(-16)],
            "mbarrier" | "bar" | "barrier" | "fence" | "membar" => vec![Self::Remove],
            "cp" if has("wait_group") && has("bulk") && !has("read") => {
                vec![Self::Remove, Self::OneMorePending, Self::ReadsOnly]
            }
            "wgmma" | "cp" if has("wait_group") => vec![Self::Remove, Self::OneMorePending],
            "wgmma" | "cp" if has("fence") || has("commit_group") || has("wait_all") => vec![Self::Remove],
            "ld" if has("acquire") => vec![Self::Remove, Self::NoAcquire],
            "st" | "red" if has("release") => vec![Self::Remove, Self::NoRelease],
            "atom" if has("acq_rel") => vec![Self::NoAcquire, Self::NoRelease],
            "atom" if has("acquire") => vec![Self::NoAcquire],
            "atom" if has("release") => vec![Self::NoRelease],
            "griddepcontrol" if has("wait") => vec![Self::Remove],
            "setmaxnreg" if has("dec") => vec![Self::Remove],
            _ => Vec::new(),
        };
        if !changes.is_empty() && (has("gpu") || has("gl") || has("sys")) {
            changes.push(Self::BlockScope);
        }
        changes
    }
}

/// A change to every copy of one instruction of a kernel's source.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Mutation {
    /// The kernel's name.
    pub kernel: String,
    /// The opcode, and the CUDA source line with each call that it was inlined into.
    pub origin: String,
    /// What is done to it.
    pub change: Change,
}
