//! The GPU that the emulator presents, and the order in which it runs things.

use std::str::FromStr;

/// A GPU architecture.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    /// Ampere (A100).
    Sm80,
    /// Ampere (A10, RTX 30).
    Sm86,
    /// Ada (L4, RTX 40).
    Sm89,
    /// Hopper (H100, H200).
    Sm90a,
    /// Blackwell (B200), with no instruction beyond Hopper's portable ones.
    Sm100,
    /// Blackwell (RTX 50), likewise.
    Sm120,
    /// Blackwell (GB10), likewise.
    Sm121,
}

impl Target {
    /// The SMs that a GPU has by default: few, so that the loops of persistent kernels go round on small problems.
    pub const MULTIPROCESSORS: u32 = 4;
    pub(crate) const REGISTERS_PER_MULTIPROCESSOR: u32 = 65_536;

    pub(crate) fn capability(self) -> u32 {
        match self {
            Self::Sm80 => 80,
            Self::Sm86 => 86,
            Self::Sm89 => 89,
            Self::Sm90a => 90,
            Self::Sm100 => 100,
            Self::Sm120 => 120,
            Self::Sm121 => 121,
        }
    }

    pub(crate) fn max_shared_bytes(self) -> u32 {
        match self {
            Self::Sm80 => 163 << 10,
            Self::Sm86 | Self::Sm89 | Self::Sm120 | Self::Sm121 => 99 << 10,
            Self::Sm90a | Self::Sm100 => 227 << 10,
        }
    }

    /// The hardware keeps a kibibyte for each block.
    pub(crate) fn shared_bytes_per_multiprocessor(self) -> u32 {
        self.max_shared_bytes() + 1024
    }

    pub(crate) fn threads_per_multiprocessor(self) -> u32 {
        match self {
            Self::Sm80 | Self::Sm90a | Self::Sm100 => 2048,
            Self::Sm86 | Self::Sm89 | Self::Sm120 | Self::Sm121 => 1536,
        }
    }

    pub(crate) fn blocks_per_multiprocessor(self) -> u32 {
        match self {
            Self::Sm80 | Self::Sm90a | Self::Sm100 => 32,
            Self::Sm89 | Self::Sm120 | Self::Sm121 => 24,
            Self::Sm86 => 16,
        }
    }
}

impl FromStr for Target {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        match name {
            "sm_80" => Ok(Self::Sm80),
            "sm_86" => Ok(Self::Sm86),
            "sm_89" => Ok(Self::Sm89),
            "sm_90a" => Ok(Self::Sm90a),
            "sm_100a" => Ok(Self::Sm100),
            "sm_120" => Ok(Self::Sm120),
            "sm_121" => Ok(Self::Sm121),
            _ => Err(format!("unknown target `{name}`: expected sm_80, 86, 89, 90a, 100a, 120 or 121")),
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
