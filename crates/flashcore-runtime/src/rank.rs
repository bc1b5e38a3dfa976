//! The order in which dispatch prefers the kernels that serve a problem.

use std::cmp::Ordering;

use crate::compile::Target;

/// A kernel's class of preference. Cost models of different kernels disagree in scale, so a tier outranks any cost.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tier {
    /// Written for this hardware and this kind of problem.
    Preferred,
    /// May win, but only a measurement can tell. The tuner tries it.
    Alternative,
    /// Written for older hardware. It is dispatched or tuned only when no kernel of a higher tier serves.
    Fallback,
    /// The plain kernel that serves every problem.
    Portable,
}

impl Tier {
    /// That of a kernel on `mma.sync`, which stops near 63% of the peak where there is `wgmma`.
    pub fn of_mma_sync(target: Target) -> Self {
        if target.has_wgmma() { Self::Fallback } else { Self::Preferred }
    }

    /// That of a CPU kernel for the instruction set at this index of [`Cpu::isas`](crate::cpu::Cpu::isas).
    pub fn of_isa(index: usize) -> Self {
        if index == 0 { Self::Preferred } else { Self::Fallback }
    }
}

/// A candidate's place among those of one problem, lowest first: by tier, then by cost.
#[derive(Clone, Copy, Debug)]
pub struct Rank {
    /// Its class of preference.
    pub tier: Tier,
    /// A model's estimate of its work. It is not a time.
    pub cost: f64,
}

impl Rank {
    /// That of each device's portable kernel.
    pub const PORTABLE: Self = Self { tier: Tier::Portable, cost: f64::INFINITY };

    /// One in the highest tier.
    pub fn preferred(cost: f64) -> Self {
        Self { tier: Tier::Preferred, cost }
    }
}

impl Ord for Rank {
    fn cmp(&self, other: &Self) -> Ordering {
        self.tier.cmp(&other.tier).then(self.cost.total_cmp(&other.cost))
    }
}

impl PartialOrd for Rank {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Rank {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Rank {}
