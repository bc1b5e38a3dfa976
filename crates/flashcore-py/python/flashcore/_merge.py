"""Joins attention over two sets of keys."""

from typing import Any

import torch
from torch import Tensor, get_num_threads

from . import _native
from ._operators import define
from ._routing import DIRECT, expect_tensors, route_of
from ._vmap import mapped_first


def _new_results(first_out: Tensor, first_lse: Tensor, *second: Tensor) -> tuple[Tensor, Tensor]:
    return first_out.new_empty(first_out.shape), first_lse.new_empty(first_lse.shape)


def _compute(first_out: Tensor, first_lse: Tensor, second_out: Tensor, second_lse: Tensor) -> tuple[Tensor, Tensor]:
    out, lse = _new_results(first_out, first_lse)
    _native.merge(get_num_threads(), out, lse.mT, first_out, first_lse.mT, second_out, second_lse.mT)
    return out, lse


def _keep(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs, *output)


def _backward(ctx: Any, d_out: Tensor, d_lse: Tensor) -> tuple[Tensor, ...]:
    first_out, first_lse, second_out, second_lse, out, lse = ctx.saved_tensors
    # In a row that neither part sees, both shares are 0.
    lse = lse.masked_fill(lse.isneginf(), 0)
    gradients: list[Tensor] = []
    for part_out, part_lse in ((first_out, first_lse), (second_out, second_lse)):
        # FlashAttention marks an empty part by +∞.
        share = (part_lse.masked_fill(part_lse.isposinf(), -torch.inf) - lse).exp()
        pull = (d_out.float() * (part_out.float() - out.float())).sum(-1).mT
        # A part that sees nothing may hold anything.
        d_part_lse = torch.where(share == 0, 0, share * (d_lse + pull))
        gradients += [(d_out * share.mT.unsqueeze(-1)).to(part_out.dtype), d_part_lse]
    return tuple(gradients)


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
    for name, lse in (("first_lse", first_lse), ("second_lse", second_lse)):
        if list(lse.shape) != [*batch, heads, queries]:
            raise ValueError(f"{name}: expected shape {[*batch, heads, queries]}, got {list(lse.shape)}")
    parts = (first_out, first_lse, second_out, second_lse)
    return _compute(*parts) if route_of(*parts) == DIRECT else _operator(*parts)
