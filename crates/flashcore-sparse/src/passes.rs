//! Passes over lists of indices, on all of a CPU's threads or without one on the caller's.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};

use flashcore_runtime::Result;
use flashcore_runtime::check::try_zeroed;
use flashcore_runtime::cpu::Cpu;

/// The fewest items that are worth a task.
const LEAST_RUN: usize = 8 << 10;
const RUNS_PER_THREAD: usize = 4;
/// A radix sort may always use this many counters in each task.
const LEAST_RADIX: usize = 256;

fn for_each(cpu: Option<&Cpu>, tasks: usize, task: impl Fn(usize) + Sync) {
    match cpu {
        Some(cpu) => cpu.for_each(tasks, task),
        None => (0..tasks).for_each(task),
    }
}

fn task_count(cpu: Option<&Cpu>, count: usize, per_thread: usize) -> usize {
    (count / LEAST_RUN).clamp(1, per_thread * cpu.map_or(1, Cpu::threads))
}

/// One of `tasks` even runs of `0..count`.
fn run_of(count: usize, task: usize, tasks: usize) -> Range<usize> {
    count * task / tasks..count * (task + 1) / tasks
}

fn for_each_run(cpu: Option<&Cpu>, count: usize, task: impl Fn(Range<usize>) + Sync) {
    let tasks = task_count(cpu, count, RUNS_PER_THREAD);
    for_each(cpu, tasks, |at| task(run_of(count, at, tasks)));
}

/// Whether `holds` is true of all the runs that make up `0..count`.
pub(crate) fn all(cpu: Option<&Cpu>, count: usize, holds: impl Fn(Range<usize>) -> bool + Sync) -> bool {
    let has_failed = AtomicBool::new(false);
    for_each_run(cpu, count, |run| {
        if !holds(run) {
            has_failed.store(true, Relaxed);
        }
    });
    !has_failed.into_inner()
}

/// A list of `count` numbers, of which `fill` is given a run at a time.
pub(crate) fn filled(
    cpu: Option<&Cpu>,
    count: usize,
    fill: impl Fn(Range<usize>, &mut [u32]) + Sync,
) -> Result<Vec<u32>> {
    let mut list = try_zeroed::<u32>(&[count])?;
    let address = list.as_mut_ptr() as usize;
    for_each_run(cpu, count, |run| {
        // SAFETY: the runs lie inside the list, and do not overlap.
        let part = unsafe { std::slice::from_raw_parts_mut((address as *mut u32).add(run.start), run.len()) };
        fill(run, part);
    });
    Ok(list)
}

/// `list[number]` for each of `numbers`.
pub(crate) fn gathered(cpu: Option<&Cpu>, list: &[u32], numbers: &[u32]) -> Result<Vec<u32>> {
    filled(cpu, numbers.len(), |run, part| {
        for (item, &number) in part.iter_mut().zip(&numbers[run]) {
            *item = list[number as usize];
        }
    })
}

fn shared(list: &mut [u32]) -> &[AtomicU32] {
    // SAFETY: both types have one size and alignment, and the list stays borrowed.
    unsafe { &*(std::ptr::from_mut(list) as *const [AtomicU32]) }
}

/// Groups the numbers below `lines.len()` by their line, in order. Returns each line's start, and the numbers.
///
/// It is a radix sort whose digits are as long as keeps the tasks' counters in proportion to the input. With few
/// threads that is a counting sort.
pub(crate) fn sort_by_line(cpu: Option<&Cpu>, lines: &[u32], line_count: usize) -> Result<(Vec<u32>, Vec<u32>)> {
    let count = lines.len();
    let tasks = task_count(cpu, count, 1);
    let most_radix = (2 * (count + line_count) / tasks).max(LEAST_RADIX);
    if line_count <= most_radix {
        return counting_sort(cpu, [count, line_count, tasks], |at| (at as u32, lines[at] as usize));
    }
    let bits = line_count.next_power_of_two().ilog2();
    let digit_bits = bits.div_ceil(bits.div_ceil(most_radix.ilog2()));
    let radix = 1 << digit_bits;
    let mut order = counting_sort(cpu, [count, radix, tasks], |at| (at as u32, lines[at] as usize & (radix - 1)))?.1;
    for shift in (digit_bits..bits).step_by(digit_bits as usize) {
        let item = |at: usize| (order[at], (lines[order[at] as usize] >> shift) as usize & (radix - 1));
        order = counting_sort(cpu, [count, radix, tasks], item)?.1;
    }

    let mut starts = try_zeroed(&[line_count + 1])?;
    let shared_starts = shared(&mut starts);
    let lines_begun = |at: usize| order.get(at).map_or(line_count, |&number| lines[number as usize] as usize) + 1;
    for_each_run(cpu, count + 1, |run| {
        let mut before = run.start.checked_sub(1).map_or(0, lines_begun);
        for at in run {
            let begun = lines_begun(at);
            for start in &shared_starts[before..begun] {
                start.store(at as u32, Relaxed);
            }
            before = begun;
        }
    });
    Ok((starts, order))
}

