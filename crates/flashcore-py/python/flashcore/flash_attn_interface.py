"""FlashAttention-2's functions. They also take FlashAttention-3's keywords; `flash_attn_3` has that one's order.

All are deterministic. With `return_attn_probs` they return `out`, `lse`, and an empty tensor in place of the
probabilities.
"""

from typing import Any

from torch import Tensor
from typing_extensions import Unpack

from ._attention import attend, attend_with_lse
from ._call import Call
from ._flash_cache import flash_attn_with_kvcache
from ._flash_call import ALIASES, Extras, flash_call, int32_table, with_extras
from ._routing import expect_tensors

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]

_KV_ALIASES = f"{ALIASES} k=kv v=kv"
_QKV_ALIASES = f"{ALIASES} q=qkv k=qkv v=qkv cu_seqlens_q=cu_seqlens cu_seqlens_k=cu_seqlens"
_VARLEN_ALIASES = f"{ALIASES} page_table=block_table kv_lens=seqused_k"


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
    **extras: Unpack[Extras],
) -> Any:
    """Attention over `[batch, sequence, heads, head size]`, where the last query stands at the last key.

    `lse` is `[batch, heads, queries]`.
    """
    call = flash_call(q, k, v, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, ALIASES)
    return _results(call, extras, return_attn_probs)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    **extras: Unpack[Extras],
) -> Any:
    """`flash_attn_func` with `kv` of `[batch, sequence, 2, heads, head size]`."""
    k, v = _unpack("kv", kv, rank=5)
    call = flash_call(q, k, v, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, _KV_ALIASES)
    return _results(call, extras, return_attn_probs)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    num_heads_q: int | None = None,
    **extras: Unpack[Extras],
) -> Any:
    """`flash_attn_func` with `qkv` of `[batch, sequence, 3, heads, head size]`.

    With `num_heads_q` it may be `[batch, sequence, query heads + 2 · KV heads, head size]`.
    """
    if num_heads_q is not None and isinstance(qkv, Tensor) and qkv.dim() == 4:
        q, k, v = _split_heads(qkv, num_heads_q)
    else:
        q, k, v = _unpack("qkv", qkv, rank=5)
    call = flash_call(q, k, v, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, _QKV_ALIASES)
    return _results(call, extras, return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int | None,
    max_seqlen_k: int | None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    *,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    **extras: Unpack[Extras],
) -> Any:
    """`flash_attn_func` over packed `[tokens, heads, head size]`, with `lse` of `[heads, tokens]`.

    `seqused_q` and `seqused_k` use only the start of each sequence. A tensor with no offsets is batched. With
    `block_table`, `k` and `v` are `[pages, page size, heads, head size]`. Lengths are read from the offsets, so the
    result does not depend on `max_seqlen_q` or `max_seqlen_k`.
    """
    _expect_offsets("cu_seqlens_q", cu_seqlens_q, q)
    _expect_offsets("cu_seqlens_k", cu_seqlens_k, k)
    aliases = _VARLEN_ALIASES
    if block_table is not None:
        if seqused_k is None:
            seqused_k = int32_table("cu_seqlens_k", cu_seqlens_k, 1).diff()
            aliases += " kv_lens=cu_seqlens_k"
        cu_seqlens_k = None
    scoring = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    call = flash_call(
        q,
        k,
        v,
        *scoring,
        aliases,
        q_lens=seqused_q,
        kv_lens=seqused_k,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        page_table=block_table,
    )
    return _results(call, extras, return_attn_probs)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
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
    **extras: Unpack[Extras],
) -> Any:
    """`flash_attn_varlen_func` with `kv` of `[tokens, 2, heads, head size]`."""
    k, v = _unpack("kv", kv, rank=4)
    expect_tensors(cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)
    scoring = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    call = flash_call(q, k, v, *scoring, _KV_ALIASES, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)
    return _results(call, extras, return_attn_probs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    **extras: Unpack[Extras],
) -> Any:
    """`flash_attn_varlen_func` with `qkv` of `[tokens, 3, heads, head size]`."""
    q, k, v = _unpack("qkv", qkv, rank=4)
    expect_tensors(cu_seqlens=cu_seqlens)
    scoring = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    call = flash_call(q, k, v, *scoring, _QKV_ALIASES, cu_seqlens_q=cu_seqlens, cu_seqlens_k=cu_seqlens)
    return _results(call, extras, return_attn_probs)


def _results(call: Call, extras: Extras, return_attn_probs: bool) -> Any:
    if extras:
        call = with_extras(call, extras)
    if not return_attn_probs:
        return attend(call)
    out, lse = attend_with_lse(call)
    return out, lse, out.new_empty(0)


def _expect_offsets(name: str, offsets: Tensor | None, tensor: Tensor) -> None:
    if offsets is None and isinstance(tensor, Tensor) and tensor.dim() == 3:
        raise TypeError(f"{name}: expected the offsets of a packed tensor, got None")


def _unpack(name: str, packed: Tensor, rank: int) -> tuple[Tensor, ...]:
    """Views of the parts of `kv` or `qkv`, one for each letter."""
    expect_tensors(**{name: packed})
    if packed.dim() != rank or packed.shape[-3] != len(name):
        expected = f"{rank} axes that end in [{len(name)}, heads, head size]"
        raise ValueError(f"{name}: expected {expected}, got shape {list(packed.shape)}")
    return packed.unbind(-3)


def _split_heads(qkv: Tensor, query_heads: int) -> tuple[Tensor, ...]:
    kv_heads, left_over = divmod(qkv.shape[2] - query_heads, 2)
    if query_heads < 1 or kv_heads < 1 or left_over:
        expected = f"a number that leaves an even share of the {qkv.shape[2]} heads of qkv"
        raise ValueError(f"num_heads_q: expected {expected}, got {query_heads}")
    return qkv.split([query_heads, kv_heads, kv_heads], dim=2)
