//! How the CPU reads a call: its sequences, their slots, and the rows of its tensors.

use std::cmp::Reverse;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use flashcore_runtime::cpu::{Cpu, HostArray, Scratch};
use flashcore_runtime::{Result, View};

use super::call::{Call, GradientViews, Outputs};
use super::fault::Culprit;
use super::problem::{MAX_HEAD_DIM, States};

const NO_SLOT: i32 = -1;

/// The row of a view at `[batch, head, row]`.
#[inline(always)]
pub(super) fn row_start(view: &View, [batch, head, row]: [usize; 3]) -> usize {
    let strides = view.strides();
    batch * strides[0] + head * strides[1] + row * strides[2]
}

/// Fills `into` from a row of `view`, from `first_column` on.
///
/// # Safety
/// `view` is host memory that has these elements.
#[inline(always)]
pub(super) unsafe fn read_row(view: &View, place: [usize; 3], first_column: usize, into: &mut [f32]) {
    let stride = view.strides()[3];
    // SAFETY: the caller's promise.
    unsafe { HostArray::of(view).read(row_start(view, place) + first_column * stride, stride, into) }
}

/// Rounds `from` into a row of `view`, from `first_column` on.
///
/// # Safety
/// `view` is writable host memory that has these elements, and no other thread is using them.
#[inline(always)]
pub(super) unsafe fn write_row(view: &View, place: [usize; 3], first_column: usize, from: &[f32]) {
    let stride = view.strides()[3];
    // SAFETY: the caller's promise.
    unsafe { HostArray::of(view).write(row_start(view, place) + first_column * stride, stride, from) }
}

/// A sequence that a run computes.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Sequence {
    pub index: usize,
    pub batch: usize,
    pub start: usize,
    pub end: usize,
    /// Its entry of the initial and final states, or the slot of the pool that it starts from.
    pub slot: usize,
}

impl Sequence {
    pub fn tokens(&self) -> Range<usize> {
        self.start..self.end
    }
}

/// The checked sequences of a call, longest first. It is a copy, so a table that changes later cannot mislead a kernel.
pub(super) struct Sequences {
    memory: Scratch,
    count: usize,
}

/// # Safety
/// `table` is i32 host memory that has this entry.
unsafe fn entry(table: &View, place: &[usize]) -> i32 {
    let offset = place.iter().zip(table.strides()).map(|(at, stride)| at * stride).sum();
    // SAFETY: the caller's promise.
    unsafe { table.as_ptr().cast::<i32>().add(offset).read_volatile() }
}

impl Sequences {
    /// Checks every length and slot. `slots` is the size of the pool, if there is one. A pool's padding and its empty
    /// sequences are left out.
    ///
    /// # Safety
    /// The call is in host memory.
    pub unsafe fn new(call: &Call, slots: usize) -> Result<Self> {
        let most = call.problem.sequences;
        let mut memory = Scratch::try_new(most * size_of::<Sequence>())?;
        let list = memory.arena().take::<Sequence>(most);
        let mut count = 0;
        for index in 0..most {
            // SAFETY: the caller's promise.
            if let Some(sequence) = unsafe { checked_sequence(call, index, slots) }? {
                list[count] = sequence;
                count += 1;
            }
        }
        // SAFETY: the caller's promise.
        unsafe { expect_own_slots(call, &list[..count], slots) }?;
        list[..count].sort_unstable_by_key(|sequence| (Reverse(sequence.tokens().len()), sequence.index));
        Ok(Self { memory, count })
    }

    /// Those of a forward run. It also zeroes the rows of `out` that they do not have.
    ///
    /// # Safety
    /// The call is in host memory, and the outputs are its own.
    pub unsafe fn for_run(cpu: &Cpu, call: &Call, outputs: &Outputs) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe {
            let sequences = Self::new(call, outputs.state.map_or(0, |state| state.shape()[0]))?;
            sequences.clear_padding(cpu, call, &[outputs.out])?;
            Ok(sequences)
        }
    }

    /// As [`Self::for_run`], for the backward pass.
    ///
    /// # Safety
    /// As for [`Self::for_run`].
    pub unsafe fn for_backward_run(cpu: &Cpu, call: &Call, gradients: &GradientViews) -> Result<Self> {
        let GradientViews { d_q, d_k, d_v, d_g, d_beta, .. } = *gradients;
        // SAFETY: the caller's promise.
        unsafe {
            let sequences = Self::new(call, 0)?;
            sequences.clear_padding(cpu, call, &[d_q, d_k, d_v, d_g, d_beta])?;
            Ok(sequences)
        }
    }

    pub fn list(&self) -> &[Sequence] {
        self.memory.first_part(self.count)
    }

    /// # Safety
    /// The outputs are the call's, and no other thread is using them.
    unsafe fn clear_padding(&self, cpu: &Cpu, call: &Call, outputs: &[View]) -> Result<()> {
        let tokens = call.problem.tokens;
        let rows = call.q.shape()[0] * tokens;
        if self.list().iter().map(|sequence| sequence.tokens().len()).sum::<usize>() == rows {
            return Ok(());
        }
        let mut memory = Scratch::try_new(rows)?;
        let is_used = memory.arena().take::<u8>(rows);
        is_used.fill(0);
        for sequence in self.list() {
            is_used[sequence.batch * tokens..][sequence.tokens()].fill(1);
        }
        let row_values = outputs.iter().map(|view| view.shape()[1] * view.shape()[3]).sum();
        cpu.for_each_run(rows, row_values, |run| {
            for row in run.filter(|&row| is_used[row] == 0) {
                for view in outputs {
                    let zeros = &[0.0; MAX_HEAD_DIM][..view.shape()[3]];
                    for head in 0..view.shape()[1] {
                        // SAFETY: the caller's promise. Each output has this row, and no other task does.
                        unsafe { write_row(view, [row / tokens, head, row % tokens], 0, zeros) };
                    }
                }
            }
        });
        Ok(())
    }
}

