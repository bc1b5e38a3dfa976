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
    """Computes `softmax(softmax_scale · q kᵀ) v`, as FlashAttention's function of this name does.

    The last query stands at the last key, and a row that sees no key gives zeros.

    Args:
        q: `[batch, queries, heads, head size]`, in float16, bfloat16 or float32.
        k: `[batch, keys, KV heads, head size]`. The KV heads divide the heads (GQA).
        v: `[batch, keys, KV heads, value size]`.
        dropout_p: The probability with which a weight is zeroed.
        softmax_scale: The default is `1 / √head size`.
        causal: Hides the keys after each query's own place.
        window_size: How many keys a query sees before and after its own place. -1 is unbounded.
        softcap: Turns each scaled score `s` into `softcap · tanh(s / softcap)`. 0 is off.
        alibi_slopes: float32, `[heads]` or `[batch, heads]`.
        deterministic: Has no effect, since the gradients always are.
        return_attn_probs: Also returns the log-sum-exp, `[batch, heads, queries]`, and an empty tensor.
        extras: FlashAttention-3's keywords, such as `k_descale`, and `sinks`.

    Returns:
        `[batch, queries, heads, value size]`.

    Raises:
        TypeError: An argument has the wrong type. The message starts with its name.
        ValueError: An argument has the wrong shape, value or device.

    >>> q, k = torch.zeros(2, 1, 3, 1, 8)
    >>> v = torch.tensor([1.0, 3.0, 8.0]).view(1, 3, 1, 1)
    >>> flashcore.flash_attn_func(q, k, v, causal=True).flatten()  # Equal scores give the mean of the values seen.
    tensor([1., 2., 4.])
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
    """Computes attention within each sequence of a packed batch. The arguments not listed are `flash_attn_func`'s.

    Args:
        q: `[tokens, heads, head size]`, with the sequences end to end.
        k: `[tokens, KV heads, head size]`, or with `block_table` `[pages, page size, KV heads, head size]`.
        v: Like `k`, with any head size.
        cu_seqlens_q: int32, `[batch + 1]`. Where each sequence starts in `q`. With None, `q` is batched.
        cu_seqlens_k: The same for `k` and `v`.
        max_seqlen_q: Not read. Lengths come from the offsets.
        max_seqlen_k: Not read.
        block_table: int32, `[batch, pages]`. Each sequence's pages.
        seqused_q: int32, `[batch]`. Uses only so many queries of each sequence.
        seqused_k: The same for keys.

    Returns:
        `[tokens, heads, value size]`. The log-sum-exp of `return_attn_probs` is `[heads, tokens]`.

    Raises:
        TypeError: An argument has the wrong type. The message starts with its name.
        ValueError: An argument has the wrong shape, value or device. A GPU finds a bad length or page only later: that
            sequence's output is NaN, and `check_lengths` or the next call raises the error.

    >>> q, k = torch.zeros(2, 3, 1, 8)
    >>> v = torch.tensor([1.0, 3.0, 8.0]).view(3, 1, 1)
    >>> starts = torch.tensor([0, 2, 3], dtype=torch.int32)
    >>> flashcore.flash_attn_varlen_func(q, k, v, starts, starts, 2, 2).flatten()
    tensor([2., 2., 8.])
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
