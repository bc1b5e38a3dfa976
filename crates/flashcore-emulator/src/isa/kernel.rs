//! A module's kernels, decoded and ready to run.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use super::decoder::Decoder;
use super::symbols::{Special, Symbols};
use super::{Instruction, RegisterUse};
use crate::Target;
use crate::fault::{Result, ensure, fault};
use crate::machine::{Registers, SHARED_START, Slot};
use crate::ptx::{self, Entry, Source, Statement};

const MAX_ARGUMENT_BYTES: usize = 32_764;

/// A loaded PTX module.
pub struct Module {
    kernels: Vec<Arc<Kernel>>,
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
        let kernels = source.entries.iter().map(|entry| Kernel::decode(entry, &source).map(Arc::new));
        Ok(Self { kernels: kernels.collect::<Result<_>>()? })
    }

    /// The kernel of this name.
    pub fn kernel(&self, name: &str) -> Option<&Arc<Kernel>> {
        self.kernels.iter().find(|kernel| kernel.name == name)
    }
}

/// One entry point of a [`Module`].
pub struct Kernel {
    pub(crate) name: String,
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
    directives: HashMap<String, Vec<u32>>,
    places: Vec<String>,
}

impl Kernel {
    fn decode(entry: &Entry, source: &Source) -> Result<Self> {
        let mut symbols = Symbols::new(entry);
        let parameters = symbols.lay_out(&entry.parameters);
        let local_bytes = symbols.lay_out(&entry.local).last().map_or(0, |last| last.end);
        let (static_end, dynamic_shared_start) = symbols.lay_out_shared(source.shared.iter().chain(&entry.shared));
        let argument_bytes = parameters.last().map_or(0, |last| last.end);
        ensure!(argument_bytes <= MAX_ARGUMENT_BYTES, InvalidPtx, "{argument_bytes} bytes of parameters");

        let end = Statement { guard: None, opcode: "ret".into(), operands: vec![], scope: 0, line: 0, origin: vec![] };
        let (mut instructions, mut places) = (Vec::new(), Vec::new());
        for statement in entry.statements.iter().chain([&end]) {
            let place = place(statement, source);
            instructions.push(Decoder::decode(statement, &mut symbols).map_err(|fault| fault.at(&place))?);
            places.push(place);
        }
        let known = [".maxntid", ".reqntid", ".minnctapersm", ".maxnreg", ".explicitcluster", ".reqnctapercluster"];
        if let Some(other) = entry.directives.keys().find(|name| !known.contains(&name.as_str())) {
            return Err(fault!(InvalidPtx, "the directive `{other}` is not implemented"));
        }
        Ok(Self {
            name: entry.name.clone(),
            uses_wgmma: instructions.iter().any(|instruction| instruction.register_use == RegisterUse::Wgmma),
            instructions,
            registers: symbols.registers,
            specials: symbols.specials,
            parameters,
            argument_bytes,
            local_bytes,
            static_shared_bytes: static_end - SHARED_START,
            dynamic_shared_start,
            directives: entry.directives.clone(),
            places,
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
        self.shape(".maxnreg").map_or((65_536 / resident.max(1)).min(255) / 8 * 8, |most| most[0])
    }

    pub(crate) fn describe(&self, site: usize) -> &str {
        &self.places[site]
    }
}

fn place(statement: &Statement, source: &Source) -> String {
    let file = |number| source.files.get(number).and_then(|path| path.rsplit('/').next()).unwrap_or("?");
    let calls: String = statement.origin.iter().map(|(number, line)| format!(" < {}:{line}", file(number))).collect();
    format!("`{}` (PTX line {}{calls})", statement.opcode, statement.line)
}
