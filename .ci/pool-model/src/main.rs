//! Runs the runtime's own `pool.rs` under loom, which tries the interleavings and the stale reads that the memory model
//! allows, and fails on a data race, a deadlock or a thread that never ends.

#[path = "../../../crates/flashcore-runtime/src/cpu/pool.rs"]
#[allow(dead_code)]
mod pool;
mod sync;

use std::sync::atomic::{AtomicUsize, Ordering};

use loom::cell::UnsafeCell;
use loom::sync::{Arc, Condvar, Mutex};
use pool::Pool;

/// A count for each index, with no synchronisation but the pool's.
struct Visits(Vec<UnsafeCell<usize>>);

// SAFETY: loom checks each access, and fails the model at a race.
unsafe impl Sync for Visits {}

impl Visits {
    fn add(&self, index: usize) {
        // SAFETY: as above.
        self.0[index].with_mut(|count| unsafe { *count += 1 });
    }

    fn are_all(&self, wanted: usize) -> bool {
        // SAFETY: as above.
        self.0.iter().all(|count| count.with(|count| unsafe { *count }) == wanted)
    }
}

/// Each index is taken once in each loop, and the caller sees what the helpers wrote.
fn run_loops(pool: &Pool, loops: usize, indices: usize) {
    let visits = Visits((0..indices).map(|_| UnsafeCell::new(0)).collect());
    for done in 1..=loops {
        pool.for_each(indices, &|index| visits.add(index));
        assert!(visits.are_all(done));
    }
}

fn loops_follow_each_other() {
    run_loops(&Pool::new(2).unwrap(), 2, 2);
}

fn two_helpers_share_a_loop() {
    run_loops(&Pool::new(3).unwrap(), 1, 3);
}

fn two_callers_share_a_helper() {
    let pool = Arc::new(Pool::new(2).unwrap());
    let other_pool = pool.clone();
    let other = loom::thread::spawn(move || run_loops(&other_pool, 1, 2));
    run_loops(&pool, 1, 2);
    other.join().unwrap();
}

/// Each task waits for the other, so a helper that sleeps through a loop is a deadlock.
fn no_wake_up_is_lost() {
    let arrived = Mutex::new(0);
    let changed = Condvar::new();
    Pool::new(2).unwrap().for_each(2, &|_| {
        let mut count = arrived.lock().unwrap();
        *count += 1;
        changed.notify_all();
        while *count < 2 {
            count = changed.wait(count).unwrap();
        }
    });
}

/// The runs grow steeply with the times that a thread may be interrupted, and most faults need two or fewer.
fn check(name: &str, preemptions: usize, scenario: fn()) {
    static RUNS: AtomicUsize = AtomicUsize::new(0);
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(preemptions);
    for lingers in [false, true] {
        sync::LINGERS.store(lingers, Ordering::Relaxed);
        model.check(move || {
            RUNS.fetch_add(1, Ordering::Relaxed);
            scenario();
        });
    }
    println!("{name}: sound in {} runs", RUNS.swap(0, Ordering::Relaxed));
}

fn main() {
    check("loops follow each other", 3, loops_follow_each_other);
    check("no wake-up is lost", 4, no_wake_up_is_lost);
    check("two helpers share a loop", 2, two_helpers_share_a_loop);
    check("two callers share a helper", 2, two_callers_share_a_helper);
}
