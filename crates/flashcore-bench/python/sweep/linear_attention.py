"""The cells of the gated delta rule. Their peers are the two fallbacks of Transformers."""

import importlib
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import flashcore
import torch
from cells import Draw, Family, Race, on_same_inputs
from torch import Tensor

# A loop over more tokens than this is never the faster fallback.
MOST_RECURRENT_TOKENS = 32


def fallback(form: str, is_kda: bool) -> Callable[..., Any]:
    model, name = ("kimi_linear", "{}_kimi_delta_attention") if is_kda else ("qwen3_next", "torch_{}_gated_delta_rule")
    source = importlib.import_module(f"transformers.models.{model}.modeling_{model}")
    # Its wrapper would call Flash Linear Attention if that is installed.
    return inspect.unwrap(getattr(source, name.format(form)))


def delta_rule(name: str, draw: Draw) -> Race:
    is_kda = name.endswith("kda")
    heads = draw.size("h", range(1, 5), (1, 3, 5), (2, 4) if is_kda else (4, 16))
    key_size = draw.size("d", (8, 16, 32), (24, 48, 96), (64, 128))
    value_size = draw.size("dv", (8, 16, 32), (20, 72, 96), (64, 128))
    if name.startswith("chunk"):
        tokens = draw.size("t", range(1, 33), range(17, 200), (128, 256) if is_kda else (256, 512))
        batch = draw.size("b", (1, 2), (1, 2), (1,))
    else:
        tokens = draw.size("t", (1, 1, 2), (1, 3, 5), (1, 1, 4))
        batch = draw.size("b", range(1, 5), range(1, 10), (8, 16))
    rows = (batch, tokens, heads)
    gates = -0.2 * torch.rand(*rows, key_size) if is_kda else -0.2 * torch.rand(rows)
    state = draw.normal(batch, heads, key_size, value_size, dtype=torch.float32)
    inputs = [draw.normal(*rows, size) for size in (key_size, key_size, value_size)]
    inputs += [gates, torch.rand(rows).to(draw.dtype), state]

    def call(rule: Callable[..., Any], q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor) -> Any:
        return rule(q, k, v, g=g, beta=beta, initial_state=state, output_final_state=True, use_qk_l2norm_in_kernel=True)

    forms = ["recurrent"] if tokens <= MOST_RECURRENT_TOKENS else []
    if name.startswith("chunk"):
        forms.append("chunk")
    peers: dict[str, Any] = {f"Transformers, {form}": partial(call, fallback(form, is_kda)) for form in forms}
    return on_same_inputs(inputs, partial(call, getattr(flashcore.delta_rule, name)), peers)


FAMILIES = [Family(name, partial(delta_rule, name), [f"delta_rule.{name}"]) for name in flashcore.delta_rule.__all__]
