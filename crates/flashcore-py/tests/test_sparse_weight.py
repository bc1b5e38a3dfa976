"""A sparse layer's `weight` beside that of an `nn.Linear` with the same zeros."""

import copy
import io
import pickle

import pytest
import torch
from flashcore import BlockSparseLinear
from torch import nn
from torch.testing import assert_close

pytestmark = pytest.mark.filterwarnings("ignore:A sparse layer gained blocks")
ROWS, COLUMNS = 14, 12
OTHER = torch.arange(ROWS * COLUMNS, dtype=torch.float32).view(ROWS, COLUMNS)


def pair(device="cpu"):
    dense = nn.Linear(COLUMNS, ROWS, device=device)
    layer = BlockSparseLinear.from_dense(dense.weight, dense.bias, block=(4, 8), density=0.5)
    dense.weight.data.copy_(layer.weight)
    return layer, dense


def add_to_data(layer):
    layer.weight.data += OTHER


def scale_the_weight(layer):
    layer.weight *= 3


def set_a_column(layer):
    layer.weight[:, 3] = 7


def cast_the_data(layer):
    layer.weight.data = layer.weight.data.double()


def write_through_an_old_view(layer):
    view = layer.weight.detach()[2:]
    layer.weight.mul_(2)
    view.add_(1)


def swap_and_restore(layer):
    old = layer.weight.data
    layer.weight.data = OTHER.clone()
    layer.weight.data = old


WRITES = [add_to_data, scale_the_weight, set_a_column, cast_the_data, write_through_an_old_view, swap_and_restore]
WRITES += [
    lambda layer: nn.init.eye_(layer.weight),
    lambda layer: nn.init.orthogonal_(layer.weight, generator=torch.Generator().manual_seed(0)),
    lambda layer: layer.weight.data[:4].zero_(),
    lambda layer: layer.weight[5].fill_(2),
    lambda layer: layer.weight.detach().mul_(2),
    lambda layer: layer.weight.T[1:3].add_(1),
    lambda layer: layer.weight.view(-1)[::5].neg_(),
    lambda layer: layer.weight.data.chunk(2)[1].copy_(OTHER[7:]),
    lambda layer: [row.mul_(at) for at, row in enumerate(layer.weight)],
    lambda layer: layer.weight.float().cpu().clamp_(min=0),
    lambda layer: layer.weight.data.data.diagonal().add_(1),
    lambda layer: torch.add(OTHER, layer.weight, out=layer.weight.data),
    lambda layer: torch._foreach_mul_([layer.weight], 2),
    lambda layer: nn.functional.relu(layer.weight, inplace=True),
    lambda layer: layer.weight.clone().zero_(),
]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("write", WRITES)
def test_a_write_does_what_it_does_to_a_dense_layer(write, mode):
    layer, dense = pair()
    values = layer.values
    with mode():
        write(layer)
        write(dense)
    assert_close(layer.to_dense(), dense.weight.detach(), rtol=0, atol=0)
    assert layer.values is values
    layer.float()(torch.eye(COLUMNS)).sum().backward()
    assert_close(layer(torch.eye(COLUMNS)), dense.float().weight.T + dense.bias)


def test_only_a_write_outside_the_blocks_adds_some_and_says_so(device, recwarn):
    layer, _ = pair(device)
    outside = layer.to_dense().eq(0)
    for initialise in (nn.init.xavier_uniform_, nn.init.trunc_normal_, nn.init.ones_, lambda w: w.data.normal_()):
        initialise(layer.weight)
        assert layer.to_dense().eq(0).equal(outside)
    layer.reset_parameters()
    layer.weight.data.mul_(2)
    assert len(layer.values) == 4 and not recwarn
    row, column = outside.nonzero()[0]
    with pytest.warns(UserWarning, match="gained blocks"):
        layer.weight.data[row, column] = 1
    assert len(layer.values) == 5


