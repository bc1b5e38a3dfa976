"""The native module's GPU path, on the emulator or any other CUDA driver. It needs one, so it runs only by name."""

import ctypes
import os

import pytest
import torch
from driver_tensors import DriverTensor, call, create, stream
from flashcore import _native, check_lengths
from flashcore._call import Call
from flashcore._kv_cache import Update
from reference import assert_rounded, flash_reference


def random(*shape):
    return DriverTensor(torch.randn(shape).half())


def int32(values):
    return DriverTensor(torch.tensor(values, dtype=torch.int32))


def attend(out, q, k, v, kv_lens=None, table=None):
    _native.attention(1, Call(q, k, v, after=0).with_inputs(kv_lens=kv_lens, page_table=table), out, None)


def test_the_wheels_of_nvrtc_are_searched_and_none_is_forced():
    assert "site-packages/nvidia/" in os.environ["FLASHCORE_NVRTC_PATH"] and "FLASHCORE_NVRTC" not in os.environ


def test_attention_honours_offsets_and_strides():
    q, k, v = map(DriverTensor, torch.randn(2, 70, 3, 2, 64).half()[:, 1:].unbind(2))
    out = random(2, 69, 2, 64)
    attend(out, q, k, v)
    assert_rounded(out.read(), flash_reference(q.host, k.host, v.host, causal=True)[0])
    with pytest.raises(ValueError, match="k: expected a tensor on cuda:0, got one on cpu"):
        attend(out, q, k.host, v)


def test_a_graph_of_the_current_stream_outlives_the_cache_of_plans():
    k_cache, v_cache, lengths, table = random(4, 16, 2, 64), random(4, 16, 2, 64), int32([20]), int32([[3, 1]])
    q, new = random(1, 1, 2, 64), random(1, 1, 2, 64)

    def decode(out, new):
        _native.append(1, Update(k_cache, v_cache, new, new, lengths, table))
        attend(out, q, k_cache, v_cache, lengths, table)

    decode(random(1, 1, 2, 64), q)
    out, graph = DriverTensor(torch.zeros_like(q.host)), ctypes.c_void_p()
    call("cuStreamBeginCapture_v2", stream, 0)
    decode(out, new)
    call("cuStreamEndCapture", stream, ctypes.byref(graph))
    assert out.read().eq(0).all(), "the work went into the graph, and has not run"
    for pages in range(3, 40):
        attend(random(1, 1, 2, 64), q, k_cache, v_cache, lengths, int32([[0] * pages]))

    call("cuGraphLaunch", create("cuGraphInstantiateWithFlags", graph, ctypes.c_uint64(0)), stream)
    k, v = (cache.read()[[3, 1]].flatten(0, 1)[None, :20] for cache in (k_cache, v_cache))
    assert k[:, 19:].equal(new.host) and v[:, 19:].equal(new.host)
    assert_rounded(out.read(), flash_reference(q.host, k, v)[0])

    attend(out, q, k_cache, v_cache, lengths, int32([[3, 4]]))
    with pytest.raises(ValueError, match="block_table"):
        check_lengths()
    check_lengths()


def test_padding_as_lengths_is_warmed_up_explained_and_run():
    q, k, v = random(2, 70, 2, 64), random(2, 70, 2, 64), random(2, 70, 2, 64)
    out = random(2, 70, 2, 64)
    call = Call(q, k, v).with_inputs(kv_starts=int32([9, 0]), kv_lens=int32([70, 33]))
    _native.warm_up(1, call)
    assert _native.explain(1, call).startswith("sm90_attention")
    _native.attention(1, call, out, None)
    for row, keys in enumerate([slice(9, 70), slice(33)]):
        assert_rounded(out.read()[row], flash_reference(q.host[row], k.host[row, keys], v.host[row, keys])[0])


def test_a_grouped_product():
    x, experts, out = random(24, 64), random(2, 64, 32), random(24, 32)
    _native.grouped(1, out, x, experts, DriverTensor(torch.tensor([5, 24], dtype=torch.int32)), None, None, "", False)
    parts = zip(x.host.double().split([5, 19]), experts.host.double(), strict=True)
    assert_rounded(out.read(), torch.cat([rows @ expert for rows, expert in parts]))
    _native.grouped(1, out, x, experts, DriverTensor(torch.tensor([5, 25], dtype=torch.int32)), None, None, "", False)
    with pytest.raises(ValueError, match="^offs: "):
        _native.check_lengths()


def test_a_layers_products():
    indices = torch.tensor([0, 1, 2], dtype=torch.int32), torch.tensor([1, 0], dtype=torch.int32)
    pattern = _native.Pattern((64, 64), (32, 32), *indices)
    values, x, y, gradient = random(2, 32, 32), random(24, 64), random(24, 64), random(2, 32, 32)
    weight = torch.block_diag(*values.host.double()).roll(32, dims=1)
    pattern.multiply(1, y, values, x, None, False, True)
    assert_rounded(y.read(), x.host.double() @ weight.T)
    pattern.sample(1, gradient, DriverTensor(y.host.T), x)
    assert_rounded(gradient.read(), (y.host.double().T @ x.host.double()).to_sparse_bsr((32, 32)).values()[[1, 2]])
