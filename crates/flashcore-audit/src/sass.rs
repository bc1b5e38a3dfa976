//! What a kernel's machine code and ptxas's report say about its speed.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use flashcore_runtime::compile::Binary;
use flashcore_runtime::cuda::Specs;

/// The instructions of each pipe. The rest are the ALU's, or the uniform datapath's if they start with U.
const PIPES: [(&str, &[&str]); 6] = [
    ("tensor", &["HGMMA", "QGMMA", "HMMA"]),
    ("fma", &["FFMA", "FMUL", "FADD", "IMAD", "HFMA2", "HADD2"]),
    ("xu", &["MUFU", "I2F", "F2I", "F2F", "POPC", "FLO", "BREV"]),
    (
        "memory",
        &[
            "LDG", "STG", "LDS", "STS", "LDSM", "STSM", "LDGSTS", "LDC", "SHFL", "LDL", "STL", "UTMALDG", "UTMASTG",
            "ATOMG", "RED", "REDG",
        ],
    ),
    (
        "control",
        &[
            "BRA",
            "BAR",
            "SYNCS",
            "WARPGROUP",
            "WARPSYNC",
            "BSSY",
            "BSYNC",
            "DEPBAR",
            "LDGDEPBAR",
            "NOP",
            "YIELD",
            "EXIT",
        ],
    ),
    ("uniform", &["R2UR", "S2UR", "VOTEU"]),
];

/// Each quarter of an SM has this many registers for each lane, and hands them out in eights.
const REGISTERS_PER_LANE: usize = 512;
/// The shared memory that the driver keeps for itself in each block.
const RESERVED_SHARED_BYTES: usize = 1024;

struct Instruction {
    address: usize,
    /// With its modifiers, such as `HGMMA.64x128x16.F32`.
    opcode: String,
    is_guarded: bool,
    /// Its last operand, if that is a number.
    immediate: Option<usize>,
}

impl Instruction {
    fn parse(line: &str) -> Option<Self> {
        let (address, text) = line.trim().strip_prefix("/*")?.split_once("*/")?;
        let mut words = text.split(';').next()?.split_whitespace().peekable();
        let is_guarded = words.next_if(|word| word.starts_with('@')).is_some();
        let opcode = words.next()?.into();
        let digits = words.last().and_then(|word| word.strip_prefix("0x"));
        let immediate = digits.and_then(|digits| usize::from_str_radix(digits, 16).ok());
        Some(Self { address: usize::from_str_radix(address, 16).ok()?, opcode, is_guarded, immediate })
    }

    fn mnemonic(&self) -> &str {
        self.opcode.split('.').next().unwrap_or_default()
    }

    /// Where it goes, if it is a branch.
    fn target(&self) -> Option<usize> {
        if self.mnemonic() == "BRA" { self.immediate } else { None }
    }

    /// The groups that it leaves unfinished, if it is a wait for `wgmma`.
    fn pending(&self) -> Option<usize> {
        if self.opcode.starts_with("WARPGROUP.DEPBAR") { self.immediate } else { None }
    }

    fn pipe(&self) -> &'static str {
        match PIPES.iter().find(|(_, mnemonics)| mnemonics.contains(&self.mnemonic())) {
            Some((name, _)) => name,
            None if self.opcode.starts_with('U') => "uniform",
            None => "alu",
        }
    }
}

/// One kernel's figures.
pub struct MachineCode {
    /// For each thread, at entry.
    pub registers: usize,
    /// Of spills and of arrays in local memory.
    pub local_bytes: usize,
    /// Whether ptxas had to wait after each `wgmma`.
    pub is_serialised: bool,
    instructions: Vec<Instruction>,
}

/// A figure of `cuobjdump -res-usage`, such as `REG:168`.
fn resource(listing: &str, name: &str) -> Result<usize> {
    let value = listing.split_whitespace().find_map(|word| word.strip_prefix(name)?.strip_prefix(':'));
    Ok(value.with_context(|| format!("cuobjdump did not report {name}"))?.parse()?)
}

impl MachineCode {
    /// Of a kernel that was compiled here.
    pub fn of(binary: &Binary) -> Result<Self> {
        let cubin = tempfile::NamedTempFile::new()?;
        std::fs::write(&cubin, &binary.cubin)?;
        Self::of_file(cubin.path(), &binary.log)
    }

    /// Disassembles with the `cuobjdump` that `cargo xtask setup` puts beside NVRTC. `log` is what ptxas said.
    pub fn of_file(cubin: &Path, log: &str) -> Result<Self> {
        let nvrtc = std::env::var_os("FLASHCORE_NVRTC").context("run this as `cargo xtask audit`")?;
        let tools = Path::new(&nvrtc).with_file_name("bin");
        let mut cuobjdump = Command::new(tools.join("cuobjdump"));
        cuobjdump.env("NVDISASM_PATH", &tools).args(["-res-usage", "-sass"]).arg(cubin);
        let output = cuobjdump.output().context("cuobjdump did not start: run `cargo xtask setup`")?;
        ensure!(output.status.success(), "cuobjdump failed: {}", String::from_utf8_lossy(&output.stderr));
        Self::parse(&String::from_utf8_lossy(&output.stdout), log)
    }

    fn parse(listing: &str, log: &str) -> Result<Self> {
        Ok(Self {
            registers: resource(listing, "REG")?,
            local_bytes: resource(listing, "STACK")? + resource(listing, "LOCAL")?,
            is_serialised: log.contains("serialized"),
            instructions: listing.lines().filter_map(Instruction::parse).collect(),
        })
    }

