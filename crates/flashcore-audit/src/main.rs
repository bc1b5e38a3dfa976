//! `cargo xtask audit`: one table of every default configuration on every target, and a status that says if all is well.

use std::collections::HashSet;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use flashcore_api::Device;
use flashcore_audit::counters::{Counters, profiled};
use flashcore_audit::sass::MachineCode;
use flashcore_baselines::{Gemm, cutlass};
use flashcore_bench::markdown::table;
use flashcore_bench::pack::{configurations, typical_specs};
use flashcore_bench::workload::Workload;
use flashcore_runtime::compile::{Source, Target, compile, in_parallel};
use flashcore_runtime::cuda::Specs;
use flashcore_runtime::{Backend, Scope};

/// The case that a configuration is chosen for, a small one like it for the emulator, and the operands that it should
/// read once.
const CASES: [(&str, &str, &[&str]); 21] = [
    ("attention:b=8,q=128,d=64", "attention:h=4,q=128,d=64", &["q"]),
    ("attention:b=32,q=512,d=64", "attention:h=4,q=384,d=64", &["q"]),
    ("attention:b=2,h=32,q=4096,d=64,causal", "attention:h=4,q=384,d=64,causal", &["q"]),
    ("attention:b=2,h=16,q=8192,d=128", "attention:h=4,q=256,k=704,d=128", &["q"]),
    ("attention:b=2,h=16,q=8192,d=128,causal,bf16", "attention:h=4,q=512,d=128,causal,bf16", &["q"]),
    ("attention:b=2,h=8,q=4096,d=256,causal", "attention:h=2,q=256,d=256,causal", &["q"]),
    (
        "attention:b=2,h=16,q=4096,d=128,causal,window=1024,biased",
        "attention:h=4,q=256,d=128,causal,window=100,biased",
        &["q"],
    ),
    ("attention:b=2,h=16,q=4096,d=128,blocks=4", "attention:h=2,q=512,d=128,blocks=4", &["q"]),
    ("attention:b=4,h=32,kv=8,q=1,k=8192,d=128", "attention:h=4,kv=1,q=1,k=4096,d=128", &["k", "v"]),
    (
        "attention:b=16,h=32,kv=8,q=1,k=2048,d=128,page=16",
        "attention:b=2,h=8,kv=2,q=1,k=1024,d=128,page=16",
        &["k", "v"],
    ),
    ("attention:b=4,h=16,kv=1,q=1,k=8192,d=576,dv=512", "attention:h=16,kv=1,q=1,k=256,d=576,dv=512", &[]),
    ("spmm:m=8192,block=512x112,per_row=16", "spmm:m=512,n=512,k=448,block=512x112,per_row=3", &[]),
    ("spmm:m=8192,block=128,percent=20,bf16", "spmm:m=256,n=512,block=128,per_row=2,bf16", &[]),
    ("spmm:m=8192,block=64,percent=20", "spmm:m=256,n=512,block=64,per_row=2", &[]),
    ("spmm:m=8192,block=32,percent=10,narrow", "spmm:m=256,n=512,block=32,per_row=4,narrow", &[]),
    ("spmm:m=8192,block=16,percent=5", "spmm:m=256,n=256,block=16,per_row=8", &[]),
    ("spmm:m=8192,n=1,block=64,percent=20", "spmm:m=256,n=1,k=512,block=64,per_row=4", &[]),
    ("spmm:m=8192,n=256,block=1,percent=1,f32", "spmm:m=64,n=256,k=512,block=1,per_row=32,f32", &[]),
    ("linear:m=4096,block=128,percent=20,narrow", "linear:m=256,n=512,block=128,per_row=2,narrow", &[]),
    ("sampled:m=4096,block=128,percent=20,narrow", "sampled:m=256,block=128,per_row=2,narrow", &[]),
    ("spgemm:m=8192,block=512x112,per_row=16", "spgemm:m=512,k=224,block=512x112,per_row=2", &[]),
];
const CUTLASS_CASE: &str = "spmm:m=512,n=512,k=256,block=128,percent=100";
/// Each build, and its target.
const CUTLASS_BUILDS: [(&str, u32); 3] = [("sm90_tuned", 90), ("sm90_example", 90), ("sm80", 80)];
const MAX_SECTOR_RATIO: f64 = 1.05;
const HEADER: [&str; 14] = [
    "target",
    "case",
    "kernel",
    "registers",
    "shared KiB",
    "blocks an SM",
    "tensor instructions in the main loop",
    "others for each of them",
    "bank conflicts",
    "output sectors",
    "input sectors",
    "issued FLOPs",
    "balance",
    "broken rules",
];

