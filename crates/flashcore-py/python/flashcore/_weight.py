"""The `weight` of a sparse layer, for code that was written for `nn.Linear`."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

# What the stand-in can answer itself.
_FACTS = {"size", "dim", "numel", "nelement", "element_size", "is_floating_point", "is_complex", "__len__", "__hash__"}
_FACTS |= {"shape", "ndim", "dtype", "device", "layout", "is_cuda", "is_cpu", "is_meta", "is_sparse", "is_nested"}
_WRITING_OPERATORS = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__"}


class Layer(Protocol):
    @property
    def values(self) -> Tensor: ...

    def dense_weight(self) -> Tensor: ...

    def set_weight(self, weight: Tensor) -> None: ...

    def times_weight(self, x: Tensor, bias: Tensor | None) -> Tensor: ...


class Weight(Tensor):
    """Its shape, type and device cost nothing, and `linear` with it is the sparse product. Any other function gets a
    dense copy. What one writes into that copy, as `nn.init` does, is kept where the layer has blocks.

    PyTorch's fused layers see that it is no plain tensor, and call the layer instead.
    """

    layer: Layer

    @staticmethod
    def of(layer: Layer, shape: tuple[int, int]) -> "Weight":
        # Whatever read its memory directly would find NaN.
        weight = layer.values.new_full((), torch.nan).expand(shape).as_subclass(Weight)
        # Libraries leave notes on parameters, such as that they have been loaded and must not be initialised.
        vars(weight).update(vars(layer.values), layer=layer)
        return weight

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(function, "__name__", "")
        accessor = name
        if name in ("__get__", "__set__"):
            name = getattr(getattr(function, "__self__", None), "__name__", "")
        first = args[0] if args else kwargs.get("tensor")
        if function is torch.nn.functional.linear and len(args) >= 2 and not isinstance(first, Weight):
            if isinstance(args[1], Weight) and args[1].shape[1] == args[0].shape[-1]:
                return args[1].layer.times_weight(args[0], args[2] if len(args) > 2 else kwargs.get("bias"))
        if not isinstance(first, Weight):
            return function(*_dense(args), **_dense(kwargs))

        if name in _FACTS:
            return super().__torch_function__(function, types, args, kwargs)
        if name in ("requires_grad", "requires_grad_"):
            return function(first.layer.values, *args[1:], **kwargs)
        if name == "data":
            return first if accessor == "__get__" else first.layer.set_weight(_dense(args[1]))
        if name in _WRITING_OPERATORS or (name.endswith("_") and not name.endswith("__")):
            with torch.no_grad():
                args = _dense(args)
                kwargs = _dense(kwargs)
                function(*args, **kwargs)
                first.layer.set_weight(args[0] if args else kwargs["tensor"])
            return first
        return function(*_dense(args), **_dense(kwargs))


def _dense(argument: Any) -> Any:
    if isinstance(argument, Weight):
        return argument.layer.dense_weight()
    if type(argument) in (list, tuple):
        return type(argument)(map(_dense, argument))
    if type(argument) is dict:
        return {key: _dense(value) for key, value in argument.items()}
    return argument
