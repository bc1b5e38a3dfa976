"""Calls that bypass PyTorch's dispatcher behave as those that go through it, and what they keep stays bounded."""

import contextlib
import weakref

import flashcore
import pytest
import torch
from flashcore import _patterns
from flashcore._permute import permute, unpermute
from reference import assert_rounded
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint


class Dispatching(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        return operator(*arguments, **(options or {}))


def attend(x, sinks):
    return flashcore.attention(x, x, x, causal=True, sinks=sinks, return_lse=True)


@pytest.mark.parametrize("name", ["plain", "autocast", "default device"])
def test_both_routes_give_the_same_bits(name, device):
    x, sinks = torch.randn(1, 2, 9, 64).half().to(device).requires_grad_(), torch.randn(2).to(device).requires_grad_()
    layer = flashcore.BlockSparseLinear.from_dense(torch.randn(32, 64).half().to(device), block=(16, 16), density=0.5)
    contexts = {
        "autocast": lambda: torch.autocast(device, torch.bfloat16),
        "default device": lambda: torch.device("meta"),
    }

    def results(mode):
        with contexts.get(name, contextlib.nullcontext)(), mode():
            out, lse = attend(x, sinks)
            y = layer(out)
        return y, *torch.autograd.grad(y.float().square().sum() + lse.sum(), (x, sinks, layer.values))

    torch.testing.assert_close(results(contextlib.nullcontext), results(Dispatching), rtol=0, atol=0)


def test_the_default_device_holds_again_after_a_call_and_after_an_error():
    x = torch.randn(1, 2, 9, 8)
    with torch.device("meta"):
        assert flashcore.scaled_dot_product_attention(x, x, x).is_cpu and torch.empty(1).is_meta
        with pytest.raises(ValueError, match="^key"):
            flashcore.scaled_dot_product_attention(x, x[..., :4], x)
        assert torch.empty(1).is_meta


def test_a_checkpoint_frees_the_inputs_of_attention():
    seen = []

    def block(x):
        doubled = 2 * x
        seen.append(weakref.ref(doubled.untyped_storage()))
        return attend(doubled, None)[0]

    x = torch.randn(1, 2, 9, 8, requires_grad=True)
    out = checkpoint(block, x, use_reentrant=False)
    assert seen[0]() is None
    assert torch.autograd.grad(out.sum(), x)[0].equal(torch.autograd.grad(block(x).sum(), x)[0])


def test_a_layer_takes_a_batch_of_gradients():
    layer = flashcore.BlockSparseLinear.from_dense(torch.randn(16, 32), block=(8, 8), density=0.5)
    jacobian = torch.autograd.functional.jacobian(layer, torch.randn(1, 32), vectorize=True)
    assert_rounded(jacobian.view(16, 32), layer.to_dense())


def test_patterns_that_are_views_of_one_buffer_are_kept_only_while_they_are_held():
    count = 3 * _patterns._MOST_DROPPED_VIEWS
    starts, columns, x = torch.tensor([0, 1]), torch.zeros(2 * count, dtype=torch.int64), torch.ones(4, 1)
    block = torch.full((1, 1, 2), 0.5)

    def matrix(at):
        return torch.sparse_bsr_tensor(starts, columns[at : at + 1], block, (1, 4), check_invariants=False)

    before = len(_patterns._entries)
    held = [matrix(at) for at in range(count)]
    for a in held:
        flashcore.bsr_matmul(a, x)
    for at in range(count, 2 * count):
        assert flashcore.bsr_matmul(matrix(at), x).item() == 1
    assert count <= len(_patterns._entries) - before <= count + _patterns._MOST_DROPPED_VIEWS


@pytest.mark.parametrize("index_type", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("tokens, top_k, experts", [(0, 2, 3), (1, 1, 1), (5, 2, 8), (333, 3, 5)])
def test_choices_are_sorted_stably_by_expert(tokens, top_k, experts, index_type, device):
    numbers = torch.randint(-1, experts + 2, (tokens, 2 * top_k), dtype=index_type)
    if index_type == torch.int64:
        numbers[::7, 0] += 1 << 32
    offsets, gather, places = (x.cpu() for x in permute(numbers.to(device)[:, ::2], experts))
    choices = numbers[:, ::2].flatten()
    groups, order = torch.where((choices >= 0) & (choices < experts), choices, experts).sort(stable=True)
    assert offsets.tolist() == torch.searchsorted(groups.long(), torch.arange(experts), right=True).tolist()
    assert gather.tolist() == (order // top_k).tolist() and places.tolist() == order.argsort().tolist()


@pytest.mark.parametrize("columns", [1, 64, 1030])
def test_results_are_summed_by_their_weights(columns, dtype, device):
    results, places, weights = torch.randn(21, columns).to(dtype), torch.randperm(21).int(), torch.rand(3, 7).mT
    out = unpermute(results.to(device), places.to(device), weights.to(device), dtype)
    assert_rounded(out.cpu(), (results.double()[places].view(7, 3, columns) * weights[..., None]).sum(1))
