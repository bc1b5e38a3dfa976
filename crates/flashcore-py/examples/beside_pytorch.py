"""Checks the package against PyTorch on the best device, and on a GPU times eager calls of both on the latency grid."""

import functools
import itertools
import statistics
import time
from collections.abc import Callable

import flashcore
import torch
from torch.nn.functional import scaled_dot_product_attention as stock_attention

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TRIALS = 300


def normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device=DEVICE).half()


def expect(name: str, got: torch.Tensor | None, wanted: torch.Tensor) -> None:
    assert got is not None
    torch.testing.assert_close(got.float(), wanted, rtol=2e-3, atol=2e-3)
    print(f"{name} agrees on {DEVICE}")


def check_attention() -> None:
    q, k, v = normal(2, 8, 300, 64), normal(2, 2, 300, 64), normal(2, 2, 300, 64)
    wanted = stock_attention(q.float(), k.float(), v.float(), is_causal=True, enable_gqa=True)
    attend = functools.partial(flashcore.scaled_dot_product_attention, q, k, v, is_causal=True, enable_gqa=True)
    expect("causal attention", attend(), wanted)

    k_pages, v_pages = (x.transpose(1, 2).reshape(30, 20, 2, 64) for x in (k, v))
    table = torch.arange(30, dtype=torch.int32, device=DEVICE).view(2, 15)
    last = q[:, :, -1:].transpose(1, 2)
    decoded = flashcore.flash_attn_with_kvcache(last, k_pages, v_pages, cache_seqlens=300, block_table=table)
    expect("paged decode", decoded, wanted[:, :, -1:].transpose(1, 2))

    if DEVICE == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            replayed = attend()
        graph.replay()
        expect("a replayed graph", replayed, wanted)


def check_layer() -> None:
    layer = flashcore.BlockSparseLinear.from_dense(normal(512, 256) / 16, None, block=(64, 64), density=0.25)
    x, weight, upstream = normal(100, 256).requires_grad_(), layer.to_dense().detach().float(), normal(100, 512)
    y = layer(x)
    y.backward(upstream)
    expect("a block-sparse layer", y.detach(), x.detach().float() @ weight.T)
    expect("its input's gradient", x.grad, upstream.float() @ weight)


def microseconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e6


def race() -> None:
    print("one eager call, median µs: S, B, FlashCore, PyTorch, ratio")
    for length, batch in itertools.product((128, 256, 512), (8, 16, 32)):
        q, k, v = (normal(batch, 8, length, 64) for _ in range(3))
        calls = [functools.partial(f, q, k, v) for f in (flashcore.scaled_dot_product_attention, stock_attention)]
        trials = [[microseconds(call) for call in calls] for _ in range(TRIALS)]
        ours, theirs = (statistics.median(times) for times in zip(*trials, strict=True))
        print(f"{length:4}{batch:4}{ours:8.1f}{theirs:8.1f}{theirs / ours:6.2f}")


if __name__ == "__main__":
    torch.manual_seed(0)
    check_attention()
    check_layer()
    if DEVICE == "cuda":
        race()
