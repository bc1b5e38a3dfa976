"""Products with 8-bit and 4-bit weights, against their exact values."""

import copy
import doctest

import flashcore
import pytest
import torch
import torch.nn.functional as F
from flashcore import BlockSparseLinear, bsr_matmul, grouped_mm
from formats import E2M1X2, E4M3, E8M0, fp4, fp8, mxfp4, spread, through_a_file
from reference import assert_rounded
from torch import nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

SIZES = [5, 0, 20, 1]
TOKENS = sum(SIZES)
SHAPE = (len(SIZES), 80, 160)


def experts(kind, device):
    """`grouped_mm`'s `mat_b` and keywords, and the exact `[G, K, N]`."""
    if kind == "fp8":
        values, scales, exact = fp8(SHAPE, (32, 128))
        options = {"scale_b": scales.to(device).mT, "scale_block": (128, 32)}
    elif kind == "mxfp4":
        values, scales, exact = mxfp4(SHAPE)
        options = {"scale_b": scales.to(device).view(E8M0).mT, "scale_block": (32, 1)}
    else:
        values, exact = fp4(SHAPE)
        scales, whole = (100 * torch.rand(*SHAPE[:2], SHAPE[2] // 16)).to(E4M3), 0.01 * torch.rand(SHAPE[0])
        exact = exact * spread(scales.double(), (1, 16), SHAPE) * whole.double()[:, None, None]
        options = {"scale_b": [scales.to(device).mT, whole.to(device)], "scale_block": (16, 1)}
    values = values.to(device)
    options["offs"] = torch.tensor(SIZES, device=device).cumsum(0).int()
    return (values if kind == "fp8" else values.view(E2M1X2)).mT, options, exact.to(device).mT


def by_rows(a, b):
    return torch.cat([rows.double() @ matrix for rows, matrix in zip(a.split(SIZES), b, strict=True)])


KINDS = pytest.mark.parametrize("kind", ["fp8", "mxfp4", "nvfp4"])


@KINDS
def test_experts_and_the_gradient_of_their_tokens(kind, device, dtype):
    b, options, exact = experts(kind, device)
    x = torch.randn(TOKENS, SHAPE[2], device=device, dtype=dtype, requires_grad=True)
    out, wanted = grouped_mm(x, b, **options), by_rows(x, exact)
    assert out.dtype == dtype
    assert_rounded(out, wanted)
    upstream = torch.randn_like(out)
    assert_rounded(torch.autograd.grad(out, x, upstream)[0], by_rows(upstream, exact.mT))


@KINDS
def test_gather_bias_and_gate_fused_compiled_and_differentiated_twice(kind, device):
    b, options, exact = experts(kind, device)
    inputs = x, bias = [torch.randn(shape, device=device, requires_grad=True) for shape in ((9, SHAPE[2]), SHAPE[:2])]
    rows = torch.randint(9, (TOKENS,), device=device)

    def ours(x, b):
        return grouped_mm(x, b, bias=bias, gather=rows, activation="silu", gated=True, **options)

    sums = by_rows(x[rows], exact) + bias.repeat_interleave(torch.tensor(SIZES, device=device), 0)
    wanted = F.silu(sums[:, :40]) * sums[:, 40:]
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        assert_rounded(ours(x, b), wanted)
    assert counter.get_total_flops() == 2 * TOKENS * SHAPE[1] * SHAPE[2]

    def derivatives(out):
        first = torch.autograd.grad(out.sum(), inputs, create_graph=True)
        return [*first, *torch.autograd.grad(first[0].square().sum(), inputs, retain_graph=True)]

    exact_derivatives = derivatives(wanted)
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True)(x, b)
    got = [*derivatives(ours(x, b)), *torch.autograd.grad(compiled.sum(), inputs)]
    for derivative, value in zip(got, exact_derivatives + exact_derivatives[:2], strict=True):
        assert_close(derivative, value, rtol=0, atol=2e-5 * value.abs().max().item())


def test_a_matrix_for_each_batch_under_autocast(device):
    b, options, exact = experts("mxfp4", device)
    x = torch.randn(SHAPE[0], 3, SHAPE[2], device=device)
    with torch.autocast(device, torch.bfloat16):
        out = grouped_mm(x, b, **options | {"offs": None})
    assert out.dtype == torch.bfloat16
    assert_rounded(out, x.bfloat16().double() @ exact)


def test_only_the_gradient_of_scales_is_refused():
    b, options, exact = experts("fp8", "cpu")
    x, scales = torch.randn(TOKENS, SHAPE[2], requires_grad=True), options["scale_b"].requires_grad_()
    out = grouped_mm(x, nn.Parameter(b), **options)
    assert_rounded(torch.autograd.grad(out.sum(), x, retain_graph=True)[0], by_rows(torch.ones_like(out), exact.mT))
    with pytest.raises(NotImplementedError, match="scale_b: scales have no gradient"):
        torch.autograd.grad(out.sum(), scales)


CODES = torch.zeros(2, 8, 32, dtype=torch.uint8).view(E2M1X2).mT
SCALES = torch.ones(2, 2, 8)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"scale_b": SCALES[:, :1]}, ValueError, r"scale_b: expected shape \[2, 2, 8\].*got \[2, 1, 8\]"),
        ({"scale_b": SCALES[0]}, ValueError, "scale_b: expected 3 axes"),
        ({"scale_b": SCALES.half()}, TypeError, "scale_b: expected float32"),
        ({"scale_b": SCALES.byte()}, TypeError, "scale_b: expected float32"),
        ({"scale_b": None}, TypeError, "scale_b: expected a torch.Tensor"),
        ({"scale_b": None, "scale_block": None}, TypeError, "scale_b: expected scales"),
        ({"scale_b": [SCALES] * 3}, ValueError, "scale_b: expected block scales"),
        ({"scale_b": [SCALES, torch.ones(3)]}, ValueError, "scale_b: expected a global scale"),
        ({"scale_b": [SCALES, torch.ones(2).half()]}, TypeError, "scale_b: expected type f32"),
        ({"scale_block": None}, ValueError, "scale_block: expected"),
        ({"scale_block": (32, 0)}, ValueError, "scale_block: expected"),
        ({"scale_block": (16, 1)}, ValueError, "scale_b: expected shape.*scale_block"),
        ({"mat_b": CODES.view(torch.uint8)}, TypeError, "mat_b: expected float8_e4m3fn"),
        ({"mat_b": CODES.view(torch.uint8).contiguous().view(E2M1X2)}, ValueError, "mat_b: expected 4-bit values"),
        ({"mat_a": torch.ones(4, 32)}, ValueError, "mat_b: expected 32 rows"),
        ({"mat_a": torch.ones(4, 64).to(E4M3)}, TypeError, "mat_a: expected type f16"),
    ],
)
def test_mistakes_name_the_argument(arguments, error, message):
    right = {"mat_a": torch.ones(4, 64), "mat_b": CODES, "scale_b": SCALES, "scale_block": (32, 1)}
    with pytest.raises(error, match=message):
        grouped_mm(**right | arguments, offs=torch.tensor([1, 4]))


