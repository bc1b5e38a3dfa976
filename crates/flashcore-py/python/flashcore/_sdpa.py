"""PyTorch's form of attention."""

import math

import torch
from torch import Tensor, empty_like, get_num_threads

from . import _native
from ._attention import attend, new_out, refuse_dropout
from ._routing import expect_tensors, is_direct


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
    """`torch.nn.functional.scaled_dot_product_attention`, without dropout or gradients.

    Tensors are `[..., heads, sequence, head size]`, and their leading axes broadcast. With `is_causal` the first query
    stands at the first key. A row that sees no key gives zeros.
    """
    if dropout_p:
        refuse_dropout("dropout_p", dropout_p)
    after = 0 if is_causal else -1
    if (
        type(query) is type(key) is type(value) is Tensor
        and not query.is_nested
        and is_direct(query, key, value, attn_mask)
    ):
        q, k, v = query.shape, key.shape, value.shape
        if len(q) == len(k) == len(v) == 4 and q[0] == k[0] == v[0] and k[1] == v[1] and (enable_gqa or q[1] == k[1]):
            out = empty_like(query) if q[3] == v[3] else new_out(query, value)
            _native.attention(get_num_threads(), out, None, query, key, value, True, False, scale, -1, after, attn_mask)
            return out

    expect_tensors(query=query, key=key, value=value)
    bottom_right = False
    # A CausalBias is a tensor with meaningless contents. Importing its class would import the whole compiler.
    if type(attn_mask).__name__ == "CausalBias":
        if is_causal:
            raise ValueError("is_causal: expected False beside an attn_mask that is a CausalBias")
        bottom_right = attn_mask.variant.name == "LOWER_RIGHT"  # type: ignore[union-attr]
        attn_mask, after = None, 0
    batch, heads, kv_heads = _leading_axes(query, key, value, enable_gqa)
    q, k, v = query.shape, key.shape, value.shape
    if attn_mask is not None:
        expect_tensors(attn_mask=attn_mask)
        attn_mask = _four_axes("attn_mask", attn_mask, batch, None)
    out, _ = attend(
        _four_axes("query", query, batch, heads),
        _four_axes("key", key, batch, kv_heads),
        _four_axes("value", value, batch, kv_heads),
        heads_first=True,
        bottom_right=bottom_right,
        scale=scale,
        after=after,
        mask=attn_mask,
    )
    return out.reshape((*batch, heads, q[-2], v[-1])[-max(len(q), len(k), len(v)) :])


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
    counts = [tensor.shape[-3] if tensor.dim() > 2 else 1 for tensor in tensors.values()]
    heads = max(counts) if counts[0] == 1 and not enable_gqa else counts[0]
    for name, count in (("key", counts[1]), ("value", counts[2])):
        if count != 1 and count != heads and not (enable_gqa and count > 0 and heads % count == 0):
            raise ValueError(f"{name}: expected 1 or {heads} heads, or with enable_gqa a divisor of that, got {count}")
    fewer, more = min(counts[1], counts[2]), max(counts[1], counts[2])
    return tuple(batch), heads, more if fewer == more or fewer == 1 else heads


def _four_axes(name: str, tensor: Tensor, batch: tuple[int, ...], heads: int | None) -> Tensor:
    """`[batch, heads, rows, columns]`. Only batch axes that cannot be joined, or heads that repeat, are copied."""
    shape = [1] * (len(batch) + 3 - tensor.dim()) + list(tensor.shape)
    if len(shape) != len(batch) + 3 or any(got != 1 and got != full for got, full in zip(shape, batch, strict=False)):
        raise ValueError(f"{name}: expected batch axes that broadcast to {list(batch)}, got shape {list(tensor.shape)}")
    own_heads, rows, columns = shape[-3:]
    if heads is None:
        heads = own_heads
    elif own_heads != 1 and own_heads != heads:
        tensor = tensor.repeat_interleave(heads // own_heads, dim=-3)
    return tensor.expand(*batch, heads, rows, columns).reshape(math.prod(batch), heads, rows, columns)
