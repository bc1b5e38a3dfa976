"""Small models with random weights beside their eager attention, one for each way in which a model can differ."""

import sys
import types

import flashcore
import pytest
import torch
import transformers
from flashcore._attention import attend
from flashcore._call import Call, hooks
from flashcore._transformers.selection import Selection
from transformers import AutoModel, AutoModelForCausalLM
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

NAME = flashcore.register_with_transformers()
SIZES = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"intermediate_size": 32, "initializer_range": 0.3, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
GROUPED = SIZES | {"num_key_value_heads": 2, "head_dim": 8}
LATENT = SIZES | {"num_key_value_heads": 4, "q_lora_rank": 16, "kv_lora_rank": 16, "v_head_dim": 8}
LATENT |= {"qk_nope_head_dim": 8, "qk_rope_head_dim": 8, "first_k_dense_replace": 2}
TWO_STACKS = {"vocab_size": 50, "d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "init_std": 0.3}
TWO_STACKS |= {f"{stack}_{name}": 4 for stack in ("encoder", "decoder") for name in ("attention_heads", "ffn_dim")}
VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
VISION |= {"image_size": 8, "patch_size": 4}
SETTINGS = {
    "llama": GROUPED,
    "mistral": GROUPED | {"sliding_window": 3},
    "gemma2": GROUPED | {"sliding_window": 3, "attn_logit_softcapping": 0.5},
    "gpt_oss": GROUPED | {"sliding_window": 3, "num_local_experts": 2, "num_experts_per_tok": 1},
    # It adds its own scores to the mask.
    "doge": GROUPED,
    # It selects keys.
    "deepseek_v32": LATENT | {"index_topk": 4, "index_n_heads": 8, "index_head_dim": 16},
    # It selects blocks of keys, and makes their mask only for implementations that it knows.
    "minimax_m3_vl_text": GROUPED
    | {"layer_types": ["indexed_attention"] * 2, "mlp_layer_types": ["dense"] * 2, "dense_intermediate_size": 32}
    | {"index_n_heads": 2, "index_head_dim": 8, "index_block_size": 2, "index_topk_blocks": 2, "rotary_dim": 4},
    # Its recurrent layer reads the padded rows.
    "recurrent_gemma": SIZES | {"block_types": ["attention", "recurrent"], "lru_width": 32, "num_key_value_heads": 2},
    # It drops queries before its last layers, and slices the mask to match.
    "gemma4_text": GROUPED
    | {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2}
    | {"global_head_dim": 8, "hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 50},
    "bert": SIZES,
    # Its layers do not say that they are not causal.
    "splinter": SIZES,
    "t5": {"vocab_size": 50, "d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 4},
    # Its decoder's layers say that they are not causal.
    "pegasus_x": TWO_STACKS | {"block_size": 4, "num_global_tokens": 2},
    # These three have attention of their own.
    "git": SIZES | {"vision_config": VISION},
    "mpnet": SIZES,
    "deberta-v2": SIZES,
}


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def calls():
    """Each call that reaches the kernels."""
    seen = []
    hooks.append(lambda call: seen.append(call) or call)
    yield seen
    hooks.pop()


def build(auto, kind, implementation, device="cpu"):
    torch.manual_seed(1)
    config = transformers.AutoConfig.for_model(kind, **SETTINGS[kind])
    return auto.from_config(config, attn_implementation=implementation).to(device).eval()


def pair(auto, kind, device="cpu"):
    return [build(auto, kind, name, device) for name in (NAME, "eager")]


def batch(padding, device="cpu"):
    tokens = torch.randint(2, 50, (2, 7), device=device)
    mask = torch.ones_like(tokens)
    mask[0, {"none": slice(0), "left": slice(3), "right": slice(4, 7)}[padding]] = 0
    return {"input_ids": tokens, "attention_mask": mask}


def generate(model, inputs, cache):
    options = {"max_new_tokens": 5, "do_sample": False, "cache_implementation": cache, "disable_compile": True}
    return model.generate(**inputs, **options, output_logits=True, return_dict_in_generate=True).logits


def assert_agree(ours, eager):
    torch.testing.assert_close(ours, eager, rtol=0, atol=1e-4)


@pytest.mark.parametrize("cache", [None, "static"])
@pytest.mark.parametrize("padding", ["none", "left"])
@pytest.mark.parametrize("kind", ["llama", "mistral", "gemma2", "gpt_oss"])
def test_generation_needs_no_dense_mask_and_no_copy(kind, padding, cache, device, calls):
    inputs = batch(padding, device)
    assert_agree(*(generate(model, inputs, cache) for model in pair(AutoModelForCausalLM, kind, device)))
    assert len(calls) == 10
    for call in calls:
        assert call.mask is None or (device != "cpu" and call.mask.shape[2] == 1)
        assert call.k.shape[2] == 2, "grouped heads are not repeated"


@pytest.mark.parametrize("padding", ["none", "left", "right"])
@pytest.mark.parametrize("kind", ["llama", "doge", "deepseek_v32", "minimax_m3_vl_text", "gemma4_text"])
def test_decoders_that_use_their_masks(kind, padding, device):
    inputs, models = batch(padding, device), pair(AutoModelForCausalLM, kind, device)
    assert_agree(*(model(**inputs, logits_to_keep=3).logits[inputs["attention_mask"][:, -3:] == 1] for model in models))
    # After right padding, the new tokens leave a gap among the valid keys.
    assert_agree(*(generate(model, inputs, None) for model in models))


def test_a_selection_reaches_the_kernels_as_indices_when_decoding(device, calls):
    inputs, (ours, _) = batch("none", device), pair(AutoModelForCausalLM, "deepseek_v32", device)
    generate(ours, inputs, None)
    steps = [call for call in calls if call.q.shape[1] == 1]
    assert steps and all(call.mask is None and call.get("key_indices").shape[2] == 4 for call in steps)


@pytest.mark.parametrize("needs_gradient", [False, True])
def test_a_selection_counts_a_key_once_and_skips_what_is_out_of_range(needs_gradient, device):
    q = torch.zeros(1, 1, 1, 8, device=device, requires_grad=needs_gradient)
    v = torch.arange(9.0, device=device).view(1, 9, 1, 1)
    with torch.enable_grad():
        selection = Selection(torch.tensor([[[7, 1, 7, -1, 9]]], device=device))
        call = selection.restrict(Call(q, v.expand(-1, -1, -1, 8), v))
        assert call.has("key_indices") != needs_gradient
        assert attend(call).item() == 4


@pytest.mark.parametrize("padding", ["none", "left", "right"])
@pytest.mark.parametrize("kind", ["bert", "splinter", "t5", "pegasus_x"])
def test_encoders_and_cross_attention_agree_at_padded_tokens_too(kind, padding, device):
    inputs = batch(padding, device)
    if kind in ("t5", "pegasus_x"):
        inputs["decoder_input_ids"] = inputs["input_ids"]
    assert_agree(*(model(**inputs).last_hidden_state for model in pair(AutoModel, kind, device)))


def test_padded_rows_are_eagers_where_a_model_reads_them(device):
    inputs = batch("left", device)
    models = pair(AutoModel, "recurrent_gemma", device)
    assert_agree(*(model(**inputs, use_cache=False).last_hidden_state for model in models))


def test_layers_share_one_set_of_lengths(calls):
    build(AutoModel, "bert", NAME)(**batch("right"))
    first, second = calls
    assert first.mask is None and first.get("kv_lens").tolist() == [4, 7]
    assert second.get("kv_lens") is first.get("kv_lens")


@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_packed_documents_are_offsets(kind, device, calls):
    tokens = batch("none", device)["input_ids"]
    positions = torch.tensor([[0, 1, 0, 1, 2, 3, 4], [5, 6, 7, 8, 9, 10, 0]], device=device)
    models = pair(AutoModelForCausalLM, kind, device)
    assert_agree(*(model(tokens, position_ids=positions, use_cache=False).logits for model in models))
    assert calls[0].mask is None and calls[0].get("cu_seqlens_q").tolist() == [0, 2, 7, 13, 14]


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.full)])
def test_compiled_models_keep_their_structure(backend, device, calls):
    torch.compiler.reset()
    inputs = batch("left", device)
    ours, eager = pair(AutoModelForCausalLM, "gemma2", device)
    compiled = torch.compile(ours, backend=backend, fullgraph=True)
    assert_agree(*(model(**inputs, use_cache=False).logits[:, 3:] for model in (compiled, eager)))
    # PyTorch 2.10's compiler cannot look into the window's closure, so there it becomes a boolean mask.
    assert [call.before for call in calls] == [2 if torch.__version__ >= "2.16" else -1, -1]

    # With a static cache the masks are made outside the graph, and each step has other lengths.
    calls.clear()
    ours, eager = pair(AutoModelForCausalLM, "llama", device)
    ours.forward = torch.compile(ours.forward, backend=backend, fullgraph=True, dynamic=False)
    torch.compiler.reset()
    with torch._dynamo.config.patch(recompile_limit=2):
        assert_agree(*(generate(model, inputs, "static") for model in (ours, eager)))
    assert len(calls) == 10 and all(call.mask is None or call.mask.shape[2] == 1 for call in calls)


