"""The kernel of `aten::_native_multi_head_attention`.

In evaluation `nn.MultiheadAttention` calls that, and so does the fused layer of `nn.TransformerEncoder`. The rest of
that layer stays PyTorch's, with its nested tensors that skip the padding.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from .._attention import attend
from .._call import Call
from .._errors import EarlierCallError
from .._modes import explain_fallback
from . import refusals
from .dispatcher import current_kernel, replaced_kernels
from .habits import unexpanded
from .sdpa import chosen_backend

_OPERATOR = torch.ops.aten._native_multi_head_attention.default
_KEYS = ("CPU", "CUDA", "NestedTensorCPU", "NestedTensorCUDA")
# The operator's `mask_type` for `[batch, keys]`. Its other masks broadcast to the scores as they are.
_PADDING_MASK = 1


@contextmanager
def replaced() -> Iterator[None]:
    keys = [key for key in _KEYS if torch.backends.cuda.is_built() or "CUDA" not in key]
    with replaced_kernels(_OPERATOR, {key: _kernel_over(current_kernel(_OPERATOR, key)) for key in keys}):
        yield


def _kernel_over(stock: Callable[..., Any]) -> Callable[..., Any]:
    def kernel(*arguments: Any) -> Any:
        try:
            served = _serve(*arguments)
        except EarlierCallError:
            raise
        except (TypeError, ValueError) as error:
            served = str(error)
        if not isinstance(served, str):
            return served, None
        explain_fallback(arguments[0], arguments[1], served)
        return stock(*arguments)

    return kernel


def _serve(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    hidden: Tensor | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> Tensor | str:
    """The result, or why there is none."""
    if reason := chosen_backend() or refusals.of_device(query) or refusals.of_types(query, in_weight, out_weight):
        return reason
    if need_weights:
        return "need_weights=True asks for the attention weights"
    is_one_tensor = query is key is value
    # Autocast gives each its own copy.
    is_alike = is_one_tensor or (not query.is_nested and query.shape == key.shape == value.shape)
    if not is_alike or query.dim() != 3 or heads < 1 or width % heads:
        return "it is not self-attention on a batch"
    if query.numel() == 0:
        return "a tensor is empty"
    if query.is_nested and hidden is not None:
        return "a nested tensor has a mask"

    # The operator's result has the type of its input, whatever autocast would choose.
    with torch.autocast(query.device.type, enabled=False):
        tokens = query.contiguous().values().view(-1, width) if query.is_nested else query
        if is_one_tensor:
            parts = linear(tokens, in_weight, in_bias).chunk(3, dim=-1)
        else:
            parts = tuple(map(linear, (query, key, value), in_weight.chunk(3), in_bias.chunk(3)))
        q, k, v = (part.unflatten(-1, (heads, -1)) for part in parts)
        call = _packed(Call(q, k, v), query) if query.is_nested else _masked(Call(q, k, v), hidden, mask_type)
        out = linear(attend(call).flatten(-2), out_weight, out_bias)
    return _nested_like(query, out) if query.is_nested else out


def _masked(call: Call, hidden: Tensor | None, mask_type: int | None) -> Call:
    """The operator hides a key wherever its mask is not zero, even if that has floats."""
    if hidden is None:
        return call
    if mask_type == _PADDING_MASK and hidden.dim() == 2:
        hidden = hidden[:, None, None]
    return call._replace(mask=unexpanded(hidden).logical_not())


def _packed(call: Call, nested: Tensor) -> Call:
    lengths = nested._nested_tensor_size()[:, 0]
    offsets = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).to(nested.device, torch.int32)
    return call.with_inputs(cu_seqlens_q=offsets, cu_seqlens_k=offsets)


def _nested_like(nested: Tensor, tokens: Tensor) -> Tensor:
    sizes = nested._nested_tensor_size()
    return torch._nested_view_from_buffer(
        tokens.view(-1), sizes, *torch._nested_compute_contiguous_strides_offsets(sizes)
    )
