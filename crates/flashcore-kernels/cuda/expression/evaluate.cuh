// Evaluates a user's routine. That comes as a list of numbers in `Config`, which templates unfold at compile time, so no
// text of the user's is ever compiled. `src/expression/node.rs` says what each operation means.
#pragma once
#include "attention/branchless.cuh"

constexpr int max_tables = 8;

struct Captures {
    const void* tables[max_tables];
    u32 words[96];
};

struct Indices {
    int sequence, head, query, key;
    // `key - query`, which a caller that knows part of it at compile time has for one addition. It is exact up to 2^24.
    float distance;
};

// Tensor-core kernels round their weights to 16 bits, so the hardware's approximations are good enough for them.
enum class Precision { approximate, exact };

enum class Op : u32 {
    score, sequence, head, query, key, int_literal, float_literal, int_word, float_word,
    load_f16, load_bf16, load_f32, load_int, load_bool, load_low, load_high, copy, to_float, to_int, to_long, int_abs,
    abs, negate, floor, round, round_to_f16, round_to_bf16, sqrt, exp, exp2, log, log2, log10, tanh, sigmoid, principal_angle,
    int_add, int_sub, int_mul, int_div, int_rem, int_min, int_max, bit_and, bit_or, bit_xor, int_less, int_at_most, int_equal,
    long_to_float, saturate, add, sub, mul, div, fmod, pow, min, max, less, at_most, equal,
    select,
    long_add, long_sub, long_mul, long_div, long_pow, long_less,
};

// Both round down. The divisor is kept from 0 and -1, where the hardware's result is not defined.
INLINE inline int floor_remainder(int a, int b) {
    const int remainder = a % (b == 0 || b == -1 ? 1 : b);
    return remainder != 0 && (remainder ^ b) < 0 ? remainder + b : remainder;
}

template <class Int> INLINE inline Int floor_quotient(Int a, Int b) {
    const Int divisor = b == 0 || b == -1 ? 1 : b;
    const Int quotient = a / divisor - (a % divisor != 0 && (a ^ b) < 0);
    return b == 0 ? 0 : b == -1 ? Int(0 - u64(a)) : quotient;
}

INLINE inline u64 whole_power(u64 base, i64 exponent) {
    // Shifts come as these.
    if (base == 2) return u64(exponent) < 64 ? 1ull << exponent : 0;
    if (exponent < 0 && base != 1 && i64(base) != -1) return 0;
    u64 power = 1;
    for (u64 bits = exponent < 0 ? exponent & 1 : exponent; bits != 0; bits >>= 1) {
        if (bits & 1) power *= base;
        base *= base;
    }
    return power;
}

INLINE inline u64 join_words(u32 low, u32 high) { return u64(high) << 32 | low; }

template <Op What> INLINE inline u64 long_function(u64 a, u64 b) {
    if constexpr (What == Op::long_add) return a + b;
    if constexpr (What == Op::long_sub) return a - b;
    if constexpr (What == Op::long_mul) return a * b;
    if constexpr (What == Op::long_div) return floor_quotient<i64>(a, b);
    if constexpr (What == Op::long_pow) return whole_power(a, b);
    return i64(a) < i64(b);
}

// The same angle from -pi to pi. Whole turns are dropped from each exact piece of x / 2pi, so a large angle keeps its digits.
INLINE inline float principal_angle(float x) {
    constexpr float turns_in_a_radian[] = {1.5915494e-01f, 6.4206382e-09f, 7.342739e-17f, 1.5185067e-24f};
    float turns = 0.0f;
#pragma unroll
    for (int piece = 3; piece >= 0; --piece) {
        const float product = __fmul_rn(x, turns_in_a_radian[piece]);
        const float error = fmaf(x, turns_in_a_radian[piece], -product);
        turns += (error - rintf(error)) + (product - rintf(product));
        turns -= rintf(turns);
    }
    return turns * 6.283185307f;
}

// As fmodf, and as exact. It takes 20 bits of the quotient at a time, so one turn of the loop is usually enough.
INLINE inline float truncated_remainder(float x, float y) {
    constexpr float radix = 1 << 20;
    float rest = fabsf(x);
    if (!(rest < infinity() && fabsf(y) > 0.0f)) return infinity() - infinity();
    while (rest >= fabsf(y)) {
        float step = fabsf(y);
        while (rest >= step * radix) step *= radix;
        rest = fmaf(-truncf(__fdiv_rn(rest, step)), step, rest);
        if (rest < 0.0f) rest += step;
    }
    return copysignf(rest, x);
}

// The base is not negative.
template <bool IsExact> INLINE inline float branchless_power(float x, float y) {
    const float power = IsExact ? exp2f(y * log2f(x)) : fast_exp2(y * fast_log2(x));
    return select(y == 0.0f || x == 1.0f, 1.0f, power);
}

