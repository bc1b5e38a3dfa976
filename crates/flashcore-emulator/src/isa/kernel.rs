//! A module's kernels, decoded and ready to run.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

use super::decoder::Decoder;
use super::symbols::{Special, Symbols};
use super::{Instruction, RegisterUse};
use crate::fault::{Result, ensure, fault};
use crate::machine::{Registers, SHARED_START, Slot};
use crate::ptx::{self, Entry, Source, Statement};
use crate::{Change, Mutation, Target};

const MAX_ARGUMENT_BYTES: usize = 32_764;

/// A loaded PTX module.
pub struct Module {
    kernels: Vec<Arc<Kernel>>,
    ptx: String,
    target: Target,
}

impl Module {
    /// Parses and decodes `ptx` for a GPU of `target`.
    pub fn load(ptx: &str, target: Target) -> Result<Self> {
        let source = ptx::parse(ptx)?;
        let built_for = source.target.trim_start_matches("sm_");
        let runs = match built_for.strip_suffix('a') {
            Some(exact) => exact.parse() == Ok(target.capability()),
            None => built_for.parse().is_ok_and(|least: u32| least <= target.capability()),
        };
        ensure!(runs, InvalidPtx, "PTX for `{}` does not run on {target:?}", source.target);
        let kernels = source.entries.iter().map(|entry| Kernel::decode(entry, &source, target, None).map(Arc::new));
        Ok(Self { kernels: kernels.collect::<Result<_>>()?, ptx: ptx.into(), target })
    }

    /// One of its kernels, with a fault put in.
    pub fn mutant(&self, mutation: &Mutation) -> Result<Kernel> {
        let source = ptx::parse(&self.ptx)?;
        let entry = source.entries.iter().find(|entry| entry.name == mutation.kernel);
        let entry = entry.ok_or_else(|| fault!(InvalidValue, "no kernel {}", mutation.kernel))?;
        Kernel::decode(entry, &source, self.target, Some(mutation))
    }

    /// The kernel of this name.
    pub fn kernel(&self, name: &str) -> Option<&Arc<Kernel>> {
        self.kernels.iter().find(|kernel| kernel.name == name)
    }
}

/// One entry point of a [`Module`].
pub struct Kernel {
    pub(crate) name: String,
    pub(crate) target: Target,
    pub(crate) instructions: Vec<Instruction>,
    /// The registers at entry: literals set, all else poisoned.
    pub(crate) registers: Registers,
    pub(crate) specials: Vec<(Special, Slot)>,
    pub(crate) parameters: Vec<Range<usize>>,
    pub(crate) argument_bytes: usize,
    pub(crate) local_bytes: usize,
    pub(crate) static_shared_bytes: u32,
    pub(crate) dynamic_shared_start: u32,
    pub(crate) uses_wgmma: bool,
    pub(crate) waits_for_last_launch: bool,
    pub(crate) has_non_coherent_loads: bool,
    /// Whether any instruction does: see [`Instruction::listens`].
    pub(crate) listens: bool,
    /// Whether it was compiled with FlashCore's headers.
    pub(crate) is_flashcores: bool,
    directives: HashMap<String, Vec<u32>>,
    strings: Vec<String>,
    sites: Vec<Site>,
}

/// Where an instruction comes from.
struct Site {
    ptx_line: u32,
    origin: String,
    is_synchronising: bool,
}

