"""What a peer is. Each operation's module has a function `peers(settings, on_gpu)` that returns its own, by name."""

import contextlib
import importlib
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

Tensors = dict[str, Tensor]
OURS = "FlashCore from Python"


class Unavailable(Exception):
    """A peer does not serve a case, or is not installed."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Unavailable(reason)


def installed(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise Unavailable(f"{error.name} is not installed") from error


def unchanged(result: Tensor) -> Tensor:
    return result


@dataclass
class Call:
    """One call on one copy of the inputs, with all its set-up done."""

    run: Callable[[], Any]
    # Turns what `run` returns into FlashCore's layout. It is not timed.
    finish: Callable[[Any], Tensor] = unchanged
    # Autograd queues a backward pass on the stream of its forward pass, which a capture does not hold.
    can_be_captured: bool = True


@dataclass
class Way:
    """One setting of a peer. The fastest of its ways is raced."""

    make: Callable[[Tensors], Call]
    detail: str = ""
    # The types that it may be given on a CPU. None is the case's own, or f32 for f16; () is only the case's own.
    cpu_types: tuple[torch.dtype, ...] | None = None
    # Whether it may also have bf16 in place of f16, which few CPUs multiply.
    may_narrow: bool = False
    # Whether it is tried in f16 even on a CPU where PyTorch's f16 products are slow.
    has_own_f16: bool = False
    # What must be in force while it runs.
    context: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext


Peers = dict[str, list[Way]]
