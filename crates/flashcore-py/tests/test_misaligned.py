"""Tensors that are mapped from a file may start at any byte."""

import flashcore
import pytest
import torch


def misaligned(x):
    memory = bytearray(x.nbytes + 1)
    out = torch.frombuffer(memory, dtype=x.dtype, offset=1).view(x.shape)
    assert out.data_ptr() % x.element_size()
    return out.copy_(x)


def from_dense(weight, bias, x):
    return flashcore.BlockSparseLinear.from_dense(weight.T, bias, block=(8, 8), density=0.5)(x)


def grouped(tokens, weights):
    return flashcore.grouped_mm(tokens, weights.mT, offs=torch.tensor([2, 5], dtype=torch.int32))


def sparse(values, dense):
    starts, columns = torch.tensor([0, 1, 2]), torch.tensor([1, 0])
    return flashcore.bsr_matmul(torch.sparse_bsr_tensor(starts, columns, values, (8, 8), check_invariants=True), dense)


CALLS = {
    from_dense: [(16, 32), (32,), (3, 16)],
    grouped: [(5, 16), (2, 8, 16)],
    sparse: [(2, 4, 4), (8, 3)],
    flashcore.scaled_dot_product_attention: [(1, 2, 5, 16), (1, 2, 7, 16), (1, 2, 7, 16), (2, 5, 7)],
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("call", CALLS, ids=lambda call: call.__name__)
def test_misaligned_inputs_give_the_same_results_and_gradients(call, dtype):
    given = [torch.randn(shape, dtype=dtype) for shape in CALLS[call]]
    results = []
    for place in (torch.clone, misaligned):
        inputs = [place(x).requires_grad_() for x in given]
        out = call(*inputs)
        results.append((out, *torch.autograd.grad(out.sum(), inputs[-1])))
    assert all(map(torch.equal, *results))


def blocks(place):
    values = torch.arange(32.0).view(2, 4, 4)
    matrix = torch.sparse_bsr_tensor(place([0, 1, 2]), place([1, 0]), values, (8, 8), check_invariants=True)
    # The second call compares the indices with those of the first.
    return sum(flashcore.bsr_matmul(matrix, torch.eye(8)) for _ in range(2))


def entries(place):
    matrix = torch.sparse_csr_tensor(place([0, 1, 3]), place([1, 0, 2]), torch.ones(3), (2, 3), check_invariants=True)
    return flashcore.bsr_matmul(matrix, torch.eye(3))


def captured(place):
    documents, x = place([0, 0, 1, 1, 1]), torch.arange(80.0).view(1, 1, 5, 16).sin()
    return flashcore.attention(x, x, x, mask_mod=lambda b, h, i, j: documents[i] == documents[j])


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("call", [blocks, entries, captured], ids=lambda call: call.__name__)
def test_misaligned_indices_give_the_same_results(call, dtype):
    wanted = call(lambda numbers: torch.tensor(numbers, dtype=dtype))
    assert torch.equal(call(lambda numbers: misaligned(torch.tensor(numbers, dtype=dtype))), wanted)
