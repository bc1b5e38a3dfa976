"""Takes blocks from a dense weight."""

import torch
from torch import Tensor, nn

from ._parts import BsrParts, blocks_of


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
    starts = nn.functional.pad(kept.sum(dim=1).cumsum(0), (1, 0))
    return BsrParts(
        blocks_of(weight, block)[kept], (starts, kept.nonzero()[:, 1]), (weight.shape[0], weight.shape[1]), False
    )


def blank_parts(shape: tuple[int, int], values: Tensor) -> BsrParts:
    """For a layer whose state is still to be loaded."""
    starts = values.new_zeros(-(-shape[0] // values.shape[1]) + 1, dtype=torch.int64)
    return BsrParts(values, (starts, values.new_zeros(len(values), dtype=torch.int64)), shape, False)


def by_magnitude(weight: Tensor, block: tuple[int, int], density: float | None) -> BsrParts:
    blocks = blocks_of(weight, block)
    if weight.is_meta:
        count = round((1 if density is None else density) * blocks.shape[0] * blocks.shape[1])
        return blank_parts((weight.shape[0], weight.shape[1]), weight.new_empty((count, *block)))
    if density is None:
        return parts_at(weight, block, blocks.ne(0).any(dim=(2, 3)))
    return parts_at(weight, block, largest(blocks.double().square().sum(dim=(2, 3)), density))
