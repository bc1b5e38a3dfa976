"""FlashCore as an experts implementation: an MoE layer as a permutation, two grouped GEMMs and a weighted sum."""

from typing import Any

import torch
from torch import Tensor, nn

from .._grouped_products import grouped_product, quantized_grouped_product
from .._operators import activate
from .._permute import permute, unpermute
from .._routing import ignores_default_device
from .packed import PackedExperts


def _fusable(activation: object) -> str | None:
    """FlashCore's name for a model's activation, if it has one."""
    kind = type(activation).__name__
    if activation is nn.functional.silu or kind in ("SiLU", "SiLUActivation"):
        return "silu"
    if kind == "GELUActivation" or (kind == "GELU" and getattr(activation, "approximate", None) == "none"):
        return "gelu"
    return "relu" if kind == "ReLU" else None


def _project(
    experts: Any, name: str, x: Tensor, ends: Tensor, rows: Tensor | None, activation: str | None, gated: bool = False
) -> Tensor:
    bias = getattr(experts, f"{name}_bias") if experts.has_bias else None
    if isinstance(experts, PackedExperts):
        return _project_packed(experts, name, x, ends, rows, bias, activation or "", gated)
    weight = getattr(experts, name)
    if x.dtype != weight.dtype:
        x = x.to(weight.dtype)
    return grouped_product(
        x, weight if experts.is_transposed else weight.mT, ends, bias, rows, activation or "", gated, None
    )


def _project_packed(
    experts: PackedExperts,
    name: str,
    x: Tensor,
    ends: Tensor,
    rows: Tensor | None,
    bias: Tensor | None,
    activation: str,
    gated: bool,
) -> Tensor:
    if bias is not None and bias.dtype not in (x.dtype, torch.float32):
        bias = bias.float()
    transposed = not experts.has_inputs_first
    stacks = experts.matrices(name)
    if len(stacks) == 1:
        return quantized_grouped_product(x, stacks[0], transposed, ends, bias, rows, activation, gated, None)
    biases = (None, None) if bias is None else bias.chunk(2, dim=1)
    gates, partners = (
        quantized_grouped_product(x, stack, transposed, ends, own_bias, rows, "", False, None)
        for stack, own_bias in zip(stacks, biases, strict=True)
    )
    return activate(gates, activation) * partners if gated else torch.cat((gates, partners), dim=1)


def _hidden(experts: Any, tokens: Tensor, rows: Tensor, ends: Tensor) -> Tensor:
    activation = _fusable(getattr(experts, "act_fn", None))
    if not getattr(experts, "has_gate", True):
        hidden = _project(experts, "up_proj", tokens, ends, rows, activation)
        return hidden if activation else experts.act_fn(hidden)
    # A model may have a gate of its own, such as one that clamps or that interleaves its columns.
    if activation and getattr(experts._apply_gate, "__name__", "") == "_default_apply_gate":
        return _project(experts, "gate_up_proj", tokens, ends, rows, activation, gated=True)
    return experts._apply_gate(_project(experts, "gate_up_proj", tokens, ends, rows, None))


@ignores_default_device
def run_experts(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """Nothing in it waits for the device."""
    down = experts.stored("down_proj")[0] if isinstance(experts, PackedExperts) else experts.down_proj
    groups = down.shape[0]
    ends, rows, places = permute(top_k_index, groups)
    results = _project(experts, "down_proj", _hidden(experts, hidden_states, rows, ends), ends, None, None)
    if getattr(experts, "has_post_expert_norm", False):
        numbers = torch.searchsorted(ends, torch.arange(len(rows), dtype=ends.dtype, device=ends.device), right=True)
        normed = experts._apply_post_expert_norm(results, numbers.clamp(max=groups - 1))
        results = normed.masked_fill((numbers >= groups)[:, None], 0)
    return unpermute(results, places, top_k_weights, hidden_states.dtype)
