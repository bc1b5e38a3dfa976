"""What a user's function is called with: stand-ins for tensors of one element, which record what is done to them.

`torch.compile` follows this file along with that function, so it holds only plain Python.
"""

import contextlib
import functools
import numbers
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from .functions import FUNCTIONS
from .translate import LEAVES, Operation, text_of, type_of

Rule = Callable[..., Any]

_MOST_SCALARS = 32
_INT32 = range(-(2**31), 2**31)
# Far more than the native builder takes. It only ends a loop that would go on for ever.
_MOST_OPERATIONS = 4096
# Python's operators, and those of them that have a reflected form.
_REFLECTED = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift")
_OPERATORS = (*_REFLECTED, "neg", "pos", "abs", "invert", "lt", "le", "gt", "ge", "eq", "ne")
# A whole number on the right of these becomes a few multiplications or one division, so it is always compiled in.
_POWERS = ("pow", "lshift", "rshift", "bitwise_left_shift", "bitwise_right_shift")
_ONE_AT_A_TIME = "a rule computes with one element at a time, so it has no dot product; index each axis of a tensor"


class Recorded(NamedTuple):
    """A pair of rules, and what they capture."""

    text: str
    tensors: list[Tensor]
    scalars: list[float]


def record(device: torch.device, score_mod: Rule | None, mask_mod: Rule | None, is_mask_needed: bool) -> Recorded:
    """Unless it `is_mask_needed`, a mask that is always true is left out."""
    recording = Recording(device)
    with _Lookups() if is_dynamo_compiling() else contextlib.nullcontext():
        new_score = None if score_mod is None else recording.step_of("score_mod", score_mod(*recording.leaves()))
        is_seen = None if mask_mod is None else recording.step_of("mask_mod", mask_mod(*recording.leaves()[1:]))
    text = text_of(recording.operations, new_score, is_seen, is_mask_needed)
    return Recorded(text, recording.captured_tensors(), recording.scalars)


