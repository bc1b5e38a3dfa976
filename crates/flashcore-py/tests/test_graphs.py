"""CSR and COO matrices, as graph networks use them."""

import gc
import itertools
import weakref

import pytest
import torch
from flashcore import _patterns, bsr_matmul, sampled_matmul
from reference import assert_rounded
from torch.utils.checkpoint import checkpoint

COMPRESSED = {"csr": torch.sparse_csr_tensor, "csc": torch.sparse_csc_tensor}
FORMATS = [*COMPRESSED, "coo"]


class Graph:
    """Skewed edges with empty rows, some given twice. They are in no order but that which the format needs."""

    def __init__(self, kind, shape, count, index_type=torch.int64, device="cpu"):
        self.kind, self.shape = kind, shape
        places = torch.stack([(torch.rand(count) ** 3 * length).long() for length in shape])
        if kind != "coo":
            axis = int(kind == "csc")
            places = places[:, places[axis].argsort()]
            starts = torch.searchsorted(places[axis].contiguous(), torch.arange(shape[axis] + 1))
            self.indices = [x.to(device, index_type).contiguous() for x in (starts, places[1 - axis])]
        else:
            self.indices = [places.to(device, index_type)]
        self.rows, self.columns = places.to(device)

    def matrix(self, values):
        make = COMPRESSED.get(self.kind, torch.sparse_coo_tensor)
        return make(*self.indices, values, self.shape, check_invariants=False)

    def dense(self, values):
        zeros = values.new_zeros(self.shape, dtype=torch.float64)
        return zeros.index_put((self.rows, self.columns), values.double(), accumulate=True)


def eighths(*shape, **where):
    """Values whose sums are exact, so that the order of repeated entries cannot matter."""
    return (torch.randint(-4, 5, shape) / 8).to(**where).requires_grad_()


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("index_type", [torch.int32, torch.int64], ids=str)
def test_steps_with_learned_edge_weights(kind, index_type, device, dtype):
    graph = Graph(kind, (40, 33), 90, index_type, device)
    for width in (1, 5, 20):
        weights, x, upstream = (
            eighths(*shape, device=device, dtype=dtype) for shape in ((90,), (33, width), (40, width))
        )
        out, wanted = bsr_matmul(graph.matrix(2 * weights), x), graph.dense(2 * weights) @ x.double()
        assert_rounded(out, wanted)
        for got, exact in zip(
            *(torch.autograd.grad(y, (weights, x), upstream.to(y)) for y in (out, wanted)), strict=True
        ):
            assert_rounded(got, exact.double())


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("width", [1, 2, 3, 8, 17, 129, 1025])
def test_hubs_give_the_same_bits_on_any_threads(kind, width, dtype):
    graph = Graph(kind, (7, 300), 30_000)
    weights, x, y = (torch.randn(shape).to(dtype) for shape in ((30_000,), (300, width), (width, 7)))
    results, threads = [], torch.get_num_threads()
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            results.append((bsr_matmul(graph.matrix(weights), x), bsr_matmul(y, graph.matrix(weights))))
    finally:
        torch.set_num_threads(threads)
    for first, second, exact in zip(
        *results, (graph.dense(weights) @ x.double(), y.double() @ graph.dense(weights)), strict=True
    ):
        assert first.equal(second)
        torch.testing.assert_close(first.double(), exact, rtol=torch.finfo(dtype).eps, atol=1e-3)


@pytest.mark.parametrize("kind", FORMATS)
def test_no_gradient_makes_the_matrix_dense(kind):
    nodes = 1 << 20
    graph, weights, x = Graph(kind, (nodes, nodes), 50), eighths(50), eighths(nodes, 1)
    matrix = graph.matrix(weights * 1)
    (bsr_matmul(matrix, x).sum() + bsr_matmul(x.T, matrix).sum()).backward()
    assert weights.grad.equal((x[graph.columns] + x[graph.rows]).flatten())
    scores = sampled_matmul(x, x.T, matrix)
    (of_x,) = torch.autograd.grad(bsr_matmul(scores, torch.ones(nodes)).sum(), x)
    assert of_x.equal(torch.autograd.grad((x[graph.rows] * x[graph.columns]).sum(), x)[0])


