//! The recurrence itself, for decoding and drafts. Each token streams the state once from where it lies, and once from
//! cache to where it goes.

use flashcore_runtime::View;
use flashcore_runtime::cpu::{Scratch, Simd, mul_add, prefetch};

use super::chunk::Tokens;
use super::matrix::{
    DOT_ROWS, Matrix, add_combination, block, dot, dot_products, for_each_block, multiply_into, scale,
};
use super::scan::Track;
use super::transfer::Span;
use crate::delta::call::{Call, Outputs};
use crate::delta::host::row_start;
use crate::delta::problem::{Problem, StateLayout, States};

/// Whether it serves `problem` with vectors of so many lanes.
pub(super) fn serves(problem: &Problem, lanes: usize) -> bool {
    match problem.state_layout {
        StateLayout::KeyFirst => problem.value_dim.is_multiple_of(lanes),
        StateLayout::ValueFirst => problem.key_dim.is_multiple_of(lanes) && problem.value_dim.is_multiple_of(DOT_ROWS),
    }
}

/// One token's way through a state, which may be updated in place.
struct Step<'a, S: Simd> {
    token: &'a Tokens<'a, S>,
    from: *const S::f32s,
    to: *mut S::f32s,
    /// The vectors in a state.
    size: usize,
    /// The state that this thread is likely to read next. It need not exist.
    upcoming: *const S::f32s,
}

/// Runs all tokens of a track, which has all columns.
///
/// # Safety
/// The call is in host memory, and is [served](serves). The outputs and the track are its own, and the track has tokens.
#[inline(always)]
pub(super) unsafe fn run<S: Simd>(simd: S, call: &Call, outputs: &Outputs, track: &Track) {
    const KEY_ROWS: usize = 6;
    let Problem { key_dim, value_dim, .. } = call.problem;
    let size = key_dim * value_dim / S::F32_LANES;
    let bytes = Matrix::<S>::bytes(KEY_ROWS, key_dim) + Matrix::<S>::bytes(2, value_dim) + size * size_of::<S::f32s>();
    let mut scratch = Scratch::new(bytes);
    let mut arena = scratch.arena();
    let mut key_rows = Matrix::<S>::new(&mut arena, KEY_ROWS, key_dim);
    let mut token = Tokens::new(&mut key_rows, 1);
    let mut out = Matrix::<S>::new(&mut arena, 2, value_dim);
    let mut values = out.split_off(1);
    let spare_state = arena.take::<S::f32s>(size).as_mut_ptr();

    let sequence = &track.sequence;
    let state_at = |states: &View, slot, head| {
        states.as_ptr().cast::<f32>().wrapping_add(row_start(states, [slot, head, 0])).cast::<S::f32s>().cast_mut()
    };
    let first_states = outputs.first_states(call);
    let mut from = first_states.map_or(spare_state, |states| state_at(states, sequence.slot, track.head));
    let upcoming = first_states.map_or(spare_state, |states| state_at(states, sequence.slot, track.head + 1));
    // SAFETY: the caller's promise. Each state is a dense matrix of `size` vectors, which need no more alignment than an
    // f32, and no other track has this head of these slots.
    unsafe {
        if first_states.is_none() {
            spare_state.write_bytes(0, size);
        }
        let length = sequence.tokens().len();
        for done in 0..length {
            let span = Span { len: 1, ..track.chunk(sequence.start + done) };
            token.read(simd, call, span);
            values.read(simd, &call.v, span);
            let stored_after = if call.problem.states == States::PoolPerToken { done + 1 } else { length };
            let to = match (&outputs.state, outputs.slot_after(call, sequence, stored_after)) {
                (Some(states), Some(slot)) => state_at(states, slot, track.head),
                _ => spare_state,
            };
            let step = Step { token: &token, from, to, size, upcoming };
            match call.problem.state_layout {
                StateLayout::KeyFirst => step.along_values(simd, &mut key_rows, values.row_mut(0), out.row_mut(0)),
                StateLayout::ValueFirst => {
                    step.along_keys(simd, &mut key_rows, values.values(0), out.new_values(simd, 0));
                }
            }
            scale(simd, out.row_mut(0), call.scale);
            out.write(simd, &outputs.out, span);
            from = to;
        }
    }
}

