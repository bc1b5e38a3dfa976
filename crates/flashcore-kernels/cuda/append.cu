// Copies new keys and values to the end of their sequences in the cache: a block for each new token.
#include "attention/sequence.cuh"

using Element = Config::Element;

struct AppendParams {
    Operand<const Element> new_k, new_v;
    Operand<Element> k, v;
    Batch batch;
    int heads;
};
static_assert(sizeof(AppendParams) == Config::params_bytes);

template <int Columns>
INLINE inline void copy_token(const AppendParams& params, const Operand<const Element>& from,
                              const Operand<Element>& to, const Sequence& sequence, int row, int key) {
    for (u32 at = threadIdx.x; at < params.heads * Columns; at += Config::threads) {
        const int head = at / Columns, column = at % Columns;
        params.batch.key_row(to, sequence, head, key)[column * to.column_stride] =
            from.row(sequence.query_batch(), head, row)[column * from.column_stride];
    }
}

extern "C" __global__ void __launch_bounds__(Config::threads) append(const __grid_constant__ AppendParams params) {
    const Batch& batch = params.batch;
    const int row = blockIdx.x % batch.query_rows;
    const Sequence sequence =
        batch.sequence(Config::packed_queries ? batch.search(row, [](int, int start) { return start; })
                                              : blockIdx.x / batch.query_rows);
    const int position = row - sequence.query_start, key = sequence.keys - sequence.queries + position;
    if (position < 0 || position >= sequence.queries) return;
    if (sequence.keys < sequence.queries) return batch.report(sequence.index, kv_lens);
    if (is_paged && !batch.has_page(batch.page(sequence, key))) {
        return batch.report(sequence.index, page_table);
    }
    copy_token<Config::head_dim>(params, params.new_k, params.k, sequence, row, key);
    copy_token<Config::value_dim>(params, params.new_v, params.v, sequence, row, key);
}
