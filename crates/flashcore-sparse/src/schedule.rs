//! Every product as one kind of work, so that each kernel serves them all.
//!
//! A job is a rectangle of the output, and its steps are the pairs of pieces whose products add up to it.
//!
//! | product | a job | a step |
//! | --- | --- | --- |
//! | sparse × dense (SpMM) | a block row | a stored block, and the rows that it meets |
//! | sparse × sparse (SpGEMM) | a block row by a block column | two stored blocks that meet |
//! | dense × dense (SDDMM, GEMM) | a sampled block, or everything | all of k |
//!
//! Dense × sparse is listed as its transpose. A schedule does not depend on the sizes of a dense factor, and is mostly
//! the pattern itself.

use std::ops::Range;
use std::sync::Arc;

use flashcore_runtime::check::{invalid, try_with_capacity};
use flashcore_runtime::cpu::Cpu;
use flashcore_runtime::{Mistake, Result};

use crate::entries::Grouped;
use crate::index_list::IndexList;
use crate::memo::Key;
use crate::passes::sort_by_line;
use crate::pattern::{MAX_BLOCKS, Pattern};
use crate::problem::{Blocks, Problem};

/// A list of indices, which need not be stored if each is one more than the last.
#[derive(Clone, Copy)]
pub(crate) struct Indices<'a> {
    pub listed: Option<&'a [u32]>,
    first: usize,
}

impl<'a> Indices<'a> {
    pub fn counting_from(first: usize) -> Self {
        Self { listed: None, first }
    }

    pub fn listed(list: &'a [u32]) -> Self {
        Self { listed: Some(list), first: 0 }
    }

    #[inline(always)]
    pub fn get(self, at: usize) -> usize {
        match self.listed {
            Some(list) => list[at] as usize,
            None => self.first + at,
        }
    }

    #[inline(always)]
    pub fn skip(self, count: usize) -> Self {
        Self { listed: self.listed.map(|list| &list[count..]), first: self.first + count }
    }
}

/// The steps of a list of jobs.
struct Table {
    /// Where each job's steps start, and where the last end.
    starts: Vec<u32>,
    sides: [Vec<u32>; 2],
}

/// A pattern's blocks, along its rows or along its columns.
#[derive(Clone)]
struct Lines {
    pattern: Pattern,
    by_column: Option<Arc<Grouped>>,
}

impl Lines {
    fn new(pattern: &Pattern, axis: usize, cpu: Option<&Cpu>) -> Result<Self> {
        let mut lines = Self { pattern: pattern.clone(), by_column: None };
        if axis == 1 {
            let transpose = || Grouped::by_column(cpu, pattern.row_starts(), pattern.columns(), pattern.grid()[1]);
            lines.by_column = Some(pattern.memo().get_or_make(Key::default(), transpose)?);
        }
        Ok(lines)
    }

    fn starts(&self) -> &[u32] {
        self.by_column.as_ref().map_or(self.pattern.row_starts(), |table| &table.starts)
    }

    /// The number of each block, and its place along the other axis.
    fn steps(&self) -> [Indices<'_>; 2] {
        match &self.by_column {
            Some(table) => [Indices::listed(&table.numbers), Indices::listed(&table.places)],
            None => [Indices::counting_from(0), Indices::listed(self.pattern.columns())],
        }
    }

    fn count(&self) -> usize {
        self.starts().len() - 1
    }

    fn line(&self, line: usize) -> impl ExactSizeIterator<Item = [usize; 2]> {
        let steps = self.steps();
        range(self.starts(), line).map(move |step| steps.map(|side| side.get(step)))
    }
}

fn range(starts: &[u32], at: usize) -> Range<usize> {
    starts[at] as usize..starts[at + 1] as usize
}

#[derive(Clone)]
pub(crate) struct Job {
    pub steps: Range<usize>,
    /// Its place along each side, in jobs.
    pub place: [usize; 2],
    /// Its block in a sampled output.
    pub plane: usize,
}

/// Clones share their lists.
#[derive(Clone)]
pub(crate) struct Schedule(Kind);

#[derive(Clone)]
enum Kind {
    Lines(Lines),
    /// Its jobs go row by row through an output that is `across` of them wide.
    Pairs {
        table: Arc<Table>,
        across: usize,
    },
    Sampled {
        pattern: Pattern,
        rows: Arc<Vec<u32>>,
    },
    Whole,
}

impl Schedule {
    /// One job of one step.
    pub const WHOLE: Self = Self(Kind::Whole);

    pub fn new(problem: &Problem) -> Result<Self> {
        Self::on(problem, None)
    }

    /// That of a sparse factor and a dense one, where the output keeps this axis of the pattern.
    pub fn along(pattern: &Pattern, axis: usize, cpu: Option<&Cpu>) -> Result<Self> {
        Ok(Self(Kind::Lines(Lines::new(pattern, axis, cpu)?)))
    }

