//! What an access or a fence asks of the memory model.

/// The threads with which a strong access or a fence synchronises.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Scope {
    Block,
    Cluster,
    Gpu,
}

/// The default is a weak access, which synchronises with nothing.
#[derive(Clone, Copy, Default)]
pub(crate) struct Ordering {
    /// Only a strong access has one: a relaxed, volatile, acquiring, releasing or atomic one.
    pub scope: Option<Scope>,
    pub acquires: bool,
    pub releases: bool,
}