@pytest.mark.parametrize("kind", ["llama", "mistral", "gpt_oss"])
def test_continuous_batching(kind, device, calls):
    ours, eager = pair(AutoModelForCausalLM, kind, device)
    prompts = [torch.randint(2, 50, (length,)).tolist() for length in (3, 21, 9)]
    options = transformers.GenerationConfig(max_new_tokens=6, do_sample=False, eos_token_id=-1, pad_token_id=0)
    batching = transformers.ContinuousBatchingConfig(page_size=4, num_blocks=64, max_batch_tokens=16)
    results = ours.generate_batch(prompts, options, continuous_batching_config=batching, progress_bar=False)
    assert len(results) == len(prompts) and ours.config._attn_implementation == NAME
    for result in results.values():
        wanted = eager.generate(torch.tensor([result.prompt_ids], device=device), options)
        assert result.generated_tokens == wanted[0, -6:].tolist()
    # Transformers has block tables only for models without windows.
    assert any(call.has("page_table") for call in calls) == (kind == "llama")


def test_a_model_with_its_own_attention_is_refused_or_warns_at_load():
    with pytest.raises(NotImplementedError, match="attn_implementation: MPNetModel does not let"):
        build(AutoModel, "mpnet", NAME)
    with pytest.warns(UserWarning, match="DebertaV2ForMaskedLM never calls FlashCore") as caught:
        models = pair(transformers.AutoModelForMaskedLM, "deberta-v2")
    assert sum("FlashCore" in str(warning.message) for warning in caught) == 1
    inputs = batch("right")
    assert_agree(*(model(**inputs).logits for model in models))


