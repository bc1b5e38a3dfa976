import copy
import gc
import subprocess
import sys

import numpy as np
import pytest
import scipy.sparse
import torch
from flashcore import BlockSparseLinear, _patterns, bsr_matmul, sampled_matmul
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


def test_a_scipy_matrix_keeps_its_pattern_until_it_changes_or_goes():
    gc.collect()
    before, sparse, x = set(_patterns._entries), scipy.sparse.eye(3, format="csr", dtype="f4"), np.float32([1, 2, 3])
    bsr_matmul(x, sparse)
    (key,) = set(_patterns._entries) - before
    entry = _patterns._entries[key]
    bsr_matmul(sparse, torch.ones(3, requires_grad=True)).sum().backward()
    assert _patterns._entries[key] is entry
    sparse.indices[:] = [2, 1, 0]
    assert bsr_matmul(sparse, x).tolist() == bsr_matmul(x, sparse).tolist() == [3, 2, 1]
    del sparse
    assert key not in _patterns._entries


def test_products_and_their_gradients_do_not_import_the_compiler():
    program = """
import sys, torch, flashcore
flashcore.BlockSparseLinear(torch.eye(8).to_sparse_bsr((4, 4)))(torch.ones(2, 8)).sum().backward()
flashcore.bsr_matmul(torch.eye(8).to_sparse_csr(), torch.ones(8))
flashcore.grouped_mm(torch.ones(2, 8, requires_grad=True), torch.ones(1, 8, 8), offs=torch.tensor([2])).sum().backward()
sys.exit("torch._dynamo" in sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


LAYOUTS = [torch.sparse_bsr, torch.sparse_bsc, torch.sparse_csr, torch.sparse_csc]


def as_layout(dense, layout, block=(8, 8)):
    return dense.to_sparse(layout=layout, blocksize=block if layout in LAYOUTS[:2] else None)


def test_blocks_in_any_order_and_given_twice(device):
    values, x = torch.randn(4, 2, 2, device=device, requires_grad=True), torch.randn(6, 3, device=device)
    starts, columns = torch.tensor([0, 3, 4], device=device), torch.tensor([2, 0, 2, 1], device=device)
    out = bsr_matmul(torch.sparse_bsr_tensor(starts, columns, values, (4, 6), check_invariants=False), x)
    wanted = torch.cat([(values[0] + values[2]) @ x[4:] + values[1] @ x[:2], values[3] @ x[2:4]])
    torch.testing.assert_close(out, wanted)
    square = pruned((20, 20), (1, 1), device=device)[0]
    product = square.to_sparse_csr() @ square.to_sparse_csr()
    assert_rounded(bsr_matmul(product, square), product.to_dense().double() @ square.double())


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_a_sparse_tensor_collects_its_gradients(layout, device):
    dense, mask = pruned((16, 24), (8, 8), device=device)
    sparse, x = as_layout(dense, layout).requires_grad_(), torch.randn(24, 3, device=device)
    first, second = bsr_matmul(sparse, x), bsr_matmul(sparse, 2 * x)
    (first.sum() + bsr_matmul(sparse, x).sum()).backward()
    second.sum().backward()
    assert sparse.grad.layout == layout
    assert_rounded(sparse.grad.to_dense(), 4 * x.double().sum(1) * mask)


@pytest.mark.parametrize("activation", ["relu", "gelu", "silu"])
def test_bias_and_activation(activation, device):
    dense, x = pruned((16, 24), (8, 8), device=device)[0], torch.randn(5, 16, device=device)
    sparse, bias = dense.to_sparse_bsr((8, 8)), torch.randn(24, device=device)
    forms = (x, x[0], x.expand(2, 5, 16), x.clone().requires_grad_())
    for x in forms:
        wanted = getattr(torch.nn.functional, activation)(x @ dense + bias)
        torch.testing.assert_close(bsr_matmul(x, sparse, bias=bias, activation=activation), wanted)
    layer = BlockSparseLinear.from_dense(dense.T, bias, block=(8, 8), activation=activation)
    torch.testing.assert_close(*(torch.autograd.grad(out.sum(), x) for out in (layer(x), wanted)))
    with torch.no_grad():
        torch.testing.assert_close(layer(x), wanted)


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize("same_pattern", [True, False])
def test_batches_of_sparse_matrices(layout, same_pattern, device):
    mask = torch.block_diag(*torch.ones(2, 8, 8, device=device))
    masks = torch.stack([mask, mask if same_pattern else mask.flip(0), mask])
    dense = torch.randn(3, 16, 16, device=device) * masks
    sparse = as_layout(dense, layout)
    for shape in ((3, 16, 5), (16, 5), (2, 1, 16, 5), (16,)):
        b = torch.randn(shape, device=device, requires_grad=True)
        for out, wanted in ((bsr_matmul(sparse, b), dense @ b), (bsr_matmul(b.mT if shape[1:] else b, sparse), None)):
            wanted = (b.mT if shape[1:] else b) @ dense if wanted is None else wanted
            torch.testing.assert_close(out, wanted)
            torch.testing.assert_close(
                *(torch.autograd.grad(y.square().sum(), b) for y in (out, wanted)), rtol=1e-4, atol=1e-3
            )
    torch.testing.assert_close(bsr_matmul(sparse, sparse), dense @ dense)


@pytest.mark.parametrize("left", LAYOUTS, ids=str)
@pytest.mark.parametrize("right", LAYOUTS, ids=str)
def test_sparse_by_sparse(left, right, device):
    a, b = pruned((32, 24), (16, 8), device=device)[0], pruned((24, 48), (8, 16), device=device)[0]
    assert_rounded(bsr_matmul(as_layout(a, left, (16, 8)), as_layout(b, right, (8, 16))), a.double() @ b.double())


def test_gradients_of_sparse_by_sparse(device):
    (a, a_mask), (b, b_mask) = pruned((16, 24), (8, 8), device=device), pruned((24, 16), (8, 8), device=device)
    factors = [x.to_sparse_bsr((8, 8)).requires_grad_() for x in (a, b)]
    bsr_matmul(*factors).sum().backward()
    assert_rounded(factors[0].grad.to_dense(), b.double().sum(1) * a_mask)
    assert_rounded(factors[1].grad.to_dense(), a.double().sum(0)[:, None] * b_mask)


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_sampled_products_and_their_gradients(layout, device):
    dense, mask = pruned((16, 32), (8, 16), device=device)
    pattern, v = as_layout(dense, layout, (8, 16)), torch.randn(32, 3, device=device)
    for shapes in (((16, 5), (5, 32)), ((2, 16, 5), (5, 32))):
        a, b = (torch.randn(shape, device=device, requires_grad=True) for shape in shapes)
        out, wanted = sampled_matmul(a, b, pattern), a @ b * mask
        assert out.layout == layout
        torch.testing.assert_close(out.detach().to_dense(), wanted)
        losses = (bsr_matmul(out, v).square().sum(), (wanted @ v).square().sum())
        torch.testing.assert_close(*(torch.autograd.grad(loss, (a, b)) for loss in losses), rtol=1e-4, atol=1e-3)


def test_second_derivatives_of_the_layer(device):
    weight, mask = pruned((20, 12), (8, 4), device=device)
    layer, x = BlockSparseLinear.from_dense(weight, block=(8, 4)), torch.randn(5, 12, device=device, requires_grad=True)

    def slope_of_penalty(out, parameter):
        gradients = torch.autograd.grad(out.tanh().sum(), (parameter, x), create_graph=True)
        return torch.autograd.grad(sum(gradient.square().sum() for gradient in gradients), x)

    wanted = slope_of_penalty(x @ (weight.requires_grad_() * mask).T, weight)
    torch.testing.assert_close(slope_of_penalty(layer(x), layer.values), wanted, rtol=1e-4, atol=1e-4)


def test_the_weight_stands_in_for_a_dense_one(device):
    dense, mask = pruned((12, 16), (4, 8), device=device)
    layer, x = BlockSparseLinear.from_dense(dense, block=(4, 8)), torch.randn(3, 16, device=device)
    weight = layer.weight
    assert (weight.shape, weight.dtype, weight.device, weight.requires_grad) == (
        dense.shape,
        dense.dtype,
        x.device,
        True,
    )
    assert weight.T.equal(dense.T) and torch.cat([weight, weight])[12:].equal(dense) and weight.data.equal(dense)
    torch.nn.functional.linear(x, weight).sum().backward()
    (x @ weight.T).sum().backward()
    torch.testing.assert_close(layer.values.grad.sum(), (2 * x.sum(0) * mask).sum())
    torch.nn.init.constant_(layer.weight, 2)
    layer.weight.data.mul_(3)
    assert layer.to_dense().equal(6.0 * mask)
    layer.weight.data = dense
    assert layer.to_dense().equal(dense)


@torch.no_grad()
def test_pytorchs_fused_encoder_calls_the_layer():
    model = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(32, 4, 48, batch_first=True), 2).eval()
    x, padding = torch.randn(2, 5, 32), torch.tensor([[False] * 5, [False] * 3 + [True] * 2])
    wanted = model(x, src_key_padding_mask=padding)
    for layer in model.layers:
        for owner, name in ((layer, "linear1"), (layer, "linear2"), (layer.self_attn, "out_proj")):
            old = getattr(owner, name)
            setattr(owner, name, BlockSparseLinear.from_dense(old.weight, old.bias, block=(8, 8)))
    torch.testing.assert_close(model(x, src_key_padding_mask=padding)[~padding], wanted[~padding])


@pytest.mark.parametrize("assign", [True, False])
def test_a_layer_from_the_meta_device_takes_a_state(assign):
    real = BlockSparseLinear.from_dense(torch.randn(20, 16), torch.randn(20), block=(8, 8), density=0.5)
    with torch.device("meta"):
        dense = torch.nn.Linear(16, 20)
        layer = BlockSparseLinear.from_dense(dense.weight, dense.bias, block=(8, 8), density=0.5)
        assert layer(torch.empty(3, 16)).shape == (3, 20)
    (layer if assign else layer.to_empty(device="cpu")).load_state_dict(real.state_dict(), assign=assign)
    assert layer(torch.eye(16)).equal(real(torch.eye(16)))


def test_a_layer_refuses_the_state_of_another_shape_and_keeps_its_own():
    def made(columns, density):
        return BlockSparseLinear.from_dense(torch.randn(16, columns), block=(8, 8), density=density)

    layer = made(32, 0.5)
    before = layer.to_dense()
    far_state = made(64, 0.25).state_dict() | {"col_indices": torch.tensor([0, 7, 0, 7])}
    del far_state["shape"]
    for state in (made(16, 1).state_dict(), made(31, 0.5).state_dict(), made(32, 1).state_dict(), far_state):
        with pytest.raises(RuntimeError, match="another shape"):
            layer.load_state_dict(state)
    assert layer.to_dense().equal(before)
    other = made(32, 0.5)
    layer.load_state_dict({name: tensor for name, tensor in other.state_dict().items() if name != "shape"})
    assert layer.to_dense().equal(other.to_dense())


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
BATCH = torch.stack([EYE, EYE]).to_sparse_bsr((2, 2))


def with_columns(columns):
    return torch.sparse_bsr_tensor([0, 1, 2], columns, SPARSE.values(), (4, 4), check_invariants=False)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: bsr_matmul(EYE, EYE), TypeError, "two dense"),
        (lambda: bsr_matmul(SPARSE, EYE[:2].to_sparse_csr()), ValueError, "b: expected 4 rows"),
        (lambda: bsr_matmul(SPARSE, EYE, activation="tanh"), ValueError, "activation"),
        (lambda: bsr_matmul(SPARSE, EYE, bias=EYE[:3]), ValueError, "bias"),
        (lambda: bsr_matmul(BATCH, torch.ones(3, 4, 4)), ValueError, "batch axes"),
        (lambda: sampled_matmul(EYE, EYE, EYE), TypeError, "pattern"),
        (lambda: sampled_matmul(EYE[:2], EYE, SPARSE), ValueError, "product is"),
        (lambda: sampled_matmul(EYE[:, :3], EYE, SPARSE), ValueError, "b: expected 3 rows"),
        (lambda: bsr_matmul(EYE[None].to_sparse(), EYE), NotImplementedError, "a: .* COO tensor of 2 axes"),
        (lambda: BlockSparseLinear(EYE.to_sparse()), TypeError, "weight: expected a BSR or CSR"),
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
