"""ggml's CPU back end, through ctypes. `cargo xtask bench` builds it, and names its folder in `FLASHCORE_GGML`."""

import ctypes
import functools
import os
import weakref
from ctypes import POINTER, c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import torch
from peer import Call, require
from torch import Tensor

# Of `enum ggml_type`.
F32, I32, MXFP4 = 0, 26, 39
KINDS = {torch.float32: F32, torch.float16: 1, torch.bfloat16: 30}
NO_TENSOR = c_void_p()
# Room for the descriptions of a few tensors and one graph.
CONTEXT_BYTES = 1 << 20
# The buffer in which ggml interleaves the rows of weights, as llama.cpp has it do when it loads a model.
REPACKING_BUFFER = b"CPU_REPACK"
# ggml otherwise prints a line for each tensor that it repacks.
SILENT_LOG = ctypes.CFUNCTYPE(None, c_int, c_char_p, c_void_p)(lambda level, text, data: None)


class InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


@functools.cache
def library() -> ctypes.CDLL:
    """Symbols of `libggml-base`, which it links, are found through it too."""
    files = list(Path(os.environ.get("FLASHCORE_GGML", os.devnull)).glob("libggml-cpu.*"))
    require(files, "ggml has not been built")
    loaded = ctypes.CDLL(str(files[0]))
    loaded.ggml_log_set(SILENT_LOG, None)
    return loaded


def call(name: str, *arguments: Any, returns: Any = c_void_p) -> Any:
    """Calls `ggml_NAME`. Pointers stay `c_void_p`, since ctypes would pass a Python int in 32 bits."""
    result = ctypes.CFUNCTYPE(returns, *map(type, arguments))((f"ggml_{name}", library()))(*arguments)
    return c_void_p(result) if returns is c_void_p else result


def repacking_buffer_type() -> c_void_p | None:
    registry = call("backend_cpu_reg")
    address = call("backend_reg_get_proc_address", registry, c_char_p(b"ggml_backend_dev_get_extra_bufts"))
    device = call("backend_reg_dev_get", registry, c_size_t(0))
    for item in ctypes.CFUNCTYPE(POINTER(c_void_p), c_void_p)(address.value)(device):
        if not item:
            break
        if call("backend_buft_name", c_void_p(item), returns=c_char_p) == REPACKING_BUFFER:
            return c_void_p(item)
    return None


class Graph:
    """The tensors of one computation. Their memory is freed with it."""

    def __init__(self) -> None:
        self.backend = self._own(call("backend_cpu_init"), "backend_free")
        call("backend_cpu_set_n_threads", self.backend, c_int(torch.get_num_threads()), returns=None)
        self.context = self._new_context()

    def _own(self, pointer: c_void_p, free: str) -> c_void_p:
        require(pointer.value, "ggml could not allocate its memory")
        weakref.finalize(self, call, free, pointer, returns=None)
        return pointer

    def _new_context(self) -> c_void_p:
        return self._own(call("init", InitParams(CONTEXT_BYTES, None, True)), "free")

    def _allocate(self, context: c_void_p, buffer_type: c_void_p | None = None) -> None:
        buffer = call("backend_alloc_ctx_tensors_from_buft", context, buffer_type or call("backend_cpu_buffer_type"))
        self._own(buffer, "backend_buffer_free")

    def tensor(
        self, data: Tensor, kind: int = F32, shape: tuple[int, ...] = (), buffer_type: c_void_p | None = None
    ) -> c_void_p:
        """A copy of `data`, whose bytes are values of `kind`. Shapes are in PyTorch's order, not ggml's."""
        lengths = tuple(reversed(shape or data.shape))
        context = self._new_context()
        tensor = call("new_tensor", context, c_int(kind), c_int(len(lengths)), (c_int64 * len(lengths))(*lengths))
        data = data.contiguous()
        require(call("nbytes", tensor, returns=c_size_t) == data.nbytes, "ggml stores this type otherwise")
        self._allocate(context, buffer_type)
        call("backend_tensor_set", tensor, c_void_p(data.data_ptr()), c_size_t(0), c_size_t(data.nbytes), returns=None)
        return tensor

    def apply(self, operator: str, *arguments: Any) -> c_void_p:
        """The node `ggml_OPERATOR(context, arguments...)`."""
        return call(operator, self.context, *arguments)

    def computing(self, result: c_void_p) -> Call:
        """A call that computes a contiguous f32 node, and returns a vector of its values in place."""
        graph = call("new_graph", self.context)
        call("build_forward_expand", graph, result, returns=None)
        self._allocate(self.context)
        compute = ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p)(("ggml_backend_graph_compute", library()))

        elements = c_float * call("nelements", result, returns=c_int64)
        values = torch.frombuffer(elements.from_address(call("get_data", result).value), dtype=torch.float32)

        # It keeps this object, and so the memory, alive.
        def run() -> Tensor:
            require(compute(self.backend, graph) == 0, "ggml failed to compute its graph")
            return values

        return Call(run)
