//! What the tuned CPU kernels of both passes can be set to, and how their threads share memory.

use flashcore_runtime::cpu::{Cpu, Isa, Packing};
use flashcore_runtime::{Rank, Scope, Tier};

/// The most rows in a block, for the tuner to choose from. Each block packs all its keys, so taller ones pack less.
const HEIGHTS: [usize; 4] = [96, 192, 384, 768];

#[derive(Clone, Copy)]
pub(crate) struct Configuration {
    pub isa: Isa,
    /// One of `isa`'s, for the problem's type.
    pub packing: Packing,
    pub height: usize,
}

impl Configuration {
    /// Each with its name and rank. `offer` gives an instruction set's packings, the best first, and its usual height.
    pub fn all(
        cpu: &Cpu,
        scope: Scope,
        operation: &str,
        offer: impl Fn(Isa) -> (&'static [Packing], usize),
    ) -> Vec<(String, Rank, Self)> {
        let mut configurations = Vec::new();
        for (index, isa) in cpu.isas().into_iter().enumerate() {
            let (packings, usual_height) = offer(isa);
            let mut heights = vec![usual_height];
            if scope == Scope::All && index == 0 {
                heights.extend(HEIGHTS.into_iter().filter(|&height| height != usual_height));
            }
            for (place, &packing) in packings.iter().enumerate() {
                for &height in &heights {
                    let suffix = if height == usual_height { String::new() } else { format!("_rows{height}") };
                    let name = format!("{}_{operation}{}{suffix}", isa.name(), packing.suffix());
                    let cost = (1 + place) as f64 / isa.lanes() as f64;
                    configurations.push((
                        name,
                        Rank { tier: Tier::of_isa(index), cost },
                        Self { isa, packing, height },
                    ));
                }
            }
        }
        configurations
    }
}

/// Memory of which each thread takes its own parts.
pub(crate) struct Shared<T>(pub *mut T);

// SAFETY: `part` leaves it to its callers to keep threads apart.
unsafe impl<T: Send> Sync for Shared<T> {}

impl<T> Shared<T> {
    /// # Safety
    /// The memory has these items, and nothing else uses them while the result lives.
    pub unsafe fn part<'a>(&self, first: usize, count: usize) -> &'a mut [T] {
        // SAFETY: the caller's promise.
        unsafe { std::slice::from_raw_parts_mut(self.0.add(first), count) }
    }
}
