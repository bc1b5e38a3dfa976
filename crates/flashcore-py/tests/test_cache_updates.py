"""What the call on a cache does with its new keys, and FlashAttention-3's rarer arguments."""

import pytest
import torch
from flashcore import check_lengths, flash_attn_3, flash_attn_func, flash_attn_with_kvcache, merge_attention
from reference import assert_rounded, flash_reference

E4M3 = torch.float8_e4m3fn


def int32(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def halves(*shape, device):
    return torch.randn(shape).half().to(device)


def test_new_keys_that_lie_in_the_cache_are_read_before_it_is_written(device):
    q, k_cache, v_cache = (halves(1, rows, 2, 64, device=device) for rows in (6, 16, 16))
    wanted = [torch.cat([cache[:, :2], cache[:, :6], cache[:, 8:]], 1) for cache in (k_cache, v_cache)]
    out = flash_attn_with_kvcache(q, k_cache, v_cache, k_cache[:, :6], v_cache[:, :6], cache_seqlens=2)
    assert k_cache.equal(wanted[0]) and v_cache.equal(wanted[1])
    assert_rounded(out, flash_reference(q, wanted[0][:, :8], wanted[1][:, :8])[0])


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("source", ["k", "v", "rotated q"])
def test_a_gradient_that_is_not_served_is_refused_when_it_is_asked_for(source, compiled):
    q, k, v = torch.randn(3, 1, 2, 1, 16)
    leaf = {"k": k, "v": v, "rotated q": q}[source].requires_grad_()
    tables = (torch.ones(8, 8), torch.zeros(8, 8)) if source == "rotated q" else ()

    def step(q, k, v, k_cache, v_cache):
        return flash_attn_with_kvcache(q, k_cache, v_cache, k, v, *tables, cache_seqlens=0)

    run = torch.compile(step, backend="aot_eager", fullgraph=True) if compiled else step
    out = run(q, k, v, torch.zeros(1, 8, 1, 16), torch.zeros(1, 8, 1, 16))
    assert_rounded(out, flash_reference(q, k, v)[0])
    with pytest.raises(NotImplementedError, match="no gradient for new keys"):
        torch.autograd.grad(out.sum(), leaf)


def test_queries_get_their_gradient_beside_new_keys():
    q, k, v = (torch.randn(1, 2, 1, 16, requires_grad=True) for _ in "qkv")
    out = flash_attn_with_kvcache(q, torch.zeros(1, 8, 1, 16), torch.zeros(1, 8, 1, 16), k, v, cache_seqlens=0)
    assert_rounded(*(torch.autograd.grad(x.sum(), q)[0] for x in (out, flash_reference(q, k, v)[0])))


@pytest.mark.parametrize("table", ["block_table", "cache_batch_idx"])
def test_left_padding_beside_a_table_may_hold_anything(table, device):
    q, cache = halves(1, 1, 2, 64, device=device), halves(2, 16, 2, 64, device=device)
    cache[1, :5] = torch.nan
    tables = {table: int32([[1]] if table == "block_table" else [1], device)}
    out = flash_attn_with_kvcache(q, cache, cache, cache_seqlens=12, cache_leftpad=int32([5], device), **tables)
    assert_rounded(out, flash_reference(q, cache[1:, 5:12], cache[1:, 5:12])[0])


def test_cache_batch_idx_picks_rows_of_the_page_table(device):
    q, pages = halves(2, 1, 2, 64, device=device), halves(6, 16, 2, 64, device=device)
    table = int32([[0, 1], [5, 2], [3, 4]], device)

    def attend(rows):
        options = {"cache_seqlens": 20, "page_table": table, "cache_batch_idx": int32(rows, device)}
        return flash_attn_3.flash_attn_with_kvcache(q, pages, pages, **options)

    keys = pages[table[[2, 1]].long()].flatten(1, 2)[:, :20]
    assert_rounded(attend([2, 1]), flash_reference(q, keys, keys)[0])
    with pytest.raises(ValueError, match="cache_batch_idx"):
        attend([2, 3])
        check_lengths()


@pytest.mark.parametrize("scale_type", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("queries", [2, 3], ids=["one launch", "queries apart"])
def test_8_bit_queries_are_rotated_and_descales_may_have_16_bits(queries, scale_type):
    """A quarter turn only moves values, so nothing is rounded again."""
    q, k, v = (torch.randn(1, rows, 1, 16).to(E4M3) for rows in (queries, 2, 2))
    caches = [torch.zeros(1, 8, 1, 16).to(E4M3) for _ in "kv"]
    scales = {f"{name}_descale": torch.full((1, 1), 0.5, dtype=scale_type) for name in "qkv"}
    tables = {"rotary_cos": torch.zeros(8, 8), "rotary_sin": torch.ones(8, 8)}
    out = flash_attn_3.flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=0, **tables, **scales)
    assert caches[0][:, :2, :, 1::2].float().equal(k[..., 0::2].float())
    assert_rounded(out, flash_reference(*(x.float() / 2 for x in (q, k, v)))[0])


def test_a_chunk_takes_a_window_and_no_mask():
    x = torch.randn(1, 30_000, 1, 16)
    out = flash_attn_func(x, x, x, attention_chunk=100)
    chunks = x.view(300, 100, 1, 16)
    assert_rounded(out.view_as(chunks), flash_reference(chunks, chunks, chunks)[0])


@pytest.mark.parametrize("mark", [-torch.inf, torch.inf])
def test_a_lone_split_that_saw_no_key_gives_zeros(mark):
    out, lse = torch.randn(1, 1, 2, 1, 8), torch.tensor([mark, 1.0]).view(1, 1, 2, 1)
    out[0, 0, 0] = torch.nan
    merged, merged_lse = flash_attn_3.flash_attn_combine(out, lse)
    assert merged[0, 0].eq(0).all() and merged[0, 1].equal(out[0, 0, 1])
    assert merged_lse.flatten().tolist() == [-torch.inf, 1.0]


def test_a_part_marked_empty_by_infinity_gets_no_gradient():
    empty, whole = (torch.randn(1, 1, 8, requires_grad=True) for _ in range(2))
    out, _ = merge_attention(empty, torch.full((1, 1), torch.inf), whole, torch.zeros(1, 1))
    of_empty, of_whole = torch.autograd.grad(out.sum(), (empty, whole))
    assert of_empty.eq(0).all() and of_whole.eq(1).all()
