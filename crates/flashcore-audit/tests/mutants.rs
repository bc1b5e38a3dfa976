//! Spoils each wait, fence and barrier of the product kernels in turn. The emulator must notice.

use std::collections::BTreeMap;

use flashcore_api::{Device, PlanCache};
use flashcore_audit::counters::profiled;
use flashcore_bench::operation::Planned;
use flashcore_bench::workload::Workload;
use flashcore_emulator::{Change, Conditions, Mutation, Schedule, set_conditions, take_outcome};
use flashcore_runtime::compile::File;
use flashcore_runtime::testing::is_full;

/// Between them these run every such instruction, with each pipeline going round more than once.
const SCENARIOS: &[(&str, &str)] = &[
    ("attention:h=9,q=128,k=200,d=128", "sm90_attention_128x176"),
    ("attention:h=9,q=128,k=200,d=64", "sm90_attention_128x64"),
    ("attention:h=2,kv=1,q=5x1+300,k=5x200+300,d=64,causal,page=16", "sm90_attention_128x64"),
    ("attention:h=2,kv=1,q=40x1+300,k=40x16+300,d=128,causal,page=16", "sm80_attention_64x64"),
    ("attention:h=5,q=256,d=64,blocks=2", "sm90_attention_128x64"),
    ("attention:h=4,q=640,k=64,d=64,causal", "sm90_attention_128x64"),
    ("attention:h=9,q=64,k=200,d=128", "sm90_attention_64x64_serial"),
    ("attention:h=1,q=128,k=256,length=200,d=64,page=16", "sm90_attention_128x64"),
    ("attention:h=2,q=150,k=300,d=64,causal,window=100", "sm90_attention_128x64"),
    ("attention:h=3,q=300,k=200,d=64", "sm90_attention_128x64_pair"),
    ("attention:h=1,q=64,k=200,d=128", "sm80_attention_64x64"),
    ("attention:h=5,q=300,k=256,d=64,backward", "sm90_backward"),
    ("attention:h=1,q=200,k=128,d=256,causal,backward", "sm90_backward"),
    ("attention:h=9,q=64,k=256,d=128,backward", "sm90_backward"),
    ("attention:h=1,q=200,k=64,d=256,dropout,backward", "sm90_backward"),
    ("attention:h=1,q=200,k=256,d=64,backward", "sm80_backward"),
    ("attention:h=1,q=40x2,k=20x3+20x5,d=64,backward", "sm80_backward"),
    ("spmm:m=512,n=512,k=448,block=256x112,per_row=4", "sm90_matmul_128x128_pair_down_persistent"),
    ("spmm:m=640,n=256,k=384,block=128,per_row=3", "sm90_matmul_128x256_persistent"),
    ("spmm:m=1024,n=384,k=192,block=128x64,per_row=2", "sm90_matmul_128x192_turns"),
    ("spmm:m=1024,n=192,k=640,block=128x64,per_row=10", "sm90_matmul_128x192_turns"),
    ("spmm:m=256,n=64,k=1024,block=16,per_row=12", "sm90_matmul_bands_64x256"),
    ("linear:m=16,n=2,k=512,block=16,per_row=32", "sm90_matmul_stream_4_warps"),
    ("grouped:e=2,t=100,n=128,k=600,fused", "sm90_grouped_64x128_persistent"),
    ("grouped:e=2,t=200,n=128,k=64,gradient", "sm90_grouped_128x64"),
    ("spmm:m=64,n=64,k=640,block=64,per_row=10", "sm90_matmul_64x64"),
    ("spmm:m=64,n=64,k=640,block=64,per_row=10", "sm80_matmul_64x64"),
    ("spmm:m=64,n=64,k=640,block=64,per_row=10,narrow", "sm80_matmul_64x64_swapped"),
    ("attention:h=1,q=1,k=2048,length=2000,d=64,page=16", "sm80_attention_64x64"),
    ("attention:h=5,q=128,k=300,d=64,cache=e4m3", "sm90_attention_128x64_gathered"),
    ("attention:h=5,q=64,k=400,d=64,cache=e4m3", "sm90_attention_64x64_gathered_stages3"),
    ("attention:h=13,q=128,k=64,d=64,cache=e4m3", "sm90_attention_128x64_gathered"),
    ("attention:h=2,q=1536,k=64,d=64,causal,cache=e4m3", "sm90_attention_128x64_gathered"),
    ("attention:h=13,q=128,k=96,d=128,bf16,fp8", "sm90_attention_fp8_128x96"),
    ("attention:h=5,q=128,k=400,d=128,bf16,fp8", "sm90_attention_fp8_128x96"),
    ("attention:h=5,q=500,k=100,d=128,causal,bf16,fp8", "sm90_attention_fp8_128x96"),
    ("attention:b=9,h=64,kv=1,q=1,k=256,length=250,d=192,latent=128,page=64", "sm90_attention_latent_64x64"),
    (
        "attention:b=5,h=64,kv=1,q=1,k=256,length=250,d=192,latent=128,page=64,causal,window=100",
        "sm90_attention_latent_64x64",
    ),
    (
        "attention:b=5,h=64,kv=1,q=1,k=256,length=250,d=192,latent=128,page=64,causal,window=150",
        "sm90_attention_latent_64x64",
    ),
    ("attention:b=3,h=128,kv=1,q=1,k=192,length=190,d=192,latent=128,page=64", "sm90_attention_latent_128x64"),
    ("attention:b=9,h=64,kv=1,q=1,k=256,selected=250,d=192,latent=128", "sm90_attention_latent_64x64_gathered"),
    ("attention:h=64,kv=1,q=24,k=4,d=192,latent=128,causal", "sm90_attention_latent_64x64"),
    ("attention:h=64,kv=1,q=24,k=4,d=192,latent=128,causal,page=4", "sm90_attention_latent_64x64_gathered"),
    ("attention:b=5,h=4,kv=1,q=1,k=2048,length=2000,d=64,page=16,cache=e4m3", "sm80_attention_thin_16x128"),
    ("attention:b=2,h=4,kv=1,q=1,k=400,prefix=256,d=64,page=16,shared", "sm80_attention_thin_16x128_shared"),
];
const QUICK_MUTANTS: usize = 40;
/// An opcode, and the comment with which a line of CUDA says that its instruction of that kind is redundant. Such
/// instructions stay where they are part of a shared routine, or ptxas and NVIDIA's own kernels expect them.
const EXCUSES: [(&str, &str); 5] = [
    // By the PTX ISA, one is due only after an access to the registers, other than by a wgmma of the same shape.
    ("wgmma.fence", "// Already fenced."),
    ("wgmma.commit_group", "// Spare commit: "),
    ("wgmma.wait_group", "// Spare wait: "),
    ("mbarrier.try_wait", "// Spare wait: "),
    ("bar.", "// Spare barrier: "),
];
/// By the PTX ISA, `bar.sync`, and `barrier.cluster` without `.relaxed`, order all earlier accesses.
const REDUNDANT_OPCODE: &str = "fence.mbarrier_init";

