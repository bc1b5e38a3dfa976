//! In a checking build, a wait that never ends traps with its barrier's name.

use flashcore_api::Device;
use flashcore_audit::counters::profiled;
use flashcore_bench::workload::Workload;
use flashcore_emulator::{Change, Conditions, FaultKind, set_conditions, take_outcome};

#[test]
fn a_hang_names_its_barrier() {
    // SAFETY: this is the program's only test, so no other thread reads the environment.
    unsafe { std::env::set_var("FLASHCORE_CHECKED", "1") };
    flashcore_emulator::install_always();
    let device = Device::cuda(0).unwrap();
    let workload = Workload::generate(&"spmm:m=64,block=64,per_row=1".parse().unwrap()).unwrap().to(&device).unwrap();
    let mut planned = workload.plan(None).unwrap();
    let mut run = || workload.runner()(&mut planned, &device.default_stream());
    let mutations = profiled(&device, true, &mut run).unwrap().remove(0).mutations;
    set_conditions(
        0,
        Conditions {
            mutation: mutations.into_iter().find(|mutation| mutation.change == Change::Count(16)),
            ..Conditions::default()
        },
    );
    run().unwrap();
    let fault = take_outcome(0).fault.unwrap();
    assert!(
        fault.kind == FaultKind::Trap && fault.message.contains("pipeline of factors: assertion `the stage is filled`"),
        "{fault}"
    );
}