template <Op What> INLINE inline u32 int_function(u32 a, u32 b) {
    if constexpr (What == Op::int_add) return a + b;
    if constexpr (What == Op::int_sub) return a - b;
    if constexpr (What == Op::int_mul) return a * b;
    if constexpr (What == Op::int_div) return floor_quotient<int>(a, b);
    if constexpr (What == Op::int_rem) return floor_remainder(a, b);
    if constexpr (What == Op::int_min) return min(int(a), int(b));
    if constexpr (What == Op::int_max) return max(int(a), int(b));
    if constexpr (What == Op::bit_and) return a & b;
    if constexpr (What == Op::bit_or) return a | b;
    if constexpr (What == Op::bit_xor) return a ^ b;
    if constexpr (What == Op::int_less) return int(a) < int(b);
    if constexpr (What == Op::int_at_most) return int(a) <= int(b);
    return a == b;
}

// A decisive value is rounded at each step, as on the host. Only it may take a path that depends on its operands.
template <Op What, bool IsExact, bool IsDecisive> INLINE inline float float_function(float x, float y) {
    constexpr bool is_exact = IsExact || IsDecisive;
    float result = x;
    if constexpr (What == Op::abs) result = fabsf(x);
    if constexpr (What == Op::negate) result = -x;
    if constexpr (What == Op::floor) result = floorf(x);
    if constexpr (What == Op::round) result = rintf(x);
    if constexpr (What == Op::round_to_f16) result = widen(narrow<f16>(x));
    if constexpr (What == Op::round_to_bf16) result = widen(narrow<bf16>(x));
    if constexpr (What == Op::sqrt && IsDecisive) result = __fsqrt_rn(x);
    if constexpr (What == Op::sqrt && !IsDecisive) asm("sqrt.approx.f32 %0, %0;" : "+f"(result));
    if constexpr (What == Op::exp) result = is_exact ? expf(x) : fast_exp2(x * log2_e);
    if constexpr (What == Op::log) result = is_exact ? logf(x) : fast_log2(x) * ln_2;
    if constexpr (What == Op::exp2) result = is_exact ? exp2f(x) : fast_exp2(x);
    if constexpr (What == Op::log2) result = is_exact ? log2f(x) : fast_log2(x);
    if constexpr (What == Op::log10) result = is_exact ? log10f(x) : fast_log2(x) * 0.30102999566f;
    if constexpr (What == Op::principal_angle) result = principal_angle(x);
    if constexpr (What == Op::tanh) result = is_exact ? exact_tanh(x) : polynomial_tanh(x);
    if constexpr (What == Op::sigmoid) result = fast_reciprocal(1.0f + (is_exact ? expf(-x) : fast_exp2(-x * log2_e)));
    if constexpr (What == Op::add) result = IsDecisive ? __fadd_rn(x, y) : x + y;
    if constexpr (What == Op::sub) result = IsDecisive ? __fsub_rn(x, y) : x - y;
    if constexpr (What == Op::mul) result = IsDecisive ? __fmul_rn(x, y) : x * y;
    if constexpr (What == Op::div) result = is_exact ? __fdiv_rn(x, y) : x * fast_reciprocal(y);
    if constexpr (What == Op::fmod) result = truncated_remainder(x, y);
    if constexpr (What == Op::pow) result = IsDecisive ? powf(x, y) : branchless_power<IsExact>(x, y);
    if constexpr (What == Op::min) asm("min.NaN.f32 %0, %0, %1;" : "+f"(result) : "f"(y));
    if constexpr (What == Op::max) asm("max.NaN.f32 %0, %0, %1;" : "+f"(result) : "f"(y));
    return result;
}

