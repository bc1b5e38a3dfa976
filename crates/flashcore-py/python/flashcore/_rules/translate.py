"""From the operations that a user's functions did to the text of their steps.

An operation is a tuple of a name and its operands. An operand is the number of an earlier operation, or a tuple:

    ("literal", an int or a float's text)    ("truth", a bool)    ("scalar", whether it is an int)
    ("tensor", its slot, its type, its axes)    ("option", any constant)    ("keyword", a name, an operand)
    ("entry", a slot, whether it is an int, an index): a symbolic number, which a compiled graph passes in a tensor

All of it is constant and hashable, so a translation is cached, and `torch.compile` runs it once and keeps its result.
"""

import functools
import inspect
from typing import Any

import torch

from .._native import MAX_CAPTURES
from .functions import FUNCTIONS
from .promotion import assigned, convert, expect_served, narrowed
from .trace import TABLE_TYPES, Node, Trace

Operation = tuple[Any, ...]

# The first operations of every recording.
LEAVES: tuple[Operation, ...] = (("score",), ("sequence",), ("head",), ("query",), ("key",))
_MOST_AXES = 4
_MOST_TRANSLATIONS = 128
_ERRORS = {error.__name__: error for error in (NotImplementedError, TypeError, ValueError)}


def table_type(dtype: torch.dtype) -> torch.dtype:
    """The type in which the kernels read a captured tensor."""
    if dtype in TABLE_TYPES:
        return dtype
    return torch.float32 if dtype.is_floating_point else torch.int32 if dtype.itemsize < 4 else torch.int64


class _Translator:
    def __init__(self, operations: tuple[Operation, ...], default_float: torch.dtype) -> None:
        self.trace = Trace(default_float)
        self.tables: list[Node] = []
        self.nodes = [self.trace.add(name, torch.float32 if name == "score" else torch.int64) for (name,) in LEAVES]
        for name, *operands in operations[len(LEAVES) :]:
            self.nodes.append(self._look_up(*operands) if name == "getitem" else self._apply(name, operands))

    def _apply(self, name: str, operands: list[Any]) -> Node:
        function = assigned if name == "assign" else FUNCTIONS[name]
        arguments = []
        options = {}
        for operand in operands:
            if isinstance(operand, tuple) and operand[0] == "keyword":
                options[operand[1]] = self._value(operand[2])
            else:
                arguments.append(self._value(operand))
        try:
            return function(*arguments, **options)
        except (TypeError, AttributeError) as error:
            cause = "an operand is no number"
            try:
                inspect.signature(function).bind(*arguments, **options)
            except TypeError as mismatch:
                cause = str(mismatch)
            else:
                if isinstance(error, TypeError):
                    raise
            raise NotImplementedError(f"{name}: FlashCore cannot compile this form into a rule: {cause}") from None

    def _value(self, operand: Any) -> Any:
        match operand:
            case ("literal" | "truth", number):
                return self.trace.literal(float(number) if isinstance(number, str) else number)
            case ("scalar", is_int):
                return self.trace.scalar(is_int)
            case ("option", constant):
                return constant
            case ("entry", slot, is_int, index):
                table = ("tensor", slot, torch.int64 if is_int else torch.float32, 1)
                return self._look_up(table, ("literal", index))._replace(is_number=True)
            case ("tensor", _, dtype, axes):
                node = self._look_up(operand, *[("literal", 0)] * axes)
                # With no axes it is taken as a Python float is.
                is_number = dtype == torch.float64 and axes == 0
                return node._replace(dtype=torch.float32, is_number=True) if is_number else node
        return self.nodes[operand]

    def _look_up(self, tensor: tuple[Any, ...], *indices: Any) -> Node:
        _, slot, dtype, axes = tensor
        if dtype.is_complex or dtype == torch.uint64:
            expect_served(dtype)
        if slot == len(self.tables):
            if slot == MAX_CAPTURES:
                raise ValueError(f"rules: expected at most {MAX_CAPTURES} captured tensors, got more")
            if axes > _MOST_AXES:
                raise ValueError(f"rules: expected tensors of at most {_MOST_AXES} axes, got {axes}")
            self.tables.append(self.trace.table(table_type(dtype), axes))
        table = self.tables[slot]
        places = []
        for axis, index in enumerate(map(self._value, indices)):
            # PyTorch takes an index of bool or uint8 as a mask.
            if not isinstance(index, Node) or index.dtype.is_floating_point or index.dtype in (torch.bool, torch.uint8):
                raise TypeError(f"rules: expected signed ints as indices, got {getattr(index, 'dtype', index)}")
            places.append(self.trace.add("from_end", torch.int64, table, index, axis))
        entry = self.trace.add("at", dtype, table, *places)
        # This tells the native module the range of a narrow type.
        return narrowed(entry, dtype) if table.dtype == torch.int32 else entry

    def text(self, score_step: int | None, mask_step: int | None, is_mask_needed: bool) -> str:
        score = None if score_step is None else convert(self.nodes[score_step], torch.float32)
        if score is not None and score.step == self.nodes[0].step:
            score = None
        mask = None if mask_step is None else self.nodes[mask_step]
        if mask is not None and mask.dtype != torch.bool:
            raise TypeError(f"mask_mod: expected it to give a bool, got {mask.dtype}")
        if mask is not None and mask.constant and not is_mask_needed:
            mask = None
        return "" if score is None and mask is None else self.trace.text(score, mask)


@functools.lru_cache(_MOST_TRANSLATIONS)
def _translate(operations: tuple[Operation, ...], default_float: torch.dtype, results: Any) -> tuple[str, Any]:
    """The name of an error's type and its message, or else nothing and the answer."""
    try:
        translator = _Translator(operations, default_float)
        return "", translator.nodes[results].dtype if isinstance(results, int) else translator.text(*results)
    except (NotImplementedError, TypeError, ValueError) as error:
        return type(error).__name__, str(error)


def _translate_once(operations: tuple[Operation, ...], default_float: torch.dtype, results: Any) -> tuple[str, Any]:
    return _translate(operations, default_float, results)


# This is all that `torch.compiler.assume_constant_result` does, but for importing the compiler, which takes seconds.
_translate_once._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _answer(operations: list[Operation], results: Any) -> Any:
    """An error is raised from here, where the compiler sees it as the user's and not as its own."""
    error, answer = _translate_once(tuple(operations), torch.get_default_dtype(), results)
    if error:
        raise _ERRORS[error](answer)
    return answer


def text_of(operations: list[Operation], score: int | None, mask: int | None, is_mask_needed: bool) -> str:
    """Empty if the rules change nothing. `score` and `mask` are the operations that give their results."""
    text: str = _answer(operations, (score, mask, is_mask_needed))
    return text


def type_of(operations: list[Operation], operation: int) -> torch.dtype:
    dtype: torch.dtype = _answer(operations, operation)
    return dtype
