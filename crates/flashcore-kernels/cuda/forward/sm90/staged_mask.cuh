// Stages a dense mask or bias in shared memory, which takes its global loads off the softmax's critical path.
//
// Each consumer has a producer warp and one stage of its own. The warp copies the aligned 16-byte pieces that cover each
// row of a step, so a row of any alignment lies in the stage at the same **skew** from a piece's start as in global memory.
// A mask whose rows are not contiguous is copied entry by entry. A boolean mask is then packed to one bit for each key.
#pragma once
#include "flashcore/float8.cuh"
#include "flashcore/mma.cuh"
#include "forward/sm90/consumer.cuh"

// One piece more than a step's entries fill leaves room for the skew.
constexpr int mask_pieces = tile_keys * sizeof(MaskElement) / 16 + 1;

// Word c of a row of bits holds the entries at the positions 8j + c as its bits j, so a thread finds all of its keys in two
// words. The even words of all rows come first and then the odd ones, which keeps the lanes' loads in different banks.
inline u32 offset_of_bits(u32 row, u32 word) { return (word % 2 * consumer_rows + row) * 16 + word / 2 * 4; }

using MaskPipeline = StagedPipeline<1>;

inline MaskPipeline mask_pipeline_of(u32 consumer) {
    const u32 barriers_at = Config::mask_barriers_at + consumer * Pipeline<1>::barrier_bytes;
    return {Config::mask_at + consumer * Config::mask_bytes, Config::mask_bytes, barriers_at, "pipeline of the mask"};
}

// The rows of the mask that one consumer needs. Packed heads that share the mask share its staged rows too.
struct MaskRows {
    const Masks& masks;
    const Tile& tile;
    int first_row;

    bool heads_share() const { return Config::packed_heads > 1 && masks.dense.plane_stride == 0; }

    // A row past the tile's end takes the last one's.
    int staged_row(int row_of_tile) const {
        const u32 row = min(row_of_tile, tile.rows() - 1);
        return heads_share() ? row / Config::packed_heads - u32(first_row) / Config::packed_heads : row - first_row;
    }

    int count() const { return staged_row(first_row + consumer_rows - 1) + 1; }

    bool are_contiguous() const { return masks.dense.column_stride == 1; }

    // Steps start at multiples of 16 bytes from a contiguous row's start, so they all have the same skew.
    u32 skew(int staged) const { return are_contiguous() ? u32(address(staged)) % 16 : 0; }

    // The address of the row's entry for key 0.
    u64 address(int staged) const {
        const int row = first_row + staged * (heads_share() ? Config::packed_heads : 1);
        return u64(masks.entry(tile.sequence, tile.head(row), tile.position(row), 0));
    }
};

// These two copy the entries of `keys` keys from `first_key` on. Here eight lanes copy each row.
INLINE inline void copy_contiguous_rows(u32 to, const MaskRows& rows, int first_key, int keys) {
    const int lane = lane_index();
    const int count = rows.count();
    const u64 addresses[2] = {rows.address(lane), rows.address(lane + 32)};
    const int entry_bytes = keys * sizeof(MaskElement);
    const int own_offset = 16 * (lane % 8);
#pragma unroll 2
    for (int first = 0; first < count; first += 4) {
        const int row = first + lane / 8;
        const u64 address = __shfl_sync(all_lanes, first < 32 ? addresses[0] : addresses[1], row % 32);
        const int bytes = row < count ? int(address % 16) + entry_bytes - own_offset : 0;
        const u8* from = reinterpret_cast<const u8*>(address / 16 * 16) + u64(first_key) * sizeof(MaskElement) + own_offset;
        UNROLL
        for (int piece = 0; piece < mask_pieces; piece += 8) {
            if (piece + lane % 8 >= mask_pieces) continue;
            copy_piece(to + row * Config::mask_row_bytes + own_offset + 16 * piece, from + 16 * piece, max(0, min(bytes - 16 * piece, 16)));
        }
    }
    wait_for_copies();
}

// Here each lane copies its own rows, so the loads of a transposed mask coalesce.
INLINE inline void copy_strided_rows(u32 to, const MaskRows& rows, int first_key, int keys) {
    const i64 stride = rows.masks.dense.column_stride;
    // Loads that are issued together share their latency.
    constexpr int batch = 8;
    struct alignas(batch * sizeof(MaskElement) < 16 ? 8 : 16) Entries {
        MaskElement each[batch];
    };
    NO_UNROLL
    for (int row = lane_index(); row < rows.count(); row += 32) {
        const MaskElement* from = reinterpret_cast<const MaskElement*>(rows.address(row)) + first_key * stride;
        Entries* staged = shared_array<Entries>(to - shared_base() + row * Config::mask_row_bytes);
        NO_UNROLL
        for (int key = 0; key < tile_keys; key += batch) {
            Entries entries;
            UNROLL
            for (int at = 0; at < batch; ++at) entries.each[at] = take_mask_entry(from, stride, key + at < keys);
            staged[key / batch] = entries;
        }
    }
}

