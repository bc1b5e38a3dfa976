//! Gives every register, literal and address that a kernel names a slot in the register file.

use std::collections::HashMap;
use std::ops::Range;

use crate::Target;
use crate::fault::{Result, fault};
use crate::machine::{Registers, SHARED_START, Slot};
use crate::ptx::{Entry, Operand, Variable};

/// A value that is fixed when a warp starts.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Special {
    Thread(usize),
    BlockSize(usize),
    Block(usize),
    GridSize(usize),
    Cluster(usize),
    Clusters(usize),
    BlockInCluster(usize),
    ClusterSize(usize),
    Rank,
    Ranks,
    Lane,
    SharedAddress(u32),
}

impl Special {
    fn named(name: &str) -> Option<Self> {
        let Some((vector, axis)) = name.split_once('.') else {
            return [("%laneid", Self::Lane), ("%cluster_ctarank", Self::Rank), ("%cluster_nctarank", Self::Ranks)]
                .into_iter()
                .find_map(|(known, special)| (known == name).then_some(special));
        };
        let special = match vector {
            "%tid" => Self::Thread,
            "%ntid" => Self::BlockSize,
            "%ctaid" => Self::Block,
            "%nctaid" => Self::GridSize,
            "%clusterid" => Self::Cluster,
            "%nclusterid" => Self::Clusters,
            "%cluster_ctaid" => Self::BlockInCluster,
            "%cluster_nctaid" => Self::ClusterSize,
            _ => return None,
        };
        ["x", "y", "z"].iter().position(|&known| known == axis).map(special)
    }
}

pub(super) struct Symbols<'a> {
    entry: &'a Entry,
    pub target: Target,
    pub registers: Registers,
    pub specials: Vec<(Special, Slot)>,
    declared: HashMap<(usize, &'a str), Slot>,
    literals: HashMap<i64, Slot>,
    offsets: HashMap<&'a str, i64>,
    shared_offsets: HashMap<&'a str, u32>,
}

impl<'a> Symbols<'a> {
    pub fn new(entry: &'a Entry, target: Target) -> Self {
        Self {
            entry,
            target,
            registers: Registers::default(),
            specials: Vec::new(),
            declared: HashMap::new(),
            literals: HashMap::new(),
            offsets: HashMap::new(),
            shared_offsets: HashMap::new(),
        }
    }

    /// Places parameters or local variables from offset 0.
    pub fn lay_out(&mut self, variables: &'a [Variable]) -> Vec<Range<usize>> {
        let mut end = 0_usize;
        let place = |variable: &'a Variable| {
            let start = end.next_multiple_of(variable.align as usize);
            end = start + variable.bytes.unwrap_or(0) as usize;
            self.offsets.insert(&variable.name, start as i64);
            start..end
        };
        variables.iter().map(place).collect()
    }

    /// Gives each global variable its number as its address. Only an assertion's text is ever read from one.
    pub fn number(&mut self, globals: &'a [(String, String)]) {
        self.offsets.extend(globals.iter().zip(0..).map(|((name, _), number)| (name.as_str(), number)));
    }

    /// Returns the end of the static variables and the start of dynamic shared memory.
    pub fn lay_out_shared(&mut self, variables: impl Iterator<Item = &'a Variable>) -> (u32, u32) {
        let (fixed, dynamic): (Vec<_>, Vec<_>) = variables.partition(|variable| variable.bytes.is_some());
        let mut end = SHARED_START;
        for variable in fixed {
            let start = end.next_multiple_of(variable.align);
            self.shared_offsets.insert(&variable.name, start);
            end = start + variable.bytes.unwrap_or(0);
        }
        let start = end.next_multiple_of(dynamic.iter().map(|variable| variable.align).max().unwrap_or(1));
        self.shared_offsets.extend(dynamic.iter().map(|variable| (variable.name.as_str(), start)));
        (end, start)
    }

    fn enclosing(&self, scope: usize) -> impl Iterator<Item = usize> + use<'a> {
        let scopes = &self.entry.scopes;
        std::iter::successors(Some(scope), |&scope| scopes[scope].parent)
    }

    pub fn label(&self, scope: usize, name: &str) -> Option<usize> {
        self.enclosing(scope).find_map(|scope| self.entry.scopes[scope].labels.get(name).copied())
    }

    pub fn register(&mut self, scope: usize, name: &str) -> Option<Slot> {
        if name == "_" {
            return Some(self.registers.push(0, true));
        }
        let entry = self.entry;
        let (scope, (name, &bytes)) = self
            .enclosing(scope)
            .find_map(|scope| Some((scope, entry.scopes[scope].registers.get_key_value(name)?)))?;
        Some(*self.declared.entry((scope, name)).or_insert_with(|| self.registers.push(u64::MAX, bytes == 8)))
    }

    pub fn literal(&mut self, value: i64) -> Slot {
        *self.literals.entry(value).or_insert_with(|| self.registers.push(value as u64, true))
    }

    pub fn value(&mut self, scope: usize, operand: &Operand) -> Result<Slot> {
        let slot = match operand {
            Operand::Literal(value) => Some(self.literal(*value)),
            Operand::Name(name) => self.register(scope, name).or_else(|| self.constant(name)),
            _ => None,
        };
        slot.ok_or_else(|| fault!(InvalidPtx, "the operand {operand:?} is undeclared or not implemented"))
    }

    fn constant(&mut self, name: &str) -> Option<Slot> {
        if let Some(&offset) = self.offsets.get(name) {
            return Some(self.literal(offset));
        }
        let special =
            self.shared_offsets.get(name).map(|&offset| Special::SharedAddress(offset)).or(Special::named(name))?;
        if !self.specials.iter().any(|known| known.0 == special) {
            self.specials.push((special, self.registers.push(0, false)));
        }
        self.specials.iter().find(|known| known.0 == special).map(|known| known.1)
    }
}