/// Sorts `count` items, each a number and a digit below `radix`. Returns each digit's start, and the numbers.
fn counting_sort(
    cpu: Option<&Cpu>,
    [count, radix, tasks]: [usize; 3],
    item: impl Fn(usize) -> (u32, usize) + Sync,
) -> Result<(Vec<u32>, Vec<u32>)> {
    // The tasks before the last have their counters here. The last has its own in `starts`, one place on, where they
    // finish as each digit's end.
    let mut counters = try_zeroed(&[tasks - 1, radix])?;
    let mut starts = try_zeroed(&[radix + 1])?;
    let mut order = try_zeroed(&[count])?;
    let [counters, ends, sorted] = [&mut counters[..], &mut starts[1..], &mut order[..]].map(shared);
    let counters_of = |task: usize| if task + 1 == tasks { ends } else { &counters[task * radix..][..radix] };
    // Only one task at a time has a counter, so it needs no atomic addition.
    let advance = |counter: &AtomicU32| {
        let old = counter.load(Relaxed);
        counter.store(old + 1, Relaxed);
        old as usize
    };
    for_each(cpu, tasks, |task| {
        let own = counters_of(task);
        for at in run_of(count, task, tasks) {
            advance(&own[item(at).1]);
        }
    });

    // A prefix sum by digit and then by task turns the counts into places.
    let mut totals = try_zeroed(&[tasks])?;
    let totals = shared(&mut totals);
    for_each(cpu, tasks, |part| {
        let counts = (0..tasks).flat_map(|task| &counters_of(task)[run_of(radix, part, tasks)]);
        totals[part].store(counts.map(|count| count.load(Relaxed)).sum(), Relaxed);
    });
    for_each(cpu, tasks, |part| {
        let mut place: u32 = totals[..part].iter().map(|total| total.load(Relaxed)).sum();
        for digit in run_of(radix, part, tasks) {
            for task in 0..tasks {
                let counter = &counters_of(task)[digit];
                let counted = counter.load(Relaxed);
                counter.store(place, Relaxed);
                place += counted;
            }
        }
    });

    for_each(cpu, tasks, |task| {
        let own = counters_of(task);
        for at in run_of(count, task, tasks) {
            let (number, digit) = item(at);
            sorted[advance(&own[digit])].store(number, Relaxed);
        }
    });
    Ok((starts, order))
}

#[cfg(test)]
mod tests {
    use flashcore_runtime::{Backend, Device};

    use super::*;

    #[test]
    fn sorting_is_stable_with_any_threads_and_lines() {
        let mut random = fastrand::Rng::with_seed(1);
        for threads in [1, 2, 9] {
            let device = Device::cpu_with_threads(threads).unwrap();
            let Backend::Cpu(cpu) = Backend::of(&device) else { unreachable!() };
            for (count, line_count) in [(0, 0), (0, 5), (1, 1), (700, 3), (80_000, 1000), (80_000, 300_000)] {
                let lines = Vec::from_iter((0..count).map(|_| (random.f64().powi(3) * line_count as f64) as u32));
                let (starts, order) = sort_by_line(Some(cpu), &lines, line_count).unwrap();
                let mut wanted = Vec::from_iter(0..count as u32);
                wanted.sort_by_key(|&number| lines[number as usize]);
                assert!(order == wanted, "{count} numbers in {line_count} lines on {threads} threads");
                let start = |line| wanted.partition_point(|&number| lines[number as usize] < line) as u32;
                assert!(starts.into_iter().eq((0..=line_count as u32).map(start)));
            }
        }
    }
}
