"""vLLM with `--attention-backend FLASHCORE` generates what Transformers' eager attention does. `.ci/vllm` runs it."""

import contextlib

import pytest
import torch
import transformers
from flashcore._call import hooks
from transformers.models.mistral import modeling_mistral
from vllm import LLM, EngineArgs, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.utils.argparse_utils import FlexibleArgumentParser

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS = 6
SIZES = {"vocab_size": 128, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "max_position_embeddings": 512, "initializer_range": 0.2}
SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
GROUPED = SIZES | {"num_key_value_heads": 2, "head_dim": 32}
LATENT = SIZES | {"num_key_value_heads": 4, "q_lora_rank": 32, "kv_lora_rank": 256, "first_k_dense_replace": 2}
LATENT |= {"qk_nope_head_dim": 32, "qk_rope_head_dim": 64, "v_head_dim": 32, "initializer_range": 0.1}
TINY = {
    "mistral": GROUPED | {"sliding_window": 20},
    # Windowed and full layers take turns, and both have a soft cap.
    "gemma2": GROUPED | {"sliding_window": 20, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 16},
    # It has sinks.
    "granite_swa": GROUPED
    | {"head_dim": 16, "sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]},
    "bloom": {"vocab_size": 128, "hidden_size": 64, "n_layer": 2, "n_head": 4, "initializer_range": 0.2},
    "deepseek_v3": LATENT,
    "bert": SIZES,
}


def tiny_model(kind, folder, auto=transformers.AutoModelForCausalLM):
    torch.manual_seed(0)
    model = auto.from_config(transformers.AutoConfig.for_model(kind, **TINY[kind]), attn_implementation="eager")
    for name, weight in model.named_parameters():
        if name.endswith("sinks"):
            torch.nn.init.normal_(weight, mean=2)
    model.save_pretrained(folder)
    return model.eval()


@contextlib.contextmanager
def engine(model, **options):
    """Gives it, and a list of the calls that reach FlashCore."""
    settings = {"dtype": "float32", "max_model_len": 512, "block_size": 16, "kv_cache_memory_bytes": 1 << 27}
    settings |= {"enforce_eager": True, "compilation_config": {"custom_ops": ["none"]}, "skip_tokenizer_init": True}
    settings |= {"max_num_seqs": 4, "max_num_batched_tokens": 32, "enable_prefix_caching": True}
    llm = LLM(str(model), attention_backend="FLASHCORE", **settings | options)
    calls = []
    hooks.append(lambda call: calls.append(call) or call)
    try:
        yield llm, calls
    finally:
        hooks.pop()
        llm.llm_engine.engine_core.shutdown()
        cleanup_dist_env_and_memory()


def generate(llm, prompts):
    sampling = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True, logprobs=0, detokenize=False)
    return llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], sampling, use_tqdm=False)


@torch.no_grad()
def assert_as_transformers(model, results, tolerance=2e-3, is_exact=True):
    """Each token is Transformers' choice after those before it, and has its log-probability."""
    for result in results:
        (output,) = result.outputs
        tokens = list(output.token_ids)
        logits = model(torch.tensor([result.prompt_token_ids + tokens])).logits[0, -NEW_TOKENS - 1 : -1]
        if is_exact:
            assert tokens == logits.argmax(-1).tolist()
        got = torch.tensor([step[token].logprob for step, token in zip(output.logprobs, tokens, strict=True)])
        torch.testing.assert_close(got, logits.log_softmax(-1)[range(NEW_TOKENS), tokens], rtol=0, atol=tolerance)


def assert_generates(llm, model, prompts, **how):
    """In a batch, in pieces, and then again from the prefix cache."""
    assert_as_transformers(model, generate(llm, prompts), **how)
    again = generate(llm, [prompts[0] + prompts[-1]])
    assert again[0].num_cached_tokens >= 32
    assert_as_transformers(model, again, **how)


def random_prompts(*lengths):
    return [torch.randint(3, SIZES["vocab_size"], (length,)).tolist() for length in lengths]


