// The user's rules that this kernel is compiled for. A rule that it does not have is an empty routine.
#pragma once
#include "config.cuh"
#include "expression/evaluate.cuh"

struct RuleList {
    static constexpr u32 at(int index) { return Config::routines(index); }
};

using ScoreRule = Routine<RuleList, 0>;
// Its derivative by the score, if `Config::rule_has_slope`.
using ScoreRuleSlope = Routine<RuleList, 1>;

INLINE inline bool mask_rule_shows(const Captures& captures, const Indices& at) {
    return Routine<RuleList, 2>::bits<Precision::exact>(captures, at, 0.0f);
}
