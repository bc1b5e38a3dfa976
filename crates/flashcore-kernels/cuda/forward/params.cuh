// What every attention kernel is told at run time. `gpu/params.rs` has the same layout.
#pragma once
#include "attention/rules.cuh"
#include "forward/results.cuh"
#include "schedule/work.cuh"

struct Params {
    Operand<const Element> q, k, v;
    Results results;
    Scoring scoring;
    Work work;

    // A row past the tile's end is never stored, and copies the last so that its reads stay in bounds.
    INLINE QueryRules rules(const Tile& tile, int row) const {
        return {scoring, work.window, tile.sequence, tile.head(row), min(tile.position(row), tile.last_position())};
    }
};
