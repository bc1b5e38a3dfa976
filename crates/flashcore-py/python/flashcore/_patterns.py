"""Keeps the checked pattern, and so the plans, of each pair of index tensors for as long as their memory lives."""

import weakref
from dataclasses import dataclass

import torch
from torch import Tensor

from . import _native


@dataclass(slots=True)
class _Entry:
    pattern: _native.Pattern
    versions: list[int]
    host_copies: list[Tensor]
    watchers: list[object]


_entries: dict[tuple[object, ...], _Entry] = {}


def pattern_of(
    crow_indices: Tensor, col_indices: Tensor, shape: tuple[int, ...], block: tuple[int, ...]
) -> _native.Pattern:
    """Only the first use of indices on a GPU waits for it."""
    indices = (crow_indices, col_indices)
    key = (shape, block, *[(x.data_ptr(), x.shape, x.stride(), x.dtype, x.device) for x in indices])
    versions = [0 if x.is_inference() else x._version for x in indices]
    entry = _entries.get(key)
    if (
        entry is not None
        and entry.versions == versions
        # A version misses writes through NumPy or in inference mode. On the CPU it is cheap to look.
        and all(not x.is_cpu or x.equal(copy) for x, copy in zip(indices, entry.host_copies, strict=True))
    ):
        return entry.pattern
    copies = [x.to("cpu", copy=True) for x in indices]
    pattern = _native.Pattern(shape, block, _int32("crow_indices", copies[0]), _int32("col_indices", copies[1]))
    forget = _entries.pop
    watchers: list[object] = [weakref.ref(x.untyped_storage(), lambda _: forget(key, None)) for x in indices]
    _entries[key] = _Entry(pattern, versions, copies, watchers)
    return pattern


def _int32(name: str, indices: Tensor) -> Tensor:
    if indices.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name}: expected int32 or int64, got {indices.dtype}")
    narrow = indices.int().contiguous()
    if not narrow.to(indices.dtype).equal(indices):
        raise ValueError(f"{name}: expected indices below 2^31, got {int(indices.abs().max())}")
    return narrow
