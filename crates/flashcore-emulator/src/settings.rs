//! The GPU that the emulator presents, and the order in which it runs things.

use std::str::FromStr;

/// A GPU architecture.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    /// Ampere (A100).
    Sm80,
    /// Ada (L4, RTX 40).
    Sm89,
    /// Hopper (H100, H200).
    Sm90a,
}

impl Target {
    /// Few, so that the loops of persistent kernels go round on small problems.
    pub(crate) const MULTIPROCESSORS: u32 = 4;
    pub(crate) const REGISTERS_PER_MULTIPROCESSOR: u32 = 65_536;

    pub(crate) fn capability(self) -> u32 {
        match self {
            Self::Sm80 => 80,
            Self::Sm89 => 89,
            Self::Sm90a => 90,
        }
    }

    pub(crate) fn max_shared_bytes(self) -> u32 {
        match self {
            Self::Sm80 => 163 << 10,
            Self::Sm89 => 99 << 10,
            Self::Sm90a => 227 << 10,
        }
    }

    /// The hardware keeps a kibibyte for each block.
    pub(crate) fn shared_bytes_per_multiprocessor(self) -> u32 {
        self.max_shared_bytes() + 1024
    }

    pub(crate) fn threads_per_multiprocessor(self) -> u32 {
        if self == Self::Sm89 { 1536 } else { 2048 }
    }

    pub(crate) fn blocks_per_multiprocessor(self) -> u32 {
        if self == Self::Sm89 { 24 } else { 32 }
    }
}

impl FromStr for Target {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        match name {
            "sm_80" => Ok(Self::Sm80),
            "sm_89" => Ok(Self::Sm89),
            "sm_90a" => Ok(Self::Sm90a),
            _ => Err(format!("unknown target `{name}`: expected sm_80, sm_89 or sm_90a")),
        }
    }
}

/// When copies land and in which order warps and blocks run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Schedule {
    /// Each warp runs until it waits, and a copy lands only when no warp can go on.
    #[default]
    Late,
    /// Blocks, warps and copies advance in an order drawn from this seed.
    Seeded(u64),
}

impl FromStr for Schedule {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        match name {
            "late" => Ok(Self::Late),
            _ => name
                .parse()
                .map(Self::Seeded)
                .map_err(|_| format!("unknown schedule `{name}`: expected late or a seed")),
        }
    }
}
