"""The peers of the gated delta rule. `case` has the fields of `Delta` in `src/operations/delta.rs`."""

import ctypes
import functools
import inspect
from collections.abc import Callable
from typing import Any

import ggml
import torch
from peer import OURS, Call, Peers, Tensors, Way, installed, require
from torch import Tensor

Case = dict[str, Any]
Rule = Callable[..., tuple[Tensor, Tensor]]

INPUTS = ("q", "k", "v", "g", "beta", "state")


def timed(case: Case, tensors: Tensors, rule: Rule) -> Call:
    """The case's passes through a function with Flash Linear Attention's arguments. Its result is `out` or `d_k`."""
    is_training = case["passes"] != "forward"
    q, k, v, g, beta, state = inputs = [tensors[name].detach().requires_grad_(is_training) for name in INPUTS]
    options: dict[str, Any] = {"initial_state": state, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
    if case["packed"]:
        options["cu_seqlens"] = tensors["cu_seqlens"]
    forward = functools.partial(rule, q, k, v, g=g, beta=beta, **options)
    if not is_training:
        return Call(forward, lambda results: results[0])

    def backward(out: Tensor) -> Tensor:
        return torch.autograd.grad(out, inputs, tensors["d_out"], retain_graph=case["passes"] == "backward")[1]

    recorded = torch.enable_grad()(forward)
    if case["passes"] == "both":
        return Call(lambda: backward(recorded()[0]))
    return Call(functools.partial(backward, recorded()[0]), can_be_captured=False)


def function_of(module: str, form: str, case: Case, tensors: Tensors) -> Call:
    name = f"{form}_{'kda' if case['kda'] else 'gated_delta_rule'}"
    return timed(case, tensors, getattr(installed(module), name))


def transformers_fallback(is_chunked: bool, case: Case, tensors: Tensors) -> Call:
    require(not case["packed"], "it cannot keep packed sequences apart")
    if case["kda"]:
        require(case["key_heads"] == case["value_heads"], "it has no grouped heads")
        model, name = "kimi_linear", f"{'chunk' if is_chunked else 'recurrent'}_kimi_delta_attention"
    else:
        model, name = "qwen3_next", f"torch_{'chunk' if is_chunked else 'recurrent'}_gated_delta_rule"
    source = installed(f"transformers.models.{model}.modeling_{model}")
    # Its wrapper would call Flash Linear Attention if that is installed.
    return timed(case, tensors, inspect.unwrap(getattr(source, name)))


def ggml_operator(case: Case, tensors: Tensors) -> Call:
    """It takes only f32, and is spared the conversion and the normalisation."""
    require(not case["packed"], "it has no packed batches")
    require(case["key_dim"] == case["value_dim"], "its states are square")
    require(case["passes"] == "forward", "it has no backward pass")
    q, k, v, g, beta, state = (tensors[name].float() for name in INPUTS)
    # It pairs value heads with key heads in another order, unless there are as many of each.
    group = case["value_heads"] // case["key_heads"]
    q, k = (torch.nn.functional.normalize(x, dim=-1).repeat_interleave(group, 2) for x in (q, k))
    graph = ggml.Graph()
    operands = [graph.tensor(x) for x in (q, k, v, g.view(*beta.shape, -1), beta.unsqueeze(-1), state.mT)]
    kept_states = ctypes.c_int64(1)
    return graph.computing(graph.apply("gated_delta_net", *operands, kept_states))


def peers(case: Case, on_gpu: bool) -> Peers:
    def way(make: Callable[..., Call], *settings: Any, detail: str = "") -> Way:
        return Way(functools.partial(make, *settings, case), detail, cpu_types=())

    # A loop over tokens is only worth a trial for a few.
    is_short = max(case["lengths"]) <= 16 and case["passes"] == "forward"
    found = {
        OURS: [way(function_of, "flashcore.delta_rule", "chunk")],
        "Transformers fallback": [way(transformers_fallback, True, detail="chunked")],
    }
    if is_short:
        found["Transformers fallback"].append(way(transformers_fallback, False, detail="recurrent"))
    if on_gpu:
        module = f"fla.ops.{'kda' if case['kda'] else 'gated_delta_rule'}"
        forms = ["chunk", "fused_recurrent"] if is_short else ["chunk"]
        found["Flash Linear Attention"] = [way(function_of, module, form, detail=form) for form in forms]
    else:
        found["ggml"] = [way(ggml_operator)]
    return found
