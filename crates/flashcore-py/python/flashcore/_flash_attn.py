"""FlashAttention's forms of attention."""

from typing import Any

import torch
from torch import Tensor

from ._attention import attend, refuse_dropout
from ._kv_cache import append
from ._routing import expect_tensors


def _window(window_size: tuple[int, int], causal: bool) -> tuple[int, int]:
    if len(window_size) != 2 or window_size[0] < -1 or window_size[1] < -1:
        raise ValueError(f"window_size: expected (left, right), each -1 or more, got {window_size}")
    return window_size[0], 0 if causal else window_size[1]


def _expect_int32(name: str, tensor: Tensor, rank: int) -> None:
    expect_tensors(**{name: tensor})
    if tensor.dtype != torch.int32:
        raise TypeError(f"{name}: expected int32, got {tensor.dtype}")
    if tensor.dim() != rank:
        raise ValueError(f"{name}: expected a tensor of rank {rank}, got shape {list(tensor.shape)}")


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention over `[batch, sequence, heads, head size]`, where the last query stands at the last key.

    It is always deterministic. With `return_attn_probs` it returns `out`, `lse` of `[batch, heads, queries]`, and the
    empty tensor that FlashAttention gives in place of probabilities when there is no dropout.
    """
    if dropout_p:
        refuse_dropout("dropout_p", dropout_p)
    before, after = _window(window_size, causal)
    out, lse = attend(
        q,
        k,
        v,
        heads_first=False,
        bottom_right=True,
        scale=softmax_scale,
        before=before,
        after=after,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        with_lse=return_attn_probs,
    )
    return (out, lse, out.new_empty(0)) if return_attn_probs else out


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """`flash_attn_func` over packed `[tokens, heads, head size]`, with `lse` of `[heads, tokens]`.

    With `block_table`, `k` and `v` are `[pages, page size, heads, head size]`. Lengths are read from the offsets, so
    the result does not depend on `max_seqlen_q` or `max_seqlen_k`.
    """
    refuse_dropout("dropout_p", dropout_p)
    before, after = _window(window_size, causal)
    if block_table is not None:
        _expect_int32("cu_seqlens_k", cu_seqlens_k, 1)
    elif cu_seqlens_k is None:
        raise TypeError("cu_seqlens_k: expected a torch.Tensor, got None")
    if cu_seqlens_q is None:
        raise TypeError("cu_seqlens_q: expected a torch.Tensor, got None")
    out, lse = attend(
        q,
        k,
        v,
        heads_first=False,
        bottom_right=True,
        scale=softmax_scale,
        before=before,
        after=after,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        kv_lens=None if block_table is None else cu_seqlens_k.diff(),
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k if block_table is None else None,
        page_table=block_table,
        with_lse=return_attn_probs,
    )
    return (out, lse, out.new_empty(0)) if return_attn_probs else out


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Writes `k` and `v` into the caches after their first `cache_seqlens` keys, then attends to the caches.

    These are `[batch, room, heads, head size]`, or with `block_table` `[pages, page size, heads, head size]`, for any
    page size. Rotary embeddings, `cache_leftpad` and a chosen `num_splits` are not served.
    """
    if rotary_cos is not None or rotary_sin is not None or cache_leftpad is not None or num_splits:
        given = {"rotary_cos": rotary_cos, "rotary_sin": rotary_sin, "cache_leftpad": cache_leftpad}
        names = [name for name, value in given.items() if value is not None] + ["num_splits"] * bool(num_splits)
        raise NotImplementedError(f"{', '.join(names)}: FlashCore serves only the default")
    before, after = _window(window_size, causal)
    try:
        (batch, _, _, _), (cache_rows, room, _, _) = q.shape, k_cache.shape
    except (AttributeError, ValueError):
        expect_tensors(q=q, k_cache=k_cache)
        raise ValueError(f"q and k_cache: expected 4 axes, got {list(q.shape)} and {list(k_cache.shape)}") from None
    if cache_batch_idx is not None:
        if block_table is not None:
            raise ValueError("cache_batch_idx: expected None beside block_table")
        _expect_int32("cache_batch_idx", cache_batch_idx, 1)
        block_table = cache_batch_idx.unsqueeze(1)  # Each sequence's one page is a whole row of the cache.
    elif block_table is None and cache_rows > batch:
        expect_tensors(v_cache=v_cache)
        k_cache, v_cache = k_cache[:batch], v_cache[:batch]

    if cache_seqlens is None and (k is not None or v is not None):
        raise ValueError("cache_seqlens: expected the lengths after which k and v go, got None")
    if cache_seqlens is None and block_table is not None:
        _expect_int32("block_table", block_table, 2)
        cache_seqlens = block_table.shape[1] * room
    if isinstance(cache_seqlens, (int, torch.SymInt)):
        cache_seqlens = torch.full((batch,), cache_seqlens, dtype=torch.int32, device=q.device)
    if cache_seqlens is not None and (k is not None or v is not None):
        if not isinstance(k, Tensor) or not isinstance(v, Tensor):
            raise TypeError(f"k and v: expected two tensors or none, got {type(k).__name__} and {type(v).__name__}")
        if k.dim() != 4:
            raise ValueError(f"k: expected 4 axes, got shape {list(k.shape)}")
        cache_seqlens = cache_seqlens + k.shape[1]
        append(k_cache, v_cache, k, v, cache_seqlens, block_table)
    out, lse = attend(
        q,
        k_cache,
        v_cache,
        heads_first=False,
        bottom_right=True,
        scale=softmax_scale,
        before=before,
        after=after,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        kv_lens=cache_seqlens,
        page_table=block_table,
        with_lse=return_softmax_lse,
    )
    return (out, lse) if return_softmax_lse else out
