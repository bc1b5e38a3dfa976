//! One line of SASS, as `cuobjdump` prints it.

use std::ops::Range;

/// These name a predicate first, and the register that they write second.
const WRITE_SECOND_OPERAND: [&str; 6] = ["SHFL", "LOP3", "ATOM", "ATOMG", "MATCH", "LDG"];
/// These only read a register that they name first.
const READ_FIRST_OPERAND: [&str; 7] = ["BAR", "BRX", "JMX", "CALL", "RET", "WARPSYNC", "NANOSLEEP"];
/// A thread's share of a `wgmma`'s A operand.
const A_REGISTERS: usize = 4;

/// The number of an operand such as `R24` or `R24.reuse`.
fn register(operand: &str) -> Option<usize> {
    operand.strip_prefix('R')?.split('.').next()?.parse().ok()
}

pub struct Instruction {
    pub address: usize,
    /// With its modifiers, such as `HGMMA.64x128x16.F32`.
    pub opcode: String,
    pub is_guarded: bool,
    operands: Vec<String>,
}

impl std::fmt::Display for Instruction {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let guard = if self.is_guarded { '@' } else { ' ' };
        write!(f, "{:05x} {guard}{} {}", self.address, self.opcode, self.operands.join(", "))
    }
}

impl Instruction {
    pub fn parse(line: &str) -> Option<Self> {
        let (address, text) = line.trim().strip_prefix("/*")?.split_once("*/")?;
        let mut words = text.split(';').next()?.split_whitespace().peekable();
        let is_guarded = words.next_if(|word| word.starts_with('@')).is_some();
        let opcode = words.next()?.into();
        let operands = words.map(|word| word.trim_end_matches(',').into()).collect();
        Some(Self { address: usize::from_str_radix(address, 16).ok()?, opcode, is_guarded, operands })
    }

    /// Its last operand, if that is a number.
    pub fn immediate(&self) -> Option<usize> {
        usize::from_str_radix(self.operands.last()?.strip_prefix("0x")?, 16).ok()
    }

    pub fn mnemonic(&self) -> &str {
        self.opcode.split('.').next().unwrap_or_default()
    }

    /// Where it goes, if it is a branch.
    pub fn target(&self) -> Option<usize> {
        if self.mnemonic() == "BRA" { self.immediate() } else { None }
    }

    /// The groups that it leaves unfinished, if it is a wait for `wgmma`.
    pub fn pending(&self) -> Option<usize> {
        if self.opcode.starts_with("WARPGROUP.DEPBAR") { self.immediate() } else { None }
    }

    /// Whether the next instruction may follow it.
    pub fn falls_through(&self) -> bool {
        // A branch may also have its condition as an operand.
        let always_leaves = match self.mnemonic() {
            "BRA" => self.operands.len() == 1,
            "EXIT" => self.operands.is_empty(),
            mnemonic => matches!(mnemonic, "RET" | "BRX" | "JMX"),
        };
        self.is_guarded || !always_leaves
    }

    pub fn is_wgmma(&self) -> bool {
        self.mnemonic().ends_with("GMMA")
    }

    /// The N of a `wgmma`.
    pub fn columns(&self) -> Option<usize> {
        self.opcode.split_once("GMMA.")?.1.split('x').nth(1)?.parse().ok()
    }

    /// Whether it is the last `wgmma` of a group.
    pub fn commits(&self) -> bool {
        self.is_wgmma() && self.operands.last().is_some_and(|operand| operand == "gsb0")
    }

    /// Those of a `wgmma` that takes A from registers.
    pub fn a_registers(&self) -> Range<usize> {
        let first = self.operands.get(1).filter(|_| self.is_wgmma()).and_then(|operand| register(operand));
        first.map_or(0..0, |first| first..first + A_REGISTERS)
    }

    /// The general registers that it writes.
    pub fn written(&self) -> Range<usize> {
        let places = match self.mnemonic() {
            mnemonic if READ_FIRST_OPERAND.contains(&mnemonic) => 0,
            mnemonic if WRITE_SECOND_OPERAND.contains(&mnemonic) && self.operands[0].starts_with('P') => 2,
            _ => 1,
        };
        let first = self.operands.iter().take(places).find_map(|operand| register(operand));
        first.map_or(0..0, |first| first..first + self.result_registers())
    }

    pub fn result_registers(&self) -> usize {
        let has = |modifier| self.has_modifier(modifier);
        match self.mnemonic() {
            _ if self.is_wgmma() => self.columns().unwrap_or(0) / 2,
            "HMMA" | "QMMA" | "IMMA" => 4,
            "LDSM" => self.opcode.rsplit('.').next().and_then(|matrices| matrices.parse().ok()).unwrap_or(1),
            "CS2R" if !has("32") => 2,
            "DADD" | "DMUL" | "DFMA" => 2,
            "I2F" | "F2F" | "F2I" if matches!(self.opcode.split('.').nth(1), Some("F64" | "S64" | "U64")) => 2,
            _ if has("128") => 4,
            _ if has("64") || has("WIDE") => 2,
            _ => 1,
        }
    }

    /// Whether it has this modifier, as `LDG.E.128` has `128`.
    pub fn has_modifier(&self, modifier: &str) -> bool {
        self.opcode.split('.').skip(1).any(|word| word == modifier)
    }

    /// Whether it is a matrix product on the tensor cores.
    pub fn multiplies(&self) -> bool {
        self.is_wgmma() || matches!(self.mnemonic(), "HMMA" | "QMMA" | "IMMA")
    }

    pub fn waits_for_mbarrier(&self) -> bool {
        self.opcode.starts_with("SYNCS.PHASECHK")
    }
}
