"""Turns FlashAttention's arguments into a call."""

import torch
from torch import Tensor
from typing_extensions import TypedDict

from ._call import Call, window_sides
from ._routing import expect_tensors

SPELLING = "scale=softmax_scale dropout=dropout_p window=window_size q_lens=seqused_q kv_starts=cache_leftpad"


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
_NOT_SERVED = ("q_descale", "k_descale", "v_descale")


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
    for name, value in extras.items():
        if name not in _EXTRAS:
            raise TypeError(f"{name}: FlashCore's flash_attn functions have no such argument")
        if name in _NOT_SERVED and value is not None:
            raise NotImplementedError(f"{name}: FlashCore does not serve 8-bit attention")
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
    if (qv := extras.get("qv")) is not None:
        call = _with_value_queries(call, qv)
    return call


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
    return call._replace(q=torch.cat([call.q, qv], -1), k=torch.cat([call.k, call.v], -1))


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
