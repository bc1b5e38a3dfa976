//! What a kernel's machine code and ptxas's report say about its speed.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use flashcore_runtime::compile::Binary;
use flashcore_runtime::cuda::Specs;

use crate::instruction::Instruction;
use crate::register_reuse::writes_to_operands_in_flight;
use crate::roles::{Loop, steady_loops};

/// ptxas's notes that it has added a `warpgroup.wait`, or a `warpgroup.arrive`, which the source did not ask for.
const ADDED_WAIT_NOTES: [&str; 2] = ["(C7517)", "(C7519)"];
/// Each quarter of an SM has this many registers for each lane, and hands them out in eights.
const REGISTERS_PER_LANE: usize = 512;
/// The shared memory that the driver keeps for itself in each block.
const RESERVED_SHARED_BYTES: usize = 1024;

/// What a launch takes of an SM.
#[derive(Clone, Copy)]
pub struct Occupancy {
    /// In each block.
    pub threads: usize,
    /// For each block.
    pub shared_bytes: usize,
    /// The blocks that fit.
    pub blocks: usize,
}

/// One kernel's figures.
pub struct MachineCode {
    /// For each thread, at entry.
    pub registers: usize,
    /// Of spills and of arrays in local memory.
    pub local_bytes: usize,
    /// Whether ptxas had to wait after each `wgmma`.
    pub is_serialised: bool,
    /// The waits and fences for `wgmma` that ptxas has added.
    pub added_waits: usize,
    instructions: Vec<Instruction>,
}

/// A figure of `cuobjdump -res-usage`, such as `REG:168`.
fn resource(listing: &str, name: &str) -> Result<usize> {
    let value = listing.split_whitespace().find_map(|word| word.strip_prefix(name)?.strip_prefix(':'));
    Ok(value.with_context(|| format!("cuobjdump did not report {name}"))?.parse()?)
}

/// The folder of `cuobjdump`: `FLASHCORE_CUDA_TOOLS`, or where `cargo xtask setup` puts it beside NVRTC.
fn disassemblers() -> Option<PathBuf> {
    let variable = |name| std::env::var_os(name).map(PathBuf::from);
    variable("FLASHCORE_CUDA_TOOLS").or_else(|| Some(variable("FLASHCORE_NVRTC")?.with_file_name("bin")))
}

impl MachineCode {
    /// Of a kernel that was compiled here.
    pub fn of(binary: &Binary) -> Result<Self> {
        let cubin = tempfile::NamedTempFile::new()?;
        std::fs::write(&cubin, &binary.cubin)?;
        let mut code = Self::of_file(cubin.path(), &binary.log)?;
        code.added_waits = code.added_waits.max(code.waits_beyond(&binary.ptx));
        Ok(code)
    }

    /// `log` is what ptxas said.
    pub fn of_file(cubin: &Path, log: &str) -> Result<Self> {
        let tools = disassemblers().context("run this as `cargo xtask audit`")?;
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
            added_waits: ADDED_WAIT_NOTES.iter().map(|note| log.matches(note).count()).sum(),
            instructions: listing.lines().filter_map(Instruction::parse).collect(),
        })
    }

    /// The waits and fences that it has more than `ptx`. ptxas 13.4 adds fences without a note.
    fn waits_beyond(&self, ptx: &str) -> usize {
        let surplus = |(in_sass, in_ptx)| {
            let found = self.instructions.iter().filter(|instruction| instruction.opcode.starts_with(in_sass)).count();
            found.saturating_sub(ptx.matches(in_ptx).count())
        };
        [("WARPGROUP.DEPBAR", "wgmma.wait_group"), ("WARPGROUP.ARRIVE", "wgmma.fence")].map(surplus).iter().sum()
    }

    /// Whether it has such an instruction.
    pub fn has(&self, mnemonic: &str) -> bool {
        self.instructions.iter().any(|instruction| instruction.mnemonic() == mnemonic)
    }

    /// The addresses of the instructions that write the A registers of a `wgmma` in flight.
    pub fn reused_operands(&self) -> Vec<usize> {
        writes_to_operands_in_flight(&self.instructions)
    }

    /// The most exponentials that run while a `wgmma` is in flight: after a wait that leaves one, and before the next.
    pub fn overlapped_exponentials(&self) -> usize {
        let stretches = self.instructions.chunk_by(|_, next| next.pending().is_none());
        let overlapped = stretches.filter(|stretch| stretch[0].pending() == Some(1));
        let exponentials = |stretch: &[Instruction]| stretch.iter().filter(|one| one.mnemonic() == "MUFU").count();
        overlapped.map(exponentials).max().unwrap_or(0)
    }

    /// The blocks that fit on an SM.
    pub fn blocks_per_sm(&self, threads: usize, shared_bytes: usize, specs: &Specs) -> usize {
        let most_warps = specs.target.capabilities().warps_per_sm;
        let warps = most_warps.min(4 * (REGISTERS_PER_LANE / self.registers.next_multiple_of(8)));
        let by_registers = warps / threads.div_ceil(32);
        let by_shared_memory = (specs.shared_bytes + RESERVED_SHARED_BYTES) / (shared_bytes + RESERVED_SHARED_BYTES);
        by_registers.min(by_shared_memory)
    }

    /// The steady-state loop of each warp role, the consumers' first.
    pub fn loops(&self) -> Vec<Loop<'_>> {
        steady_loops(&self.instructions)
    }

    /// For Hopper attention: the main loop's instructions over the keys of its tile, by default the width of its
    /// first product. It compares kernels whose tiles differ.
    pub fn instructions_per_key(&self, tile_keys: Option<usize>) -> Option<f64> {
        let instructions = self.loops().into_iter().next()?.instructions;
        let first_width = instructions.iter().find_map(|instruction| instruction.columns())?;
        Some(instructions.len() as f64 / tile_keys.unwrap_or(first_width) as f64)
    }
}

