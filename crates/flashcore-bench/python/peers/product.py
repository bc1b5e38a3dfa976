"""The peers of block-sparse products. `case` has the fields of `Product` in `src/operations/product.rs`."""

import functools
import math
from typing import Any

import openvino_product
import torch
from peer import OURS, Call, Peers, Tensors, Way, installed, require
from torch import Tensor

Case = dict[str, Any]
MAX_DENSE_ELEMENTS = 1 << 28
LARGEST_BLOCK = 128
# Triton multiplies no smaller blocks.
SMALLEST_TRITON_BLOCK = 16
# PyTorch ships tuned settings for its Triton kernel only for the A100 and for a few shapes. Elsewhere it uses one stage
# and a tile no wider than a block. These tile widths, warps and stages span what its table holds.
TRITON_SETTINGS = [(128, 4, 3), (128, 8, 3), (256, 8, 3), (256, 4, 4), (128, 1, 4)]
# SciPy's blocks pay only against fewer columns than this.
SCIPY_BLOCK_COLUMNS = 8


def shape_of(case: Case, matrix: int) -> tuple[int, int]:
    return (case["k"], case["n"]) if matrix == 1 else (case["m"], case["k"])


def block_places(tensors: Tensors, matrix: int) -> tuple[Tensor, Tensor]:
    rows = torch.repeat_interleave(tensors[f"crow_indices{matrix}"].long().diff())
    return rows, tensors[f"col_indices{matrix}"].long()


def values_of(case: Case, tensors: Tensors, matrix: int = 0) -> Tensor:
    """No peer reads E4M3 blocks, so each gets them widened to the dense factor's type."""
    values = tensors[f"values{matrix}"]
    if not case["fp8"]:
        return values
    dense = tensors["a" if case["form"] == "linear" else "b"]
    return (values.float() * tensors["scales"].view(-1, 1, 1)).to(dense.dtype)


def densified(case: Case, tensors: Tensors, matrix: int = 0) -> Tensor:
    rows, columns = shape_of(case, matrix)
    require(rows * columns <= MAX_DENSE_ELEMENTS, "the matrix is too large to make dense")
    values = values_of(case, tensors, matrix)
    _, height, width = values.shape
    grid = values.new_zeros(math.ceil(rows / height), math.ceil(columns / width), height, width)
    grid[block_places(tensors, matrix)] = values
    return grid.transpose(1, 2).flatten(2).flatten(0, 1)[:rows, :columns].contiguous()


def square_side(case: Case) -> int:
    """That of the largest square blocks that tile both the matrix and its own blocks."""
    return math.gcd(*shape_of(case, 0), *case["block"], LARGEST_BLOCK)


def square_blocks(case: Case, tensors: Tensors) -> Tensor:
    if case["block"] == [1, 1]:
        parts = (tensors["crow_indices0"], tensors["col_indices0"], values_of(case, tensors).flatten())
        return torch.sparse_csr_tensor(*parts, shape_of(case, 0))
    side = square_side(case)
    dense = densified(case, tensors)
    return dense.to_sparse_bsr((side, side)) if side > 1 else dense.to_sparse_csr()


def sampled_product(case: Case, tensors: Tensors) -> Call:
    height, width = case["block"]

    def stored_blocks(result: Tensor) -> Tensor:
        padded = torch.nn.functional.pad(result, (0, -case["n"] % width, 0, -case["m"] % height))
        grid = padded.unflatten(1, (-1, width)).unflatten(0, (-1, height)).transpose(1, 2)
        return grid[block_places(tensors, 0)]

    return Call(functools.partial(torch.mm, tensors["a"], tensors["b"]), stored_blocks)


def dense_product(case: Case, tensors: Tensors) -> Call:
    if case["form"] == "sampled":
        return sampled_product(case, tensors)
    if case["form"] == "linear":
        return Call(functools.partial(torch.nn.functional.linear, tensors["a"], densified(case, tensors)))
    right = densified(case, tensors, 1) if case["form"] == "spgemm" else tensors["b"]
    return Call(functools.partial(torch.mm, densified(case, tensors), right))


def bsr_product(case: Case, tensors: Tensors) -> Call:
    require(case["form"] in ("spmm", "linear"), "it has no such block-sparse product")
    if case["form"] == "linear":
        return Call(functools.partial(torch.nn.functional.linear, tensors["a"], square_blocks(case, tensors)))
    return Call(functools.partial(torch.mm, square_blocks(case, tensors), tensors["b"]))


