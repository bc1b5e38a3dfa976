"""The steps of a pair of rules, as the text that `rules.rs` reads, and the tensors and scalars that they capture."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._call import TABLES

_VERSION = "rules1"
_MOST_SCALARS = 32
_MOST_AXES = 4
# Far more than the native builder takes. It only ends a loop that would trace for ever.
_MOST_STEPS = 4096
_TABLE_TYPES = (torch.float16, torch.bfloat16, torch.float32, torch.int32, torch.bool)
_INT32 = torch.iinfo(torch.int32)


class Kind(IntEnum):
    """In the order of promotion."""

    BOOL = 0
    INT = 1
    FLOAT = 2

    @classmethod
    def of(cls, dtype: torch.dtype) -> "Kind":
        if dtype.is_complex:
            raise NotImplementedError(f"{dtype}: a rule has no complex numbers")
        return cls.BOOL if dtype == torch.bool else cls.FLOAT if dtype.is_floating_point else cls.INT


class Node(NamedTuple):
    """One step's value."""

    trace: "Trace"
    step: int
    kind: Kind
    # The least that an int can be, if that is known. An index that cannot be negative needs no wrapping.
    least: int | None = None
    # The number that it is, if that is compiled in.
    constant: float | None = None


class Trace:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.tables: list[Tensor] = []
        self.scalars: list[float] = []
        self._steps: list[str] = []
        self._known_steps: dict[str, int] = {}
        # By the identity of each captured tensor: that tensor, which keeps its identity its own, and its step.
        self._known_tables: dict[int, tuple[Tensor, int]] = {}

    def text(self, score: Node | None, mask: Node | None) -> str:
        results = [f"{name} {node.step}" for name, node in (("new_score", score), ("is_seen", mask)) if node]
        return ";".join([_VERSION, *self._steps, *results])

    def add(self, name: str, kind: Kind, *operands: Node, least: int | None = None) -> Node:
        if any(operand.trace is not self for operand in operands):
            raise ValueError("rules: expected values of this call, got one that was kept from an earlier call")
        return Node(self, self._once(" ".join([name, *[str(operand.step) for operand in operands]])), kind, least)

    def literal(self, number: float) -> Node:
        """It is compiled in."""
        if isinstance(number, bool):
            return Node(self, self._once(f"bool {int(number)}"), Kind.BOOL, constant=number)
        if isinstance(number, int):
            return Node(self, self._once(f"int {_in_range(number)}"), Kind.INT, number, number)
        with np.errstate(over="ignore"):
            return Node(self, self._once(f"float {np.float32(number).view(np.uint32)}"), Kind.FLOAT, constant=number)

    def scalar(self, number: float) -> Node:
        """It is passed with each call."""
        if isinstance(number, bool) or len(self.scalars) == _MOST_SCALARS:
            return self.literal(number)
        kind = Kind.INT if isinstance(number, int) else Kind.FLOAT
        self.scalars.append(float(_in_range(number) if isinstance(number, int) else number))
        return Node(self, self._append(f"{kind.name.lower()}_scalar"), kind)

    def look_up(self, tensor: Tensor, indices: list[Node]) -> Node:
        """A negative index counts from the end, as in PyTorch."""
        table = Node(self, self._table(tensor), Kind.of(tensor.dtype))
        wrapped = []
        for axis, index in enumerate(indices):
            if index.least is None or index.least < 0:
                extent = Node(self, self._once(f"extent {table.step} {axis}"), Kind.INT)
                is_negative = self.add("less", Kind.BOOL, index, self.literal(0))
                index = self.add("where", Kind.INT, is_negative, self.add("add", Kind.INT, index, extent), index)
            wrapped.append(index)
        return self.add("at", table.kind, table, *wrapped)

    def _table(self, tensor: Tensor) -> int:
        if id(tensor) not in self._known_tables:
            if len(self.tables) == len(TABLES):
                raise ValueError(f"rules: expected at most {len(TABLES)} captured tensors, got more")
            if tensor.dim() > _MOST_AXES:
                raise ValueError(f"rules: expected tensors of at most {_MOST_AXES} axes, got {list(tensor.shape)}")
            table = _in_a_served_type(tensor.to(self.device) if tensor.dim() == 0 else tensor)
            self.tables.append(table)
            step = self._append(f"table {_TABLE_TYPES.index(table.dtype)} {table.dim()}")
            self._known_tables[id(tensor)] = (tensor, step)
        return self._known_tables[id(tensor)][1]

    def _once(self, step: str) -> int:
        if step not in self._known_steps:
            self._known_steps[step] = self._append(step)
        return self._known_steps[step]

    def _append(self, step: str) -> int:
        if len(self._steps) == _MOST_STEPS:
            raise ValueError("rules: expected at most 256 operations, got more")
        self._steps.append(step)
        return len(self._steps) - 1


def _in_range(number: int) -> int:
    if not _INT32.min <= number <= _INT32.max:
        raise ValueError(f"rules: expected integers of 32 bits, got {number}")
    return number


def _in_a_served_type(tensor: Tensor) -> Tensor:
    if tensor.dtype in _TABLE_TYPES:
        return tensor
    if Kind.of(tensor.dtype) == Kind.FLOAT:
        return tensor.float()
    # Looking would wait for a GPU.
    if tensor.is_cpu and tensor.numel():
        for extreme in tensor.aminmax():
            _in_range(int(extreme))
    return tensor.int()
