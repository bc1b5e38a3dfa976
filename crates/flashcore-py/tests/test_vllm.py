"""The parts of the vLLM back end that work on tensors, on each device and without vLLM. `vllm_checks` has the rest."""

import importlib
import sys
from types import SimpleNamespace

import pytest
import torch
from flashcore._kv_cache import Update, append
from flashcore._vllm.cache import in_own_type, write_slots
from reference import assert_rounded, flash_reference

PAGES, PAGE_SIZE, HEADS = 4, 8, 2


@pytest.mark.parametrize("name", ["auto", "fp8", "fp8_e5m2"])
@pytest.mark.parametrize("heads_first", [False, True])
def test_only_the_slots_are_written(heads_first, name, device):
    shape = (PAGES, HEADS, PAGE_SIZE, 48) if heads_first else (PAGES, PAGE_SIZE, HEADS, 48)
    stored = torch.zeros(shape, dtype=torch.bfloat16 if name == "auto" else torch.uint8, device=device)
    cache = in_own_type(stored.transpose(1, 2) if heads_first else stored, name)
    # The last token has no slot, as when a graph has padded the batch.
    new = torch.randn(6, HEADS, 48).bfloat16()
    slots = torch.tensor([9, -1, 31, 16, -1])
    scales = (
        (None, None) if name == "auto" else (torch.tensor(0.5, device=device), torch.tensor([2.0, 0.25]).to(device))
    )
    write_slots(cache, *new.to(device).split([32, 16], -1), slots.to(device), *scales)

    divisors = torch.ones(HEADS, 48)
    if name != "auto":
        divisors[:, :32], divisors[:, 32:] = 0.5, scales[1].cpu()[:, None]
    wanted = torch.zeros(PAGES * PAGE_SIZE, HEADS, 48)
    wanted[slots[slots >= 0]] = (new[:5][slots >= 0] / divisors).to(cache.dtype).float()
    assert cache.cpu().float().equal(wanted.view(cache.shape))


@pytest.fixture
def attention(monkeypatch):
    """FlashCore's module, over empty base classes."""
    kinds = SimpleNamespace(DECODER="decoder", ENCODER="encoder", ENCODER_ONLY="encoder_only")
    bases = SimpleNamespace(AttentionImpl=object, AttentionMetadataBuilder=object, AttentionType=kinds)
    monkeypatch.setitem(sys.modules, "vllm.v1.attention.backend", bases)
    yield importlib.import_module("flashcore._vllm.attention")
    del sys.modules["flashcore._vllm.attention"]


@pytest.mark.parametrize("name", ["auto", "fp8"])
def test_padded_steps_from_the_same_buffers(name, attention, device):
    """On a GPU they replay one graph, which was captured with no request."""

    def zeros(*shape, dtype=torch.int32):
        return torch.zeros(shape, dtype=dtype, device=device)

    room, size = 16, 32
    q, k, v, out = (zeros(room, heads, size, dtype=torch.float16) for heads in (4, HEADS, HEADS, 4))
    cache = zeros(PAGES + 1, PAGE_SIZE, HEADS, 2 * size, dtype=torch.float16 if name == "auto" else torch.uint8)
    table = torch.tensor([[3, 1], [2, 4], [0, 0]], dtype=torch.int32)
    step = attention.Step(
        room, room, 16, zeros(4), zeros(3), table.to(device), zeros(room, dtype=torch.int64) - 1, True
    )
    layer = SimpleNamespace(_k_scale=torch.tensor(0.5).to(device), _v_scale=torch.tensor(2.0).to(device))
    impl = attention.PagedAttention(4, size, size**-0.5, HEADS, None, 6, name)

    def run():
        impl.do_kv_cache_update(layer, k, v, cache.transpose(1, 2), step.slot_mapping)
        impl.forward(layer, q, k, v, cache.transpose(1, 2), step, out)

    replay = run
    if device == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            run()
        replay = graph.replay

    whole = [torch.randn(2, 16, heads, size).half() for heads in (4, HEADS, HEADS)]
    stored = whole[1:]
    if name == "fp8":
        stored = [
            (x / scale).to(torch.float8_e4m3fn).float() * scale for x, scale in zip(stored, (0.5, 2), strict=True)
        ]
    wanted = flash_reference(whole[0], *stored, causal=True, window_size=(5, 0))[0]
    for first, second in [(range(11), range(3)), (range(11, 12), range(3, 13)), (range(12, 13), range(13, 14))]:
        requests, places = torch.tensor([0] * len(first) + [1] * len(second)), torch.tensor([*first, *second])
        count = len(places)
        for buffer, source in zip((q, k, v), whole, strict=True):
            buffer.fill_(torch.nan)[:count] = source[requests, places].to(device)
        slots = table[requests, places // PAGE_SIZE] * PAGE_SIZE + places % PAGE_SIZE
        step.slot_mapping.fill_(-1)[:count] = slots.to(device)
        step.query_start_loc.copy_(torch.tensor([0, len(first), count, count]))
        step.seq_lens.copy_(torch.tensor([first.stop, second.stop, 0]))
        replay()
        assert_rounded(out[:count].cpu(), wanted[requests, places])


@pytest.mark.parametrize("length, page", [(0, 1), (1, -1)])
def test_only_no_keys_and_no_page_together_mark_padding(length, page):
    new, cache = torch.ones(1, 1, 1, 8), torch.zeros(2, 2, 1, 1, 8)
    lengths, pages = torch.tensor([length], dtype=torch.int32), torch.tensor([[page]], dtype=torch.int32)
    with pytest.raises(ValueError, match="kv_lens|page_table"):
        append(Update(*cache, new, new, lengths, pages))
