"""FlashAttention's call on a cache of keys and values."""

from typing import Any

import torch
from torch import Tensor
from typing_extensions import Unpack

from ._attention import attend, attend_by, attend_with_lse
from ._call import window_sides
from ._flash_call import (
    ALIASES,
    CacheExtras,
    checked_extras,
    descale,
    flash_call,
    int32_table,
    with_extras,
)
from ._kv_cache import Update, append_after
from ._operators import Unserved
from ._rotary import append_and_rotate
from ._routing import DIRECT, expect_tensors, ignores_default_device, route_of

_ALIASES = f"{ALIASES} k=k_cache v=v_cache kv_lens=cache_seqlens"
_NO_GRADIENT = (
    "flash_attn_with_kvcache has no gradient for new keys and values, for the caches that they go into, or through "
    "rotary embeddings; detach those, or train with flash_attn_func"
)


@ignores_default_device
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
    *,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    **extras: Unpack[CacheExtras],
) -> Any:
    """Writes `k` and `v` into the caches after their first `cache_seqlens` keys, then attends to the caches.

    The arguments not listed are `flash_attn_func`'s. An 8-bit cache gets the new values divided by its descales.
    Nothing that is written or rotated gets a gradient, and a backward pass that asks for one fails.

    Args:
        q: `[batch, queries, heads, head size]`, or `[tokens, heads, head size]` with `cu_seqlens_q`.
        k_cache: `[batch, room, KV heads, head size]`, or with a table `[pages, page size, KV heads, head size]`.
        v_cache: Like `k_cache`, with any head size.
        k: New keys, `[batch, new tokens, KV heads, head size]`, or packed with `cu_seqlens_k_new`.
        v: New values.
        rotary_cos: `[positions, rotated columns / 2]`. With `rotary_sin`, it rotates `q` and the new keys.
        rotary_sin: The sines.
        cache_seqlens: int32, `[batch]`, or one number. The keys that are cached, with those of `cache_leftpad`.
        cache_batch_idx: int32, `[batch]`. Each sequence's row of the cache, or of the table.
        cache_leftpad: int32, `[batch]`. Each sequence's first valid key.
        block_table: int32, `[batch, pages]`, for any page size. `page_table` is another name for it.
        rotary_interleaved: Rotates columns 0 and 1, 2 and 3 and so on together, and not the two halves.
        num_splits: 1 makes a sequence's bits independent of the batch. Otherwise the cost model splits the keys.
        return_softmax_lse: Also returns the log-sum-exp.
        rotary_seqlens: int32, `[batch]`. The first new token's position, where that is not `cache_seqlens`.

    Returns:
        The output, in the shape of `q` with the head size of `v_cache`.

    Raises:
        TypeError: An argument has the wrong type. The message starts with its name.
        ValueError: An argument has the wrong shape, value or device. A GPU finds a bad length or page only later: that
            sequence's output is NaN, and `check_lengths` or the next call raises the error.

    >>> k_cache, v_cache = torch.zeros(2, 1, 16, 1, 8)
    >>> new = torch.ones(1, 1, 1, 8)
    >>> out = flashcore.flash_attn_with_kvcache(0 * new, k_cache, v_cache, new, new, cache_seqlens=3)
    >>> v_cache[0, 3, 0, 0].item(), out[0, 0, 0, 0].item()
    (1.0, 0.25)
    """
    has_rotary = rotary_cos is not None or rotary_sin is not None
    if has_rotary and k is None:
        raise ValueError("k and v: expected new ones beside rotary_cos and rotary_sin, got None")
    if extras:
        # Before the cache is written.
        extras = checked_extras(extras)

    batch, cache_rows = _batch_sizes(q, k_cache, cu_seqlens_q)
    aliases = _ALIASES
    if cache_batch_idx is not None or block_table is not None or page_table is not None:
        name, page_table = _one_table(cache_batch_idx, block_table, page_table)
        aliases = f"{_ALIASES} page_table={name}"
        if cache_seqlens is None and k is None:
            cache_seqlens = page_table.shape[1] * k_cache.shape[1]
    elif cache_rows > batch:
        expect_tensors(v_cache=v_cache)
        k_cache = k_cache[:batch]
        v_cache = v_cache[:batch]

    kv_lens = _lengths(cache_seqlens, batch, q)
    route = route_of(q, k_cache, v_cache, k, v, alibi_slopes, rotary_cos, rotary_sin)
    unserved: list[Tensor] = []
    if k is not None or v is not None:
        if not isinstance(k, Tensor) or not isinstance(v, Tensor):
            raise TypeError(f"k and v: expected two tensors or none, got {type(k).__name__} and {type(v).__name__}")
        if kv_lens is None:
            raise ValueError("cache_seqlens: expected the lengths after which k and v go, got None")
        _expect_new_keys(kv_lens, k, cu_seqlens_k_new)
        # Before the cache is written.
        sides = window_sides("window_size", window_size, causal)
        if route != DIRECT and torch.is_grad_enabled():
            sources = (k, v, k_cache, v_cache, *([q, rotary_cos, rotary_sin] if has_rotary else []))
            unserved = [x for x in sources if isinstance(x, Tensor) and x.requires_grad]
        if unserved:
            k, v, k_cache, v_cache = (x.detach() for x in (k, v, k_cache, v_cache))
            q = q.detach() if has_rotary else q
        scales = (
            (descale("k_descale", extras, k_cache), descale("v_descale", extras, v_cache)) if extras else (None, None)
        )
        fields = (k_cache, v_cache, k, v, kv_lens, page_table, cu_seqlens_k_new, aliases, *scales)
        if has_rotary:
            if not isinstance(rotary_cos, Tensor) or not isinstance(rotary_sin, Tensor):
                expect_tensors(rotary_cos=rotary_cos, rotary_sin=rotary_sin)
            share_position = sides == (-1, -1)
            rotated_q = torch.empty_like(q)
            update = Update(*fields, rotary_cos, rotary_sin, rotary_interleaved, share_position, None, q, rotated_q)
            q, kv_lens = append_and_rotate(route, update, rotary_seqlens, cu_seqlens_q)
        else:
            kv_lens = append_after(route, Update(*fields))

    scoring = (0.0, softmax_scale, causal, window_size, softcap, alibi_slopes, aliases)
    call = flash_call(
        q,
        k_cache,
        v_cache,
        *scoring,
        kv_lens=kv_lens,
        kv_starts=cache_leftpad,
        cu_seqlens_q=cu_seqlens_q,
        page_table=page_table,
    )
    if extras or num_splits:
        call = with_extras(call, {**extras, "num_splits": num_splits})
    elif route == DIRECT and not return_softmax_lse:
        return attend_by(route, call, follows_autocast=False)
    if not unserved:
        return attend_with_lse(call) if return_softmax_lse else attend(call)
    zero = sum(Unserved.apply(source, _NO_GRADIENT) for source in unserved)
    out, lse = attend_with_lse(call)
    return (out + zero, lse + zero) if return_softmax_lse else out + zero