@pytest.mark.filterwarnings("error:.*FlashCore")
def test_a_part_with_its_own_attention_keeps_it(calls):
    inputs = batch("right") | {"pixel_values": torch.randn(2, 3, 8, 8)}
    with pytest.warns(UserWarning, match="GitSelfAttention never calls FlashCore"):
        models = pair(AutoModel, "git")
    assert_agree(*(model(**inputs).last_hidden_state for model in models))
    assert len(calls) == 1

    def dual_encoder(implementation):
        torch.manual_seed(1)
        parts = transformers.ViTConfig(**VISION), transformers.MPNetConfig(**SIZES)
        config = transformers.VisionTextDualEncoderConfig.from_vision_text_configs(*parts)
        return AutoModel.from_config(config, attn_implementation=implementation).eval()

    assert_agree(*(dual_encoder(name)(**inputs).logits_per_text for name in (NAME, "eager")))
    assert len(calls) == 2


def test_what_is_not_served_is_named():
    inputs = batch("left")
    model = build(AutoModel, "bert", NAME)
    with pytest.raises(NotImplementedError, match="^output_attentions"):
        model(**inputs, output_attentions=True)


def test_a_keyword_that_only_a_models_own_eager_attention_knows_is_refused(monkeypatch):
    source = types.ModuleType("modeling_novel")
    source.eager_attention_forward = lambda module, query, key, value, attention_mask, gate=None, **others: None
    monkeypatch.setitem(sys.modules, source.__name__, source)

    class Novel(transformers.PreTrainedModel):
        __module__ = source.__name__

        def forward(self, x, **options):
            return ALL_ATTENTION_FUNCTIONS[NAME](self, x, x, x, None, **options)[0]

    model, x = Novel(transformers.PreTrainedConfig(attn_implementation=NAME)), torch.ones(1, 2, 2, 8)
    assert model(x, gate=None, labels=x).equal(x)
    with pytest.raises(NotImplementedError, match="^gate"):
        model(x, gate=x)


def test_sinks_for_each_token_and_mixed_types():
    q, v, sinks = torch.randn(2, 3, 5, 8), torch.randn(2, 3, 5, 8).bfloat16(), torch.randn(2, 3, 5, 1)
    out, _ = ALL_ATTENTION_FUNCTIONS[NAME](torch.nn.Module(), q, q, v, None, scaling=0.1, sinks=sinks)
    wanted = torch.cat([q @ q.mT * 0.1, sinks], -1).softmax(-1)[..., :-1] @ v.float()
    torch.testing.assert_close(out, wanted.transpose(1, 2).bfloat16())
