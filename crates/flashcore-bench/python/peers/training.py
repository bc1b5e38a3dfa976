"""The peers of attention's backward pass, and of dropout. Each runs through autograd, and need not be deterministic."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import rules
import torch
from attention import BACKENDS, Case, additive_mask, first, heads_first
from peer import OURS, Call, Peers, Tensors, Way, installed, require
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention


class TrainingCase(Case):
    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__(settings)
        self.dropout: float = settings["dropout"]
        # "forward", "backward" or "both".
        self.passes: str = settings.get("passes", "forward")


@dataclass
class Part:
    """One call of a peer, on tensors in its own layout."""

    attend: Callable[..., Any]
    inputs: list[Tensor]
    d_out: Tensor


def with_d_out(case: TrainingCase, tensors: Tensors) -> list[list[Tensor]]:
    """For Q, K, V and the output's gradient: each sequence's `[tokens, heads, size]`."""
    require(case.is_square and not case.block_period, "it is given only self-attention with no block mask")
    d_out = case.sequences(tensors | {"q": tensors.get("d_out", tensors["q"])})[0]
    return [*case.sequences(tensors), d_out]


def timed(case: TrainingCase, parts: list[Part], finish: Callable[[list[Tensor]], Tensor]) -> Call:
    """`finish` puts each part's output, or its gradient of Q, into FlashCore's layout."""
    if case.passes == "forward":
        return Call(lambda: [first(part.attend(*part.inputs)) for part in parts], finish)
    leaves = [[x.detach().requires_grad_() for x in part.inputs] for part in parts]
    all_leaves = [x for inputs in leaves for x in inputs]
    d_outs = [part.d_out for part in parts]

    def forward() -> list[Tensor]:
        with torch.enable_grad():
            return [first(part.attend(*inputs)) for part, inputs in zip(parts, leaves, strict=True)]

    kept = forward() if case.passes == "backward" else None

    def run() -> tuple[Tensor, ...]:
        return torch.autograd.grad(kept or forward(), all_leaves, d_outs, retain_graph=kept is not None)

    return Call(run, lambda gradients: finish(list(gradients[::3])), can_be_captured=False)


def sdpa(case: TrainingCase, backend: SDPBackend | None, tensors: Tensors) -> Call:
    """One call for each set of sequences that are alike. With no backend it is FlashCore's."""
    on_cpu = not tensors["q"].is_cuda
    if on_cpu and backend is not None:
        # On a CPU only the unfused form has dropout.
        require(backend == (SDPBackend.MATH if case.dropout else SDPBackend.FLASH_ATTENTION), "it does not serve here")
    function = (
        scaled_dot_product_attention if backend is not None else installed("flashcore").scaled_dot_product_attention
    )
    sequences = with_d_out(case, tensors)
    parts = []
    for members in case.alike.values():
        q, k, v, d_out = (heads_first([each[member] for member in members]) for each in sequences)
        mask = additive_mask(case, tensors, q, k) if case.needs_mask else None
        options = {"is_causal": case.causal and mask is None, "enable_gqa": case.group > 1}
        parts.append(
            Part(functools.partial(function, attn_mask=mask, dropout_p=case.dropout, **options), [q, k, v], d_out)
        )

    def finish(results: list[Tensor]) -> Tensor:
        by_sequence: dict[int, Tensor] = {}
        for members, result in zip(case.alike.values(), results, strict=True):
            by_sequence |= dict(zip(members, result.transpose(1, 2), strict=True))
        return case.from_tokens_first(torch.cat([by_sequence[sequence] for sequence in sorted(by_sequence)]))

    return timed(case, parts, finish)


def flash_form(case: TrainingCase, package: str, unbounded: int | None, tensors: Tensors) -> Call:
    """FlashAttention's functions, from one of its versions or from FlashCore."""
    require(tensors["q"].is_cuda or package == "flashcore", "it needs a GPU")
    require(not case.has_mask, "it is given no mask")
    library = installed(package)
    options: dict[str, Any] = {"causal": case.causal, "window_size": (case.window or unbounded, unbounded)}
    if case.dropout:
        require(package in ("flashcore", "flash_attn"), "it has no dropout")
        options["dropout_p"] = case.dropout
    *inputs, d_out = map(torch.stack if case.is_even else torch.cat, with_d_out(case, tensors))
    attend = library.flash_attn_func
    if not case.is_even:
        names = ["cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"]
        options |= dict(zip(names, case.packed(tensors)[3:], strict=True))
        attend = library.flash_attn_varlen_func
    part = Part(functools.partial(attend, **options), inputs, d_out)
    return timed(case, [part], lambda results: case.from_tokens_first(results[0]))


def with_rule(case: TrainingCase, form: Callable[[Tensors], rules.Attend], tensors: Tensors) -> Call:
    require(not case.dropout, "it is given no dropout beside a rule")
    part = Part(form(tensors), [tensors[name] for name in "qkv"], tensors["d_out"])
    return timed(case, [part], lambda results: results[0])


def peers(settings: dict[str, Any], on_gpu: bool) -> Peers:
    case = TrainingCase(settings)
    if case.rule:
        forms = rules.forms(case)
        if not on_gpu:
            # It has no backward pass on a CPU.
            del forms["PyTorch FlexAttention"]
        return {name: [Way(functools.partial(with_rule, case, form), cpu_types=())] for name, form in forms.items()}
    ours = functools.partial(sdpa, case, None)
    if case.window or not case.is_even:
        ours = functools.partial(flash_form, case, "flashcore", -1)
    found = {OURS: [Way(ours, cpu_types=())]}
    for name, backend in (BACKENDS | ({} if on_gpu else {"math": SDPBackend.MATH})).items():
        context = functools.partial(sdpa_kernel, [backend])
        found[f"PyTorch SDPA {name}"] = [Way(functools.partial(sdpa, case, backend), context=context)]
    return found | {
        "FlashAttention-2": [Way(functools.partial(flash_form, case, "flash_attn", -1))],
        "FlashAttention-3": [Way(functools.partial(flash_form, case, "flash_attn_interface", -1))],
        "FlashAttention-4": [Way(functools.partial(flash_form, case, "flash_attn.cute", None))],
    }
