"""PyTorch's form of attention."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, empty_like

from . import _nested
from ._attention import attend, attend_by, run
from ._call import Call
from ._private import is_autocasting
from ._routing import DIRECT, DISPATCHER, autocast, expect_tensors, ignores_default_device, route_of

_ALIASES = "q=query k=key v=value mask=attn_mask dropout=dropout_p"
# The most that the kernels take.
_MAX_HEADS = 1 << 19


@ignores_default_device
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Computes `softmax(scale · query keyᵀ + attn_mask) value`, as PyTorch's function of this name does.

    The leading axes of the three tensors broadcast, and they may be nested tensors. A row that sees no key gives zeros.

    Args:
        query: `[..., heads, queries, head size]`, in float16, bfloat16 or float32.
        key: `[..., KV heads, keys, head size]`.
        value: `[..., KV heads, keys, value size]`.
        attn_mask: Broadcasts to `[..., heads, queries, keys]`. A bool mask shows the keys where it is true, and a float
            one is added to the scores. It may also be a `CausalBias`.
        dropout_p: The probability with which a weight is zeroed.
        is_causal: Query `i` sees only the keys up to `i`.
        scale: Multiplies the dot products. The default is `1 / √head size`.
        enable_gqa: Lets the KV heads be any divisor of the heads.

    Returns:
        `[..., heads, queries, value size]`, in the type of `query`.

    Raises:
        TypeError: An argument has the wrong type. The message starts with its name.
        ValueError: An argument has the wrong shape, value or device.

    >>> q, k, v = torch.randn(3, 2, 4, 16, 8)
    >>> stock = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    >>> torch.allclose(flashcore.scaled_dot_product_attention(q, k, v, is_causal=True), stock, atol=1e-5)
    True
    """
    call = call_of(query, key, value, attn_mask, dropout_p, is_causal, scale)
    route = route_of(query, key, value, attn_mask)
    if route == DIRECT and not is_autocasting():
        out = out_if_plain(call, enable_gqa)
        if out is not None:
            run(call, out, None)
            return out
    elif route != DISPATCHER and needs_no_reshaping(call, enable_gqa):
        return attend_by(route, call, follows_autocast=True)
    if any(isinstance(tensor, Tensor) and tensor.is_nested for tensor in (query, key, value)):
        return _attend_nested(call, enable_gqa)
    return attend_broadcast(call, enable_gqa)


def call_of(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout: float, is_causal: bool, scale: float | None
) -> Call:
    return Call(
        query,
        key,
        value,
        heads_first=True,
        bottom_right=False,
        scale=scale,
        after=0 if is_causal else -1,
        mask=mask,
        aliases=_ALIASES,
        dropout=dropout,
    )


def out_if_plain(call: Call, enable_gqa: bool) -> Tensor | None:
    """A new output, unless the tensors need reshaping."""
    query, key, value = call[:3]
    if not _are_dense(query, key, value):
        return None
    q = query.shape
    v = value.shape
    if not _is_plain(q, key.shape, v, call.mask, enable_gqa) or query.itemsize == 1:
        return None
    return empty_like(query) if q[3] == v[3] else query.new_empty((*q[:3], v[3]))


def needs_no_reshaping(call: Call, enable_gqa: bool) -> bool:
    query, key, value, mask = call[:4]
    return _are_dense(query, key, value) and _is_plain(query.shape, key.shape, value.shape, mask, enable_gqa)


def _are_dense(query: Tensor, key: Tensor, value: Tensor) -> bool:
    return not (query is None or key is None or value is None or query.is_nested or key.is_nested or value.is_nested)


def _is_plain(q: torch.Size, k: torch.Size, v: torch.Size, mask: Tensor | None, enable_gqa: bool) -> bool:
    """Whether the kernels take these shapes as they are."""
    return (
        len(q) == len(k) == len(v) == 4
        and q[0] == k[0] == v[0]
        and k[1] == v[1]
        and (enable_gqa or q[1] == k[1])
        and 0 not in (q[1], k[1], q[3], v[3])
        and q[1] <= _MAX_HEADS
        and (mask is None or mask.dim() <= 4)
    )


def _attend_under_autocast(call: Call) -> Tensor:
    return attend(call, follows_autocast=True)


def attend_broadcast(call: Call, enable_gqa: bool, serve: Callable[[Call], Tensor] = _attend_under_autocast) -> Tensor:
    """`serve` gets the call with four axes in each tensor."""
    query, key, value = call[:3]
    expect_tensors(query=query, key=key, value=value)
    # A CausalBias is a tensor with meaningless contents. Importing its class would import the whole compiler.
    if type(call.mask).__name__ == "CausalBias":
        call = _with_causal_bias(call, call.mask)
    elif call.mask is not None:
        expect_tensors(attn_mask=call.mask)
    if _is_plain(query.shape, key.shape, value.shape, call.mask, enable_gqa):
        return serve(call)
    if query.dim() == key.dim() == value.dim() == 3 and (call.mask is None or call.mask.dim() <= 3):
        q, k, v = query.unsqueeze(0), key.unsqueeze(0), value.unsqueeze(0)
        if _is_plain(q.shape, k.shape, v.shape, None, enable_gqa):
            return serve(call._replace(q=q, k=k, v=v)).squeeze(0)

    batch, heads, kv_heads = _leading_axes(query, key, value, enable_gqa)
    rank = max(query.dim(), key.dim(), value.dim())
    shape = (*batch, heads, query.shape[-2], value.shape[-1])[-rank:]
    if heads == 0 or value.shape[-1] == 0:
        # A sum over no values ties the result to its inputs, whose gradients are zeros.
        nothing = sum(tensor[..., :0].sum() for tensor in (query, key, value))
        return autocast(query).new_zeros(shape) + nothing
    if query.shape[-1] == key.shape[-1] == 0:
        # A dot product over no columns is 0, as one of zeros is.
        query = torch.nn.functional.pad(query, (0, 1))
        key = torch.nn.functional.pad(key, (0, 1))

    if heads > _MAX_HEADS:
        return _attend_heads_as_batch(call._replace(q=query, k=key), heads, serve).reshape(shape)
    call = call._replace(
        q=_four_axes("query", query, batch, heads),
        k=_four_axes("key", key, batch, kv_heads),
        v=_four_axes("value", value, batch, kv_heads),
        mask=None if call.mask is None else _four_axes("attn_mask", call.mask, batch, None),
    )
    return serve(call).reshape(shape)


