"""The routing of a mixture of experts: tokens are permuted into groups before the products, and back after them."""

from typing import Any

import torch
from torch import Tensor, get_num_threads

from . import _native
from ._operators import define
from ._private import is_batched
from ._routing import AUTOGRAD, DIRECT, route_of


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


def _sum(results: Tensor, places: Tensor, weights: Tensor, dtype: torch.dtype) -> Tensor:
    out = results.new_empty((weights.shape[0], results.shape[1]), dtype=dtype)
    _native.unpermute(get_num_threads(), out, results, places, weights)
    return out


def _by_token(results: Tensor, places: Tensor, weights: Tensor) -> Tensor:
    return results.index_select(0, places).view(*weights.shape, results.shape[1])


class _SumOnCpu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, results: Tensor, places: Tensor, weights: Tensor, dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(results, places, weights)
        return _sum(results, places, weights, dtype)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> Any:
        results, places, weights = ctx.saved_tensors
        (d_out,) = upstream
        if route_of(results, weights, d_out) != DIRECT or is_batched(d_out):
            # These have derivatives of their own.
            d_weights = (_by_token(results, places, weights) * d_out[:, None]).sum(dim=2)
            d_results = (weights[..., None] * d_out[:, None]).reshape(results.shape).index_select(0, places.argsort())
            return d_results, None, d_weights, None
        d_results, d_weights = torch.empty_like(results), torch.empty_like(weights)
        _native.unpermute_backward(
            get_num_threads(), d_results, d_weights, results, places, weights, d_out.contiguous()
        )
        return d_results, None, d_weights, None


def unpermute(results: Tensor, places: Tensor, weights: Tensor, dtype: torch.dtype) -> Tensor:
    """Each token's sum of its rows of `results`, by `[tokens, top_k]` weights. `places` is from `permute`."""
    route = route_of(results, weights)
    if route == DIRECT:
        return _sum(results, places, weights, dtype)
    if route == AUTOGRAD and results.is_cpu:
        out: Tensor = _SumOnCpu.apply(results, places, weights, dtype)
        return out
    # PyTorch's own operators bring their gradients, and its compiler fuses them.
    return (_by_token(results, places, weights) * weights[..., None]).sum(dim=1).to(dtype)
