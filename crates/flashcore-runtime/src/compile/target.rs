//! GPU architectures, and what each can do. A new architecture is one row of [`Target::capabilities`].

use crate::check::invalid;
use crate::{Error, Mistake, Result};

/// A compute capability, as 10 · major + minor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Target(pub u32);

/// The instructions that reach an architecture's full tensor-core rate. Every target also runs `mma.sync`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TensorCores {
    /// Synchronous, a warp at a time, from registers: Ampere, Ada and consumer Blackwell.
    MmaSync,
    /// Asynchronous, a warpgroup at a time, from shared memory: Hopper.
    Wgmma,
    /// Asynchronous, into tensor memory: data-centre Blackwell. No kernel uses it yet.
    Tcgen05,
}

/// What kernels may ask of an architecture. They test these, and never its number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capabilities {
    /// Its fastest matrix instructions.
    pub tensor_cores: TensorCores,
    /// One SM's FLOPs a cycle in dense 16-bit products.
    pub flops_per_cycle: usize,
    /// The most warps that an SM holds.
    pub warps_per_sm: usize,
    /// Whether it has conversions and `mma.sync` for E4M3 and E5M2.
    pub has_fp8: bool,
    /// Whether it has programmatic dependent launch (PDL), by which a kernel sets itself up while the last one ends.
    pub has_pdl: bool,
}

impl Target {
    /// H100 and H200.
    pub const HOPPER: Self = Self(90);

    /// What it can do. An unknown target counts as the consumer part before it.
    pub fn capabilities(self) -> Capabilities {
        let (tensor_cores, flops_per_cycle, warps_per_sm) = match self.0 {
            80 => (TensorCores::MmaSync, 2048, 64),
            90 => (TensorCores::Wgmma, 4096, 64),
            100 | 103 => (TensorCores::Tcgen05, 8192, 64),
            101 | 110 => (TensorCores::Tcgen05, 8192, 48),
            _ => (TensorCores::MmaSync, 1024, 48),
        };
        Capabilities { tensor_cores, flops_per_cycle, warps_per_sm, has_fp8: self.0 >= 89, has_pdl: self.0 >= 90 }
    }

    /// Whether it runs the `sm90_` kernels, which use `wgmma`, TMA and clusters.
    pub fn has_wgmma(self) -> bool {
        self.capabilities().tensor_cores == TensorCores::Wgmma
    }
}

impl std::str::FromStr for Target {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let target = name
            .strip_prefix("sm_")
            .and_then(|rest| rest.trim_end_matches('a').parse().ok())
            .filter(|&number| number >= 80);
        target
            .map(Self)
            .ok_or_else(|| invalid(Mistake::Value, "target", "sm_80, sm_89, sm_90a or the like", format!("{name:?}")))
    }
}

/// The name that the compiler takes. `wgmma` and `tcgen05` exist only in the targets that end in `a`.
impl std::fmt::Display for Target {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let suffix = if self.capabilities().tensor_cores == TensorCores::MmaSync { "" } else { "a" };
        f.pad(&format!("sm_{}{suffix}", self.0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_target_has_its_suffix_however_it_was_spelled() {
        let names = ["sm_80", "sm_90", "sm_100", "sm_100a", "sm_120"];
        let shown = names.map(|name| name.parse::<Target>().unwrap().to_string());
        assert_eq!(shown, ["sm_80", "sm_90a", "sm_100a", "sm_100a", "sm_120"]);
    }
}
