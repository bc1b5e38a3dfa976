"""The routing of a mixture of experts: tokens are permuted into groups before the products, and back after them."""

import torch
from torch import Tensor, get_num_threads

from . import _native
from ._operators import define
from ._routing import DIRECT, route_of


def _new_tables(choices: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    offsets = choices.new_empty(experts, dtype=torch.int32)
    gather = offsets.new_empty(choices.numel())
    return offsets, gather, torch.empty_like(gather)


def _compute(choices: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    tables = _new_tables(choices, experts)
    _native.permute(get_num_threads(), choices, *tables)
    return tables


_operator = define("permute", _compute, _new_tables)


def permute(choices: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """Sorts `[tokens, top_k]` choices by expert: a grouped product's `offs` and `gather`, and each choice's row in it.

    A number that is no expert's here, such as one of another process, comes after every group.
    """
    return _compute(choices, experts) if route_of(choices) == DIRECT else _operator(choices, experts)


def unpermute(results: Tensor, places: Tensor, weights: Tensor, dtype: torch.dtype) -> Tensor:
    """Each token's sum of its rows of `results`, by `[tokens, top_k]` weights. `places` is from `permute`."""
    tokens, top_k = weights.shape
    if route_of(results, weights) != DIRECT:
        # PyTorch's own operators bring their gradients, and its compiler fuses them.
        by_token = results.index_select(0, places).view(tokens, top_k, results.shape[1])
        return (by_token * weights[..., None]).sum(dim=1).to(dtype)
    out = results.new_empty((tokens, results.shape[1]), dtype=dtype)
    _native.unpermute(get_num_threads(), out, results, places, weights)
    return out
