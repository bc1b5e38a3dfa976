from itertools import accumulate, pairwise

import flashcore
import pytest
import torch
from flashcore import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache, merge_attention
from reference import assert_rounded, flash_reference


@pytest.fixture(params=["plain", "causal", "window", "softcap", "alibi"])
def options(request, device):
    return {
        "plain": {},
        "causal": {"causal": True, "softmax_scale": 0.1},
        "window": {"window_size": (4, 2)},
        "softcap": {"softcap": 0.7, "causal": True, "window_size": (5, 3)},
        "alibi": {"alibi_slopes": torch.rand(4, device=device)},
    }[request.param]


@pytest.fixture
def random(device, dtype):
    return lambda *shape: torch.randn(shape, device=device, dtype=dtype)


def int32(values, device="cpu"):
    return torch.tensor(values, dtype=torch.int32, device=device)


@pytest.mark.parametrize(("queries", "keys"), [(20, 20), (3, 140), (9, 4)])
def test_batched(queries, keys, options, random):
    q, k, v = random(2, queries, 4, 32), random(2, keys, 2, 32), random(2, keys, 2, 32)
    out, lse, _ = flash_attn_func(q, k, v, **options, return_attn_probs=True)
    wanted, wanted_lse = flash_reference(q, k, v, **options)
    assert_rounded(out, wanted)
    assert_rounded(lse, wanted_lse)
    assert flash_attn_func(q, k, v, **options).equal(out)


@pytest.mark.parametrize("paged", [False, True])
def test_packed(paged, options, random, device):
    query_starts, key_counts = [0, 5, 5, 6, 20], [9, 3, 0, 16]
    key_starts = list(accumulate(key_counts, initial=0))
    q, pages, table = random(22, 4, 32), random(2, 16, 4, 2, 32), torch.randperm(16, device=device).reshape(4, 4)
    sequences = [pages[:, row].flatten(1, 2)[:, :count] for row, count in zip(table, key_counts, strict=True)]
    k, v = pages if paged else torch.cat(sequences, dim=1)
    arguments = (q, k, v, int32(query_starts, device), int32(key_starts, device), 14, 16)
    table = table.int() if paged else None
    out, lse, _ = flash_attn_varlen_func(*arguments, **options, block_table=table, return_attn_probs=True)
    for (start, end), sequence in zip(pairwise(query_starts), sequences, strict=True):
        wanted, wanted_lse = flash_reference(q[start:end], *sequence, **options)
        assert_rounded(out[start:end], wanted)
        assert_rounded(lse[:, start:end], wanted_lse)
    assert out[20:].eq(0).all() and lse[:, 20:].isneginf().all()
    assert flash_attn_varlen_func(*arguments, **options, block_table=table).equal(out)


@pytest.mark.parametrize("kind", ["rows", "chosen rows", "pages"])
def test_a_cache_is_filled_and_read(kind, options, random, device):
    shape, where = {
        "rows": ((3, 12), {}),
        "chosen rows": ((3, 12), {"cache_batch_idx": int32([2, 0], device)}),
        "pages": ((7, 4), {"block_table": int32([[5, 0, 3], [1, 6, 2]], device)}),
    }[kind]
    caches = random(2, *shape, 2, 32).fill_(torch.nan)
    seen = random(2, 2, 0, 2, 32)
    for count in (6, 1, 1, 3):
        q, new, version = random(2, count, 4, 32), random(2, 2, count, 2, 32), caches._version
        length = seen.shape[2] if count > 1 else int32([seen.shape[2]] * 2, device)
        out, lse = flash_attn_with_kvcache(
            q, caches[0], caches[1], *new, cache_seqlens=length, **where, **options, return_softmax_lse=True
        )
        seen = torch.cat([seen, new], dim=2)
        wanted, wanted_lse = flash_reference(q, *seen, **options)
        assert_rounded(out, wanted)
        assert_rounded(lse, wanted_lse)
        assert caches._version > version
    assert caches.isfinite().sum() == seen.numel()


def test_a_cache_has_a_length_for_each_sequence_or_is_full(random, device):
    q, k, v = random(2, 1, 4, 32), random(2, 9, 2, 32), random(2, 9, 2, 32)
    out = flash_attn_with_kvcache(q, k, v, cache_seqlens=int32([2, 7], device))
    for row, length in enumerate([2, 7]):
        assert_rounded(out[row], flash_reference(q[row], k[row, :length], v[row, :length])[0])
    assert_rounded(flash_attn_with_kvcache(q, k, v), flash_reference(q, k, v)[0])
    swapped = flash_attn_with_kvcache(q, k, v, cache_batch_idx=int32([1, 0], device))
    assert_rounded(swapped, flash_reference(q, k.flip(0), v.flip(0))[0])


def test_merged_parts_give_the_whole(random):
    q, k, v = random(2, 5, 4, 32), random(2, 30, 2, 32), random(2, 30, 2, 32)
    first, second = (flash_attn_func(q, k[:, s], v[:, s], return_attn_probs=True) for s in (slice(11), slice(11, 30)))
    for got, wanted in zip(merge_attention(*first[:2], *second[:2]), flash_reference(q, k, v), strict=True):
        assert_rounded(got, wanted)
    with pytest.raises(ValueError, match="second_lse: expected shape"):
        merge_attention(*first[:2], second[0], second[1].mT)


