// What `delta_prepare.cu` leaves in the workspace for each chunk and head, as offsets in bytes.
//
// The start of a record is also the start of a stage of `delta_scan.cu`, which copies it as it is.
#pragma once
#include "delta/decay.cuh"
#include "delta/tile.cuh"

// What `delta_gradients.cu` needs of each token.
struct TokenScalars {
    // The query's includes the call's scale.
    float query_norms[chunk_tokens], key_norms[chunk_tokens], betas[chunk_tokens];
    // With a decay for each head: the decay from the chunk's start through the token, and from behind it to the end.
    float prefixes[chunk_tokens], suffixes[chunk_tokens];
};

namespace record {
constexpr u32 key_tile_bytes = key_steps * square_bytes<Element>;
// All of the initial state's gradient goes through the sequence's first decay, and a steep one would take K⁺ and Q⁺ out of
// f16's range. So there the scans apply it to the state in f32, and only `TokenScalars` include it.
constexpr bool omits_first_decay = Config::backward && is_same<Element, f16>;
constexpr u32 vector_bytes = chunk_tokens * sizeof(float);

// The tiles of Mᵀ and Pᵀ.
constexpr u32 inverse = 0, scores = square_bytes<Element>;
// The whole chunk's decay: one for each key column, or just one.
constexpr u32 decay = 2 * square_bytes<Element>;
// With a decay for each head, K⁺, W⁻ and Q⁺ are the call's own k and q times these numbers for each token.
constexpr u32 read_weights = decay + vector_bytes, write_weights = read_weights + vector_bytes;
constexpr u32 query_weights = write_weights + vector_bytes;
// With a decay for each key column they are tiles of the record. Otherwise a stage has k and q in these places.
constexpr u32 read_keys = Config::decay_per_key ? decay + key_columns * sizeof(float) : query_weights + vector_bytes;
constexpr u32 write_keys = read_keys + (Config::decay_per_key ? key_tile_bytes : 0);
constexpr u32 queries = write_keys + key_tile_bytes;

// The rest is only for the backward pass: `TokenScalars`, and with a decay for each head the tile of Γᵀ.
constexpr u32 scalars = Config::decay_per_key ? queries + key_tile_bytes : read_keys;
constexpr u32 pair_decays = scalars + sizeof(TokenScalars);
constexpr u32 bytes = Config::backward ? pair_decays + (Config::decay_per_key ? 0 : square_bytes<Element>) : scalars;
static_assert(bytes == Config::record_bytes);

// That of the chunk with this number in the head's sequence.
inline u8* of(const Head& head, int chunk) {
    const i64 number = head.params.batch.first_segment<chunk_tokens>(head.sequence) + chunk;
    return head.params.workspace.records + (number * head.params.heads + head.index) * bytes;
}
}

// The two checkpoints of a span.
enum class Checkpoint { state_before, gradient_after };

// A tile of 16 value columns by all key columns of one of them.
inline u8* checkpoint_tile(const Head& head, int span, Checkpoint which, int value_step) {
    const i64 number = head.params.batch.first_segment<span_tokens>(head.sequence) + span;
    const i64 checkpoint = 2 * (number * head.params.heads + head.index) + int(which);
    return head.params.workspace.checkpoints + (checkpoint * value_steps + value_step) * record::key_tile_bytes;
}
