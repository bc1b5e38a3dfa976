// Plain attention in f32 arithmetic: a warp for each query row, a key at a time.
#include "attention/epilogue.cuh"

static_assert(sizeof(Params) == Config::params_bytes);

extern "C" __global__ void __launch_bounds__(Config::threads)
    attention_portable(const __grid_constant__ Params params) {
    const Tile tile = locate_tile(params, blockIdx.x);
    const int lane = lane_index(), row = warp_index();
    if (tile.is_empty() || !tile.has_row(row)) return;
    const RowMask mask(params, tile, row);
    const Sequence& sequence = tile.sequence;
    const Element* q = params.q.row(sequence.query_batch(), mask.head, sequence.query_start + mask.position);

    constexpr int columns_per_lane = ceil_div(Config::value_dim, 32);
    float out[columns_per_lane] = {}, peak = -infinity(), sum = 0.0f;
    NO_UNROLL
    for (int key = mask.first; key <= mask.last; ++key) {
        if (Config::block_mask && !mask.block_is_open(key)) continue;
        const Element* k = params.batch.key_row(params.k, sequence, tile.kv_head, key);
        const Element* v = params.batch.key_row(params.v, sequence, tile.kv_head, key);
        float score = 0.0f;
        for (int at = lane; at < Config::head_dim; at += 32) {
            score += widen(q[at * params.q.column_stride]) * widen(k[at * params.k.column_stride]);
        }
        UNROLL
        for (int distance = 16; distance > 0; distance /= 2) score += __shfl_xor_sync(all_lanes, score, distance);
        score = __fmul_rn(score, Config::negative_scale ? -params.scale : params.scale);
        if (Config::softcap) score = __fmul_rn(params.softcap, exact_tanh(score * reciprocal(params.softcap)));
        if (Config::alibi) score -= mask.slope() * fabsf(float(key - mask.diagonal));
        if (Config::additive_mask || Config::boolean_mask) score = mask.with_mask(score, key);

        const float top = fmaxf(peak, score), base = top == -infinity() ? 0.0f : top;
        const float correction = expf(peak - base), weight = expf(score - base);
        peak = top;
        sum = sum * correction + weight;
        UNROLL
        for (int at = 0; at < columns_per_lane; ++at) {
            const int column = min(32 * at + lane, Config::value_dim - 1);
            out[at] = out[at] * correction + weight * widen(v[column * params.v.column_stride]);
        }
    }

    float lse = peak + log_of_weights(sum);
    const float share = Config::sinks ? absorb_sink(lse, *params.sinks.row(0, mask.head, 0)) : 1.0f;
    if (params.lse.data && lane == 0) *output_row(params, params.lse, tile, row) = lse;
    UNROLL
    for (int at = 0; at < columns_per_lane; ++at) {
        const int column = 32 * at + lane;
        const Element value = narrow<Element>(select(sum == 0.0f, 0.0f, out[at] * reciprocal(sum) * share));
        if (column < Config::value_dim)
            output_row(params, params.out, tile, row)[column * params.out.column_stride] = value;
    }
}
