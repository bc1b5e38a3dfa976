"""The `weight` of a sparse layer, for code that was written for `nn.Linear`."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from ._private import is_transforming, version_of

# What the stand-in can answer itself.
_FACTS = {"size", "dim", "numel", "nelement", "element_size", "is_floating_point", "is_complex", "__len__", "__hash__"}
_FACTS |= {"shape", "ndim", "dtype", "device", "layout", "is_cuda", "is_cpu", "is_meta", "is_sparse", "is_nested"}
# These initialise. Over the whole weight they fill the blocks that it has, so that a layer can be trained from scratch.
_FILLS = {"fill_", "normal_", "uniform_", "constant_", "kaiming_uniform_", "trunc_normal_"}
_HOOKS = {"register_hook", "register_post_accumulate_grad_hook", "retain_grad"}


class Layer(Protocol):
    # Counts the times that `weight.data` was replaced, which leaves earlier views with the old values.
    assignments: int

    @property
    def values(self) -> Tensor: ...

    @property
    def weight_dtype(self) -> torch.dtype: ...

    def dense_weight(self, values: Tensor | None = None) -> Tensor: ...

    def blocks_in(self, weight: Tensor) -> Tensor: ...

    def set_weight(self, weight: Tensor) -> None: ...

    def write_weight(self, weight: Tensor) -> None: ...

    def times_weight(self, x: Tensor, bias: Tensor | None) -> Tensor: ...


class _Copy:
    """A layer's weight with its zeros, kept in step with the layer."""

    def __init__(self, layer: Layer) -> None:
        self.layer = layer
        self.values = layer.values
        self.assignments = layer.assignments
        # Its version shows writes, and a tensor from inference mode has none.
        has_gradients = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(has_gradients):
            self.dense = layer.dense_weight().contiguous()
        self.version = self.dense._version
        self.is_written = False
        self.layer_version = self._layer_version()

    def _layer_version(self) -> tuple[int | None, int]:
        return version_of(self.values), len(self.values)

    def is_linked(self) -> bool:
        """A view of a dense layer's weight also outlives a cast or an assignment as a tensor of its own."""
        values = self.layer.values
        is_alike = self.layer.weight_dtype == self.dense.dtype and values.device == self.dense.device
        return values is self.values and is_alike and self.assignments == self.layer.assignments

    def catch_up(self) -> None:
        version = self._layer_version()
        if self.is_linked() and (version[0] is None or version != self.layer_version):
            with torch.no_grad():
                self.dense.data.copy_(self.layer.dense_weight())
            self.layer_version = version

    def write_back(self, is_fill: bool) -> None:
        if self.dense._version == self.version or not self.is_linked():
            return
        self.version = self.dense._version
        self.is_written = True
        (self.layer.set_weight if is_fill else self.layer.write_weight)(self.dense)
        self.catch_up()

    def holds(self, tensor: Tensor) -> bool:
        try:
            return tensor.untyped_storage() is self.dense.untyped_storage()
        except RuntimeError:  # A sparse tensor, or one inside a transform, has no storage.
            return False


def _placeholder(layer: Layer, shape: tuple[int, int]) -> Tensor:
    """Whatever read its memory directly would find NaN."""
    return torch.full((), torch.nan, dtype=layer.weight_dtype, device=layer.values.device).expand(shape)


