"""What the operators share."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ._private import is_batched
from ._routing import DIRECT, DISPATCHER, autocast, route_of

_LIBRARY = torch.library.Library("flashcore", "FRAGMENT")
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": torch.nn.functional.relu,
    "gelu": torch.nn.functional.gelu,
    "silu": torch.nn.functional.silu,
}


def define(name: str, compute: Callable[..., Any], allocate: Callable[..., Any]) -> Any:
    """As `torch.library.custom_op`, whose operators import the compiler when they first run. That takes seconds."""
    _LIBRARY.define(name + torch.library.infer_schema(compute, mutates_args=()), tags=[torch.Tag.pt2_compliant_tag])
    _LIBRARY.impl(name, compute, "CompositeExplicitAutograd")
    operator = getattr(torch.ops.flashcore, name).default
    torch.library.register_fake(operator, allocate, lib=_LIBRARY)
    return operator


def differentiable(
    operator: Any,
    compute: Callable[..., Tensor],
    tensor_count: int,
    save: Callable[..., None],
    backward: Callable[..., Any],
) -> Callable[..., Tensor]:
    """Gives an operator its gradients, and returns it as a function that takes the cheapest route.

    The first `tensor_count` arguments are tensors or None. The function takes all arguments by position.
    """
    torch.library.register_autograd(operator, backward, setup_context=save, lib=_LIBRARY)

    class Recorded(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *arguments: Any) -> Tensor:
            out = compute(*arguments)
            save(ctx, arguments, out)
            return out

        @staticmethod
        def backward(ctx: Any, *upstream: Tensor) -> Any:
            return backward(ctx, *upstream)

    def call(*arguments: Any) -> Tensor:
        tensors = arguments[:tensor_count]
        route = route_of(*tensors)
        if route == DISPATCHER or is_batched(tensors[0]) or is_batched(tensors[1]):
            return operator(*arguments)
        return compute(*arguments) if route == DIRECT else Recorded.apply(*arguments)

    return call


def _refuse(upstream: Tensor, like: Tensor, message: str) -> Tensor:
    raise NotImplementedError(message)


# As an operator it raises when the backward pass runs, and not when torch.compile traces that pass in advance.
refuse_gradient: Callable[[Tensor, Tensor, str], Tensor] = define(
    "refuse_gradient", _refuse, lambda upstream, like, message: torch.empty_like(like)
)


def refuse_gradients(operator: Any, message: str) -> None:
    """Lets `operator` run on tensors that require gradients, and fail only if those are then asked for."""

    def backward(ctx: Any, *upstream: Any) -> None:
        raise NotImplementedError(message)

    torch.library.register_autograd(operator, backward, lib=_LIBRARY)


class Unserved(torch.autograd.Function):
    """A zero to add to a result, which makes the backward pass fail if it is asked for the gradient of `source`."""

    @staticmethod
    def forward(source: Tensor, message: str) -> Tensor:
        return source.new_zeros(())

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, str], output: Tensor) -> None:
        source, ctx.message = inputs
        ctx.shape = source.shape

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> Any:
        return refuse_gradient(upstream[0], upstream[0].expand(ctx.shape), ctx.message), None


def needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def activation_name(activation: str | None) -> str:
    """As the operators take it: empty for none."""
    if activation is not None and activation not in _ACTIVATIONS:
        raise ValueError(f"activation: expected 'relu', 'gelu', 'silu' or None, got {activation!r}")
    return activation or ""


def activate(x: Tensor, activation: str) -> Tensor:
    """For gradients, which need the values that a fused activation does not keep."""
    return _ACTIVATIONS[activation](x) if activation else x


def autocast_bias(bias: Tensor | None) -> Tensor | None:
    """Sums are in float32, so a bias may stay so."""
    return bias if bias is None or bias.dtype == torch.float32 else autocast(bias)
