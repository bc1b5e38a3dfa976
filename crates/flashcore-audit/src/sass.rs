//! What a kernel's machine code and ptxas's report say about its speed.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use flashcore_runtime::compile::Binary;
use flashcore_runtime::cuda::Specs;

/// The instructions of each pipe. The rest are the ALU's, or the uniform datapath's if they start with U.
const PIPES: [(&str, &[&str]); 6] = [
    ("tensor", &["HGMMA", "HMMA"]),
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

struct Instruction {
    address: usize,
    mnemonic: String,
    is_guarded: bool,
    /// For a wait for `wgmma`, the groups that it leaves unfinished.
    pending: Option<usize>,
    target: Option<usize>,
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

fn number_before(log: &str, suffix: &str) -> Result<usize> {
    log.split_once(suffix)
        .and_then(|(before, _)| before.rsplit(' ').next()?.parse().ok())
        .with_context(|| format!("ptxas did not report{suffix}"))
}

fn parse_line(line: &str) -> Option<Instruction> {
    let (address, text) = line.trim().strip_prefix("/*")?.split_once("*/")?;
    let mut words = text.split(';').next()?.split_whitespace().peekable();
    let is_guarded = words.next_if(|word| word.starts_with('@')).is_some();
    let opcode = words.next()?;
    let (mnemonic, number) = (
        opcode.split('.').next()?,
        words.last().and_then(|word| usize::from_str_radix(word.strip_prefix("0x")?, 16).ok()),
    );
    let (target, pending) =
        (number.filter(|_| mnemonic == "BRA"), number.filter(|_| opcode.starts_with("WARPGROUP.DEPBAR")));
    Some(Instruction {
        address: usize::from_str_radix(address, 16).ok()?,
        mnemonic: mnemonic.into(),
        is_guarded,
        pending,
        target,
    })
}

fn pipe(mnemonic: &str) -> &'static str {
    let listed = PIPES.iter().find(|(_, mnemonics)| mnemonics.contains(&mnemonic));
    listed.map_or(if mnemonic.starts_with('U') { "uniform" } else { "alu" }, |(name, _)| name)
}

impl MachineCode {
    /// Disassembles with the `cuobjdump` that `cargo xtask setup` puts beside NVRTC.
    pub fn of(binary: &Binary) -> Result<Self> {
        let tools = PathBuf::from(std::env::var_os("FLASHCORE_NVRTC").context("run this as `cargo xtask audit`")?)
            .with_file_name("bin");
        let cubin = tempfile::NamedTempFile::new()?;
        std::fs::write(&cubin, &binary.cubin)?;
        let output =
            Command::new(tools.join("cuobjdump")).env("NVDISASM_PATH", &tools).arg("-sass").arg(cubin.path()).output();
        let output = output.context("cuobjdump did not start: run `cargo xtask setup`")?;
        ensure!(output.status.success(), "cuobjdump failed: {}", String::from_utf8_lossy(&output.stderr));
        Self::parse(&String::from_utf8_lossy(&output.stdout), &binary.log)
    }

    fn parse(sass: &str, log: &str) -> Result<Self> {
        Ok(Self {
            registers: number_before(log, " registers")?,
            local_bytes: number_before(log, " bytes stack frame")?.max(number_before(log, " bytes spill stores")?),
            is_serialised: log.contains("serialized"),
            instructions: sass.lines().filter_map(parse_line).collect(),
        })
    }

    /// Whether it has an instruction of any of these.
    pub fn has(&self, mnemonics: &[&str]) -> bool {
        self.instructions.iter().any(|instruction| mnemonics.contains(&instruction.mnemonic.as_str()))
    }

    /// The exponentials that run while a `wgmma` is in flight: after a wait that leaves one, and before the next wait.
    pub fn overlapped_exponentials(&self) -> usize {
        let after_wait = self.instructions.iter().skip_while(|instruction| instruction.pending != Some(1)).skip(1);
        after_wait
            .take_while(|instruction| instruction.pending.is_none())
            .filter(|instruction| instruction.mnemonic == "MUFU")
            .count()
    }

    /// The blocks that fit on an SM. Each quarter of it has 512 registers for each lane.
    pub fn blocks_per_sm(&self, threads: usize, shared_bytes: usize, specs: &Specs) -> usize {
        let warps = 4 * (512 / self.registers.next_multiple_of(8));
        (warps.min(if specs.target.0 == 89 { 48 } else { 64 }) / threads.div_ceil(32))
            .min((specs.shared_bytes + 1024) / (shared_bytes + 1024))
    }

    /// The instructions of each pipe in the tightest loop that holds tensor-core work, but for the parts that a branch
    /// can skip, such as masking.
    pub fn main_loop(&self) -> BTreeMap<&'static str, usize> {
        let within = |span: Range<usize>| {
            self.instructions.iter().filter(move |instruction| span.contains(&instruction.address))
        };
        let multiplies =
            |span: &Range<usize>| within(span.clone()).any(|instruction| pipe(&instruction.mnemonic) == "tensor");
        let branches = || {
            self.instructions
                .iter()
                .filter(|instruction| instruction.is_guarded)
                .filter_map(|branch| Some((branch.address, branch.target?)))
        };
        // What follows the last exit are retries of waits, which jump back without being loops.
        let end = self
            .instructions
            .iter()
            .rposition(|instruction| instruction.mnemonic == "EXIT")
            .unwrap_or(self.instructions.len());
        let jumps = self.instructions[..end].iter().filter_map(|jump| Some(jump.target?..jump.address + 1));
        let mut counts = BTreeMap::new();
        let Some(body) = jumps.filter(multiplies).min_by_key(Range::len) else { return counts };
        let skips = branches()
            .map(|(from, to)| from + 1..to)
            .filter(|span| body.contains(&span.start) && body.contains(&span.end) && !multiplies(span));
        // Skipping the next copies only ends the loop.
        let skips: Vec<_> =
            skips.filter(|span| within(span.clone()).all(|instruction| instruction.mnemonic != "LDGSTS")).collect();
        for instruction in
            within(body).filter(|instruction| !skips.iter().any(|span| span.contains(&instruction.address)))
        {
            *counts.entry(pipe(&instruction.mnemonic)).or_default() += 1;
        }
        counts
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LOG: &str = "    8 bytes stack frame, 12 bytes spill stores, 0 bytes spill loads\nptxas info    : Used 168 registers, used 1 barriers";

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
        let code = MachineCode::parse(&sass, LOG).unwrap();
        assert_eq!(Vec::from_iter(code.main_loop()), [("control", 2), ("tensor", 1), ("uniform", 1), ("xu", 1)]);
        assert_eq!((code.registers, code.local_bytes, code.is_serialised), (168, 12, false));
        assert!(code.has(&["HGMMA"]) && !code.has(&["UTMALDG"]));
    }

    #[test]
    fn serialised_products_are_noticed() {
        let log = format!("Potential Performance Loss: wgmma.mma_async instructions are serialized due to...\n{LOG}");
        assert!(MachineCode::parse("", &log).unwrap().is_serialised);
    }
}
