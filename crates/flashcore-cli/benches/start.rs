//! The time that the command takes to start and to look at the machine.

use std::process::Command;

use criterion::Criterion;

fn main() {
    let info = || assert!(Command::new(env!("CARGO_BIN_EXE_flashcore")).arg("info").output().unwrap().status.success());
    Criterion::default().configure_from_args().bench_function("flashcore info", |bencher| bencher.iter(info));
}
