"""Joins attention over several sets of keys."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, get_num_threads

from . import _native
from ._operators import define
from ._private import is_batched
from ._routing import AUTOGRAD, DIRECT, DISPATCHER, FLOAT_TYPES, expect_tensors, route_of
from ._vmap import mapped_first


def _new_like(x: Tensor) -> Tensor:
    return torch.empty_like(x, memory_format=torch.contiguous_format)


def _new_results(first_out: Tensor, first_lse: Tensor, *second: Tensor) -> tuple[Tensor, Tensor]:
    return _new_like(first_out), _new_like(first_lse)


def _compute(first_out: Tensor, first_lse: Tensor, second_out: Tensor, second_lse: Tensor) -> tuple[Tensor, Tensor]:
    out, lse = _new_results(first_out, first_lse)
    _native.merge(get_num_threads(), out, lse, (first_out, first_lse, second_out, second_lse))
    return out, lse


def _keep(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs, *output)


def _part_gradients(part: Sequence[Tensor], merged: Sequence[Tensor], upstream: Sequence[Tensor]) -> list[Tensor]:
    """Each is an `out` and an `lse` with its axes in the same order. The part may be a stack of them."""
    (part_out, part_lse), (out, lse), (d_out, d_lse) = part, merged, upstream
    # FlashAttention marks an empty part by +∞. In a row that no part sees, all shares are 0.
    share = (part_lse.masked_fill(part_lse.isposinf(), -torch.inf) - lse.masked_fill(lse.isneginf(), 0)).exp()
    pull = (d_out.float() * (part_out.float() - out.float())).sum(-1)
    # A part that sees nothing may hold anything.
    return [(d_out * share.unsqueeze(-1)).to(part_out.dtype), torch.where(share == 0, 0, share * (d_lse + pull))]


def _backward(ctx: Any, d_out: Tensor, d_lse: Tensor) -> tuple[Tensor, ...]:
    """Of a pair or a stack. PyTorch's operators serve a GPU, the compiler and second derivatives."""
    *parts, out, lse = ctx.saved_tensors
    if d_out.is_cpu and route_of(d_out, d_lse, *parts) == DIRECT and not is_batched(d_out) and not is_batched(d_lse):
        gradients = [_new_like(part) for part in parts]
        _native.merge_backward(get_num_threads(), gradients, d_out.contiguous(), d_lse, parts)
        return tuple(gradients)
    if len(parts) == 2:
        return tuple(_part_gradients(parts, (out, lse), (d_out, d_lse)))
    first, second = (_part_gradients((parts[at], parts[at + 1].mT), (out, lse.mT), (d_out, d_lse.mT)) for at in (0, 2))
    return first[0], first[1].mT, second[0], second[1].mT


class _Recorded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, compute: Callable[..., tuple[Tensor, Tensor]], *parts: Tensor) -> tuple[Tensor, Tensor]:
        merged = compute(*parts)
        _keep(ctx, parts, merged)
        return merged

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> Any:
        return None, *_backward(ctx, *upstream)


_operator = define("merge", _compute, _new_results)
torch.library.register_autograd(_operator, _backward, setup_context=_keep)


@torch.library.register_vmap(_operator)
def _(info: Any, axes: tuple[int | None, ...], *parts: Tensor) -> tuple[tuple[Tensor, Tensor], tuple[int, int]]:
    stacks = [mapped_first(part, axis) for part, axis in zip(parts, axes, strict=True)]
    stacks = [stack.expand(info.batch_size, *stack.shape[1:]) for stack in stacks]
    # The mapped axis joins the batch axis, if there is one.
    last_batch_axis = stacks[0].dim() - 4
    out, lse = _operator(*[stack.flatten(0, last_batch_axis) for stack in stacks])
    return (out.view(stacks[0].shape), lse.view(stacks[1].shape)), (0, 0)


def merge_attention(
    first_out: Tensor, first_lse: Tensor, second_out: Tensor, second_lse: Tensor
) -> tuple[Tensor, Tensor]:
    """Computes the `(out, lse)` of attention over two sets of keys from those over each, as split-KV does.

    A part whose `lse` is infinite saw no key, and adds nothing.

    Args:
        first_out: `[..., queries, heads, head size]`, as the `flash_attn` functions return it.
        first_lse: float32, `[..., heads, queries]`.
        second_out: The same over the other keys.
        second_lse: Its log-sum-exp.

    Returns:
        The merged output and log-sum-exp, in the same shapes.

    Raises:
        TypeError: An argument has the wrong type. The message starts with its name.
        ValueError: An argument has the wrong shape, value or device.

    >>> one, lse = torch.ones(1, 1, 1, 1), torch.zeros(1, 1, 1)
    >>> flashcore.merge_attention(one, lse, 3 * one, lse)[0].item()
    2.0
    """
    expect_tensors(first_out=first_out, first_lse=first_lse, second_out=second_out, second_lse=second_lse)
    if first_out.dim() < 3:
        raise ValueError(f"first_out: expected [..., queries, heads, head size], got shape {list(first_out.shape)}")
    *batch, queries, heads, _ = first_out.shape
    shape = (*batch, heads, queries)
    if first_lse.shape != shape or second_lse.shape != shape:
        name, lse = ("first_lse", first_lse) if first_lse.shape != shape else ("second_lse", second_lse)
        raise ValueError(f"{name}: expected shape {list(shape)}, got {list(lse.shape)}")
    parts = (first_out, first_lse, second_out, second_lse)
    route = route_of(*parts)
    if route == DIRECT:
        return _compute(*parts)
    merged: tuple[Tensor, Tensor] = _Recorded.apply(_compute, *parts) if route == AUTOGRAD else _operator(*parts)
    return merged


def _compute_stack(dtype: torch.dtype, outs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    out, lse = outs.new_empty(outs.shape[1:], dtype=dtype), lses.new_empty(lses.shape[1:])
    _native.merge(get_num_threads(), out, lse, (outs, lses))
    return out, lse


def merge_splits(outs: Tensor, lses: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Merges `[splits, batch, queries, heads, head size]` into `dtype`. Each `lse` lacks only the last axis."""
    route = route_of(outs, lses)
    if route != DISPATCHER and outs.is_cpu and outs.dtype in FLOAT_TYPES and dtype in FLOAT_TYPES:
        # A view has at most four axes.
        stack = (outs.flatten(1, 2), lses.float().flatten(1, 2))
        compute = partial(_compute_stack, dtype)
        out, lse = compute(*stack) if route == DIRECT else _Recorded.apply(compute, *stack)
        return out.view(outs.shape[1:]), lse.view(lses.shape[1:])
    # It starts from a result that saw no key, so that even one split's empty rows become zeros.
    out = torch.zeros_like(outs[0], dtype=torch.float32)
    lse = torch.full_like(lses[0].mT, -torch.inf, dtype=torch.float32)
    for part_out, part_lse in zip(outs, lses, strict=True):
        out, lse = merge_attention(out, lse, part_out.float(), part_lse.mT.float())
    return out.to(dtype), lse.mT
