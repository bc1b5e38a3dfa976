//! Reads the first pages that neighbouring sequences have in common only once.
//!
//! Each sequence is **linked** to the one before it by the pages that they share, and a run of links makes a **group**. One
//! pass of attention takes all queries of a group as one sequence over its **prefix**. Another takes each sequence over
//! its own keys, and the two results are merged. Both passes are ordinary kernels of the device.

mod cpu;
mod gpu;
mod passes;

use flashcore_runtime::{Backend, Candidate, Device, Hardware, Kernel, Operation, PORTABLE, Result, Scope};

use self::passes::Passes;
use crate::problem::{Problem, Sizes};

/// The end of such a kernel's name. The start is that of the pass over the sequences' own keys.
const SUFFIX: &str = "_shared";

pub(crate) fn candidates<'a>(
    problem: &'a Problem,
    hardware: Hardware,
    scope: Scope,
) -> Result<Vec<Candidate<'a, Problem>>> {
    let prefix = passes::prefix_problem(problem);
    let prefix_kernel = prefix_kernel(&prefix, hardware)?;
    let own = passes::own_problem(problem);
    let mut candidates = Vec::new();
    for own_kernel in own.candidates(hardware, scope)? {
        let is_portable = own_kernel.name == PORTABLE;
        let mut sources = own_kernel.sources;
        sources.extend(prefix_kernel.sources.iter().cloned());
        if let Hardware::Gpu(specs) = hardware {
            sources.extend(gpu::sources(problem, &specs));
        }
        let name = if is_portable { PORTABLE.into() } else { format!("{}{SUFFIX}", own_kernel.name) };
        let names = [prefix_kernel.name.clone(), own_kernel.name];
        candidates.push(Candidate::new(name, own_kernel.rank, sources, move |device| build(problem, device, &names)));
    }
    Ok(candidates)
}

/// The best for one sequence with all the queries, as that is what the pass is for.
fn prefix_kernel<'a>(prefix: &'a Problem, hardware: Hardware) -> Result<Candidate<'a, Problem>> {
    let one_group = Problem { sizes: Sizes { sequences: 1, ..prefix.sizes }, ..*prefix };
    let ranked = one_group.ranked(hardware, Scope::Defaults)?;
    let rank = |candidate: &Candidate<Problem>| ranked.iter().position(|other| other.name == candidate.name);
    let candidates = prefix.candidates(hardware, Scope::Defaults)?;
    Ok(candidates.into_iter().min_by_key(|candidate| rank(candidate).unwrap_or(usize::MAX)).expect("one is portable"))
}

fn build(
    problem: &Problem,
    device: &Device,
    [prefix_name, own_name]: &[String; 2],
) -> Result<Box<dyn Kernel<Problem>>> {
    let build_pass = |pass: Problem, name: &str| {
        let candidates = pass.candidates(Hardware::of(device), Scope::All)?;
        candidates.into_iter().find(|candidate| candidate.name == name).expect("it was listed before").build(device)
    };
    let passes = Passes {
        prefix: build_pass(passes::prefix_problem(problem), prefix_name)?,
        own: build_pass(passes::own_problem(problem), own_name)?,
    };
    Ok(match Backend::of(device) {
        Backend::Cpu(_) => Box::new(cpu::Sharing(passes)),
        Backend::Cuda(gpu) => Box::new(gpu::Sharing::new(gpu, problem, passes)?),
    })
}
