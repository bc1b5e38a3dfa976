"""The private names of PyTorch that attention uses, each with what is done where it cannot be trusted."""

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
    )

    def may_intercept() -> bool:
        """Whether a mode, a transform, autocast or a tracer is watching this thread's operators."""
        return bool(
            forward_ad._current_level >= 0
            or _len_torch_dispatch_stack()
            or _is_torch_function_mode_enabled()
            or _is_any_autocast_enabled()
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

    def may_intercept() -> bool:
        """Every call then goes through the dispatcher, which is public, and slower."""
        return True

    def is_transforming() -> bool:
        return True

    def version_of(tensor: torch.Tensor) -> int | None:
        return None
