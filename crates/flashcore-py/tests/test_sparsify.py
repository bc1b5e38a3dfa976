import copy

import pytest
import torch
import transformers
from flashcore import BlockSparseLinear, register_with_transformers, sparsify
from pruned import language_model, sparse_names
from torch import nn
from torch.testing import assert_close

SIZES = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "pad_token_id": 0}
MODELS = {
    "llama": (transformers.AutoModelForCausalLM, {"intermediate_size": 40, "tie_word_embeddings": True}),
    "gpt2": (transformers.AutoModelForCausalLM, {"bos_token_id": 1, "eos_token_id": 2}),
    "t5": (
        transformers.AutoModelForSeq2SeqLM,
        {"d_ff": 40, "d_kv": 8, "num_decoder_layers": 2, "decoder_start_token_id": 0},
    ),
    "bert": (transformers.AutoModelForMaskedLM, {"intermediate_size": 40}),
}


def tiny(kind):
    auto, sizes = MODELS[kind]
    return auto.from_config(transformers.AutoConfig.for_model(kind, **SIZES, **sizes)).eval()


def batch():
    tokens = torch.randint(1, 50, (2, 12))
    return {"input_ids": tokens, "labels": tokens, "attention_mask": torch.arange(12) < torch.tensor([[12], [9]])}


def mlp():
    return nn.Sequential(nn.Linear(30, 48), nn.GELU(), nn.Linear(48, 40), nn.GELU(), nn.Linear(40, 5))


@pytest.mark.parametrize("kind", MODELS)
def test_a_model_is_its_masked_self_and_comes_back_from_its_folder(kind, tmp_path):
    dense, inputs = tiny(kind), batch()
    model = sparsify(copy.deepcopy(dense), block=(8, 16), density=0.5, calibration=[inputs, batch()])
    assert len(sparse_names(model)) >= 8 and not isinstance(model.get_output_embeddings(), BlockSparseLinear)
    for name in sparse_names(model):
        dense.get_submodule(name).weight.data.copy_(model.get_submodule(name).weight)
    wanted = model(**inputs).logits
    assert_close(wanted, dense(**inputs).logits, rtol=1e-4, atol=1e-4)

    register_with_transformers()
    for folder in (tmp_path / "first", tmp_path / "second"):
        model.save_pretrained(folder, max_shard_size="30KB")
        model, report = MODELS[kind][0].from_pretrained(folder, output_loading_info=True)
        assert not any(report.values())
        assert model(**inputs).logits.equal(wanted)
    model.load_state_dict(model.state_dict())
    model.bfloat16()(**inputs).loss.backward()
    assert model.get_submodule(sparse_names(model)[0]).values.grad.any()
    assert sparse_names(transformers.AutoModel.from_pretrained(folder))


@torch.no_grad()
def test_calibration_keeps_what_matters_and_makes_up_for_the_rest():
    # The inputs are far from independent, as a model's are.
    mixing = torch.randn(6, 30)
    samples, held_out = (torch.randn(size, 6) @ mixing + 0.05 * torch.randn(size, 30) for size in (2000, 200))
    dense = mlp()
    wanted = dense(held_out)
    errors = []
    for calibration in (None, samples.split(500)):
        model = sparsify(copy.deepcopy(dense), block=(8, 8), density=0.5, calibration=calibration)
        assert [len(model[at].values) for at in (0, 2)] == [12, 15] and model.training
        errors.append((model(held_out) - wanted).norm())
    assert errors[1] < errors[0] / 3
    whole = sparsify(copy.deepcopy(dense), block=(8, 8), density=1, calibration=samples)
    assert_close(whole(held_out), wanted, rtol=1e-3, atol=1e-3)


def test_layers_are_chosen_by_default_by_name_or_by_a_function():
    for layers, names in ((None, ["0", "2"]), ("4", ["4"]), (lambda _, layer: layer.in_features > 30, ["2", "4"])):
        assert sparse_names(sparsify(mlp(), block=(4, 4), density=0.5, layers=layers)) == names
    model = sparsify(tiny("llama"), block=(8, 8), density=0.5, layers=["0.mlp.*", "q_proj"])
    assert len(sparse_names(model)) == 5
    assert len(sparsify(model, block=(8, 8), density=0.25).model.layers[0].self_attn.q_proj.values) == 4


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Noisy(nn.Linear):
    def forward(self, x):
        return nn.functional.dropout(super().forward(x)) if self.training else super().forward(x)


class Spelled(nn.Linear):
    def forward(self, x):
        return x @ self.weight.T + self.bias


def test_only_layers_that_just_multiply_are_replaced_and_the_rest_are_named():
    normed = nn.utils.parametrizations.weight_norm(nn.Linear(8, 8))
    model = nn.Sequential(Doubled(8, 8), Noisy(8, 8), normed, Spelled(8, 8), nn.Linear(8, 8), nn.Linear(8, 2)).eval()
    model[4].register_forward_hook(lambda _, __, out: -out)
    x, bias = torch.randn(3, 8), model[4].bias
    wanted = model(x)
    with pytest.warns(UserWarning, match="4 weights .* stay dense"):
        sparsify(model, block=(4, 4), density=1)
    assert sparse_names(model) == ["3", "4"] and model[4].bias is bias
    assert_close(model(x), wanted)


def test_experts_that_stay_dense_are_named():
    with pytest.warns(UserWarning, match="stay dense, such as .*experts.gate_up_proj"):
        sparsify(language_model("mixtral"), block=(8, 8), density=0.5)


def test_no_part_of_a_quantized_model_is_pruned():
    model = tiny("llama")
    model.config.quantization_config = {"quant_method": "fp8"}
    with pytest.raises(NotImplementedError, match="fp8"):
        sparsify(model.model.layers, block=(8, 8), density=0.5)


def test_a_layer_that_calibration_misses_gets_a_warning():
    model = mlp()
    model[0].spare = nn.Linear(8, 8)
    with pytest.warns(UserWarning, match="0.spare"):
        sparsify(model, block=(4, 4), density=0.5, layers=["0.spare"], calibration=[torch.randn(9, 30)])
    assert sparse_names(model) == ["0.spare"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"layers": ["lm_head"]}, "shares its weight"),
        ({"layers": ["fc1"]}, "no linear layer is named 'fc1'"),
        ({"layers": lambda *_: False}, "none of the model's"),
        ({"density": 50}, "density"),
        ({"block": 16}, "block"),
        ({"calibration": []}, "at least one batch"),
        ({"calibration": [{"inputs_embeds": torch.full((1, 3, 32), torch.nan)}]}, "not finite"),
    ],
)
def test_mistakes_name_the_argument_and_leave_the_model_alone(arguments, message):
    model = tiny("llama")
    with pytest.raises(ValueError, match=message):
        sparsify(model, **{"block": (8, 8), "density": 0.5} | arguments)
    assert not sparse_names(model)
