"""Small models with random weights, one for each way in which Transformers calls attention."""

import flashcore
import pytest
import torch
import transformers

NAME = flashcore.register_with_transformers()
SIZES = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"intermediate_size": 32, "initializer_range": 0.3, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
GROUPED = SIZES | {"num_key_value_heads": 2, "head_dim": 8}
DECODERS = {
    "llama": GROUPED,
    "gemma2": GROUPED | {"sliding_window": 3, "attn_logit_softcapping": 0.5},
    "gpt_oss": GROUPED | {"sliding_window": 3, "num_local_experts": 2, "num_experts_per_tok": 1},
}


def build(auto, kind, settings, implementation, device="cpu"):
    torch.manual_seed(1)
    config = transformers.AutoConfig.for_model(kind, **settings)
    return auto.from_config(config, attn_implementation=implementation).to(device).eval()


def batch(padding, device):
    tokens = torch.randint(2, 50, (2, 7), device=device)
    mask = torch.ones_like(tokens)
    mask[0, :padding] = 0
    return {"input_ids": tokens, "attention_mask": mask}


@pytest.mark.parametrize("cache", [None, "static"])
@pytest.mark.parametrize("padding", [0, 3])
@pytest.mark.parametrize("kind", DECODERS)
def test_generation_matches_eager_attention(kind, padding, cache, device):
    inputs = batch(padding, device)
    options = {"max_new_tokens": 5, "do_sample": False, "cache_implementation": cache, "disable_compile": True}
    ours, stock = (
        build(transformers.AutoModelForCausalLM, kind, DECODERS[kind], name, device).generate(
            **inputs, **options, output_logits=True, return_dict_in_generate=True
        )
        for name in (NAME, "eager")
    )
    assert ours.sequences.equal(stock.sequences)
    torch.testing.assert_close(ours.logits, stock.logits, rtol=0, atol=1e-4)


@pytest.mark.parametrize("padding", [0, 3])
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("bert", SIZES),
        ("t5", {"vocab_size": 50, "d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 4}),
    ],
)
def test_encoders_and_position_biases(kind, settings, padding, device):
    inputs = batch(padding, device)
    if kind == "t5":
        inputs["decoder_input_ids"] = inputs["input_ids"][:, :4]
    ours, stock = (build(transformers.AutoModel, kind, settings, name, device)(**inputs) for name in (NAME, "eager"))
    torch.testing.assert_close(ours.last_hidden_state, stock.last_hidden_state, rtol=0, atol=1e-4)


def test_what_is_not_served_is_named():
    inputs = batch(3, "cpu")
    model = build(transformers.AutoModel, "bert", SIZES, NAME)
    with pytest.raises(NotImplementedError, match="output_attentions"):
        model(**inputs, output_attentions=True)
    with pytest.raises(NotImplementedError, match="dropout"):
        model.train()(**inputs)
    with pytest.raises(NotImplementedError, match="attn_implementation: .*bloom"):
        build(transformers.AutoModel, "bloom", {"vocab_size": 50, "n_layer": 1}, NAME)(**inputs)
