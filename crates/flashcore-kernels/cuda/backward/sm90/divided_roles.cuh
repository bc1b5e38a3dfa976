// The consumers of a tile of 64 keys, for heads so wide that a warpgroup cannot hold both dK and dV. The first computes the
// weights and dV, the second dS and dK, and each half of dQ. That is two and a half products each, and none twice.
#pragma once
#include "backward/sm90/consumer.cuh"

// A thread of one consumer hands its factors to the same thread of the other.
inline u32 factors_of_thread(const Shared& shared, int at) { return shared.factors() + 4 * (at * 128 + threadIdx.x % 128 * 4); }

INLINE inline void take_values_step(const Consumer& consumer, ValueSums& d_v) {
    const Shared& shared = consumer.shared;
    Scores factors;
    Rounded weights;
    start_dot_products<Config::head_dim, Config::negative_scale ? -1 : 1>(factors, shared.key(), consumer.queries());
    wgmma_wait<0>();
    pin(factors.values);
    const auto step = consumer.scores();
    step.weigh(factors, weights);
    UNROLL
    for (int at = 0; at < Scores::count; at += 4) store_shared_four(factors_of_thread(shared, at), factors.values + at);
    named_barrier_arrive<consumer_threads>(factors_barrier);
    step.round_weights(factors, weights);
    pin(weights);
    __syncwarp();  // Spare barrier: the other consumer holds the stage until both have met.
    consumer.release_queries();

    consumer.await_d_outs();
    start_key_sums(d_v, weights, consumer.d_outs());
    sync_consumers();
    QuerySums<0> d_q;
    d_q.start(shared, 0, consumer.steps_done);  // Already fenced.
    wgmma_wait<1>();
    consumer.release_d_outs();
    wgmma_wait<0>();
    pin(d_v.values);
    d_q.stage(shared, consumer.warp, consumer.steps_done);
    add_later_rounds(shared, consumer.warp, consumer.steps_done);
}

INLINE inline void take_keys_step(const Consumer& consumer, KeySums& d_k) {
    const Shared& shared = consumer.shared;
    Scores factors;
    Scores gradients;
    Rounded rounded_gradients;
    consumer.await_d_outs();
    start_dot_products<Config::value_dim>(gradients, shared.value(), consumer.d_outs());
    wgmma_wait<0>();
    pin(gradients.values);
    consumer.release_d_outs();
    named_barrier_sync<consumer_threads>(factors_barrier);
    UNROLL
    for (int at = 0; at < Scores::count; at += 4) load_shared_four(factors.values + at, factors_of_thread(shared, at));
    consumer.scores().differentiate(factors, gradients);
    gradients.round_into<Element>(rounded_gradients);
    pin(rounded_gradients);

    share_gradients(shared.gradients(consumer.steps_done), consumer.first_key(), rounded_gradients);
    fence_async_proxy();
    sync_consumers();
    QuerySums<0> d_q;
    d_q.start(shared, 1, consumer.steps_done);  // Already fenced.
    start_key_sums(d_k, rounded_gradients, consumer.queries());  // Already fenced.
    wgmma_wait<1>();
    d_q.stage(shared, consumer.warp, consumer.steps_done);
    wgmma_wait<0>();
    pin(d_k.values);
    consumer.release_queries();
    add_later_rounds(shared, consumer.warp, consumer.steps_done);
}

template <int Columns, class TakeStep>
INLINE inline void consume_in_role(Consumer& consumer, const Operand<Element>& gradient, float factor, TakeStep take_step) {
    consumer.for_each_work_tile([&]() INLINE {
        SumsOf<Columns> sums = {};
        consumer.for_each_step([&]() INLINE { take_step(consumer, sums); });
        const PartsOfWarp parts(consumer.params.work_list, consumer.work_tile(), consumer.warp);
        if (parts.gather([&](auto visit) INLINE { visit(sums); })) consumer.store<Columns>(gradient, sums, factor);
    });
}

INLINE inline void consume_divided_roles(Consumer consumer) {
    const Params& params = consumer.params;
    if (consumer.warp < 4) {
        consume_in_role<Config::value_dim>(consumer, params.d_v, params.value_factor(), take_values_step);
    } else {
        consume_in_role<Config::head_dim>(consumer, params.d_k, params.key_factor(), take_keys_step);
    }
}
