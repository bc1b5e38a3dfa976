//! A pair of rules in their finished form: a routine for each value that a kernel may want of them.

use std::any::Any;
use std::collections::HashSet;
use std::hash::{Hash, Hasher};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};

use flashcore_runtime::DType;
use flashcore_runtime::compile::Source;

use super::derivative::derivative;
use super::node::{BY_SCORE, Graph, Id, Node, Op, variations};
use super::schedule::Schedule;

/// The most tensors that rules can capture.
pub const MAX_TABLES: usize = 8;
pub(super) const MAX_SCALARS: usize = 32;
pub(super) const MAX_AXES: usize = 4;
/// A call's captured words are its scalars, and then the last index and the stride along each axis of each table.
pub(super) const WORDS: usize = MAX_SCALARS + MAX_TABLES * MAX_AXES * 2;

pub(super) fn last_index_word(table: usize, axis: usize) -> usize {
    MAX_SCALARS + (table * MAX_AXES + axis) * 2
}

pub(super) fn stride_word(table: usize, axis: usize) -> usize {
    last_index_word(table, axis) + 1
}

/// The nodes that one value needs, and no others. The last is that value.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct Routine {
    pub(super) nodes: Vec<Node>,
    /// Whether a node's float is compared or rounded, and does not depend on the score. Every device then rounds it alike.
    pub(super) is_decisive: Vec<bool>,
    pub(super) schedule: Schedule,
    /// A faster one for rows that are in order, if any node follows the distance.
    pub(super) by_diagonals: Option<Schedule>,
}

impl Routine {
    fn new(graph: &Graph, root: Id) -> Self {
        let mut nodes = Vec::new();
        let mut new_ids = Vec::new();
        for (node, is_needed) in graph.nodes.iter().zip(graph.needed_by(root)) {
            new_ids.push(nodes.len() as Id);
            if is_needed {
                let operands: Vec<Id> = node.operands().map(|operand| new_ids[operand]).collect();
                nodes.push(Node::new(node.op, &operands, node.immediate));
            }
        }
        let varies = variations(&nodes);
        let mut is_decisive = vec![false; nodes.len()];
        for (id, node) in nodes.iter().enumerate().rev() {
            if varies[id] & BY_SCORE == 0 && (is_decisive[id] || node.op.decides()) {
                node.operands().for_each(|operand| is_decisive[operand] = true);
            }
        }
        Self { schedule: Schedule::new(&nodes), by_diagonals: Schedule::by_diagonals(&nodes), nodes, is_decisive }
    }

    pub fn loads(&self) -> bool {
        self.nodes.iter().any(|node| node.op.loads())
    }

    /// Whether a GPU can afford a copy of it for each of a thread's scores, in a path that few steps take.
    pub fn is_light(&self) -> bool {
        const MOST_NODES: usize = 24;
        let divides = |node: &Node| {
            matches!(node.op, Op::IntDiv | Op::IntRem | Op::Div | Op::Fmod | Op::Pow | Op::LongDiv | Op::LongPow)
        };
        self.nodes.len() <= MOST_NODES && !self.loads() && !self.nodes.iter().any(divides)
    }

    fn reads(&self, op: Op) -> bool {
        self.nodes.iter().any(|node| node.op == op)
    }

    /// Three numbers for each node, as `evaluate.cuh` reads them. A fourth operand shares the immediate's, which is then small.
    fn words(&self) -> impl Iterator<Item = u32> {
        self.nodes.iter().zip(&self.is_decisive).flat_map(|(node, &is_decisive)| {
            let [a, b, c, d] = node.all_operands.map(u32::from);
            [node.op as u32 | u32::from(is_decisive) << 8 | a << 16, b | c << 16, node.immediate | d << 16]
        })
    }
}

