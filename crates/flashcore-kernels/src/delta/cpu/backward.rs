//! The tuned kernel of the backward pass, and how it cuts a call into tasks.
//!
//! Sequences are cut into segments, and only the states between segments are kept, as checkpoints. A task has one key head
//! with its value heads, so nothing is summed across threads, and the result has the same bits on any number of them.
//!
//! With enough heads, a task walks back through all segments of a sequence. With too few, a reverse scan first leaves a
//! checkpoint of the state's gradient too, and then each segment is a task.

use std::ops::Range;

use flashcore_runtime::cpu::{Cpu, Isa, Scratch, Simd, WithSimd};
use flashcore_runtime::{Candidate, Kernel, Rank, Result, Run, Tier, View, ViewMut};

use super::chunk::Chunk;
use super::forward::{ColumnGroups, full_length_scans};
use super::reverse_scan::ReverseScan;
use super::scan::{Scan, Track};
use super::segment::{Entry, Segment, Workspace};
use super::transfer::CHUNK;
use crate::delta::call::{BackwardCall, GradientViews};
use crate::delta::host::{Sequence, Sequences};
use crate::delta::problem::{Backward, Problem};

/// A thread keeps a state for each chunk of a segment, which at 128 × 128 is 4.5 MiB for this many tokens.
const LONGEST_SEGMENT: usize = 64 * CHUNK;
const SHORTEST_SEGMENT: usize = 4 * CHUNK;
/// The work with a task for each segment, over that without. Both scans for checkpoints come on top.
const PARALLEL_WORK: f64 = 1.6;

pub(super) fn candidates<'a>(cpu: &Cpu) -> Vec<Candidate<'a, Backward>> {
    let candidate = |(index, isa): (usize, Isa)| {
        let rank = Rank { tier: Tier::of_isa(index), cost: (index + 1) as f64 };
        Candidate::on_cpu(format!("{}_delta_backward", isa.name()), rank, move |_| Ok(Segmented(isa)))
    };
    cpu.isas().into_iter().enumerate().map(candidate).collect()
}

struct Segmented(Isa);

/// How a run cuts its sequences.
#[derive(Clone, Copy)]
struct Schedule {
    segment_tokens: usize,
    /// Those of the longest sequence. An empty sequence has one, which copies the gradient of its state.
    segments: usize,
    /// Whether each segment is a task.
    is_parallel: bool,
}

impl Schedule {
    fn new(problem: &Problem, sequences: &[Sequence], threads: usize) -> Self {
        let longest = sequences.first().map_or(0, |sequence| sequence.tokens().len());
        let scans = full_length_scans(sequences, problem.key_heads);
        let serial_work = scans.next_multiple_of(threads) as f64;
        let is_parallel = longest > 2 * SHORTEST_SEGMENT && serial_work > PARALLEL_WORK * scans as f64;
        let mut segment_tokens = LONGEST_SEGMENT;
        while is_parallel && segment_tokens > SHORTEST_SEGMENT && scans * (longest / segment_tokens) < 2 * threads {
            segment_tokens /= 2;
        }
        Self { segment_tokens, segments: longest.div_ceil(segment_tokens).max(1), is_parallel }
    }

    fn segments_of(&self, sequence: &Sequence) -> usize {
        sequence.tokens().len().div_ceil(self.segment_tokens).max(1)
    }

    fn tokens(&self, sequence: &Sequence, segment: usize) -> Range<usize> {
        let start = sequence.start + segment * self.segment_tokens;
        start..sequence.end.min(start + self.segment_tokens)
    }
}

/// What all tasks of a run share.
struct Pass<'a> {
    call: &'a BackwardCall<'a>,
    gradients: &'a GradientViews<'a>,
    schedule: Schedule,
    /// The writable states between segments, and their gradients.
    states: View<'a>,
    d_states: View<'a>,
}

