// The consumers of a tile of 128 keys. Each has dK and dV of 64 of them, and half of dQ, which needs the other's dS too.
#pragma once
#include "backward/sm90/consumer.cuh"

INLINE inline void take_step(const Consumer& consumer, KeySums& d_k, ValueSums& d_v) {
    const Shared& shared = consumer.shared;
    const u32 own_keys = consumer.warp / 4 * 64 * 128;
    Scores factors;
    Scores gradients;
    Rounded weights;
    Rounded rounded_gradients;

    // The exponentials run beside the second product.
    start_dot_products<Config::head_dim, Config::negative_scale ? -1 : 1>(factors, shared.key() + own_keys, consumer.queries());
    consumer.await_d_outs();
    start_dot_products<Config::value_dim>(gradients, shared.value() + own_keys, consumer.d_outs());  // Already fenced.
    wgmma_wait<1>();
    pin(factors.values);
    const auto step = consumer.scores();
    step.weigh(factors, weights);
    pin(factors.values);
    // This returns at once, but its branch keeps ptxas from hoisting the wait for dP above the exponentials. A
    // derivative's own branches do that.
    if (!has_derivative) consumer.await_d_outs();  // Spare wait: see above.
    wgmma_wait<0>();
    pin(gradients.values);
    step.differentiate(factors, gradients);
    step.round_weights(factors, weights);
    gradients.round_into<Element>(rounded_gradients);
    pin(weights);
    pin(rounded_gradients);

    // dV covers the wait for the other consumer, and dK the staging of dQ.
    share_gradients(shared.gradients(consumer.steps_done), consumer.first_key(), rounded_gradients);
    start_key_sums(d_v, weights, consumer.d_outs());  // Spare commit: it is waited for with dQ.
    fence_async_proxy();
    sync_consumers();
    QuerySums<0> d_q;
    d_q.start(shared, consumer.warp / 4, consumer.steps_done);  // Already fenced.
    start_key_sums(d_k, rounded_gradients, consumer.queries());  // Already fenced.
    wgmma_wait<1>();
    consumer.release_d_outs();
    d_q.stage(shared, consumer.warp, consumer.steps_done);
    wgmma_wait<0>();
    pin(d_k.values);
    pin(d_v.values);
    consumer.release_queries();
    add_later_rounds(shared, consumer.warp, consumer.steps_done);
}

INLINE inline void consume_divided_keys(Consumer consumer) {
    const Params& params = consumer.params;
    consumer.for_each_work_tile([&]() INLINE {
        KeySums d_k = {};
        ValueSums d_v = {};
        consumer.for_each_step([&]() INLINE { take_step(consumer, d_k, d_v); });
        const auto for_each_fragment = [&](auto visit) INLINE {
            visit(d_k);
            visit(d_v);
        };
        if (!PartsOfWarp(params.work_list, consumer.work_tile(), consumer.warp).gather(for_each_fragment)) return;
        consumer.store<Config::head_dim>(params.d_k, d_k, params.key_factor());
        consumer.store<Config::value_dim>(params.d_v, d_v, params.value_factor());
    });
}
