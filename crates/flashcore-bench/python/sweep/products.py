"""The cells of sparse products, sparse layers and pruning."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import flashcore
import scipy.sparse
import torch
from cells import Contender, Draw, Family, Race, on_same_inputs
from torch import Tensor, nn

# Larger dense matrices are not made, and so not raced.
MOST_DENSE_ELEMENTS = 5_000_000
# The same for the rows that a peer gathers for each stored value.
MOST_GATHERED_ELEMENTS = 10_000_000


def draw_block(draw: Draw) -> tuple[int, int]:
    blocks = draw.by_size(
        [(2, 2), (4, 4), (8, 8), (16, 16)], [(3, 3), (1, 16), (8, 4), (12, 20), (24, 24), (48, 48)], []
    )
    return draw.choice("block", blocks or [(4, 4), (16, 16), (32, 32), (64, 64), (128, 128)])


def draw_blocks(draw: Draw, block: tuple[int, int], rows: str = "m", columns: str = "k") -> Tensor:
    """A dense matrix of which a share of the blocks is not zero. Its products with unit rows are of about 1."""
    lengths = [draw.size(name, range(8, 65), range(100, 1000), (1024, 2048)) for name in (rows, columns)]
    counts = [-(-length // side) for length, side in zip(lengths, block, strict=True)]
    density = draw.choice("percent", (5, 10, 20, 50)) / 100
    kept = torch.rand(counts) < density
    kept[0, 0] = True
    values = draw.normal(counts[0], block[0], counts[1], block[1], scale=(density * lengths[1]) ** -0.5)
    return (values * kept[:, None, :, None]).view(counts[0] * block[0], -1)


def draw_width(draw: Draw, name: str = "n") -> int:
    return draw.size(name, range(1, 17), range(1, 200), (1, 8, 64, 256))


def draw_graph(draw: Draw) -> Tensor:
    """A square CSR matrix in float32."""
    # PyTorch makes the gradient of a sparse tensor dense on its way to the values, so training gets fewer nodes.
    nodes = draw.size(
        "nodes", range(8, 100), range(300, 5000), (4096, 8000) if draw.is_training else (4096, 20_000, 50_000)
    )
    degree = draw.size("degree", range(1, 6), range(2, 40), (4, 8) if nodes > 4096 else (16, 64))
    rows = torch.rand(nodes * degree) ** (3 if draw.flag("skewed") else 1) * nodes
    places = (rows.long().clamp(max=nodes - 1) * nodes + torch.randint(nodes, rows.shape)).unique()
    starts = torch.searchsorted(places, torch.arange(nodes + 1) * nodes)
    values = draw.normal(len(places), scale=degree**-0.5).float()
    return torch.sparse_csr_tensor(starts, places % nodes, values, (nodes, nodes))


def draw_features(draw: Draw) -> int:
    return draw.size("n", range(1, 17), range(1, 100), (1, 4, 16, 64))


def edges_of(graph: Tensor) -> tuple[Tensor, Tensor]:
    return torch.repeat_interleave(graph.crow_indices().diff()), graph.col_indices()


def as_scipy(graph: Tensor) -> Any:
    indices = (graph.col_indices().int().numpy(), graph.crow_indices().int().numpy())
    return scipy.sparse.csr_array((graph.values().numpy(), *indices), shape=graph.shape)


def in_float32(product: Callable[[Tensor], Tensor], x: Tensor) -> Contender:
    """PyTorch's sparse products lack 16-bit types on a CPU, or are slow in them. The widening is not timed."""
    return Contender(product, [x if x.dtype == torch.float32 else x.float()])


def bsr(draw: Draw) -> Race:
    block = draw_block(draw)
    dense = draw_blocks(draw, block)
    width = draw_width(draw)
    a = dense.to_sparse_bsr(block)
    if draw.choice("side", ("left", "right")) == "right":
        x = draw.normal(width, len(dense))
        return on_same_inputs([x], lambda x: flashcore.bsr_matmul(x, a), {"dense": lambda x: x @ dense})
    x = draw.normal(*draw.choice("batch", ((), (), (3,))), dense.shape[1], width)
    race = on_same_inputs([x], partial(flashcore.bsr_matmul, a), {"dense": dense.matmul})
    if x.dim() == 2 and block[0] == block[1] and not draw.is_training:
        race.peers["PyTorch BSR"] = in_float32(a.float().matmul, x)
    return race


