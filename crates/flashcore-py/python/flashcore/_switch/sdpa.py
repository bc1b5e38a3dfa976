"""The kernel of `aten::scaled_dot_product_attention`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch._C import _get_flash_sdp_enabled, _get_overrideable_sdp_enabled

from .._attention import attend, run
from .._call import Call
from .._errors import EarlierCallError
from .._modes import explain_fallback
from .._operators import needs_gradient
from .._routing import AUTOGRAD, DIRECT, DISPATCHER, route_of
from .._sdpa import attend_broadcast, call_of, needs_no_reshaping, out_if_plain
from . import refusals
from .compiler import forget_compiled_code
from .dispatcher import current_kernel, replaced_kernels
from .gradients import attend_plain_with_all_derivatives, attend_with_all_derivatives
from .habits import as_stock_result, learn_from_pytorch, stock_backend, with_copies

_OPERATOR = torch.ops.aten.scaled_dot_product_attention.default

_stock: Callable[..., Tensor]
_is_flash_backend = False


@contextmanager
def replaced() -> Iterator[None]:
    """PyTorch's is one composite kernel, for all devices and modes of autograd, and for the compiler. So is this."""
    global _stock
    learn_from_pytorch()
    _stock = current_kernel(_OPERATOR, "CPU")
    with replaced_kernels(_OPERATOR, {"CompositeImplicitAutograd": _kernel}):
        yield


def stand_for_flash_backend(is_flash_backend: bool) -> None:
    """Whether `sdpa_kernel(SDPBackend.FLASH_ATTENTION)` means FlashCore."""
    global _is_flash_backend
    if is_flash_backend != _is_flash_backend:
        _is_flash_backend = is_flash_backend
        forget_compiled_code()


def chosen_backend() -> str | None:
    """`sdpa_kernel` turns off each back end that it is not given, even the one for other vendors' kernels."""
    if _get_overrideable_sdp_enabled() or (_is_flash_backend and _get_flash_sdp_enabled()):
        return None
    return "sdpa_kernel has chosen PyTorch's back ends"


def _kernel(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    reason = chosen_backend() or refusals.of_device(query) or refusals.of_types(query, key, value)
    if reason is None:
        try:
            served = _serve(call_of(query, key, value, attn_mask, dropout_p, is_causal, scale), enable_gqa)
        except EarlierCallError:
            raise
        except (TypeError, ValueError, NotImplementedError) as error:
            # If PyTorch refuses it too, the caller gets the error that it knows.
            served = str(error)
        if not isinstance(served, str):
            return served
        reason = served
    explain_fallback(query, key, reason)
    return _stock(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)


def _serve(call: Call, enable_gqa: bool) -> Tensor | str:
    """The result, or why there is none."""
    query, key, value = call[:3]
    mask = call.mask
    route = route_of(query, key, value, mask)
    if route == DIRECT and not call.dropout:
        out = out_if_plain(call, enable_gqa)
        if out is not None:
            run(call, out, None)
            if out.is_cpu and out.is_contiguous():
                return out
            return as_stock_result(out, stock_backend(call, enable_gqa))
    # For the usual calls on plain tensors, the kernels' own checks find all this sooner.
    is_dense = route != DISPATCHER and not (query.is_nested or key.is_nested or value.is_nested)
    if not is_dense or call.dropout == 1 or not (query.numel() and value.numel()):
        tensors = [query, key, value] if mask is None else [query, key, value, mask]
        if reason := refusals.of_context(tensors) or refusals.of_arguments(call):
            return reason
    backend = stock_backend(call, enable_gqa)
    if route == AUTOGRAD and mask is None and not call.dropout and needs_no_reshaping(call, enable_gqa):
        return as_stock_result(attend_plain_with_all_derivatives(with_copies(call, backend)), backend)
    if route == DIRECT or not needs_gradient(query, key, value, mask):
        return as_stock_result(attend_broadcast(call, enable_gqa, attend), backend)
    out = attend_broadcast(with_copies(call, backend), enable_gqa, attend_with_all_derivatives)
    return as_stock_result(out, backend)
