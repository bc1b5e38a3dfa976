// Matrices of 16x16 in a warp's registers, and their products on the tensor cores.
//
// An accumulator, the A operand and the transposed B operand of `mma.sync` all have one layout. So a result can be
// either factor of the next product, and swapping the factors transposes a product for nothing.
#pragma once
#include "config.cuh"
#include "flashcore/float8.cuh"
#include "flashcore/fragment.cuh"
#include "flashcore/mma.cuh"

// In f32.
struct Square {
    static constexpr int count = 8;
    float values[count];

    static int row(int at) { return lane_index() / 4 + 8 * (at / 2 % 2); }

    static int column(int at) { return 2 * (lane_index() % 4) + 8 * (at / 4) + at % 2; }

    template <class Value> INLINE static Square of(Value value) {
        Square square;
        UNROLL
        for (int at = 0; at < count; ++at) square.values[at] = value(at);
        return square;
    }

    static Square filled(float value) { return of([&](int) { return value; }); }

    // Each row holds its one of 16 numbers.
    static Square by_row(const float* numbers) { return of([&](int at) { return numbers[row(at)]; }); }

    // The same, from the numbers of this lane's two rows.
    static Square by_row(float top, float bottom) { return of([&](int at) { return at / 2 % 2 ? bottom : top; }); }

    // Each column holds its one of 16 numbers, which start at a multiple of 8 bytes.
    static Square by_column(const float* numbers) {
        const float2 left = *reinterpret_cast<const float2*>(numbers + column(0));
        const float2 right = *reinterpret_cast<const float2*>(numbers + column(4));
        return {{left.x, left.y, left.x, left.y, right.x, right.y, right.x, right.y}};
    }

    float operator[](int at) const { return values[at]; }

    // Element by element.
    Square operator*(const Square& other) const { return of([&](int at) { return values[at] * other[at]; }); }

    Square operator*(float factor) const { return *this * filled(factor); }

    Square operator+(const Square& other) const { return of([&](int at) { return values[at] + other[at]; }); }

    Square operator-(const Square& other) const { return of([&](int at) { return values[at] - other[at]; }); }

    // Every element becomes the sum of its row.
    Square row_sums() const {
        return by_row(sum_across_row(values[0] + values[1] + values[4] + values[5]), sum_across_row(values[2] + values[3] + values[6] + values[7]));
    }

    // Writes `finish(sum)` of each of the first `columns` columns.
    template <class Finish> INLINE void store_column_sums(float* to, int columns, Finish finish) const {
        // The lanes that share columns exchange halves of their sums, so that each is left with one.
        const auto fold = [](float low, float high, int distance) {
            const bool keeps_high = lane_index() & distance;
            return (keeps_high ? high : low) + __shfl_xor_sync(all_lanes, keeps_high ? low : high, distance);
        };
        const float left = fold(values[0] + values[2], values[1] + values[3], 4);
        const float right = fold(values[4] + values[6], values[5] + values[7], 4);
        const float half = fold(left, right, 8), sum = half + __shfl_xor_sync(all_lanes, half, 16);
        const int own = column(0) + lane_index() / 4 % 2 + (lane_index() & 8);
        if (lane_index() < 16 && own < columns) to[own] = finish(sum);
    }

    Square transposed() const {
        const int group = lane_index() / 4;
        const bool is_odd = group % 2;
        const int source = 8 * (lane_index() % 4) + group / 2;
        Square result;
        UNROLL
        for (int quarter = 0; quarter < 4; ++quarter) {
            // Odd rows send their pair in the other order, so that each shuffle carries a value that every lane wants.
            const float *pair = values + 2 * (quarter / 2 + quarter % 2 * 2);
            const float first = __shfl_sync(all_lanes, is_odd ? pair[1] : pair[0], source + 4 * is_odd);
            const float second = __shfl_sync(all_lanes, is_odd ? pair[0] : pair[1], source + 4 * !is_odd);
            result.values[2 * quarter] = is_odd ? second : first;
            result.values[2 * quarter + 1] = is_odd ? first : second;
        }
        return result;
    }
};

template <class T> struct TermsOf {
    using Type = T;
    static constexpr int count = 1;
};

// Three bf16 terms hold all 24 bits of an f32.
template <> struct TermsOf<float> {
    using Type = bf16;
    static constexpr int count = 3;
};

// A square as an operand of the tensor cores, at the precision of the call's type: a sum of 16-bit terms, largest first.
struct Factor {
    using Term = TermsOf<Config::Element>::Type;
    static constexpr int count = TermsOf<Config::Element>::count;
    u32 terms[count][4];

    static Factor of(const Square& square) {
        Factor factor;
        UNROLL
        for (int pair = 0; pair < 4; ++pair) {
            float2 rest = {square[2 * pair], square[2 * pair + 1]};
            UNROLL
            for (int term = 0; term < count; ++term) {
                factor.terms[term][pair] = pack<Term>(rest.x, rest.y);
                const float2 taken = unpack<Term>(factor.terms[term][pair]);
                rest = {rest.x - taken.x, rest.y - taken.y};
            }
        }
        return factor;
    }

    // Zeroes the elements for which `keeps(row, column)` is false.
    template <class Keeps> INLINE Factor masked(Keeps keeps) const {
        Factor result;
        UNROLL
        for (int pair = 0; pair < 4; ++pair) {
            const int row = Square::row(2 * pair), column = Square::column(2 * pair);
            const u32 mask = (keeps(row, column) ? 0xffff : 0) | (keeps(row, column + 1) ? 0xffff0000 : 0);
            UNROLL
            for (int term = 0; term < count; ++term) result.terms[term][pair] = terms[term][pair] & mask;
        }
        return result;
    }
};

// Given one long run of products, ptxas prepares their operands so far ahead that it may spill. Steps that are kept apart
// each stand behind a branch, which is always taken but which it cannot see through. Split operands always need that.
enum class Steps { interleaved, apart };

// Calls `work(step)` for each of `Count` steps, unrolled.
template <int Count, Steps Order = Steps::interleaved, class Work> INLINE inline void for_each_step(Work work) {
    static_assert(Count <= 32, "a block has at least 32 threads");
    constexpr bool is_interleaved = Order == Steps::interleaved && Factor::count == 1;
    UNROLL
    for (int step = 0; step < Count; ++step) {
        if (is_interleaved || step < blockDim.x) work(step);
    }
}

// sum + a bᵀ.
inline Square multiply(const Factor& a, const Factor& b, const Square& sum = {}) {
    // Tensor cores round their sums toward zero. At f32's precision that drifts over many steps, so a split product is
    // summed apart, from its smallest terms up. Those below 2^-24 of it are left out.
    constexpr bool is_split = Factor::count > 1;
    Square product = is_split ? Square{} : sum;
    UNROLL
    for (int order = Factor::count - 1; order >= 0; --order) {
        UNROLL
        for (int term = 0; term <= order; ++term) {
            const u32 (&right)[4] = b.terms[order - term];
            mma<Factor::Term>(product.values, a.terms[term], right[0], right[2]);
            mma<Factor::Term>(product.values + 4, a.terms[term], right[1], right[3]);
        }
    }
    return is_split ? sum + product : product;
}
