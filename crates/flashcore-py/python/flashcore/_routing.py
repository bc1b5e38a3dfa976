"""Decides whether a call needs PyTorch's dispatcher, which costs more than a small kernel does."""

import functools
from collections.abc import Callable
from typing import Any, Final, TypeVar, cast

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.nn import Parameter

from ._private import has_function_mode, is_autocasting, may_intercept, without_default_device

FLOAT_TYPES = (torch.float16, torch.bfloat16, torch.float32)

# A call's routes: straight to the native module, through an `autograd.Function`, or through its operator. They are
# plain numbers, since a look at an enum's member takes as long as a check of a tensor.
DIRECT: Final = 0
AUTOGRAD: Final = 1
DISPATCHER: Final = 2

Function = TypeVar("Function", bound=Callable[..., Any])


def route_of(*tensors: Tensor | None) -> int:
    """The cheapest route that PyTorch allows a call on these tensors. Autocast is left to the caller."""
    if is_compiling():
        return DISPATCHER
    if may_intercept():
        _refuse_tangents(tensors)
        _refuse_some_meta(tensors)
        return DISPATCHER
    route: int = DIRECT
    for tensor in tensors:
        if tensor is not None:
            if (type(tensor) is not Tensor and type(tensor) is not Parameter) or tensor.is_meta or tensor.is_neg():
                _refuse_some_meta(tensors)
                return DISPATCHER
            if tensor.requires_grad and is_grad_enabled():
                route = AUTOGRAD
    return route


def is_direct(*tensors: Tensor | None) -> bool:
    """Whether these are plain tensors, and nothing in PyTorch would record or change a call on them."""
    return route_of(*tensors) == DIRECT and not is_autocasting()


def ignores_default_device(function: Function) -> Function:
    """For a function that names the device of all that it makes.

    Under `with torch.device(...)` every look at a tensor's shape or type goes through Python, at a microsecond each.
    """

    def call(*arguments: Any, **options: Any) -> Any:
        if not is_compiling() and has_function_mode():
            return without_default_device(function, *arguments, **options)
        return function(*arguments, **options)

    # The compiler keeps its graphs, and counts them against its limit, by code object.
    call.__code__ = call.__code__.replace(co_name=function.__name__)
    return cast(Function, functools.wraps(function)(call))


def _refuse_tangents(tensors: tuple[Tensor | None, ...]) -> None:
    for tensor in tensors:
        if isinstance(tensor, Tensor) and forward_ad.unpack_dual(tensor).tangent is not None:
            raise NotImplementedError("FlashCore does not serve forward-mode gradients")


def _refuse_some_meta(tensors: tuple[Tensor | None, ...]) -> None:
    """The dispatcher would only work out the shape, and return memory that nothing wrote."""
    places = {tensor.device for tensor in tensors if isinstance(tensor, Tensor)}
    if len(places) > 1 and torch.device("meta") in places:
        raise ValueError(f"expected tensors on one device, got them on {', '.join(sorted(map(str, places)))}")


def is_dense(tensor: object) -> bool:
    return isinstance(tensor, Tensor) and not tensor.is_nested and tensor.layout == torch.strided


def expect_tensors(**tensors: object) -> None:
    """Checks that each argument is a tensor of one rectangular shape."""
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name}: expected a torch.Tensor, got {type(tensor).__name__}")
        if not is_dense(tensor):
            raise NotImplementedError(f"{name}: FlashCore does not serve a nested or sparse tensor here")


def autocast(tensor: Tensor) -> Tensor:
    """`tensor` in the type that autocast would give to an operand of a matrix product."""
    device = "cuda" if tensor.is_cuda else "cpu" if tensor.is_cpu else None
    if device is None or not torch.is_autocast_enabled(device):
        return tensor
    given = tensor.dtype
    wanted = torch.get_autocast_dtype(device)
    return tensor.to(wanted) if given != wanted and given in FLOAT_TYPES else tensor