def _attend_heads_as_batch(call: Call, heads: int, serve: Callable[[Call], Tensor]) -> Tensor:
    """With three axes the batch stands where the heads do, and may be larger than the kernels let those be."""

    def with_one_head(tensor: Tensor) -> Tensor:
        if tensor.dim() < 3:
            return tensor
        if tensor.shape[-3] not in (1, heads):
            tensor = tensor.repeat_interleave(heads // tensor.shape[-3], dim=-3)
        return tensor.unsqueeze(-3)

    mask = call.mask if call.mask is None or call.mask.dim() < 3 else call.mask.unsqueeze(-3)
    call = call._replace(q=with_one_head(call.q), k=with_one_head(call.k), v=with_one_head(call.v), mask=mask)
    return attend_broadcast(call, False, serve)


def _with_causal_bias(call: Call, bias: Any) -> Call:
    if call.after == 0:
        raise ValueError("is_causal: expected False beside an attn_mask that is a CausalBias")
    return call._replace(mask=None, after=0, bottom_right=bias.variant.name == "LOWER_RIGHT")


def _attend_nested(call: Call, enable_gqa: bool) -> Tensor:
    query, key, value = call[:3]
    for name, tensor in {"query": query, "key": key, "value": value}.items():
        if not isinstance(tensor, Tensor) or not tensor.is_nested:
            raise TypeError(f"{name}: expected a nested tensor, as another of query, key and value is")
        if tensor.size(0) != query.size(0):
            raise ValueError(f"{name}: expected {query.size(0)} sequences, as for query, got {tensor.size(0)}")
    if call.mask is not None:
        raise ValueError("attn_mask: expected None beside nested tensors")
    if (
        all(_nested.is_packed(tensor) for tensor in (query, key, value))
        and key.shape[1:3] == value.shape[1:3]
        and (enable_gqa or key.shape[1] in (1, query.shape[1]))
    ):
        return _nested.attend_packed(call)
    sequences = zip(query.unbind(), key.unbind(), value.unbind(), strict=True)
    outs = [attend_broadcast(call._replace(q=q, k=k, v=v), enable_gqa) for q, k, v in sequences]
    return _nested.nested_like(query, outs)


def _leading_axes(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> tuple[tuple[int, ...], int, int]:
    """The batch axes that the three broadcast to, the query heads, and the heads of keys and values."""
    tensors = {"query": query, "key": key, "value": value}
    for name, tensor in tensors.items():
        if tensor.dim() < 2:
            raise ValueError(f"{name}: expected at least 2 axes [sequence, head size], got shape {list(tensor.shape)}")
    try:
        batch = torch.broadcast_shapes(query.shape[:-3], key.shape[:-3], value.shape[:-3])
    except RuntimeError:
        shapes = [list(tensor.shape) for tensor in tensors.values()]
        raise ValueError(f"query, key and value: expected batch axes that broadcast, got shapes {shapes}") from None

    heads, key_heads, value_heads = [tensor.shape[-3] if tensor.dim() > 2 else 1 for tensor in tensors.values()]
    if heads == 1 and not enable_gqa:
        heads = value_heads if key_heads == 1 else key_heads
    for name, count in (("key", key_heads), ("value", value_heads)):
        if count != 1 and count != heads and not (enable_gqa and count > 0 and heads % count == 0):
            raise ValueError(f"{name}: expected 1 or {heads} heads, or with enable_gqa a divisor of that, got {count}")
    if key_heads == value_heads or key_heads == 1 or value_heads == 1:
        return tuple(batch), heads, max(key_heads, value_heads)
    return tuple(batch), heads, heads


def _four_axes(name: str, tensor: Tensor, batch: tuple[int, ...], heads: int | None) -> Tensor:
    """`[batch, heads, rows, columns]`. Only batch axes that cannot be joined, or heads that repeat, are copied."""
    shape = [1] * (len(batch) + 3 - tensor.dim()) + list(tensor.shape)
    if len(shape) != len(batch) + 3 or any(got != 1 and got != full for got, full in zip(shape, batch, strict=False)):
        raise ValueError(f"{name}: expected batch axes that broadcast to {list(batch)}, got shape {list(tensor.shape)}")
    own_heads, rows, columns = shape[-3:]
    if heads is None:
        heads = own_heads
        # Its gradient would otherwise be summed only after it was written out for every sequence.
        if all(extent == 1 for extent in shape[:-3]):
            return tensor.reshape(1, heads, rows, columns)
    elif own_heads != 1 and own_heads != heads:
        tensor = tensor.repeat_interleave(heads // own_heads, dim=-3)
    return tensor.expand(*batch, heads, rows, columns).reshape(math.prod(batch), heads, rows, columns)