impl Pass<'_> {
    /// The entry for the start of a segment other than the first. Any two of those are a whole segment apart.
    fn checkpoint(&self, sequence: &Sequence, segment: usize) -> usize {
        let start = self.schedule.tokens(sequence, segment).start;
        (sequence.batch * self.call.forward.problem.tokens + start) / self.schedule.segment_tokens - 1
    }

    fn state_before(&self, sequence: &Sequence, segment: usize) -> Entry<'_> {
        match segment {
            0 => (self.call.forward.initial_state.as_ref(), sequence.slot),
            _ => (Some(&self.states), self.checkpoint(sequence, segment)),
        }
    }

    /// `segment` may be the one past the last.
    fn d_state_before(&self, sequence: &Sequence, segment: usize) -> Entry<'_> {
        if segment == self.schedule.segments_of(sequence) {
            (self.call.d_final_state.as_ref(), sequence.slot)
        } else if segment == 0 {
            (self.gradients.d_initial_state.as_ref(), sequence.slot)
        } else {
            (Some(&self.d_states), self.checkpoint(sequence, segment))
        }
    }

    /// Leaves a track's state at the start of each segment.
    ///
    /// # Safety
    /// The call is in host memory, and the track is one of its own that no other thread has.
    #[inline(always)]
    unsafe fn scan<S: Simd>(&self, simd: S, track: &Track) {
        let call = &self.call.forward;
        let problem = &call.problem;
        let sequence = &track.sequence;
        let mut scratch = Scratch::new(Scan::<S>::bytes(problem, track.columns.len()));
        let mut scan = Scan::new(&mut scratch.arena(), problem, track.columns.len());
        // SAFETY: the caller's promise.
        unsafe {
            scan.state.read_state(simd, call.initial_state.as_ref(), track.state(problem, sequence.slot));
            for segment in 1..self.schedule.segments_of(sequence) {
                for start in self.schedule.tokens(sequence, segment - 1).step_by(CHUNK) {
                    scan.step(simd, call, track, start, None);
                }
                scan.state.write(simd, &self.states, track.state(problem, self.checkpoint(sequence, segment)));
            }
        }
    }

    /// Leaves the gradient of a track's state at the start of each segment.
    ///
    /// # Safety
    /// As for [`Self::scan`].
    #[inline(always)]
    unsafe fn scan_in_reverse<S: Simd>(&self, simd: S, track: &Track) {
        let problem = &self.call.forward.problem;
        let sequence = &track.sequence;
        let mut scratch =
            Scratch::new(Chunk::<S>::bytes(problem) + ReverseScan::<S>::bytes(problem, track.columns.len()));
        let mut arena = scratch.arena();
        let mut chunk = Chunk::new(&mut arena, problem);
        let mut reverse = ReverseScan::new(&mut arena, problem, track.columns.len());
        // SAFETY: the caller's promise.
        unsafe {
            reverse.d_state.read_state(simd, self.call.d_final_state.as_ref(), track.state(problem, sequence.slot));
            for segment in (1..self.schedule.segments_of(sequence)).rev() {
                for start in self.schedule.tokens(sequence, segment).step_by(CHUNK).rev() {
                    reverse.solve(simd, self.call, track, start, &mut chunk);
                    reverse.retreat(simd, self.call, None, (track, start), &chunk);
                }
                reverse.d_state.write(simd, &self.d_states, track.state(problem, self.checkpoint(sequence, segment)));
            }
        }
    }

    /// Computes the gradients of some segments of a key head, from the last to the first.
    ///
    /// # Safety
    /// The call is in host memory, and has these segments, which no other thread has. The scans have ended.
    #[inline(always)]
    unsafe fn differentiate<S: Simd>(&self, simd: S, sequence: &Sequence, key_head: usize, segments: Range<usize>) {
        let problem = &self.call.forward.problem;
        let chunks = self.schedule.tokens(sequence, segments.start).len().div_ceil(CHUNK);
        let mut scratch = Scratch::new(Workspace::<S>::bytes(problem, chunks));
        let mut workspace = Workspace::new(&mut scratch.arena(), problem, chunks);
        for index in segments.rev() {
            // The task of the segment before may be reading that checkpoint.
            let has_checkpoint = self.schedule.is_parallel && index > 0;
            for head in key_head * problem.group_size()..(key_head + 1) * problem.group_size() {
                let segment = Segment {
                    track: Track { sequence: *sequence, head, columns: 0..problem.value_dim },
                    tokens: self.schedule.tokens(sequence, index),
                    state_before: self.state_before(sequence, index),
                    d_state_after: self.d_state_before(sequence, index + 1),
                    d_state_before: if has_checkpoint { (None, 0) } else { self.d_state_before(sequence, index) },
                };
                // SAFETY: the caller's promise.
                unsafe { workspace.run(simd, self.call, self.gradients, &segment) };
            }
        }
    }
}

