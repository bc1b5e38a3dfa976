"""FlashCore as an experts implementation."""

from typing import Any

import torch
from torch import Tensor, nn

from .._grouped import grouped_mm


def _fusable(activation: object) -> str | None:
    """FlashCore's name for a model's activation, if it has one."""
    kind = type(activation).__name__
    if activation is nn.functional.silu or kind in ("SiLU", "SiLUActivation"):
        return "silu"
    if kind == "GELUActivation" or (kind == "GELU" and getattr(activation, "approximate", None) == "none"):
        return "gelu"
    return "relu" if kind == "ReLU" else None


def _project(experts: Any, name: str, x: Tensor, ends: Tensor, **fused: Any) -> Tensor:
    weight = getattr(experts, name)
    bias = getattr(experts, f"{name}_bias") if experts.has_bias else None
    return grouped_mm(x.to(weight.dtype), weight if experts.is_transposed else weight.mT, offs=ends, bias=bias, **fused)


def _hidden(experts: Any, tokens: Tensor, rows: Tensor, ends: Tensor) -> Tensor:
    activation = _fusable(getattr(experts, "act_fn", None))
    if not getattr(experts, "has_gate", True):
        hidden = _project(experts, "up_proj", tokens, ends, gather=rows, activation=activation)
        return hidden if activation else experts.act_fn(hidden)
    # A model may have a gate of its own, such as one that clamps or that interleaves its columns.
    if activation and getattr(experts._apply_gate, "__name__", "") == "_default_apply_gate":
        return _project(experts, "gate_up_proj", tokens, ends, gather=rows, activation=activation, gated=True)
    return experts._apply_gate(_project(experts, "gate_up_proj", tokens, ends, gather=rows))


def run_experts(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """Nothing in it waits for the device."""
    count, chosen = top_k_index.shape
    groups = experts.down_proj.shape[0]
    # An expert that another process holds has a number past the last, so its tokens come after every group.
    numbers, order = top_k_index.flatten().sort(stable=True)
    ends = torch.searchsorted(numbers, torch.arange(groups, device=numbers.device), right=True, out_int32=True)
    hidden = _hidden(experts, hidden_states, (order // chosen).int(), ends)
    results = _project(experts, "down_proj", hidden, ends)
    if getattr(experts, "has_post_expert_norm", False):
        normed = experts._apply_post_expert_norm(results, numbers.clamp(max=groups - 1))
        results = normed.masked_fill((numbers >= groups)[:, None], 0)
    by_token = torch.empty_like(results).index_copy(0, order, results).view(count, chosen, results.shape[1])
    return (by_token * top_k_weights[..., None]).sum(dim=1).to(hidden_states.dtype)