USES = itertools.product(
    [torch.sparse_csr, torch.sparse_coo], ["asked for", "hooked", "shared", "checkpointed", "twice"]
)


# PyTorch can retain the gradient only of COO.
@pytest.mark.parametrize(("layout", "use"), [*USES, (torch.sparse_coo, "retained")], ids=str)
def test_a_matrix_from_its_constructor_keeps_its_own_gradient(layout, use):
    mask = torch.rand(6, 6) < 0.5
    pattern, weights, x = mask.float().to_sparse(layout=layout), eighths(int(mask.sum())), eighths(6, 2)
    wanted = x.detach().sum(1) * mask

    def matrix_of(values):
        if layout == torch.sparse_coo:
            return torch.sparse_coo_tensor(pattern.indices(), values, (6, 6))
        return torch.sparse_csr_tensor(pattern.crow_indices(), pattern.col_indices(), values, (6, 6))

    matrix = matrix_of(weights * 1)
    loss, times = bsr_matmul(matrix, x).sum(), 1
    if use == "asked for":
        assert torch.autograd.grad(loss, matrix)[0].to_dense().equal(wanted)
        loss = matrix.to_dense().mul(wanted).sum()
    elif use == "retained":
        matrix.retain_grad()
    elif use == "hooked":
        matrix.register_hook(lambda gradient: gradient * 3)
        times = 3
    elif use == "shared":
        loss, times = loss + torch.sparse.mm(matrix, x).sum(), 2
    elif use == "checkpointed":
        loss = checkpoint(lambda: bsr_matmul(matrix_of(weights * 1), x).sum(), use_reentrant=False)
    else:
        loss.backward(retain_graph=True)
        times = 2
    loss.backward()
    assert weights.grad.equal(times * wanted[mask])
    assert use != "retained" or matrix.grad.to_dense().equal(wanted)


@pytest.mark.parametrize("kind", FORMATS)
def test_second_derivatives(kind):
    graph, weights, x = Graph(kind, (9, 9), 30), eighths(30), eighths(9, 3)

    def slopes(out):
        gradients = torch.autograd.grad(out.square().sum(), (weights, x), create_graph=True)
        return torch.autograd.grad(sum(gradient.square().sum() for gradient in gradients), (weights, x))

    torch.testing.assert_close(slopes(bsr_matmul(graph.matrix(weights), x)), slopes(graph.dense(weights) @ x.double()))


def test_an_uncoalesced_leaf_gets_each_places_gradient_once(device):
    graph, x = Graph("coo", (5, 4), 40, device=device), eighths(4, 3, device=device)
    matrix = graph.matrix(torch.ones(40, device=device)).requires_grad_()
    bsr_matmul(matrix, x).sum().backward()
    assert matrix.grad.to_dense().equal(x.sum(1) * (graph.dense(torch.ones(40, device=device)) > 0))


@pytest.mark.parametrize("kind", FORMATS)
def test_indices_that_are_overwritten_between_steps_are_seen(kind, device):
    graph, weights, x = (
        Graph(kind, (12, 12), 30, device=device),
        eighths(30, device=device),
        eighths(12, 2, device=device),
    )
    for _ in range(3):
        for _ in range(2):
            out, wanted = bsr_matmul(graph.matrix(weights), x), graph.dense(weights) @ x.double()
            assert out.double().equal(wanted)
            torch.testing.assert_close(*(torch.autograd.grad(y.sum(), (weights, x)) for y in (out, wanted)))
            samples = sampled_matmul(x.detach(), x.detach().T, graph.matrix(weights.detach()))
            values = samples._values() if kind == "coo" else samples.values()
            assert values.equal((x[graph.rows] * x[graph.columns]).sum(1))
        other = Graph(kind, (12, 12), 30, device=device)
        for own, new in zip(graph.indices, other.indices, strict=True):
            own.copy_(new)
        graph.rows, graph.columns = other.rows, other.columns