// Packs the copied row of bytes at `from` into the stage's row of bits.
INLINE inline void pack_mask_row(u32 from, u32 stage, int row) {
    static_assert(!Config::stages_mask || !Config::boolean_mask || 16 * mask_pieces <= 8 * 32);
    // Byte b of `gathered[h][o]` is byte o of word 4h + b.
    u32 gathered[2][4] = {};
    UNROLL
    for (int piece = 0; piece < mask_pieces && piece < 16; ++piece) {
        const uint4 loaded = load_shared_piece(from + 16 * piece);
        const u32 entries[4] = {loaded.x, loaded.y, loaded.z, loaded.w};
        UNROLL
        for (int at = 0; at < 4; ++at) {
            const int bit = 2 * piece + at / 2;
            const u32 are_true = ((entries[at] & 0x7f7f7f7f) + 0x7f7f7f7f | entries[at]) & 0x80808080;
            gathered[at % 2][bit / 8] += are_true >> (7 - bit % 8);
        }
    }
    const auto word = [&](int index) INLINE {
        const u32 (&bytes)[4] = gathered[index / 4];
        const u32 pair = 0x40 + 0x11 * (index % 4);
        return permute_bytes(permute_bytes(bytes[0], bytes[1], pair), permute_bytes(bytes[2], bytes[3], pair), 0x5410);
    };
    store_shared_piece(stage + offset_of_bits(row, 0), {word(0), word(2), word(4), word(6)});
    store_shared_piece(stage + offset_of_bits(row, 1), {word(1), word(3), word(5), word(7)});
}

// The work of the producer warp that serves `consumer`, for one tile in which that has rows.
INLINE inline void stage_mask(const Params& params, MaskPipeline& pipeline, const Tile& tile, int consumer) {
    const MaskRows rows{params.scoring.masks, tile, consumer_rows * consumer};
    NO_UNROLL
    for (KeyTiles keys(params.work, tile); keys.advance(params.work, tile);) {
        if (!keys.needs_dense()) continue;
        const auto copy_rows = [&](u32 to) INLINE {
            const int valid_keys = min(tile.sequence.keys - keys.first_key(), tile_keys);
            if (rows.are_contiguous()) return copy_contiguous_rows(to, rows, keys.first_key(), valid_keys);
            copy_strided_rows(to, rows, keys.first_key(), valid_keys);
        };
        if constexpr (Config::boolean_mask) {
            // The bytes have a buffer of their own, so they are copied while the consumer still holds the last step's bits.
            const u32 copied = shared_base() + Config::copied_mask_at + consumer * consumer_rows * Config::mask_row_bytes;
            copy_rows(copied);
            __syncwarp();  // Spare barrier: only on the emulator, where a warp's lanes share their finished `cp.async` copies.
            pipeline.wait_empty();
            NO_UNROLL
            for (int row = lane_index(); row < rows.count(); row += 32) {
                pack_mask_row(copied + row * Config::mask_row_bytes, pipeline.stage(), row);
            }
        } else {
            pipeline.wait_empty();
            copy_rows(pipeline.stage());
        }
        pipeline.publish();
    }
}

// Where a consumer's thread finds its two rows of the mask in the stage.
class StagedMask {
    // With no other rule, one multiply-add scales a dot product and adds its bias.
    static constexpr bool scales_scores = Config::additive_mask && !Config::softcap && !Config::alibi && !Config::score_rule;
    // A row of bits is not addressed by bytes, so there an offset only holds the row and the position within it.
    static constexpr u32 row_bytes = Config::boolean_mask ? 32 : Config::mask_row_bytes;

    // The offset of the thread's first entry in each row.
    u32 offsets[2];

    INLINE void apply_bits(Scores& scores, int half, const u8* stage) const {
        UNROLL
        for (int odd = 0; odd < 2; ++odd) {
            const u32 position = offsets[half] % row_bytes + odd;
            const u32 bits = *reinterpret_cast<const u32*>(stage + offset_of_bits(offsets[half] / row_bytes, position % 8)) >> position / 8;
            UNROLL
            for (int at = odd; at < Scores::values_in_row; at += 2) {
                if (!(bits >> at / 2 & 1)) scores.in_row(half, at) = -infinity();
            }
        }
    }

    template <EntryLoads Loads>
    INLINE void apply_biases(Scores& scores, const StepRules& rules, const u8* stage) const {
        UNROLL
        for (int half = 0; half < 2; ++half) {
            const float scale = rules.rules_of(half).scale;
            const auto change = [&](float score, float bias) INLINE {
                return scales_scores ? scaled_with_bias(score, scale, bias) : with_bias(score, bias);
            };
            apply_contiguous_entries<Loads>(scores, half, reinterpret_cast<const MaskElement*>(stage + offsets[half]), change);
        }
    }

  public:
    INLINE StagedMask(const Params& params, const Tile& tile, int warp) {
        const MaskRows rows{params.scoring.masks, tile, warp / 4 * consumer_rows};
        UNROLL
        for (int half = 0; half < 2; ++half) {
            const int row = rows.staged_row(16 * warp + Scores::row(half));
            offsets[half] = row * row_bytes + rows.skew(row) + Scores::first_column() * sizeof(MaskElement);
        }
    }

    // As `apply_rules`, with the dense mask's entries from the stage.
    INLINE void apply_rules(Scores& scores, const Params& params, const QueryRows& rows, MaskPipeline& pipeline) const {
        const StepRules rules{params, *rows.tile, rows.keys, rows.first_row, 0};
        if (!scales_scores) rules.change_scores(scores);
        if (rows.keys.needs_dense()) {
            const u8* stage = pipeline.data<u8>(pipeline.at);
            pipeline.wait_full();
            if constexpr (Config::boolean_mask) {
                apply_bits(scores, 0, stage);
                apply_bits(scores, 1, stage);
            } else if (__all_sync(all_lanes, (offsets[0] | offsets[1]) % (2 * sizeof(MaskElement)) == 0)) {
                apply_biases<EntryLoads::pairs>(scores, rules, stage);
            } else {
                apply_biases<EntryLoads::single>(scores, rules, stage);
            }
            __syncwarp();
            pipeline.release();
        } else if (scales_scores) {
            rules.change_scores(scores);
        }
        rules.hide_scores(scores);
    }
};
