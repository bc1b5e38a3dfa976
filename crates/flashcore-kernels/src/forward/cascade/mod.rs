//! Cascade attention, as in FlashInfer: the first pages that neighbouring sequences have in common are read only once.
//!
//! Each sequence is linked to the one before it by the pages that they share, and a run of links makes a group. One pass of
//! attention takes all queries of a group as one sequence over the shared prefix. Another takes each sequence over its own
//! keys, and the two results are merged by their log-sum-exps. Both passes are ordinary kernels of the device.

mod cpu;
mod gpu;
mod passes;

use std::rc::Rc;

use flashcore_runtime::cpu::Cpu;
use flashcore_runtime::cuda::Specs;
use flashcore_runtime::{Candidate, Hardware, PORTABLE, Rank, Scope};

use self::gpu::Cascade;
use self::passes::{Passes, own_problem, prefix_problem};
use crate::forward::cpu::candidates as cpu_kernels;
use crate::forward::gpu::{Variant, variants as gpu_kernels};
use crate::problem::{Problem, Sizes};

/// There is one for each kernel that can take the pass over the sequences' own keys.
pub(super) fn candidates<'a>(problem: &'a Problem, hardware: Hardware, scope: Scope) -> Vec<Candidate<'a, Problem>> {
    match hardware {
        Hardware::Cpu(cpu) => on_cpu(problem, cpu, scope),
        Hardware::Gpu(specs) => on_gpu(problem, specs, scope),
    }
}

fn name_with(own_kernel: &str) -> String {
    if own_kernel == PORTABLE { PORTABLE.into() } else { format!("{own_kernel}_shared") }
}

/// The kernel for the prefixes' pass: the best for one sequence with all the queries, since that is what the pass is for.
fn prefix_kernel<K>(problem: &Problem, list: impl Fn(&Problem) -> Vec<K>, describe: fn(&K) -> (&str, Rank)) -> K {
    let prefix = prefix_problem(problem);
    let for_one_group = list(&Problem { sizes: Sizes { sequences: 1, ..prefix.sizes }, ..prefix });
    let rank_for_one_group = |kernel: &K| {
        let namesake = for_one_group.iter().map(describe).find(|(name, _)| *name == describe(kernel).0);
        (namesake.is_none(), namesake.map(|(_, rank)| rank))
    };
    list(&prefix).into_iter().min_by_key(rank_for_one_group).expect("the portable kernel is there")
}

fn on_cpu<'a>(problem: &Problem, cpu: &Cpu, scope: Scope) -> Vec<Candidate<'a, Problem>> {
    let with_prefix_pass = |own: Candidate<'a, Problem>| {
        let list = |pass: &Problem| cpu_kernels(pass, cpu, Scope::Defaults);
        let prefix = prefix_kernel(problem, list, |kernel| (&kernel.name, kernel.rank));
        Candidate::new(name_with(&own.name), own.rank, Vec::new(), |device| {
            Ok(Box::new(cpu::Sharing(Passes { prefix: prefix.build(device)?, own: own.build(device)? })))
        })
    };
    cpu_kernels(&own_problem(problem), cpu, scope).into_iter().map(with_prefix_pass).collect()
}

fn on_gpu(problem: &Problem, specs: Specs, scope: Scope) -> Vec<Candidate<'_, Problem>> {
    let list = |pass: &Problem| gpu_kernels(pass, &specs, Scope::Defaults);
    let prefix = Rc::new(prefix_kernel(problem, list, |kernel| (&kernel.name, kernel.rank)));
    let with_prefix_pass = |own: Variant| {
        let prefix = prefix.clone();
        let sources = Cascade::sources(problem, &specs, &prefix, &own);
        Candidate::on_gpu(name_with(&own.name), own.rank, sources, move |gpu| Cascade::new(gpu, problem, &prefix, &own))
    };
    gpu_kernels(&own_problem(problem), &specs, scope).into_iter().map(with_prefix_pass).collect()
}
