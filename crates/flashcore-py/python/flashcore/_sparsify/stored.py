"""Sparse tensors in a model's state. Each describes itself, so the configuration says nothing of them.

In place of a dense `layer.weight` the state has `layer.values`, `layer.crow_indices`, `layer.col_indices` and
`layer.shape`, and under the dense name one element with the format's version. The blocks are those of the dense tensor
as it lies. A tensor that is not called `weight` has its parts under its own name. E4M3 values also have `layer.scales`.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .._parts import BsrParts
from .._patterns import pattern_of
from .._state import PARTS, SCALES, expect_known_version, expect_matching_scales, new_stand_in

# Under this name version 1 also listed its layers in the configuration, as a kind of quantization.
VERSION_1_METHOD = "flashcore_block_sparse"


def part_names(dense_name: str) -> list[str]:
    """Those that every sparse tensor has, and last that of its scales."""
    return [f"{dense_name.removesuffix('.weight')}.{part}" for part in (*PARTS, SCALES)]


def dense_names(state: Mapping[str, Any]) -> list[str]:
    """Of the tensors that have any index."""
    owners = {name.rpartition(".")[0] for name in state if name.endswith((".crow_indices", ".col_indices"))}
    return sorted(owner if owner in state else f"{owner}.weight" for owner in owners)


def read(state: Mapping[str, Any], dense_name: str) -> BsrParts:
    """The state holds tensors, or slices of a file that are read when indexed."""
    *names, scales_name = part_names(dense_name)
    if missing := [name for name in names if name not in state]:
        raise ValueError(f"the checkpoint is damaged: it has no {missing[0]!r}")
    if dense_name in state:
        stand_in = state[dense_name][...]
        if stand_in.shape != (1,):
            raise ValueError(f"the checkpoint is damaged: it has both blocks and a dense tensor for {dense_name!r}")
        expect_known_version(dense_name, stand_in)
    values, starts, columns, shape = (state[name][...] for name in names)
    scales = state[scales_name][...] if scales_name in state else None
    try:
        if values.dim() != 3 or not values.is_floating_point() or columns.shape != values.shape[:1]:
            raise ValueError(f"values: expected a block of floats for each index, got shape {list(values.shape)}")
        expect_matching_scales(values, scales)
        rows, width = shape.tolist()
        pattern_of((starts, columns), (rows, width), values.shape[1:])
    except (ValueError, TypeError, OverflowError) as error:
        raise ValueError(f"the checkpoint's {dense_name!r} is damaged: {error}") from None
    return BsrParts(values, (starts.long(), columns.long()), (rows, width), False, None, scales)


def tensors_of(parts: BsrParts, dense_name: str, dtype: torch.dtype) -> dict[str, Tensor]:
    """`dtype` is the one that its layer computes in."""
    tensors = (parts.values, *parts.indices, torch.tensor(parts.shape, device=parts.values.device), parts.scales)
    state = {name: tensor for name, tensor in zip(part_names(dense_name), tensors, strict=True) if tensor is not None}
    return state | {dense_name: new_stand_in(parts.values, parts.scales is not None, dtype)}
