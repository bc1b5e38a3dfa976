//! Threads and vector helpers for the CPU kernels, which are written once over [`pulp::Simd`].

pub mod accum;
mod convert;
mod exp;
mod float8;
mod gemm;
mod isa;
mod lent;
mod microkernel;
mod packing;
mod peak;
mod pool;
mod rows;
mod runs;
mod scratch;
mod shares;
mod stored;
mod sync;
mod transpose;
mod vector;

use std::sync::{Arc, LazyLock};

pub use convert::{CACHE_LINE, HostArray, from_bytes, prefetch, prefetch_near, to_bytes};
pub use exp::{Exponential, exp2, tanh};
pub use float8::{E4M3, E5M2};
pub use gemm::{ColumnMajor, Layout, Lhs, Panel, Rhs, RowMajor, StridedRhs, gemm, gemm_f32, panel_width};
pub use isa::Isa;
pub use lent::Broadcast;
pub use microkernel::{Bf16Dot, Bf16Fma, F32Fma, MicroPanels, Microkernel, PANEL_VECTORS, Tile, tile_rows};
pub use packing::{Packing, pair_exact, pair_neighbours, pair_up};
pub use peak::fma_rate;
pub use pulp::{Scalar, Simd, WithSimd};
pub use rows::{HostRow, Terms, dot_rows, sum_rows};
pub use scratch::{Arena, Scratch};
pub use stored::{Stored, load_first};
pub use transpose::{Square, columns_of_square, transpose};
pub use vector::{MAX_LANES, mul_add, nonzero_bits, outlined, shuffle, sum_each};
#[cfg(target_arch = "x86_64")]
pub use vector::{is_avx2, is_avx512};

use self::pool::{MAX_THREADS, Pool};
use crate::check::invalid;
use crate::{Backend, Device, Mistake, Result};

/// Calls `task` with each index below `count`, on the calling thread.
pub type Recorder = fn(count: usize, task: &dyn Fn(usize));

/// What runs a CPU's loops in place of its pool.
#[derive(Clone, Copy)]
enum Host {
    Framework(Broadcast),
    Recorder(Recorder),
}

/// The host's cores.
#[derive(Clone)]
pub struct Cpu {
    pool: Arc<Pool>,
    /// A host's threads and their number, which then work in place of the pool.
    lent: Option<(Host, usize)>,
    /// How many of the best instruction sets it leaves unused.
    unused_isas: usize,
}

impl Cpu {
    /// A thread for each core, or the caller alone if no others can start.
    pub(crate) fn shared() -> Self {
        static SHARED: LazyLock<Cpu> = LazyLock::new(|| {
            let cores = std::thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS);
            Cpu::with_threads(cores).or_else(|_| Cpu::with_threads(1)).expect("one thread needs no other to start")
        });
        SHARED.clone()
    }

    pub(crate) fn with_threads(threads: usize) -> Result<Self> {
        if !(1..=MAX_THREADS).contains(&threads) {
            return Err(invalid(Mistake::Value, "threads", format!("1 to {MAX_THREADS}"), threads));
        }
        let pool = Pool::new(threads).map_err(|error| {
            invalid(Mistake::Value, "threads", "as many as can start", format!("{threads}: {error}"))
        })?;
        Ok(Self { pool: Arc::new(pool), lent: None, unused_isas: 0 })
    }

    pub(crate) fn on_lent_threads(threads: usize, broadcast: Broadcast) -> Result<Self> {
        Ok(Self { lent: Some((Host::Framework(broadcast), threads.clamp(1, MAX_THREADS))), ..Self::with_threads(1)? })
    }

    /// A device that cuts its work for this many threads and gives each loop to `recorder`, to count what they would do.
    pub fn recorded(&self, threads: usize, recorder: Recorder) -> Result<Device> {
        let lent = Some((Host::Recorder(recorder), threads.clamp(1, MAX_THREADS)));
        Ok(Device(Backend::Cpu(Self { lent, unused_isas: self.unused_isas, ..Self::with_threads(1)? })))
    }

    pub(crate) fn shares_threads_with(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.pool, &other.pool)
    }

    /// The threads that share its work, the caller among them.
    pub fn threads(&self) -> usize {
        self.lent.map_or(self.pool.threads(), |(_, threads)| threads)
    }

    /// What a kernel that is built for it may depend on. Unlike a clone, this keeps no thread alive.
    pub fn identity(&self) -> [usize; 2] {
        [self.threads(), self.unused_isas]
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
        Isa::available().split_off(self.unused_isas)
    }

    /// A device with as many threads that uses nothing better than this instruction set.
    pub fn limited_to(&self, isa: &str) -> Result<Device> {
        let available = Isa::available();
        let Some(unused_isas) = available.iter().position(|available| available.is_named(isa)) else {
            let names: Vec<_> = available.into_iter().map(Isa::name).collect();
            return Err(invalid(Mistake::Value, "isa", format!("one of {}", names.join(", ")), isa));
        };
        Ok(Device(Backend::Cpu(Self { unused_isas, ..Self::with_threads(self.threads())? })))
    }

    /// Calls `task` with each index below `count`. Threads take indices in order, so put long tasks first.
    pub fn for_each(&self, count: usize, task: impl Fn(usize) + Sync) {
        match self.lent {
            Some((Host::Framework(broadcast), threads)) => lent::for_each(broadcast, threads, count, &task),
            Some((Host::Recorder(recorder), _)) => recorder(count, &task),
            None => self.pool.for_each(count, &task),
        }
    }
}
