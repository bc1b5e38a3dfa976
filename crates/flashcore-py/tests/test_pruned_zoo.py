"""`sparsify`, `flashcore prune` and `flashcore convert --dense` on a tiny random model of each type."""

import copy
import dataclasses
import inspect
import re

import pytest
import torch
import transformers
from flashcore import register_with_transformers, sparsify
from pruned import flashcore_command, sparse_names, tensors_in
from torch import nn
from transformers.core_model_loading import revert_weight_conversion
from transformers.models.auto import modeling_auto

pytestmark = [pytest.mark.full, pytest.mark.filterwarnings("ignore:.*(stay dense|with their zeros)")]

KINDS = """
    albert align bart beit bert bridgetower clip cohere2 deepseek_v2 deepseek_v3 deepseek_v32 deepseek_v4 diffllama
    dinov2 distilbert doge electra esm falcon gemma gemma2 gemma3 gemma3_text gemma3n_text gemma4_text
    gemma4_unified_text glm4_moe gpt2 gpt_bigcode gpt_neox gpt_oss granite granite_swa hubert jamba layoutlm lfm2 llama
    llama4_text llava
    longt5 m2m_100 mamba mistral mixtral modernbert moonshine olmo2 olmoe opt paligemma pegasus_x phi phi3 qwen2 qwen3
    qwen3_moe qwen3_next roberta siglip smollm3 speech_to_text splinter stablelm starcoder2 swin switch_transformers t5
    t5gemma vaultgemma vit wav2vec2 whisper
""".split()
VOCABULARY = 80
IMAGE_TOKEN = VOCABULARY - 1
# A setting gets the value of the first pattern that matches its whole name.
SHRUNK = {
    r".*vocab_size.*": VOCABULARY,
    r"(.*_)?head_dim|d_kv|.*_lora_rank|hidden_size_per_layer_input": 16,
    r"(.*_)?(intermediate_size|ffn_dim|ffn_hidden_size)(_mlp)?|d_ff|n_inner|hidden_dim": 48,
    r"(.*_)?(hidden_size|embed_dim|embedding_size|projection_dim|projection_size|output_size)": 64,
    r"d_model|n_embd|dim|word_embed_proj_dim": 64,
    r"(num_|n_)?((en|de)coder_)?(num_)?(hidden_)?layers|n_layer": 2,
    r".*(attention|key_value)_heads|(index_)?n_heads?|num_heads": 4,
    r"(moe_)?(num|n)_(local_|routed_)?experts": 4,
    r"num_experts_per_tok|o_groups": 2,
    r"n_group|topk_group|first_k_dense_replace|bos_token_id|decoder_start_token_id": 1,
    r"max_position_embeddings|n_positions|max_target_positions": 96,
    r"image_size": 32,
    r"patch_size|index_topk": 16,
    r"pad_token_id": 0,
    r"eos_token_id": 2,
    r"image_token_(id|index)": IMAGE_TOKEN,
}
UNSHARED = {"num_kv_shared_layers": 0, "layer_types": ["sliding_attention", "full_attention"]}
RAW_AUDIO = {"conv_dim": [8] * 7, "num_conv_pos_embeddings": 4}
SETTINGS = {
    "align": {
        "projection_dim": 32,
        "vision_config": {"width_coefficient": 0.1, "depth_coefficient": 0.1, "strides": [1] * 7},
    },
    "deepseek_v4": {"num_key_value_heads": 1, "partial_rotary_factor": 0.5},
    "gemma3": {"mm_tokens_per_image": 4},
    "gemma3n_text": UNSHARED,
    "gemma4_text": UNSHARED,
    "gemma4_unified_text": UNSHARED,
    "hubert": RAW_AUDIO,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 0, "use_mamba_kernels": False},
    "qwen3_next": {"layer_types": ["linear_attention", "full_attention"]},
    "speech_to_text": {"conv_channels": 16},
    "swin": {"embed_dim": 32, "depths": [1, 1], "num_heads": [2, 2], "patch_size": 4, "window_size": 2},
    "wav2vec2": RAW_AUDIO,
    "whisper": {"max_source_positions": 12, "begin_suppress_tokens": None},
}
# The first that has the type gives its class.
TASKS = ["SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "IMAGE_TEXT_TO_TEXT", "MASKED_LM", "CAUSAL_LM"]


def shrunk(config_class, own):
    settings = {}
    for field in dataclasses.fields(config_class):
        values = [value for pattern, value in SHRUNK.items() if re.fullmatch(pattern, field.name)]
        if values and not isinstance(field.default, list | tuple):
            settings[field.name] = values[0]
    settings |= own
    for name in config_class.sub_configs:
        if part := getattr(config_class(), name, None):
            settings[name] = shrunk(type(part), own.get(name, {})) | {"model_type": part.model_type}
    return settings


def tiny(kind):
    config_class = transformers.CONFIG_MAPPING[kind]
    config = config_class(**shrunk(config_class, copy.deepcopy(SETTINGS.get(kind, {}))))
    tables = [getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES") for task in TASKS]
    name = next(table[kind] for table in [*tables, modeling_auto.MODEL_MAPPING_NAMES] if kind in table)
    model = getattr(transformers, name)(config).eval()
    # Some start as zeros, and the rest so small that pruning would hardly show.
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += torch.randn_like(parameter) * (0.1 if parameter.dim() < 4 else 0)
    return model


def inputs_for(model):
    accepted = inspect.signature(model.forward).parameters
    tokens = torch.randint(3, IMAGE_TOKEN, (1, 12))
    audio = torch.randn(1, 80, 24) if model.config.model_type == "whisper" else torch.randn(1, 24, 80)
    inputs = {"input_ids": tokens, "decoder_input_ids": tokens, "pixel_values": torch.randn(1, 3, 32, 32)}
    inputs |= {"input_values": torch.randn(1, 2000), "input_features": audio}
    if "pixel_values" in accepted and model.can_generate():
        tokens[0, 2:6] = IMAGE_TOKEN
    return {name: value for name, value in inputs.items() if name in accepted}


@torch.no_grad()
def outputs(model, inputs):
    results = [value for value in model(**inputs).values() if torch.is_tensor(value) and value.is_floating_point()]
    result = torch.cat([value.flatten() for value in results])
    assert result.isfinite().all()
    return result


def assert_near(got, wanted):
    assert (got - wanted).abs().max() <= 1e-3 * wanted.abs().max()


def loaded(model, folder):
    back, report = type(model).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return back


def is_pruned_from(tensor, original):
    return tensor.shape == original.shape and bool((tensor.eq(original) | tensor.eq(0)).all())


@pytest.mark.parametrize("kind", KINDS)
def test_a_model_comes_back_from_each_way_of_pruning(kind, tmp_path):
    register_with_transformers()
    dense = tiny(kind)
    inputs = inputs_for(dense)
    dense.save_pretrained(tmp_path / "dense")
    original = tensors_in(tmp_path / "dense")

    model = sparsify(copy.deepcopy(dense), block=(16, 8), density=0.6)
    masked = copy.deepcopy(dense)
    for name in sparse_names(model):
        masked.get_submodule(name).weight.data.copy_(model.get_submodule(name).weight)
    wanted = outputs(masked, inputs)
    assert not wanted.allclose(outputs(dense, inputs))
    assert_near(outputs(model, inputs), wanted)
    model.save_pretrained(tmp_path / "sparsified", max_shard_size="100KB")
    back = loaded(dense, tmp_path / "sparsified")
    assert sparse_names(back) == sparse_names(model)
    torch.testing.assert_close(back.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert_near(outputs(back, inputs), wanted)

    back.save_pretrained(tmp_path / "again")
    flashcore_command("convert", tmp_path / "again", "--dense", "-o", tmp_path / "plain")
    assert tensors_in(tmp_path / "plain").keys() == original.keys()
    torch.testing.assert_close(loaded(dense, tmp_path / "plain").state_dict(), masked.state_dict(), rtol=0, atol=0)

    flashcore_command("prune", tmp_path / "dense", "--block", "16x8", "--density", 0.6, "-o", tmp_path / "pruned")
    flashcore_command("convert", tmp_path / "pruned", "--dense", "-o", tmp_path / "zeros")
    pruned = loaded(dense, tmp_path / "pruned")
    assert_near(outputs(pruned, inputs), outputs(loaded(dense, tmp_path / "zeros"), inputs))
    assert (tmp_path / "pruned/config.json").read_bytes() == (tmp_path / "dense/config.json").read_bytes()
    shared = set(sparse_names(pruned)) & set(sparse_names(model))
    assert len(shared) > len(sparse_names(model)) / 2
    for name in shared:
        assert pruned.get_submodule(name).weight.equal(model.get_submodule(name).weight), name

    # The model's code says which of the tensors that the command changed were a linear layer's or an expert's.
    linear = {id(layer.weight) for layer in dense.modules() if isinstance(layer, nn.Linear | transformers.Conv1D)}
    state = dense.state_dict(keep_vars=True)
    own = {id(tensor) for tensor in state.values()}
    saved = revert_weight_conversion(dense, state)
    for name, tensor in tensors_in(tmp_path / "zeros").items():
        if not tensor.equal(original[name]):
            is_expert = id(saved[name]) not in own and ".experts." in name
            assert (id(saved[name]) in linear or is_expert) and is_pruned_from(tensor, original[name]), name
