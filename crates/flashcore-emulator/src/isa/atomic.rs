//! `atom` and `red`, and the operations that bulk reductions share with them.

use super::convert::extend;
use super::decoder::{Address, Decoder};
use super::memory::{Transfer, ignore_cache_policy};
use super::{Action, Flow, flow};
use crate::fault::{Result, ensure};
use crate::machine::{Access, Scope, Slot, Space, Step, lanes_of, little_endian};

/// How an element of memory is combined with an operand.
#[derive(Clone, Copy)]
pub(super) struct Reduction {
    combine: fn(u64, u64) -> u64,
    element_bytes: usize,
    is_signed: bool,
    pub access: Access,
}

impl Reduction {
    pub const NAMES: &[&str] = &["add", "and", "or", "xor", "min", "max", "inc"];

    pub fn new(operation: &str, kind: &str, space: Space) -> Option<Self> {
        let combine: fn(u64, u64) -> u64 = match (operation, kind) {
            ("add", "f32") if space == Space::Shared => |a, b| (float(a) + float(b)).to_bits().into(),
            // Global memory's adder takes subnormal numbers for zero.
            ("add", "f32") => |a, b| flush(flush(float(a)) + flush(float(b))).to_bits().into(),
            ("add", "u32" | "s32" | "u64") => u64::wrapping_add,
            ("inc", "u32") => |a, last| if a >= last { 0 } else { a + 1 },
            ("and", "b32" | "b64") => |a, b| a & b,
            ("or", "b32" | "b64") => |a, b| a | b,
            ("xor", "b32" | "b64") => |a, b| a ^ b,
            ("exch" | "cas", "b32" | "b64") => |_, b| b,
            ("min", "u32" | "u64") => u64::min,
            ("max", "u32" | "u64") => u64::max,
            ("min", "s32" | "s64") => |a, b| (a as i64).min(b as i64) as u64,
            ("max", "s32" | "s64") => |a, b| (a as i64).max(b as i64) as u64,
            _ => return None,
        };
        let element_bytes = if kind.ends_with("64") { 8 } else { 4 };
        let access = if kind == "f32" { Access::Sum } else { Access::Atomic };
        Some(Self { combine, element_bytes, is_signed: kind.starts_with('s'), access })
    }

    /// Combines each element of `memory` with that of `operands`.
    pub fn apply(&self, memory: &mut [u8], operands: &[u8]) {
        let size = self.element_bytes;
        let value = |bytes: &[u8]| extend(little_endian(bytes) as u64, size, self.is_signed);
        for (element, operand) in memory.chunks_exact_mut(size).zip(operands.chunks_exact(size)) {
            let result = (self.combine)(value(element), value(operand));
            element.copy_from_slice(&result.to_le_bytes()[..size]);
        }
    }
}

fn float(bits: u64) -> f32 {
    f32::from_bits(bits as u32)
}

fn flush(x: f32) -> f32 {
    if x.is_subnormal() { 0_f32.copysign(x) } else { x }
}

struct Atomic {
    transfer: Transfer,
    reduction: Reduction,
    /// Empty for `red`.
    results: Vec<Slot>,
    address: Address,
    /// What `cas` compares with.
    expected: Option<Slot>,
    operands: Vec<Slot>,
    is_maximum: bool,
}

pub(super) fn decode(d: &mut Decoder) -> Result<Action> {
    let has_result = d.mnemonic == "atom";
    let operation = match d.take_one_of(Reduction::NAMES) {
        Some(operation) => operation,
        None if has_result => d.require_one_of(&["exch", "cas"])?,
        None => return Err(d.unknown()),
    };
    let (transfer, kind) = Transfer::decode(d)?;
    d.ordering.scope.get_or_insert(Scope::Gpu);
    ensure!(has_result || !d.ordering.acquires, InvalidPtx, "`red` cannot acquire");
    if transfer.elements > 1 {
        let is_legal = kind == "f32" && transfer.space != Space::Shared && d.target().capability() >= 90;
        ensure!(is_legal, InvalidPtx, "a vector atomic takes f32 in global memory, from sm_90 on");
    }
    let reduction = Reduction::new(operation, kind, transfer.space).ok_or_else(|| d.unknown())?;
    let results = if has_result { d.destinations(transfer.elements)? } else { Vec::new() };
    let address = d.address()?;
    let expected = if operation == "cas" { Some(d.source()?) } else { None };
    let operands = d.sources(transfer.elements)?;
    ignore_cache_policy(d)?;
    let atomic = Atomic { transfer, reduction, results, address, expected, operands, is_maximum: operation == "max" };
    flow(move |step| atomic.run(step))
}

impl Atomic {
    fn run(&self, step: &mut Step) -> Result<Flow> {
        let addresses = self.address.in_lanes(step);
        let operands = self.transfer.pack(step, &self.operands);
        let expected = self.expected.map(|slot| self.transfer.pack(step, &[slot]));
        let length = self.transfer.bytes();
        let updated = |lane: usize, old: u128| {
            if expected.is_some_and(|expected| expected[lane] != old) {
                return old;
            }
            let mut bytes = old.to_le_bytes();
            self.reduction.apply(&mut bytes[..length], &operands[lane].to_le_bytes());
            u128::from_le_bytes(bytes)
        };
        let next = step.poll(self.transfer.space, &addresses, length, updated)?;
        if next == Flow::Stall {
            return Ok(Flow::Stall);
        }
        let mut old = [0; 32];
        for lane in lanes_of(step.lanes) {
            let bytes = step.bytes(self.transfer.space, addresses[lane], length, lane, self.reduction.access)?;
            old[lane] = little_endian(bytes);
            bytes.copy_from_slice(&updated(lane, old[lane]).to_le_bytes()[..length]);
            if self.is_maximum {
                step.grid.memory.note_maximum(addresses[lane]);
            }
        }
        self.transfer.unpack(step, &self.results, &old);
        Ok(next)
    }
}
