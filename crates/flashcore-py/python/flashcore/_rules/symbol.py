"""What a user's function is called with: stand-ins for tensors of one element, which record what is done to them."""

import functools
import inspect
import numbers
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from .functions import FUNCTIONS, convert
from .trace import Kind, Node, Trace

_DTYPES = {Kind.BOOL: torch.bool, Kind.INT: torch.int32, Kind.FLOAT: torch.float32}
# Python's operators, and those of them that have a reflected form.
_REFLECTED = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift")
_OPERATORS = (*_REFLECTED, "neg", "pos", "abs", "invert", "lt", "le", "gt", "ge", "eq", "ne")


def node_of(trace: Trace, value: object) -> Node:
    """Of anything that a rule computes with."""
    if isinstance(value, Symbol):
        return value.node
    if isinstance(value, Tensor) and value.numel() == 1:
        return trace.look_up(value, [trace.literal(0)] * value.dim())
    if isinstance(value, numbers.Real):
        number = (
            value if isinstance(value, bool) else int(value) if isinstance(value, numbers.Integral) else float(value)
        )
        return trace.literal(number) if _is_written_in_the_rule(value) else trace.scalar(number)
    if isinstance(value, (Tensor, _PartlyIndexed)):
        raise NotImplementedError("a rule computes with one element at a time; index each axis of a captured tensor")
    raise NotImplementedError(f"{type(value).__name__}: a rule cannot compute with it")


def _is_written_in_the_rule(number: object) -> bool:
    """Such a number is compiled in. One from a variable is passed with each call, so it can change for free."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in ("flashcore", "torch"):
        frame = frame.f_back
    return frame is not None and any(constant is number for constant in frame.f_code.co_consts)


def _apply(trace: Trace, name: str, *arguments: object, **options: Any) -> "Symbol":
    function = FUNCTIONS.get(name)
    if function is None:
        raise NotImplementedError(f"{name}: FlashCore cannot compile this operation into a rule")
    dtype = options.pop("dtype", None)

    def traced(value: object) -> object:
        return value if value is None or isinstance(value, str) else node_of(trace, value)

    operands = [traced(argument) for argument in arguments]
    settings = {option: traced(value) for option, value in options.items()}
    try:
        result = function(*operands, **settings)
    except TypeError:
        try:
            inspect.signature(function).bind(*operands, **settings)
        except TypeError as error:
            raise NotImplementedError(f"{name}: FlashCore cannot compile this form into a rule: {error}") from None
        raise
    return Symbol(result if dtype is None else convert(result, Kind.of(dtype)))


def _index(trace: Trace, tensor: Tensor, indices: tuple[object, ...]) -> "Symbol | _PartlyIndexed":
    if len(indices) > tensor.dim():
        raise IndexError(f"rules: expected at most {tensor.dim()} indices into shape {list(tensor.shape)}")
    if any(index is None or index is ... or isinstance(index, slice) for index in indices):
        raise NotImplementedError("slice: a rule looks up one element at a time; slice a tensor before it is captured")
    nodes = [node_of(trace, index) for index in indices]
    if any(node.kind != Kind.INT for node in nodes):
        raise TypeError("rules: expected ints as indices, got a float or a bool")
    if len(nodes) < tensor.dim():
        return _PartlyIndexed(trace, tensor, tuple(map(Symbol, nodes)))
    return Symbol(trace.look_up(tensor, nodes))


def _as_tuple(indices: object) -> tuple[object, ...]:
    return indices if isinstance(indices, tuple) else (indices,)


class _PartlyIndexed:
    """`table[h]`, on its way to `table[h][i]`."""

    def __init__(self, trace: Trace, tensor: Tensor, indices: tuple[object, ...]) -> None:
        self.trace = trace
        self.tensor = tensor
        self.indices = indices

    def __getitem__(self, indices: object) -> "Symbol | _PartlyIndexed":
        return _index(self.trace, self.tensor, self.indices + _as_tuple(indices))

    def __getattr__(self, name: str) -> NoReturn:
        raise NotImplementedError(f"{name}: a rule computes with one element at a time; index each axis first")


class Symbol:
    shape = torch.Size()

    def __init__(self, node: Node) -> None:
        self.node = node

    @property
    def dtype(self) -> torch.dtype:
        return _DTYPES[self.node.kind]

    @property
    def device(self) -> torch.device:
        return self.node.trace.device

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        options = options or {}
        name = function.__name__.strip("_")
        given = [part for argument in (*arguments, *options.values()) for part in _as_tuple(argument)]
        symbol = next((value for value in given if isinstance(value, Symbol)), None)
        if symbol is None:
            raise NotImplementedError(f"{name}: FlashCore cannot compile this operation into a rule")
        if name == "getitem":
            return _index(symbol.node.trace, arguments[0], _as_tuple(arguments[1]))
        if name.removeprefix("r") in (*_REFLECTED, "div") and name not in FUNCTIONS:
            return _apply(symbol.node.trace, name[1:], *reversed(arguments))
        if function is Tensor.where:
            arguments = (arguments[1], arguments[0], *arguments[2:])
        return _apply(symbol.node.trace, name, *arguments, **options)

    def __getattr__(self, name: str) -> Callable[..., "Symbol"]:
        if name.startswith("_"):
            raise AttributeError(name)
        return functools.partial(_apply, self.node.trace, name, self)

    def where(self, condition: object, other: object) -> "Symbol":
        return _apply(self.node.trace, "where", condition, self, other)

    def to(self, *targets: object, **options: object) -> "Symbol":
        """Every float is float32 and every int int32, and a rule has one device."""
        for target in (*targets, *options.values()):
            dtype = target.dtype if isinstance(target, (Tensor, Symbol)) else target
            if isinstance(dtype, torch.dtype):
                return Symbol(convert(self.node, Kind.of(dtype)))
        return self

    def new_full(
        self, size: object, fill_value: object, dtype: torch.dtype | None = None, device: object = None
    ) -> "Symbol":
        return Symbol(convert(node_of(self.node.trace, fill_value), Kind.of(dtype or self.dtype)))

    def new_zeros(self, size: object, **options: Any) -> "Symbol":
        return self.new_full(size, False, **options)

    def new_ones(self, size: object, **options: Any) -> "Symbol":
        return self.new_full(size, True, **options)

    def __bool__(self) -> NoReturn:
        raise NotImplementedError(
            "bool: a rule cannot branch on a score or a position, as `if`, `and`, `or`, `not`, `min` and `max` do; "
            "use torch.where, &, |, ~, torch.minimum and torch.maximum"
        )

    def __index__(self) -> NoReturn:
        raise NotImplementedError("index: a position is no Python number; index a tensor, and use PyTorch's functions")

    def __hash__(self) -> int:
        return id(self)


def _operator(name: str, is_reflected: bool) -> Callable[..., Symbol]:
    def method(self: Symbol, *others: object) -> Symbol:
        return _apply(self.node.trace, name, *((*others, self) if is_reflected else (self, *others)))

    return method


for _name in _OPERATORS:
    setattr(Symbol, f"__{_name}__", _operator(_name, is_reflected=False))
for _name in _REFLECTED:
    setattr(Symbol, f"__r{_name}__", _operator(_name, is_reflected=True))
