"""Each drop-in takes every call that its original does: the same names, places and defaults."""

import inspect
from inspect import Parameter

import flashcore
import pytest
import torch
from flashcore._switch import sdpa
from torch.nn.attention import varlen

# The parameters of FlashAttention 2.8.4 and of its `hopper` folder, which need a GPU to install.
DEFAULTS = {"dropout_p": 0.0, "softcap": 0.0, "window_size": (-1, -1), "rotary_interleaved": True}
DEFAULTS |= dict.fromkeys(("causal", "deterministic", "return_attn_probs", "return_softmax_lse"), False)
DEFAULTS |= dict.fromkeys(("attention_chunk", "sm_margin"), 0)
# FlashAttention-3's 1 would ask FlashCore for batch invariance, and its results do not depend on that.
DEFAULTS |= {"num_splits": 0}
OPTIONS_2 = "dropout_p softmax_scale causal window_size softcap alibi_slopes deterministic return_attn_probs"
OFFSETS = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
DESCALES = "q_descale k_descale v_descale"
OPTIONS_3 = (
    f"softmax_scale causal qv {DESCALES} window_size attention_chunk softcap num_splits pack_gqa deterministic "
    "sm_margin return_attn_probs"
)
# Each function's required parameters, and its optional ones.
FLASH_ATTENTION = {
    "flash_attn_interface.flash_attn_func": ("q k v", OPTIONS_2),
    "flash_attn_interface.flash_attn_kvpacked_func": ("q kv", OPTIONS_2),
    "flash_attn_interface.flash_attn_qkvpacked_func": ("qkv", OPTIONS_2),
    "flash_attn_interface.flash_attn_varlen_func": (f"q k v {OFFSETS}", f"{OPTIONS_2} block_table"),
    "flash_attn_interface.flash_attn_varlen_kvpacked_func": (f"q kv {OFFSETS}", OPTIONS_2),
    "flash_attn_interface.flash_attn_varlen_qkvpacked_func": ("qkv cu_seqlens max_seqlen", OPTIONS_2),
    "flash_attn_interface.flash_attn_with_kvcache": (
        "q k_cache v_cache",
        "k v rotary_cos rotary_sin cache_seqlens cache_batch_idx cache_leftpad block_table softmax_scale causal "
        "window_size softcap rotary_interleaved alibi_slopes num_splits return_softmax_lse",
    ),
    "flash_attn_3.flash_attn_func": ("q k v", OPTIONS_3),
    "flash_attn_3.flash_attn_varlen_func": (f"q k v {OFFSETS}", f"seqused_q seqused_k {OPTIONS_3}"),
    "flash_attn_3.flash_attn_qkvpacked_func": (
        "qkv",
        f"softmax_scale causal {DESCALES} window_size attention_chunk softcap deterministic num_heads_q sm_margin "
        "return_attn_probs",
    ),
    "flash_attn_3.flash_attn_with_kvcache": (
        "q k_cache v_cache",
        "k v qv rotary_cos rotary_sin cache_seqlens cache_batch_idx cache_leftpad page_table cu_seqlens_q "
        f"cu_seqlens_k_new max_seqlen_q rotary_seqlens {DESCALES} softmax_scale causal window_size attention_chunk "
        "softcap rotary_interleaved scheduler_metadata num_splits pack_gqa sm_margin return_softmax_lse",
    ),
    "flash_attn_3.flash_attn_combine": ("out_partial lse_partial", "out out_dtype"),
    "bert_padding.unpad_input": ("hidden_states attention_mask", "unused_mask"),
    "bert_padding.unpad_input_for_concatenated_sequences": ("hidden_states attention_mask_in_length", ""),
    "bert_padding.pad_input": ("hidden_states indices batch seqlen", ""),
}


def assert_stands_in(function, originals):
    ours = inspect.signature(function).parameters
    for place, original in enumerate(originals):
        own = ours[original.name]
        assert own.default == original.default, original.name
        if original.kind == Parameter.POSITIONAL_OR_KEYWORD:
            assert (own.kind, list(ours).index(own.name)) == (original.kind, place), original.name
    for name in ours.keys() - {original.name for original in originals}:
        assert ours[name].default is not Parameter.empty or ours[name].kind == Parameter.VAR_KEYWORD, name


def parameters_of(function):
    return list(inspect.signature(function).parameters.values())


@pytest.mark.parametrize("path", FLASH_ATTENTION)
def test_flash_attentions_functions(path):
    module, name = path.split(".")
    required, optional = FLASH_ATTENTION[path]
    kind = Parameter.POSITIONAL_OR_KEYWORD
    originals = [Parameter(name, kind) for name in required.split()]
    originals += [Parameter(name, kind, default=DEFAULTS.get(name)) for name in optional.split()]
    assert_stands_in(getattr(getattr(flashcore, module), name), originals)


def test_scaled_dot_product_attention():
    """PyTorch's is built in, so its operator's schema stands for it."""
    originals = [
        Parameter(
            argument.name,
            Parameter.KEYWORD_ONLY if argument.kwarg_only else Parameter.POSITIONAL_OR_KEYWORD,
            default=argument.default_value if argument.has_default_value() else Parameter.empty,
        )
        for argument in torch.ops.aten.scaled_dot_product_attention.default._schema.arguments
    ]
    assert_stands_in(flashcore.scaled_dot_product_attention, originals)
    assert_stands_in(sdpa._kernel, originals)


def test_grouped_mm():
    assert_stands_in(flashcore.grouped_mm, parameters_of(torch.nn.functional.grouped_mm))


@pytest.mark.parametrize("name", varlen.__all__)
def test_varlen(name):
    ours, originals = getattr(flashcore.varlen, name), parameters_of(getattr(varlen, name))
    if name == "varlen_attn_out":
        # It hands all but its first argument on.
        assert parameters_of(ours)[0].name == originals[0].name
        ours, originals = flashcore.varlen_attn, originals[1:]
    assert_stands_in(ours, originals)
