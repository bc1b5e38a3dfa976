"""Replaces a kernel of one of PyTorch's operators for a while."""

import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch._C import DispatchKey, DispatchKeySet

from .compiler import never_compile

# PyTorch frees a kernel as it is removed, though other threads may still be calling it. These copies keep it alive.
_recent_kernels: deque[object] = deque(maxlen=1 << 14)


def current_kernel(operator: Any, key: str) -> Callable[..., Any]:
    """It stays callable after it is replaced."""
    kernel = torch.library.get_kernel(operator, key)
    return partial(kernel.call_boxed, DispatchKeySet(getattr(DispatchKey, key)))


@contextmanager
def replaced_kernels(operator: Any, kernels: dict[str, Callable[..., Any]]) -> Iterator[None]:
    """`kernels` has one for each dispatch key."""
    library = torch.library.Library("aten", "IMPL")
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for key, kernel in kernels.items():
                never_compile(kernel)
                library.impl(operator, kernel, key, allow_override=True)
                # A composite kernel is found under any device's key.
                _recent_kernels.append(
                    torch.library.get_kernel(operator, "CPU" if key.startswith("Composite") else key)
                )
        yield
    finally:
        library._destroy()
