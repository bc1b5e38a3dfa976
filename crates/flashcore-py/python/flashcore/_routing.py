"""Decides whether a call needs PyTorch's dispatcher, which costs more than a small kernel does."""

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.nn import Parameter

from ._private import may_intercept

FLOAT_TYPES = (torch.float16, torch.bfloat16, torch.float32)


def is_direct(*tensors: Tensor | None) -> bool:
    """Whether these are plain tensors, and nothing in PyTorch would record or change a call on them."""
    if is_compiling():
        return False
    if may_intercept():
        _refuse_tangents(tensors)
        _refuse_some_meta(tensors)
        return False
    for tensor in tensors:
        if tensor is not None and (
            (type(tensor) is not Tensor and type(tensor) is not Parameter)
            or (tensor.requires_grad and is_grad_enabled())
            or tensor.is_meta
            or tensor.is_neg()
        ):
            _refuse_some_meta(tensors)
            return False
    return True


def _refuse_tangents(tensors: tuple[Tensor | None, ...]) -> None:
    for tensor in tensors:
        if isinstance(tensor, Tensor) and forward_ad.unpack_dual(tensor).tangent is not None:
            raise NotImplementedError("FlashCore does not serve forward-mode gradients")


def _refuse_some_meta(tensors: tuple[Tensor | None, ...]) -> None:
    """The dispatcher would only work out the shape, and return memory that nothing wrote."""
    places = {tensor.device for tensor in tensors if isinstance(tensor, Tensor)}
    if len(places) > 1 and torch.device("meta") in places:
        raise ValueError(f"expected tensors on one device, got them on {', '.join(sorted(map(str, places)))}")


def expect_tensors(**tensors: object) -> None:
    """Checks that each argument is a tensor of one rectangular shape."""
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name}: expected a torch.Tensor, got {type(tensor).__name__}")
        if tensor.is_nested or tensor.layout != torch.strided:
            raise NotImplementedError(f"{name}: FlashCore does not serve a nested or sparse tensor here")


def autocast(tensor: Tensor) -> Tensor:
    """`tensor` in the type that autocast would give to an operand of a matrix product."""
    device = tensor.device.type
    if device in ("cpu", "cuda") and torch.is_autocast_enabled(device) and tensor.dtype in FLOAT_TYPES:
        return tensor.to(torch.get_autocast_dtype(device))
    return tensor
