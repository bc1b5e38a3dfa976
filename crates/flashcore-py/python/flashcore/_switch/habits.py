"""What a caller may count on in the back end that PyTorch would take, beyond its values."""

import functools
from typing import Final

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from .._call import Call

# A GPU's fused kernels want rows of whole 16-byte pieces. Only the flash kernel pads others, up to its largest.
_ALIGNMENT = 16
_MAX_FLASH_HEAD_SIZE = 256

_fuses_three_axes = False

# PyTorch's back ends. A look at an enum's member would be a visible part of a small call.
_FLASH: Final = 0
_EFFICIENT: Final = 1
_MATH: Final = 2


@functools.cache
def learn_from_pytorch() -> None:
    """Newer releases give inputs with three axes to the fused kernels, whose result has the order of the queries."""
    global _fuses_three_axes
    x = torch.zeros(2, 2, 8, device="cpu", dtype=torch.float32).transpose(0, 1)
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
        _fuses_three_axes = not torch.nn.functional.scaled_dot_product_attention(x, x, x).is_contiguous()


def stock_backend(call: Call, enable_gqa: bool) -> int:
    """PyTorch's own choice is private, and knows nothing of a compiler's fake tensors."""
    query, key, value = call[:3]
    q: tuple[int, ...] = query.shape
    k: tuple[int, ...] = key.shape
    v: tuple[int, ...] = value.shape
    mask = call.mask
    has_three_axes = _fuses_three_axes and len(q) == len(k) == len(v) == 3
    if has_three_axes:
        q, k, v = (1, *q), (1, *k), (1, *v)
    is_fusable = (
        len(q) == len(k) == len(v) == 4
        and q[0] == k[0] == v[0]
        and k[1] == v[1]
        and (enable_gqa or q[1] == k[1])
        and k[2] > 0
        and query.stride()[-1] == key.stride()[-1] == value.stride()[-1] == 1
    )
    if not is_fusable:
        return _MATH
    if query.is_cpu:
        takes_mask = mask is None or ((has_three_axes or mask.dim() in (2, 4)) and not mask.requires_grad)
        return _FLASH if takes_mask and q[3] == v[3] and not call.dropout else _MATH
    if query.dtype is not torch.float32 and mask is None and q[3] == v[3] <= _MAX_FLASH_HEAD_SIZE:
        return _FLASH
    if q[1] != k[1] or q[3] * query.itemsize % _ALIGNMENT or v[3] * query.itemsize % _ALIGNMENT:
        return _MATH
    return _EFFICIENT


def with_copies(call: Call, backend: int) -> Call:
    """An input that PyTorch would not keep for the backward pass may be written to before it."""
    mask = call.mask
    if mask is not None and (mask.dtype == torch.bool or backend == _MATH):
        call = call._replace(mask=_copy(mask))
    if backend == _MATH:
        call = call._replace(q=_copy(call.q), k=_copy(call.k), v=_copy(call.v))
    return call


def _copy(tensor: Tensor) -> Tensor:
    return tensor.clone() if tensor.requires_grad else unexpanded(tensor).clone().expand(tensor.shape)


def unexpanded(tensor: Tensor) -> Tensor:
    return tensor[tuple(slice(1) if stride == 0 else slice(None) for stride in tensor.stride())]


def as_stock_result(out: Tensor, backend: int) -> Tensor:
    """A caller's `view` depends on the memory order. The flash kernels follow the queries, as FlashCore does."""
    if backend == _FLASH:
        return out
    if backend == _EFFICIENT:
        return out.transpose(-3, -2).contiguous().transpose(-3, -2)
    # The math path does not keep its result either.
    return out.clone(memory_format=torch.contiguous_format) if out.requires_grad else out.contiguous()
