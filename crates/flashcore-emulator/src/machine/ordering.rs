//! What an access does, and what it or a fence asks of the memory model.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Access {
    Read,
    Write,
    /// A write of shared memory by `cp.async`, which needs a proxy fence as an ordinary write does.
    CopyWrite,
    Atomic,
    /// An atomic addition of floating-point numbers, whose result depends on the order.
    Sum,
    /// A read of shared memory by `wgmma` or a bulk store, which sees ordinary writes only through a proxy fence.
    ProxyRead,
    BarrierInit,
    BarrierUse,
    /// A use by a copy, which needs a proxy fence as a `ProxyRead` does.
    BarrierSignal,
    BarrierEnd,
}

impl Access {
    pub fn writes(self) -> bool {
        matches!(self, Self::Write | Self::CopyWrite | Self::Atomic | Self::Sum | Self::BarrierInit | Self::BarrierEnd)
    }

    /// The words for a lack of order between the two.
    pub fn unordered_after(self, earlier: Self) -> &'static str {
        if [self, earlier] == [Self::Sum; 2] {
            return "makes the result depend on timing, as it is not ordered after";
        }
        "is not ordered after"
    }
}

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
    /// A bulk copy goes through the asynchronous proxy.
    pub is_bulk: bool,
    /// `ld.global.nc` goes through a cache that the launch's own writes do not reach.
    pub is_non_coherent: bool,
}
