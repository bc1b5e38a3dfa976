//! How long a list's jobs are, in steps.

use std::collections::BTreeMap;

use crate::product::Product;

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

    /// With each job cut into even parts of at most `limit` steps.
    pub fn split(&self, limit: usize) -> Self {
        let mut counted = Vec::new();
        let mut longer_jobs = 0;
        for &(length, jobs) in &self.lengths {
            let count = jobs - std::mem::replace(&mut longer_jobs, jobs);
            let parts = length.div_ceil(limit).max(1);
            counted.push((length / parts + 1, count * (length % parts)));
            counted.push((length / parts, count * (parts - length % parts)));
        }
        Self::of_counts(counted.into_iter())
    }
}
