"""Runs the CPU kernels on PyTorch's threads, which would otherwise spin on the cores that ours need."""

import ctypes
import os
import sys

from . import _native

_LIBRARY = {"win32": "torch_cpu.dll", "darwin": "libtorch_cpu.dylib"}.get(sys.platform, "libtorch_cpu.so")


def share_pytorchs_threads() -> None:
    """PyTorch must have been imported. Where its library has another name, FlashCore starts threads of its own."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_native.forget_threads)
    try:
        parallel_for = ctypes.CDLL(_LIBRARY).torch_parallel_for
    except (OSError, AttributeError):
        return
    if address := ctypes.cast(parallel_for, ctypes.c_void_p).value:
        _native.use_pytorchs_threads(address)
