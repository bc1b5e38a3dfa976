"""Faults, memory and graphs on PyTorch's CUDA tensors. They need a GPU or a stand-in, so they run only by name."""

import contextlib
import gc
import threading

import flashcore
import pytest
import torch
from flashcore import _patterns
from reference import assert_rounded
from torch.nn.functional import scaled_dot_product_attention as stock


@pytest.fixture(autouse=True)
def no_fault_is_left():
    yield
    with contextlib.suppress(ValueError):
        flashcore.check_lengths()


def halves(*shape):
    return torch.randn(shape).half().cuda()


def sparse_layer():
    return flashcore.BlockSparseLinear.from_dense(halves(128, 128) / 8, block=(64, 64), density=0.5)


def decode_past_the_cache(length=33, new=()):
    q, caches, lengths = halves(2, 1, 2, 64), halves(2, 2, 32, 2, 64), torch.tensor([5, length]).int().cuda()
    return flashcore.flash_attn_with_kvcache(q, *caches, *new, cache_seqlens=lengths).cpu()


@pytest.mark.parametrize("later", ["attention", "layer", "switch"])
def test_any_later_call_from_any_thread_raises_a_fault_once(later):
    x, layer = halves(1, 2, 8, 128), sparse_layer()
    calls = {
        "attention": lambda: flashcore.flash_attn_func(x, x, x),
        "layer": lambda: layer(x),
        "switch": lambda: stock(x, x, x),
    }
    thread = threading.Thread(target=decode_past_the_cache)
    thread.start()
    thread.join()
    with flashcore.install():
        with pytest.raises(ValueError, match="^cache_seqlens: .* sequence 1, in an earlier call"):
            calls[later]()
        calls[later]()
    flashcore.check_lengths()


@pytest.mark.parametrize("length", [-1, 32])
def test_an_append_outside_the_cache_gives_nan(length):
    # A fast GPU finds the append's fault before attention is queued, which then raises it.
    with pytest.raises(ValueError, match="cache_seqlens"):
        out = decode_past_the_cache(length, halves(2, 2, 1, 2, 64))
        assert out[0].isfinite().all() and out[1].isnan().all()
        flashcore.check_lengths()


def test_a_workspace_comes_from_pytorch_and_its_lack_is_pytorchs_error():
    q, cache = halves(1, 1, 2, 64), halves(1, 2048, 1, 64)
    flashcore.flash_attn_with_kvcache(q, cache, cache)
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    flashcore.flash_attn_with_kvcache(q, cache, cache)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before + 2

    hoard = [torch.empty_like(q)]
    torch.cuda.set_per_process_memory_fraction(1e-9)
    try:
        for size in (1 << 20, 1 << 16, 1 << 12, 1 << 9):
            with pytest.raises(torch.OutOfMemoryError):
                while True:
                    hoard.append(torch.empty(size, dtype=torch.uint8, device="cuda"))
        # There is room for the output alone.
        del hoard[0]
        with pytest.raises(torch.OutOfMemoryError, match="cannot allocate"):
            flashcore.flash_attn_with_kvcache(q, cache, cache)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@torch.no_grad()
def test_a_graph_takes_a_pattern_that_it_has_not_seen_and_keeps_its_indices():
    layer, x, graph = sparse_layer(), halves(8, 128), torch.cuda.CUDAGraph()
    wanted = x.cpu().double() @ layer.to_dense().cpu().double().T
    with torch.cuda.graph(graph):
        out = layer(x)
    address = layer.col_indices.data_ptr()
    for _ in range(3):
        layer.load_state_dict(layer.state_dict())
        assert layer.col_indices.data_ptr() != address
    graph.replay()
    assert_rounded(out.cpu(), wanted)


@torch.no_grad()
def test_a_graph_that_makes_its_own_indices_is_refused():
    layer, x = sparse_layer(), halves(8, 128)
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match="indices it writes or copies"):
        torch.func.functional_call(layer, {"col_indices": layer.col_indices.clone()}, x)


def test_a_batch_of_samples_is_multiplied_with_its_patterns_plans_and_no_wait():
    pattern = torch.block_diag(*torch.ones(2, 32, 32)).half().to_sparse_bsr((32, 32)).cuda()
    a, b, c = (halves(3, 64, 64) / 4 for _ in range(3))
    flashcore.bsr_matmul(flashcore.sampled_matmul(a, b, pattern), c)
    gc.collect()
    known = set(_patterns._entries)
    torch.cuda.set_sync_debug_mode("error")
    try:
        samples = flashcore.sampled_matmul(a, b, pattern)
        out = flashcore.bsr_matmul(samples, c)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert set(_patterns._entries) == known
    assert_rounded(out.cpu(), samples.cpu().to_dense().double() @ c.cpu().double())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_indices_that_change_in_place_are_seen(mode):
    with mode():
        a = torch.block_diag(*torch.ones(2, 32, 32)).half().to_sparse_bsr((32, 32)).cuda()
        layer, x = flashcore.BlockSparseLinear(a), halves(64, 64)
        for columns, multiply in [
            (a.col_indices, lambda: flashcore.bsr_matmul(a, x)),
            (lambda: layer.col_indices, lambda: layer(x).T),
        ]:
            before = multiply()
            columns().copy_(torch.tensor([1, 0]))
            assert multiply().equal(before.roll(32, 0))
