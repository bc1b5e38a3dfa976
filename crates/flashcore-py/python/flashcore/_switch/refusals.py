"""Says why a call is left to PyTorch. A graph cannot change its mind when it runs, so all is asked beforehand."""

import functools
import math

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.nn import Parameter

from .._call import Call
from .._routing import FLOAT_TYPES
from .._sharded import is_dtensor

MAX_HEAD_SIZE = 1024
_OLDEST_GPU = (8, 0)
# The last two are the compiler's stand-ins for plain tensors.
_KNOWN_CLASSES = (Tensor, Parameter, FakeTensor, FunctionalTensor)


def of_device(tensor: Tensor) -> str | None:
    if tensor.is_cpu:
        return None
    if tensor.is_cuda:
        return _of_gpu(tensor.get_device())
    return f"FlashCore has no kernels for the device {tensor.device.type}"


@functools.cache
def _of_gpu(index: int) -> str | None:
    if torch.version.hip is not None or not torch.cuda.is_available():
        return "FlashCore's GPU kernels need an NVIDIA GPU"
    if torch.cuda.get_device_capability(index) < _OLDEST_GPU:
        return "FlashCore's GPU kernels need compute capability 8.0 or later"
    return None


def of_types(query: Tensor, key: Tensor, value: Tensor) -> str | None:
    dtype = query.dtype
    if dtype not in FLOAT_TYPES:
        return f"FlashCore does not serve {dtype}"
    if key.dtype is not dtype or value.dtype is not dtype:
        return "query, key and value differ in type"
    return None


def of_context(tensors: list[Tensor]) -> str | None:
    """For what surrounds a call, and for tensors that are not plain."""
    if torch.compiler.is_exporting():
        return "an exported program keeps PyTorch's operators"
    if torch._C._are_functorch_transforms_active():
        return "a transform of torch.func is in force"
    for tensor in tensors:
        if tensor.is_nested or tensor.layout != torch.strided:
            return "a tensor is nested or sparse"
        if tensor.device != tensors[0].device:
            return "the tensors are on several devices"
        if is_dtensor(tensor):
            if reason := _of_dtensor(tensor):
                return reason
        elif type(tensor) not in _KNOWN_CLASSES:
            return f"a {type(tensor).__name__} may not know FlashCore's operator"
        if forward_ad.unpack_dual(tensor).tangent is not None:
            return "FlashCore does not serve forward-mode gradients"
    return None


def _of_dtensor(tensor: Tensor) -> str | None:
    """Context parallelism shards the sequence, in an order of its own, and hooks into PyTorch's kernels."""
    for placement in tensor.placements:  # type: ignore[attr-defined]
        if not (placement.is_replicate() or placement.is_shard(0) or placement.is_shard(1)) or tensor.dim() != 4:
            return "a DTensor is sharded by neither batch nor head"
    return None


def of_arguments(call: Call) -> str | None:
    query, key, value = call[:3]
    mask = call.mask
    if min(query.dim(), key.dim(), value.dim()) < 2:
        return "a tensor has fewer than 2 axes"
    if 0 in query.shape or 0 in key.shape or 0 in value.shape:
        return "a tensor is empty"
    if query.shape[-1] > MAX_HEAD_SIZE or value.shape[-1] > MAX_HEAD_SIZE:
        return f"FlashCore serves head sizes up to {MAX_HEAD_SIZE}"
    if mask is not None and mask.dtype not in (torch.bool, torch.float32, query.dtype):
        return f"FlashCore does not serve a mask of {mask.dtype} beside {query.dtype}"
    if not 0 <= call.dropout < 1:
        return "FlashCore serves a dropout_p from 0 to below 1"
    if isinstance(call.scale, float) and not math.isfinite(call.scale):
        return "the scale is not finite"
    return None
