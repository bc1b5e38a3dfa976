"""Blocks that watch or change the choice of kernels, for every call that the process makes inside them."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

from torch import Tensor, get_num_threads

from . import _native
from ._call import Call, hooks


class Preparation(NamedTuple):
    """What a block does for each call before it explains it."""

    warms_up: bool = False
    tuning_seconds: float | None = None


# One for each open block.
preparations: list[Preparation] = []
# Each takes the lines of an open block.
listeners: list[Callable[[str, str], None]] = []


@contextmanager
def batch_invariant() -> Iterator[None]:
    """Makes a sequence's bits independent of the rest of its batch. Small batches of long sequences get slower."""

    def change(call: Call) -> Call:
        return call._replace(batch_invariant=True)

    # First, so that the other blocks see the call that runs.
    hooks.insert(0, change)
    try:
        yield
    finally:
        hooks.remove(change)


def explain() -> AbstractContextManager[list[str]]:
    """Gives a list, with a line for each choice of kernel: the first call that got it, and why.

    The delta rule and sparse products get lines too, and so does a call that `install` leaves to PyTorch.

    >>> x = torch.ones(1, 8, 128, 64)
    >>> with flashcore.explain() as lines:
    ...     out = flashcore.scaled_dot_product_attention(x, x, x)
    >>> len(lines)
    1
    """
    return _explaining_after(Preparation())


def warm_up() -> AbstractContextManager[list[str]]:
    """As `explain`. Each call first compiles the kernels for its sizes and for smaller ones, on all cores."""
    return _explaining_after(Preparation(warms_up=True))


def tune(seconds: float = 1.0) -> AbstractContextManager[list[str]]:
    """As `explain`. A call whose class of shapes has no tuning first searches for about `seconds`, and saves it."""
    if not 0 <= seconds < math.inf:
        raise ValueError(f"seconds: expected a finite time that is not negative, got {seconds}")
    return _explaining_after(Preparation(tuning_seconds=seconds))


@contextmanager
def _explaining_after(preparation: Preparation) -> Iterator[list[str]]:
    lines: list[str] = []
    explanations = set()

    def listen(operands: str, explanation: str) -> None:
        if explanation not in explanations:
            explanations.add(explanation)
            lines.append(f"{operands}: {explanation}")

    def watch(call: Call) -> Call:
        if preparation.warms_up:
            _native.warm_up(get_num_threads(), call)
        if preparation.tuning_seconds is not None:
            _native.tune(get_num_threads(), call, preparation.tuning_seconds)
        listen(_operands(call.q, call.k), _native.explain(get_num_threads(), call))
        return call

    hooks.append(watch)
    listeners.append(listen)
    preparations.append(preparation)
    try:
        yield lines
    finally:
        hooks.remove(watch)
        listeners.remove(listen)
        preparations.remove(preparation)


def tell(operands: str, explanation: str) -> None:
    """Gives a line to each open block that has not had this explanation."""
    for listen in listeners:
        listen(operands, explanation)


def _operands(q: Tensor, k: Tensor) -> str:
    q_shape, k_shape = ("nested" if tensor.is_nested else list(tensor.shape) for tensor in (q, k))
    return f"q {q_shape}, k {k_shape}"


def explain_fallback(q: Tensor, k: Tensor, reason: str) -> None:
    if listeners:
        tell(_operands(q, k), f"left to PyTorch: {reason}")
