//! A loop over items that are too short to be a task each.

use std::ops::Range;

use super::Cpu;

/// Streaming this many values takes about a microsecond, which is worth handing to another thread.
const VALUES_PER_RUN: usize = 8 << 10;
/// With fewer runs than this in all, waking other threads costs more than they give.
const LEAST_SHARED_RUNS: usize = 4;

impl Cpu {
    /// Calls `task` with runs of neighbouring indices, which together are those below `count`. The work of an index
    /// is about that of reading `values_each` values.
    pub fn for_each_run(&self, count: usize, values_each: usize, task: impl Fn(Range<usize>) + Sync) {
        if count.saturating_mul(values_each) < LEAST_SHARED_RUNS * VALUES_PER_RUN {
            return task(0..count);
        }
        let length = VALUES_PER_RUN.div_ceil(values_each);
        self.for_each_in_shares(count.div_ceil(length), |run| task(run * length..count.min((run + 1) * length)));
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};

    use super::*;

    #[test]
    fn each_index_is_in_one_run() {
        let cpu = Cpu::with_threads(3).unwrap();
        for (count, values_each) in [(0, 5), (7, 0), (7, 100), (1, usize::MAX), (50, 1000), (11, 100_000)] {
            let visits: Vec<_> = (0..count).map(|_| AtomicUsize::new(0)).collect();
            cpu.for_each_run(count, values_each, |run| {
                visits[run].iter().for_each(|visits| _ = visits.fetch_add(1, Ordering::Relaxed));
            });
            assert!(visits.into_iter().all(|visits| visits.into_inner() == 1));
        }
    }
}
