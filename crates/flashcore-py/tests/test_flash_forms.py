"""FlashAttention's packed arguments, padding helpers and third version, and PyTorch's `varlen_attn`."""

import flashcore
import pytest
import torch
from flashcore import bert_padding, flash_attn_3, flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from reference import assert_rounded, flash_reference


@pytest.fixture
def random(device):
    return lambda *shape: torch.randn(shape, device=device)


@pytest.fixture
def int32(device):
    return lambda *values: torch.tensor(values, dtype=torch.int32, device=device)


def by_chunks(q, k, v, chunk):
    """Causal attention of one sequence, in which each query sees only its own chunk."""
    places = range(len(k) - len(q), len(k))
    keys = [slice(place // chunk * chunk, place + 1) for place in places]
    return torch.cat([flash_reference(row[None], k[seen], v[seen])[0] for row, seen in zip(q, keys, strict=True)])


def test_packed_arguments_keep_the_order_of_options(random, int32):
    qkv, starts = random(2, 9, 3, 4, 16), int32(0, 9, 18)
    options = (0.0, 0.3, True, (4, -1), 2.0, random(4).abs())
    wanted, _ = flash_reference(*qkv.unbind(2), *options[1:])
    assert_rounded(flashcore.flash_attn_qkvpacked_func(qkv, *options), wanted)
    assert_rounded(flashcore.flash_attn_kvpacked_func(qkv[:, :, 0], qkv[:, :, 1:], *options), wanted)
    qkv, wanted = qkv.flatten(0, 1), wanted.flatten(0, 1)
    assert_rounded(flashcore.flash_attn_varlen_qkvpacked_func(qkv, starts, 9, *options), wanted)
    out = flashcore.flash_attn_varlen_kvpacked_func(qkv[:, 0], qkv[:, 1:], starts, starts, 9, 9, *options)
    assert_rounded(out, wanted)
    with pytest.raises(ValueError, match="^kv: expected 5 axes that end in \\[2, heads"):
        flashcore.flash_attn_kvpacked_func(qkv[None, :, 0], qkv[None])
    with pytest.raises(TypeError, match="^cu_seqlens: .* got int64"):
        flashcore.flash_attn_varlen_qkvpacked_func(qkv, starts.long(), 9)


def test_a_padded_batch_is_packed_and_padded_again(random, int32):
    x = random(2, 5, 2, 8).requires_grad_()
    used, unused = int32([0, 1, 1, 0, 0], [1, 1, 1, 1, 0]), int32([0, 0, 0, 1, 0], [0, 0, 0, 0, 0])
    packed, indices, starts, longest, counts = bert_padding.unpad_input(x, used, unused)
    assert (indices.tolist(), starts.tolist(), longest, counts.tolist()) == (
        [1, 2, 3, 5, 6, 7, 8],
        [0, 3, 7],
        4,
        [2, 4],
    )
    out = flash_attn_varlen_func(packed, packed, packed, starts, starts, 4, 4, seqused_q=counts, seqused_k=counts)
    wanted = torch.zeros_like(x)
    for row, tokens in enumerate([slice(1, 3), slice(4)]):
        wanted[row, tokens] = flash_reference(*[x[row, tokens]] * 3)[0]
    assert_rounded(bert_padding.pad_input(out, indices, 2, 5), wanted)
    (gradient,) = torch.autograd.grad(bert_padding.pad_input(packed, indices, 2, 5).sum(), x)
    assert gradient[:, :, 0, 0].equal((used + unused).float())

    lengths = int32([2, 1, 0, 0, 0], [5, 0, 0, 0, 0])
    _, indices, starts, longest = bert_padding.unpad_input_for_concatenated_sequences(x, lengths)
    assert (indices.tolist(), starts.tolist(), longest) == ([0, 1, 2, 5, 6, 7, 8, 9], [0, 2, 3, 8], 5)


@pytest.mark.parametrize("chunk", [0, 3])
@pytest.mark.parametrize("place", ["rows", "cache_batch_idx", "page_table"])
def test_a_cache_with_left_padding(place, chunk, random, int32):
    rows, q, new = random(2, 2, 12, 2, 8), random(2, 2, 4, 8), random(2, 2, 2, 2, 8)
    caches, table = {
        "rows": (rows.clone(), {}),
        "cache_batch_idx": (rows.flip(1), {place: int32(1, 0)}),
        "page_table": (rows.clone().view(2, 6, 4, 2, 8), {place: int32([0, 1, 2], [3, 4, 5])}),
    }[place]
    lengths = {"cache_seqlens": int32(7, 10), "cache_leftpad": int32(5, 0)}
    out = flash_attn_with_kvcache(
        q, *caches, *new, **lengths, **table, causal=True, num_splits=3, attention_chunk=chunk
    )
    for row, keys in enumerate([slice(5, 7), slice(10)]):
        k, v = torch.cat([rows[:, row, keys], new[:, row]], 1)
        assert_rounded(out[row], by_chunks(q[row], k, v, chunk or 12))


def test_the_third_versions_order_and_results(random, int32):
    q, k, v, qv = random(2, 5, 4, 8), random(2, 9, 2, 8), random(2, 9, 2, 24), random(2, 5, 4, 24)
    results = flash_attn_3.flash_attn_func(q, k, v, 0.3, True, return_attn_probs=True, pack_gqa=True, sm_margin=4)
    for got, wanted in zip(results, flash_reference(q, k, v, 0.3, True), strict=True):
        assert_rounded(got, wanted)
    wanted, _ = flash_reference(torch.cat([q, qv], -1), torch.cat([k, v], -1), v)
    assert_rounded(flash_attn_3.flash_attn_func(q, k, v, None, False, qv), wanted)

    qkv = random(1, 6, 8, 8)
    wanted, _ = flash_reference(*qkv.split([4, 2, 2], 2), 0.3)
    assert_rounded(flash_attn_3.flash_attn_qkvpacked_func(qkv, 0.3, num_heads_q=4), wanted)

    packed = [x.flatten(0, 1) for x in (q, k, v)]
    lengths = (int32(0, 5, 10), int32(0, 9, 18), 5, 9, int32(5, 2), int32(9, 7))
    out = flash_attn_3.flash_attn_varlen_func(*packed, *lengths, causal=True, attention_chunk=4)
    assert_rounded(out[:7], torch.cat([by_chunks(q[0], k[0], v[0], 4), by_chunks(q[1, :2], k[1, :7], v[1, :7], 4)]))
    assert out[7:].eq(0).all()
    batched = flash_attn_3.flash_attn_varlen_func(q, k, v, None, None, *lengths[2:], causal=True, attention_chunk=4)
    assert_rounded(batched.flatten(0, 1), out)


def test_packed_tokens_are_appended_to_a_cache(random, int32):
    caches, q, new, starts = random(2, 2, 8, 2, 8), random(4, 2, 8), random(2, 4, 2, 8), int32(0, 3, 4)
    before = caches.clone()
    packing = {"cu_seqlens_q": starts, "cu_seqlens_k_new": starts, "cache_seqlens": int32(1, 5)}
    with pytest.raises(TypeError, match="q_upscale"):
        flash_attn_3.flash_attn_with_kvcache(q, *caches, *new, **packing, q_upscale=q)
    assert caches.equal(before)
    metadata = flash_attn_3.get_scheduler_metadata(2, 3, 8, 2, 2, 8, packing["cache_seqlens"])
    out, lse, *_ = flash_attn_3.flash_attn_with_kvcache(
        q, *caches, *new, **packing, causal=True, scheduler_metadata=metadata, return_softmax_lse=True
    )
    for row, (tokens, cached) in enumerate([(slice(3), 1), (slice(3, 4), 5)]):
        wanted = flash_reference(q[tokens], *torch.cat([before[:, row, :cached], new[:, tokens]], 1), causal=True)
        assert_rounded(out[tokens], wanted[0])
        assert_rounded(lse[:, tokens], wanted[1])


def test_splits_are_combined(random):
    q, k = random(2, 5, 4, 8), random(2, 9, 2, 8)
    parts = [flash_attn_3.flash_attn_func(q, part, part, return_attn_probs=True) for part in k.split(3, 1)]
    outs, lses = map(torch.stack, zip(*parts, strict=True))
    out, lse = flash_attn_3.flash_attn_combine(outs, lses.mT, out_dtype=torch.float16)
    wanted, wanted_lse = flash_reference(q, k, k)
    assert out.dtype == torch.float16
    assert_rounded(out, wanted)
    assert_rounded(lse, wanted_lse.mT)


@pytest.mark.parametrize("paged", [False, True])
def test_varlen_attn(paged, random, int32):
    q, k = random(7, 4, 8), random(12, 2, 8)
    options = {"scale": 0.2, "window_size": (2, 0), "enable_gqa": True, "seqused_k": int32(6, 4)}
    arguments = (q, k, k, int32(0, 4, 7), int32(0, 6, 12), 4, 6)
    if paged:
        arguments = (q, *[k.view(4, 3, 2, 8)] * 2, int32(0, 4, 7), None, 4, 6)
        options["block_table"] = int32([0, 1], [2, 3])
    out, lse = flashcore.varlen_attn(*arguments, **options, return_aux=flashcore.varlen.AuxRequest(lse=True))
    for queries, keys in [(slice(4), slice(6)), (slice(4, 7), slice(6, 10))]:
        wanted, wanted_lse = flash_reference(q[queries], k[keys], k[keys], 0.2, window_size=(2, 0))
        assert_rounded(out[queries], wanted)
        assert_rounded(lse[:, queries], wanted_lse)
    given = torch.empty_like(q)
    assert flashcore.varlen_attn_out(given, *arguments, **options) is given and given.equal(out)
    with pytest.raises(ValueError, match="^key: .*enable_gqa"):
        flashcore.varlen_attn(*arguments, **options | {"enable_gqa": False})
    with pytest.raises(ValueError, match="^cu_seq_q: expected offsets"):
        flashcore.varlen_attn(q[:5], *arguments[1:], **options)
        flashcore.check_lengths()


def test_vmap_over_lengths_packed_batches_and_merges(random, int32):
    def attend(x, lengths, slopes):
        cached = flash_attn_with_kvcache(x, x, x, cache_seqlens=lengths, alibi_slopes=slopes, return_softmax_lse=True)
        merged = flashcore.merge_attention(*cached, *flash_attn_func(x, -x, x, return_attn_probs=True)[:2])
        return *merged, flash_attn_varlen_func(x[0], x[0], x[1], int32(0, 2, 5), int32(0, 1, 5), 3, 4)

    inputs = random(3, 2, 5, 2, 8), int32([1, 5], [2, 3], [4, 4]), random(3, 2).abs()
    each = [attend(*parts) for parts in zip(*inputs, strict=True)]
    for got, wanted in zip(torch.vmap(attend)(*inputs), zip(*each, strict=True), strict=True):
        assert_rounded(got, torch.stack(wanted))
