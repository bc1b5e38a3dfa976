"""Times the host's side of warm calls on CUDA tensors, and counts what each one asks of the GPU.

On a GPU the times include the driver's launches. With PyTorch's CUDA tensors on the emulator, launches cost nothing,
and there the launches, PyTorch's own kernels and the waits are counted too. `--check` fails if a count has grown.
"""

import argparse
import contextlib
import ctypes
import os
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import flashcore
import torch
from torch import Tensor

# Few enough that a GPU's queue of launches never fills.
CALLS = 50
BATCHES = 200


class Case(NamedTuple):
    name: str
    call: Callable[[], object]
    target_microseconds: int | None
    most_launches: int
    most_aten_kernels: int = 0
    context: Callable[[], Any] = contextlib.nullcontext


def normal(*shape: int, grad: bool = False) -> Tensor:
    return torch.randn(shape).half().cuda().requires_grad_(grad)


def ints(*values: int) -> Tensor:
    return torch.tensor(values, dtype=torch.int32).cuda()


def attention_cases() -> Iterator[Case]:
    sdpa = flashcore.scaled_dot_product_attention
    x = normal(1, 8, 128, 64)
    leaves = [normal(1, 8, 128, 64, grad=True) for _ in "qkv"]
    yield Case("attention", lambda: sdpa(x, x, x), None, 1)
    yield Case("attention that records a gradient", lambda: sdpa(leaves[0], leaves[1], leaves[2]), 20, 1)
    yield Case(
        "forward and backward", lambda: torch.autograd.grad(sdpa(leaves[0], leaves[1], leaves[2]), leaves, x), 90, 4
    )
    yield Case("under autocast", lambda: sdpa(x, x, x), 12, 1, context=lambda: torch.autocast("cuda", torch.float16))
    yield Case('with torch.device("cuda")', lambda: sdpa(x, x, x), 12, 1, context=lambda: torch.device("cuda"))


def flex_cases() -> Iterator[Case]:
    x = normal(1, 8, 256, 64)
    slopes = torch.rand(8).cuda()

    def alibi(score: Any, b: Any, h: Any, i: Any, j: Any) -> Any:
        return score - slopes[h] * (i - j)

    def attend_with_new_mask() -> Callable[[], object]:
        mask = flashcore.create_block_mask(lambda b, h, i, j: j <= i, None, None, 256, 256, "cuda")
        return lambda: flashcore.flex_attention(x, x, x, alibi, mask)

    yield Case("flex_attention", attend_with_new_mask(), 20, 4)
    with torch.inference_mode():
        call = attend_with_new_mask()
    yield Case("flex_attention, with a mask from inference_mode", call, 20, 4, context=torch.inference_mode)


def serving_cases() -> Iterator[Case]:
    q, new, caches = normal(2, 1, 8, 64), normal(2, 1, 2, 64), [normal(2, 128, 2, 64) for _ in "kv"]
    angles, lengths = normal(128, 32), ints(15, 40)

    def decode() -> object:
        return flashcore.flash_attn_with_kvcache(
            q, caches[0], caches[1], new, new, angles, angles, lengths, causal=True
        )

    yield Case("flash_attn_with_kvcache, with append and rotary", decode, 15, 3)
    x, offsets = normal(200, 8, 64), ints(0, 70, 200)
    yield Case(
        "flash_attn_varlen_func", lambda: flashcore.flash_attn_varlen_func(x, x, x, offsets, offsets, 130, 130), 15, 2
    )


def product_cases() -> Iterator[Case]:
    from transformers import MixtralConfig
    from transformers.models.mixtral.modeling_mixtral import MixtralExperts

    name = flashcore.register_with_transformers()
    config = MixtralConfig(hidden_size=128, intermediate_size=128, num_attention_heads=2, experts_implementation=name)
    experts = MixtralExperts(config).half().cuda()
    tokens = normal(4, 128)
    weights, choices = torch.rand(4, config.num_local_experts).cuda().topk(2)
    yield Case("a Transformers MoE layer", lambda: experts(tokens, choices, weights), 30, 6, context=torch.no_grad)

    layer = flashcore.BlockSparseLinear.from_dense(normal(128, 128), block=(64, 64), density=0.5)
    x, upstream = normal(64, 128, grad=True), normal(64, 128)
    yield Case("a sparse layer's two passes", lambda: torch.autograd.grad(layer(x), (x, layer.values), upstream), 80, 3)


def microseconds(call: Callable[[], object]) -> float:
    """The best of many short batches, since other work on the machine only ever adds time."""
    best = float("inf")
    for _ in range(BATCHES):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(CALLS):
            call()
        best = min(best, time.perf_counter() - start)
    return best / CALLS * 1e6


def counts(trace: Any, call: Callable[[], object]) -> tuple[int, int, int]:
    """FlashCore's launches, PyTorch's kernels and copies, and the calls that wait or allocate from the driver."""
    trace.restype = ctypes.c_char_p
    trace(1)
    call()
    kinds = Counter(line.split()[0] for line in trace(0).decode().splitlines())
    return kinds["launch"], kinds["aten"] + kinds["copy"], kinds["sync"] + kinds["driver"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="only count, and fail on a count above its limit")
    check = parser.parse_args().check
    # The stand-in for the CUDA runtime has this function.
    trace = getattr(ctypes.CDLL(None), "standin_trace", None)
    if not torch.cuda.is_available() or (check and trace is None):
        sys.exit("it needs a GPU, or for --check PyTorch's CUDA tensors on the emulator")
    if trace is not None and not check and "idle" not in os.environ.get("FLASHCORE_EMULATOR_INJECT", ""):
        sys.exit("set FLASHCORE_EMULATOR_INJECT=idle, or the emulator's own time would be counted")

    print(f"{torch.cuda.get_device_name()}\n{'call':50}{'µs':>7}{'target':>7}{'launches':>9}{'ATen':>5}{'waits':>6}")
    too_many = []
    # No backward pass comes last: PyTorch aborts if Python exits while its autograd thread still frees tensors.
    for cases in (attention_cases, product_cases, flex_cases, serving_cases):
        for case in list(cases()):
            with case.context():
                case.call()
                found = None if trace is None else counts(trace, case.call)
                taken = "" if check else f"{microseconds(case.call):.1f}"
            counted = "" if found is None else f"{found[0]:9}{found[1]:5}{found[2]:6}"
            print(f"{case.name:50}{taken:>7}{case.target_microseconds or '':>7}{counted}", flush=True)
            limits = (case.most_launches, case.most_aten_kernels, 0)
            if found is not None and any(count > limit for count, limit in zip(found, limits, strict=True)):
                too_many.append(case.name)
    if check and too_many:
        sys.exit(f"a count is above its limit for: {', '.join(too_many)}")


if __name__ == "__main__":
    main()
