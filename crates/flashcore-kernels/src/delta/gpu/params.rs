//! The host's side of `params.cuh` and `batch.cuh`.

use flashcore_runtime::cuda::Operand;
use flashcore_runtime::{View, apply, device_struct};

use super::workspace::Workspace;
use crate::delta::call::{BackwardCall, Call, GradientViews, Outputs};

#[derive(Default)]
#[apply(device_struct)]
struct Table {
    data: u64,
    row_stride: u64,
    column_stride: u64,
}

impl Table {
    fn of(view: Option<View>) -> Self {
        let of = |view: View| Self {
            data: view.as_ptr() as u64,
            row_stride: view.strides()[0] as u64,
            column_stride: view.strides().get(1).map_or(0, |&stride| stride as u64),
        };
        view.map(of).unwrap_or_default()
    }
}

#[derive(Default)]
#[apply(device_struct)]
struct Batch {
    cu_seqlens: Table,
    state_indices: Table,
    accepted_tokens: Table,
    fault_word: u64,
    sequences: u32,
    tokens: u32,
    rows: u32,
    pool_slots: u32,
    draft_columns: u32,
}

#[derive(Default)]
#[apply(device_struct)]
pub(super) struct DeltaParams {
    batch: Batch,
    q: Operand,
    k: Operand,
    v: Operand,
    out: Operand,
    d_out: Operand,
    d_q: Operand,
    d_k: Operand,
    d_v: Operand,
    g: Operand,
    d_g: Operand,
    beta: Operand,
    d_beta: Operand,
    initial_state: Operand,
    final_state: Operand,
    d_initial_state: Operand,
    d_final_state: Operand,
    workspace: Workspace,
    heads: u32,
    group_size: u32,
    scale: f32,
}

impl DeltaParams {
    fn of_inputs(call: &Call, workspace: Workspace, fault_word: u64) -> Self {
        let problem = &call.problem;
        let batch = Batch {
            cu_seqlens: Table::of(call.cu_seqlens),
            state_indices: Table::of(call.state_indices),
            accepted_tokens: Table::of(call.accepted_tokens),
            fault_word,
            sequences: problem.sequences as u32,
            tokens: problem.tokens as u32,
            rows: problem.total_tokens() as u32,
            pool_slots: 0,
            draft_columns: call.state_indices.map_or(0, |indices| indices.shape()[1] as u32),
        };
        Self {
            batch,
            q: Operand::of(call.q),
            k: Operand::of(call.k),
            v: Operand::of(call.v),
            g: Operand::of(call.g),
            beta: Operand::of(call.beta),
            initial_state: Operand::of(call.initial_state),
            workspace,
            heads: problem.value_heads as u32,
            group_size: problem.group_size() as u32,
            scale: call.scale,
            ..Self::default()
        }
    }

    pub fn forward(call: &Call, outputs: &Outputs, workspace: Workspace, fault_word: u64) -> Self {
        let mut params = Self::of_inputs(call, workspace, fault_word);
        params.out = Operand::of(outputs.out);
        params.final_state = Operand::of(outputs.state);
        if let (Some(_), Some(pool)) = (call.state_indices, outputs.state) {
            params.initial_state = params.final_state;
            // A slot is an i32, so no more of a pool can be named.
            params.batch.pool_slots = pool.shape()[0].min(i32::MAX as usize) as u32;
        }
        params
    }

    pub fn backward(call: &BackwardCall, gradients: &GradientViews, workspace: Workspace, fault_word: u64) -> Self {
        Self {
            d_out: Operand::of(call.d_out),
            d_final_state: Operand::of(call.d_final_state),
            d_q: Operand::of(gradients.d_q),
            d_k: Operand::of(gradients.d_k),
            d_v: Operand::of(gradients.d_v),
            d_g: Operand::of(gradients.d_g),
            d_beta: Operand::of(gradients.d_beta),
            d_initial_state: Operand::of(gradients.d_initial_state),
            ..Self::of_inputs(&call.forward, workspace, fault_word)
        }
    }
}
