//! The tuned kernels of the forward pass, and how they cut a call into tasks.

use std::ops::Range;

use flashcore_runtime::cpu::{Cpu, Isa, Simd, WithSimd};
use flashcore_runtime::{Candidate, Kernel, Rank, Result, Run, Tier};

use super::scan::Track;
use super::{recurrent, scan};
use crate::delta::call::{Call, Outputs};
use crate::delta::host::{Sequence, Sequences};
use crate::delta::problem::{Problem, States};

/// Up to this many tokens, the recurrence costs less than the chunked form's copies of the state.
const RECURRENT_TOKENS: usize = 4;
/// The share of a head's work that each group of its columns repeats.
const REPEATED_SHARE: f64 = 0.2;

pub(super) fn candidates<'a>(problem: &Problem, cpu: &Cpu) -> Vec<Candidate<'a, Problem>> {
    let mut candidates = Vec::new();
    for (index, isa) in cpu.isas().into_iter().enumerate() {
        let mut offer = |form: &str, is_usual: bool, recurrent_tokens: usize| {
            let rank = Rank { tier: Tier::of_isa(index), cost: (2 * index + 1 + usize::from(!is_usual)) as f64 };
            let name = format!("{}_delta_{form}", isa.name());
            candidates.push(Candidate::on_cpu(name, rank, move |_| Ok(Forward { isa, recurrent_tokens })));
        };
        let has_recurrence = recurrent::serves(problem, isa.lanes());
        let is_short = problem.tokens <= RECURRENT_TOKENS;
        if has_recurrence {
            offer("recurrent", is_short, usize::MAX);
        }
        if problem.states != States::PoolPerToken {
            offer("chunked", !is_short, if has_recurrence { RECURRENT_TOKENS } else { 0 });
        }
    }
    candidates
}

/// How many scans of the longest sequence's length `heads` heads of all sequences are worth.
pub(super) fn full_length_scans(sequences: &[Sequence], heads: usize) -> usize {
    let longest = sequences.first().map_or(0, |sequence| sequence.tokens().len());
    let tokens: usize = sequences.iter().map(|sequence| sequence.tokens().len()).sum();
    heads * tokens.div_ceil(longest.max(1))
}

/// The columns of a state, cut into groups of whole vectors so that a few scans can occupy many threads.
#[derive(Clone, Copy)]
pub(super) struct ColumnGroups {
    pub count: usize,
    width: usize,
    columns: usize,
}

impl ColumnGroups {
    pub fn new(columns: usize, isa: Isa, scans: usize, threads: usize) -> Self {
        let vectors = columns.div_ceil(isa.lanes());
        let cost = |width: usize| {
            let waves = (scans * vectors.div_ceil(width)).div_ceil(threads);
            waves as f64 * (REPEATED_SHARE + (1.0 - REPEATED_SHARE) * width as f64 / vectors as f64)
        };
        // One vector alone multiplies slowly.
        let widths = (vectors.min(2)..=vectors).rev();
        let width = widths.min_by(|&a, &b| cost(a).total_cmp(&cost(b))).unwrap_or(vectors);
        Self { count: vectors.div_ceil(width), width: width * isa.lanes(), columns }
    }

    /// The track of a task, if tasks count the groups of each head of each sequence.
    pub fn track(&self, sequences: &[Sequence], heads: usize, task: usize) -> Track {
        let scan = task / self.count;
        Track { sequence: sequences[scan / heads], head: scan % heads, columns: self.columns(task % self.count) }
    }

    fn columns(&self, group: usize) -> Range<usize> {
        group * self.width..self.columns.min((group + 1) * self.width)
    }
}

struct Forward {
    isa: Isa,
    /// Sequences of up to this many tokens take the recurrence.
    recurrent_tokens: usize,
}

impl Kernel<Problem> for Forward {
    unsafe fn run(&self, run: &Run, call: &Call, outputs: &Outputs) -> Result<()> {
        // SAFETY: this kernel's device is the host, and the outputs are the call's.
        let sequences = unsafe { Sequences::for_run(run.cpu(), call, outputs) }?;
        let sequences = sequences.list();
        let Problem { value_heads: heads, value_dim, .. } = call.problem;
        let cpu = run.cpu();
        let is_recurrent = |sequence: &Sequence| (1..=self.recurrent_tokens).contains(&sequence.tokens().len());
        let run_track = |track: Track| {
            let form = if is_recurrent(&track.sequence) { Form::Recurrent } else { Form::Chunked };
            self.isa.run(Task { call, outputs, track, form });
        };
        // The longest come first.
        let long_count = sequences.partition_point(|sequence| sequence.tokens().len() > self.recurrent_tokens);
        let (long, short) = sequences.split_at(long_count);
        if !long.is_empty() {
            let groups = ColumnGroups::new(value_dim, self.isa, full_length_scans(long, heads), cpu.threads());
            cpu.for_each(long.len() * heads * groups.count, |task| run_track(groups.track(long, heads, task)));
        }
        // A thread then reads neighbouring states, and the same ones at each step of decoding.
        cpu.for_each_in_shares(short.len() * heads, |task| {
            run_track(Track { sequence: short[task / heads], head: task % heads, columns: 0..value_dim });
        });
        Ok(())
    }
}

enum Form {
    Chunked,
    Recurrent,
}

/// Only [`Forward::run`] makes one.
struct Task<'a> {
    call: &'a Call<'a>,
    outputs: &'a Outputs<'a>,
    track: Track,
    form: Form,
}

impl WithSimd for Task<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        // SAFETY: the call is in host memory, the outputs and the track are its own, and no other task has that track.
        // `candidates` allows each form only where it serves.
        unsafe {
            match self.form {
                Form::Chunked => scan::run(simd, self.call, self.outputs, &self.track),
                Form::Recurrent => recurrent::run(simd, self.call, self.outputs, &self.track),
            }
        }
    }
}