/// Check the kernels' machine code and memory traffic, without a GPU
#[derive(Parser)]
#[command(bin_name = "cargo xtask audit")]
struct Arguments {
    /// Cover every configuration that the tuner may pick
    #[arg(long)]
    all: bool,
    /// Only the cases whose names hold this text
    #[arg(default_value = "")]
    filter: String,
}

/// The cells of one row from its registers on, and the rules that it breaks.
fn judge(
    code: &MachineCode,
    name: &str,
    launch: [usize; 3],
    specs: &Specs,
    counters: Option<Result<Counters>>,
) -> (Vec<String>, Vec<String>) {
    let ([threads, shared_bytes, planned_blocks], mut main_loop) = (launch, code.main_loop());
    let (blocks, tensor) = (code.blocks_per_sm(threads, shared_bytes, specs), main_loop.remove("tensor"));
    let needed: &[&str] = match name {
        _ if name.starts_with("sm90") => &["HGMMA", "UTMALDG"],
        _ if name.starts_with("sm80") && !name.contains("csr") => &["HMMA", "LDGSTS"],
        _ => &[],
    };
    let mut broken: Vec<String> =
        needed.iter().filter(|&&mnemonic| !code.has(&[mnemonic])).map(|mnemonic| format!("no {mnemonic}")).collect();
    broken.extend((code.local_bytes > 0).then(|| format!("{} bytes of local memory", code.local_bytes)));
    let overlaps = name.starts_with("sm90_attention") && !name.contains("serial") && !name.contains("single");
    broken.extend((overlaps && code.overlapped_exponentials() < 16).then(|| "the softmax does not overlap PV".into()));
    broken.extend(code.is_serialised.then(|| "serialised wgmma".into()));
    broken.extend((blocks < planned_blocks).then(|| format!("planned for {planned_blocks} blocks an SM")));
    let others = tensor.map(|tensor| {
        main_loop
            .iter()
            .map(|(pipe, &count)| format!("{pipe} {:.2}", count as f64 / tensor as f64))
            .collect::<Vec<_>>()
            .join(", ")
    });
    let mut cells = [code.registers, shared_bytes.div_ceil(1024), blocks].map(|figure| figure.to_string()).to_vec();
    cells.extend([tensor.map(|count| count.to_string()).unwrap_or_default(), others.unwrap_or_default()]);
    match counters {
        Some(Ok(Counters {
            bank_conflicts: (conflicts, place),
            output_sectors,
            input_sectors,
            issued_flops,
            balance,
        })) => {
            broken.extend((conflicts > 0).then(|| format!("bank conflicts at {place}")));
            broken.extend(
                (output_sectors.max(input_sectors.unwrap_or(1.0)) > MAX_SECTOR_RATIO)
                    .then(|| "too many sectors".into()),
            );
            let on_tensor_cores = |figure: f64| tensor.map(|_| figure);
            let ratios = [Some(output_sectors), input_sectors, on_tensor_cores(issued_flops), on_tensor_cores(balance)];
            cells.extend(
                [conflicts.to_string()]
                    .into_iter()
                    .chain(ratios.map(|ratio| ratio.map(|ratio| format!("{ratio:.2}")).unwrap_or_default())),
            );
        }
        failed => broken.extend(failed.and_then(Result::err).map(|error| format!("{error:#}"))),
    }
    cells.resize(HEADER.len() - 4, String::new());
    (cells, broken)
}

fn run_counted(host: &Workload, workload: &Workload, kernel: &str, read_once: &[&str]) -> Result<Counters> {
    let mut planned = workload.plan(Some(kernel))?;
    let profiles =
        profiled(&workload.device, true, || workload.runner()(&mut planned, &workload.device.default_stream()))?;
    Counters::of(
        host,
        &profiles,
        planned.output(),
        &read_once.iter().map(|name| &workload.tensors[name]).collect::<Vec<_>>(),
    )
}

fn setting(source: &Source, name: &str) -> usize {
    source
        .to_string()
        .split(' ')
        .find_map(|setting| setting.strip_prefix(name)?.strip_prefix('=')?.parse().ok())
        .unwrap_or(1)
}

