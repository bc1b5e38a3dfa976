"""Keeps the checked pattern, and so the plans, of each pair of index tensors while their memory lives."""

import weakref
from collections import deque
from dataclasses import dataclass, field

import torch
from torch import Tensor, get_num_threads
from torch.utils.weak import WeakIdKeyDictionary

from . import _native

Indices = tuple[Tensor, Tensor]
Key = tuple[object, ...]

# One buffer may be cut into ever new views. Of those that no matrix holds any more, it keeps the patterns of so many.
_MOST_DROPPED_VIEWS = 128


class _Reading:
    """Stands for the indices of a sparse tensor on a GPU, and of the tensors that FlashCore makes with them."""


# A sparse tensor counts writes to its indices from zero, whatever befell their memory before. So a new one is read.
_readings = WeakIdKeyDictionary()


def _reading_of(matrix: Tensor) -> _Reading:
    base = matrix if matrix._base is None else matrix._base
    reading: _Reading = _readings.setdefault(base, _Reading())
    return reading


def share_reading(matrix: Tensor, other: Tensor) -> None:
    """Notes that `other` was made with the indices of `matrix`."""
    _readings[other] = _reading_of(matrix)


def is_coo(indices: Indices) -> bool:
    return indices[0].dim() > indices[1].dim()


@dataclass(slots=True)
class _Sorted:
    """The entries of a CSR or COO matrix on the CPU. They check themselves against its indices in each use."""

    groups: _native.Groups
    watchers: list[object]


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
    # On a GPU: the sparse tensors that are known to have these indices, and once a second one has come, a copy of them.
    readings: "weakref.WeakSet[_Reading]" = field(default_factory=weakref.WeakSet)
    on_device: Indices | None = None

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

    def repeats(self) -> Tensor | None:
        """Whether an earlier block has the same place as each, or None if none has."""
        if self.slots is None or len(self.slots) == self.count:
            return None
        slots = self._slots_for(self.slots)
        numbers = torch.arange(len(slots), device=slots.device)
        firsts = numbers.new_empty(self.count).scatter_reduce_(0, slots, numbers, "amin", include_self=False)
        return firsts[slots] != numbers

    def _slots_for(self, values: Tensor) -> Tensor:
        assert self.slots is not None
        if self.slots.is_cuda:
            # They were allocated on another stream, which may reuse them once the entry is dropped.
            self.slots.record_stream(torch.cuda.current_stream(self.slots.device))
        return self.slots.to(values.device)

    def describes(self, indices: Indices, reading: _Reading | None) -> bool:
        if self.versions != versions_of(indices):
            return False
        if indices[1].is_cpu and indices[0].is_cpu:
            return self._has(indices)
        is_new = reading is not None and reading not in self.readings
        # Tensors from inference mode have no versions, so they are read again too, which waits.
        if not (is_new or indices[0].is_inference() or indices[1].is_inference()):
            return True
        if torch.cuda.is_current_stream_capturing():
            is_readable = all(x.is_contiguous() for x in indices)
            return not is_new or (is_readable and self._has((_download(indices[0]), _download(indices[1]))))
        if self.on_device is not None:
            return indices[0].equal(self.on_device[0]) and indices[1].equal(self.on_device[1])
        copy = (indices[0].clone(), indices[1].clone())
        if self._has((copy[0].cpu(), copy[1].cpu())):
            self.on_device = copy
        return self.on_device is not None

    def _has(self, indices: Indices) -> bool:
        # A version misses writes through NumPy. On the CPU one can look without waiting.
        if self.given is not None:
            return indices[0].equal(self.given[0]) and indices[1].equal(self.given[1])
        starts = as_array(indices[0])
        columns = as_array(indices[1])
        return self.pattern.has_indices(get_num_threads(), memory_of(starts), memory_of(columns))


_entries: dict[Key, Known | _Sorted] = {}
# For each buffer, the keys of its views that were dropped, the latest last.
_dropped: "weakref.WeakKeyDictionary[torch.UntypedStorage, deque[Key]]" = weakref.WeakKeyDictionary()


def versions_of(indices: Indices) -> list[int]:
    return [0 if x.is_inference() else x._version for x in indices]