def test_the_command_line_takes_the_name():
    arguments = EngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args(
        ["--model", SMOLLM2, "--attention-backend", "FLASHCORE"]
    )
    config = EngineArgs.from_cli_args(arguments).create_engine_config()
    assert config.attention_config.backend.get_class().get_name() == "FLASHCORE"


def test_smollm2():
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32, attn_implementation="eager")
    story = "Once upon a time, in a small village by the sea, there lived an old fisherman who had three daughters. "
    texts = [story * 2, "The capital of France is", " One day the youngest"]
    with engine(SMOLLM2) as (llm, calls):
        assert_generates(llm, model, tokenizer(texts).input_ids)
    assert max(len(call.q) for call in calls) == 32


@pytest.mark.parametrize("kind", ["mistral", "gemma2", "granite_swa", "bloom"])
def test_windows_soft_caps_sinks_and_alibi(kind, tmp_path):
    model = tiny_model(kind, tmp_path)
    with engine(tmp_path) as (llm, calls):
        assert_generates(llm, model, random_prompts(90, 3, 21))
    assert {call.before for call in calls} == {"mistral": {19}, "bloom": {-1}}.get(kind, {19, -1})


def test_latent_attention_in_both_forms(tmp_path):
    model = tiny_model("deepseek_v3", tmp_path)
    with engine(tmp_path, max_num_batched_tokens=160) as (llm, calls):
        assert_generates(llm, model, random_prompts(340, 3, 140))
    # Against the cache in place, among the new tokens, and against the expanded context.
    assert {(not call.has("page_table"), call.after) for call in calls} == {(False, 0), (True, 0), (True, -1)}


@pytest.mark.parametrize("name, dtype", [("fp8", torch.float8_e4m3fn), ("fp8_e5m2", torch.float8_e5m2)])
def test_an_8_bit_cache(name, dtype, tmp_path, monkeypatch):
    """Transformers' keys and values are rounded likewise. Now and then one rounds the other way."""
    eager = modeling_mistral.eager_attention_forward

    def rounding(layer, q, k, v, *arguments, **options):
        return eager(layer, q, k.to(dtype).float(), v.to(dtype).float(), *arguments, **options)

    monkeypatch.setattr(modeling_mistral, "eager_attention_forward", rounding)
    model = tiny_model("mistral", tmp_path)
    with engine(tmp_path, kv_cache_dtype=name) as (llm, calls):
        assert_generates(llm, model, random_prompts(50, 3, 21), tolerance=0.02)
    assert {call.k.dtype for call in calls} == {dtype}


def test_an_8_bit_latent_cache(tmp_path):
    """Its prompts are short, since on a CPU vLLM cannot expand such a cache."""
    model = tiny_model("deepseek_v3", tmp_path)
    for layer in model.model.layers:
        layer.self_attn.kv_a_layernorm.register_forward_hook(lambda _, __, x: x.to(torch.float8_e4m3fn).float())
    with engine(tmp_path, kv_cache_dtype="fp8") as (llm, calls):
        # Only the rotary part of Transformers' keys is not rounded.
        assert_generates(llm, model, random_prompts(50, 3, 21), tolerance=0.05, is_exact=False)
    assert {call.k.dtype for call in calls} == {torch.float8_e4m3fn}


def test_an_encoder(tmp_path):
    model = tiny_model("bert", tmp_path, transformers.AutoModel)
    prompts = random_prompts(30, 3, 21)
    options = {"runner": "pooling", "enable_prefix_caching": False, "max_num_batched_tokens": 512}
    # Pooling wants a tokenizer, though the prompts are tokens already.
    options |= {"skip_tokenizer_init": False, "tokenizer": SMOLLM2}
    with engine(tmp_path, **options) as (llm, calls):
        results = llm.embed([{"prompt_token_ids": prompt} for prompt in prompts], use_tqdm=False)
    assert calls
    for prompt, result in zip(prompts, results, strict=True):
        first = model(torch.tensor([prompt])).last_hidden_state[0, 0]
        torch.testing.assert_close(torch.tensor(result.outputs.embedding), first / first.norm(), rtol=0, atol=1e-4)
