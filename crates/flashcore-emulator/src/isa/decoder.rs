//! Hands out a statement's modifiers and operands, and checks that all are used.

use super::symbols::Symbols;
use super::{Action, Gathering, Instruction, RegisterUse, action};
use crate::fault::{Result, ensure, fault};
use crate::machine::{Ordering, Scope, Slot, Space, Step, Value};
use crate::ptx::{Operand, Statement, type_bytes};
use crate::{Fault, Target};

#[derive(Clone, Copy)]
pub(super) struct Address {
    base: Slot,
    offset: i64,
}

impl Address {
    pub fn in_lanes(self, step: &Step) -> [u64; 32] {
        // A 32-bit address wraps at 32 bits: compilers fold negative parts into the base.
        let width = if self.base.wide { u64::MAX } else { u32::MAX.into() };
        step.read::<u64>(self.base).map(|base| base.wrapping_add_signed(self.offset) & width)
    }
}

pub(super) struct Decoder<'a, 'entry> {
    pub mnemonic: &'a str,
    pub gathering: Gathering,
    pub register_use: RegisterUse,
    pub ordering: Ordering,
    statement: &'a Statement,
    symbols: &'a mut Symbols<'entry>,
    modifiers: Vec<&'a str>,
    operands: &'a [Operand],
    reads: Vec<Slot>,
    writes: Vec<Slot>,
}

impl<'a, 'entry> Decoder<'a, 'entry> {
    pub fn decode(statement: &'a Statement, symbols: &'a mut Symbols<'entry>) -> Result<Instruction> {
        let guard = match &statement.guard {
            Some(Operand::Not(predicate)) => Some((symbols.value(statement.scope, predicate)?, false)),
            Some(predicate) => Some((symbols.value(statement.scope, predicate)?, true)),
            None => None,
        };
        let mut words = statement.opcode.split('.');
        let mut decoder = Self {
            mnemonic: words.next().unwrap_or_default(),
            gathering: Gathering::None,
            register_use: RegisterUse::Ordinary,
            ordering: Ordering::default(),
            statement,
            symbols,
            modifiers: words.collect(),
            operands: &statement.operands,
            reads: Vec::new(),
            writes: Vec::new(),
        };
        let action = super::decode(&mut decoder)?;
        if !decoder.modifiers.is_empty() || decoder.has_operand() {
            return Err(decoder.unknown());
        }
        let Self { gathering, register_use, ordering, reads, writes, .. } = decoder;
        Ok(Instruction { action, guard, gathering, register_use, ordering, listens: false, reads, writes })
    }

    pub fn target(&self) -> Target {
        self.symbols.target
    }

    pub fn unknown(&self) -> Fault {
        fault!(InvalidPtx, "this form of `{}` is not implemented", self.statement.opcode)
    }

    pub fn take_with<T>(&mut self, parse: impl Fn(&'a str) -> Option<T>) -> Option<T> {
        let (at, parsed) = self.modifiers.iter().enumerate().find_map(|(at, word)| Some((at, parse(word)?)))?;
        self.modifiers.remove(at);
        Some(parsed)
    }

    pub fn take_one_of(&mut self, words: &[&str]) -> Option<&'a str> {
        self.take_with(|word| words.contains(&word).then_some(word))
    }

    pub fn take(&mut self, word: &str) -> bool {
        self.take_one_of(&[word]).is_some()
    }

    /// Takes all of `words`, or none.
    pub fn take_all(&mut self, words: &[&str]) -> bool {
        words.iter().all(|word| self.modifiers.contains(word)) && words.iter().all(|word| self.take(word))
    }

    pub fn require(&mut self, words: &[&str]) -> Result<()> {
        if self.take_all(words) { Ok(()) } else { Err(self.unknown()) }
    }

