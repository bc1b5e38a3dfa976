"""Keeps the checked pattern, and so the plans, of each pair of index tensors while their memory lives."""

import weakref
from collections import deque
from dataclasses import dataclass

import torch
from torch import Tensor, get_num_threads

from . import _native

Indices = tuple[Tensor, Tensor]
Key = tuple[object, ...]

# One buffer may be cut into ever new views. Of those that no matrix holds any more, it keeps the patterns of so many.
_MOST_DROPPED_VIEWS = 128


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
        return sums.index_add_(-3, self._slots_for(values), values.float()).to(values.dtype)

    def ordered_with_scales(self, values: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
        """As `ordered`, for quantized blocks, which can be moved but not added."""
        if self.slots is None:
            return values, scales
        if not len(values) == len(scales) == len(self.slots) == self.count:
            raise ValueError("col_indices: expected each quantized block once, with its values and its scale")
        order = self._slots_for(values).argsort()
        return values.view(torch.uint8)[order].view(values.dtype), scales.float()[order]

    def as_given(self, values: Tensor) -> Tensor:
        return values if self.slots is None else values.index_select(-3, self._slots_for(values))

    def _slots_for(self, values: Tensor) -> Tensor:
        assert self.slots is not None
        if self.slots.is_cuda:
            # They were allocated on another stream, which may reuse them once the entry is dropped.
            self.slots.record_stream(torch.cuda.current_stream(self.slots.device))
        return self.slots.to(values.device)

    def describes(self, indices: Indices) -> bool:
        if self.versions != versions_of(indices):
            return False
        if not indices[1].is_cpu or not indices[0].is_cpu:
            # Tensors from inference mode have no versions, so they are read again, which waits. A capture cannot.
            if not (indices[0].is_inference() or indices[1].is_inference()) or torch.cuda.is_current_stream_capturing():
                return True
            indices = (indices[0].cpu(), indices[1].cpu())
        # A version misses writes through NumPy. On the CPU one can look without waiting.
        if self.given is not None:
            return indices[0].equal(self.given[0]) and indices[1].equal(self.given[1])
        starts = indices[0].contiguous()
        columns = indices[1].contiguous()
        return self.pattern.has_indices(get_num_threads(), _memory(starts), _memory(columns))


_entries: dict[Key, Known] = {}
# For each buffer, the keys of its views that were dropped, the latest last.
_dropped: "weakref.WeakKeyDictionary[torch.UntypedStorage, deque[Key]]" = weakref.WeakKeyDictionary()


def versions_of(indices: Indices) -> list[int]:
    return [0 if x.is_inference() else x._version for x in indices]


def _memory(x: Tensor) -> tuple[int, int, int]:
    return x.data_ptr(), x.numel(), x.element_size()


def pattern_of(indices: Indices, shape: tuple[int, ...], block: tuple[int, ...], owner: object = None) -> Known:
    """Only the first use of indices on a GPU waits for it, unless they are from inference mode.

    `owner` is as in `BsrParts`.
    """
    starts, columns = indices
    key: Key = (shape, block, starts.data_ptr(), starts.shape, starts.stride(), starts.dtype, starts.device)
    key += (columns.data_ptr(), columns.shape, columns.stride(), columns.dtype, columns.device)
    is_capturing = columns.is_cuda and _native.keep_in_graph(starts, columns)
    entry = _entries.get(key)
    if entry is not None and entry.describes(indices):
        return entry
    if is_capturing:
        _expect_fixed(indices, has_changed=entry is not None)
        entry = _check(indices, (_download(starts), _download(columns)), shape, block)
    else:
        entry = _check(indices, (starts.cpu(), columns.cpu()), shape, block)
    entry.watchers = _watchers(key, indices, owner)
    _entries[key] = entry
    return entry


def _watchers(key: Key, indices: Indices, owner: object) -> list[object]:
    """Weak references that take the entry at `key` out again."""
    forget = _entries.pop
    if owner is not None and not isinstance(owner, Tensor):
        return [weakref.ref(owner, lambda _: forget(key, None))]
    storages = [x.untyped_storage() for x in indices]
    dropped = _dropped.setdefault(storages[1], deque())

    def drop(_: object) -> None:
        dropped.append(key)
        if len(dropped) > _MOST_DROPPED_VIEWS:
            forget(dropped.popleft(), None)

    holder = indices[1] if owner is None else owner
    return [weakref.ref(holder, drop), *[weakref.ref(storage, lambda _: forget(key, None)) for storage in storages]]


def _expect_fixed(indices: Indices, has_changed: bool) -> None:
    """A plan is made from the indices' values, so a graph may hold it only if it does not write them itself."""
    segments = [segment for segment in torch.cuda.memory_snapshot() if any(segment["segment_pool_id"])]
    is_in_graphs_pool = any(
        0 <= x.data_ptr() - segment["address"] < segment["total_size"] for x in indices for segment in segments
    )
    if has_changed or is_in_graphs_pool or not all(x.is_contiguous() for x in indices):
        raise RuntimeError(
            "col_indices: a CUDA graph cannot hold a product whose indices it writes or copies. Make them a module's "
            "buffers, and multiply by them once after any change and before the capture"
        )


def _download(indices: Tensor) -> Tensor:
    """As `cpu()`, during a capture. That began with a wait for the device, so their values are there."""
    copy = torch.empty_like(indices, device="cpu")
    _native.download(get_num_threads(), indices.view(torch.int32), copy.view(torch.int32))
    return copy


def _check(indices: Indices, on_host: Indices, shape: tuple[int, ...], block: tuple[int, ...]) -> Known:
    starts = _int32("crow_indices", on_host[0])
    columns = _int32("col_indices", on_host[1])
    try:
        return Known(_native.Pattern(shape, block, starts, columns), versions_of(indices), [], len(columns))
    except ValueError as error:
        # This is checked last, so all else about them is right.
        if "indices that rise" not in str(error):
            raise
    if indices[1].is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("col_indices: expected them in order, or a product with them before a graph is captured")
    width = -(-shape[1] // block[1])
    rows = torch.repeat_interleave(starts.long().diff())
    places, slots = torch.unique(rows * width + columns, return_inverse=True)
    ordered_starts = torch.searchsorted(places, torch.arange(len(starts), device="cpu") * width)
    pattern = _native.Pattern(shape, block, ordered_starts.int(), (places % width).int())
    given = (on_host[0].clone(), on_host[1].clone())
    return Known(pattern, versions_of(indices), [], len(places), slots.to(indices[1].device), given)


def _int32(name: str, indices: Tensor) -> Tensor:
    if indices.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name}: expected int32 or int64, got {indices.dtype}")
    narrow = indices.int().contiguous()
    if not narrow.to(indices.dtype).equal(indices):
        raise ValueError(f"{name}: expected indices below 2^31, got {int(indices.abs().max())}")
    return narrow