    /// Whether it has such an instruction.
    pub fn has(&self, mnemonic: &str) -> bool {
        self.instructions.iter().any(|instruction| instruction.mnemonic() == mnemonic)
    }

    /// The exponentials that run while a `wgmma` is in flight: after a wait that leaves one, and before the next wait.
    pub fn overlapped_exponentials(&self) -> usize {
        let after_wait = self.instructions.iter().skip_while(|instruction| instruction.pending() != Some(1)).skip(1);
        let overlapped = after_wait.take_while(|instruction| instruction.pending().is_none());
        overlapped.filter(|instruction| instruction.mnemonic() == "MUFU").count()
    }

    /// The blocks that fit on an SM.
    pub fn blocks_per_sm(&self, threads: usize, shared_bytes: usize, specs: &Specs) -> usize {
        let most_warps = if matches!(specs.target.0, 80 | 90 | 100) { 64 } else { 48 };
        let warps = most_warps.min(4 * (REGISTERS_PER_LANE / self.registers.next_multiple_of(8)));
        let by_registers = warps / threads.div_ceil(32);
        let by_shared_memory = (specs.shared_bytes + RESERVED_SHARED_BYTES) / (shared_bytes + RESERVED_SHARED_BYTES);
        by_registers.min(by_shared_memory)
    }

    fn within(&self, span: Range<usize>) -> impl Iterator<Item = &Instruction> {
        self.instructions.iter().filter(move |instruction| span.contains(&instruction.address))
    }

    fn multiplies(&self, span: &Range<usize>) -> bool {
        self.within(span.clone()).any(|instruction| instruction.pipe() == "tensor")
    }

    /// The tightest loop that holds tensor-core work, but for the parts that a branch can skip, such as masking.
    fn main_loop_instructions(&self) -> Vec<&Instruction> {
        // In a kernel that waits on mbarriers, what follows the last exit are retries, which jump back without being loops.
        let last_exit = self.instructions.iter().rposition(|instruction| instruction.mnemonic() == "EXIT");
        let program = &self.instructions[..last_exit.filter(|_| self.has("SYNCS")).unwrap_or(self.instructions.len())];
        let loops = program.iter().filter_map(|jump| Some(jump.target()?..jump.address + 1));
        let Some(body) = loops.filter(|span| self.multiplies(span)).min_by_key(Range::len) else { return Vec::new() };

        let mut skipped = Vec::new();
        for branch in self.within(body.clone()).filter(|instruction| instruction.is_guarded) {
            let Some(target) = branch.target() else { continue };
            let span = branch.address + 1..target;
            // Skipping the next copies only ends the loop.
            let copies = self.within(span.clone()).any(|instruction| instruction.mnemonic() == "LDGSTS");
            if body.contains(&target) && !self.multiplies(&span) && !copies {
                skipped.push(span);
            }
        }
        self.within(body)
            .filter(|instruction| !skipped.iter().any(|span| span.contains(&instruction.address)))
            .collect()
    }

    /// The main loop's instructions of each pipe.
    pub fn main_loop(&self) -> BTreeMap<&'static str, usize> {
        let mut counts = BTreeMap::new();
        for instruction in self.main_loop_instructions() {
            *counts.entry(instruction.pipe()).or_default() += 1;
        }
        counts
    }

    /// For Hopper attention: the main loop's instructions over the keys of its tile, which is the width of its first
    /// product. It compares kernels whose tiles differ.
    pub fn instructions_per_key(&self) -> Option<f64> {
        let instructions = self.main_loop_instructions();
        let (_, shape) = instructions.iter().find_map(|instruction| instruction.opcode.split_once("GMMA."))?;
        let keys: f64 = shape.split('x').nth(1)?.parse().ok()?;
        Some(instructions.len() as f64 / keys)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const RESOURCES: &str = "  REG:168 STACK:8 SHARED:0 LOCAL:4 CONSTANT[0]:528\n";

    #[test]
    fn the_main_loop_leaves_out_what_a_branch_skips() {
        let lines = [
            "MOV R1, R2",
            "HGMMA.64x64x16.F32 R4",
            "@!P0 BRA 0x40",
            "FSEL R1, R2",
            "MUFU.EX2 R1, R1",
            "UIADD3 UR4, UR4",
            "@P1 BRA 0x10",
            "STG.E [R2], R1",
            "BRA 0x0",
        ];
        let sass: String = lines
            .iter()
            .zip((0..).step_by(16))
            .map(|(line, address)| format!("  /*{address:04x}*/  {line} ;  /* 0x0 */\n"))
            .collect();
        let code = MachineCode::parse(&format!("{RESOURCES}{sass}"), "").unwrap();
        assert_eq!(Vec::from_iter(code.main_loop()), [("control", 2), ("tensor", 1), ("uniform", 1), ("xu", 1)]);
        assert_eq!((code.registers, code.local_bytes, code.is_serialised), (168, 12, false));
        assert!(code.has("HGMMA") && !code.has("UTMALDG"));
        assert_eq!(code.instructions_per_key(), Some(5.0 / 64.0));
    }

    #[test]
    fn serialised_products_are_noticed() {
        let log = "Potential Performance Loss: wgmma.mma_async instructions are serialized due to...";
        assert!(MachineCode::parse(RESOURCES, log).unwrap().is_serialised);
    }
}
