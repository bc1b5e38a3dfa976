"""Each of Transformers' model types with a delta rule, small and with random weights, beside its eager self."""

import copy
from pathlib import Path

import flashcore
import pytest
import torch
import transformers

NAME = flashcore.register_with_transformers()
SIZES = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
SIZES |= {"initializer_range": 0.2, "pad_token_id": 0, "bos_token_id": None, "eos_token_id": None}
SIZES |= {"layer_types": ["linear_attention", "full_attention"]}
GATED = SIZES | {"num_key_value_heads": 1, "head_dim": 16, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
GATED |= {"linear_key_head_dim": 16, "linear_value_head_dim": 32}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 16}
EXPERTS |= {"shared_expert_intermediate_size": 16}
INDEXED = {"hc_lowrank": 8, "indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16}
INDEXED |= {"indexer_budget": 64, "indexer_compress_ratio": 4}
LATENT = SIZES | {"num_key_value_heads": 2, "kv_lora_rank": 16, "v_head_dim": 8, "qk_nope_head_dim": 8}
LATENT |= {"qk_rope_head_dim": 8, "mlp_layer_types": ["dense"] * 2}
KDA = {"linear_head_dim": 16, "linear_num_heads": 2}
GLM = LATENT | KDA | {"q_lora_rank": 16, "qk_rope_head_dim": 0, "index_head_dim": 16, "index_n_heads": 2}
VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
SETTINGS = {
    "qwen3_next": GATED | EXPERTS,
    "kimi_linear": LATENT | KDA,
    "qwen3_5_text": GATED,
    "qwen3_5_moe_text": GATED | EXPERTS,
    "qwen4_text": GATED | INDEXED,
    "qwen4_moe_text": GATED | EXPERTS | INDEXED,
    "qwen4_exp_text": GATED | EXPERTS | INDEXED,
    "olmo_hybrid": GATED,
    "lara_mini": GATED | EXPERTS,
    "bailing_hybrid": LATENT | {"head_dim": 16},
    "glm5_next": {"text_config": GLM, "vision_config": VISION | {"projection_intermediate_size": 16}},
}
# One with each kind of decay.
QUICK = list(SETTINGS)[:2]
KINDS = QUICK + [pytest.param(kind, marks=pytest.mark.full) for kind in SETTINGS if kind not in QUICK]


def build(kind, attention):
    config = transformers.AutoConfig.for_model(kind, **copy.deepcopy(SETTINGS[kind]))
    auto = transformers.AutoModelForCausalLM
    if "vision_config" in SETTINGS[kind]:
        auto = transformers.AutoModelForImageTextToText
    torch.manual_seed(1)
    return auto.from_config(config, attn_implementation=attention)


def uses_delta_rule(run):
    with flashcore.explain() as lines:
        run()
    return any("delta" in line for line in lines)


def test_no_model_type_is_left_out():
    sources = Path(transformers.__file__).parent.glob("models/*/modeling_*.py")
    marks = ('("chunk_gated_delta_rule"', '("chunk_kda"')
    found = {source.parent.name for source in sources if any(map(source.read_text().__contains__, marks))}
    assert found == {kind.removesuffix("_text") for kind in SETTINGS}


@pytest.mark.parametrize("kind", KINDS)
def test_generation_with_padding_and_training(kind):
    tokens = torch.randint(1, 50, (2, 21))
    mask = torch.arange(21) >= torch.tensor([[0], [6]])

    def run(model):
        loss = model(tokens, labels=tokens, use_cache=False).loss
        gradients = torch.autograd.grad(loss, [x for x in model.parameters() if x.requires_grad], allow_unused=True)
        options = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        return loss, gradients, model.eval().generate(tokens * mask, attention_mask=mask.long(), **options).logits

    with flashcore.explain() as lines:
        got = run(build(kind, NAME))
    with flashcore.explain() as stock_lines:
        expected = run(build(kind, "eager"))
    torch.testing.assert_close(got, expected, rtol=1e-3, atol=1e-4)
    assert not stock_lines and all(any(form in line for line in lines) for form in ("delta_chunked", "delta_recurrent"))


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("kind", QUICK)
@torch.no_grad()
def test_packed_documents_are_kept_apart(kind, use_cache):
    documents = [torch.randint(1, 50, (1, length)) for length in (9, 2, 7, 18)]
    eager = build(kind, "eager")
    expected = torch.cat([eager(document).logits for document in documents], 1).view(2, 18, -1)
    positions = torch.cat([torch.arange(document.shape[1]) for document in documents]).view(2, 18)
    offsets = torch.tensor([0, 9, 11, 18, 36], dtype=torch.int32)
    packing = {"position_ids": positions, "cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}
    got = build(kind, NAME)(torch.cat(documents, 1).view(2, 18), use_cache=use_cache, **packing).logits
    torch.testing.assert_close(got, expected, rtol=1e-3, atol=1e-4)


@torch.no_grad()
def test_it_follows_a_switch_and_a_copy():
    model, tokens = build("qwen3_5_text", "eager"), torch.randint(1, 50, (1, 5))
    model.set_attn_implementation(NAME)
    twin = copy.deepcopy(model)
    assert uses_delta_rule(lambda: model(tokens))
    model.set_attn_implementation("eager")
    assert not uses_delta_rule(lambda: model(tokens)) and uses_delta_rule(lambda: twin(tokens))


@pytest.mark.full
@torch.no_grad()
def test_a_model_compiles_whole():
    model, tokens = build("qwen3_5_text", NAME).eval(), torch.randint(1, 50, (1, 20))
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(tokens, use_cache=False).logits, model(tokens, use_cache=False).logits)
    assert uses_delta_rule(lambda: compiled(tokens, use_cache=False))
