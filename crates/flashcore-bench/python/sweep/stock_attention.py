"""Attention's sizes, and PyTorch's ways of computing it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from cells import Draw
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention as sdpa

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclass
class Shape:
    batch: int
    heads: int
    kv_heads: int
    queries: int
    keys: int
    head_size: int

    def tensors(self, draw: Draw, heads_first: bool = True) -> list[Tensor]:
        sides = [(self.heads, self.queries), (self.kv_heads, self.keys), (self.kv_heads, self.keys)]
        return [draw.normal(self.batch, *(side if heads_first else side[::-1]), self.head_size) for side in sides]

    def distances(self) -> Tensor:
        """How far each key lies before each query, where the last query stands at the last key."""
        return torch.arange(self.keys - self.queries, self.keys)[:, None] - torch.arange(self.keys)


def draw_heads(draw: Draw, is_grouped: bool = True) -> tuple[int, int, int]:
    """Query heads, KV heads and their size."""
    kv_heads = draw.size("kv", (1, 2, 4, 12), (1, 2, 3, 5), (2, 4, 8))
    group = draw.size("group", (1, 1, 2, 4), (1, 1, 3, 7), (1, 1, 4)) if is_grouped else 1
    return kv_heads * group, kv_heads, draw.size("d", (8, 16, 32, 64), (20, 40, 72, 80, 96, 160), (32, 64, 128, 256))


def draw_prompt(draw: Draw, is_grouped: bool = True) -> Shape:
    heads, kv_heads, size = draw_heads(draw, is_grouped)
    tokens = draw.size("s", range(1, 33), range(17, 300), (128, 512, 1024 if heads * size <= 1024 else 256))
    batch = draw.count("b", heads * tokens * tokens * size, odd=4e7, large=3e8)
    return Shape(batch, heads, kv_heads, tokens, tokens, size)


def draw_decode(draw: Draw, queries: tuple[int, ...] = (1, 1, 1, 2, 5)) -> Shape:
    heads, kv_heads, size = draw_heads(draw)
    count = draw.size("q", queries, queries, queries)
    keys = count + draw.size("past", range(1, 64), range(64, 2000), (1023, 4095, 8191))
    batch = draw.count("b", kv_heads * keys * size, odd=1e6, large=8e6)
    return Shape(batch, heads, kv_heads, count, keys, size)


def as_bias(seen: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros(seen.shape, dtype=dtype).masked_fill_(~seen, -torch.inf)


def unfused(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None = None,
    softcap: float = 0.0,
    sinks: Tensor | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """Two products and a softmax. A KV head's query heads are folded into rows, so no key is repeated."""
    batch, heads, queries, size = q.shape
    kv_heads, keys = k.shape[1:3]
    scores = ((q * size**-0.5).reshape(batch, kv_heads, -1, size) @ k.mT).view(batch, heads, queries, keys)
    if softcap:
        scores = (scores / softcap).tanh() * softcap
    if bias is not None:
        scores = scores + bias
    if sinks is None:
        weights = scores.softmax(-1)
    else:
        weights = torch.cat((scores, sinks.view(-1, 1, 1).expand(batch, -1, queries, 1)), -1).softmax(-1)[..., :-1]
    if dropout:
        weights = torch.nn.functional.dropout(weights, dropout)
    return (weights.reshape(batch, kv_heads, -1, keys) @ v).view(batch, heads, queries, -1)


def folded(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> Tensor:
    return sdpa(q.reshape(*k.shape[:2], -1, q.shape[3]), k, v, bias).reshape(*q.shape[:3], -1)


def stock_ways(
    shape: Shape, dtype: torch.dtype, causal: bool = False, bias: Tensor | None = None, softcap: float = 0.0
) -> dict[str, Attend]:
    """They take heads first. Their masks are made here, outside the timing."""
    causal = causal and shape.queries > 1
    is_plainly_causal = causal and bias is None and shape.queries == shape.keys
    if causal:
        hidden = as_bias(shape.distances() >= 0, dtype)
        bias = hidden if bias is None else bias + hidden
    ways: dict[str, Attend] = {"unfused": partial(unfused, bias=bias, softcap=softcap)}
    if softcap:
        return ways
    group = shape.heads // shape.kv_heads
    masking: dict[str, Any] = {"is_causal": True} if is_plainly_causal else {"attn_mask": bias}
    ways["SDPA"] = partial(sdpa, enable_gqa=group > 1, **masking)
    if group > 1 and shape.queries < shape.keys:
        if bias is not None:
            bias = bias.expand(shape.batch, shape.heads, shape.queries, -1)
            bias = bias.reshape(shape.batch, shape.kv_heads, -1, shape.keys)
        ways["SDPA, heads folded"] = partial(folded, bias=bias)
    return ways


def tokens_first(ways: dict[str, Attend]) -> dict[str, Attend]:
    def transposed(way: Attend, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return way(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)).transpose(1, 2)

    return {name: partial(transposed, way) for name, way in ways.items()}
