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
}

impl Change {
    /// The changes that apply to the instruction whose opcode starts `origin`. Most have none.
    pub(crate) fn all_for(origin: &str) -> &'static [Self] {
        let opcode = origin.split(' ').next().unwrap_or_default();
        let has = |word: &str| opcode.split('.').any(|own| own == word);
        match opcode.split('.').next().unwrap_or_default() {
            "mbarrier" if has("try_wait") => &[Self::Remove, Self::OtherParity],
            "mbarrier" if has("init") => &[Self::Remove, Self::Count(1), Self::Count(-1)],
            "mbarrier" if has("expect_tx") => &[Self::Remove, Self::Count(16), Self::Count(-16)],
            "mbarrier" | "bar" | "barrier" | "fence" => &[Self::Remove],
            "wgmma" | "cp" if has("wait_group") => &[Self::Remove, Self::OneMorePending],
            "wgmma" | "cp" if has("fence") || has("commit_group") || has("wait_all") => &[Self::Remove],
            "griddepcontrol" if has("wait") => &[Self::Remove],
            "setmaxnreg" if has("dec") => &[Self::Remove],
            _ => &[],
        }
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
