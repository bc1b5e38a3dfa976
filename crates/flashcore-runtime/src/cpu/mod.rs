//! Threads and vector helpers for the CPU kernels, which are written once over [`pulp::Simd`].

mod convert;
mod exp;
mod isa;
mod panel;
mod peak;
mod scratch;

use std::sync::{Arc, LazyLock};

pub use convert::{HostArray, from_bytes, to_bytes};
pub use exp::{exp2, exp2_each};
pub use isa::Isa;
pub use panel::{PANEL_VECTORS, Panel, Scalars, multiply, panel_width, tile_rows};
pub use peak::fma_peak;
pub use pulp::{Simd, WithSimd};
use rayon::prelude::*;
pub use scratch::{Arena, Scratch};

use crate::check::invalid;
use crate::{Mistake, Result};

const MAX_THREADS: usize = 1024;

/// The host's cores.
#[derive(Clone)]
pub struct Cpu {
    /// `None` stands for the pool of whichever thread calls.
    pool: Option<Arc<rayon::ThreadPool>>,
}

impl Cpu {
    pub(crate) fn shared() -> Self {
        Self { pool: None }
    }

    pub(crate) fn with_threads(threads: usize) -> Result<Self> {
        if !(1..=MAX_THREADS).contains(&threads) {
            return Err(invalid(Mistake::Value, "threads", format!("1 to {MAX_THREADS}"), threads));
        }
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build();
        let pool = pool.map_err(|error| {
            invalid(Mistake::Value, "threads", "as many as can start", format!("{threads}: {error}"))
        })?;
        Ok(Self { pool: Some(Arc::new(pool)) })
    }

    pub(crate) fn shares_threads_with(&self, other: &Self) -> bool {
        self.pool.as_ref().map(Arc::as_ptr) == other.pool.as_ref().map(Arc::as_ptr)
    }

    /// The threads that share its work.
    pub fn threads(&self) -> usize {
        self.pool.as_ref().map_or_else(rayon::current_num_threads, |pool| pool.current_num_threads())
    }

    /// Its model, as the system names it.
    pub fn name(&self) -> &'static str {
        static NAME: LazyLock<String> = LazyLock::new(|| {
            let details = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
            let model = details.lines().find_map(|line| line.strip_prefix("model name")?.split_once(':'));
            model.map_or(std::env::consts::ARCH, |(_, name)| name.trim()).into()
        });
        &NAME
    }

    /// The instruction sets that it can run, best first.
    pub fn isas(&self) -> Vec<Isa> {
        Isa::available()
    }

    /// Calls `task` with each index below `count`. Threads take indices in order, so put long tasks first.
    pub fn for_each(&self, count: usize, task: impl Fn(usize) + Sync) {
        use std::sync::atomic::{AtomicUsize, Ordering};
        let workers = self.threads().min(count);
        if workers <= 1 {
            return (0..count).for_each(task);
        }
        let next = AtomicUsize::new(0);
        let claim = || Some(next.fetch_add(1, Ordering::Relaxed)).filter(|&index| index < count);
        let share =
            || (0..workers).into_par_iter().with_max_len(1).for_each(|_| std::iter::from_fn(claim).for_each(&task));
        self.pool.as_ref().map_or_else(share, |pool| pool.install(share));
    }
}