/// A float that the score rule reads from a table.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct Lookup {
    pub table: usize,
    /// The rule's derivative by it.
    pub slope: Routine,
    /// Its row-major place in the table.
    pub place: Routine,
    /// Its node in the score's routine.
    pub(super) node: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct TableType {
    pub dtype: DType,
    pub axes: usize,
    /// Whether its i32 are the low words of i64.
    pub is_long: bool,
}

/// What a builder has gathered.
#[derive(Clone, Debug, Default)]
pub(super) struct Draft {
    pub graph: Graph,
    pub tables: Vec<TableType>,
    /// Each is f32 or i32.
    pub scalars: Vec<DType>,
    /// Each load of a float, with its clamped indices.
    pub lookups: Vec<(Id, Vec<Id>)>,
}

#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct Program {
    pub score: Option<Routine>,
    /// The score rule's derivative by the score, unless that is 1.
    pub slope: Option<Routine>,
    pub mask: Option<Routine>,
    pub lookups: Vec<Lookup>,
    pub(super) tables: Vec<TableType>,
    pub(super) scalars: Vec<DType>,
}

impl Draft {
    pub fn finish(self, score: Option<Id>, mask: Option<Id>) -> Program {
        let Self { mut graph, tables, scalars, lookups } = self;
        let mut program = Program {
            score: score.map(|root| Routine::new(&graph, root)),
            slope: None,
            mask: mask.map(|root| Routine::new(&graph, root)),
            lookups: Vec::new(),
            tables,
            scalars,
        };
        let Some(root) = score else { return program };
        let source = graph.apply(Op::Score, &[]);
        let slope = derivative(&mut graph, root, source).unwrap_or_else(|| graph.float(0.0));
        if slope != graph.float(1.0) {
            program.slope = Some(Routine::new(&graph, slope));
        }
        let is_needed = graph.needed_by(root);
        for (load, indices) in lookups {
            // A copy keeps the graph from growing with the number of lookups.
            let mut graph = graph.clone();
            let Some(slope) = derivative(&mut graph, root, load) else { continue };
            let table = graph.nodes[usize::from(load)].immediate as usize;
            let place = row_major_place(&mut graph, table, &indices);
            program.lookups.push(Lookup {
                table,
                slope: Routine::new(&graph, slope),
                place: Routine::new(&graph, place),
                node: is_needed[..usize::from(load)].iter().filter(|&&is_needed| is_needed).count(),
            });
        }
        program
    }
}

fn row_major_place(graph: &mut Graph, table: usize, indices: &[Id]) -> Id {
    let [zero, one] = [0, 1].map(|value| graph.add(Node::new(Op::IntLiteral, &[], value)));
    let mut place = indices.first().copied().unwrap_or(zero);
    for (axis, &index) in indices.iter().enumerate().skip(1) {
        let last = graph.add(Node::new(Op::IntWord, &[], last_index_word(table, axis) as u32));
        let extent = graph.apply(Op::IntAdd, &[last, one]);
        let rows = graph.apply(Op::IntMul, &[place, extent]);
        place = graph.apply(Op::IntAdd, &[rows, index]);
    }
    place
}

/// A score rule, a mask rule, or both, from a [`RuleBuilder`](super::RuleBuilder), whose documentation has an example.
///
/// Equal rules share their kernels. They are `Copy`, so each distinct pair stays in memory until the program ends: a
/// number that changes belongs in a [scalar](super::RuleBuilder::int_scalar).
#[derive(Clone, Copy)]
pub struct Rules(pub(crate) &'static Program);

/// Rules that are freed once neither a clone of this nor a plan holds them.
#[derive(Clone, Debug)]
pub struct SharedRules(Arc<Program>);

/// Each program that is in use, once, so that equal rules have equal addresses.
fn known_programs() -> MutexGuard<'static, HashSet<Arc<Program>>> {
    static KNOWN: LazyLock<Mutex<HashSet<Arc<Program>>>> = LazyLock::new(Mutex::default);
    KNOWN.lock().unwrap_or_else(PoisonError::into_inner)
}

