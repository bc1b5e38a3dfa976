//! `cargo xtask audit --sweep`: type × head size × feature × pass × target through default dispatch.
//!
//! No case may get the portable kernel, and no kernel may spill. The first needs no compiling, so it is checked for the
//! whole cross product. The second is checked on a sample, unless all is asked for.

use std::collections::{BTreeMap, HashSet};

use anyhow::{Result, ensure};
use flashcore_bench::pack::{configurations, typical_specs};
use flashcore_bench::workload::Workload;
use flashcore_runtime::compile::{Source, Target, compile};
use flashcore_runtime::cuda::Specs;
use flashcore_runtime::{PORTABLE, Scope};
use indicatif::ProgressIterator;

use crate::compiler::Compiler;

const TYPES: [&str; 3] = ["f16", "bf16", "f32"];
const HEAD_SIZES: [&str; 10] =
    ["d=32", "d=40", "d=64", "d=80", "d=96", "d=128", "d=192,dv=128", "d=256", "d=320", "d=512"];
const FEATURES: [&str; 10] = [
    "",
    "causal",
    "causal,window=100",
    "causal,biased",
    "dropout",
    "mask=random",
    "mask=bias",
    "blocks=2",
    "rule=softcap",
    "rule=documents",
];
/// Those that have no backward pass.
const SERVING_FEATURES: [&str; 3] = ["causal,page=16", "causal,page=16,cache=e4m3", "selected=128"];
/// Small tensors are quick to make, and on this few SMs dispatch treats them as it does large ones on a real GPU.
const MULTIPROCESSORS: usize = 2;
const PREFILL: &str = "attention:h=2,kv=1,q=512";
const DECODE: &str = "attention:h=4,kv=1,q=1,k=1024";
/// The delta rule has tuned kernels for keys of up to 256 columns. No model's are wider.
const DELTA_HEAD_SIZES: [&str; 5] = ["d=20", "d=64", "d=96,dv=192", "d=128", "d=256,dv=512"];
const DELTA_WORK: [(&str, &str); 3] =
    [("delta:h=1,t=1", ""), ("delta:h=1,t=40+24", ""), ("delta:h=1,t=64", "backward")];
/// At a second or two each, these take about two minutes of one core.
const SAMPLED_KERNELS: usize = 80;

/// One point of the cross product, but for its target.
struct Point {
    case: String,
    /// Its type, head size and feature.
    coordinates: [&'static str; 3],
}

fn points() -> Vec<Point> {
    let mut work = Vec::new();
    for feature in FEATURES {
        work.extend([(PREFILL, feature, ""), (PREFILL, feature, "backward")]);
        // These rules need as many queries as keys.
        if !feature.starts_with("rule") {
            work.push((DECODE, feature, ""));
        }
    }
    for feature in SERVING_FEATURES {
        work.extend([(PREFILL, feature, ""), (DECODE, feature, "")]);
    }
    let mut points = Vec::new();
    let mut add = |sizes, head_sizes: &[&'static str], feature: &'static str, pass| {
        // An 8-bit cache goes with 16-bit queries.
        for dtype in TYPES.into_iter().filter(|&dtype| dtype != "f32" || !feature.contains("cache=")) {
            for &head_size in head_sizes {
                let words = [sizes, head_size, dtype, feature, pass].into_iter().filter(|word| !word.is_empty());
                points.push(Point { case: Vec::from_iter(words).join(","), coordinates: [dtype, head_size, feature] });
            }
        }
    };
    for (sizes, feature, pass) in work {
        add(sizes, &HEAD_SIZES, feature, pass);
    }
    for (sizes, pass) in DELTA_WORK {
        add(sizes, &DELTA_HEAD_SIZES, "", pass);
        add(sizes, &DELTA_HEAD_SIZES, "kda", pass);
    }
    points
}

/// A kernel that dispatch has picked, and the first point that it was picked for.
struct Picked<'a> {
    point: &'a Point,
    target: Target,
    source: Source,
}

impl Picked<'_> {
    /// The pairs of its kernel with its target or one of its coordinates. Wide heads and features meet in the registers,
    /// so each feature is also paired with the head size.
    fn pairs(&self) -> Vec<String> {
        let [dtype, head_size, feature] = self.point.coordinates;
        let entry = self.source.entry();
        let mut pairs = [dtype, head_size, feature, &self.target.to_string()].map(|x| format!("{entry} {x}")).to_vec();
        pairs.push(format!("{head_size} {feature}"));
        pairs
    }
}

