// The gated delta rule for any size, type and strides, as its definition has it (Gated DeltaNet, arXiv 2412.06464):
//
//     S ← diag(exp g) S        S ← S + β k (v − Sᵀk)ᵀ        out = scale · Sᵀq
//
// Each thread takes whole value columns through the sequence. Warps have no roles, and there is no pipeline.
#include "delta/recurrence.cuh"
#include "flashcore/pdl.cuh"

extern "C" __global__ void __launch_bounds__(Config::threads, 1) delta_portable(const __grid_constant__ DeltaParams params) {
    pdl_wait();
    params.batch.clear_padding(params.out, params.heads, value_dim);
    params.batch.report_shared_slots();
    const State state(params);
    for_each_head(params, [&](const Head& head) {
        const Sequence& sequence = head.sequence;
        if (sequence.slot == no_slot) {
            if (threadIdx.x < 32) head.fill_output(0, value_dim);
            return;
        }
        NO_UNROLL
        for (int value = threadIdx.x; value < value_dim; value += Config::threads) {
            state.load_column(head.state(params.initial_state, sequence.slot), value);
            NO_UNROLL
            for (int token = 0; token < sequence.tokens; ++token) {
                head.values(params.out).at(token, value) = narrow<Element>(state.update_column(Token(head, token), value).y);
                const int slot = Config::state_per_token ? params.batch.draft_slot(sequence, token) : no_slot;
                if (slot != no_slot) state.store_column(head.state(params.final_state, slot), value);
            }
            if (!Config::state_per_token) state.store_column(head.state(params.final_state, sequence.slot), value);
        }
    });
}