def test_a_page_out_of_range_is_reported(device):
    x = torch.ones(1, 2, 1, 8, device=device)
    with pytest.raises(ValueError, match="block_table: expected pages that are in the cache"):
        flash_attn_with_kvcache(x, x, x, cache_seqlens=2, block_table=int32([[1]], device))
        flashcore.check_lengths()


def test_a_page_table_that_the_append_overwrites_cannot_lead_outside_the_cache():
    memory = torch.zeros(2, 4, 2, 1, 8)
    table = memory[0].view(torch.int32).flatten()[None, :4]
    table.copy_(torch.arange(4))
    wild_pages = torch.full((1, 8, 1, 8), 2**30, dtype=torch.int32).view(torch.float32)
    with pytest.raises(ValueError, match="block_table"):
        flash_attn_with_kvcache(wild_pages, *memory, wild_pages, wild_pages, cache_seqlens=0, block_table=table)


X = torch.ones(1, 2, 1, 8)
STARTS = int32([0, 2])
CALLS = {
    flash_attn_func: {"q": X, "k": X, "v": X},
    flash_attn_varlen_func: {"q": X[0], "k": X[0], "v": X[0], "cu_seqlens_q": STARTS, "cu_seqlens_k": STARTS}
    | {"max_seqlen_q": 2, "max_seqlen_k": 2},
    flash_attn_with_kvcache: {"q": X, "k_cache": X.clone(), "v_cache": X.clone()},
}


@pytest.mark.parametrize(
    ("function", "change", "error", "message"),
    [
        (flash_attn_func, {"dropout_p": 1.5}, ValueError, "dropout_p"),
        (flash_attn_func, {"window_size": (-2, 0)}, ValueError, "window_size"),
        (flash_attn_func, {"softcap": -1.0}, ValueError, "softcap"),
        (flash_attn_func, {"q": None}, TypeError, "q: expected a torch.Tensor"),
        (flash_attn_func, {"q": X[0, 0, 0], "return_attn_probs": True}, ValueError, "q: expected 4 axes"),
        (flash_attn_func, {"v": X.sum()}, ValueError, "v: expected 4 axes"),
        (flash_attn_func, {"alibi_slopes": torch.ones(3)}, ValueError, "alibi_slopes"),
        (flash_attn_func, {"alibi_slopes": [0.5]}, TypeError, "alibi_slopes"),
        (flash_attn_with_kvcache, {"k_cache": X[0]}, ValueError, "k_cache: expected 4 axes"),
        (flash_attn_varlen_func, {"dropout_p": -0.5}, ValueError, "dropout_p"),
        (flash_attn_varlen_func, {"cu_seqlens_q": None}, TypeError, "cu_seqlens_q"),
        (flash_attn_varlen_func, {"cu_seqlens_q": STARTS.long()}, TypeError, "cu_seqlens_q: .* got int64"),
        (flash_attn_varlen_func, {"cu_seqlens_k": int32([0, 3])}, ValueError, "cu_seqlens_k"),
        (flash_attn_with_kvcache, {"rotary_cos": X, "rotary_sin": X}, ValueError, "beside rotary_cos"),
        (flash_attn_with_kvcache, {"cache_leftpad": STARTS}, ValueError, "^cache_leftpad: expected shape"),
        (flash_attn_with_kvcache, {"cache_leftpad": int32([3])}, ValueError, "^cache_leftpad: expected a start"),
        (flash_attn_with_kvcache, {"v_cache": X.half()}, TypeError, "^v_cache: expected type"),
        (flash_attn_with_kvcache, {"v_cache": X[:, :1]}, ValueError, "^v_cache: expected the keys' shape"),
        (flash_attn_with_kvcache, {"cache_batch_idx": int32([1])}, ValueError, "^cache_batch_idx: expected pages"),
        (flash_attn_with_kvcache, {"page_table": int32([[1]])}, ValueError, "^page_table: expected pages"),
        (flash_attn_with_kvcache, {"cache_seqlens": [1]}, TypeError, "^cache_seqlens: expected an int"),
        (flash_attn_with_kvcache, {"k": X, "v": X.half(), "cache_seqlens": 0}, TypeError, "^v: expected type"),
        (flash_attn_varlen_func, {"seqused_k": int32([3])}, ValueError, "^seqused_k: expected a length"),
        (flash_attn_varlen_func, {"seqused_q": int32([3])}, ValueError, "^seqused_q: expected a length"),
        (flash_attn_func, {"softmax_scale": "1"}, TypeError, "^softmax_scale"),
        (flash_attn_func, {"softmax_scale": float("nan"), "q": X.clone().requires_grad_()}, ValueError, "^softmax_s"),
        (flash_attn_func, {"window_size": 3}, ValueError, "^window_size"),
        (flash_attn_func, {"is_causal": True}, TypeError, "^is_causal"),
        (flash_attn_with_kvcache, {"k": X, "v": X}, ValueError, "cache_seqlens"),
        (flash_attn_with_kvcache, {"k": X, "cache_seqlens": 0}, TypeError, "k and v"),
        (flash_attn_with_kvcache, {"k": X, "v": X, "cache_seqlens": 1}, ValueError, "cache_seqlens: .* room"),
    ],
)
def test_mistakes_name_the_argument(function, change, error, message):
    with pytest.raises(error, match=message):
        function(**CALLS[function] | change)
