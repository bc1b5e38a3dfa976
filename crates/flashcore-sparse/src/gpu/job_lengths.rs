//! How long a list's jobs are, in steps, and how split-K cuts them.

use std::collections::BTreeMap;

use crate::product::Product;

/// Which jobs are cut into even parts along k.
#[derive(Clone, Copy, Debug)]
pub(super) struct SplitK {
    /// No part is longer.
    pub most_steps: u32,
    /// So many of the shortest jobs that have steps are cut into `tail_parts`. They come last, and even out the last wave.
    pub tail_jobs: u16,
    pub tail_parts: u16,
}

impl SplitK {
    pub const NONE: Self = Self { most_steps: u32::MAX, tail_jobs: 0, tail_parts: 1 };

    pub fn parts(&self, steps: usize, is_in_tail: bool) -> usize {
        let for_tail = if is_in_tail { steps.min(self.tail_parts.into()) } else { 1 };
        steps.div_ceil(self.most_steps as usize).max(for_tail).max(1)
    }

    /// A number that no other has.
    pub fn key(&self) -> usize {
        (u64::from(self.most_steps) << 32 | u64::from(self.tail_jobs) << 16 | u64::from(self.tail_parts)) as usize
    }
}

#[derive(Clone)]
pub(super) struct JobLengths {
    /// Each length, the longest first, and how many jobs are at least that long.
    lengths: Vec<(usize, usize)>,
    pub steps: usize,
}

impl JobLengths {
    pub fn of(lengths: impl Iterator<Item = usize>) -> Self {
        Self::of_counts(lengths.map(|length| (length, 1)))
    }

    fn of_counts(counted: impl Iterator<Item = (usize, usize)>) -> Self {
        let mut counts = BTreeMap::<usize, usize>::new();
        for (length, count) in counted {
            *counts.entry(length).or_default() += count;
        }
        let mut all = Self { lengths: Vec::new(), steps: 0 };
        for (length, count) in counts.into_iter().rev().filter(|&(_, count)| count > 0) {
            all.lengths.push((length, all.jobs() + count));
            all.steps += length * count;
        }
        all
    }

    /// The spans of `span_tokens` that a grouped product of rows is expected to have, if its tokens pick groups at
    /// random.
    pub fn of_spans(product: &Product, span_tokens: usize) -> Self {
        let tokens = product.oriented(false).sides[0].outer;
        let groups_in_use = tokens.min(product.batches);
        // Each group leaves half of its last span empty.
        let spans = groups_in_use.max(tokens / span_tokens + groups_in_use / 2);
        Self::of_counts([(1, spans)].into_iter())
    }

    pub fn jobs(&self) -> usize {
        self.lengths.last().map_or(0, |&(_, jobs)| jobs)
    }

    pub fn longest(&self) -> usize {
        self.lengths.first().map_or(0, |&(length, _)| length)
    }

    pub fn is_even(&self) -> bool {
        self.lengths.len() <= 1
    }

    /// The length of the job at this place, counting from the longest.
    pub fn length(&self, job: usize) -> usize {
        self.lengths[self.lengths.partition_point(|&(_, jobs)| jobs <= job)].0
    }

    pub fn jobs_with_steps(&self) -> usize {
        self.lengths.iter().rfind(|&&(length, _)| length > 0).map_or(0, |&(_, jobs)| jobs)
    }

    /// Each length, with how many of its jobs are outside the tail and how many in it.
    pub fn with_tail(&self, split_k: SplitK) -> impl Iterator<Item = (usize, [usize; 2])> {
        let tail_start = self.jobs_with_steps().saturating_sub(split_k.tail_jobs.into());
        let mut end = 0;
        self.lengths.iter().map(move |&(length, jobs)| {
            let start = std::mem::replace(&mut end, jobs);
            let boundary = if length == 0 { end } else { tail_start.clamp(start, end) };
            (length, [boundary - start, end - boundary])
        })
    }

    /// The lengths once cut, and how many of those are parts of a job.
    pub fn split(&self, split_k: SplitK) -> (Self, usize) {
        let mut counted = Vec::new();
        let mut cut_parts = 0;
        for (length, counts) in self.with_tail(split_k) {
            for (count, is_in_tail) in counts.into_iter().zip([false, true]) {
                let parts = split_k.parts(length, is_in_tail);
                counted.push((length / parts + 1, count * (length % parts)));
                counted.push((length / parts, count * (parts - length % parts)));
                cut_parts += if parts > 1 { count * parts } else { 0 };
            }
        }
        (Self::of_counts(counted.into_iter()), cut_parts)
    }
}