def vector_product(case: Case, tensors: Tensors) -> Call:
    require(case["form"] == "spmm" and case["n"] == 1, "the dense factor is no vector")
    return Call(functools.partial(torch.mv, square_blocks(case, tensors), tensors["b"].flatten()))


def openvino_layer(case: Case, tensors: Tensors) -> Call:
    require(case["form"] in ("spmm", "linear"), "it is raced in products with one sparse factor alone")
    if case["form"] == "linear":
        return openvino_product.linear(tensors["a"], densified(case, tensors))
    # It is fastest with the matrix as its weights, so it is given the transposed product.
    call = openvino_product.linear(tensors["b"].T, densified(case, tensors))
    return Call(call.run, lambda result: call.finish(result).T)


def triton_product(case: Case, settings: dict[str, int], tensors: Tensors) -> Call:
    """The kernel behind `bsr_product` on a GPU. Its output stays in 16 bits: for f32 it would sum in f64."""
    multiply = installed("torch.sparse._triton_ops").bsr_dense_addmm
    is_linear = case["form"] == "linear"
    dense = tensors["a"].T if is_linear else tensors["b"]
    out = dense.new_empty(case["m"], case["n"])
    run = functools.partial(multiply, out, square_blocks(case, tensors), dense, beta=0, out=out, meta=settings)
    return Call(run, torch.t) if is_linear else Call(run)


def triton_ways(case: Case) -> list[Way]:
    side = square_side(case)
    if case["form"] not in ("spmm", "linear") or side < SMALLEST_TRITON_BLOCK:
        return []
    ways = []
    for width, warps, stages in TRITON_SETTINGS:
        # Too many sums for each thread would spill, and take long to compile.
        sums_per_thread = side * width // (32 * warps)
        if case["n"] % width == 0 and sums_per_thread <= 128:
            settings = {"SPLIT_N": case["n"] // width, "GROUP_SIZE_ROW": 4, "num_warps": warps, "num_stages": stages}
            detail = f"{side}x{width} tiles, {warps} warps, {stages} stages"
            ways.append(Way(functools.partial(triton_product, case, settings), detail))
    return ways


def scipy_product(case: Case, tensors: Tensors) -> Call:
    require(not tensors["values0"].is_cuda, "it runs on the CPU alone")
    require(case["form"] == "spmm", "it is raced in sparse by dense alone")
    sparse = installed("scipy.sparse")
    matrix = square_blocks(case, tensors)
    parts = (matrix.values().numpy(), matrix.col_indices().numpy(), matrix.crow_indices().numpy())
    a = (sparse.bsr_array if matrix.layout == torch.sparse_bsr else sparse.csr_array)(parts, matrix.shape)
    if case["n"] >= SCIPY_BLOCK_COLUMNS:
        a = a.tocsr()
    return Call(functools.partial(a.__matmul__, tensors["b"].numpy()), torch.from_numpy)


def ours(case: Case, tensors: Tensors) -> Call:
    require(case["form"] in ("spmm", "linear"), "it is raced in products with one sparse factor alone")
    require(not case["fp8"], "PyTorch's sparse tensors have no scales")
    shape = shape_of(case, 0)
    is_tiled = all(extent % side == 0 for extent, side in zip(shape, case["block"], strict=True))
    require(is_tiled, "PyTorch's sparse tensors need blocks that tile the matrix")
    matrix = torch.sparse_bsr_tensor(tensors["crow_indices0"], tensors["col_indices0"], tensors["values0"], shape)
    if case["form"] == "linear":
        return Call(functools.partial(installed("flashcore").BlockSparseLinear(matrix), tensors["a"]))
    return Call(functools.partial(installed("flashcore").bsr_matmul, matrix, tensors["b"]))


def peers(case: Case, on_gpu: bool) -> Peers:
    any_type = () if case["same_type"] else None
    only_f32 = () if case["same_type"] else (torch.float32,)
    bsr_ways = [Way(functools.partial(make, case), cpu_types=only_f32) for make in (bsr_product, vector_product)]
    found = {
        OURS: [Way(functools.partial(ours, case), cpu_types=())],
        "PyTorch dense": [Way(functools.partial(dense_product, case), cpu_types=any_type, may_narrow=True)],
        "PyTorch BSR": bsr_ways + (triton_ways(case) if on_gpu else []),
        "SciPy": [Way(functools.partial(scipy_product, case), cpu_types=only_f32)],
    }
    if not on_gpu:
        found["OpenVINO dense"] = [Way(functools.partial(openvino_layer, case), cpu_types=any_type)]
    return found