def as_array(x: Tensor) -> Tensor:
    """Contiguous and aligned. Indices that are mapped from a file may start at any byte."""
    x = x.contiguous()
    return x.clone() if x.data_ptr() % x.element_size() else x


def memory_of(x: Tensor) -> tuple[int, int, int]:
    return x.data_ptr(), x.numel(), x.element_size()


def _key(indices: Indices, shape: tuple[int, ...], block: tuple[int, ...] | None) -> Key:
    starts, columns = indices
    key: Key = (shape, block, starts.data_ptr(), starts.shape, starts.stride(), starts.dtype, starts.device)
    return (*key, columns.data_ptr(), columns.shape, columns.stride(), columns.dtype, columns.device)


def groups_of(indices: Indices, shape: tuple[int, ...], owner: object = None) -> _native.Groups:
    """Where to keep a matrix's entries once they are sorted. `owner` is as in `BsrParts`."""
    key = _key(indices, shape, None)
    entry = _entries.get(key)
    if not isinstance(entry, _Sorted):
        entry = _entries[key] = _Sorted(_native.Groups(), _watchers(key, indices, owner))
    return entry.groups


def pattern_of(indices: Indices, shape: tuple[int, ...], block: tuple[int, ...], owner: object = None) -> Known:
    """Only the first use of indices or of a sparse tensor on a GPU waits for it, unless they are from inference mode.

    `owner` is as in `BsrParts`.
    """
    starts, columns = indices
    key = _key(indices, shape, block)
    reading = _reading_of(owner) if isinstance(owner, Tensor) and owner.is_cuda else None
    is_capturing = columns.is_cuda and _native.keep_in_graph(starts, columns)
    entry = _entries.get(key)
    if not isinstance(entry, Known) or not entry.describes(indices, reading):
        if is_capturing:
            _expect_fixed(indices, has_changed=entry is not None)
            entry = _check(indices, (_download(starts), _download(columns)), shape, block)
        else:
            entry = _check(indices, (starts.cpu(), columns.cpu()), shape, block)
        entry.watchers = _watchers(key, indices, owner)
        _entries[key] = entry
    if reading is not None:
        entry.readings.add(reading)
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
    if is_coo(on_host):
        rows, columns = (_below(f"indices[{axis}]", on_host[axis].flatten(), shape[axis]) for axis in (0, 1))
    else:
        starts = _int32("crow_indices", on_host[0])
        columns = _int32("col_indices", on_host[1])
        try:
            return Known(_native.Pattern(shape, block, starts, columns), versions_of(indices), [], len(columns))
        except ValueError as error:
            # This is checked last, so all else about them is right.
            if "indices that rise" not in str(error):
                raise
        rows = torch.repeat_interleave(starts.long().diff())
    if indices[1].is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("col_indices: expected them in order, or a product with them before a graph is captured")
    height, width = (-(-shape[axis] // block[axis]) for axis in (0, 1))
    places, slots = torch.unique(rows * width + columns, return_inverse=True)
    ordered_starts = torch.searchsorted(places, torch.arange(height + 1, device="cpu") * width)
    pattern = _native.Pattern(shape, block, ordered_starts.int(), (places % width).int())
    given = (on_host[0].clone(), on_host[1].clone())
    return Known(pattern, versions_of(indices), [], len(places), slots.to(indices[1].device), given)


def _below(name: str, indices: Tensor, end: int) -> Tensor:
    expect_index_type(name, indices)
    outside = indices[(indices < 0) | (indices >= end)]
    if len(outside):
        raise ValueError(f"{name}: expected indices in the range 0..{end}, got {int(outside[0])}")
    return indices.long()


def expect_index_type(name: str, indices: Tensor) -> None:
    if indices.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name}: expected int32 or int64, got {indices.dtype}")


def _int32(name: str, indices: Tensor) -> Tensor:
    expect_index_type(name, indices)
    narrow = indices.int().contiguous()
    if not narrow.to(indices.dtype).equal(indices):
        raise ValueError(f"{name}: expected indices below 2^31, got {int(indices.abs().max())}")
    return narrow
