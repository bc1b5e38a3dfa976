"""Lets an operator run on tensors that require gradients, and fail only if those are then asked for."""

from typing import Any

import torch
from torch import Tensor


@torch.library.custom_op("flashcore::refuse_gradient", mutates_args=())
def _refuse(upstream: Tensor, like: Tensor) -> Tensor:
    # As an operator it raises when the backward pass runs, and not when torch.compile traces that pass in advance.
    raise NotImplementedError(
        "FlashCore does not serve the gradients of attention; train with PyTorch's attention, or detach its inputs"
    )


@_refuse.register_fake
def _(upstream: Tensor, like: Tensor) -> Tensor:
    return torch.empty_like(like)


def _note_inputs(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.inputs = [(x.shape, x.dtype) if isinstance(x, Tensor) else None for x in inputs]


def _backward(ctx: Any, upstream: Tensor, *others: Tensor) -> tuple[Tensor | None, ...]:
    return tuple(
        _refuse(upstream, upstream.new_empty((), dtype=noted[1]).expand(noted[0])) if needed else None
        for noted, needed in zip(ctx.inputs, ctx.needs_input_grad, strict=False)
    )


def refuse_gradients(operator: Any) -> None:
    operator.register_autograd(_backward, setup_context=_note_inputs)
