//! The execution pipes of an SM, and how long one warp's instruction occupies each.
//!
//! An SM has four partitions, each with its own scheduler and arithmetic pipes; they share the path to shared memory.
//! Rates are those of the CUDA programming guide's table of arithmetic throughput. A cycle here is one partition's.

use flashcore_runtime::compile::Target;

use crate::instruction::Instruction;

/// The partitions of an SM.
pub(crate) const PARTITIONS: f64 = 4.0;
/// Shared memory serves one pass of this many bytes a cycle.
const PASS_BYTES: f64 = 128.0;
/// On Hopper, `mma.sync` reaches this share of the rate of `wgmma` (Luo et al., arXiv 2402.13499).
const HOPPER_MMA_SYNC_SHARE: f64 = 0.63;

/// A resource of which a loop can run out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Pipe {
    /// The tensor cores.
    Tensor,
    /// Integer and logic instructions, comparisons and packed conversions.
    Alu,
    /// Floating-point arithmetic, and integer multiplication.
    Fma,
    /// Transcendental functions and scalar conversions.
    Xu,
    /// Loads, stores and shuffles, with the operands that `wgmma` reads from shared memory.
    Lsu,
    /// The uniform datapath, which also issues TMA.
    Uniform,
    /// Branches, barriers and waits.
    Control,
    /// The scheduler, which issues one instruction a cycle.
    Issue,
    /// The SM's share of device memory's bandwidth.
    Dram,
}

/// The rest are the ALU's, or the uniform datapath's if they start with U.
const MNEMONICS: [(Pipe, &str); 5] = [
    (Pipe::Fma, "FFMA FMUL FADD IMAD HFMA2 HADD2 HMUL2"),
    (Pipe::Xu, "MUFU I2F F2I F2F POPC FLO BREV"),
    (Pipe::Lsu, "LDG STG LDS STS LDSM STSM LDGSTS LDC SHFL LDL STL ATOMG ATOMS RED REDG"),
    (Pipe::Control, "BRA BAR SYNCS WARPGROUP WARPSYNC BSSY BSYNC DEPBAR LDGDEPBAR NOP YIELD EXIT"),
    (Pipe::Uniform, "R2UR S2UR VOTEU"),
];

impl std::fmt::Display for Pipe {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

impl Pipe {
    /// The one that runs `instruction`.
    pub(crate) fn of(instruction: &Instruction) -> Self {
        let is_listed = |mnemonics: &str| mnemonics.split(' ').any(|mnemonic| mnemonic == instruction.mnemonic());
        match MNEMONICS.iter().find(|(_, mnemonics)| is_listed(mnemonics)) {
            _ if instruction.multiplies() => Self::Tensor,
            Some(&(pipe, _)) => pipe,
            None if instruction.opcode.starts_with('U') => Self::Uniform,
            None => Self::Alu,
        }
    }
}

/// One warp's FLOPs in a tensor-core instruction, and the bits of a factor's element.
pub(crate) fn tensor_work(instruction: &Instruction) -> (f64, f64) {
    let bits = match instruction.mnemonic() {
        "QGMMA" | "QMMA" | "IGMMA" | "IMMA" => 8.0,
        _ if instruction.has_modifier("TF32") => 32.0,
        _ => 16.0,
    };
    // A `wgmma` always goes 32 bytes deep. An `mma.sync` gives its depth after `168`, as in `HMMA.16816`.
    let stated_depth = instruction.opcode.split('.').find_map(|word| word.strip_prefix("168")?.parse().ok());
    let depth = stated_depth.unwrap_or(256.0 / bits);
    (2.0 * 16.0 * instruction.columns().unwrap_or(8) as f64 * depth, bits)
}

fn tensor_cycles(instruction: &Instruction, target: Target) -> f64 {
    let (flops, bits) = tensor_work(instruction);
    let share = if target.has_wgmma() && !instruction.is_wgmma() { HOPPER_MMA_SYNC_SHARE } else { 1.0 };
    flops * (bits / 16.0) * PARTITIONS / (share * target.capabilities().flops_per_cycle as f64)
}

/// The passes through shared memory or L1 for one warp, with no bank conflict and no broadcast.
fn passes(instruction: &Instruction) -> f64 {
    if let Some(columns) = instruction.columns() {
        let a_rows = if instruction.a_registers().is_empty() { 64 } else { 0 };
        // A row of either operand is 32 bytes, and the warpgroup's four warps share the reads.
        return 32.0 * (columns + a_rows) as f64 / PASS_BYTES / 4.0;
    }
    match instruction.mnemonic() {
        "LDC" => 0.0,
        "STSM" => instruction.opcode.rsplit('.').next().and_then(|matrices| matrices.parse().ok()).unwrap_or(1.0),
        _ if Pipe::of(instruction) == Pipe::Lsu => instruction.result_registers() as f64,
        _ => 0.0,
    }
}

/// The cycles for which one warp's `instruction` occupies `pipe`.
pub(crate) fn cycles(instruction: &Instruction, pipe: Pipe, target: Target) -> f64 {
    // The A100 has 64 f32 lanes in an SM, and later GPUs 128. All have 64 for integers and 16 for transcendentals.
    let has_half_rate_fma = target == Target(80) && !instruction.mnemonic().starts_with('H');
    match pipe {
        Pipe::Issue => 1.0,
        Pipe::Lsu => PARTITIONS * passes(instruction),
        _ if pipe != Pipe::of(instruction) => 0.0,
        Pipe::Tensor => tensor_cycles(instruction, target),
        Pipe::Fma if has_half_rate_fma => 2.0,
        Pipe::Alu | Pipe::Uniform => 2.0,
        Pipe::Xu => 8.0,
        Pipe::Fma | Pipe::Control | Pipe::Dram => 1.0,
    }
}