def _batch_sizes(q: Tensor, k_cache: Tensor, cu_seqlens_q: Tensor | None) -> tuple[int, int]:
    """The sequences of the call, and the rows or pages of the cache."""
    if not isinstance(q, Tensor) or not isinstance(k_cache, Tensor) or q.is_nested or k_cache.is_nested:
        expect_tensors(q=q, k_cache=k_cache)
    cache_shape = k_cache.shape
    if len(cache_shape) != 4:
        raise ValueError(f"k_cache: expected 4 axes, got shape {list(cache_shape)}")
    if cu_seqlens_q is not None:
        return int32_table("cu_seqlens_q", cu_seqlens_q, 1).shape[0] - 1, cache_shape[0]
    q_shape = q.shape
    if len(q_shape) != 4:
        raise ValueError(f"q: expected 4 axes, got shape {list(q_shape)}")
    return q_shape[0], cache_shape[0]


def _one_table(
    cache_batch_idx: Tensor | None, block_table: Tensor | None, page_table: Tensor | None
) -> tuple[str, Tensor]:
    """The page table that these make up, after its name."""
    if block_table is not None and page_table is not None:
        raise ValueError("block_table: expected None beside page_table")
    name, table = ("page_table", page_table) if block_table is None else ("block_table", block_table)
    if cache_batch_idx is None:
        return name, int32_table(name, table, 2).contiguous()
    rows = int32_table("cache_batch_idx", cache_batch_idx, 1).unsqueeze(1)
    if table is None:
        # Each sequence's one page is a whole row of the cache.
        return "cache_batch_idx", rows.contiguous()
    count = int32_table(name, table, 2).shape[0]
    if count == 0:
        raise ValueError(f"{name}: expected rows for cache_batch_idx to pick, got none")
    # On a GPU an index out of range would end the process. It becomes a row of bad pages, which the kernels report.
    picked = table.index_select(0, rows.clamp(0, count - 1).flatten())
    return f"{name}[cache_batch_idx]", picked.masked_fill((rows < 0) | (rows >= count), -1)


def _lengths(cache_seqlens: int | Tensor | None, batch: int, q: Tensor) -> Tensor | None:
    if cache_seqlens is None:
        return None
    if isinstance(cache_seqlens, Tensor):
        return cache_seqlens.contiguous()
    if not hasattr(type(cache_seqlens), "__index__"):
        raise TypeError(f"cache_seqlens: expected an int or a torch.Tensor, got {type(cache_seqlens).__name__}")
    return torch.full((batch,), cache_seqlens, dtype=torch.int32, device=q.device)


def _expect_new_keys(kv_lens: Tensor, k: Tensor, cu_seqlens_k_new: Tensor | None) -> None:
    if cu_seqlens_k_new is None:
        if k.dim() != 4:
            raise ValueError(f"k: expected 4 axes, got shape {list(k.shape)}")
    elif int32_table("cu_seqlens_k_new", cu_seqlens_k_new, 1).shape[0] != kv_lens.numel() + 1:
        raise ValueError(f"cu_seqlens_k_new: expected {kv_lens.numel() + 1} offsets, got {cu_seqlens_k_new.numel()}")