class Recording:
    """Its operations and operands are those that `translate` describes."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.operations: list[Operation] = list(LEAVES)
        self.scalars: list[float] = []
        # Each slot has a tensor, or the symbolic numbers that will make one.
        self._slots: list[Any] = []
        # By whether those numbers are ints.
        self._symbolic_slots: dict[bool, int] = {}

    def leaves(self) -> "list[Symbol]":
        """The score and the four positions. Each rule gets its own, since it may change them in place."""
        return [Symbol(self, step) for step in range(len(LEAVES))]

    def apply(self, name: str, arguments: tuple[Any, ...], options: dict[str, Any] | None = None) -> "Symbol":
        operands: list[Any] = []
        for argument in arguments:
            operands.append(self._operand(name, argument, len(operands) == 1 and name in _POWERS))
        if options:
            operands += [("keyword", key, self._operand(name, value, False)) for key, value in options.items()]
        if name not in FUNCTIONS:
            raise NotImplementedError(f"{name}: FlashCore cannot compile this operation into a rule")
        return self._append((name, *operands))

    def apply_in_place(self, name: str, target: "Symbol", other: object) -> "Symbol":
        result = self.apply(name, (target, other))
        target.step = self._append(("assign", target.step, result.step)).step
        return target

    def index(self, tensor: Tensor, indices: tuple[Any, ...]) -> "Symbol | Row":
        axes = tensor.dim()
        if len(indices) > axes:
            raise IndexError(f"rules: expected at most {axes} indices into shape {list(tensor.shape)}")
        for index in indices:
            if index is None or index is ... or isinstance(index, slice):
                raise NotImplementedError("slice: a rule looks up one element at a time; slice a tensor beforehand")
        if len(indices) < axes:
            return Row(self, tensor, indices)
        table = self._tensor(tensor)
        return self._append(("getitem", table, *[self._operand("index", index, False) for index in indices]))

    def step_of(self, name: str, result: object) -> int:
        operand = self._operand(name, result, False)
        if isinstance(operand, int):
            return operand
        if operand[0] == "option":
            raise TypeError(f"{name}: expected it to give a number, got {type(result).__name__}")
        return self._append(("pos", operand)).step

    def captured_tensors(self) -> list[Tensor]:
        tensors = list(self._slots)
        for is_int, slot in self._symbolic_slots.items():
            dtype = torch.int64 if is_int else torch.float32
            tensors[slot] = torch.stack([torch.full((), x, dtype=dtype, device=self.device) for x in tensors[slot]])
        return tensors

    def _append(self, operation: Operation) -> "Symbol":
        step = len(self.operations)
        if step == _MOST_OPERATIONS:
            raise ValueError("rules: expected at most 256 operations, got more")
        self.operations.append(operation)
        return Symbol(self, step)

    def _operand(self, name: str, value: Any, is_exponent: bool) -> Any:
        if isinstance(value, Symbol):
            if value.recording is not self:
                raise ValueError("rules: expected values of this call, got one that was kept from an earlier call")
            return value.step
        if isinstance(value, (int, float, torch.SymInt, torch.SymFloat)):
            return self._number(value, is_exponent)
        if isinstance(value, Tensor) and value.numel() == 1:
            return self._tensor(value)
        if isinstance(value, (Tensor, Row)):
            raise NotImplementedError(f"{name}: {_ONE_AT_A_TIME}")
        if value is None or isinstance(value, (str, torch.dtype)):
            return ("option", value)
        # A rule has one device, and its values one element.
        if isinstance(value, torch.device) or (name in ("view", "reshape") and isinstance(value, (tuple, list))):
            return ("option", None)
        if isinstance(value, numbers.Real):
            return self._number(int(value) if isinstance(value, numbers.Integral) else float(value), is_exponent)
        raise NotImplementedError(f"{name}: a rule cannot compute with a {type(value).__name__}")

    def _number(self, number: Any, is_exponent: bool) -> Any:
        """One that is written in the rule is compiled in. One from a variable is passed with each call, for free."""
        is_int = isinstance(number, (int, torch.SymInt))
        if is_compiling():
            from torch.fx.experimental.symbolic_shapes import has_static_value

            if not isinstance(number, bool) and not has_static_value(number):
                return self._symbolic_number(number, is_int)
        elif not (
            isinstance(number, bool)
            or len(self.scalars) == _MOST_SCALARS
            or (is_int and int(number) not in _INT32)
            or (is_exponent and number % 1 == 0)
            or _is_written_in_the_rule(number)
        ):
            self.scalars.append(float(number))
            return ("scalar", is_int)
        # As keys, a bool and a float would equal an int, and 0.0 would equal -0.0.
        if isinstance(number, bool):
            return ("truth", number)
        return ("literal", int(number) if is_int else str(float(number)))

    def _symbolic_number(self, number: Any, is_int: bool) -> Any:
        if is_int not in self._symbolic_slots:
            self._symbolic_slots[is_int] = len(self._slots)
            self._slots.append([])
        slot = self._symbolic_slots[is_int]
        self._slots[slot].append(number)
        return ("entry", slot, is_int, len(self._slots[slot]) - 1)

    def _tensor(self, tensor: Tensor) -> Any:
        slot = 0
        while slot < len(self._slots) and not (isinstance(self._slots[slot], Tensor) and self._slots[slot] is tensor):
            slot += 1
        if slot == len(self._slots):
            self._slots.append(tensor)
        return ("tensor", slot, tensor.dtype, tensor.dim())


def _is_written_in_the_rule(number: object) -> bool:
    frame: Any = sys._getframe(1)
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in ("flashcore", "torch"):
        frame = frame.f_back
    return frame is not None and any(constant is number for constant in frame.f_code.co_consts)


def _as_tuple(indices: object) -> tuple[Any, ...]:
    return indices if isinstance(indices, tuple) else (indices,)


def _name_of(function: Callable[..., Any]) -> str:
    # The compiler of PyTorch 2.10 does not take the name of a built-in function for a string.
    name = f"{function.__name__}"
    if name.startswith("__"):
        return name[2:-2]
    # Strict export passes the functions of the module `operator`.
    return name[:-1] if name in ("and_", "or_") else name.removeprefix("special_")


def _refuse_vectors(name: str, *arguments: object, **options: object) -> NoReturn:
    raise NotImplementedError(f"{name}: {_ONE_AT_A_TIME}")


class Row:
    """`table[h]`, on its way to `table[h][i]`."""

    def __init__(self, recording: Recording, tensor: Tensor, indices: tuple[Any, ...]) -> None:
        self.recording = recording
        self.tensor = tensor
        self.indices = indices

    def __getitem__(self, indices: object) -> "Symbol | Row":
        return self.recording.index(self.tensor, self.indices + _as_tuple(indices))

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], *arguments: object, **options: object) -> NoReturn:
        _refuse_vectors(_name_of(function))

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        _refuse_vectors(name)


class Symbol:
    shape = torch.Size()
    ndim = 0

    def __init__(self, recording: Recording, step: int) -> None:
        self.recording = recording
        self.step = step

    @property
    def dtype(self) -> torch.dtype:
        return type_of(self.recording.operations, self.step)

    @property
    def device(self) -> torch.device:
        return self.recording.device

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        name = _name_of(function)
        given = _as_tuple(arguments[1]) if name == "getitem" else (*arguments, *(options or {}).values())
        symbols = [value for value in given if isinstance(value, Symbol)]
        if not symbols:
            raise NotImplementedError(f"{name}: FlashCore cannot compile this operation into a rule")
        recording = symbols[0].recording
        if name == "getitem":
            return recording.index(arguments[0], given)
        if name not in FUNCTIONS and name[0] == "r" and name[1:] in (*_REFLECTED, "div"):
            return recording.apply(name[1:], (arguments[1], arguments[0]), options)
        if name[0] == "i" and name[1:] in _REFLECTED and isinstance(arguments[0], Symbol):
            return recording.apply_in_place(name[1:], arguments[0], arguments[1])
        if function is Tensor.where:
            arguments = (arguments[1], arguments[0], *arguments[2:])
        if name == "type_as":
            return recording.apply("to", (arguments[0], arguments[1].dtype))
        return recording.apply(name, tuple(arguments), options)

    def __getattr__(self, name: str) -> Callable[..., "Symbol"]:
        if name.startswith("_"):
            raise AttributeError(name)
        return functools.partial(_call_method, self, name)

    def dim(self) -> int:
        return 0

    def where(self, condition: object, other: object) -> "Symbol":
        return self.recording.apply("where", (condition, self, other))

    def to(self, *targets: object, **options: object) -> "Symbol":
        """A rule has one device, so only a type counts."""
        for target in (*targets, *options.values()):
            dtype = target.dtype if isinstance(target, (Tensor, Symbol)) else target
            if isinstance(dtype, torch.dtype):
                return self.recording.apply("to", (self, dtype))
        return self

    type = type_as = to

    def new_full(
        self, size: object, fill_value: object, dtype: torch.dtype | None = None, device: object = None
    ) -> "Symbol":
        return self.recording.apply("full_like", (self, fill_value), {"dtype": dtype})

    def new_zeros(self, size: object, **options: Any) -> "Symbol":
        return self.new_full(size, False, **options)

    def new_ones(self, size: object, **options: Any) -> "Symbol":
        return self.new_full(size, True, **options)

    def __getitem__(self, indices: object) -> "Symbol":
        if not all(index is None or index is ... for index in _as_tuple(indices)):
            _refuse_vectors("index")
        return self

    def __bool__(self) -> NoReturn:
        raise NotImplementedError(
            "bool: a rule cannot branch on a score or a position, as `if`, `and`, `or`, `not`, `min` and `max` do; "
            "use torch.where, &, |, ~, torch.minimum and torch.maximum"
        )

    def __index__(self) -> NoReturn:
        raise NotImplementedError("index: a position is no Python number; index a tensor, and use PyTorch's functions")

    def __hash__(self) -> int:
        return id(self)


class _Lookups(TorchFunctionMode):
    """Catches `table[i, j]`, since the compiler does not look for stand-ins within a tuple."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        if _name_of(function) == "getitem":
            for index in _as_tuple(arguments[1]):
                if isinstance(index, Symbol):
                    return index.recording.index(arguments[0], _as_tuple(arguments[1]))
        elif len(arguments) == 2 and isinstance(arguments[1], Symbol):
            # PyTorch 2.10 cannot compile the way from a tensor's `//` or `**` to a stand-in.
            return Symbol.__torch_function__(function, types, arguments, options)
        return function(*arguments, **(options or {}))


def _call_method(symbol: Symbol, name: str, *arguments: object, **options: object) -> Symbol:
    return symbol.recording.apply(name, (symbol, *arguments), options)


def _operator(name: str, is_reflected: bool = False) -> Callable[..., Symbol]:
    def method(self: Any, *others: object) -> Symbol:
        result: Symbol = self.recording.apply(name, (*others, self) if is_reflected else (self, *others))
        return result

    return method


def _in_place_operator(name: str) -> Callable[..., Symbol]:
    def method(self: Symbol, other: object) -> Symbol:
        return self.recording.apply_in_place(name, self, other)

    return method


for _name in _REFLECTED:
    setattr(Symbol, f"__i{_name}__", _in_place_operator(_name))
# A row's operators only lead to the refusal.
for _kind in (Symbol, Row):
    for _name in (*_OPERATORS, "matmul"):
        setattr(_kind, f"__{_name}__", _operator(_name))
    for _name in (*_REFLECTED, "matmul"):
        setattr(_kind, f"__r{_name}__", _operator(_name, is_reflected=True))