fn intern(program: Program) -> Arc<Program> {
    let mut known = known_programs();
    let kept = known.get(&program).cloned().unwrap_or_else(|| Arc::new(program));
    known.insert(kept.clone());
    kept
}

impl SharedRules {
    pub(super) fn new(program: Program) -> Self {
        known_programs().retain(|program| Arc::strong_count(program) > 1);
        Self(intern(program))
    }

    /// # Safety
    /// No copy of the result is used after this is dropped. Plans do not count, since they hold their own rules.
    pub unsafe fn rules(&self) -> Rules {
        // SAFETY: the caller's promise.
        Rules(unsafe { &*Arc::as_ptr(&self.0) })
    }
}

impl Rules {
    pub(super) fn new(program: Program) -> Self {
        // SAFETY: this count is never given back, so the program is never freed.
        Self(unsafe { &*Arc::into_raw(intern(program)) })
    }

    /// What a plan holds, so that [`SharedRules`] outlive it.
    pub(crate) fn held(self) -> Option<Arc<dyn Any + Send + Sync>> {
        Some(known_programs().get(self.0)?.clone())
    }

    /// Whether the mask differs between sequences, and between heads.
    pub(crate) fn mask_varies(self) -> [bool; 2] {
        [Op::Sequence, Op::Head].map(|op| self.0.mask.as_ref().is_some_and(|mask| mask.reads(op)))
    }

    /// A number that is the same in every run of a program, for a tuning table. It is FNV-1a, a word at a time.
    pub(crate) fn digest(self) -> u64 {
        let words = self.0.score.iter().chain(&self.0.mask).flat_map(Routine::words);
        words.fold(0xcbf2_9ce4_8422_2325, |hash, word| (hash ^ u64::from(word)).wrapping_mul(0x100_0000_01b3))
    }

    /// Adds the settings that `expression/routines.cuh` reads. They are only numbers.
    pub(crate) fn configure(rules: Option<Self>, source: Source) -> Source {
        let program = rules.map(|rules| rules.0);
        let score = program.and_then(|program| program.score.as_ref());
        let slope = program.and_then(|program| program.slope.as_ref());
        let mask = program.and_then(|program| program.mask.as_ref());
        source
            .set("score_rule", score.is_some())
            .set("rule_has_slope", slope.is_some())
            .set("mask_rule", mask.is_some())
            .set("mask_rule_is_light", mask.is_some_and(Routine::is_light))
            .set_list("routines", routine_list([score, slope, mask]))
    }

    /// Adds the routines of the lookups in these tables, for `table_sums.cuh`.
    pub(crate) fn configure_lookups(rules: Option<Self>, source: Source, is_wanted: impl Fn(usize) -> bool) -> Source {
        let all = rules.iter().flat_map(|rules| &rules.0.lookups);
        let lookups: Vec<&Lookup> = all.filter(|lookup| is_wanted(lookup.table)).collect();
        let routines = lookups.iter().flat_map(|lookup| [Some(&lookup.slope), Some(&lookup.place)]);
        source
            .set("lookups", lookups.len())
            // A list cannot be empty.
            .set_list("lookup_tables", lookups.iter().map(|lookup| lookup.table as u32).chain([0]))
            .set_list("lookup_routines", routine_list(routines.chain([None])))
    }
}

/// Each one's count of nodes, and then its words.
fn routine_list<'a>(routines: impl IntoIterator<Item = Option<&'a Routine>>) -> Vec<u32> {
    let mut list = Vec::new();
    for routine in routines {
        list.push(routine.map_or(0, |routine| routine.nodes.len() as u32));
        list.extend(routine.into_iter().flat_map(Routine::words));
    }
    list
}

impl PartialEq for Rules {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self.0, other.0)
    }
}

impl Eq for Rules {}

impl Hash for Rules {
    fn hash<H: Hasher>(&self, state: &mut H) {
        std::ptr::hash(self.0, state);
    }
}

impl std::fmt::Debug for Rules {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "Rules({:016x})", self.digest())
    }
}
