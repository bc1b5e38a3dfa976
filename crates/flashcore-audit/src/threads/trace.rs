//! The instructions of one run, by loop and task, and how long many threads would take for them.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

/// Starting a parallel loop and waiting for its end takes a microsecond or two, or about this many instructions.
const LOOP_OVERHEAD: u64 = 20_000;

#[derive(Default)]
pub struct Trace {
    /// Those that the caller runs outside every loop.
    pub serial: u64,
    /// Those of each task of each loop.
    pub loops: Vec<Vec<u64>>,
}

impl Trace {
    pub fn total(&self) -> u64 {
        self.serial + self.loops.iter().flatten().sum::<u64>()
    }

    /// The instructions of the critical path, if each thread takes the next task as soon as it is free.
    pub fn span(&self, threads: usize) -> u64 {
        self.serial + self.loops.iter().map(|tasks| makespan(tasks, threads)).sum::<u64>()
    }

    /// Those outside every loop of two tasks or more.
    pub fn on_one_thread(&self) -> u64 {
        self.serial + self.loops.iter().filter(|tasks| tasks.len() == 1).flatten().sum::<u64>()
    }

    /// The place of the loop that has the most work.
    pub fn main_loop(&self) -> Option<usize> {
        (0..self.loops.len()).max_by_key(|&at| self.loops[at].iter().sum::<u64>())
    }
}

fn makespan(tasks: &[u64], threads: usize) -> u64 {
    let mut free_at = BinaryHeap::from(vec![Reverse(0); threads]);
    for task in tasks {
        free_at.peek_mut().expect("there is a thread").0 += task;
    }
    let overhead = if tasks.len() > 1 { LOOP_OVERHEAD } else { 0 };
    overhead + free_at.iter().map(|end| end.0).max().unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_task_that_starts_late_lengthens_the_span() {
        let trace = Trace { serial: 7, loops: vec![vec![100], vec![10, 10, 10, 500]] };
        assert_eq!(trace.total(), 637);
        assert_eq!(trace.span(2), 7 + 100 + LOOP_OVERHEAD + 510);
        assert_eq!(trace.on_one_thread(), 107);
        assert_eq!(trace.main_loop(), Some(1));
    }
}
