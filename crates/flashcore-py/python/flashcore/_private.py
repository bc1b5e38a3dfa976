"""The private names of PyTorch that attention uses, each with what is done where it cannot be trusted."""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad

# A later release may rename these, or gain a way to intercept calls that they do not show.
NEWEST_TESTED = (2, 16)

# PyTorch's guide to extensions teaches this constructor, private as it is. Without it masks are dense.
new_wrapper = getattr(torch.Tensor, "_make_wrapper_subclass", None)

if tuple(int(part) for part in torch.__version__.split(".")[:2]) <= NEWEST_TESTED:
    from torch._C import (
        _are_functorch_transforms_active,
        _is_any_autocast_enabled,
        _is_torch_function_mode_enabled,
        _is_tracing,
        _len_torch_dispatch_stack,
        _len_torch_function_stack,
        _pop_torch_function_stack,
        _push_on_torch_function_stack,
    )
    from torch._C._functorch import is_legacy_batchedtensor
    from torch.utils._device import DeviceContext

    is_autocasting = _is_any_autocast_enabled
    has_function_mode = _is_torch_function_mode_enabled
    # The gradients of `is_grads_batched` are such, and no mode or transform shows them.
    is_batched = is_legacy_batchedtensor

    def _is_only_default_device() -> bool:
        return _len_torch_function_stack() == 1 and type(torch._C._get_function_stack_at(0)) is DeviceContext

    def without_default_device(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Calls `function` with the mode of `torch.device` lifted, if that is the only one."""
        if not _is_only_default_device():
            return function(*arguments, **options)
        mode = _pop_torch_function_stack()
        try:
            return function(*arguments, **options)
        finally:
            _push_on_torch_function_stack(mode)

    def may_intercept() -> bool:
        """Whether a mode, a transform or a tracer is watching this thread's operators. A default device is none."""
        return bool(
            forward_ad._current_level >= 0
            or _len_torch_dispatch_stack()
            or (_is_torch_function_mode_enabled() and not _is_only_default_device())
            or _are_functorch_transforms_active()
            or _is_tracing()
        )

    def is_transforming() -> bool:
        """Whether a transform of `torch.func` may be in force."""
        return _are_functorch_transforms_active()

    def version_of(tensor: torch.Tensor) -> int | None:
        """A number that changes when the tensor is written in place, if it has one."""
        return None if tensor.is_inference() else tensor._version

else:

    def is_autocasting() -> bool:
        return True

    def has_function_mode() -> bool:
        return False

    def is_batched(tensor: torch.Tensor) -> bool:
        return True

    def without_default_device(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        return function(*arguments, **options)

    def may_intercept() -> bool:
        """Every call then goes through the dispatcher, which is public, and slower."""
        return True

    def is_transforming() -> bool:
        return True

    def version_of(tensor: torch.Tensor) -> int | None:
        return None
