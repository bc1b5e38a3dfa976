//! Every product as one kind of work, so that each kernel serves them all.
//!
//! A job is a rectangle of the output, and its steps are the pairs of pieces whose products add up to it.
//!
//! | product | a job | a step |
//! | --- | --- | --- |
//! | sparse × dense | a block row | a stored block, and the rows that it meets |
//! | dense × sparse | a block column | likewise |
//! | sparse × sparse | a block row by a block column | two stored blocks that meet |
//! | dense × dense | a sampled block, or everything | all of k |

use std::cmp::Reverse;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use flashcore_runtime::check::{invalid, try_with_capacity};
use flashcore_runtime::{Mistake, Result};

use crate::pattern::{MAX_BLOCKS, group_by_line};
use crate::{Pattern, Problem};

/// For each side, the number of a stored block; or for a dense factor, the place along k in blocks.
pub(crate) type Step = [u32; 2];

/// As `tile.cuh` has it.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Job {
    pub first_step: u32,
    pub end_step: u32,
    /// Its place along each side, in jobs.
    pub place: [u32; 2],
    /// Its block in a sampled output.
    pub plane: u32,
    /// Where a part of a split job leaves its sums, or -1.
    pub part: i32,
}

impl Job {
    fn new(steps: Range<usize>, place: [usize; 2], plane: usize) -> Self {
        let (first_step, end_step) = (steps.start as u32, steps.end as u32);
        Self { first_step, end_step, place: place.map(|at| at as u32), plane: plane as u32, part: -1 }
    }

    pub fn steps(&self) -> Range<usize> {
        self.first_step as usize..self.end_step as usize
    }
}

#[derive(Clone)]
pub(crate) struct Schedule {
    pub jobs: Vec<Job>,
    pub steps: Vec<Step>,
}

/// A pattern's blocks along its rows or its columns: for each, its number and its place along the other axis.
struct Lines {
    starts: Vec<u32>,
    blocks: Vec<[u32; 2]>,
}

impl Lines {
    fn new(pattern: &Pattern, axis: usize) -> Result<Self> {
        let mut blocks = try_with_capacity(pattern.columns().len())?;
        if axis == 0 {
            blocks.extend((0..).zip(pattern.columns()).map(|(number, &column)| [number, column]));
            return Ok(Self { starts: pattern.row_starts().to_vec(), blocks });
        }
        let rows: Vec<u32> = pattern.blocks().map(|[row, _]| row as u32).collect();
        let (starts, order) = group_by_line(pattern.columns(), pattern.grid()[1])?;
        blocks.extend(order.into_iter().map(|number| [number, rows[number as usize]]));
        Ok(Self { starts, blocks })
    }

    fn count(&self) -> usize {
        self.starts.len() - 1
    }

    fn line(&self, line: usize) -> Range<usize> {
        self.starts[line] as usize..self.starts[line + 1] as usize
    }
}

impl Schedule {
    pub fn new(problem: &Problem) -> Result<Self> {
        match (&problem.blocks, &problem.sampled) {
            ([Some(a), Some(b)], _) => {
                let (left, right) = (Lines::new(&a.pattern, a.outer_axis)?, Lines::new(&b.pattern, 1 - b.outer_axis)?);
                Self::of_pairs(&left, &right, b.pattern.grid()[b.outer_axis])
            }
            ([Some(sparse), None] | [None, Some(sparse)], _) => {
                let lines = Lines::new(&sparse.pattern, sparse.outer_axis)?;
                let mut jobs = try_with_capacity(lines.count())?;
                jobs.extend((0..lines.count()).map(|line| Job::new(lines.line(line), [line, 0], 0)));
                Ok(Self { jobs, steps: lines.blocks }.oriented(problem.product.only_right_is_blocked()))
            }
            (_, Some(pattern)) => {
                let mut jobs = try_with_capacity(pattern.columns().len())?;
                jobs.extend(pattern.blocks().enumerate().map(|(number, place)| Job::new(0..1, place, number)));
                Ok(Self { jobs, steps: vec![[0, 0]] })
            }
            (_, None) => Ok(Self { jobs: vec![Job::new(0..1, [0, 0], 0)], steps: vec![[0, 0]] }),
        }
    }

    /// `left` runs along the output's rows and `right` along k.
    fn of_pairs(left: &Lines, right: &Lines, columns: usize) -> Result<Self> {
        let pairs: usize = left.blocks.iter().map(|&[_, k]| right.line(k as usize).len()).sum();
        if pairs.max(left.count() * columns) > MAX_BLOCKS {
            return Err(invalid(
                Mistake::Shape,
                "a and b",
                "at most 2^31 - 1 pairs of blocks and blocks of output",
                "more",
            ));
        }
        let (mut jobs, mut steps) = (try_with_capacity(left.count() * columns)?, try_with_capacity(pairs)?);
        let mut met = Vec::new();
        for row in 0..left.count() {
            met.clear();
            for &[a, k] in &left.blocks[left.line(row)] {
                met.extend(right.blocks[right.line(k as usize)].iter().map(|&[b, column]| (column as usize, [a, b])));
            }
            met.sort_by_key(|&(column, _)| column);
            let mut met = met.iter().peekable();
            for column in 0..columns {
                let first = steps.len();
                steps.extend(std::iter::from_fn(|| met.next_if(|pair| pair.0 == column)).map(|pair| pair.1));
                jobs.push(Job::new(first..steps.len(), [row, column], 0));
            }
        }
        Ok(Self { jobs, steps })
    }

    pub fn oriented(mut self, swapped: bool) -> Self {
        if swapped {
            self.jobs.iter_mut().for_each(|job| job.place.reverse());
            self.steps.iter_mut().for_each(|step| step.reverse());
        }
        self
    }

    /// Cuts jobs into even parts of at most `limit` steps, and puts the longest first. Returns the jobs that were
    /// cut, with the range of their parts in place of their steps.
    pub fn balance(&mut self, limit: usize) -> Vec<Job> {
        let (mut cut, mut parts) = (Vec::new(), Vec::new());
        for job in self.jobs.iter().filter(|job| job.steps().len() > limit) {
            let (steps, first_part) = (job.steps(), parts.len() as u32);
            let count = steps.len().div_ceil(limit);
            let boundary = |part: usize| (steps.start + steps.len() * part / count) as u32;
            for part in 0..count {
                parts.push(Job {
                    first_step: boundary(part),
                    end_step: boundary(part + 1),
                    part: parts.len() as i32,
                    ..*job
                });
            }
            cut.push(Job { first_step: first_part, end_step: parts.len() as u32, ..*job });
        }
        self.jobs.retain(|job| job.steps().len() <= limit);
        self.jobs.extend(parts);
        self.jobs.sort_by_key(|job| Reverse(job.steps().len()));
        cut
    }
}
