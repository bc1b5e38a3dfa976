"""The steps of a pair of rules, as the text that `steps.rs` reads."""

from typing import NamedTuple

import numpy as np
import torch

_VERSION = "rules1"
# By their numbers in the text.
TABLE_TYPES = (torch.float16, torch.bfloat16, torch.float32, torch.int32, torch.bool, torch.int64)
INT64 = torch.iinfo(torch.int64)


class Node(NamedTuple):
    """One step's value. Whatever its type in PyTorch, the step holds it as a bool, an int64 or a float32."""

    trace: "Trace"
    step: int
    dtype: torch.dtype
    # A Python number takes the type of a tensor that it meets.
    is_number: bool = False
    # The number that it is, if that is compiled in.
    constant: float | None = None


class Trace:
    def __init__(self, default_float: torch.dtype) -> None:
        self.default_float = default_float
        self._steps: list[str] = []
        self._known_steps: dict[str, int] = {}

    def text(self, score: Node | None, mask: Node | None) -> str:
        results = [f"{name} {node.step}" for name, node in (("new_score", score), ("is_seen", mask)) if node]
        return ";".join([_VERSION, *self._steps, *results])

    def add(self, name: str, dtype: torch.dtype, *operands: Node | int) -> Node:
        """An equal step is made only once."""
        step = " ".join([name, *[str(x.step if isinstance(x, Node) else x) for x in operands]])
        if step not in self._known_steps:
            self._known_steps[step] = self._append(step)
        return Node(self, self._known_steps[step], dtype)

    def literal(self, number: float) -> Node:
        """It is compiled in."""
        if isinstance(number, bool):
            node = self.add("bool", torch.bool, int(number))
        elif isinstance(number, int):
            if not INT64.min <= number <= INT64.max:
                raise ValueError(f"rules: expected integers of 64 bits, got {number}")
            node = self.add("int", torch.int64, number)
        else:
            with np.errstate(over="ignore"):
                node = self.add("float", torch.float32, int(np.float32(number).view(np.uint32)))
        return node._replace(is_number=True, constant=number)

    def scalar(self, is_int: bool) -> Node:
        """The next number that is passed with each call."""
        step = self._append("int_scalar" if is_int else "float_scalar")
        return Node(self, step, torch.int64 if is_int else torch.float32, is_number=True)

    def table(self, dtype: torch.dtype, axes: int) -> Node:
        """The next tensor that is passed with each call."""
        return Node(self, self._append(f"table {TABLE_TYPES.index(dtype)} {axes}"), dtype)

    def _append(self, step: str) -> int:
        self._steps.append(step)
        return len(self._steps) - 1