impl Kernel {
    fn decode(entry: &Entry, source: &Source, target: Target, mutation: Option<&Mutation>) -> Result<Self> {
        let mut symbols = Symbols::new(entry, target);
        symbols.number(&source.globals);
        let parameters = symbols.lay_out(&entry.parameters);
        let local_bytes = symbols.lay_out(&entry.local).last().map_or(0, |last| last.end);
        let (static_end, dynamic_shared_start) = symbols.lay_out_shared(source.shared.iter().chain(&entry.shared));
        let argument_bytes = parameters.last().map_or(0, |last| last.end);
        ensure!(argument_bytes <= MAX_ARGUMENT_BYTES, InvalidPtx, "{argument_bytes} bytes of parameters");

        let end = Statement { guard: None, opcode: "ret".into(), operands: vec![], scope: 0, line: 0, origin: vec![] };
        let mut instructions = Vec::new();
        let mut sites = Vec::new();
        for statement in entry.statements.iter().chain([&end]) {
            let site = Site::of(statement, source);
            let decoded = match mutation.filter(|mutation| mutation.origin == site.origin) {
                Some(mutation) => super::mutant::decode(statement, &mut symbols, mutation.change),
                None => Decoder::decode(statement, &mut symbols),
            };
            instructions.push(decoded.map_err(|fault| fault.at(&site))?);
            sites.push(site);
        }
        mark_listeners(&mut instructions);
        let known = [".maxntid", ".reqntid", ".minnctapersm", ".maxnreg", ".explicitcluster", ".reqnctapercluster"];
        if let Some(other) = entry.directives.keys().find(|name| !known.contains(&name.as_str())) {
            return Err(fault!(InvalidPtx, "the directive `{other}` is not implemented"));
        }
        Ok(Self {
            name: entry.name.clone(),
            target,
            is_flashcores: source.files.values().any(|path| is_flashcore_header(path)),
            listens: instructions.iter().any(|instruction| instruction.listens),
            uses_wgmma: instructions.iter().any(|instruction| instruction.register_use == RegisterUse::Wgmma),
            waits_for_last_launch: entry.statements.iter().any(|statement| statement.opcode == "griddepcontrol.wait"),
            has_non_coherent_loads: entry
                .statements
                .iter()
                .any(|statement| statement.opcode.starts_with("ld.global.nc")),
            instructions,
            registers: symbols.registers,
            specials: symbols.specials,
            parameters,
            argument_bytes,
            local_bytes,
            static_shared_bytes: static_end - SHARED_START,
            dynamic_shared_start,
            directives: entry.directives.clone(),
            strings: source.globals.iter().map(|(_, text)| text.clone()).collect(),
            sites,
        })
    }

    /// The sizes that a directive such as `.maxntid` gives.
    pub(crate) fn shape(&self, directive: &str) -> Option<[u32; 3]> {
        let sizes = self.directives.get(directive)?;
        Some(std::array::from_fn(|axis| sizes.get(axis).copied().unwrap_or(1)))
    }

    /// The registers that ptxas gives each thread of a kernel that uses `setmaxnreg`: all that its bounds allow.
    pub(crate) fn registers_at_entry(&self) -> u32 {
        let threads: u32 = self.shape(".maxntid").or(self.shape(".reqntid")).unwrap_or([1024, 1, 1]).iter().product();
        let resident = threads.next_multiple_of(128) * self.shape(".minnctapersm").map_or(1, |blocks| blocks[0]);
        self.shape(".maxnreg")
            .map_or((Target::REGISTERS_PER_MULTIPROCESSOR / resident.max(1)).min(255) / 8 * 8, |most| most[0])
    }

    pub(crate) fn string(&self, address: u64) -> &str {
        self.strings.get(address as usize).map_or("?", String::as_str)
    }

    pub(crate) fn describe(&self, site: usize) -> &impl std::fmt::Display {
        &self.sites[site]
    }

    /// The opcode, and the CUDA source line with each call that it was inlined into.
    pub(crate) fn origin(&self, site: usize) -> &str {
        &self.sites[site].origin
    }

    pub(crate) fn is_synchronising(&self, site: usize) -> bool {
        self.sites[site].is_synchronising
    }
}

fn is_flashcore_header(path: &str) -> bool {
    path.ends_with(".cuh") && path.rsplit('/').nth(1) == Some("flashcore")
}

fn mark_listeners(instructions: &mut [Instruction]) {
    let read_rows: HashSet<u32> = instructions.iter().flat_map(|one| &one.reads).map(|slot| slot.row).collect();
    for instruction in instructions {
        let is_used = instruction.writes.iter().any(|slot| read_rows.contains(&slot.row));
        instruction.listens = instruction.ordering.scope.is_some() && is_used;
    }
}

impl Site {
    fn of(statement: &Statement, source: &Source) -> Self {
        let file = |number| source.files.get(number).and_then(|path| path.rsplit('/').next()).unwrap_or("?");
        let calls: String =
            statement.origin.iter().map(|(number, line)| format!(" < {}:{line}", file(number))).collect();
        let is_synchronising = !Change::all_for(&statement.opcode).is_empty();
        Self { ptx_line: statement.line, origin: format!("{}{calls}", statement.opcode), is_synchronising }
    }
}

impl std::fmt::Display for Site {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{} (PTX line {})", self.origin, self.ptx_line)
    }
}
