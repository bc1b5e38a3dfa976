"""Remembers which batches of indices repeat one pattern. On a GPU, comparing them would wait for the device."""

import weakref
from typing import NamedTuple

from ._patterns import Indices, versions_of


class _Repeat(NamedTuple):
    pattern: Indices
    # Those of the pattern, and then those of the batch.
    versions: list[int]
    watchers: list[object]


_repeats: dict[tuple[object, ...], _Repeat] = {}


def _key(batch: Indices) -> tuple[object, ...]:
    return tuple((x.data_ptr(), x.shape, x.stride(), x.dtype, x.device) for x in batch)


def repeated(indices: Indices, batch: tuple[int, ...]) -> Indices:
    """The indices with these batch axes. PyTorch's sparse tensors need a copy for each matrix."""
    starts, places = (x.expand(*batch, -1).contiguous() for x in indices)
    # With no copy made, the entry would keep its own key alive.
    if places.is_cuda and indices[1].dim() == 1 and places.numel() > indices[1].numel():
        key = _key((starts, places))
        forget = _repeats.pop
        watchers: list[object] = [
            weakref.ref(x.untyped_storage(), lambda _: forget(key, None)) for x in (starts, places)
        ]
        _repeats[key] = _Repeat(indices, versions_of(indices) + versions_of((starts, places)), watchers)
    return starts, places


def without_repeats(indices: Indices) -> Indices:
    """If `repeated` made them: the same indices as views of its one pattern, whose plans then serve them."""
    if indices[1].dim() == 1 or (known := _repeats.get(_key(indices))) is None:
        return indices
    if known.versions != versions_of(known.pattern) + versions_of(indices):
        return indices
    return known.pattern[0].expand_as(indices[0]), known.pattern[1].expand_as(indices[1])
