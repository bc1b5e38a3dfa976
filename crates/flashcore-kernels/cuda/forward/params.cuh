// What every attention kernel is told at run time. `gpu/params.rs` has the same layout.
#pragma once
#include "attention/rules.cuh"
#include "forward/results.cuh"
#include "schedule/work.cuh"

using QueryElement = Config::QueryElement;
using CacheElement = Config::CacheElement;
// What tensor cores multiply in QK^T and in PV. Narrower values are widened to these, which is exact.
using KeyFactor = Config::KeyFactor;
using ValueFactor = Config::ValueFactor;

struct Params {
    Operand<const QueryElement> q;
    Operand<const CacheElement> k, v;
    Results results;
    Scoring scoring;
    Work work;

    // A row past the tile's end is never stored, and copies the last so that its reads stay in bounds.
    INLINE QueryRules rules(const Tile& tile, int row) const {
        return {scoring, work.window, tile.sequence, tile.head(row), min(tile.position(row), tile.last_position())};
    }
};