/// Takes, one after another, the kernel that has most pairs that none before it had.
fn covering_sample(mut left: Vec<Picked>) -> Vec<Picked> {
    fastrand::Rng::with_seed(1).shuffle(&mut left);
    let mut covered = HashSet::new();
    let mut sample = Vec::new();
    while sample.len() < SAMPLED_KERNELS {
        let new_pairs = |&at: &usize| left[at].pairs().iter().filter(|pair| !covered.contains(*pair)).count();
        let Some(best) = (0..left.len()).max_by_key(new_pairs) else { break };
        covered.extend(left[best].pairs());
        sample.push(left.swap_remove(best));
    }
    sample
}

/// The bytes of spills and local arrays, from ptxas's line `N bytes stack frame, …`.
fn stack_bytes(log: &str) -> usize {
    let counts =
        log.lines().filter_map(|line| line.split_once(" bytes stack frame")?.0.rsplit(' ').next()?.parse().ok());
    counts.max().unwrap_or(0)
}

/// How many of the picked kernels are compiled.
#[derive(Clone, Copy)]
pub enum Compiled {
    /// Dispatch alone is checked.
    None,
    /// A sample that covers as many pairs of settings as it can.
    Sample,
    /// Every kernel, with its helpers.
    All,
}

/// Sweeps the cases whose names hold every comma-separated word of `filter`, and fails if any breaks a rule.
pub fn audit(targets: &[Target], filter: &str, compiled: Compiled, compiler: &Compiler) -> Result<()> {
    let mut points = points();
    points.retain(|point| filter.split(',').all(|word| point.case.contains(word)));
    ensure!(!points.is_empty(), "no case of the sweep holds {filter:?}");
    let mut on_portable = BTreeMap::<&str, Vec<String>>::new();
    let mut seen = HashSet::new();
    let mut picked = Vec::new();
    for point in points.iter().progress() {
        let workload = Workload::generate(&point.case.parse()?)?;
        for &target in targets {
            let specs = Specs { multiprocessors: MULTIPROCESSORS, ..typical_specs(target) };
            let (name, mut sources) = configurations(&workload.call()?, specs, Scope::Defaults)?.remove(0);
            if name == PORTABLE {
                on_portable.entry(&point.case).or_default().push(target.to_string());
                continue;
            }
            if !matches!(compiled, Compiled::All) {
                sources.truncate(1);
            }
            let new = sources.into_iter().filter(|source| seen.insert((source.clone(), target)));
            picked.extend(new.map(|source| Picked { point, target, source }));
        }
    }
    let mut faults = Vec::new();
    for (case, targets) in on_portable {
        faults.push(format!("{case} gets the portable kernel on {}", targets.join(", ")));
    }

    let distinct = picked.len();
    let picked = match compiled {
        Compiled::None => Vec::new(),
        Compiled::Sample => covering_sample(picked),
        Compiled::All => picked,
    };
    for &target in targets {
        let own = picked.iter().filter(|one| one.target == target);
        compiler.compile_all(own.map(|one| one.source.clone()), target)?;
    }
    for Picked { point, target, source } in &picked {
        let name = format!("{} for {} on {target}", source.entry(), point.case);
        if let Some(seconds) = compiler.seconds(source, *target) {
            println!("{seconds:4.1} s  {name}");
        }
        let bytes = stack_bytes(&compile(source, *target)?.log);
        if bytes > 0 {
            faults.push(format!("{name} has {bytes} bytes of local memory"));
        }
    }
    let (cases, targets) = (points.len(), targets.len());
    println!("{cases} cases on {targets} targets get {distinct} kernels, of which {} were compiled.", picked.len());
    ensure!(faults.is_empty(), "{} of them break a rule:\n{}", faults.len(), faults.join("\n"));
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spills_are_read_from_the_log() {
        let log = "ptxas info    : Function properties for a\nptxas         .     24 bytes stack frame, 20 bytes spill stores";
        assert_eq!(stack_bytes(log), 24);
        assert_eq!(stack_bytes("    0 bytes stack frame, 0 bytes spill stores"), 0);
    }
}
