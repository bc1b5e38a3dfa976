"""All that a plain function's result can depend on, found without calling it.

A function is plain if it changes nothing, and reads only numbers, tensors, containers of those, known functions and
other plain functions: from its closure, its globals, its defaults or their attributes. Anything else is not described.
"""

import dis
import math
from types import CodeType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from .functions import FUNCTIONS

# All that a rule may ask of a tensor outside its own operations. A description holds the answers.
METADATA = frozenset(("shape", "size", "ndim", "dim", "numel", "__len__", "dtype", "device"))
# The attributes that may be taken of a value which the rule has computed, or of a tensor.
_ATTRIBUTES = METADATA | {*FUNCTIONS, "new_full", "new_ones", "new_zeros", "type", "type_as"}
_EFFECTS = ("STORE_", "DELETE_", "IMPORT_", "LOAD_SUPER", "LOAD_NAME", "MAKE_FUNCTION", "MATCH_")
_CONSTANT_TYPES = frozenset((int, bool, str, type(None), torch.dtype, torch.device))
_PURE = (
    *(abs, bool, divmod, enumerate, float, int, len, max, min, pow, range, round, sum, zip),
    *[value for value in vars(math).values() if callable(value)],
    *[vars(module).get(name) for module in (torch, torch.nn.functional, torch.special) for name in FUNCTIONS],
)
_PURE_IDS = frozenset(map(id, _PURE))
# Past this, describing costs more than recording. It also ends a function that reads itself.
_MOST_ITEMS = 256
_MOST_CODES = 256

_GLOBAL, _CELL, _FIRST_ARGUMENT = range(3)
# Where a value comes from, its name or its cell, and the attributes that are then taken of it.
Read = tuple[int, Any, list[str]]


class _Code:
    """What a function's bytecode reads. It holds that code, whose `id` so stays its own."""

    def __init__(self, code: CodeType, is_method: bool) -> None:
        self.code = code
        self.reads = _reads(code, is_method)


_CODES: dict[tuple[int, bool], _Code] = {}


def _reads(code: CodeType, is_method: bool) -> list[Read] | None:
    """None unless the code is plain."""
    if is_method and not code.co_argcount:
        return None
    owner = code.co_varnames[0] if is_method else None
    reads: list[Read] = []
    # The attributes of the read that is on top of the stack, if one is.
    chain: list[str] | None = None
    for instruction in dis.get_instructions(code):
        operation, name = instruction.opname, instruction.argval
        if instruction.is_jump_target:
            chain = None
        if operation in ("LOAD_ATTR", "LOAD_METHOD"):
            if chain is not None:
                chain.append(name)
            elif name not in _ATTRIBUTES:
                return None
            continue
        chain = None
        if "_FAST" in operation:
            # From Python 3.13 on, one instruction may name two variables.
            for variable in name if isinstance(name, tuple) else (name,):
                chain = [] if variable == owner else None
                if chain is not None:
                    if "STORE" in operation:
                        return None
                    reads.append((_FIRST_ARGUMENT, None, chain))
        elif operation.startswith(_EFFECTS):
            return None
        elif operation == "LOAD_GLOBAL":
            reads.append((_GLOBAL, name, chain := []))
        elif operation == "LOAD_DEREF":
            if name not in code.co_freevars:
                return None
            reads.append((_CELL, code.co_freevars.index(name), chain := []))
    return [read for at, read in enumerate(reads) if read not in reads[:at]]


def describe(value: Any, items: list[Any], tensors: list[Tensor]) -> bool:
    """Adds hashable `items` that are equal only for values that a rule cannot tell apart, but for the entries of
    `tensors`. False if the value is not plain."""
    kind = type(value)
    if kind in _CONSTANT_TYPES:
        items += (kind, value)
    elif kind is Tensor or kind is Parameter:
        place = 0
        for other in tensors:
            if other is value:
                break
            place += 1
        else:
            tensors.append(value)
        items += (Tensor, place, value.dtype, value.shape, value.device)
    elif kind is float:
        items += (kind, value.hex())
    elif id(value) in _PURE_IDS:
        items.append(value)
    elif len(items) > _MOST_ITEMS:
        return False
    elif kind is FunctionType:
        return _describe_function(value, None, items, tensors)
    elif kind is MethodType and type(value.__func__) is FunctionType:
        return _describe_function(value.__func__, value.__self__, items, tensors)
    elif kind in (tuple, list, dict) and len(value) < _MOST_ITEMS:
        items += (kind, len(value))
        return all(describe(part, items, tensors) for part in (value.items() if kind is dict else value))
    else:
        return False
    return True


def _describe_function(function: Any, owner: object, items: list[Any], tensors: list[Tensor]) -> bool:
    key = (id(function.__code__), owner is not None)
    code = _CODES.get(key)
    if code is None:
        if len(_CODES) >= _MOST_CODES:
            _CODES.clear()
        code = _CODES[key] = _Code(function.__code__, owner is not None)
    if code.reads is None:
        return False
    items.append(code)
    for source, name, attributes in code.reads:
        try:
            if source == _CELL:
                value = function.__closure__[name].cell_contents
            elif source == _GLOBAL:
                names = function.__globals__
                value = names[name] if name in names else function.__builtins__[name]
            else:
                value = owner
            for at, attribute in enumerate(attributes):
                if isinstance(value, Tensor):
                    if not _ATTRIBUTES.issuperset(attributes[at:]):
                        return False
                    break
                value = getattr(value, attribute)
        except (AttributeError, KeyError, ValueError):
            # The rule may never come to this read. If it does, it raises its own error.
            return False
        if not describe(value, items, tensors):
            return False
    if function.__defaults__ or function.__kwdefaults__:
        items.append("defaults")
        return describe((function.__defaults__, function.__kwdefaults__), items, tensors)
    return True
