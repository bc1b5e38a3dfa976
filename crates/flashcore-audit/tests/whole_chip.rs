//! Kernels whose blocks depend on each other, on as many SMs as an H100 has.

use flashcore_api::{Device, Graph};
use flashcore_audit::counters::profiled;
use flashcore_bench::workload::Workload;
use flashcore_emulator::Profile;

const MULTIPROCESSORS: u64 = 132;

/// Runs the default kernel of `case` from a graph, and checks its result.
fn replay(device: &Device, case: &str) -> Vec<Profile> {
    let host = Workload::generate(&case.parse().unwrap()).unwrap();
    let workload = host.to(device).unwrap();
    let mut planned = workload.plan(None).unwrap();
    let stream = device.new_stream().unwrap();
    device.synchronize().unwrap();
    let graph = Graph::capture(&stream, || workload.runner()(&mut planned, &stream)).unwrap();
    let profiles = profiled(device, true, || Ok(graph.launch(&stream)?)).unwrap();
    let verdict = host.check(&workload.case.operation.read(&planned).unwrap()).unwrap();
    assert!(verdict.is_accurate, "{case} is off by {:e}", verdict.error);
    profiles
}

#[test]
fn split_keys_and_the_backward_pass_fill_an_h100() {
    // SAFETY: this is the program's only test, so no other thread reads the environment.
    unsafe { std::env::set_var("FLASHCORE_EMULATOR_SMS", MULTIPROCESSORS.to_string()) };
    flashcore_emulator::install_always();
    let device = Device::cuda(0).unwrap();
    for (case, kernel, helper) in [
        ("attention:h=16,kv=1,q=1,k=20000,d=64", "attention_", "combine_splits"),
        ("attention:h=45,q=300,d=32,causal,backward", "backward_sm90", "prepare_rows"),
    ] {
        let profiles = replay(&device, case);
        let launch = |name| profiles.iter().find(|profile| profile.kernel.starts_with(name)).expect(name);
        assert!(launch(kernel).blocks >= MULTIPROCESSORS, "{case} has {} blocks", launch(kernel).blocks);
        assert!(launch(kernel).starts_early && launch(helper).starts_early, "{case}");
    }
    // The last of many blocks combines the splits of a short decoding step, so that it is one launch.
    let [decoding] = &replay(&device, "attention:h=4,kv=1,q=1,k=10000,d=64")[..] else {
        panic!("more than one launch")
    };
    assert!(decoding.blocks >= MULTIPROCESSORS);
    let cascade = replay(&device, "attention:b=6,h=4,kv=1,q=1,k=1500,prefix=1024,d=64,page=16,shared");
    let launches: Vec<&str> = cascade.iter().map(|launch| launch.kernel.as_str()).collect();
    assert_eq!(launches, ["find_prefixes", "attention_sm90", "attention_sm90", "combine_cascade"]);
}
