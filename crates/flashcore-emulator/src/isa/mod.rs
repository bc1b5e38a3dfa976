//! The instruction set: each statement is decoded once into a closure that runs it for a warp.
//!
//! A decoder must consume every modifier and operand, so a form that is not implemented is an error, never a no-op.

mod atomic;
mod call;
mod collective;
mod convert;
mod decoder;
mod fence;
mod float;
mod float8;
mod integer;
mod kernel;
mod matrix;
mod mbarrier;
mod memory;
mod mutant;
mod product;
mod select;
mod symbols;
mod sync;
mod tma;
mod wgmma;

pub use kernel::{Kernel, Module};
pub(crate) use symbols::Special;

use self::decoder::Decoder;
use crate::fault::{Result, fault};
use crate::machine::{Ordering, Slot, Step};

#[derive(PartialEq)]
pub(crate) enum Flow {
    Next,
    Jump(usize),
    Exit,
    /// The instruction has finished, but its lanes have nothing to do until others advance.
    Yield,
    /// The instruction cannot finish yet, and will be tried again.
    Stall,
}

/// The lanes that must reach an instruction before it runs.
#[derive(Clone, Copy)]
pub(crate) enum Gathering {
    None,
    Warp,
    Members(Slot),
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum RegisterUse {
    Ordinary,
    Rename,
    Wgmma,
}

type Action = Box<dyn Fn(&mut Step) -> Result<Flow> + Send + Sync>;

pub(crate) struct Instruction {
    pub action: Action,
    /// A predicate, and the value that it must have.
    pub guard: Option<(Slot, bool)>,
    pub gathering: Gathering,
    pub register_use: RegisterUse,
    pub ordering: Ordering,
    /// Whether the kernel learns from it what other blocks do: it is a strong access whose result is used.
    pub listens: bool,
    pub reads: Vec<Slot>,
    pub writes: Vec<Slot>,
}

/// An action that may branch or stall.
fn flow(run: impl Fn(&mut Step) -> Result<Flow> + Send + Sync + 'static) -> Result<Action> {
    Ok(Box::new(run))
}

/// An action that always goes on to the next instruction.
fn action(run: impl Fn(&mut Step) -> Result<()> + Send + Sync + 'static) -> Result<Action> {
    flow(move |step| run(step).map(|()| Flow::Next))
}

fn decode(d: &mut Decoder) -> Result<Action> {
    let mnemonic = d.mnemonic;
    match mnemonic {
        "add" | "sub" | "mul" | "fma" | "div" | "min" | "max" | "neg" | "abs" | "ex2" | "lg2" | "rcp" | "sqrt"
        | "rsqrt" | "tanh" | "copysign"
            if d.take("f32") =>
        {
            float::arithmetic(d)
        }
        "fma" => float::fused_pairs(d),
        "add" | "sub" | "mul" | "mad" | "div" | "rem" | "min" | "max" | "neg" | "abs" => integer::arithmetic(d),
        "and" | "or" | "xor" | "not" | "shl" | "shr" => integer::logic(d),
        "shf" | "bfe" | "bfi" | "prmt" | "popc" | "clz" | "brev" | "lop3" => integer::bits(d),
        "mov" => select::mov(d),
        "setp" => select::setp(d),
        "selp" => select::selp(d),
        "cvt" => convert::cvt(d),
        "cvta" => memory::cvta(d),
        "mapa" => memory::mapa(d),
        "ld" => memory::load(d),
        "st" if d.take("param") => call::pass_argument(d),
        "st" if d.take("async") => memory::store_async(d),
        "call" => call::call(d),
        "st" => memory::store(d),
        "atom" | "red" => atomic::decode(d),
        "cp" if d.take_all(&["async", "bulk"]) => tma::decode(d),
        "cp" if d.take("async") => memory::copy_async(d),
        "prefetch" if d.take("tensormap") => tma::prefetch_map(d),
        "prefetch" if d.take_all(&["global", "L2"]) => memory::prefetch(d),
        "shfl" => collective::shuffle(d),
        "vote" => collective::vote(d),
        "redux" => collective::reduce(d),
        "elect" => collective::elect(d),
        "bar" | "barrier" => sync::barrier(d),
        "fence" | "membar" => fence::decode(d),
        "nanosleep" => sync::sleep(d),
        "griddepcontrol" => sync::grid_dependency(d),
        "setmaxnreg" => sync::set_max_registers(d),
        "mbarrier" => mbarrier::decode(d),
        "ldmatrix" | "stmatrix" => matrix::transfer(d),
        "mma" => matrix::mma(d),
        "wgmma" => wgmma::decode(d),
        "bra" => {
            d.take("uni");
            let target = d.label()?;
            flow(move |_| Ok(Flow::Jump(target)))
        }
        "ret" | "exit" => flow(|_| Ok(Flow::Exit)),
        "trap" => flow(|_| Err(fault!(Trap, "the kernel trapped"))),
        _ => Err(d.unknown()),
    }
}
