// Adds logits' gradients to those of the captured tables that the score rule looks up.
#pragma once
#include "backward/params.cuh"

struct LookupList {
    static constexpr u32 at(int index) { return Config::lookup_routines(index); }
};

// One thread's. Neighbouring scores often read the same entry, so it adds a run of those at once.
template <Precision Wanted> class TableSums {
    u32 places[Config::lookups + 1] = {};
    float sums[Config::lookups + 1] = {};

    template <int Lookup> INLINE void flush_one(const Params& params) {
        constexpr u32 table = Config::lookup_tables(Lookup);
        if (sums[Lookup] != 0.0f) params.table_sums[table].add(places[Lookup], sums[Lookup] * params.value_factor());
        sums[Lookup] = 0.0f;
    }

  public:
    // `score` is what the rule was given.
    template <int Lookup = 0> INLINE void add(const Params& params, const Indices& at, float score, float d_logit) {
        if constexpr (Lookup < Config::lookups) {
            // A hidden score's derivative may be anything.
            if (d_logit == 0.0f) return;
            const Captures& captures = params.scoring.captures;
            const u32 place = Routine<LookupList, 2 * Lookup + 1>::template bits<Wanted>(captures, at, score);
            if (place != places[Lookup]) flush_one<Lookup>(params);
            places[Lookup] = place;
            sums[Lookup] += d_logit * Routine<LookupList, 2 * Lookup>::template value<Wanted>(captures, at, score);
            add<Lookup + 1>(params, at, score, d_logit);
        }
    }

    template <int Lookup = 0> INLINE void flush(const Params& params) {
        if constexpr (Lookup < Config::lookups) {
            flush_one<Lookup>(params);
            flush<Lookup + 1>(params);
        }
    }
};
