"""FP8 and MXFP4 checkpoints in the layouts that models ship in, against the same models with their exact weights."""

import copy
import json
import re
from datetime import timedelta

import flashcore
import peft
import pytest
import torch
import transformers
from formats import E4M3, E8M0, fp8, mxfp4, spread, through_a_file
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

MODELS = transformers.AutoModelForCausalLM
BLOCK = (32, 32)
SIZES = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 128, "moe_intermediate_size": 64, "head_dim": 16}
SIZES |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 4, "initializer_range": 0.1}
SIZES |= {"num_experts_per_tok": 2, "pad_token_id": 0, "eos_token_id": 1}
SHARED = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
# The 48 rows of DeepSeek's latent projection are no whole blocks, as its real 576 are not.
LATENT = {"kv_lora_rank": 32, "q_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 16}
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": BLOCK}
TOKENS = torch.randint(2, 64, (2, 9), generator=torch.Generator().manual_seed(0))


def as_fp8(name, shape, scale_type=torch.float32, block=BLOCK):
    """The tensors that take a weight's place, and its exact values; or nothing if it stays wide."""
    if not re.search(r"proj\w*\.weight$", name):
        return None
    values, scales, _ = fp8(shape, block or shape, size=0.1)
    scales = scales.to(scale_type)
    exact = values.double() * spread(scales.double(), block or shape, shape)
    return {name: values, f"{name}_scale_inv": scales}, exact


def as_fp8_with_fp4_experts(name, shape):
    if ".experts." not in name:
        return as_fp8(name, shape, E8M0)
    pairs, scales, exact = mxfp4(shape, -4)
    return {name: pairs.view(torch.int8), name.replace(".weight", ".scale"): scales.view(E8M0)}, exact


def as_mxfp8_with_static_activations(name, shape):
    """Its E8M0 scales are plain bytes, and the experts of the first layer stay wide."""
    if ".0.mlp.experts." in name or (result := as_fp8(name, shape, E8M0, (1, 32))) is None:
        return None
    tensors, exact = result
    tensors[f"{name}_scale_inv"] = tensors[f"{name}_scale_inv"].view(torch.uint8)
    return tensors | {name.replace(".weight", ".activation_scale"): torch.tensor(0.1)}, exact


def as_mxfp4(name, shape):
    if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
        return None
    pairs, scales, exact = mxfp4((shape[0], shape[2], shape[1]), -4)
    return {f"{name}_blocks": pairs.unflatten(2, (-1, 16)), f"{name}_scales": scales}, exact.mT


QWEN = {"num_experts": 4}
MXFP8 = FP8 | {"scale_fmt": "ue8m0", "weight_block_size": (1, 32), "activation_scheme": "static"}
MXFP8["modules_to_not_convert"] = [f"model.layers.0.mlp.experts.{number}" for number in range(4)]
CHECKPOINTS = {
    "DeepSeek": ("deepseek_v3", SHARED | LATENT, as_fp8, FP8 | {"scale_fmt": "ue8m0"}),
    "GLM": ("glm4_moe", SHARED, as_fp8, FP8),
    "three blocks": ("glm4_moe", SHARED | {"intermediate_size": 96}, as_fp8, FP8),
    "Qwen3 with bfloat16 scales": ("qwen3_moe", QWEN, lambda *x: as_fp8(*x, torch.bfloat16), FP8),
    "gates of no whole blocks": ("qwen3_moe", QWEN | {"moe_intermediate_size": 56}, as_fp8, FP8),
    "a scale for each matrix": (
        "qwen3_moe",
        QWEN,
        lambda *x: as_fp8(*x, block=None),
        FP8 | {"weight_block_size": None},
    ),
    "FP4 experts": ("qwen3_moe", QWEN, as_fp8_with_fp4_experts, FP8 | {"scale_fmt": "ue8m0", "expert_dtype": "fp4"}),
    "MXFP8": ("qwen3_moe", QWEN, as_mxfp8_with_static_activations, MXFP8),
    "no experts": ("llama", {}, as_fp8, FP8),
    "GPT-OSS": ("gpt_oss", {"num_local_experts": 4, "intermediate_size": 96}, as_mxfp4, {"quant_method": "mxfp4"}),
}


def write(folder, layout, change=lambda tensors: None):
    """Writes a checkpoint in three shards, and returns the model with its exact weights."""
    kind, sizes, quantize, settings = CHECKPOINTS[layout]
    MODELS.from_config(transformers.AutoConfig.for_model(kind, **SIZES | sizes)).save_pretrained(folder / "wide")
    wide, stored = load_file(folder / "wide/model.safetensors"), {}
    for name, tensor in wide.items():
        if name.endswith("proj_bias"):
            tensor.normal_(std=0.1)
        tensors, exact = quantize(name, tensor.shape) or ({name: tensor}, tensor)
        stored |= tensors
        wide[name] = exact.float().contiguous()
    save_file(wide, folder / "wide/model.safetensors", {"format": "pt"})
    change(stored)
    files = {name: f"model-{at % 3}.safetensors" for at, name in enumerate(stored)}
    for file in set(files.values()):
        save_file({name: stored[name] for name in stored if files[name] == file}, folder / file, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    config = json.loads((folder / "wide/config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return MODELS.from_pretrained(folder / "wide", experts_implementation="eager")


def load(folder, **options):
    return MODELS.from_pretrained(folder, experts_implementation=flashcore.register_with_transformers(), **options)


def packed_tensors(model):
    return {name: x for name, x in model.state_dict().items() if ".experts." in name and x.element_size() == 1}


@torch.no_grad()
def assert_same_logits(model, exact, tolerance=1e-4):
    got = model(TOKENS.to(model.device)).logits.float().cpu()
    assert_close(got, exact(TOKENS).logits.float(), rtol=0, atol=tolerance)


@pytest.mark.parametrize("layout", [layout for layout in CHECKPOINTS if layout not in ("three blocks", "no experts")])
def test_a_checkpoint_loads_packed_generates_saves_and_widens(layout, device, tmp_path):
    exact = write(tmp_path, layout)
    model, report = load(tmp_path, output_loading_info=True)
    model.to(device)
    assert not any(report.values())
    wide_count = sum(x.numel() for name, x in exact.named_parameters() if re.search(r"\.experts\..*proj$", name))
    assert wide_count / 2 <= sum(x.numel() for x in packed_tensors(model).values()) <= wide_count
    assert_same_logits(model, exact)
    options = {"max_new_tokens": 4, "do_sample": False}
    assert model.generate(TOKENS.to(device), **options).cpu().equal(exact.generate(TOKENS, **options))

    model.save_pretrained(tmp_path / "again")
    original = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    saved = load_file(tmp_path / "again/model.safetensors")
    assert {name for name in saved if ".experts." in name} == {
        name for name in original if ".experts." in name and "activation" not in name
    }
    model.save_pretrained(tmp_path / "in stacks", save_original_format=False)
    for folder in ("again", "in stacks"):
        assert_same_logits(load(tmp_path / folder).to(device), exact)
    assert not packed_tensors(model.dequantize())
    assert_same_logits(model, exact)


@pytest.mark.parametrize("layout", ["GLM", "GPT-OSS"])
def test_other_loads_are_left_to_transformers(layout, tmp_path):
    exact = write(tmp_path, layout)
    load(tmp_path).save_pretrained(tmp_path / "again")
    widen = (transformers.Mxfp4Config if layout == "GPT-OSS" else transformers.FineGrainedFP8Config)(dequantize=True)
    stock = MODELS.from_pretrained(tmp_path / "again", experts_implementation="eager", quantization_config=widen)
    for model in (stock, load(tmp_path, quantization_config=widen)):
        assert not packed_tensors(model)
        assert_same_logits(model, exact)


@pytest.mark.parametrize("layout", ["MXFP8", "GPT-OSS"])
def test_a_packed_model_is_copied_compiled_offloaded_and_cast(layout, tmp_path):
    exact, model = write(tmp_path, layout), load(tmp_path)
    experts = model.model.layers[1].mlp.experts
    inputs = (torch.randn(3, 64), torch.tensor([[0, 3], [1, 0], [3, 2]]), torch.rand(3, 2))
    wanted = exact.model.layers[1].mlp.experts(*inputs)
    for other in (through_a_file(experts), torch.compile(experts, backend="aot_eager", fullgraph=True)):
        assert_close(other(*inputs), wanted)
    model.set_experts_implementation("eager")
    assert_same_logits(copy.deepcopy(model), exact)
    places = {
        name: "cpu" for name in ("model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head")
    }
    on_disk = load(tmp_path, device_map=places | {"model.layers.1": "disk"}, offload_folder=tmp_path / "offloaded")
    assert_same_logits(on_disk, exact)

    before = {name: x.clone() for name, x in experts.state_dict().items() if "bias" not in name}
    model.to(torch.bfloat16)
    assert all(x.view(torch.uint8).equal(getattr(experts, name).view(torch.uint8)) for name, x in before.items())
    assert_close(
        experts(inputs[0].bfloat16(), *inputs[1:]).float(), wanted, rtol=0, atol=0.02 * wanted.abs().max().item()
    )


def test_a_model_without_experts_gets_transformers_own_quantizer(tmp_path):
    write(tmp_path, "no experts")
    ours, stock = load(tmp_path), MODELS.from_pretrained(tmp_path)
    assert type(getattr(ours, "hf_quantizer", None)) is type(getattr(stock, "hf_quantizer", None))
    assert_close(ours.state_dict(), stock.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("layout", ["GLM", "GPT-OSS"])
def test_adapters_train_through_packed_experts(layout, tmp_path):
    gradients = []
    for base in (write(tmp_path, layout), load(tmp_path)):
        torch.manual_seed(1)
        model = peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj", "o_proj"], init_lora_weights=False))
        model(TOKENS, labels=TOKENS).loss.backward()
        gradients.append({name: x.grad for name, x in model.named_parameters() if x.requires_grad})
    assert len(gradients[0]) == 8
    assert_close(*gradients, rtol=0, atol=1e-4)
    unmerged = copy.deepcopy(model)
    assert_same_logits(model.merge_and_unload(), unmerged)


def test_an_adapter_of_the_packed_experts_themselves_is_refused(tmp_path):
    write(tmp_path, "GLM")
    model = peft.get_peft_model(
        load(tmp_path), peft.LoraConfig(target_modules=[], target_parameters=["experts.down_proj"])
    )
    with pytest.raises(NotImplementedError, match="packed experts"):
        model(TOKENS)


SCALES = "model.layers.0.mlp.experts.down_proj_scales"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop(SCALES), f"the checkpoint has no {SCALES}"),
        (lambda tensors: tensors.update({SCALES: tensors[SCALES][:, :, 1:].contiguous()}), f"{SCALES}: expected shape"),
    ],
)
def test_damaged_scales_are_named(change, message, tmp_path):
    write(tmp_path, "GPT-OSS", change)
    with pytest.raises(ValueError, match=message):
        load(tmp_path)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_sparse_and_quantized_model_comes_back_as_it_was_saved(kind, tmp_path):
    flashcore.register_with_transformers()
    model = MODELS.from_config(transformers.AutoConfig.for_model(kind, **SIZES), dtype=torch.bfloat16).eval()
    flashcore.sparsify(model, block=(16, 32), density=0.5, quantize=True)
    model.save_pretrained(tmp_path, max_shard_size="20KB")
    loaded = MODELS.from_pretrained(tmp_path)
    layers = [layer for layer in loaded.modules() if isinstance(layer, flashcore.BlockSparseLinear)]
    assert len(layers) >= 8 and all(layer.values.dtype == E4M3 for layer in layers)
    assert_same_logits(loaded, model, tolerance=0)


def load_in_parallel(rank, folder, layouts):
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"file://{folder}/rendezvous", timedelta(seconds=120), 2, rank)
    for layout in layouts:
        exact = MODELS.from_pretrained(folder / layout / "wide", experts_implementation="eager")
        for exchange in ("all_to_all", "all_reduce"):
            config = transformers.DistributedConfig(tp_size=2, ep_size=2, ep_implementation=exchange)
            model = load(folder / layout, distributed_config=config)
            assert {len(x.to_local()) for x in packed_tensors(model).values()} == {2}
            assert_same_logits(model, exact)
    with pytest.raises(ValueError, match="would cut through blocks"):
        load(folder / "three blocks", distributed_config=config)
    torch.distributed.destroy_process_group()


@pytest.mark.full
def test_each_process_holds_only_its_own_packed_experts(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    layouts = ["GLM", "GPT-OSS"]
    for layout in (*layouts, "three blocks"):
        write(tmp_path / layout, layout)
    torch.multiprocessing.spawn(load_in_parallel, (tmp_path, layouts), 2)
