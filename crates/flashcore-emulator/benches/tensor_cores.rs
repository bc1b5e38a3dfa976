//! The emulator's own speed at `wgmma`, as FLOPs a second, with its race checks on.

use criterion::{Criterion, Throughput};
use flashcore_emulator::{GlobalMemory, Launch, Module, Schedule, Target};

const PRODUCTS: u64 = 64;

fn main() {
    let sums: Vec<_> = (0..64).map(|at| format!("%f{at}")).collect();
    let product = format!(
        "wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 {{{}}}, %d, %d, 1, 1, 1, 0, 0;\n",
        sums.join(", ")
    );
    let ptx = format!(
        ".target sm_90a\n.extern .shared .align 1024 .b8 shared[];\n.entry work() {{ .reg .f32 %f<64>; .reg .b64 %d;
        mov.b64 %d, 0x4000004000010040; wgmma.fence.sync.aligned; {} wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0; }}",
        product.repeat(PRODUCTS as usize)
    );
    let module = Module::load(&ptx, Target::Sm90a).unwrap();
    let launch = Launch {
        kernel: module.kernel("work").unwrap(),
        grid: [1; 3],
        block: [128, 1, 1],
        cluster: [1; 3],
        shared_bytes: 16 << 10,
        multiprocessors: Target::MULTIPROCESSORS,
        starts_early: false,
        strict: true,
        arguments: &[],
    };
    let mut criterion = Criterion::default().configure_from_args();
    let mut group = criterion.benchmark_group("emulator");
    group.throughput(Throughput::Elements(PRODUCTS * 2 * 64 * 128 * 16));
    group.bench_function("wgmma", |bencher| {
        bencher.iter(|| launch.run(&mut GlobalMemory::default(), Schedule::Late).unwrap())
    });
}
