"""A pruned model loads as it was saved, or saving or loading it is refused."""

import copy
import json
import pickle
import subprocess
import sys

import pytest
import torch
import transformers
from flashcore import BlockSparseLinear, register_with_transformers, sparsify
from pruned import SIZES, assert_same_logits, flashcore_command, language_model, sparse_names, tensors_in
from safetensors.torch import save_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from transformers import conversion_mapping, modeling_utils
from transformers.core_model_loading import Chunk, Concatenate, WeightConverter, WeightRenaming

pytestmark = pytest.mark.filterwarnings("ignore:.*with their zeros")
PRUNING = {"block": (8, 16), "density": 0.5}
ARGUMENTS = ("--block", "8x16", "--density", "0.5")
UP = "model.layers.0.mlp.up_proj"


def load(folder, **options):
    register_with_transformers()
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values())
    return model


def assert_comes_back(model, tmp_path, **options):
    """As it is, and as the dense checkpoint that the command makes of it."""
    model.save_pretrained(tmp_path / "sparse", **options)
    flashcore_command("convert", tmp_path / "sparse", "--dense", "-o", tmp_path / "dense")
    back, dense = load(tmp_path / "sparse"), load(tmp_path / "dense")
    assert_same_logits(back, model)
    assert_same_logits(dense, model)
    assert not sparse_names(dense)
    return back


def by_hand(model, name, **options):
    layer = model.get_submodule(name)
    weight = layer.weight.T if isinstance(layer, transformers.Conv1D) else layer.weight
    options = {"weight": weight, "bias": layer.bias} | PRUNING | options
    model.set_submodule(name, BlockSparseLinear.from_dense(**options))


def rewrite(folder, change):
    tensors = {name: tensor.clone() for name, tensor in tensors_in(folder).items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("kind", "prune"),
    [
        ("llama", lambda model: sparsify(model.model.layers, **PRUNING)),
        ("llama", lambda model: sparsify(model.model, **PRUNING)),
        ("llama", lambda model: sparsify(nn.ModuleDict({"inner": model}), **PRUNING)),
        ("llama", lambda model: by_hand(model, UP)),
        ("llama", lambda model: by_hand(model, "lm_head")),
        ("llama", lambda model: sparsify(model, block=(5, 7), density=0)),
        ("gpt2", lambda model: by_hand(model, "transformer.h.0.attn.c_proj")),
        ("gpt2", lambda model: by_hand(model, "transformer.h.0.mlp.c_fc")),
        ("falcon", lambda model: sparsify(model, **PRUNING)),
    ],
)
@pytest.mark.parametrize("options", [{"max_shard_size": "3KB"}, {"save_original_format": False}])
def test_a_model_comes_back_however_it_was_pruned(kind, prune, options, tmp_path):
    model = language_model(kind)
    settings = model.config.to_dict()
    prune(model)
    assert model.config.to_dict() == settings
    assert sparse_names(assert_comes_back(model, tmp_path, **options)) == sparse_names(model) != []


def test_a_layer_inside_pytorchs_wrapper_for_recomputation_comes_back(tmp_path):
    model = sparsify(language_model(), **PRUNING)
    model.model.layers[0].mlp = checkpoint_wrapper(model.model.layers[0].mlp)
    assert UP in sparse_names(assert_comes_back(model, tmp_path))


def test_a_sparse_head_gives_way_to_one_of_another_size(tmp_path):
    model = transformers.LlamaForSequenceClassification(language_model().config)
    sparsify(model, layers=["score", "up_proj"], **PRUNING).save_pretrained(tmp_path)
    assert sparse_names(type(model).from_pretrained(tmp_path, num_labels=5, ignore_mismatched_sizes=True)) == [UP]


