import flashcore
import pytest
import torch
from flashcore import flash_attn_with_kvcache
from reference import assert_rounded, flash_reference


def rotated(x, angles, interleaved):
    """`angles` is `[batch, tokens, pairs]`."""
    count = 2 * angles.shape[-1]
    first, second = (x[..., 0:count:2], x[..., 1:count:2]) if interleaved else x[..., :count].chunk(2, -1)
    turned = torch.complex(first.double(), second.double()) * torch.exp(1j * angles.double())[:, :, None]
    pairs = torch.view_as_real(turned).flatten(-2) if interleaved else torch.cat([turned.real, turned.imag], -1)
    return torch.cat([pairs, x[..., count:]], -1)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("causal", [False, True])
def test_rotary_embeddings_turn_the_new_keys_and_the_queries(interleaved, causal, device):
    q, k, v = torch.randn(3, 2, 3, 2, 16, device=device)
    k_cache, v_cache = torch.randn(2, 2, 12, 2, 16, device=device)
    angles, lengths = 6 * torch.rand(12, 4, device=device), torch.tensor([5, 0], dtype=torch.int32, device=device)
    options = {"cache_seqlens": lengths, "causal": causal, "rotary_interleaved": interleaved}
    out = flash_attn_with_kvcache(q, k_cache, v_cache, k, v, angles.cos(), angles.sin(), **options)

    places = lengths[:, None] + torch.arange(3, device=device)
    new_keys = rotated(k, angles[places], interleaved)
    queries = rotated(q, angles[places if causal else places[:, :1]], interleaved)
    for row, end in enumerate((lengths + 3).tolist()):
        assert_rounded(k_cache[row, end - 3 : end], new_keys[row])
        assert_rounded(
            out[row], flash_reference(queries[row], k_cache[row, :end], v_cache[row, :end], causal=causal)[0]
        )


@pytest.mark.parametrize("cache_type", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_an_8_bit_cache_is_written_and_read_through_its_descales(cache_type, device, dtype):
    q, k, v = torch.randn(3, 2, 9, 2, 16, device=device).to(dtype)
    caches = torch.zeros(2, 2, 12, 2, 16, device=device).to(cache_type)
    scales = torch.tensor([[[0.5, 0.25], [2.0, 1.0]], [[1.0, 0.125], [0.5, 4.0]]], device=device)
    out = flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=0, k_descale=scales[0], v_descale=scales[1])
    factors = scales[:, :, None, :, None]
    held = (torch.stack([k, v]) / factors).to(cache_type).float()
    assert caches[:, :, :9].float().equal(held)
    assert_rounded(out, flash_reference(q, *(held * factors))[0])


def test_a_latent_cache_selected_keys_and_drafts(device):
    q, cache = torch.randn(2, 8, 2, 48, device=device), torch.randn(2, 1, 40, 48, device=device)
    values = cache[..., :32]
    assert_rounded(flashcore.attention(q, cache, values), flashcore.attention(q, cache, values.contiguous()))

    indices = torch.rand(2, 2, 40, device=device).argsort()[..., :7]
    seen = torch.zeros(2, 2, 40, dtype=torch.bool, device=device).scatter(-1, indices, True)
    got = flashcore.attention(q, cache, values, key_indices=indices.int())
    assert_rounded(got, flashcore.attention(q, cache, values, mask=seen[:, None]))

    siblings = torch.eye(2, dtype=torch.bool, device=device)
    seen = torch.cat([siblings.new_ones(2, 38), siblings], 1)
    assert_rounded(
        flashcore.attention(q, cache, cache, draft_mask=siblings), flashcore.attention(q, cache, cache, mask=seen)
    )


def test_a_fork_shares_its_prefix_and_copies_its_last_page(device):
    q, cache = torch.randn(2, 1, 4, 16, device=device), torch.randn(40, 16, 2, 16, device=device)
    flashcore.copy_pages(cache, torch.tensor([[20, 39], [-1, -1]], dtype=torch.int32, device=device))
    table = torch.tensor([[*range(21)], [*range(20), 39]], dtype=torch.int32, device=device)
    lengths = torch.tensor([330, 330], dtype=torch.int32, device=device)
    got = flashcore.attention(q, cache, cache, layout="bshd", kv_lens=lengths, page_table=table, share_prefixes=True)
    keys = cache.flatten(0, 1)[:330].expand(2, -1, -1, -1)
    assert_rounded(got, flash_reference(q, keys, keys)[0])