    pub fn require_one_of(&mut self, words: &[&str]) -> Result<&'a str> {
        self.take_one_of(words).ok_or_else(|| self.unknown())
    }

    /// The next type, and its size in bytes.
    pub fn kind(&mut self) -> Result<(&'a str, usize)> {
        self.take_with(|word| Some((word, type_bytes(word)? as usize))).ok_or_else(|| self.unknown())
    }

    pub fn space(&mut self) -> Space {
        let named = |word| match word {
            "global" => Some(Space::Global),
            "shared" | "shared::cta" | "shared::cluster" => Some(Space::Shared),
            "local" => Some(Space::Local),
            "param" | "param::entry" => Some(Space::Param),
            _ => None,
        };
        self.take_with(named).unwrap_or(Space::Generic)
    }

    pub fn require_space(&mut self, space: Space) -> Result<()> {
        if self.space() == space { Ok(()) } else { Err(self.unknown()) }
    }

    /// Takes the semantics and the scope of an access or a fence.
    pub fn take_ordering(&mut self) {
        let semantics = self.take_one_of(&["weak", "volatile", "relaxed", "acquire", "release", "acq_rel", "sc"]);
        self.ordering.acquires = matches!(semantics, Some("acquire" | "acq_rel" | "sc"));
        self.ordering.releases = matches!(semantics, Some("release" | "acq_rel" | "sc"));
        self.ordering.scope = match self.take_one_of(&["cta", "cluster", "gpu", "gl", "sys"]) {
            Some("cta") => Some(Scope::Block),
            Some("cluster") => Some(Scope::Cluster),
            None if matches!(semantics, None | Some("weak")) => None,
            _ => Some(Scope::Gpu),
        };
    }

    pub fn ignore_cache_hints(&mut self) {
        self.take_one_of(&["ca", "cg", "cs", "lu", "cv", "wb", "wt"]);
        self.modifiers
            .retain(|word| *word == "L2::cache_hint" || !(word.starts_with("L1::") || word.starts_with("L2::")));
    }

    /// Takes `.sync.aligned`.
    pub fn aligned(&mut self) -> Result<()> {
        self.gathering = Gathering::Warp;
        self.require(&["sync", "aligned"])
    }

    /// Takes `.sync` and its mask of lanes.
    pub fn members(&mut self) -> Result<Slot> {
        self.require(&["sync"])?;
        let mask = self.source()?;
        self.gathering = Gathering::Members(mask);
        Ok(mask)
    }

    pub fn has_operand(&self) -> bool {
        !self.operands.is_empty()
    }

    pub fn peek(&self, ahead: usize) -> Option<&'a Operand> {
        self.operands.get(ahead)
    }

    fn operand(&mut self) -> Result<&'a Operand> {
        self.operands.split_off_first().ok_or_else(|| fault!(InvalidPtx, "an operand is missing"))
    }

    fn read(&mut self, operand: &Operand) -> Result<Slot> {
        let slot = self.symbols.value(self.statement.scope, operand)?;
        self.reads.push(slot);
        Ok(slot)
    }

    fn written(&mut self, operand: &Operand) -> Result<Slot> {
        let slot =
            if let Operand::Name(name) = operand { self.symbols.register(self.statement.scope, name) } else { None };
        let slot = slot.ok_or_else(|| fault!(InvalidPtx, "{operand:?} is not a register"))?;
        self.writes.push(slot);
        Ok(slot)
    }

    pub fn source(&mut self) -> Result<Slot> {
        self.operand().and_then(|operand| self.read(operand))
    }

    pub fn source_or(&mut self, default: i64) -> Result<Slot> {
        if self.has_operand() { self.source() } else { Ok(self.symbols.literal(default)) }
    }

    /// A predicate, and whether it is negated.
    pub fn predicate(&mut self) -> Result<(Slot, bool)> {
        match self.operand()? {
            Operand::Not(inner) => Ok((self.read(inner)?, true)),
            plain => Ok((self.read(plain)?, false)),
        }
    }

    pub fn destination(&mut self) -> Result<Slot> {
        self.operand().and_then(|operand| self.written(operand))
    }

    /// `d` or `d|p`.
    pub fn destination_pair(&mut self) -> Result<(Slot, Option<Slot>)> {
        match self.operand()? {
            Operand::Pair(first, second) => Ok((self.written(first)?, Some(self.written(second)?))),
            single => Ok((self.written(single)?, None)),
        }
    }

    fn elements(&mut self, count: usize) -> Result<&'a [Operand]> {
        let elements = match self.operand()? {
            Operand::Vector(elements) => elements,
            single => std::slice::from_ref(single),
        };
        ensure!(elements.len() == count, InvalidPtx, "{} registers where {count} are due", elements.len());
        Ok(elements)
    }

    pub fn sources(&mut self, count: usize) -> Result<Vec<Slot>> {
        self.elements(count)?.iter().map(|element| self.read(element)).collect()
    }

    pub fn destinations(&mut self, count: usize) -> Result<Vec<Slot>> {
        self.elements(count)?.iter().map(|element| self.written(element)).collect()
    }

    pub fn literal(&mut self) -> Result<i64> {
        match self.operand()? {
            Operand::Literal(value) => Ok(*value),
            other => Err(fault!(InvalidPtx, "{other:?} is not a literal")),
        }
    }

    pub fn name(&mut self) -> Result<&'a str> {
        if let Operand::Name(name) = self.operand()? { Ok(name) } else { Err(self.unknown()) }
    }

    /// `[name]` or `[name+0]`, for an argument of a call.
    pub fn argument(&mut self) -> Result<Slot> {
        let Operand::Address(items) = self.operand()? else { return Err(self.unknown()) };
        match items.as_slice() {
            [Operand::Sum(name, 0)] => self.written(name),
            [name] => self.written(name),
            _ => Err(self.unknown()),
        }
    }

    pub fn label(&mut self) -> Result<usize> {
        let operand = self.operand()?;
        let target =
            if let Operand::Name(name) = operand { self.symbols.label(self.statement.scope, name) } else { None };
        target.ok_or_else(|| fault!(InvalidPtx, "{operand:?} is not a label"))
    }

    pub fn address(&mut self) -> Result<Address> {
        self.tensor_address(0).map(|(address, _)| address)
    }

    /// `[map, {coordinates}]`, or a plain address for rank 0.
    pub fn tensor_address(&mut self, rank: usize) -> Result<(Address, Vec<Slot>)> {
        let Operand::Address(items) = self.operand()? else { return Err(self.unknown()) };
        let (base, coordinates) = match items.as_slice() {
            [base] if rank == 0 => (base, &[][..]),
            [base, Operand::Vector(coordinates)] if coordinates.len() == rank => (base, &coordinates[..]),
            _ => return Err(self.unknown()),
        };
        let address = match base {
            Operand::Sum(base, offset) => Address { base: self.read(base)?, offset: *offset },
            _ => Address { base: self.read(base)?, offset: 0 },
        };
        Ok((address, coordinates.iter().map(|coordinate| self.read(coordinate)).collect::<Result<_>>()?))
    }

    pub fn unary<A: Value, R: Value>(&mut self, f: impl Fn(A) -> R + Send + Sync + 'static) -> Result<Action> {
        let (to, a) = (self.destination()?, self.source()?);
        action(move |step| {
            step.write(to, step.read(a).map(&f));
            Ok(())
        })
    }

    pub fn binary<A: Value, B: Value, R: Value>(
        &mut self,
        f: impl Fn(A, B) -> R + Send + Sync + 'static,
    ) -> Result<Action> {
        let (to, a, b) = (self.destination()?, self.source()?, self.source()?);
        action(move |step| {
            let (a, b) = (step.read(a), step.read(b));
            step.write(to, std::array::from_fn(|lane| f(a[lane], b[lane])));
            Ok(())
        })
    }

    pub fn ternary<A: Value, C: Value, R: Value>(
        &mut self,
        f: impl Fn(A, A, C) -> R + Send + Sync + 'static,
    ) -> Result<Action> {
        let (to, a, b, c) = (self.destination()?, self.source()?, self.source()?, self.source()?);
        action(move |step| {
            let (a, b, c) = (step.read(a), step.read(b), step.read(c));
            step.write(to, std::array::from_fn(|lane| f(a[lane], b[lane], c[lane])));
            Ok(())
        })
    }
}

/// Evaluates `$body` with `$int` as the Rust type of a PTX integer type, and `$wide` as the type of twice its size.
macro_rules! with_integer {
    ($decoder:ident, $kind:expr, |$int:ident, $wide:ident| $body:expr) => {
        with_integer!(@each $decoder, $kind, $int, $wide, $body, "s16" => i16, i32; "s32" => i32, i64; "s64" => i64, i128;
            "u16" | "b16" => u16, u32; "u32" | "b32" => u32, u64; "u64" | "b64" => u64, u128)
    };
    (@each $decoder:ident, $kind:expr, $int:ident, $wide:ident, $body:expr, $($name:pat => $narrow:ty, $double:ty);*) => {
        match $kind {
            $($name => {
                type $int = $narrow;
                #[allow(dead_code)]
                type $wide = $double;
                $body
            })*
            _ => Err($decoder.unknown()),
        }
    };
}

pub(super) use with_integer;