def csr(draw: Draw) -> Race:
    graph = draw_graph(draw)
    x = draw.normal(len(graph), draw_features(draw))
    a = graph.to(draw.dtype)
    if draw.choice("layout", ("csr", "csr", "csc")) == "csc":
        a, graph = a.mT, graph.mT.to_sparse_csr()
    race = Race(Contender(partial(flashcore.bsr_matmul, a), [x]), {"PyTorch CSR": in_float32(graph.matmul, x)})
    race.peers["PyTorch CSR, reduce"] = in_float32(lambda x: torch.sparse.mm(graph, x, "sum"), x)
    if graph.numel() <= MOST_DENSE_ELEMENTS:
        race.peers["dense"] = Contender(a.to_dense().matmul, [x])
    if not draw.is_training:
        race.peers["SciPy"] = Contender(partial(as_scipy(graph).dot, x.float().numpy()))
    return race


def from_scipy(draw: Draw) -> Race:
    a = as_scipy(draw_graph(draw)).asformat(draw.choice("format", ("csr", "csr", "csc", "coo")))
    x = draw.normal(a.shape[1], draw_features(draw)).numpy()
    return Race(Contender(partial(flashcore.bsr_matmul, a, x)), {"SciPy": Contender(partial(a.dot, x))})


def learned_edges(draw: Draw) -> Race:
    """A graph network's step, in which the matrix is made anew from the edges' weights."""
    graph = draw_graph(draw)
    rows, columns = edges_of(graph)
    inputs = [graph.values().to(draw.dtype), draw.normal(len(graph), draw_features(draw))]
    matrix_of = partial(torch.sparse_csr_tensor, graph.crow_indices(), columns, size=graph.shape)

    def scatter(weights: Tensor, x: Tensor) -> Tensor:
        return torch.zeros_like(x).index_add_(0, rows, weights[:, None] * x.index_select(0, columns))

    peers: dict[str, Any] = {"PyTorch CSR": lambda weights, x: torch.sparse.mm(matrix_of(weights), x, "sum")}
    if len(rows) * inputs[1].shape[1] <= MOST_GATHERED_ELEMENTS:
        peers["index_add"] = scatter
    return on_same_inputs(inputs, lambda weights, x: flashcore.bsr_matmul(matrix_of(weights), x), peers)


def two_sparse(draw: Draw) -> Race:
    block = (1, 1) if draw.flag("scattered") else draw_block(draw)
    dense = draw_blocks(draw, block)
    if block == (1, 1):
        dense = dense * (torch.rand(dense.shape) < 0.1)
    other = dense.T.contiguous()
    a, b = dense.to_sparse_bsr(block), other.to_sparse_bsr(block[::-1])
    race = Race(Contender(flashcore.bsr_matmul, [a, b]), {"dense": Contender(torch.mm, [dense, other])})
    if block == (1, 1):
        factors = [x.float().to_sparse_csr() for x in (dense, other)]
        race.peers["PyTorch CSR"] = Contender(lambda a, b: (a @ b).to_dense(), factors)
    return race


def draw_sampled_factors(draw: Draw, pattern: Tensor, depth: int) -> list[Tensor]:
    a = draw.normal(pattern.shape[0], depth, scale=depth**-0.5)
    return [
        a,
        draw.normal(pattern.shape[1], depth).T if draw.flag("b_by_rows") else draw.normal(depth, pattern.shape[1]),
    ]


def sampled_csr(draw: Draw) -> Race:
    graph = draw_graph(draw)
    depth = draw.size("k", range(1, 17), range(3, 100), (16, 64, 128))
    inputs = draw_sampled_factors(draw, graph, depth)
    rows, columns = edges_of(graph)
    pattern = graph.to(draw.dtype)

    def stock(a: Tensor, b: Tensor) -> Tensor:
        return torch.sparse.sampled_addmm(graph, a.float(), b.float(), beta=0).values().to(a.dtype)

    peers: dict[str, Any] = {"sampled_addmm": stock}
    if len(rows) * depth <= MOST_GATHERED_ELEMENTS:
        peers["gather"] = lambda a, b: (a.index_select(0, rows) * b.T.index_select(0, columns)).sum(1)
    if graph.numel() <= MOST_DENSE_ELEMENTS:
        places = rows * len(graph) + columns
        peers["dense"] = lambda a, b: (a @ b).flatten().index_select(0, places)
    return on_same_inputs(inputs, lambda a, b: flashcore.sampled_matmul(a, b, pattern).values(), peers)