class _FromValues(torch.autograd.Function):
    """A caller's own `autograd.Function` gives its gradient to the stand-in itself, and not to a dense copy."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, layer: Layer, shape: tuple[int, int]) -> Tensor:
        ctx.layer = layer
        return _placeholder(layer, shape)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.layer.blocks_in(gradient), None, None


class Weight(Tensor):
    """Its shape, type and device cost nothing, and `linear` with it is the sparse product. Any other function gets a
    dense copy. Views of that copy are `Weight`s too, so that whatever is written to one reaches the layer.

    PyTorch's fused layers see that it is no plain tensor, and call the layer instead.
    """

    layer: Layer
    # The whole weight has no memory, and keeps its latest copy only because a kernel may have been given the address.
    is_whole: bool = False
    copy: _Copy

    @staticmethod
    def of(layer: Layer, shape: tuple[int, int]) -> "Weight":
        values = layer.values
        is_tracked = values.requires_grad and torch.is_grad_enabled() and not is_transforming()
        # Quantized values are constants, whatever they say.
        is_tracked &= values.dtype == layer.weight_dtype
        stand_in = _FromValues.apply(values, layer, shape) if is_tracked else _placeholder(layer, shape)
        weight = stand_in.as_subclass(Weight)
        # Libraries leave notes on parameters, such as that they have been loaded and must not be initialised.
        vars(weight).update(vars(layer.values), layer=layer, is_whole=True)
        return weight

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.detach().clone()

    def __format__(self, specification: str) -> str:
        return format(self.detach().clone(), specification)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().clone().__reduce_ex__(protocol)

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(function, "__name__", "")
        accessor = name
        if name in ("__get__", "__set__"):
            name = getattr(getattr(function, "__self__", None), "__name__", "")
        first = args[0] if args else kwargs.get("tensor")
        if function is torch.nn.functional.linear and len(args) >= 2 and not isinstance(first, Weight):
            if _is_whole(args[1]) and args[1].shape[1] == args[0].shape[-1]:
                return args[1].layer.times_weight(args[0], args[2] if len(args) > 2 else kwargs.get("bias"))
        if not isinstance(first, Weight):
            return _call(function, args, kwargs, False)

        if name in _FACTS:
            return super().__torch_function__(function, types, args, kwargs)
        if name == "data" and accessor == "__get__":
            return first.detach()
        if name in ("numpy", "__array__"):
            array = _call(function, args, kwargs, False)
            # Nothing would show a write to it.
            array.flags.writeable = False
            return array
        if first.is_whole:
            layer = first.layer
            if name in ("requires_grad", "requires_grad_") or (name == "grad" and args[-1] is None):
                result = function(layer.values, *args[1:], **kwargs)
                return first if result is layer.values else result
            if name == "grad" and accessor == "__get__":
                return None if layer.values.grad is None else layer.dense_weight(layer.values.grad)
            if name == "data":
                return _assign(layer, args[1])
            if name == "grad" or name in _HOOKS:
                raise NotImplementedError(f"{name}: a sparse layer's parameter is its `values`, not its `weight`")
        return _call(function, args, kwargs, name in _FILLS)


def _is_whole(tensor: object) -> bool:
    return isinstance(tensor, Weight) and tensor.is_whole


def _assign(layer: Layer, weight: Tensor) -> None:
    # `weight.data += x` assigns the view that it has just written to.
    is_own = isinstance(weight, Weight) and weight.layer is layer and (weight.is_whole or weight.copy.is_linked())
    layer.write_weight(weight.detach().clone() if isinstance(weight, Weight) else weight)
    layer.assignments += not is_own


def _mapped(change: Callable[[Tensor], Any], tree: Any) -> Any:
    if isinstance(tree, Tensor):
        return change(tree)
    if type(tree) in (list, tuple):
        return type(tree)(_mapped(change, item) for item in tree)
    if type(tree) is dict:
        return {key: _mapped(change, value) for key, value in tree.items()}
    return tree


def _call(function: Callable[..., Any], args: Any, kwargs: dict[str, Any], may_fill: bool) -> Any:
    """Runs a function on dense copies, and passes on what it writes to them."""
    given: list[tuple[Weight, Tensor]] = []

    def with_values(tensor: Tensor) -> Tensor:
        # `nn.Parameter(weight)` is a new parameter, which its optimiser must not write to this layer.
        if not isinstance(tensor, Weight) or (isinstance(tensor, torch.nn.Parameter) and not tensor.is_whole):
            return tensor
        if not any(weight is tensor for weight, _ in given):
            if tensor.is_whole:
                tensor.copy = _Copy(tensor.layer)
            else:
                tensor.copy.catch_up()
            given.append((tensor, tensor.copy.dense if tensor.is_whole else tensor))
        return next(dense for weight, dense in given if weight is tensor)

    def linked(result: Tensor) -> Tensor:
        for weight, dense in given:
            # A function that writes returns its argument. One such as `float` may too, and its result needs memory.
            if result is dense and (not weight.is_whole or weight.copy.is_written):
                return weight
            if weight.copy.holds(result):
                view = result.as_subclass(Weight)
                view.layer = weight.layer
                view.copy = weight.copy
                return view
        return result

    with torch._C.DisableTorchFunctionSubclass():
        args, kwargs = _mapped(with_values, (args, kwargs))
        result = function(*args, **kwargs)
        for weight, _ in given:
            weight.copy.write_back(may_fill and weight.numel() == weight.copy.dense.numel())
        return _mapped(linked, result)
