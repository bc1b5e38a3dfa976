"""Keeps `torch.compile` right while the switch goes on and off. None of this imports the compiler."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.compiler.config

from .. import _native


@contextmanager
def apart_from_stock_graphs() -> Iterator[None]:
    """The compiler's caches know a graph by its calls of PyTorch's function, which are the same in both states."""
    config: Any = torch.compiler.config
    # An assignment would hold for this thread alone.
    entry = config._config["cache_key_tag"]
    before = entry.env_value_force
    entry.env_value_force = f"{config.cache_key_tag}+flashcore-{_native.VERSION}"
    forget_compiled_code()
    try:
        yield
    finally:
        entry.env_value_force = before
        forget_compiled_code()


def forget_compiled_code() -> None:
    """Each function is compiled again when it is next called, or loaded from the cache on disk."""
    if dynamo := sys.modules.get("torch._dynamo"):
        dynamo.reset_code_caches()


def never_compile(kernel: Callable[..., Any]) -> None:
    """After a graph break, Dynamo would take a kernel for one more function of the user's."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(kernel.__code__, frames._FrameExecStrategy(skip, skip))
