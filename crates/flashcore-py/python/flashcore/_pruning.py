"""Takes blocks from a dense weight."""

import torch
from torch import Tensor, get_num_threads

from . import _native
from ._parts import BsrParts, blocks_of
from ._routing import DIRECT, FLOAT_TYPES, route_of


def expect_pruning(block: tuple[int, int], density: float | None) -> None:
    if not isinstance(block, tuple | list) or len(block) != 2 or min(block) < 1:
        raise ValueError(f"block: expected (rows, columns), each at least 1, got {block}")
    if density is not None and not 0 <= density <= 1:
        raise ValueError(f"density: expected a share from 0 to 1, got {density}")


def largest(scores: Tensor, density: float) -> Tensor:
    """Marks that share of the scores. Of equal ones the first are taken."""
    chosen = scores.flatten().argsort(descending=True, stable=True)[: round(density * scores.numel())]
    return (
        torch.zeros(scores.numel(), dtype=torch.bool, device=scores.device).index_fill_(0, chosen, True).view_as(scores)
    )


def parts_at(weight: Tensor, block: tuple[int, int], kept: Tensor) -> BsrParts:
    """What lies outside the weight stays among the values as zeros, whose gradients are zero."""
    return _numbered_parts(weight, blocks_of(weight, block), kept.flatten().nonzero().flatten())


def _numbered_parts(weight: Tensor, blocks: Tensor, numbers: Tensor) -> BsrParts:
    """`numbers` rise, and count the blocks row by row."""
    block_rows, block_columns = blocks.shape[:2]
    rows, columns = numbers // max(block_columns, 1), numbers % max(block_columns, 1)
    starts = torch.searchsorted(rows, torch.arange(block_rows + 1, device=rows.device))
    return BsrParts(blocks[rows, columns], (starts, columns), (weight.shape[0], weight.shape[1]), False)


def blank_parts(shape: tuple[int, int], values: Tensor) -> BsrParts:
    """For a layer whose state is still to be loaded."""
    starts = values.new_zeros(-(-shape[0] // values.shape[1]) + 1, dtype=torch.int64)
    return BsrParts(values, (starts, values.new_zeros(len(values), dtype=torch.int64)), shape, False)


def by_magnitude(weight: Tensor, block: tuple[int, int], density: float | None) -> BsrParts:
    blocks = blocks_of(weight, block)
    count = round((1 if density is None else density) * (blocks.shape[0] * blocks.shape[1]))
    if weight.is_meta:
        return blank_parts((weight.shape[0], weight.shape[1]), weight.new_empty((count, *block)))
    if density is None:
        kept = blocks.ne(0).any(dim=(2, 3))
    elif count and weight.is_cpu and weight.dtype in FLOAT_TYPES and route_of(weight) == DIRECT:
        numbers = _native.largest_blocks(get_num_threads(), weight, block, count)
        return _numbered_parts(weight, blocks, torch.frombuffer(numbers, dtype=torch.int64))
    else:
        kept = largest(blocks.double().square().sum(dim=(2, 3)), density)
    return _numbered_parts(weight, blocks, kept.flatten().nonzero().flatten())