def test_sparse_blocks_in_any_order_on_either_side(device):
    values, scales, exact = (x.to(device) for x in fp8((3, 16, 32), (16, 32)))
    indices = [torch.tensor(x, device=device) for x in ([0, 2, 3], [1, 0, 1])]
    a = torch.sparse_bsr_tensor(*indices, values, (32, 64), check_invariants=False)
    dense = torch.cat((torch.cat((exact[1], exact[0]), 1), F.pad(exact[2], (32, 0))))
    x = torch.randn(64, 32, device=device)
    assert_rounded(bsr_matmul(a, x, scale_a=scales.flatten()), dense @ x.double())
    assert_rounded(bsr_matmul(x, a, scale_b=scales.flatten()), x.double() @ dense)
    assert_rounded(BlockSparseLinear(a, scales=scales.flatten())(x.T), x.T.double() @ dense.T)
    with pytest.raises(TypeError, match="scale_a: expected scales"):
        bsr_matmul(a, x)
    with pytest.raises(ValueError, match="scale_b: it needs a sparse factor"):
        bsr_matmul(a, x, scale_b=scales.flatten())


def sparse_layer(device="cpu", dtype=torch.float32):
    weight, bias = (torch.randn(shape, device=device, dtype=dtype) for shape in ((70, 96), 70))
    return BlockSparseLinear.from_dense(weight, bias, block=(32, 32), density=0.6)


