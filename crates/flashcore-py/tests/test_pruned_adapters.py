"""Pruned models and PEFT's adapters."""

import copy

import peft
import pytest
import torch
import transformers
from flashcore import BlockSparseLinear, sparsify
from pruned import TOKENS, assert_same_logits, language_model, sparse_names

pytestmark = pytest.mark.filterwarnings("ignore:(A sparse layer gained blocks|fan_in_fan_out)")
PRUNING = {"block": (8, 16), "density": 0.5}


def adapted(model, **options):
    settings = {"r": 2, "target_modules": "all-linear", "init_lora_weights": False} | options
    return peft.get_peft_model(model, peft.LoraConfig(**settings)).eval()


@pytest.mark.parametrize(("kind", "options"), [("llama", {}), ("gpt2", {}), ("llama", {"use_dora": True})])
def test_an_adapter_is_trained_saved_loaded_and_merged(kind, options, tmp_path):
    base = sparsify(language_model(kind), **PRUNING)
    base.save_pretrained(tmp_path / "base")
    model = adapted(copy.deepcopy(base), **options)
    assert sparse_names(model) == [f"base_model.model.{name}.base_layer" for name in sparse_names(base)]
    model(TOKENS, labels=TOKENS).loss.backward()
    assert all((own.grad is not None) == ("lora_" in name) for name, own in model.named_parameters())
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    model.save_pretrained(tmp_path / "adapter")

    def from_folder(name):
        return transformers.AutoModelForCausalLM.from_pretrained(tmp_path / name)

    assert_same_logits(peft.PeftModel.from_pretrained(from_folder("base"), tmp_path / "adapter"), model)
    # Transformers' own loader loses DoRA's magnitudes, with dense layers too.
    if not options:
        native = from_folder("base")
        native.load_adapter(tmp_path / "adapter")
        assert_same_logits(native, model)

    for is_safe in (False, True):
        with pytest.warns(UserWarning, match="gained blocks"):
            merged = copy.deepcopy(model).merge_and_unload(safe_merge=is_safe)
        assert_same_logits(merged, model)
    merged.save_pretrained(tmp_path / "merged")
    assert_same_logits(from_folder("merged"), model)
    sparsify(merged, **PRUNING)
    assert sum(own.numel() for own in merged.parameters()) == sum(own.numel() for own in base.parameters())

    model.merge_adapter()
    model.unmerge_adapter()
    assert_same_logits(model.unload(), base)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize("layers", [None, "mlp.*", lambda *_: True])
def test_pruning_leaves_adapters_and_reaches_the_layers_under_them(kind, layers):
    model = adapted(language_model(kind, tie_word_embeddings=False))
    names = sparse_names(sparsify(model, layers=layers, **PRUNING))
    assert all(name.endswith(".base_layer") or (callable(layers) and name.endswith("lm_head")) for name in names)
    assert_same_logits(copy.deepcopy(model).merge_and_unload(), model)


def test_an_adapted_layer_is_chosen_by_its_own_name():
    model = sparsify(adapted(language_model()), layers="q_proj", **PRUNING)
    assert sparse_names(model) == ["base_model.model.model.layers.0.self_attn.q_proj.base_layer"]


def test_a_layer_with_a_fused_activation_takes_no_adapter():
    """It would be added after the activation, and merged before it."""
    layer = BlockSparseLinear.from_dense(torch.randn(8, 8), block=(4, 4), activation="relu")
    with pytest.raises(ValueError, match="not supported"):
        adapted(torch.nn.Sequential(layer), target_modules=["0"])
