"""Turns FlashAttention's arguments into a call."""

from typing import Any, TypeVar

import torch
from torch import Tensor
from typing_extensions import TypedDict

from ._call import Call, window_sides
from ._routing import DIRECT, FLOAT_TYPES, expect_tensors, route_of
from ._rules import with_rules

ALIASES = "scale=softmax_scale dropout=dropout_p window=window_size q_lens=seqused_q kv_starts=cache_leftpad"
ALIASES += " q_scale=q_descale k_scale=k_descale v_scale=v_descale"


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
_DESCALES = ("q_descale", "k_descale", "v_descale")

SomeExtras = TypeVar("SomeExtras", bound=CacheExtras)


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
    aliases: str,
    **inputs: Tensor | None,
) -> Call:
    before, after = window_sides("window_size", window_size, causal)
    if alibi_slopes is not None:
        inputs["alibi_slopes"] = alibi_slopes
    return Call(
        q,
        k,
        v,
        inputs=inputs,
        scale=softmax_scale,
        before=before,
        after=after,
        softcap=softcap,
        dropout=dropout_p,
        aliases=aliases,
    )


def int32_table(name: str, table: Tensor | None, rank: int) -> Tensor:
    """Checks lengths, offsets or pages that Python computes with. The kernels check the others."""
    if type(table) is not Tensor or table.is_nested:
        expect_tensors(**{name: table})
    assert table is not None
    if table.dtype != torch.int32:
        raise TypeError(f"{name}: expected int32, got {table.dtype}")
    if table.dim() != rank:
        raise ValueError(f"{name}: expected a tensor of rank {rank}, got shape {list(table.shape)}")
    return table


def checked_extras(extras: SomeExtras) -> SomeExtras:
    """With descales in float32. One tensor that is given twice stays one, which is how a latent cache is known."""
    for name in extras:
        if name not in _EXTRAS:
            raise TypeError(f"{name}: FlashCore's flash_attn functions have no such argument")
    checked: Any = dict(extras)
    if checked.get("attention_chunk", 0) < 0:
        raise ValueError(f"attention_chunk: expected a size, or 0 for none, got {checked['attention_chunk']}")
    widened: list[tuple[Tensor, Tensor]] = []
    for name in _DESCALES:
        scale = checked.get(name)
        if isinstance(scale, Tensor) and scale.dtype != torch.float32 and scale.dtype in FLOAT_TYPES:
            same = [wide for given, wide in widened if given is scale]
            checked[name] = same[0] if same else scale.float()
            widened.append((scale, checked[name]))
    return checked


def with_extras(call: Call, extras: Extras) -> Call:
    extras = checked_extras(extras)
    # One split is FlashAttention's way to batch invariance. Any other number is a hint that the cost model can spare.
    if extras.get("num_splits") == 1:
        call = call._replace(batch_invariant=True)
    if (sinks := extras.get("sinks")) is not None:
        expect_tensors(sinks=sinks)
        call = call.with_inputs(sinks=sinks.float())
    if chunk := extras.get("attention_chunk"):
        call = _in_chunks(call, chunk)
    call = call.with_inputs(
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


def _room_for_keys(call: Call) -> int:
    """The most keys that a sequence can have, unless keys are packed."""
    table = call.get("page_table")
    pages = 1 if table is None else table.shape[-1]
    return pages * call.k.shape[1]


def _with_value_queries(call: Call, qv: Tensor) -> Call:
    """`q·k + qv·v` is one dot product of the joined tensors."""
    expect_tensors(qv=qv)
    shape = (*call.q.shape[:-1], call.v.shape[-1])
    if qv.shape != shape:
        raise ValueError(f"qv: expected shape {list(shape)}, got {list(qv.shape)}")
    if call.get("k_scale") is not call.get("v_scale"):
        raise ValueError("v_descale: expected the very tensor that k_descale is, beside qv")
    k = call.k
    v = call.v
    if route_of(k, v) == DIRECT and _follows(k, v):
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


def _in_chunks(call: Call, chunk: int) -> Call:
    """Shows a query only the keys of its own chunk. Chunks count from a sequence's first valid key."""
    expect_tensors(q=call.q, k=call.k)
    if min(call.q.dim(), call.k.dim()) < 3:
        # The kernels' checks name what is wrong.
        return call
    first_key = _lengths("cache_leftpad", call.get("kv_starts"), "", None, 0)
    keys = _lengths("seqused_k", call.get("kv_lens"), "cu_seqlens_k", call.get("cu_seqlens_k"), _room_for_keys(call))
    queries = _lengths("seqused_q", call.get("q_lens"), "cu_seqlens_q", call.get("cu_seqlens_q"), call.q.shape[1])
    first_query = keys - queries - first_key

    def is_same_chunk(b: Any, h: Any, i: Any, j: Any) -> Any:
        query = i + (first_query[b] if isinstance(first_query, Tensor) else first_query)
        key = j - first_key[b] if isinstance(first_key, Tensor) else j
        return query // chunk == key // chunk

    # A window of a chunk on each side lets the kernels skip all other tiles.
    before, after = (chunk - 1 if side < 0 else min(side, chunk - 1) for side in (call.before, call.after))
    return with_rules(call._replace(before=before, after=after), None, is_same_chunk, None)


def _lengths(
    name: str, lengths: Tensor | None, offsets_name: str, offsets: Tensor | None, default: int
) -> Tensor | int:
    """Each sequence's length, or the one that all have."""
    if lengths is not None:
        return int32_table(name, lengths, 1)
    return default if offsets is None else int32_table(offsets_name, offsets, 1).diff()