@pytest.mark.parametrize("kind", FORMATS)
def test_a_step_leaves_nothing_behind(kind):
    gc.collect()
    before = set(_patterns._entries)
    graph, weights = Graph(kind, (12, 12), 30), eighths(30)
    matrix = graph.matrix(weights * 1)
    bsr_matmul(matrix, eighths(12, 2)).sum().backward()
    values = weakref.ref((matrix._values() if kind == "coo" else matrix.detach().values()).untyped_storage())
    del graph, matrix
    assert values() is None
    assert set(_patterns._entries) == before


@pytest.mark.parametrize("layout", [torch.sparse_csr, torch.sparse_csc, torch.sparse_coo], ids=str)
@pytest.mark.parametrize("depth", [0, 3, 16, 70])
def test_the_values_of_samples_have_gradients(layout, depth, device, dtype):
    mask = torch.rand(21, 30, device=device) < 0.3
    a, b = (eighths(*shape, device=device, dtype=dtype) for shape in ((21, depth), (depth, 30)))
    out, exact = sampled_matmul(a, b, mask.float().to_sparse(layout=layout)).values(), a.double() @ b.double()
    wanted = exact.T[mask.T] if layout == torch.sparse_csc else exact[mask]
    assert_rounded(out, wanted)
    upstream = eighths(len(out), device=device)
    for got, exact in zip(*(torch.autograd.grad(y, (a, b), upstream.to(y)) for y in (out, wanted)), strict=True):
        assert_rounded(got, exact.double())


@pytest.mark.parametrize("layout", [torch.sparse_csr, torch.sparse_bsr, torch.sparse_bsc, torch.sparse_coo], ids=str)
def test_samples_that_are_made_dense_have_gradients(layout):
    mask = torch.kron(torch.rand(3, 4) < 0.5, torch.ones(2, 3))
    pattern = mask.to_sparse(layout=layout, blocksize=(2, 3) if "bs" in str(layout) else None)
    for batch in [()] if layout == torch.sparse_coo else [(), (2,)]:
        a, b, upstream = eighths(*batch, 6, 5), eighths(5, 12), eighths(*batch, 6, 12)
        out, wanted = sampled_matmul(a, b, pattern), a @ b * mask
        torch.testing.assert_close(*(torch.autograd.grad(y, (a, b), upstream.detach()) for y in (out, wanted)))


@pytest.mark.parametrize("left", FORMATS)
@pytest.mark.parametrize("right", FORMATS)
def test_graph_by_graph(left, right, device, dtype):
    graphs = Graph(left, (30, 50), 200, device=device), Graph(right, (50, 70), 150, torch.int32, device)
    values = [eighths(len(graph.rows), device=device, dtype=dtype).detach() for graph in graphs]
    out = bsr_matmul(*map(Graph.matrix, graphs, values))
    assert_rounded(out, torch.matmul(*map(Graph.dense, graphs, values)))


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("bad", [-1, 9, 2**32])
def test_an_index_out_of_range_is_named(kind, bad, device):
    graph, x = Graph(kind, (9, 9), 20, device=device), torch.ones(9, 2, device=device)
    graph.indices[-1].view(-1)[-1] = bad
    matrix = graph.matrix(torch.ones(20, device=device))
    for call, *arguments in [
        (bsr_matmul, matrix, x),
        (bsr_matmul, matrix, x[:, :0]),
        (bsr_matmul, x.T, matrix),
        (bsr_matmul, matrix, matrix),
        (sampled_matmul, x, x.T, matrix),
    ]:
        with pytest.raises(ValueError, match=r"(col_indices|indices\[1\]): expected indices"):
            call(*arguments)


@pytest.mark.parametrize("starts", [[0, 2, 1, 2], [1, 1, 1, 2], [0, 1, 1, 1], [0, -1, 1, 2], [0, 2**32, 1, 2], [0, 2]])
def test_bad_offsets_are_named(starts):
    matrix = torch.sparse_csr_tensor(
        torch.tensor(starts), torch.tensor([0, 1]), torch.ones(2), (3, 3), check_invariants=False
    )
    for call in (
        lambda x: bsr_matmul(matrix, x),
        lambda x: bsr_matmul(x, matrix),
        lambda x: sampled_matmul(x, x, matrix),
    ):
        with pytest.raises(ValueError, match="crow_indices: expected"):
            call(torch.eye(3))