impl Kernel<Backward> for Segmented {
    unsafe fn run(&self, run: &Run, call: &BackwardCall, gradients: &GradientViews) -> Result<()> {
        // SAFETY: this kernel's device is the host, and the gradients are the call's.
        let sequences = unsafe { Sequences::for_backward_run(run.cpu(), &call.forward, gradients) }?;
        let sequences = sequences.list();
        let problem = &call.forward.problem;
        let Problem { key_heads, value_heads, key_dim, value_dim, .. } = *problem;
        let (cpu, isa) = (run.cpu(), self.0);
        let schedule = Schedule::new(problem, sequences, cpu.threads());

        let checkpoints = if schedule.segments > 1 { problem.total_tokens() / schedule.segment_tokens } else { 0 };
        let shape = [checkpoints, value_heads, key_dim, value_dim];
        let count = shape.iter().product();
        let mut scratch = Scratch::try_new(2 * count * size_of::<f32>())?;
        let mut arena = scratch.arena();
        let states = ViewMut::from_slice(arena.take::<f32>(count), &shape)?.into_view();
        let d_states = ViewMut::from_slice(arena.take::<f32>(count), &shape)?.into_view();
        let pass = &Pass { call, gradients, schedule, states, d_states };

        let long = &sequences[..sequences.partition_point(|sequence| schedule.segments_of(sequence) > 1)];
        let directions = if schedule.is_parallel { 2 } else { 1 };
        let groups =
            ColumnGroups::new(value_dim, isa, directions * full_length_scans(long, value_heads), cpu.threads());
        cpu.for_each(long.len() * value_heads * groups.count * directions, |task| {
            let track = groups.track(long, value_heads, task / directions);
            isa.run(Task(pass, if task % directions == 0 { Job::Scan(track) } else { Job::ReverseScan(track) }));
        });

        let tasks_of_head = if schedule.is_parallel { schedule.segments } else { 1 };
        cpu.for_each(sequences.len() * tasks_of_head * key_heads, |task| {
            let sequence = sequences[task / key_heads / tasks_of_head];
            let first = task / key_heads % tasks_of_head;
            let all = schedule.segments_of(&sequence);
            if first < all {
                let segments = if schedule.is_parallel { first..first + 1 } else { 0..all };
                isa.run(Task(pass, Job::Differentiate { sequence, key_head: task % key_heads, segments }));
            }
        });
        Ok(())
    }
}

enum Job {
    Scan(Track),
    ReverseScan(Track),
    Differentiate { sequence: Sequence, key_head: usize, segments: Range<usize> },
}

/// Only [`Segmented::run`] makes one.
struct Task<'a>(&'a Pass<'a>, Job);

impl WithSimd for Task<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self(pass, job) = self;
        // SAFETY: the call is in host memory, each job is run once, and all scans end before the other jobs start.
        unsafe {
            match job {
                Job::Scan(track) => pass.scan(simd, &track),
                Job::ReverseScan(track) => pass.scan_in_reverse(simd, &track),
                Job::Differentiate { sequence, key_head, segments } => {
                    pass.differentiate(simd, &sequence, key_head, segments);
                }
            }
        }
    }
}