def test_a_sparse_head_is_not_tied_again(tmp_path):
    model = language_model(tie_word_embeddings=True)
    by_hand(model, "lm_head")
    assert_comes_back(model, tmp_path)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"activation": "relu"}, "activation"),
        ({"bias": torch.ones(32)}, "bias"),
        ({"weight": torch.ones(8, 32)}, "8 out"),
    ],
)
def test_a_layer_that_the_models_code_cannot_hold_is_not_saved(options, cause, tmp_path):
    model = language_model()
    by_hand(model, UP, **options)
    with pytest.raises(ValueError, match=f"up_proj would not load.*{cause}"):
        model.save_pretrained(tmp_path / "new")
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    "rule",
    [
        WeightRenaming("mlp.old.weight", "mlp.up_proj.weight"),
        WeightConverter("mlp.both", ["mlp.gate_proj", "mlp.up_proj"], [Chunk(0)]),
        WeightConverter(["mlp.left.weight", "mlp.right.weight"], "mlp.up_proj.weight", [Concatenate(1)]),
    ],
)
def test_weights_that_are_renamed_joined_or_split_in_their_checkpoint(rule, tmp_path, monkeypatch):
    """The rules are written for dense weights."""
    rules = lambda *_, **__: [copy.deepcopy(rule)]  # noqa: E731
    monkeypatch.setattr(conversion_mapping, "get_model_conversion_mapping", rules)
    monkeypatch.setattr(modeling_utils, "get_model_conversion_mapping", rules)
    model = sparsify(language_model(), **PRUNING)
    back = assert_comes_back(model, tmp_path)
    assert not any(name.startswith(UP) for name in tensors_in(tmp_path / "sparse"))
    torch.testing.assert_close(back.state_dict(), model.state_dict(), rtol=0, atol=0)
    back.save_pretrained(tmp_path / "again")
    torch.testing.assert_close(tensors_in(tmp_path / "again"), tensors_in(tmp_path / "sparse"), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("kind", "only"), [("mixtral", "experts"), ("mamba", "A_log"), ("gpt2", "wte"), ("mixtral", "gate")]
)
def test_what_is_no_linear_layer_loads_with_its_zeros(kind, only, tmp_path):
    language_model(kind).save_pretrained(tmp_path / "model")
    flashcore_command("prune", tmp_path / "model", *ARGUMENTS, "--only", only, "-o", tmp_path / "sparse")
    flashcore_command("prune", tmp_path / "model", *ARGUMENTS, "--only", only, "--dense", "-o", tmp_path / "dense")
    with pytest.warns(UserWarning, match="with their zeros"):
        model = load(tmp_path / "sparse")
    torch.testing.assert_close(model.state_dict(), load(tmp_path / "dense").state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["gpt2", "gpt_bigcode", "llama"])
def test_the_command_keeps_the_blocks_that_sparsify_keeps(kind, tmp_path):
    """Some of the counts are odd, and the first two have layers of one name that lie in different ways."""
    model = language_model(kind, hidden_size=40)
    model.save_pretrained(tmp_path / "model")
    flashcore_command("prune", tmp_path / "model", *ARGUMENTS, "-o", tmp_path / "pruned")
    sparsify(model, **PRUNING).save_pretrained(tmp_path / "sparsified")
    torch.testing.assert_close(tensors_in(tmp_path / "pruned"), tensors_in(tmp_path / "sparsified"), rtol=0, atol=0)
    flashcore_command("prune", tmp_path / "model", "--block", "8x16", "--top-k", 1, "-o", tmp_path / "top")
    top = load(tmp_path / "top")
    for name in sparse_names(top):
        assert top.get_submodule(name).to_dense().ne(0).sum(dim=1).le(16).all()
        assert top.get_submodule(name).to_dense().any(dim=1).all()


@pytest.mark.filterwarnings("ignore:Attempting to save a model with offloaded")
def test_a_model_is_loaded_in_another_type_from_a_state_or_onto_a_disk(tmp_path):
    model = sparsify(language_model(num_hidden_layers=2), **PRUNING)
    model.save_pretrained(tmp_path / "model")
    assert load(tmp_path / "model", dtype=torch.bfloat16).get_submodule(UP).values.dtype == torch.bfloat16
    assert_same_logits(type(model).from_pretrained(None, config=model.config, state_dict=model.state_dict()), model)
    assert sparse_names(load(tmp_path / "model", device_map="meta", use_kernels=False)) == sparse_names(model)
    assert_same_logits(pickle.loads(pickle.dumps(load(tmp_path / "model"))), model)
    places = dict.fromkeys(["lm_head", "model.embed_tokens", "model.norm", "model.rotary_emb", "model.layers.1"], "cpu")
    offloaded = load(
        tmp_path / "model", device_map=places | {"model.layers.0": "disk"}, offload_folder=tmp_path / "disk"
    )
    assert_same_logits(offloaded, model)
    with pytest.raises(NotImplementedError, match="offloaded"):
        sparsify(offloaded, **PRUNING)
    offloaded.save_pretrained(tmp_path / "again", max_shard_size="3KB")
    assert_same_logits(load(tmp_path / "again"), model)


