"""The cells of a mixture of experts: the grouped product, and the routing around it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import flashcore
import torch
from cells import Contender, Draw, Family, Race, on_same_inputs
from flashcore._permute import permute, unpermute
from torch import Tensor
from torch.nn import functional

E2M1_MAGNITUDES = torch.tensor([0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0])
FP8_BLOCK = 128
MXFP4_BLOCK = 32

Product = Callable[[Tensor, Tensor], Tensor]


def draw_groups(draw: Draw, multiple: int = 1) -> tuple[Tensor, int, int]:
    """Each expert's count of tokens, and the weights' `k` and `n`."""
    experts = draw.size("e", range(1, 9), range(3, 33), (8, 16))
    tokens = draw.size("t", range(1, 17), range(1, 300), (4, 64, 512))
    k, n = (draw.size(name, (16, 32, 64), range(30, 400), (512, 1024)) for name in "kn")
    routes = (torch.rand(tokens) ** (3 if draw.flag("skewed") else 1) * experts).long().clamp(max=experts - 1)
    return routes.bincount(minlength=experts), -(-k // multiple) * multiple, -(-n // multiple) * multiple


def stock_products(counts: Tensor) -> dict[str, Product]:
    """The loop knows the counts beforehand, and skips empty groups."""
    listed = counts.tolist()

    def loop(a: Tensor, b: Tensor) -> Tensor:
        return torch.cat([rows @ weight for rows, weight in zip(a.split(listed), b.unbind(), strict=True) if len(rows)])

    return {"loop": loop, "grouped_mm": partial(functional.grouped_mm, offs=counts.cumsum(0).int())}


def grouped(draw: Draw) -> Race:
    counts, k, n = draw_groups(draw, multiple=2)
    tokens = int(counts.sum())
    if draw.flag("across"):
        b = draw.normal(len(counts), k, n, scale=k**-0.5)
    else:
        b = draw.normal(len(counts), n, k, scale=k**-0.5).mT
    inputs = [draw.normal(tokens, k), b]
    ours = partial(flashcore.grouped_mm, offs=counts.cumsum(0).int())
    if not draw.flag("fused"):
        return on_same_inputs(inputs, ours, stock_products(counts))
    gather = torch.randint(tokens, (tokens,), dtype=torch.int32)

    def gated(product: Product, a: Tensor, b: Tensor) -> Tensor:
        gates, partners = product(a.index_select(0, gather), b).chunk(2, 1)
        return functional.silu(gates) * partners

    peers: dict[str, Any] = {name: partial(gated, product) for name, product in stock_products(counts).items()}
    return on_same_inputs(inputs, partial(ours, gather=gather, activation="silu", gated=True), peers)


def batched(draw: Draw) -> Race:
    counts, k, n = draw_groups(draw)
    rows = -(-int(counts.sum()) // len(counts))
    inputs = [draw.normal(len(counts), rows, k), draw.normal(len(counts), k, n, scale=k**-0.5)]
    return on_same_inputs(inputs, flashcore.grouped_mm, {"bmm": torch.bmm})


def quantized(draw: Draw) -> Race:
    """Peers get the weights already widened."""
    counts, k, n = draw_groups(draw, multiple=MXFP4_BLOCK)
    experts = len(counts)
    # All experts have the same weights, each in memory of its own.
    if draw.choice("format", ("fp8", "mxfp4")) == "fp8":
        block = (FP8_BLOCK, FP8_BLOCK)
        codes = draw.normal(n, k, dtype=torch.float8_e4m3fn)
        scales = (0.5 + torch.rand(-(-n // FP8_BLOCK), -(-k // FP8_BLOCK))) * k**-0.5
        values = codes.float()
    else:
        block = (MXFP4_BLOCK, 1)
        pairs = torch.randint(256, (n, k // 2), dtype=torch.uint8)
        codes = pairs.view(torch.float4_e2m1fn_x2)
        scales = torch.randint(-7, -4, (n, k // MXFP4_BLOCK)).exp2().to(torch.float8_e8m0fnu)
        nibbles = torch.stack((pairs & 15, pairs >> 4), -1).flatten(1)
        values = torch.cat((E2M1_MAGNITUDES, -E2M1_MAGNITUDES))[nibbles.int()]
    spread = scales.float().repeat_interleave(block[1], 0).repeat_interleave(block[0], 1)[:n, :k]

    def stacked(x: Tensor) -> Tensor:
        return x.view(torch.uint8).repeat(experts, 1, 1).view(x.dtype).mT

    inputs = [draw.normal(int(counts.sum()), k)]
    options = {"offs": counts.cumsum(0).int(), "scale_b": stacked(scales), "scale_block": block}
    wide = stacked((values * spread).to(draw.dtype))
    peers = {name: Contender(lambda a, way=way: way(a, wide), inputs) for name, way in stock_products(counts).items()}
    return Race(Contender(partial(flashcore.grouped_mm, mat_b=stacked(codes), **options), inputs), peers)


def draw_choices(draw: Draw) -> tuple[Tensor, int]:
    experts = draw.size("e", (4, 8), range(6, 70), (8, 128))
    top_k = draw.size("top_k", (1, 2), range(1, 7), (2, 8))
    tokens = draw.size("t", range(1, 9), range(9, 500), (1024, 2048))
    return torch.rand(tokens, experts).topk(top_k).indices, experts


def sorting(draw: Draw) -> Race:
    """The first step of the experts that `register_with_transformers` gives a model."""
    choices, experts = draw_choices(draw)

    def stock() -> tuple[Tensor, Tensor, Tensor]:
        order = choices.flatten().argsort(stable=True)
        places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order)))
        return choices.flatten().bincount(minlength=experts).cumsum(0), order // choices.shape[1], places

    return Race(Contender(partial(permute, choices, experts)), {"argsort": Contender(stock)})


def summing(draw: Draw) -> Race:
    """Their last step."""
    choices, experts = draw_choices(draw)
    places = permute(choices, experts)[2]
    width = draw.size("width", (16, 64), range(50, 1000), (512, 1024))
    inputs = [draw.normal(choices.numel(), width), draw.normal(*choices.shape)]
    bags = places.view(choices.shape)

    def rows_of(results: Tensor) -> Tensor:
        return results.index_select(0, places).view(*choices.shape, width)

    peers: dict[str, Any] = {
        "sum": lambda results, weights: (rows_of(results) * weights[..., None]).sum(1),
        "bmm": lambda results, weights: (weights[:, None] @ rows_of(results))[:, 0],
        "embedding_bag": lambda x, weights: functional.embedding_bag(bags, x, mode="sum", per_sample_weights=weights),
    }
    return on_same_inputs(inputs, lambda results, weights: unpermute(results, places, weights, draw.dtype), peers)


FAMILIES = [
    Family("grouped_mm", grouped, ["grouped_mm"]),
    Family("grouped_mm-batched", batched, ["grouped_mm"]),
    Family("grouped_mm-quantized", quantized, ["grouped_mm"]),
    Family("moe-permute", sorting, trains=False, types=["f32"]),
    Family("moe-unpermute", summing),
]
