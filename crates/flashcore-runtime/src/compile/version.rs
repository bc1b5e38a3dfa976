//! NVRTC's versions, and the miscompiles that NVIDIA has documented in them.

use super::Target;

/// The major, minor and build numbers of an NVRTC, as in the name of its wheel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(pub u32, pub u32, pub u32);

/// From the release notes of CUDA 13.2 Update 2 and 13.3. They do not say when the second began.
const MISCOMPILES: [(std::ops::Range<Version>, &str); 2] = [
    (Version(12, 8, 0)..Version(13, 2, 86), "may leave stale registers after nested divergence"),
    (Version(0, 0, 0)..Version(13, 3, 0), "may reuse the A registers of a wgmma in flight"),
];

impl Version {
    /// The soundest that compiles for `target`, and whose machine code a driver of this major version loads. It may be
    /// newer in its minor version than the driver, which then cannot compile its PTX and has no need to.
    pub(super) fn recommended(driver_major: u32, target: Target) -> Self {
        const SOUND: Version = Version(13, 4, 92);
        const LAST_BEFORE_12_8: Version = Version(12, 6, 85);
        const LAST_OF_12: Version = Version(12, 9, 86);
        match driver_major {
            13.. => SOUND,
            _ if LAST_BEFORE_12_8.compiles_for(target) => LAST_BEFORE_12_8,
            _ => LAST_OF_12,
        }
    }

    /// What pip calls NVIDIA's wheel of it.
    pub fn wheel(self) -> String {
        format!("nvidia-cuda-nvrtc{}=={self}", if self.0 == 12 { "-cu12" } else { "" })
    }

    /// What it is documented to get wrong.
    pub fn miscompiles(self) -> Vec<&'static str> {
        MISCOMPILES.iter().filter(|(versions, _)| versions.contains(&self)).map(|(_, effect)| *effect).collect()
    }

    /// The best is the least: the soundest, and of those the newest.
    pub(super) fn rank(self) -> impl Ord {
        (self.miscompiles().len(), std::cmp::Reverse(self))
    }

    pub(super) fn compiles_for(self, target: Target) -> bool {
        self >= match target.0 {
            ..=90 => Self(12, 0, 0),
            100 | 101 | 120 => Self(12, 8, 0),
            103 | 121 => Self(12, 9, 0),
            _ => Self(13, 0, 0),
        }
    }

    /// That of the compiler that wrote `ptx`, whose opening comment has a line like "…, release 13.4, V13.4.92".
    pub(super) fn of_ptx(ptx: &str) -> Option<Self> {
        let (_, rest) = ptx.split_once("Cuda compilation tools")?.1.split_once(", V")?;
        Self::parse(rest.split_whitespace().next()?)
    }

    pub(super) fn parse(text: &str) -> Option<Self> {
        let mut numbers = text.splitn(3, '.').map(|number| number.parse().ok());
        Some(Self(numbers.next()??, numbers.next()??, numbers.next()??))
    }
}

impl std::fmt::Display for Version {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{}.{}.{}", self.0, self.1, self.2)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_soundest_comes_first_and_then_the_newest() {
        let best_first = ["13.4.92", "13.3.33", "13.2.86", "12.6.85", "13.2.78", "13.0.88", "12.8.93"];
        let mut versions = best_first.map(|text| Version::parse(text).unwrap());
        versions.sort();
        versions.sort_by_key(|version| version.rank());
        assert_eq!(versions.map(|version| version.to_string()), best_first);
    }

    #[test]
    fn the_recommended_wheel_suits_the_driver_and_the_gpu() {
        let wheel = |driver, target| Version::recommended(driver, Target(target)).wheel();
        assert_eq!(wheel(13, 90), "nvidia-cuda-nvrtc==13.4.92");
        assert_eq!(wheel(12, 90), "nvidia-cuda-nvrtc-cu12==12.6.85");
        assert_eq!(wheel(12, 120), "nvidia-cuda-nvrtc-cu12==12.9.86");
    }
}