    /// As [`Self::new`], with a CPU's threads to make its lists.
    pub fn on(problem: &Problem, cpu: Option<&Cpu>) -> Result<Self> {
        let kind = match (&problem.blocks, &problem.sampled) {
            ([Some(a), Some(b)], _) => {
                let across = b.pattern.grid()[b.outer_axis];
                Kind::Pairs { table: Arc::new(list_pairs(a, b, across, cpu)?), across }
            }
            ([Some(sparse), None] | [None, Some(sparse)], _) => {
                Kind::Lines(Lines::new(&sparse.pattern, sparse.outer_axis, cpu)?)
            }
            ([None, None], Some(pattern)) => {
                let block_rows = || IndexList::from(pattern.row_starts()).expanded(cpu);
                let rows = pattern.memo().get_or_make(Key::default(), block_rows)?;
                Kind::Sampled { pattern: pattern.clone(), rows }
            }
            ([None, None], None) => Kind::Whole,
        };
        Ok(Self(kind))
    }

    /// Where each job's steps start, and where the last end, unless all jobs have the one step of a dense product.
    #[inline]
    pub fn starts(&self) -> Option<&[u32]> {
        match &self.0 {
            Kind::Lines(lines) => Some(lines.starts()),
            Kind::Pairs { table, .. } => Some(&table.starts),
            Kind::Sampled { .. } | Kind::Whole => None,
        }
    }

    pub fn job_count(&self) -> usize {
        match &self.0 {
            Kind::Lines(lines) => lines.count(),
            Kind::Pairs { table, .. } => table.starts.len() - 1,
            Kind::Sampled { rows, .. } => rows.len(),
            Kind::Whole => 1,
        }
    }

    #[inline]
    pub fn job(&self, at: usize) -> Job {
        match &self.0 {
            Kind::Lines(lines) => Job { steps: range(lines.starts(), at), place: [at, 0], plane: 0 },
            Kind::Pairs { table, across } => {
                Job { steps: range(&table.starts, at), place: [at / across, at % across], plane: 0 }
            }
            Kind::Sampled { pattern, rows } => {
                Job { steps: 0..1, place: [rows[at] as usize, pattern.columns()[at] as usize], plane: at }
            }
            Kind::Whole => Job { steps: 0..1, place: [0, 0], plane: 0 },
        }
    }

    pub fn jobs(&self) -> impl ExactSizeIterator<Item = Job> {
        (0..self.job_count()).map(|at| self.job(at))
    }

    /// The steps of the jobs before this one, which may be one past the last.
    #[inline]
    pub fn steps_before(&self, job: usize) -> usize {
        self.starts().map_or(job, |starts| starts[job] as usize)
    }

    pub fn step_count(&self) -> usize {
        self.steps_before(self.job_count())
    }

    /// For each side and each step, the number of a stored block; or for a dense factor, the place along k in blocks.
    #[inline]
    pub fn steps(&self) -> [Indices<'_>; 2] {
        match &self.0 {
            Kind::Lines(lines) => lines.steps(),
            Kind::Pairs { table, .. } => table.sides.each_ref().map(|side| Indices::listed(side)),
            Kind::Sampled { .. } | Kind::Whole => [Indices::counting_from(0); 2],
        }
    }

    /// The one pattern that it comes from, and a number that tells it from that pattern's other schedules.
    pub fn origin(&self) -> Option<(&Pattern, usize)> {
        match &self.0 {
            Kind::Lines(lines) => Some((&lines.pattern, usize::from(lines.by_column.is_some()))),
            Kind::Sampled { pattern, .. } => Some((pattern, 2)),
            Kind::Pairs { .. } | Kind::Whole => None,
        }
    }
}

/// The blocks of `a` and `b` that meet, for each block of an output that is `across` of them wide.
fn list_pairs(a: &Blocks, b: &Blocks, across: usize, cpu: Option<&Cpu>) -> Result<Table> {
    let left = Lines::new(&a.pattern, a.outer_axis, cpu)?;
    let right = Lines::new(&b.pattern, 1 - b.outer_axis, cpu)?;
    let left_blocks = (0..left.count()).flat_map(|row| left.line(row));
    let pairs: usize = left_blocks.map(|[_, k]| right.line(k).len()).sum();
    let jobs = left.count() * across;
    if pairs.max(jobs) > MAX_BLOCKS {
        let expected = "at most 2^31 - 1 pairs of blocks and blocks of output";
        return Err(invalid(Mistake::Shape, "a and b", expected, pairs.max(jobs)));
    }
    let mut job_of_pair = try_with_capacity(pairs)?;
    let mut numbers = try_with_capacity(pairs)?;
    for row in 0..left.count() {
        for [left_number, k] in left.line(row) {
            for [right_number, column] in right.line(k) {
                job_of_pair.push((row * across + column) as u32);
                numbers.push([left_number as u32, right_number as u32]);
            }
        }
    }
    let (starts, order) = sort_by_line(cpu, &job_of_pair, jobs)?;
    let side = |side: usize| -> Result<Vec<u32>> {
        let mut list = try_with_capacity(pairs)?;
        list.extend(order.iter().map(|&pair| numbers[pair as usize][side]));
        Ok(list)
    };
    Ok(Table { starts, sides: [side(0)?, side(1)?] })
}
