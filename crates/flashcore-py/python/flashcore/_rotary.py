"""Rotary embeddings in FlashAttention's call on a cache."""

import torch
from torch import Tensor

from ._flash_call import int32_table
from ._kv_cache import Update, append_after


def append_and_rotate(
    route: int, update: Update, starts: Tensor | None, cu_seqlens_q: Tensor | None
) -> tuple[Tensor, Tensor]:
    """`append_after` for an update with rotary tables and queries. It returns the rotated queries and the new lengths.

    `starts` has each sequence's first new position, where that is not its old length.
    """
    q = update.q
    rotated = update.rotated_q
    assert q is not None and rotated is not None
    share_position = update.queries_share_position
    if starts is not None:
        if int32_table("rotary_seqlens", starts, 1).shape != update.kv_lens.shape:
            raise ValueError(f"rotary_seqlens: expected {update.kv_lens.numel()} positions, got {starts.numel()}")
        positions = _positions(starts, update.k, update.cu_seqlens_new, step=1)
        update = update._replace(positions=positions, queries_share_position=False)

    # One launch does it all, if each query is a new key's own token.
    has_same_tokens = (
        cu_seqlens_q is update.cu_seqlens_new and min(q.dim(), update.k.dim()) > 2 and q.size(-3) == update.k.size(-3)
    )
    if has_same_tokens and (starts is None or not share_position):
        return rotated, append_after(route, update)
    new_lens = append_after(route, update._replace(q=None, rotated_q=None, queries_share_position=False))
    positions = _positions(
        update.kv_lens if starts is None else starts, q, cu_seqlens_q, step=0 if share_position else 1
    )
    return _rotated(q, update, positions), new_lens


def _positions(starts: Tensor, tokens: Tensor, offsets: Tensor | None, step: int) -> Tensor:
    """Those of batched tokens, or of ones that are packed by `offsets`."""
    rows = torch.arange(tokens.shape[-3], dtype=torch.int32, device=starts.device)
    if offsets is None:
        return starts.unsqueeze(1) + step * rows
    owners = torch.searchsorted(offsets[1:-1].contiguous(), rows, right=True)
    return starts[owners] + step * (rows - offsets[owners])


def _rotated(x: Tensor, update: Update, positions: Tensor) -> Tensor:
    assert update.rotary_cos is not None and update.rotary_sin is not None
    rows, pairs = update.rotary_cos.shape
    # On a GPU an index out of range would end the process. Such a query becomes NaN, as in the kernel.
    is_outside = ((positions < 0) | (positions >= rows))[..., None, None]
    if x.is_cpu and not torch.compiler.is_compiling() and is_outside.any():
        raise ValueError(f"rotary_cos: expected a row for each query's position, got {rows} rows")
    tables = (update.rotary_cos, update.rotary_sin)
    cos, sin = (table[positions.clamp(0, rows - 1)].unsqueeze(-2).float() for table in tables)
    cos = cos.masked_fill(is_outside, torch.nan)
    first = slice(0, 2 * pairs, 2) if update.rotary_interleaved else slice(pairs)
    second = slice(1, 2 * pairs, 2) if update.rotary_interleaved else slice(pairs, 2 * pairs)
    wide = x.float()
    out = wide.clone()
    out[..., first] = wide[..., first] * cos - wide[..., second] * sin
    out[..., second] = wide[..., second] * cos + wide[..., first] * sin
    if x.itemsize == 1:
        largest = torch.finfo(x.dtype).max
        out = out.clamp(-largest, largest)
    return out.to(x.dtype)