// The routine at `Index` of a list. `List::at` gives each routine's count of nodes, and then three words for each node.
template <class List, int Index> class Routine {
    static constexpr int find_start() {
        int start = 0;
        for (int skipped = 0; skipped < Index; ++skipped) start += 1 + 3 * List::at(start);
        return start;
    }

    static constexpr int start = find_start();
    static constexpr int count = List::at(start);

    struct State {
        const Captures& captures;
        const Indices& at;
        float score;
        u32 values[count + 1];
    };

    static constexpr Op op_of(int node) { return Op(List::at(start + 1 + 3 * node) & 0xff); }
    static constexpr int first_operand(int node) { return List::at(start + 1 + 3 * node) >> 16; }
    static constexpr int second_operand(int node) { return List::at(start + 2 + 3 * node) & 0xffff; }

    // 1 for the node `key - query`, -1 for `query - key`, and else 0.
    static constexpr int sign_of_distance(int node) {
        if (op_of(node) != Op::int_sub) return 0;
        const Op first = op_of(first_operand(node));
        const Op second = op_of(second_operand(node));
        return first == Op::key && second == Op::query ? 1 : first == Op::query && second == Op::key ? -1 : 0;
    }

    // Nearly every bias converts a distance, and conversions run at a fraction of the rate of additions.
    template <int Node> INLINE static float as_float(const State& state) {
        constexpr int sign = sign_of_distance(Node);
        constexpr bool is_magnitude = op_of(Node) == Op::int_abs && sign_of_distance(first_operand(Node)) != 0;
        if constexpr (sign != 0) return sign > 0 ? state.at.distance : 0.0f - state.at.distance;
        if constexpr (is_magnitude) return fabsf(state.at.distance);
        return float(int(state.values[Node]));
    }

    template <Precision Wanted, int Node> INLINE static u32 value_of(const State& state) {
        constexpr u32 head = List::at(start + 1 + 3 * Node);
        constexpr u32 rest = List::at(start + 2 + 3 * Node);
        constexpr u32 immediate = List::at(start + 3 + 3 * Node);
        constexpr Op op = Op(head & 0xff);
        constexpr bool is_decisive = head >> 8 & 1;
        if constexpr (op <= Op::float_word) {
            const int indices[] = {__float_as_int(state.score), state.at.sequence, state.at.head, state.at.query, state.at.key};
            if constexpr (op <= Op::key) return indices[u32(op)];
            if constexpr (op == Op::int_word || op == Op::float_word) return state.captures.words[immediate];
            return immediate;
        }
        const u32 a = state.values[head >> 16];
        const u32 b = state.values[rest & 0xffff];
        const float x = __uint_as_float(a);
        const float y = __uint_as_float(b);
        if constexpr (op >= Op::load_f16 && op <= Op::load_high) {
            const void* table = state.captures.tables[immediate];
            if constexpr (op == Op::load_f16) return __float_as_uint(widen(static_cast<const f16*>(table)[a]));
            if constexpr (op == Op::load_bf16) return __float_as_uint(widen(static_cast<const bf16*>(table)[a]));
            if constexpr (op == Op::load_bool) return static_cast<const u8*>(table)[a] != 0;
            const u32* entry = static_cast<const u32*>(table) + a;
            // Both words of an entry then share one load.
            if constexpr (op >= Op::load_low) return *reinterpret_cast<const u64*>(entry) >> (op == Op::load_low ? 0 : 32);
            return *entry;
        }
        if constexpr (op >= Op::long_add) {
            const u64 second = join_words(state.values[rest >> 16], state.values[immediate >> 16]);
            return long_function<op>(join_words(a, b), second) >> 32 * (immediate & 1);
        }
        if constexpr (op == Op::to_long) return __float2ll_rz(x) >> 32 * immediate;
        if constexpr (op == Op::long_to_float) return __float_as_uint(float(i64(join_words(a, b))));
        if constexpr (op == Op::saturate) return int(b) == int(a) >> 31 ? a : (int(b) >> 31) ^ 0x7fffffff;
        if constexpr (op == Op::to_float) return __float_as_uint(is_decisive ? float(int(a)) : as_float<(head >> 16)>(state));
        if constexpr (op == Op::to_int) return __float2int_rz(x);
        if constexpr (op == Op::int_abs) return int(a) < 0 ? 0u - a : a;
        if constexpr (op >= Op::int_add && op <= Op::int_equal) return int_function<op>(a, b);
        if constexpr (op == Op::less) return x < y;
        if constexpr (op == Op::at_most) return x <= y;
        if constexpr (op == Op::equal) return x == y;
        if constexpr (op == Op::select) return a ? b : state.values[rest >> 16];
        return __float_as_uint(float_function<op, Wanted == Precision::exact, is_decisive>(x, y));
    }

    // By halves, which keeps the templates shallow.
    template <Precision Wanted, int First, int End> INLINE static void run(State& state) {
        if constexpr (End - First == 1) {
            state.values[First] = value_of<Wanted, First>(state);
        } else if constexpr (End > First) {
            run<Wanted, First, (First + End) / 2>(state);
            run<Wanted, (First + End) / 2, End>(state);
        }
    }

  public:
    template <Precision Wanted> INLINE static u32 bits(const Captures& captures, const Indices& at, float score) {
        State state{captures, at, score, {}};
        run<Wanted, 0, count>(state);
        return state.values[count > 0 ? count - 1 : 0];
    }

    template <Precision Wanted> INLINE static float value(const Captures& captures, const Indices& at, float score) {
        return __uint_as_float(bits<Wanted>(captures, at, score));
    }
};