fn audit_case(
    arguments: &Arguments,
    device: &Device,
    specs: Specs,
    (full, small): (&Workload, &Workload),
    read_once: &[&str],
    rows: &mut Vec<Vec<String>>,
) -> Result<()> {
    let mut listed = configurations(&full.call()?, specs, if arguments.all { Scope::All } else { Scope::Defaults })?;
    listed.truncate(if arguments.all { listed.len() } else { 1 });
    in_parallel(listed.iter().flat_map(|(_, sources)| sources.clone()), |source| {
        compile(source, specs.target).map(drop)
    })?;
    let (workload, mut seen) = (small.to(device)?, HashSet::new());
    let served = workload.kernels()?;
    for (name, sources) in listed {
        for (at, source) in sources.into_iter().enumerate().filter(|(_, source)| seen.insert(source.clone())) {
            let label = if at == 0 { name.as_str() } else { source.entry() };
            let launch = [source.threads as usize, source.shared_bytes as usize, setting(&source, "blocks_per_sm")];
            // A tuning may change nothing in the small case, and so not be offered for it.
            let counters = (at == 0 && served.contains(&name)).then(|| run_counted(small, &workload, &name, read_once));
            let (cells, mut broken) =
                judge(&MachineCode::of(&compile(&source, specs.target)?)?, label, launch, &specs, counters);
            broken.extend(
                (at == 0 && !arguments.all && !served.contains(&name))
                    .then(|| "the small case does not reach it".into()),
            );
            rows.push(
                [vec![specs.target.to_string(), full.case.name.clone(), label.into()], cells, vec![broken.join("; ")]]
                    .concat(),
            );
        }
    }
    Ok(())
}

/// CUTLASS is the yardstick and the emulator's second calibration: only a wrong result or a fault counts against it.
fn audit_cutlass(device: &Device, specs: &Specs, rows: &mut Vec<Vec<String>>) -> Result<()> {
    let (host, stream) = (Workload::generate(&CUTLASS_CASE.parse()?)?, device.default_stream());
    let workload = host.to(device)?;
    for (build, _) in CUTLASS_BUILDS.iter().filter(|(_, target)| Target(*target) == specs.target) {
        let prepared =
            cutlass::prepare(&Gemm { stream: &stream, a: &host.matrices[0], b: &workload.tensors["b"] }, build)?;
        let profiles = profiled(device, false, || prepared.run()).with_context(|| format!("CUTLASS's {build}"))?;
        let (counters, launch) = (
            Counters::of(&host, &profiles, &prepared.c, &[])?,
            [profiles[0].threads as usize, profiles[0].shared_bytes as usize, 1],
        );
        let (cells, _) = judge(&MachineCode::of(&cutlass::binary(build)?)?, build, launch, specs, Some(Ok(counters)));
        rows.push(
            [
                vec![specs.target.to_string(), CUTLASS_CASE.into(), format!("CUTLASS {build}")],
                cells,
                vec![String::new()],
            ]
            .concat(),
        );
    }
    Ok(())
}

fn main() -> Result<()> {
    flashcore_emulator::install_always();
    let (arguments, mut rows) = (Arguments::parse(), Vec::new());
    let gpu = |device: Device| {
        if let Backend::Cuda(gpu) = Backend::of(&device) {
            Some((typical_specs(gpu.specs.target), device.clone()))
        } else {
            None
        }
    };
    let gpus: Vec<_> = Device::all().into_iter().filter(Device::is_emulated).filter_map(gpu).collect();
    ensure!(!gpus.is_empty(), "the audit needs the emulator: run `cargo xtask audit`");
    for (full, small, read_once) in CASES.into_iter().filter(|(full, ..)| full.contains(&arguments.filter)) {
        eprintln!("{full}");
        let (full, small) = (Workload::generate(&full.parse()?)?, Workload::generate(&small.parse()?)?);
        gpus.iter().try_for_each(|(specs, device)| {
            audit_case(&arguments, device, *specs, (&full, &small), read_once, &mut rows)
        })?;
    }
    let yardstick = gpus.iter().try_for_each(|(specs, device)| audit_cutlass(device, specs, &mut rows));
    rows.sort_by(|a, b| b[0].cmp(&a[0]));
    println!("{}", table(&HEADER, &rows));
    yardstick?;
    let broken = rows.iter().filter(|row| !row[HEADER.len() - 1].is_empty()).count();
    ensure!(broken == 0, "{broken} of {} configurations break a rule", rows.len());
    println!("All {} configurations keep the rules.", rows.len());
    Ok(())
}