/// # Safety
/// The call is in host memory, and has this sequence.
unsafe fn checked_sequence(call: &Call, index: usize, slots: usize) -> Result<Option<Sequence>> {
    let tokens = call.problem.tokens;
    let mut sequence = Sequence { index, batch: index, start: 0, end: tokens, slot: index };
    if let Some(offsets) = &call.cu_seqlens {
        // SAFETY: the caller's promise, and there is one more offset than sequences.
        let (start, end) = unsafe { (entry(offsets, &[index]), entry(offsets, &[index + 1])) };
        if start < 0 || end < start || end as usize > tokens {
            return Err(Culprit::CuSeqlens.error(index, format!("{start}..{end} of {tokens} tokens")));
        }
        sequence = Sequence { batch: 0, start: start as usize, end: end as usize, ..sequence };
    }
    let Some(indices) = &call.state_indices else { return Ok(Some(sequence)) };
    let length = sequence.tokens().len();
    if length == 0 {
        return Ok(None);
    }
    let columns = indices.shape()[1];
    // SAFETY: the caller's promise, and there is a count for each sequence.
    let accepted = call.accepted_tokens.map_or(1, |counts| unsafe { entry(&counts, &[index]) });
    if accepted < 1 || accepted as usize > columns {
        return Err(Culprit::AcceptedTokens.error(index, format!("{accepted} of {columns}")));
    }
    // SAFETY: the caller's promise, and the column was checked.
    let slot = unsafe { entry(indices, &[index, accepted as usize - 1]) };
    if slot == NO_SLOT {
        return Ok(None);
    }
    if call.problem.states == States::PoolPerToken && length > columns {
        return Err(Culprit::CuSeqlens.error(index, format!("{length} tokens with {columns} slots")));
    }
    Ok(Some(Sequence { slot: checked_slot(index, slot, slots)?, ..sequence }))
}

fn checked_slot(sequence: usize, slot: i32, slots: usize) -> Result<usize> {
    let in_pool = usize::try_from(slot).ok().filter(|&slot| slot < slots);
    in_pool.ok_or_else(|| Culprit::StateIndices.error(sequence, format!("slot {slot} of {slots}")))
}

/// Checks the slots of draft tokens, and that no two sequences use one slot.
///
/// # Safety
/// The call is in host memory, and the sequences are its own.
unsafe fn expect_own_slots(call: &Call, sequences: &[Sequence], slots: usize) -> Result<()> {
    let Some(indices) = &call.state_indices else { return Ok(()) };
    let for_each_slot = |visit: &mut dyn FnMut(usize, usize) -> Result<()>| -> Result<()> {
        for sequence in sequences {
            visit(sequence.index, sequence.slot)?;
            let drafts = if call.problem.states == States::PoolPerToken { sequence.tokens().len() } else { 0 };
            for column in 0..drafts {
                // SAFETY: the caller's promise, and a checked sequence has a column for each token.
                let slot = unsafe { entry(indices, &[sequence.index, column]) };
                if slot != NO_SLOT {
                    visit(sequence.index, checked_slot(sequence.index, slot, slots)?)?;
                }
            }
        }
        Ok(())
    };
    // Each slot is left with its last user, so the memory needs no clearing.
    let mut memory = Scratch::try_new(slots * size_of::<usize>())?;
    let users = memory.arena().take::<usize>(slots);
    for_each_slot(&mut |sequence, slot| {
        users[slot] = sequence;
        Ok(())
    })?;
    for_each_slot(&mut |sequence, slot| match users[slot] {
        user if user == sequence => Ok(()),
        user => Err(Culprit::StateIndices.error(sequence, format!("slot {slot}, as sequence {user} does,"))),
    })
}

impl Outputs<'_> {
    /// The states that the sequences of `call` start from, unless those are zeros.
    pub(super) fn first_states<'a>(&'a self, call: &'a Call) -> Option<&'a View<'a>> {
        match call.problem.states {
            States::PerSequence => call.initial_state.as_ref(),
            States::Pool | States::PoolPerToken => self.state.as_ref(),
        }
    }

    /// The entry of `state` that takes a sequence's state once it has had `done` tokens, if any does.
    ///
    /// # Safety
    /// The call is in host memory, and the sequence is one of its checked ones and has that many tokens.
    pub(super) unsafe fn slot_after(&self, call: &Call, sequence: &Sequence, done: usize) -> Option<usize> {
        let slots = self.state?.shape()[0];
        if call.problem.states != States::PoolPerToken {
            return (done == sequence.tokens().len()).then_some(sequence.slot);
        }
        // SAFETY: the caller's promise.
        let slot = unsafe { entry(&call.state_indices?, &[sequence.index, done.checked_sub(1)?]) };
        // The table may have changed since it was checked.
        usize::try_from(slot).ok().filter(|&slot| slot < slots)
    }
}
