//! Spoils each wait, fence and barrier of the product kernels in turn. The emulator must notice.

use std::collections::BTreeMap;
use std::path::Path;

use flashcore_api::{Device, PlanCache};
use flashcore_audit::cases::mutant_cases;
use flashcore_audit::counters::profiled;
use flashcore_bench::operation::Planned;
use flashcore_bench::workload::Workload;
use flashcore_emulator::{Change, Conditions, Mutation, Schedule, set_conditions, take_outcome};
use flashcore_runtime::compile::File;
use flashcore_runtime::testing::is_full;

const QUICK_MUTANTS: usize = 40;
const SHARED_HEADERS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../flashcore-runtime/cuda/flashcore");
/// An opcode, and the comment with which a line of CUDA says that its instruction of that kind is redundant. Such
/// instructions stay where they are part of a shared routine, or ptxas and NVIDIA's own kernels expect them.
const EXCUSES: [(&str, &str); 6] = [
    // By the PTX ISA, one is due only after an access to the registers, other than by a wgmma of the same shape.
    ("wgmma.fence", "// Already fenced."),
    ("wgmma.commit_group", "// Spare commit: "),
    ("wgmma.wait_group", "// Spare wait: "),
    ("mbarrier.try_wait", "// Spare wait: "),
    ("fence.proxy", "// Spare fence: "),
    ("bar.", "// Spare barrier: "),
];
/// By the PTX ISA, `bar.sync`, and `barrier.cluster` without `.relaxed`, order all earlier accesses.
const REDUNDANT_OPCODE: &str = "fence.mbarrier_init";

/// The lines at a place such as `consumer.cuh:65`. An origin names no folder, so there can be several.
fn lines_at(place: &str) -> Vec<String> {
    let Some((name, line)) = place.split_once(':') else { return Vec::new() };
    let line: usize = line.parse().unwrap();
    let files = [flashcore_kernels::FILES, flashcore_sparse::FILES].into_iter().flat_map(File::all_in);
    let namesakes = files.filter(|file| file.0.rsplit('/').next() == Some(name));
    let shared = std::fs::read_to_string(Path::new(SHARED_HEADERS).join(name)).ok();
    let texts = namesakes.map(|file| file.1).chain(shared.as_deref());
    texts.filter_map(|text| text.lines().nth(line - 1)).map(String::from).collect()
}

fn is_excused(mutation: &Mutation) -> bool {
    let lines: Vec<String> = mutation.origin.split(" < ").skip(1).flat_map(lines_at).collect();
    let applies = |(opcode, comment): &(&str, &str)| {
        mutation.origin.starts_with(opcode) && lines.iter().any(|line| line.contains(comment))
    };
    let weakens = matches!(mutation.change, Change::Remove | Change::OneMorePending);
    weakens && (mutation.origin.starts_with(REDUNDANT_OPCODE) || EXCUSES.iter().any(applies))
}

/// `FLASHCORE_MUTANTS` narrows the test to the cases or kernels whose names hold its text.
fn filter() -> Option<String> {
    std::env::var("FLASHCORE_MUTANTS").ok()
}

fn is_chosen(name: &str) -> bool {
    filter().is_none_or(|text| name.contains(&text))
}

#[test]
fn every_mutant_is_caught() {
    flashcore_emulator::install_always();
    let device = Device::cuda(0).unwrap();
    let scenarios = Vec::from_iter(mutant_cases().filter(|(case, kernel)| is_chosen(case) || is_chosen(kernel)));
    let workload = |(case, _): &(&str, &str)| Workload::generate(&case.parse().unwrap()).unwrap().to(&device).unwrap();
    let workloads: Vec<Workload> = scenarios.iter().map(workload).collect();
    // Planning a backward pass runs its forward pass, which must not see the mutation.
    let plan = |at: usize| {
        set_conditions(0, Conditions::default());
        let start = scenarios[at].1;
        let names = workloads[at].kernels().unwrap();
        let best_backward = names.iter().find(|name| start.ends_with("backward") && name.starts_with(start));
        workloads[at].plan(Some(best_backward.map_or(start, String::as_str))).unwrap()
    };
    let run = |at: usize, mut planned: Planned| {
        workloads[at].runner()(&mut planned, &device.default_stream())?;
        anyhow::Ok(planned.output.to_bytes()?)
    };
    let (mut reached_by, mut outputs) = (BTreeMap::<Mutation, Vec<usize>>::new(), Vec::new());
    for at in 0..scenarios.len() {
        let planned = plan(at);
        let profiles = profiled(&device, true, || run(at, planned).map(|output| outputs.push(output))).unwrap();
        profiles
            .into_iter()
            .flat_map(|profile| profile.mutations)
            .for_each(|mutation| reached_by.entry(mutation).or_default().push(at));
    }
    let mut mutants = Vec::from_iter(reached_by);
    let fewest = if filter().is_some() { 1 } else { 100 };
    assert!(mutants.len() >= fewest, "only {} mutants", mutants.len());
    fastrand::Rng::with_seed(1).shuffle(&mut mutants);
    mutants.truncate(if is_full() { usize::MAX } else { QUICK_MUTANTS });

    let is_caught = |mutation: &Mutation, at: usize, schedule| {
        let planned = plan(at);
        set_conditions(
            0,
            Conditions { schedule, mutation: Some(mutation.clone()), strict: true, ..Conditions::default() },
        );
        let output = run(at, planned);
        let has_failed = take_outcome(0).fault.is_some();
        // A mutant may read a table too early and report it. The next run must not hear of that.
        let reports_bad_input = PlanCache::check_all().is_err();
        has_failed || reports_bad_input || output.unwrap() != outputs[at]
    };
    let schedules = [Schedule::Late, Schedule::Seeded(1), Schedule::Seeded(2)];
    let survivors = mutants.iter().filter(|(mutation, reaching)| {
        !schedules.iter().any(|&schedule| reaching.iter().any(|&at| is_caught(mutation, at, schedule)))
    });
    let (excused, unexcused): (Vec<_>, Vec<_>) =
        survivors.map(|(mutation, _)| mutation).partition(|mutation| is_excused(mutation));
    println!("{} mutants, of which {} change a redundant instruction", mutants.len(), excused.len());
    assert!(unexcused.is_empty(), "these survive: {unexcused:#?}");
}
