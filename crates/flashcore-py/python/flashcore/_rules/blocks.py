"""PyTorch's `BlockMask`, to and from the kernels' tables of open and full blocks."""

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._private import version_of


class Blocks(NamedTuple):
    """Each is bool, `[batch or 1, heads or 1, block rows, block columns]`."""

    open: Tensor
    full: Tensor | None


# A model passes one mask to all its layers. Each entry is what the tables were made from, and then those.
_KNOWN: "weakref.WeakKeyDictionary[Any, tuple[list[Tensor | None], list[int | None], Blocks]]" = (
    weakref.WeakKeyDictionary()
)


def blocks_of(mask: Any) -> Blocks:
    lists = [mask.kv_num_blocks, mask.kv_indices, mask.full_kv_num_blocks, mask.full_kv_indices]
    versions = [version_of(tensor) for tensor in lists if tensor is not None]
    # A graph's replay must see lists that were changed in place.
    if None in versions or (lists[0].is_cuda and torch.cuda.is_current_stream_capturing()):
        return _convert(mask)
    known = _KNOWN.get(mask)
    if known is None or known[1] != versions or any(old is not new for old, new in zip(known[0], lists, strict=True)):
        with torch.inference_mode(False):
            known = _KNOWN[mask] = (lists, versions, _convert(mask))
    return known[2]


def _convert(mask: Any) -> Blocks:
    columns = -(-mask.seq_lengths[1] // mask.BLOCK_SIZE[1])
    partial = _listed(mask.kv_num_blocks, mask.kv_indices, columns)
    if mask.full_kv_num_blocks is None:
        return Blocks(partial, None)
    full = _listed(mask.full_kv_num_blocks, mask.full_kv_indices, columns)
    return Blocks(partial | full, full)


def _listed(counts: Tensor, indices: Tensor, columns: int) -> Tensor:
    """Entries past a row's count, or out of range, go to one more column, which is then left out."""
    is_listed = torch.arange(indices.shape[-1], device=indices.device) < counts.unsqueeze(-1)
    places = torch.where(is_listed & (indices >= 0) & (indices < columns), indices, columns).long()
    table = indices.new_zeros((*indices.shape[:-1], columns + 1), dtype=torch.bool)
    return table.scatter_(-1, places, True)[..., :columns]


def as_lists(table: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's count of blocks, and its columns with those first."""
    order = table.to(torch.uint8).argsort(dim=-1, descending=True, stable=True)
    return table.sum(-1, dtype=torch.int32), order.int()
