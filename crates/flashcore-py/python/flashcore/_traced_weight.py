"""The `weight` of a sparse layer under `torch.compile`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_WRITING_OPERATORS = {"__setitem__", "__set__", "__iadd__", "__isub__", "__imul__", "__itruediv__"}
# The compiler cannot be asked whether two tensors share memory.
_VIEWS = {"data", "detach", "T", "mT", "t", "transpose", "view", "__getitem__"}


class TracedWeight(Tensor):
    """A dense copy that refuses writes, since the layer would never hear of them."""

    def split(self, split_size: Any, dim: int = 0) -> Any:
        """The compiler does not trace the inherited one."""
        return torch.split(self, split_size, dim)

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(function, "__name__", "")
        is_in_place = name in _WRITING_OPERATORS or (name.endswith("_") and not name.endswith("__"))
        if type(args[0] if is_in_place and args else kwargs.get("out", kwargs.get("tensor"))) is cls:
            raise NotImplementedError("weight: that of a sparse layer cannot be written in compiled code")
        if name == "__get__":
            name = function.__self__.__name__  # type: ignore[attr-defined]
        # The compiler does not trace `data` through a subclass.
        if name == "data":
            function = torch.detach
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **kwargs)
            return result.as_subclass(cls) if name in _VIEWS and type(args[0]) is cls else result
