"""The peers of grouped products. `case` has the fields of `Grouped` in `src/operations/grouped.rs`."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import ggml
import torch
from peer import OURS, Call, Peers, Tensors, Way, installed, require
from torch import Tensor

Case = dict[str, Any]
E2M1_MAGNITUDES = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0]
# The rows and columns of a stored matrix that share a scale.
SCALE_BLOCKS = {"fp8": (128, 128), "mxfp4": (1, 32), "nvfp4": (1, 16)}


def nibbles(pairs: Tensor) -> Tensor:
    return torch.stack((pairs & 15, pairs >> 4), -1).flatten(-2)


def widened(case: Case, tensors: Tensors) -> Tensor:
    """The weights in the tokens' type, as a framework holds them that cannot read their format."""
    if not case["quantized"]:
        return tensors["b"]
    height, width = SCALE_BLOCKS[case["quantized"]]
    table = torch.tensor(E2M1_MAGNITUDES + [-x for x in E2M1_MAGNITUDES], device=tensors["b"].device)
    matrices = []
    for expert, (codes, stored_scales) in enumerate(zip(tensors["b"], tensors["scales"], strict=True)):
        values = codes.float() if case["quantized"] == "fp8" else table[nibbles(codes).int()]
        scales = (stored_scales.float() - 127).exp2() if case["quantized"] == "mxfp4" else stored_scales.float()
        if "global_scale" in tensors:
            scales = scales * tensors["global_scale"][expert]
        spread = scales.repeat_interleave(height, 0).repeat_interleave(width, 1)
        matrices.append((values * spread[: len(values), : values.shape[1]]).to(tensors["a"].dtype))
    return torch.stack(matrices)


def factors(case: Case, tensors: Tensors) -> tuple[Tensor, Tensor]:
    if case["gradient"]:
        return tensors["a"].T, tensors["b"]
    weights = widened(case, tensors)
    return tensors["a"], weights if case["across"] else weights.mT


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


def packed(case: Case, tensors: Tensors) -> tuple[Tensor, dict[str, Any]]:
    """The quantized `mat_b`, and its options. Bytes arrive as integers, which the caller leaves uncopied."""
    codes, scales = tensors["b"].clone(), tensors["scales"].clone()
    block = SCALE_BLOCKS[case["quantized"]]
    if case["quantized"] != "fp8":
        require(not case["across"], "from Python, 4-bit weights lie across k only in a backward pass")
        codes = codes.view(torch.float4_e2m1fn_x2)
    if case["quantized"] == "mxfp4":
        scales = scales.view(torch.float8_e8m0fnu)
    if not case["across"]:
        codes, scales, block = codes.mT, scales.mT, (block[1], block[0])
    scale_b = [scales, tensors["global_scale"]] if "global_scale" in tensors else scales
    return codes, {"scale_b": scale_b, "scale_block": block}


def ours(case: Case, tensors: Tensors) -> Call:
    options = {"gather": tensors["gather"], "activation": "silu", "gated": True} if case["fused"] else {}
    if case["quantized"]:
        a = tensors["a"]
        b, scales = packed(case, tensors)
        options |= scales
    else:
        a, b = factors(case, tensors)
    return Call(functools.partial(installed("flashcore").grouped_mm, a, b, offs=tensors["offsets"], **options))


def mul_mat_id(case: Case, is_repacked: bool, tensors: Tensors) -> Call:
    """ggml takes f32 tokens, and rounds them to 8 bits."""
    experts, tokens, n, k = (case[name] for name in ("experts", "tokens", "n", "k"))
    require(not case["across"] and k % 32 == 0, "it needs whole blocks along k")
    buffer_type = ggml.repacking_buffer_type() if is_repacked else None
    require(not is_repacked or (buffer_type and n % 8 == 0), "it cannot repack these weights")
    # A block is its scale, and then 16 bytes in which value i shares one with value i + 16.
    codes = nibbles(tensors["b"]).view(experts, n, -1, 2, 16)
    blocks = torch.cat((tensors["scales"].unsqueeze(-1), codes[..., 0, :] | codes[..., 1, :] << 4), -1)
    routes = torch.repeat_interleave(torch.tensor([0, *case["ends"]]).diff()).int()

    graph = ggml.Graph()
    weights = graph.tensor(blocks, ggml.MXFP4, (experts, n, k), buffer_type)
    # Its tokens need no gather, since it sorts them by expert itself.
    rows = tensors["a"].index_select(0, tensors["gather"]) if case["fused"] else tensors["a"]
    inputs = (graph.tensor(rows.float().view(tokens, 1, k)), graph.tensor(routes.view(tokens, 1), ggml.I32))
    result = graph.apply("mul_mat_id", weights, *inputs)
    return graph.computing(graph.apply("swiglu", result) if case["fused"] else result)


def peers(case: Case, on_gpu: bool) -> Peers:
    makers = {OURS: ours, "PyTorch grouped_mm": grouped_mm, "PyTorch loop": loop}
    found = {name: [Way(functools.partial(make, case), cpu_types=())] for name, make in makers.items()}
    if case["quantized"] == "mxfp4" and not on_gpu:
        ways = {"repacked": True, "as stored": False}
        found["ggml"] = [
            Way(functools.partial(mul_mat_id, case, flag), detail, cpu_types=()) for detail, flag in ways.items()
        ]
    return found
