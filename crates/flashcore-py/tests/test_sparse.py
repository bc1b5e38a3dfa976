import copy
import gc

import numpy as np
import pytest
import scipy.sparse
import torch
from flashcore import BlockSparseLinear, _patterns, bsr_matmul
from reference import assert_rounded


def pruned(shape, block, **where):
    """A matrix with about half of its blocks zero, and its mask."""
    kept = torch.rand(-(-shape[0] // block[0]), -(-shape[1] // block[1])) < 0.5
    mask = kept.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[: shape[0], : shape[1]].to(**where)
    # A value that happened to be zero would prune a block of one element.
    values = torch.randn(shape, **where)
    return values.masked_fill(values == 0, 1) * mask, mask


@pytest.mark.parametrize("layout", [torch.sparse_bsr, torch.sparse_bsc, torch.sparse_csr, torch.sparse_csc], ids=str)
def test_pytorch_matrices_on_either_side(layout, device, dtype):
    dense, _ = pruned((48, 64), (16, 8), device=device, dtype=dtype)
    blocksize = (16, 8) if layout in (torch.sparse_bsr, torch.sparse_bsc) else None
    sparse = dense.to_sparse(layout=layout, blocksize=blocksize)
    for shape in ((64, 20), (64,), (3, 2, 64, 5), (64, 0)):
        b = torch.randn(shape, device=device, dtype=dtype)
        assert_rounded(bsr_matmul(sparse, b), dense.double() @ b.double())
    for shape in ((20, 48), (48,), (3, 2, 5, 48)):
        a = torch.randn(shape, device=device, dtype=dtype)
        assert_rounded(bsr_matmul(a, sparse), a.double() @ dense.double())


@pytest.mark.parametrize("kind", ["bsr", "csr", "csc", "coo"])
def test_scipy_matrices(kind, device):
    dense, b = pruned((12, 20), (3, 4), dtype=torch.float32)[0], torch.randn(20, 7)
    sparse = scipy.sparse.bsr_array(dense.numpy(), blocksize=(3, 4)).asformat(kind)
    out = bsr_matmul(sparse, b.numpy()[:, ::-1])
    assert isinstance(out, np.ndarray)
    assert_rounded(torch.from_numpy(out), dense.double() @ b.flip(1).double())
    assert_rounded(bsr_matmul(b.T.to(device), sparse.T).cpu(), (dense.double() @ b.double()).T)


def test_unsorted_and_repeated_scipy_entries_add_up():
    sparse = scipy.sparse.csr_matrix((np.float32([1, 2, 4]), [2, 0, 2], [0, 3]), shape=(1, 3))
    assert bsr_matmul(sparse, np.float32([1, 10, 100])).tolist() == [502]
    assert sparse.indices.tolist() == [2, 0, 2]


@pytest.mark.parametrize("side", ["left", "right"])
def test_gradients_of_a_product(side, device):
    dense, mask = pruned((32, 32), (8, 16), device=device)
    sparse, x = dense.to_sparse_bsr((8, 16)).requires_grad_(), torch.randn(32, 32, device=device, requires_grad=True)
    wide, wide_x = dense.double().requires_grad_(), x.detach().double().requires_grad_()
    out, wanted = (bsr_matmul(sparse, x), wide @ wide_x) if side == "left" else (bsr_matmul(x, sparse), wide_x @ wide)
    upstream = torch.randn_like(out)
    # PyTorch cannot accumulate into the `grad` of a BSR tensor.
    of_x, of_sparse = torch.autograd.grad(out, [x, sparse], upstream)
    wanted.backward(upstream.double())
    assert_rounded(of_x, wide_x.grad)
    assert_rounded(of_sparse.to_dense(), wide.grad * mask)


@pytest.mark.parametrize(("shape", "block"), [((64, 96), (16, 32)), ((50, 37), (16, 8)), ((9, 7), (1, 1))])
def test_the_layer_and_its_gradients_match_masked_dense(shape, block, device, dtype):
    where = {"device": device, "dtype": dtype}
    weight, mask = pruned(shape, block, **where)
    bias, x, upstream = (torch.randn(size, **where) for size in (shape[:1], (2, 5, shape[1]), (2, 5, shape[0])))
    layer = BlockSparseLinear.from_dense(weight, bias, block=block)
    assert layer.to_dense().equal(weight)
    wide_x, wide_weight, wide_bias = (tensor.double().requires_grad_() for tensor in (x, weight, bias))
    out, wanted = layer(x.requires_grad_()), torch.nn.functional.linear(wide_x, wide_weight * mask, wide_bias)
    out.backward(upstream)
    wanted.backward(upstream.double())
    assert_rounded(out, wanted)
    assert_rounded(x.grad, wide_x.grad)
    assert_rounded(layer.bias.grad, wide_bias.grad)
    with torch.no_grad():
        assert layer(x).equal(out)
        layer.values.copy_(layer.values.grad)
        assert_rounded(layer.to_dense(), wide_weight.grad)
        assert layer.values.count_nonzero() == layer.to_dense().count_nonzero(), "nothing lies outside the weight"


def test_pruning_keeps_the_largest_blocks():
    weight = torch.tensor([[1.0, 1, -5, 0], [0, 3, 2, 2]])
    for density, kept in ((0.5, [[0, 0, -5, 0], [0, 3, 0, 0]]), (0, [[0] * 4] * 2), (1, weight.tolist())):
        layer = BlockSparseLinear.from_dense(weight, block=(1, 2), density=density)
        assert layer(torch.eye(4)).T.tolist() == kept


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_loaded_pattern_replaces_the_old_one(mode, device):
    with mode():
        eye = torch.eye(4, device=device)
        layer, other = (BlockSparseLinear(weight.to_sparse_bsr((2, 2))) for weight in (eye, eye.flip(0)))
        assert layer(eye).equal(eye)
        layer.load_state_dict(other.state_dict())
        assert layer(eye).equal(eye.flip(0))
        assert copy.deepcopy(layer)(eye).equal(eye.flip(0))


def test_a_pattern_lasts_as_long_as_its_matrix():
    gc.collect()
    before, sparse = set(_patterns._entries), torch.eye(4).to_sparse_bsr((2, 2))
    bsr_matmul(sparse, torch.ones(4))
    (key,) = set(_patterns._entries) - before
    entry = _patterns._entries[key]
    bsr_matmul(sparse, torch.ones(4))
    assert _patterns._entries[key] is entry
    del sparse
    assert key not in _patterns._entries


def test_autocast_chooses_the_type(device):
    layer = BlockSparseLinear.from_dense(torch.randn(16, 16, device=device), block=(8, 8), density=0.5)
    x = torch.randn(3, 16, device=device)
    with torch.autocast(device, torch.bfloat16):
        out = layer(x)
    out.sum().backward()
    assert (out.dtype, layer.values.grad.dtype) == (torch.bfloat16, torch.float32)
    assert_rounded(out, x.bfloat16().double() @ layer.to_dense().bfloat16().double().T)


EYE = torch.eye(4)
SPARSE = EYE.to_sparse_bsr((2, 2))


def with_columns(columns):
    return torch.sparse_bsr_tensor([0, 1, 2], columns, SPARSE.values(), (4, 4), check_invariants=False)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: bsr_matmul(EYE, EYE), TypeError, "two dense"),
        (lambda: bsr_matmul(SPARSE, SPARSE), TypeError, "two sparse"),
        (lambda: bsr_matmul(EYE.to_sparse(), EYE), TypeError, "a: expected the layout"),
        (lambda: bsr_matmul(SPARSE, [1.0] * 4), TypeError, "b: expected a torch.Tensor"),
        (lambda: bsr_matmul(SPARSE, EYE[:3]), ValueError, "b: expected 4 along"),
        (lambda: bsr_matmul(SPARSE, EYE.half()), TypeError, "b: expected type f32, got f16"),
        (lambda: bsr_matmul(scipy.sparse.eye(4), EYE), TypeError, "a: .* got float64"),
        (lambda: bsr_matmul(with_columns([0, 2]), EYE), ValueError, "col_indices: expected indices in the range"),
        (lambda: bsr_matmul(with_columns([0, 2**32]), EYE), ValueError, "col_indices: expected indices below"),
        (lambda: BlockSparseLinear(EYE), TypeError, "from_dense"),
        (lambda: BlockSparseLinear(SPARSE, EYE), ValueError, "bias"),
        (lambda: BlockSparseLinear(SPARSE)(EYE[:, :3]), ValueError, "x: expected shape"),
        (lambda: BlockSparseLinear(SPARSE)(EYE.half()), TypeError, "x: expected the layer's type"),
        (lambda: BlockSparseLinear.from_dense(EYE, block=(0, 2)), ValueError, "block"),
        (lambda: BlockSparseLinear.from_dense(EYE, block=(2, 2), density=2), ValueError, "density"),
    ],
)
def test_mistakes_name_the_argument(call, error, message):
    with pytest.raises(error, match=message):
        call()
