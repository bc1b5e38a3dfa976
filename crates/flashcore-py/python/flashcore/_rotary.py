"""Rotary embeddings in FlashAttention's call on a cache."""

from typing import NamedTuple

import torch
from torch import Tensor

from ._flash_call import int32_table
from ._kv_cache import Update, append
from ._routing import expect_tensors


class Rotary(NamedTuple):
    cos: Tensor | None
    sin: Tensor | None
    interleaved: bool
    # Each sequence's first new position, where that is not its old length.
    starts: Tensor | None
    queries_share_position: bool


def append_and_rotate(
    update: Update, rotary: Rotary, q: Tensor, cu_seqlens_q: Tensor | None, old_lens: Tensor
) -> Tensor:
    """Runs `update` with its keys rotated, and returns the rotated queries."""
    expect_tensors(rotary_cos=rotary.cos, rotary_sin=rotary.sin)
    if q.dtype.itemsize == 1:
        raise TypeError(f"q: expected 16 or 32 bits beside rotary_cos, got {q.dtype}")
    update = update._replace(rotary_cos=rotary.cos, rotary_sin=rotary.sin, rotary_interleaved=rotary.interleaved)
    starts = old_lens
    if rotary.starts is not None:
        starts = int32_table("rotary_seqlens", rotary.starts, 1)
        if starts.shape != old_lens.shape:
            raise ValueError(f"rotary_seqlens: expected {old_lens.numel()} positions, got {starts.numel()}")
        update = update._replace(positions=_positions(starts, update.k, update.cu_seqlens_new, step=1))

    # One launch does it all, if each query is a new key's own token.
    has_same_tokens = cu_seqlens_q is update.cu_seqlens_new and q.shape[:-2] == update.k.shape[:-2]
    if has_same_tokens and (rotary.starts is None or not rotary.queries_share_position):
        rotated = q.new_empty(q.shape)
        append(update._replace(q=q, rotated_q=rotated, queries_share_position=rotary.queries_share_position))
        return rotated
    append(update)
    return _rotated(q, rotary, _positions(starts, q, cu_seqlens_q, step=0 if rotary.queries_share_position else 1))


def _positions(starts: Tensor, tokens: Tensor, offsets: Tensor | None, step: int) -> Tensor:
    """Those of batched tokens, or of ones that are packed by `offsets`."""
    rows = torch.arange(tokens.shape[-3], dtype=torch.int32, device=starts.device)
    if offsets is None:
        return starts.unsqueeze(1) + step * rows
    owners = torch.searchsorted(offsets[1:-1].contiguous(), rows, right=True)
    return starts[owners] + step * (rows - offsets[owners])


def _rotated(x: Tensor, rotary: Rotary, positions: Tensor) -> Tensor:
    assert rotary.cos is not None and rotary.sin is not None
    cos, sin = (table[positions].unsqueeze(-2).float() for table in (rotary.cos, rotary.sin))
    pairs = cos.shape[-1]
    first = slice(0, 2 * pairs, 2) if rotary.interleaved else slice(pairs)
    second = slice(1, 2 * pairs, 2) if rotary.interleaved else slice(pairs, 2 * pairs)
    out = x.clone()
    out[..., first] = x[..., first] * cos - x[..., second] * sin
    out[..., second] = x[..., second] * cos + x[..., first] * sin
    return out
