"""Products of CSR and COO matrices on the CPU. They read the tensors' own indices, and need no pattern or plan."""

from typing import Any

import torch
from torch import Tensor, get_num_threads

from . import _native
from ._parts import BsrParts
from ._patterns import Indices, as_array, expect_index_type, groups_of, is_coo, memory_of


def is_scattered(values: Tensor, indices: Indices) -> bool:
    """Whether these are single values in host memory. Their axes are as in `BsrParts`."""
    return values.shape[-2:] == (1, 1) and values.is_cpu and indices[1].is_cpu and indices[0].is_cpu


def _contiguous(indices: Indices) -> Indices:
    rows, columns = indices
    expect_index_type("crow_indices", rows)
    expect_index_type("col_indices", columns)
    if columns.dim() != 1 or (rows.dim() != 1 and rows.shape[:-1] != (1,)):
        raise ValueError(f"col_indices: expected indices of one axis, got {list(rows.shape)} and {list(columns.shape)}")
    return as_array(rows), as_array(columns)


def _entries(held: Indices, shape: tuple[int, ...]) -> Any:
    """The native module gets addresses, so the caller holds the tensors meanwhile."""
    return shape, memory_of(held[0]), memory_of(held[1]), not is_coo(held)


def _groups(indices: Indices, shape: tuple[int, ...], by_column: bool, owner: object) -> _native.Groups | None:
    return groups_of(indices, shape, owner) if by_column or is_coo(indices) else None


def multiply(
    out: Tensor, sparse: BsrParts, dense: Tensor, bias: Tensor | None, sparse_first: bool, activation: str
) -> None:
    values, indices, shape, transposed, owner, _ = sparse
    held = _contiguous(indices)
    matrix = (_entries(held, shape), values, transposed, _groups(indices, shape, transposed == sparse_first, owner))
    _native.multiply_entries(get_num_threads(), out, matrix, dense, bias, sparse_first, activation)


def multiply_pair(out: Tensor, *factors: BsrParts) -> None:
    held = [_contiguous(parts.indices) for parts in factors]
    a, b = (
        (_entries(own, shape), values, transposed, _groups(indices, shape, transposed, owner))
        for own, (values, indices, shape, transposed, owner, _) in zip(held, factors, strict=True)
    )
    _native.multiply_entry_pair(get_num_threads(), out, a, b)


def sample(out: Tensor, a: Tensor, b: Tensor, indices: Indices) -> None:
    held = _contiguous(indices)
    _native.sample_entries(get_num_threads(), out, _entries(held, (a.shape[-2], b.shape[-1])), a, b)


def repeats_among(indices: Indices, shape: tuple[int, ...]) -> Tensor | None:
    """Whether an earlier entry has the same place as each, or None if none has."""
    held = _contiguous(indices)
    flags = held[1].new_zeros(held[1].shape, dtype=torch.bool)
    has_any = _native.flag_repeats(
        get_num_threads(), memory_of(flags), _entries(held, shape), groups_of(indices, shape)
    )
    return flags if has_any else None