def exact_weight(layer):
    return layer.dense_weight(layer.values.double() * layer.scales.double()[:, None, None])


def test_a_quantized_layer_and_its_gradients(device, dtype):
    layer = sparse_layer(device, dtype)
    wide = layer.to_dense().detach()
    layer.quantize()
    assert (layer.values.dtype, layer.weight.dtype, layer.values.requires_grad) == (E4M3, dtype, False)
    exact = exact_weight(layer)
    assert_close(exact, wide.double(), rtol=2**-4, atol=1e-4)
    x = torch.randn(2, 5, 96, device=device, dtype=dtype, requires_grad=True)
    for run in (layer, torch.compile(layer, backend="aot_eager", fullgraph=True)):
        out = run(x)
        assert_rounded(out, x.double() @ exact.T + layer.bias.double())
        upstream = torch.randn_like(out)
        of_x, of_bias = torch.autograd.grad(out, (x, layer.bias), upstream)
        assert_rounded(of_x, upstream.double() @ exact)
        assert_rounded(of_bias, upstream.double().sum((0, 1)))


def test_a_quantized_layer_is_cast_copied_and_loaded_with_its_scales():
    model, x = nn.Sequential(sparse_layer().quantize()), torch.randn(3, 96)
    wanted, state = model(x), copy.deepcopy(model.state_dict())
    assert state["0.weight"].tolist() == [3]
    blank = nn.Sequential(sparse_layer())
    plain_state, plain_result = copy.deepcopy(blank.state_dict()), blank(x)
    blank.load_state_dict(state)
    on_meta = nn.Sequential(sparse_layer("meta"))
    on_meta.load_state_dict(state, assign=True)
    for other in (blank, on_meta, copy.deepcopy(model), through_a_file(model)):
        assert other[0].values.dtype == E4M3 and other(x).equal(wanted)
    blank.load_state_dict(plain_state)
    assert blank(x).equal(plain_result) and "0.scales" not in blank.state_dict()
    with pytest.raises(TypeError, match="scales: expected one for each block"):
        blank.load_state_dict({key: tensor for key, tensor in state.items() if key != "0.scales"}, strict=False)

    layer = model.to(torch.bfloat16)[0]
    assert (layer.values.dtype, layer.weight.dtype) == (E4M3, torch.bfloat16) and layer.scales.equal(state["0.scales"])
    assert_rounded(model(x.bfloat16()), wanted.double())


def test_writing_to_a_quantized_weight_widens_the_layer():
    layer = sparse_layer().quantize()
    wanted = 2 * layer.to_dense()
    with pytest.warns(UserWarning, match="was widened"):
        layer.weight.data *= 2
    assert layer.values.dtype == torch.float32 and layer.to_dense().equal(wanted)


@pytest.mark.parametrize("name", ["grouped_mm", "bsr_matmul", "sampled_matmul", "BlockSparseLinear"])
def test_the_example_in_a_products_help(name):
    scope = {"torch": torch, name: getattr(flashcore, name)}
    example = doctest.DocTestParser().get_doctest(scope[name].__doc__, scope, name, None, 0)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted and not failed
