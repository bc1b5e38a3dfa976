"""Turns FlashAttention's arguments into a call."""

from typing import Any

import torch
from torch import Tensor
from typing_extensions import TypedDict

from ._call import Call, window_sides
from ._routing import expect_tensors, is_direct

SPELLING = "scale=softmax_scale dropout=dropout_p window=window_size q_lens=seqused_q kv_starts=cache_leftpad"
SPELLING += " q_scale=q_descale k_scale=k_descale v_scale=v_descale"


class CacheExtras(TypedDict, total=False):
    """`Extras` without `num_splits`, which the call on a cache always had."""

    qv: Tensor | None
    q_descale: Tensor | None
    k_descale: Tensor | None
    v_descale: Tensor | None
    attention_chunk: int
    sinks: Tensor | None
    # These tune FlashAttention's own kernels, and change no result.
    pack_gqa: bool | None
    sm_margin: int
    scheduler_metadata: Tensor | None


class Extras(CacheExtras, total=False):
    """The keywords that FlashAttention-3 added, and `sinks`. Every function takes them all."""

    num_splits: int | None


_EXTRAS = tuple(Extras.__annotations__)


def flash_call(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size: tuple[int, int],
    softcap: float,
    alibi_slopes: Tensor | None,
    spelling: str,
    *,
    q_lens: Tensor | None = None,
    kv_lens: Tensor | None = None,
    kv_starts: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    page_table: Tensor | None = None,
) -> Call:
    before, after = window_sides("window_size", window_size, causal)
    return Call(
        q,
        k,
        v,
        scale=softmax_scale,
        before=before,
        after=after,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        kv_lens=kv_lens,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        page_table=page_table,
        spelling=spelling,
        dropout=dropout_p,
        q_lens=q_lens,
        kv_starts=kv_starts,
    )


def int32_table(name: str, table: Tensor | None, rank: int) -> Tensor:
    """Checks lengths, offsets or pages that Python computes with. The kernels check the others."""
    expect_tensors(**{name: table})
    assert table is not None
    if table.dtype != torch.int32:
        raise TypeError(f"{name}: expected int32, got {table.dtype}")
    if table.dim() != rank:
        raise ValueError(f"{name}: expected a tensor of rank {rank}, got shape {list(table.shape)}")
    return table


def check_extras(extras: CacheExtras) -> None:
    for name in extras:
        if name not in _EXTRAS:
            raise TypeError(f"{name}: FlashCore's flash_attn functions have no such argument")
    if extras.get("attention_chunk", 0) < 0:
        raise ValueError(f"attention_chunk: expected a size, or 0 for none, got {extras['attention_chunk']}")


def with_extras(call: Call, extras: Extras, max_seqlen_q: int | None = None, max_seqlen_k: int | None = None) -> Call:
    """The longest lengths are needed only for chunks of packed tensors."""
    check_extras(extras)
    # One split is FlashAttention's way to batch invariance. Any other number is a hint that the cost model can spare.
    if extras.get("num_splits") == 1:
        call = call._replace(batch_invariant=True)
    if (sinks := extras.get("sinks")) is not None:
        expect_tensors(sinks=sinks)
        call = call._replace(sinks=sinks.float())
    if chunk := extras.get("attention_chunk"):
        mask = _same_chunk(call, chunk, max_seqlen_q, max_seqlen_k)
        call = call._replace(mask=mask if call.mask is None else mask & call.mask)
    call = call._replace(
        q_scale=_for_each_query_head(descale("q_descale", extras, call.q), call),
        k_scale=descale("k_descale", extras, call.k),
        v_scale=descale("v_descale", extras, call.v),
    )
    if (qv := extras.get("qv")) is not None:
        call = _with_value_queries(call, qv)
    return call


def descale(name: str, extras: CacheExtras, tensor: Tensor) -> Tensor | None:
    """As in FlashAttention-3, only a tensor of 8 bits has one. Engines pass theirs beside any type."""
    scale: Any = extras.get(name)
    if scale is None or not isinstance(tensor, Tensor) or tensor.itemsize != 1:
        return None
    expect_tensors(**{name: scale})
    return scale


def _for_each_query_head(scale: Tensor | None, call: Call) -> Tensor | None:
    """FlashAttention-3 has one for each KV head."""
    if scale is None or scale.dim() == 0 or min(call.q.dim(), call.k.dim()) < 2:
        return scale
    kv_heads = call.k.shape[-2]
    if scale.shape[-1] != kv_heads or kv_heads == 1:
        return scale
    return scale.repeat_interleave(call.q.shape[-2] // kv_heads, -1)


def room_for_keys(call: Call) -> int:
    """The most keys that a sequence can have, unless keys are packed."""
    pages = 1 if call.page_table is None else call.page_table.shape[-1]
    return pages * call.k.shape[1]


def _with_value_queries(call: Call, qv: Tensor) -> Call:
    """`q·k + qv·v` is one dot product of the joined tensors."""
    expect_tensors(qv=qv)
    shape = (*call.q.shape[:-1], call.v.shape[-1])
    if qv.shape != shape:
        raise ValueError(f"qv: expected shape {list(shape)}, got {list(qv.shape)}")
    if call.k_scale is not call.v_scale:
        raise ValueError("v_descale: expected the very tensor that k_descale is, beside qv")
    k = call.k
    v = call.v
    if is_direct(k, v) and _follows(k, v):
        # They are the two parts of a latent cache, which is then read in place, and once.
        joined = v.as_strided((*v.shape[:-1], v.shape[-1] + k.shape[-1]), v.stride())
    else:
        joined = torch.cat([v, k], -1)
    return call._replace(q=torch.cat([qv, call.q], -1), k=joined, v=joined[..., : v.shape[-1]])


def _follows(second: Tensor, first: Tensor) -> bool:
    """Whether each row of `second` lies right after that of `first`, in one storage."""
    return bool(
        first.dtype == second.dtype
        and first.shape[:-1] == second.shape[:-1]
        and first.stride() == second.stride()
        and first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()
        and second.storage_offset() == first.storage_offset() + first.shape[-1] * first.stride(-1)
    )


def _same_chunk(call: Call, chunk: int, max_seqlen_q: int | None, max_seqlen_k: int | None) -> Tensor:
    """A mask that shows a query only the keys of its own chunk. Chunks count from a sequence's first valid key."""
    rows = call.q.shape[1] if call.cu_seqlens_q is None else max_seqlen_q
    columns = room_for_keys(call) if call.cu_seqlens_k is None else max_seqlen_k
    if rows is None or columns is None:
        raise ValueError("max_seqlen_q and max_seqlen_k: expected numbers beside attention_chunk, got None")
    shift = _lengths(call.kv_lens, call.cu_seqlens_k, columns) - _lengths(call.q_lens, call.cu_seqlens_q, rows)
    first = _lengths(call.kv_starts, None, 0)
    queries = torch.arange(rows, device=call.q.device).view(-1, 1) + shift - first
    keys = torch.arange(columns, device=call.q.device) - first
    return queries // chunk == keys // chunk


def _lengths(lengths: Tensor | None, offsets: Tensor | None, default: int) -> Tensor | int:
    """Each sequence's length, shaped to broadcast against a mask."""
    if lengths is None and offsets is not None:
        lengths = offsets.diff()
    return default if lengths is None else lengths.view(-1, 1, 1, 1)