/// The lines at a place such as `consumer.cuh:65`. An origin names no folder, so there can be several.
fn lines_at(place: &str) -> Vec<&'static str> {
    let Some((name, line)) = place.split_once(':') else { return Vec::new() };
    let line: usize = line.parse().unwrap();
    let files = [flashcore_kernels::FILES, flashcore_sparse::FILES].into_iter().flat_map(File::all_in);
    let namesakes = files.filter(|file| file.0.rsplit('/').next() == Some(name));
    namesakes.filter_map(|file| file.1.lines().nth(line - 1)).collect()
}

fn is_excused(mutation: &Mutation) -> bool {
    let lines: Vec<&str> = mutation.origin.split(" < ").skip(1).flat_map(lines_at).collect();
    let applies = |(opcode, comment): &(&str, &str)| {
        mutation.origin.starts_with(opcode) && lines.iter().any(|line| line.contains(comment))
    };
    let weakens = matches!(mutation.change, Change::Remove | Change::OneMorePending);
    weakens && (mutation.origin.starts_with(REDUNDANT_OPCODE) || EXCUSES.iter().any(applies))
}

#[test]
fn every_mutant_is_caught() {
    flashcore_emulator::install_always();
    let device = Device::cuda(0).unwrap();
    let workload = |(case, _): &(&str, &str)| Workload::generate(&case.parse().unwrap()).unwrap().to(&device).unwrap();
    let workloads: Vec<Workload> = SCENARIOS.iter().map(workload).collect();
    // Planning a backward pass runs its forward pass, which must not see the mutation.
    let plan = |at: usize| {
        set_conditions(0, Conditions::default());
        let start = SCENARIOS[at].1;
        let names = workloads[at].kernels().unwrap();
        let best_backward = names.iter().find(|name| start.ends_with("backward") && name.starts_with(start));
        workloads[at].plan(Some(best_backward.map_or(start, String::as_str))).unwrap()
    };
    let run = |at: usize, mut planned: Planned| {
        workloads[at].runner()(&mut planned, &device.default_stream())?;
        anyhow::Ok(planned.output.to_bytes()?)
    };
    let (mut reached_by, mut outputs) = (BTreeMap::<Mutation, Vec<usize>>::new(), Vec::new());
    for at in 0..SCENARIOS.len() {
        let planned = plan(at);
        let profiles = profiled(&device, true, || run(at, planned).map(|output| outputs.push(output))).unwrap();
        profiles
            .into_iter()
            .flat_map(|profile| profile.mutations)
            .for_each(|mutation| reached_by.entry(mutation).or_default().push(at));
    }
    let mut mutants = Vec::from_iter(reached_by);
    assert!(mutants.len() > 100, "only {} mutants", mutants.len());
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
    let survivors = mutants.iter().filter(|(mutation, scenarios)| {
        !schedules.iter().any(|&schedule| scenarios.iter().any(|&at| is_caught(mutation, at, schedule)))
    });
    let (excused, unexcused): (Vec<_>, Vec<_>) =
        survivors.map(|(mutation, _)| mutation).partition(|mutation| is_excused(mutation));
    println!("{} mutants, of which {} change a redundant instruction", mutants.len(), excused.len());
    assert!(unexcused.is_empty(), "these survive: {unexcused:#?}");
}
