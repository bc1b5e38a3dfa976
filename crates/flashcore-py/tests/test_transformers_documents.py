"""Packed documents give what each gives alone, however the batch marks them."""

import pytest
import torch
import transformers
from flashcore._call import hooks
from test_transformers import GROUPED, NAME, SIZES, build, pair
from transformers import AutoModel, AutoModelForCausalLM

LENGTHS = (6, 1, 9, 4)
MARKS = {
    "both": {"return_flash_attn_kwargs": True},
    "offsets": {"return_flash_attn_kwargs": True, "return_position_ids": False},
    "positions": {},
}


def packed(marks, device="cpu"):
    documents = [torch.randint(2, 50, (length,)) for length in LENGTHS]
    batch = transformers.DataCollatorWithFlattening(**MARKS[marks])([{"input_ids": x.tolist()} for x in documents])
    batch = {name: x.to(device) if torch.is_tensor(x) else x for name, x in batch.items() if name != "labels"}
    return [x[None].to(device) for x in documents], batch


def alone(model, documents):
    return torch.cat([model(document)[0] for document in documents], 1)


def assert_same(got, wanted):
    torch.testing.assert_close(got, wanted, atol=2e-4, rtol=2e-4)


@pytest.mark.parametrize("use_cache", [None, False])
@pytest.mark.parametrize("marks", MARKS)
@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_values_and_gradients(kind, marks, use_cache, device):
    ours, eager = pair(AutoModelForCausalLM, kind, device)
    documents, batch = packed(marks, device)
    seen = []
    hooks.append(lambda call: seen.append(call) or call)
    try:
        got = ours(**batch, use_cache=use_cache).logits
    finally:
        hooks.pop()
    wanted = alone(eager, documents)
    assert_same(got, wanted)
    assert seen and all(call.mask is None for call in seen)
    for out in (got, wanted):
        out.square().mean().backward()
    assert_same(ours.get_input_embeddings().weight.grad, eager.get_input_embeddings().weight.grad)


def test_an_encoder():
    ours, eager = pair(AutoModel, "bert")
    documents, batch = packed("both")
    assert_same(ours(**batch)[0], alone(eager, documents))


def test_a_model_that_is_switched_after_its_load():
    ours, eager = (build(AutoModelForCausalLM, "llama", "eager") for _ in range(2))
    ours.set_attn_implementation(NAME)
    documents, batch = packed("positions")
    assert_same(ours(**batch).logits, alone(eager, documents))


def test_beside_padding_a_static_cache_or_other_rows():
    ours, eager = pair(AutoModelForCausalLM, "llama")
    documents, batch = packed("both")
    wanted = alone(eager, documents)
    padding = torch.arange(20)[None] < 18
    assert_same(ours(**batch, attention_mask=padding).logits[:, :18], wanted[:, :18])
    with torch.no_grad():
        assert_same(ours(**batch, cache=transformers.StaticCache(config=ours.config, max_cache_len=32)).logits, wanted)
    rows = ours(batch["input_ids"].expand(2, -1), position_ids=batch["position_ids"]).logits
    assert_same(rows, wanted.expand(2, -1, -1))


@pytest.mark.parametrize("marks", ["offsets", "positions"])
def test_in_one_compiled_graph(marks):
    ours, eager = pair(AutoModelForCausalLM, "llama")
    documents, batch = packed(marks)
    torch.compiler.reset()
    with torch.no_grad():
        assert_same(torch.compile(ours, backend="eager", fullgraph=True)(**batch).logits, alone(eager, documents))


def test_positions_that_only_skip_ahead_are_one_document():
    ours, eager = pair(AutoModelForCausalLM, "llama")
    inputs = {"input_ids": torch.randint(2, 50, (1, 6)), "position_ids": torch.tensor([[0, 1, 2, 7, 8, 9]])}
    assert_same(ours(**inputs).logits, eager(**inputs).logits)


@pytest.mark.parametrize("offsets", [[0, 6, 30], [2, 6, 20], [0, 9, 6, 20]])
def test_offsets_of_other_tokens_are_refused(offsets):
    ours = build(AutoModelForCausalLM, "llama", NAME)
    with pytest.raises(ValueError, match="cu_seq_lens_q"):
        ours(torch.randint(2, 50, (1, 20)), cu_seq_lens_q=torch.tensor(offsets))


def test_chunks_count_from_each_document_or_are_refused():
    config = transformers.AutoConfig.for_model(
        "llama4_text", **GROUPED, attention_chunk_size=4, intermediate_size_mlp=32, moe_layers=[]
    )
    ours = AutoModelForCausalLM.from_config(config, attn_implementation=NAME).eval()
    documents, batch = packed("both")
    assert_same(ours(**batch, use_cache=False).logits, alone(ours, documents))
    with pytest.raises(NotImplementedError, match="use_cache"):
        ours(**batch)


@pytest.mark.filterwarnings("ignore:.*FlashCore")
def test_a_model_that_keeps_the_offsets_from_its_attention_is_refused():
    config = transformers.AutoConfig.for_model("falcon", **SIZES)
    ours = AutoModelForCausalLM.from_config(config, attn_implementation=NAME).eval()
    documents, batch = packed("both")
    with pytest.raises(NotImplementedError, match="use_cache=False"):
        ours(**batch)
    assert_same(ours(**batch, use_cache=False).logits, alone(ours, documents))


def test_with_only_its_layers_compiled(monkeypatch):
    monkeypatch.setattr("flashcore._transformers.documents._readers", set())
    ours, eager = pair(AutoModelForCausalLM, "llama")
    documents, batch = packed("both")
    torch.compiler.reset()
    for layer in ours.model.layers:
        layer.compile(backend="eager", fullgraph=True)
    with torch.no_grad():
        assert_same(ours(**batch).logits, alone(eager, documents))