def test_a_block_that_is_given_twice_is_written_once():
    twice = torch.sparse_bsr_tensor([0, 2], [0, 0], torch.ones(2, 2, 2), (2, 2), check_invariants=False)
    layer = BlockSparseLinear(twice)
    layer.weight.data.mul_(3)
    assert layer.to_dense().equal(torch.full((2, 2), 6.0))


def test_what_cannot_reach_the_layer_is_refused():
    layer, dense = pair()
    with pytest.raises(ValueError, match="read-only"):
        layer.weight.detach().numpy()[0] = 1
    with pytest.raises(NotImplementedError, match="cannot share"):
        layer.weight = dense.weight
    with pytest.raises(NotImplementedError, match="`values`"):
        layer.weight.register_hook(print)
    with pytest.raises(TypeError, match="floating-point"):
        layer.weight.data = OTHER.long()
    with pytest.raises(RuntimeError, match="is dense"):
        layer.load_state_dict(dense.state_dict(), strict=False)
    assert layer.to_dense().equal(dense.weight)


def test_copies_of_the_weight_are_their_own():
    layer, dense = pair()
    parameter = nn.Parameter(layer.weight.detach())
    parameter.sum().backward()
    torch.optim.SGD([parameter], lr=1).step()
    assert_close(parameter, dense.weight - 1)
    for copied in (copy.deepcopy(layer.weight), pickle.loads(pickle.dumps(layer.weight.data))):
        assert type(copied) is torch.Tensor and copied.equal(dense.weight)
        copied.zero_()
    assert layer.to_dense().equal(dense.weight)
    assert f"{layer.weight[0, 0]:.3f}" == f"{dense.weight[0, 0]:.3f}"


def test_the_weight_has_the_gradient_of_its_blocks():
    layer, dense = pair()
    x = torch.randn(3, COLUMNS)
    for each in (layer, dense):
        (each(x).sum() + each.weight.T[2:].square().sum()).backward()
    assert_close(layer.weight.grad, dense.weight.grad * dense.weight.ne(0))
    layer.weight.grad = None
    assert layer.values.grad is None


def test_a_callers_own_function_passes_its_gradient_to_the_blocks():
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.x = x
            return x @ weight.T

        @staticmethod
        def backward(ctx, gradient):
            return None, gradient.T @ ctx.x

    (layer, _), x = pair(), torch.randn(3, COLUMNS)
    got, wanted = (torch.autograd.grad(out.sum(), layer.values) for out in (Product.apply(x, layer.weight), layer(x)))
    assert_close(got, wanted)


def test_compiled_code_reads_the_weight_and_may_not_write_it():
    layer, dense = pair()

    def read(layer):
        return layer.weight.view(2, 7, COLUMNS).split(3, 1)[0].to(layer.weight.dtype) @ layer.weight.data.T

    assert_close(torch.compile(read, backend="eager", fullgraph=True)(layer), read(dense))
    for write in (add_to_data, cast_the_data, lambda layer: layer.weight.data[:2].zero_()):
        with pytest.raises(NotImplementedError, match="compiled code"):
            torch.compile(write, backend="eager")(layer)


def test_a_model_with_a_layer_is_copied_pickled_traced_and_moved():
    model, x = nn.Sequential(pair()[0]), torch.randn(3, COLUMNS)
    file = io.BytesIO()
    torch.save(model, file)
    unpickled = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    blank = copy.deepcopy(model).to("meta")
    blank.load_state_dict(model.state_dict(), assign=True)
    for other in (unpickled, blank, copy.deepcopy(model).double().float(), torch.export.export(model, (x,)).module()):
        assert other(x).equal(model(x))
    assert torch.func.functional_call(model, model.state_dict(), x).equal(model(x))
    assert isinstance(unpickled[0], nn.Linear) and repr(unpickled[0]).startswith("BlockSparseLinear(")
    with pytest.raises(RuntimeError, match="size mismatch"):
        nn.Sequential(nn.Linear(COLUMNS, ROWS)).load_state_dict(model.state_dict(), strict=False)
    with pytest.raises(ValueError, match="update FlashCore"):
        model.load_state_dict(model.state_dict() | {"0.weight": torch.tensor([4.0])})