def test_a_sparse_layer_of_the_models_own_code_needs_its_blocks(tmp_path):
    class Own(transformers.LlamaForCausalLM):
        def __init__(self, config):
            super().__init__(config)
            by_hand(self, UP, activation="relu")

    dense = language_model()
    model = Own(dense.config).eval()
    model.save_pretrained(tmp_path)
    assert_same_logits(Own.from_pretrained(tmp_path), model)
    dense.save_pretrained(tmp_path)
    with pytest.raises(NotImplementedError, match="dense parameter"):
        Own.from_pretrained(tmp_path)
    rewrite(tmp_path, lambda tensors: tensors.pop(f"{UP}.weight"))
    with pytest.raises(ValueError, match="no blocks"):
        Own.from_pretrained(tmp_path)


def test_a_layer_that_must_stay_in_float32_does(tmp_path):
    config = transformers.T5Config(vocab_size=48, d_model=32, d_ff=32, d_kv=8, num_layers=1, num_heads=2)
    sparsify(transformers.T5Model(config), **PRUNING).save_pretrained(tmp_path)
    mlp = transformers.T5Model.from_pretrained(tmp_path, dtype=torch.float16).encoder.block[0].layer[1].DenseReluDense
    assert (mlp.wi.values.dtype, mlp.wo.values.dtype) == (torch.float16, torch.float32)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda tensors: tensors.pop(f"{UP}.col_indices"), "no '.*col_indices'"),
        (lambda tensors: tensors.pop(f"{UP}.values"), "no '.*values'"),
        (lambda tensors: [tensors.pop(f"{UP}.{part}_indices") for part in ("col", "crow")], "mismatch"),
        (lambda tensors: tensors[f"{UP}.col_indices"].add_(2), "damaged"),
        (lambda tensors: tensors[f"{UP}.crow_indices"].neg_(), "damaged"),
        (lambda tensors: tensors[f"{UP}.shape"].neg_(), "damaged"),
        (lambda tensors: tensors[f"{UP}.shape"].sub_(1), "mismatch"),
        (lambda tensors: tensors.update({f"{UP}.values": torch.ones(3, 8, 16)}), "damaged"),
        (lambda tensors: tensors[f"{UP}.weight"].add_(2), "update FlashCore"),
    ],
)
def test_a_damaged_layer_is_refused(change, cause, tmp_path):
    sparsify(language_model(), **PRUNING).save_pretrained(tmp_path)
    rewrite(tmp_path, change)
    with pytest.raises((ValueError, RuntimeError), match=cause):
        load(tmp_path)


def test_a_folder_of_version_1_loads_and_loses_its_list(tmp_path):
    model = sparsify(language_model(), layers="up_proj", **PRUNING)
    model.save_pretrained(tmp_path / "old")
    rewrite(tmp_path / "old", lambda tensors: tensors[f"{UP}.weight"].zero_())
    config = json.loads((tmp_path / "old/config.json").read_text())
    listed = {"quant_method": "flashcore_block_sparse", "version": 1, "layers": {UP: [4, 8, 16]}}
    (tmp_path / "old/config.json").write_text(json.dumps(config | {"quantization_config": listed}))
    flashcore_command("convert", tmp_path / "old", "--dense", "-o", tmp_path / "plain")
    assert json.loads((tmp_path / "plain/config.json").read_text()) == config
    back = load(tmp_path / "old")
    assert_same_logits(back, model)
    assert sparse_names(assert_comes_back(back.double().float(), tmp_path)) == [UP]
    assert json.loads((tmp_path / "sparse/config.json").read_text()) == config


PROGRAM = f"""
import sys, pytest, torch, flashcore
layer = flashcore.BlockSparseLinear.from_dense(torch.arange(1024.0).view(32, 32), torch.zeros(32), block=(8, 8))
import transformers
with pytest.raises(RuntimeError, match="mismatch"):
    transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
model = transformers.GPT2Model(transformers.AutoConfig.for_model("gpt2", **{SIZES}))
model.h[0].attn.c_proj = layer
model.save_pretrained(sys.argv[2])
"""


def test_a_program_that_never_registers_gets_no_new_weights_and_saves_its_own(tmp_path):
    sparsify(language_model(), **PRUNING).save_pretrained(tmp_path / "given")
    subprocess.run([sys.executable, "-c", PROGRAM, tmp_path / "given", tmp_path / "own"], check=True)
    layer = transformers.GPT2Model.from_pretrained(tmp_path / "own").h[0].attn.c_proj
    assert layer.to_dense().equal(torch.arange(1024.0).view(32, 32))
