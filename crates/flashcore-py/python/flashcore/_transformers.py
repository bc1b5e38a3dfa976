"""FlashCore as an attention implementation of Hugging Face Transformers."""

import sys
from typing import Any

import torch
from torch import Tensor

from ._attention import attend, refuse_dropout

# Transformers takes any name with a lower-case "flash" in it for FlashAttention, and tries to import that.
_NAME = "FlashCore"
# What some models pass to change the result. Windows and packed sequences arrive in the mask.
_NOT_SERVED = ("output_attentions", "head_mask", "indices", "block_indices", "cache")


def register_with_transformers() -> str:
    """Registers the implementation and returns its name, for `attn_implementation=`."""
    from transformers import AttentionInterface, AttentionMaskInterface
    from transformers.masking_utils import sdpa_mask

    def make_mask(*args: Any, **kwargs: Any) -> Tensor | None:
        if not torch.compiler.is_compiling():
            _refuse_own_attention(kwargs.get("config"))
        return sdpa_mask(*args, **kwargs)

    AttentionInterface.register(_NAME, _attention)
    AttentionMaskInterface.register(_NAME, make_mask)
    return _NAME


def _refuse_own_attention(config: object) -> None:
    """A model that cannot switch its attention would still take this mask, and add its booleans to the scores."""
    model = sys.modules.get(type(config).__module__.replace(".configuration_", ".modeling_"))
    if model is not None and ".modeling_" in model.__name__ and not hasattr(model, "ALL_ATTENTION_FUNCTIONS"):
        raise NotImplementedError(f"attn_implementation: {model.__name__} does not let its attention be replaced")


def _attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    position_bias: Tensor | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    refuse_dropout("dropout", dropout)
    for name in _NOT_SERVED:
        if others.get(name) is not None and others[name] is not False:
            raise NotImplementedError(f"{name}: FlashCore's attention does not serve it")
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    # The mask is left out where PyTorch's top-left causal mask is the same, and where one new token sees every key.
    causal = attention_mask is None and is_causal and query.shape[2] > 1
    mask, sinks = attention_mask, s_aux if sinks is None else sinks
    if position_bias is not None:
        if mask is None or mask.dtype != torch.bool:
            mask = position_bias if mask is None else position_bias + mask
        else:
            mask = position_bias.masked_fill(~mask, -torch.inf)
    if query.shape[0] == 1 and key.shape[0] != 1:  # Learned queries serve the whole batch.
        query = query.expand(key.shape[0], -1, -1, -1)
    out, _ = attend(
        query,
        key,
        value,
        heads_first=True,
        bottom_right=False,
        scale=scaling,
        after=0 if causal else -1,
        mask=mask,
        softcap=softcap or 0.0,
        sinks=None if sinks is None else sinks.float(),
    )
    return out.transpose(1, 2).contiguous(), None