#[cfg(test)]
mod tests {
    use flashcore_runtime::compile::Target;

    use super::*;
    use crate::bound::Bound;
    use crate::pipes::Pipe;
    use crate::roles::Role;

    const RESOURCES: &str = "  REG:168 STACK:8 SHARED:0 LOCAL:4 CONSTANT[0]:528\n";

    fn assemble(lines: &[&str]) -> MachineCode {
        let line = |(line, address)| format!("  /*{address:04x}*/  {line} ;  /* 0x0 */\n");
        let sass: String = lines.iter().zip((0..).step_by(16)).map(line).collect();
        MachineCode::parse(&format!("{RESOURCES}{sass}"), "").unwrap()
    }

    #[test]
    fn a_producer_that_widens_can_bound_the_step() {
        let wait = "SYNCS.PHASECHK.TRANS64.TRYWAIT P0, [UR4], R3";
        let mut lines =
            vec!["@P0 BRA 0x50", wait, "HGMMA.64x64x16.F32 R24, R4, gdesc[UR4], R24", "@P1 BRA 0x10", "EXIT"];
        lines.extend([wait, "LDGSTS.E.128 [R1], [R2.64]"]);
        lines.extend(["PRMT R1, R2"; 100]);
        lines.extend(["@P1 BRA 0x50", "EXIT"]);
        let code = assemble(&lines);
        let loops = code.loops();
        let lengths = Vec::from_iter(loops.iter().map(|one| (one.role, one.instructions.len())));
        assert_eq!(lengths, [(Role::Consumer, 3), (Role::Producer, 103)]);
        let occupancy = Occupancy { threads: 384, shared_bytes: 0, blocks: 1 };
        let bound = Bound::of(&loops, occupancy, Target::HOPPER, None).unwrap();
        assert_eq!(bound.to_string(), "alu of the producer, 200 cycles");
        assert_eq!(bound.tensor_share, 64.0 / 200.0);
    }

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
        let code = assemble(&lines);
        let mix = [(Pipe::Tensor, 1), (Pipe::Xu, 1), (Pipe::Uniform, 1), (Pipe::Control, 2)];
        assert_eq!(Vec::from_iter(code.loops()[0].mix()), mix);
        assert_eq!((code.registers, code.local_bytes, code.is_serialised), (168, 12, false));
        assert!(code.has("HGMMA") && !code.has("UTMALDG"));
        assert_eq!(code.instructions_per_key(None), Some(5.0 / 64.0));
    }

    #[test]
    fn only_one_arm_of_a_branch_counts() {
        let length = |arms: [&str; 2]| {
            let lines = ["HGMMA.64x64x16.F32 R4", "@P0 BRA 0x40", arms[0], "BRA 0x50", arms[1], "@P1 BRA 0x0", "EXIT"];
            assemble(&lines).loops()[0].instructions.len()
        };
        assert_eq!(length(["HGMMA.64x64x16.F32 R4", "MOV R1, R2"]), 5);
        assert_eq!(length(["MOV R1, R2", "MOV R1, R3"]), 4);
    }

    #[test]
    fn a_warp_that_hands_tiles_over_is_still_one_warp() {
        let wait = "SYNCS.PHASECHK.TRANS64.TRYWAIT P0, [UR4], R3";
        let mut lines =
            vec!["@P0 BRA 0x50", wait, "HGMMA.64x64x16.F32 R24, R4, gdesc[UR4], R24", "@P1 BRA 0x10", "EXIT"];
        lines.extend([wait, "STS.128 [R1], R4", "STS.128 [R2], R8", "UTMALDG.4D [UR8], [UR4]", "@P1 BRA 0x50", "EXIT"]);
        assert!(!assemble(&lines).loops()[1].moves_data_by_lanes());
    }

    #[test]
    fn added_waits_are_counted() {
        let log = "info : (C7517) warpgroup.wait is injected\ninfo : (C7519) warpgroup.arrive is injected\n".repeat(2);
        assert_eq!(MachineCode::parse(RESOURCES, &log).unwrap().added_waits, 4);
        let fences = format!("{RESOURCES}/*0000*/ WARPGROUP.ARRIVE ;\n/*0010*/ WARPGROUP.ARRIVE ;");
        assert_eq!(MachineCode::parse(&fences, "").unwrap().waits_beyond("wgmma.fence.sync.aligned;"), 1);
    }

    #[test]
    fn serialised_products_are_noticed() {
        let log = "Potential Performance Loss: wgmma.mma_async instructions are serialized due to...";
        assert!(MachineCode::parse(RESOURCES, log).unwrap().is_serialised);
    }
}