impl<S: Simd> Step<'_, S> {
    /// For a state with a row for each column of the keys. `values` becomes the token's update.
    ///
    /// # Safety
    /// `from` is readable and `to` writable, and they are the same or apart.
    #[inline(always)]
    unsafe fn along_values(&self, simd: S, spare: &mut Matrix<S>, values: &mut [S::f32s], out: &mut [S::f32s]) {
        let Tokens { k, decays, beta, .. } = self.token;
        multiply_into(simd, spare.row_mut(0), k.row(0), decays.row(0));
        scale(simd, spare.row_mut(0), -1.0);
        // SAFETY: the caller's promise, and nothing is written while the slice lives.
        let state = unsafe { std::slice::from_raw_parts(self.from, self.size) };
        add_combination(simd, values, spare.values(0), (state, values.len()));
        scale(simd, values, beta[0]);
        // SAFETY: the caller's promise.
        unsafe { for_each_block!(values.len(), update_block(simd, self, values, out)) };
    }

    /// For a state with a row for each column of the values, each of which is done while it is in L1.
    ///
    /// # Safety
    /// As for [`Self::along_values`].
    #[inline(always)]
    unsafe fn along_keys(&self, simd: S, spare: &mut Matrix<S>, values: &[f32], out: &mut [f32]) {
        let Tokens { q, k, decays, beta, .. } = self.token;
        let [q, k, decays] = [q.row(0), k.row(0), decays.row(0)];
        multiply_into(simd, spare.row_mut(0), k, decays);
        multiply_into(simd, spare.row_mut(1), q, decays);
        let own_score = dot(simd, q, k);
        let pitch = k.len();
        let groups = values.as_chunks::<DOT_ROWS>().0.iter().zip(out.as_chunks_mut::<DOT_ROWS>().0);
        for (group, (values, out)) in groups.enumerate() {
            let first = group * DOT_ROWS * pitch;
            prefetch(self.upcoming.wrapping_add(first).cast(), DOT_ROWS * pitch * size_of::<S::f32s>());
            // SAFETY: the caller's promise, and nothing is written while the slice lives.
            let rows = unsafe { std::slice::from_raw_parts(self.from.add(first), DOT_ROWS * pitch) };
            let [recalled, read] = dot_products(simd, [spare.row(0), spare.row(1)], (rows, pitch));
            for row in 0..DOT_ROWS {
                let update = beta[0] * (values[row] - recalled[row]);
                out[row] = read[row] + own_score * update;
                for (vector, (&key, &decay)) in k.iter().zip(decays).enumerate() {
                    let at = first + row * pitch + vector;
                    // SAFETY: the caller's promise.
                    unsafe {
                        let decayed = simd.mul_f32s(self.from.add(at).read_unaligned(), decay);
                        self.to.add(at).write_unaligned(mul_add(simd, key, simd.splat_f32s(update), decayed));
                    }
                }
            }
        }
    }
}

/// Decays and updates `N` vectors of each row of the state, and reads the result with the query.
///
/// # Safety
/// As for [`Step::along_values`].
#[inline(always)]
unsafe fn update_block<S: Simd, const N: usize>(
    first: usize,
    simd: S,
    step: &Step<S>,
    updates: &[S::f32s],
    out: &mut [S::f32s],
) {
    let Tokens { q, k, decays, .. } = step.token;
    let pitch = updates.len();
    let updates = block::<S, N>(updates, first);
    let mut sums = [simd.splat_f32s(0.0); N];
    let &Step { from, to, upcoming, .. } = step;
    for (row, ((&query, &key), &decay)) in q.values(0).iter().zip(k.values(0)).zip(decays.values(0)).enumerate() {
        let start = row * pitch + first;
        prefetch(upcoming.wrapping_add(start).cast(), size_of::<[S::f32s; N]>());
        for at in 0..N {
            // SAFETY: the caller's promise.
            unsafe {
                let decayed = simd.mul_f32s(from.add(start + at).read_unaligned(), simd.splat_f32s(decay));
                let updated = mul_add(simd, simd.splat_f32s(key), updates[at], decayed);
                to.add(start + at).write_unaligned(updated);
                sums[at] = mul_add(simd, simd.splat_f32s(query), updated, sums[at]);
            }
        }
    }
    out[first..first + N].copy_from_slice(&sums);
}
