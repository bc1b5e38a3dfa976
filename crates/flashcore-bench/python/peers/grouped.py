"""The peers of grouped products. `case` has the fields of `Grouped` in `src/operations/grouped.rs`."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from peer import OURS, Call, Peers, Tensors, Way, installed
from torch import Tensor

Case = dict[str, Any]


def factors(case: Case, tensors: Tensors) -> tuple[Tensor, Tensor]:
    if case["gradient"]:
        return tensors["a"].T, tensors["b"]
    return tensors["a"], tensors["b"] if case["across"] else tensors["b"].mT


def unfused(case: Case, tensors: Tensors, multiply: Callable[[Tensor, Tensor], Tensor]) -> Call:
    a, b = factors(case, tensors)

    def gated() -> Tensor:
        gates, partners = multiply(a.index_select(0, tensors["gather"]), b).chunk(2, dim=1)
        return torch.nn.functional.silu(gates) * partners

    return Call(gated if case["fused"] else functools.partial(multiply, a, b))


def grouped_mm(case: Case, tensors: Tensors) -> Call:
    return unfused(case, tensors, functools.partial(torch.nn.functional.grouped_mm, offs=tensors["offsets"]))


def loop(case: Case, tensors: Tensors) -> Call:
    """It is spared the reading of the offsets and the joining of the results, which a model's loop is not."""
    groups = [(expert, slice(*ends)) for expert, ends in enumerate(itertools.pairwise([0, *case["ends"]]))]
    shape = (case["experts"], case["n"], case["k"]) if case["gradient"] else (case["tokens"], case["n"])
    out = tensors["a"].new_empty(shape)

    def multiply(a: Tensor, b: Tensor) -> Tensor:
        for expert, tokens in groups:
            if case["gradient"]:
                torch.mm(a[:, tokens], b[tokens], out=out[expert])
            elif tokens.start < tokens.stop:
                torch.mm(a[tokens], b[expert], out=out[tokens])
        return out

    return unfused(case, tensors, multiply)


def ours(case: Case, tensors: Tensors) -> Call:
    fused = {"gather": tensors["gather"], "activation": "silu", "gated": True} if case["fused"] else {}
    multiply = installed("flashcore").grouped_mm
    return Call(functools.partial(multiply, *factors(case, tensors), offs=tensors["offsets"], **fused))


def peers(case: Case, on_gpu: bool) -> Peers:
    makers = {OURS: ours, "PyTorch grouped_mm": grouped_mm, "PyTorch loop": loop}
    return {name: [Way(functools.partial(make, case), cpu_types=())] for name, make in makers.items()}
