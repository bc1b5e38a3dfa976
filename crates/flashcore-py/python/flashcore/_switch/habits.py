"""What a caller may count on in the back end that PyTorch would take, beyond its values."""

from enum import Enum, auto

import torch
from torch import Tensor

from .._call import Call

# A GPU's fused kernels want rows of whole 16-byte pieces. Only the flash kernel pads others, up to its largest.
_ALIGNMENT = 16
_MAX_FLASH_HEAD_SIZE = 256

_fuses_three_axes = False


class Backend(Enum):
    FLASH = auto()
    EFFICIENT = auto()
    MATH = auto()


def learn_from_pytorch() -> None:
    """Newer releases give inputs with three axes to the fused kernels, whose result has the order of the queries."""
    global _fuses_three_axes
    x = torch.zeros(2, 2, 8, device="cpu", dtype=torch.float32).transpose(0, 1)
    _fuses_three_axes = not torch.nn.functional.scaled_dot_product_attention(x, x, x).is_contiguous()


def stock_backend(call: Call, enable_gqa: bool) -> Backend:
    """PyTorch's own choice is private, and knows nothing of a compiler's fake tensors."""
    query, key, value = call[:3]
    q, k, v = (tuple(x.shape) for x in (query, key, value))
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
        and query.stride(-1) == key.stride(-1) == value.stride(-1) == 1
    )
    if not is_fusable:
        return Backend.MATH
    if query.is_cpu:
        takes_mask = mask is None or ((has_three_axes or mask.dim() in (2, 4)) and not mask.requires_grad)
        return Backend.FLASH if takes_mask and q[3] == v[3] and not call.dropout else Backend.MATH
    if query.dtype is not torch.float32 and mask is None and q[3] == v[3] <= _MAX_FLASH_HEAD_SIZE:
        return Backend.FLASH
    if q[1] != k[1] or q[3] * query.itemsize % _ALIGNMENT or v[3] * query.itemsize % _ALIGNMENT:
        return Backend.MATH
    return Backend.EFFICIENT


def with_copies(call: Call, backend: Backend) -> Call:
    """An input that PyTorch would not keep for the backward pass may be written to before it."""
    mask = call.mask
    if mask is not None and (mask.dtype == torch.bool or backend is Backend.MATH):
        call = call._replace(mask=_copy(mask))
    if backend is Backend.MATH:
        call = call._replace(q=_copy(call.q), k=_copy(call.k), v=_copy(call.v))
    return call


def _copy(tensor: Tensor) -> Tensor:
    return tensor.clone() if tensor.requires_grad else unexpanded(tensor).clone().expand(tensor.shape)


def unexpanded(tensor: Tensor) -> Tensor:
    return tensor[tuple(slice(1) if stride == 0 else slice(None) for stride in tensor.stride())]


def as_stock_result(out: Tensor, backend: Backend) -> Tensor:
    """A caller's `view` depends on the memory order. The flash kernels follow the queries, as FlashCore does."""
    if backend is Backend.FLASH:
        return out
    if backend is Backend.EFFICIENT:
        return out.transpose(-3, -2).contiguous().transpose(-3, -2)
    # The math path does not keep its result either.
    return out.clone(memory_format=torch.contiguous_format) if out.requires_grad else out.contiguous()
