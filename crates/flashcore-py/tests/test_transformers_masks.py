"""The masks that a model gets: eager's if it reads them, and the same attention if it does not."""

import random

import flashcore
import pytest
import torch
from flashcore._transformers import masks
from flashcore._transformers.layer import attend_for_layer
from reference import assert_rounded
from transformers import masking_utils as stock

flashcore.register_with_transformers()
LAYER = torch.nn.Module()
PADDING = torch.tensor([[False, True, True, True], [True, True, True, False]])


def random_function(generator, batch, length):
    window = generator.randint(1, 5)
    function = generator.choice(
        [
            stock.causal_mask_function,
            stock.bidirectional_mask_function,
            stock.sliding_window_causal_mask_function(window),
            stock.sliding_window_bidirectional_mask_function(window),
            stock.and_masks(stock.sliding_window_overlay(window)),
            stock.chunked_causal_mask_function(window, torch.zeros(batch, dtype=torch.long)),
            stock.or_masks(stock.causal_mask_function, lambda b, h, i, j: j < window),
        ]
    )
    if generator.random() < 0.25:
        positions = torch.arange(length) % torch.randint(2, 6, (batch, 1))
        documents = positions.eq(0).cumsum(1)
        function = stock.remap_positions_for_packed_sequence(function, positions)
        if generator.random() < 0.8:
            function = stock.and_masks(function, stock.packed_sequence_mask_function(documents))
    return function


def random_arguments(generator):
    """With the offsets of no cache, a growing one, a sliding one or a static one, and some that no cache has."""
    batch, queries = generator.randint(1, 3), generator.randint(1, 7)
    past = generator.choice([0, 0, generator.randint(1, 6)])
    first_key = generator.choice([0, generator.randint(0, past)])
    keys = past + queries - first_key + generator.choice([0, 0, 3])
    is_static = generator.random() < 0.3
    if not is_static and generator.random() < 0.1:
        keys = generator.randint(1, 9)
    padding = None
    if generator.random() < 0.7:
        places = torch.arange(past + queries)
        padding = (places >= torch.randint(3, (batch, 1))) & (places < len(places) - torch.randint(3, (batch, 1)))
        if generator.random() < 0.3:
            padding &= torch.rand(padding.shape) < 0.7
    function = random_function(generator, batch, 30)
    return batch, queries, keys, torch.tensor(past) if is_static else past, first_key, function, padding


@pytest.mark.parametrize("can_read", [True, False], ids=["as on a CPU", "as on a GPU"])
def test_structure_means_what_eagers_mask_means(can_read, monkeypatch):
    monkeypatch.setattr(masks, "_is_free_to_read", lambda tensor: can_read)
    generator = random.Random(0)
    for _ in range(400):
        arguments = random_arguments(generator)
        batch, queries, keys = arguments[:3]
        eager, ours = stock.eager_mask(*arguments), masks.make_mask(*arguments)
        q, k = torch.randn(batch, 2, queries, 8), torch.randn(batch, 2, keys, 8)
        bias = torch.randn(1, 2, queries, keys) if generator.random() < 0.2 else None
        scores = q.double() @ k.double().mT / 8**0.5 + (0 if bias is None else bias)
        wanted = (scores + eager).softmax(-1) @ k.double()
        sees_a_key = eager.eq(0).any(-1, keepdim=True)
        out, _ = attend_for_layer(LAYER, q, k, k, ours, position_bias=bias)
        assert out.is_contiguous()
        assert_rounded(out.transpose(1, 2) * sees_a_key, wanted * sees_a_key)
        assert ours.equal(eager)


def test_no_value_is_read_on_a_device():
    """A meta tensor has none, so a read would raise."""
    padding, offset = PADDING.to("meta"), torch.tensor(3, device="meta")
    function = stock.sliding_window_causal_mask_function(2)
    for arguments in [(2, 4, 4, 0, 0), (2, 1, 9, offset, 0)]:
        structure = masks.make_mask(*arguments, function, padding, device="meta").structure
        assert (structure.before, structure.after) == (1, 0)
        assert structure.kv_starts.shape == structure.kv_lens.shape == (2,)
        assert structure.visible.shape == (2, 1, 1, arguments[2])


def test_a_mask_keeps_the_lengths_that_it_was_made_with():
    padding, offset = PADDING.clone(), torch.tensor(2)
    arguments = (2, 2, 6, offset, 0, stock.causal_mask_function, padding)
    eager, ours = stock.eager_mask(*arguments), masks.make_mask(*arguments)
    offset += 2  # As a static cache does in its first layer.
    padding.fill_(True)
    assert ours.tolist() == eager.tolist()


def hide_a_key(mask):
    mask[..., 1] = -1e30
    return mask


CHANGES = {
    "none": lambda mask: mask.contiguous().to(torch.float32),
    "written through a view": hide_a_key,
    "written in place": lambda mask: mask.add_(torch.arange(4.0)),
    "sliced and joined": lambda mask: torch.cat([mask[..., 2:], mask[..., :2]], -1),
    "compared": lambda mask: mask == 0,
}


@pytest.mark.parametrize("compiled", ["nothing", "the layer", "all"])
@pytest.mark.parametrize("change", CHANGES)
def test_what_a_model_does_to_its_mask_counts(change, compiled):
    def layer(x, mask):
        return attend_for_layer(LAYER, x, x, x, CHANGES[change](mask))[0]

    def model(x, make_mask, layer):
        return layer(x, make_mask(2, 4, 4, 0, 0, stock.bidirectional_mask_function, PADDING))

    def compile_if(name, function):
        return torch.compile(function, backend="aot_eager", fullgraph=True) if compiled == name else function

    x = torch.randn(2, 2, 4, 8)
    torch.compiler.reset()
    out = compile_if("all", model)(x, masks.make_mask, compile_if("the layer", layer))
    torch.testing.assert_close(out, model(x, stock.eager_mask, layer))


def test_a_mask_with_no_lengths_is_traced_too():
    torch.compiler.reset()
    twice = torch.compile(lambda mask: mask.clamp(min=-1) * 2, backend="aot_eager", fullgraph=True)
    assert twice(masks.make_mask(1, 2, 2)).tolist() == [[[[0, -2], [0, 0]]]]
