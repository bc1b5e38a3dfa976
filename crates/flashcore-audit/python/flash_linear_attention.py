"""Compiles Flash Linear Attention's Triton kernels for an H100, with no GPU, for the audit's delta-rule cases.

Its arguments are the folder that pip installed it into, and one for the results. Each line of `kernels.txt` has a
case, a kernel, its threads and its shared memory, and `N.cubin` is the kernel of line N. Each line of `traffic.txt`
has a case, its small counterpart, and that one's launches and bytes.

A launch's bytes are those of its tensors, each once. PyTorch's own operations between the kernels count as launches
too. Neither figure depends on the configuration that the autotuner would pick on a GPU. The machine code does.
"""

import os
import site
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.backends.compiler import GPUTarget
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction

# Each with its small counterpart, as in `src/cases/delta.rs`.
CASES = {
    "delta:b=64,t=1,h=16,hv=32,d=128,bf16": "delta:b=2,t=1,h=1,hv=2,d=128,bf16",
    "delta:t=8192,h=16,hv=32,d=128,bf16": "delta:t=512,h=1,hv=2,d=128,bf16",
    "delta:t=8192,h=32,d=128,bf16,kda": "delta:t=512,h=1,d=128,bf16,kda",
    "delta:t=8192,h=16,hv=32,d=128,bf16,backward": "delta:t=512,h=1,hv=2,d=128,bf16,backward",
    "delta:t=8192,h=32,d=128,bf16,kda,backward": "delta:t=512,h=1,d=128,bf16,kda,backward",
}
SHARED_BYTES, MULTIPROCESSORS = 232448, 132


@dataclass
class Trace:
    """What a call would launch."""

    compiles: bool
    is_recording: bool = True
    launches: int = 0
    bytes: int = 0
    kernels: dict[str, Any] = field(default_factory=dict)

    def add(self, arguments: Any) -> None:
        tensors = {id(leaf): leaf for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor)}
        if self.is_recording:
            self.launches += 1
            self.bytes += sum(tensor.nbytes for tensor in tensors.values())


class Operations(TorchDispatchMode):  # type: ignore[misc]
    """Adds those of PyTorch's operations to a trace that would launch a kernel."""

    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self.trace = trace

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        name = function.name()
        if not function.is_view and "empty" not in name and "_unsafe_view" not in name:
            # An operation that only makes a tensor like another does not read that one.
            self.trace.add(result if "_like" in name or "new_" in name else (args, result))
        return result


def pretend_h100(stack: ExitStack) -> None:
    """Answers what Triton and the package ask about the GPU."""
    sizes = {"max_shared_mem": SHARED_BYTES, "multiprocessor_count": MULTIPROCESSORS}
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_benchmarker=lambda: None,
        utils=SimpleNamespace(get_device_properties=lambda device: sizes),
    )
    triton.runtime.driver.set_active(driver)
    properties = SimpleNamespace(
        multi_processor_count=MULTIPROCESSORS,
        shared_memory_per_block=SHARED_BYTES,
        shared_memory_per_block_optin=SHARED_BYTES,
    )
    answers = {
        "get_device_name": "NVIDIA H100",
        "get_device_capability": (9, 0),
        "get_device_properties": properties,
        "device_count": 1,
    }
    for name, answer in answers.items():
        stack.enter_context(mock.patch(f"torch.cuda.{name}", return_value=answer))

    def distance_from_usual(_: Any, *args: Any, config: Any, **kwargs: Any) -> list[int]:
        """In place of a time: four warps, two stages and blocks of 64, or the nearest on offer."""
        blocks = sum(abs(size - 64) for size in config.kwargs.values() if isinstance(size, int))
        return [abs(config.num_warps - 4), abs(config.num_stages - 2), blocks]

    stack.enter_context(mock.patch.object(Autotuner, "_bench", distance_from_usual))


@contextmanager
def traced(trace: Trace) -> Iterator[None]:
    run = JITFunction.run

    def note(function: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
        trace.add((args, kwargs))
        if trace.compiles and trace.is_recording:
            kernel = run(function, *args, grid=grid, warmup=True, **kwargs)
            trace.kernels[kernel.name] = kernel

    with mock.patch.object(JITFunction, "run", note), Operations(trace):
        yield


def trace_case(case: str, compiles: bool) -> Trace:
    """Its tensors have no memory, and nothing is launched."""
    from fla.ops import gated_delta_rule, kda

    words = case.partition(":")[2].split(",")
    sizes = {"b": 1} | {word.split("=")[0]: int(word.split("=")[1]) for word in words if "=" in word}
    batch, tokens, key_heads, depth = (sizes[axis] for axis in "bthd")
    heads = sizes.get("hv", key_heads)
    is_backward = "backward" in words

    def empty(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device="meta", requires_grad=is_backward)

    q, k = empty(batch, tokens, key_heads, depth), empty(batch, tokens, key_heads, depth)
    v, beta = empty(batch, tokens, heads, depth), empty(batch, tokens, heads)
    g = empty(batch, tokens, heads, *[depth] * ("kda" in words), dtype=torch.float32)
    state = empty(batch, heads, depth, depth, dtype=torch.float32)
    function: Callable[..., Any]
    if "kda" in words:
        function = kda.chunk_kda if tokens > 1 else kda.fused_recurrent_kda
    elif tokens > 1:
        function = gated_delta_rule.chunk_gated_delta_rule
    else:
        function = gated_delta_rule.fused_recurrent_gated_delta_rule

    trace = Trace(compiles, is_recording=not is_backward)
    with traced(trace):
        options = {"initial_state": state, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
        out, _ = function(q, k, v, g=g, beta=beta, **options)
        if is_backward:
            trace.is_recording = True
            torch.autograd.grad(out, [q, k, v, g, beta, state], torch.empty_like(out))
    return trace


def main() -> None:
    packages, results = map(Path, sys.argv[1:])
    site.addsitedir(str(packages))
    warnings.simplefilter("ignore")
    results.mkdir(parents=True, exist_ok=True)
    kernels: list[str] = []
    traffic = []
    with ExitStack() as stack:
        os.environ.setdefault("TRITON_CACHE_DIR", stack.enter_context(tempfile.TemporaryDirectory()))
        pretend_h100(stack)
        for case, small in CASES.items():
            counted = trace_case(small, compiles=False)
            traffic.append(f"{case} {small} {counted.launches} {counted.bytes}")
            for name, kernel in trace_case(case, compiles=True).kernels.items():
                (results / f"{len(kernels)}.cubin").write_bytes(kernel.asm["cubin"])
                kernels.append(f"{case} {name} {32 * kernel.metadata.num_warps} {kernel.metadata.shared}")
    (results / "kernels.txt").write_text("\n".join(kernels))
    (results / "traffic.txt").write_text("\n".join(traffic))


if __name__ == "__main__":
    main()
