//! The CPU's kernels.

mod epilogue;
mod methods;
mod multiply;
mod pack;
mod portable;
mod stream;
mod tiled;

use std::rc::Rc;

use flashcore_runtime::cpu::Cpu;
use flashcore_runtime::{Candidate, PORTABLE, Result, Scope};

use self::methods::Method;
use self::portable::Portable;
use self::tiled::Tiled;
use crate::Problem;
use crate::schedule::Schedule;

/// The f32 values in a group of rows, which should suit the caches. The first is the default.
const GROUPS: [(&str, usize); 4] =
    [("", 256 << 10), ("_group64k", 64 << 10), ("_group128k", 128 << 10), ("_group1m", 1 << 20)];

pub(crate) fn candidates<'a>(problem: &Problem, cpu: &Cpu, scope: Scope) -> Result<Vec<Candidate<'a, Problem>>> {
    let schedule = Rc::new(Schedule::new(problem)?);
    // The left factor is broadcast a value at a time, so it is the one that may be sparse.
    let product = problem.product.oriented(problem.product.only_right_is_blocked());
    let mut candidates = Vec::new();
    for (rank, isa) in cpu.isas().into_iter().enumerate() {
        let groups = if scope == Scope::All && rank == 0 { &GROUPS[..] } else { &GROUPS[..1] };
        let words = isa.words(product.float);
        let methods = Method::all(&product, words);
        for (method, &(group, floats)) in methods.flat_map(|method| groups.iter().map(move |group| (method, group))) {
            let schedule = schedule.clone();
            let name = format!("{}_matmul{}{group}", isa.name(), method.suffix());
            let cost = method.cost(&product, isa.lanes(), words[0]) * 1e3_f64.powi(rank as i32);
            candidates.push(Candidate::on_cpu(name, cost, move |cpu| {
                let schedule = Rc::unwrap_or_clone(schedule).oriented(product.swapped);
                Tiled::new(cpu, isa, method, &product, schedule, floats)
            }));
        }
    }
    let build = |_: &Cpu| Ok(Portable { schedule: Rc::unwrap_or_clone(schedule) });
    candidates.push(Candidate::on_cpu(PORTABLE.into(), f64::INFINITY, build));
    Ok(candidates)
}