def sampled_bsr(draw: Draw) -> Race:
    block = draw_block(draw)
    pattern = draw_blocks(draw, block, "m", "n").to_sparse_bsr(block)
    inputs = draw_sampled_factors(draw, pattern, draw_width(draw, "k"))
    rows, columns = edges_of(pattern)

    def dense(a: Tensor, b: Tensor) -> Tensor:
        return (a @ b).view(len(a) // block[0], block[0], -1, block[1])[rows, :, columns]

    def batched(a: Tensor, b: Tensor) -> Tensor:
        left = a.unflatten(0, (-1, block[0])).index_select(0, rows)
        return left @ b.T.unflatten(0, (-1, block[1])).index_select(0, columns).mT

    peers: dict[str, Any] = {"dense": dense}
    if len(rows) * max(block) * inputs[0].shape[1] <= MOST_GATHERED_ELEMENTS:
        peers["bmm"] = batched
    return on_same_inputs(inputs, lambda a, b: flashcore.sampled_matmul(a, b, pattern).values(), peers)


def layer(is_quantized: bool, draw: Draw) -> Race:
    block = draw_block(draw)
    weight = draw_blocks(draw, block)
    x = draw.normal(draw_width(draw, "tokens"), weight.shape[1])
    activation = draw.choice("activation", (None, None, "gelu"))
    sparse = flashcore.BlockSparseLinear.from_dense(
        weight, draw.normal(len(weight)), block=block, activation=activation
    )
    dense = nn.Linear(*weight.shape[::-1], device="meta")
    if is_quantized:
        sparse.quantize()
    dense.weight = nn.Parameter(sparse.to_dense().detach().to(draw.dtype), requires_grad=not is_quantized)
    dense.bias = nn.Parameter(sparse.bias.detach().clone())

    def calling(module: nn.Module) -> Contender:
        return Contender(lambda x, *_: module(x), [x, *(each for each in module.parameters() if each.requires_grad)])

    return Race(calling(sparse), {"dense": calling(nn.Sequential(dense, nn.GELU()) if activation else dense)})


def stock_pruned(weight: Tensor, block: tuple[int, int], density: float) -> Tensor:
    """A BSR matrix of the blocks with the largest sums of squares."""
    blocks = weight.view(len(weight) // block[0], block[0], -1, block[1]).transpose(1, 2)
    norms = torch.linalg.vector_norm(blocks, dim=(2, 3), dtype=torch.float32)
    places = norms.flatten().topk(round(density * norms.numel()), sorted=False).indices.sort().values
    rows, columns = places // norms.shape[1], places % norms.shape[1]
    starts = torch.searchsorted(rows, torch.arange(len(norms) + 1))
    return torch.sparse_bsr_tensor(starts, columns, blocks[rows, columns], weight.shape)


def pruning(is_model: bool, draw: Draw) -> Race:
    block = draw_block(draw)
    rows, columns = draw_blocks(draw, block).shape
    # Blocks of different sizes, so that no rounding decides which stay.
    sizes = torch.rand(rows // block[0], 1, columns // block[1], 1)
    weight = (draw.normal(len(sizes), block[0], sizes.shape[2], block[1]) * sizes).view(rows, columns).to(draw.dtype)
    density = float(str(draw.settings["percent"])) / 100 + 1 / sizes.numel()
    density = min(density, 1.0)
    dense = nn.Linear(columns, rows, bias=False, device="meta")
    dense.weight = nn.Parameter(weight)

    def ours() -> Any:
        if is_model:
            return flashcore.sparsify(nn.Sequential(copy.copy(dense)), block=block, density=density)[0]
        return flashcore.BlockSparseLinear.from_dense(weight, block=block, density=density)

    stock = Contender(partial(stock_pruned, weight, block, density))
    return Race(Contender(ours, compared=flashcore.BlockSparseLinear.to_dense), {"topk": stock})


FAMILIES = [
    Family("bsr", bsr, ["bsr_matmul"]),
    Family("csr", csr, ["bsr_matmul"]),
    Family("csr-scipy", from_scipy, ["bsr_matmul"], trains=False, types=["f32"]),
    Family("csr-learned", learned_edges, ["bsr_matmul"]),
    Family("spgemm", two_sparse, ["bsr_matmul"], trains=False),
    Family("sampled-csr", sampled_csr, ["sampled_matmul"]),
    Family("sampled-bsr", sampled_bsr, ["sampled_matmul"]),
    Family("layer", partial(layer, False), ["BlockSparseLinear"]),
    Family("layer-fp8", partial(layer, True), ["BlockSparseLinear"]),
    Family("from_dense", partial(pruning, False), ["BlockSparseLinear"], trains=False),
    Family("sparsify", partial(pruning, True), ["sparsify"], trains=False),
]
