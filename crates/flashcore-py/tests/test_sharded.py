"""DTensors, and Transformers' parallel models, in processes that talk over the loopback interface."""

from datetime import timedelta

import flashcore
import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.debug import CommDebugMode
from torch.nn.functional import scaled_dot_product_attention as stock
from torch.testing import assert_close


def assert_as_whole(function, mesh, tensors, placements, stays_local=True):
    """`placements` has a list for each tensor. Results and gradients equal those of the plain tensors."""
    whole = [x.clone().requires_grad_() for x in tensors]
    parts = [distribute_tensor(x, mesh, own).requires_grad_() for x, own in zip(tensors, placements, strict=True)]
    with CommDebugMode() as traffic:
        out = function(*parts)
    assert (traffic.get_total_counts() == 0) == stays_local
    wanted = function(*whole)
    assert_close(out.full_tensor(), wanted)
    out.full_tensor().square().sum().backward()
    wanted.square().sum().backward()
    for part, tensor in zip(parts, whole, strict=True):
        assert_close(part.grad.full_tensor(), tensor.grad, rtol=1e-4, atol=1e-4)


def check_attention(mesh):
    def attend(*tensors):
        return flashcore.scaled_dot_product_attention(*tensors, enable_gqa=True)

    batch, heads, rows, everywhere = ([placement] for placement in (Shard(0), Shard(1), Shard(2), Replicate()))
    q, k, v, bias = torch.randn(2, 4, 6, 8), torch.randn(2, 2, 10, 8), torch.randn(2, 2, 10, 4), torch.randn(4, 6, 10)
    for cut in (batch, heads, everywhere):
        assert_as_whole(attend, mesh, (q, k, v, bias), [cut] * 3 + [everywhere])
    assert_as_whole(attend, mesh, (q, k[:, :1], v[:, :1]), [heads, everywhere, everywhere])
    assert_as_whole(attend, mesh, (q, k, v), [rows] * 3, stays_local=False)
    assert_as_whole(attend, mesh, (q[:, :3], q[:, 1:], q[:, 1:]), [heads] * 3, stays_local=False)

    slopes = torch.rand(4)

    def flash(q, k, sinks):
        out, lse, _ = flashcore.flash_attn_func(q, k, k, alibi_slopes=slopes, sinks=sinks, return_attn_probs=True)
        return out * lse.mT.unsqueeze(-1)

    assert_as_whole(flash, mesh, (q.transpose(1, 2), k.transpose(1, 2), torch.randn(4)), [[Shard(2)]] * 2 + [batch])
    with flashcore.install(), flashcore.explain() as lines:
        assert_as_whole(lambda *x: stock(*x, is_causal=True), mesh, (q, q, q), [heads] * 3)
    assert lines and "left to PyTorch" not in "".join(lines)
    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True)
    assert_close(compiled(*(distribute_tensor(x, mesh, heads) for x in (q, k, v))).full_tensor(), attend(q, k, v))

    same = DTensor.from_local(torch.arange(64.0).view(1, 1, 8, 8) / 64, mesh, heads)
    first, second = flashcore.scaled_dot_product_attention(same, same, same, dropout_p=0.5).full_tensor()[0]
    assert not first.equal(second)


def check_products(mesh):
    offs = torch.tensor([3, 3, 9], dtype=torch.int32)
    a, b, bias = torch.randn(9, 16), torch.randn(3, 16, 8), torch.randn(3, 8)

    def multiply(a, b, bias=None, activation=None):
        return flashcore.grouped_mm(a, b, offs=offs, bias=bias, activation=activation)

    assert_as_whole(lambda *x: multiply(*x, "gelu"), mesh, (a, b, bias), [[Replicate()], [Shard(2)], [Shard(1)]])
    assert_as_whole(multiply, mesh, (a, b), [[Shard(1)], [Shard(1)]])
    assert_as_whole(multiply, mesh, (a, b), [[Replicate()], [Shard(0)]], stays_local=False)


def check_models(folder):
    name = flashcore.register_with_transformers()
    tokens = torch.randint(2, 40, (2, 7))
    load = transformers.AutoModelForCausalLM.from_pretrained
    eager = load(folder, attn_implementation="eager", experts_implementation="eager")
    wanted = eager(tokens, labels=tokens)
    wanted.loss.backward()
    for exchange in ("all_to_all", "all_reduce"):
        config = transformers.DistributedConfig(tp_size=2, ep_size=2, ep_implementation=exchange)
        ours = load(folder, attn_implementation=name, experts_implementation="flashcore", distributed_config=config)
        assert isinstance(ours.model.layers[0].mlp.experts.down_proj, DTensor)
        got = ours(tokens, labels=tokens)
        assert_close(got.logits, wanted.logits, rtol=1e-4, atol=1e-4)
        got.loss.backward()
        for key, weight in ours.named_parameters():
            gradient = weight.grad.full_tensor() if isinstance(weight.grad, DTensor) else weight.grad
            assert_close(gradient, eager.get_parameter(key).grad, rtol=1e-3, atol=1e-4, msg=f"{exchange}: {key}")


def check_two_axes(mesh):
    q, k = torch.randn(2, 4, 6, 8), torch.randn(2, 2, 10, 8)
    both = [Shard(0), Shard(1)]
    placements = [both, both, both, [Replicate(), Replicate()]]
    tensors = (q, k, k, torch.randn(4, 6, 10))
    assert_as_whole(lambda q, k, v, bias: flashcore.attention(q, k, v, mask=bias), mesh, tensors, placements)


def as_member(rank, shape, rendezvous, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{rendezvous}", timedelta(seconds=120), torch.Size(shape).numel(), rank)
    torch.manual_seed(0)
    mesh = init_device_mesh("cpu", shape)
    if folder is not None:
        check_models(folder)
    elif len(shape) == 2:
        check_two_axes(mesh)
    else:
        check_attention(mesh)
        check_products(mesh)
    dist.destroy_process_group()


@pytest.fixture
def spawn(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")

    def run(shape, folder=None):
        torch.multiprocessing.spawn(as_member, (shape, tmp_path / "rendezvous", folder), torch.Size(shape).numel())

    return run


@pytest.mark.parametrize("shape", [(2,), pytest.param((2, 2), marks=pytest.mark.full)])
def test_dtensors(shape, spawn):
    spawn(shape)


@pytest.mark.full
def test_tensor_and_expert_parallelism(spawn, tmp_path):
    sizes = {"vocab_size": 40, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_local_experts": 4, "initializer_range": 0.3}
    transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes)).save_pretrained(tmp_path / "model")
    spawn((2,), tmp_path / "model")
