"""Keeps the checked pattern, and so the plans, of each pair of index tensors for as long as their memory lives."""

import weakref
from dataclasses import dataclass

import torch
from torch import Tensor, get_num_threads

from . import _native

Indices = tuple[Tensor, Tensor]


@dataclass(slots=True)
class Known:
    """A pattern, and how the caller's blocks map to it."""

    pattern: _native.Pattern
    versions: list[int]
    watchers: list[object]
    count: int
    # Where blocks are given out of order or twice: the pattern's block for each, and what was given.
    slots: Tensor | None = None
    given: Indices | None = None

    def ordered(self, values: Tensor) -> Tensor:
        """The pattern's values, from the caller's. Those of one block add up before they are rounded."""
        if self.slots is None:
            return values
        if values.shape[-3] != len(self.slots):
            raise ValueError(f"values: expected {len(self.slots)} blocks, got shape {list(values.shape)}")
        sums = values.new_zeros((*values.shape[:-3], self.count, *values.shape[-2:]), dtype=torch.float32)
        return sums.index_add_(-3, self.slots.to(values.device), values.float()).to(values.dtype)

    def as_given(self, values: Tensor) -> Tensor:
        return values if self.slots is None else values.index_select(-3, self.slots.to(values.device))

    def describes(self, indices: Indices) -> bool:
        if self.versions != _versions(indices):
            return False
        # A version misses writes through NumPy or in inference mode. On the CPU one can look without waiting.
        if not indices[1].is_cpu or not indices[0].is_cpu:
            return True
        if self.given is not None:
            return indices[0].equal(self.given[0]) and indices[1].equal(self.given[1])
        starts = indices[0].contiguous()
        columns = indices[1].contiguous()
        return self.pattern.has_indices(get_num_threads(), _memory(starts), _memory(columns))


_entries: dict[tuple[object, ...], Known] = {}


def _versions(indices: Indices) -> list[int]:
    return [0 if x.is_inference() else x._version for x in indices]


def _memory(x: Tensor) -> tuple[int, int, int]:
    return x.data_ptr(), x.numel(), x.element_size()


def pattern_of(indices: Indices, shape: tuple[int, ...], block: tuple[int, ...], owner: object = None) -> Known:
    """Only the first use of indices on a GPU waits for it. `owner` holds their memory, if they only borrow it."""
    key = (shape, block, *[(x.data_ptr(), x.shape, x.stride(), x.dtype, x.device) for x in indices])
    entry = _entries.get(key)
    if entry is not None and entry.describes(indices):
        return entry
    entry = _check(indices, shape, block)
    forget = _entries.pop
    owners = [x.untyped_storage() for x in indices] if owner is None else [owner]
    entry.watchers = [weakref.ref(held, lambda _: forget(key, None)) for held in owners]
    _entries[key] = entry
    return entry


def _check(indices: Indices, shape: tuple[int, ...], block: tuple[int, ...]) -> Known:
    starts = _int32("crow_indices", indices[0].cpu())
    columns = _int32("col_indices", indices[1].cpu())
    try:
        return Known(_native.Pattern(shape, block, starts, columns), _versions(indices), [], len(columns))
    except ValueError as error:
        # This is checked last, so all else about them is right.
        if "indices that rise" not in str(error):
            raise
    width = -(-shape[1] // block[1])
    rows = torch.repeat_interleave(starts.long().diff())
    places, slots = torch.unique(rows * width + columns, return_inverse=True)
    ordered_starts = torch.searchsorted(places, torch.arange(len(starts), device="cpu") * width)
    pattern = _native.Pattern(shape, block, ordered_starts.int(), (places % width).int())
    given = (indices[0].to("cpu", copy=True), indices[1].to("cpu", copy=True))
    return Known(pattern, _versions(indices), [], len(places), slots.to(indices[1].device), given)


def _int32(name: str, indices: Tensor) -> Tensor:
    if indices.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name}: expected int32 or int64, got {indices.dtype}")
    narrow = indices.int().contiguous()
    if not narrow.to(indices.dtype).equal(indices):
        raise ValueError(f"{name}: expected indices below 2^31, got {int(indices.abs().max())}")
    return narrow
