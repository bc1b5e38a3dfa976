//! The vector instruction sets, chosen at run time.

use pulp::{Simd, WithSimd};

use super::Packing;
use crate::Float;

/// An instruction set that this CPU can run.
#[derive(Clone, Copy, Debug)]
pub struct Isa(Kind);

#[derive(Clone, Copy, Debug)]
enum Kind {
    #[cfg(target_arch = "x86_64")]
    Avx512(pulp::x86::V4),
    #[cfg(target_arch = "x86_64")]
    Avx2(pulp::x86::V3),
    #[cfg(target_arch = "aarch64")]
    Neon(pulp::aarch64::Neon),
    /// Plain loops, which the compiler vectorises with what every processor of its target has, such as SSE2.
    Software128,
    #[cfg(any(test, feature = "software-vectors"))]
    Software256,
    #[cfg(any(test, feature = "software-vectors"))]
    Software512,
}

impl Isa {
    pub(super) fn available() -> Vec<Self> {
        let kinds = [
            #[cfg(target_arch = "x86_64")]
            pulp::x86::V4::try_new().map(Kind::Avx512),
            #[cfg(target_arch = "x86_64")]
            pulp::x86::V3::try_new().filter(|_| is_x86_feature_detected!("f16c")).map(Kind::Avx2),
            #[cfg(target_arch = "aarch64")]
            pulp::aarch64::Neon::try_new().map(Kind::Neon),
            Some(Kind::Software128),
            #[cfg(any(test, feature = "software-vectors"))]
            Some(Kind::Software256),
            #[cfg(any(test, feature = "software-vectors"))]
            Some(Kind::Software512),
        ];
        kinds.into_iter().flatten().map(Self).collect()
    }

    /// The start of its kernels' names.
    pub fn name(self) -> &'static str {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Kind::Avx512(_) => "avx512",
            #[cfg(target_arch = "x86_64")]
            Kind::Avx2(_) => "avx2",
            #[cfg(target_arch = "aarch64")]
            Kind::Neon(_) => "neon",
            Kind::Software128 if cfg!(target_arch = "x86_64") => "sse2",
            Kind::Software128 => "software128",
            #[cfg(any(test, feature = "software-vectors"))]
            Kind::Software256 => "software256",
            #[cfg(any(test, feature = "software-vectors"))]
            Kind::Software512 => "software512",
        }
    }

    /// Whether it goes by this name. The plain loops have one that is the same on every target.
    pub(super) fn is_named(self, name: &str) -> bool {
        name == self.name() || (name == "software128" && matches!(self.0, Kind::Software128))
    }

    /// The packings in which it can multiply `float`, fastest first.
    pub fn packings(self, float: Float) -> &'static [Packing] {
        match float {
            Float::F16 | Float::F32 => &[Packing::F32],
            Float::BF16 => self.packings_for_bf16(),
        }
    }

    fn packings_for_bf16(self) -> &'static [Packing] {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Kind::Avx512(_) if is_x86_feature_detected!("avx512bf16") => {
                // Only AMD's cores issue the dot product as often as an FMA. They alone have SSE4a.
                if is_x86_feature_detected!("sse4a") {
                    &[Packing::Bf16Pairs, Packing::F32]
                } else {
                    &[Packing::F32, Packing::Bf16Pairs]
                }
            }
            #[cfg(any(test, feature = "software-vectors"))]
            Kind::Software512 => &[Packing::F32, Packing::Bf16Pairs],
            _ => &[Packing::F32],
        }
    }

    /// Whether [`shuffle`](super::shuffle) is one instruction.
    pub fn shuffles_quickly(self) -> bool {
        !matches!(self.0, Kind::Software128)
    }

    /// Runs `job` compiled for this instruction set. Only code that is inlined into the job gains from it.
    #[inline]
    pub fn run<Job: WithSimd>(self, job: Job) -> Job::Output {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Kind::Avx512(simd) => Simd::vectorize(simd, job),
            #[cfg(target_arch = "x86_64")]
            // SAFETY: `available` found these features.
            Kind::Avx2(simd) => unsafe { super::vector::with_avx2(simd, job) },
            #[cfg(target_arch = "aarch64")]
            Kind::Neon(simd) => Simd::vectorize(simd, job),
            Kind::Software128 => pulp::Scalar128b.vectorize(job),
            #[cfg(any(test, feature = "software-vectors"))]
            Kind::Software256 => pulp::Scalar256b.vectorize(job),
            #[cfg(any(test, feature = "software-vectors"))]
            Kind::Software512 => pulp::Scalar512b.vectorize(job),
        }
    }

    /// The f32 lanes of a vector.
    pub fn lanes(self) -> usize {
        struct Lanes;
        impl WithSimd for Lanes {
            type Output = usize;

            fn with_simd<S: Simd>(self, _: S) -> usize {
                S::F32_LANES
            }
        }
        self.run(Lanes)
    }
}
