"""The peers of attention with a score or a mask rule. The rules are those of `src/operations/rule.rs`."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from attention import Case, compiled_flex
from peer import OURS, Call, Peers, Tensors, Way, installed, require
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

SOFTCAP = 30.0
REACH = 512
GLOBAL_TOKENS = 16
RADIUS = 6
IMAGE_WIDTH = 64
MOST_DISTANCE = 128
# Of a dense bias for SDPA.
MOST_ENTRIES = 1 << 29

Rule = Callable[..., Tensor]
Attend = Callable[[Tensor, Tensor, Tensor], Any]


def mask_rules(tokens: int, table: Tensor) -> dict[str, Rule]:
    def is_neighbour(_b: Tensor, _h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        rows_away = (i // IMAGE_WIDTH - j // IMAGE_WIDTH).abs()
        return (rows_away <= RADIUS) & ((i % IMAGE_WIDTH - j % IMAGE_WIDTH).abs() <= RADIUS)

    return {
        "causal": lambda _b, _h, i, j: j <= i,
        "window": lambda _b, _h, i, j: (j <= i) & (i - j <= REACH),
        "documents": lambda _b, _h, i, j: (j <= i) & (table[i] == table[j]),
        "prefix": lambda _b, _h, i, j: (j <= i) | (j < tokens // 4),
        "local_global": lambda _b, _h, i, j: ((i - j).abs() <= REACH) | (i < GLOBAL_TOKENS) | (j < GLOBAL_TOKENS),
        "neighbourhood": is_neighbour,
    }


def score_rules(table: Tensor) -> dict[str, Rule]:
    return {
        "alibi": lambda score, _b, h, i, j: score - table[h] * (i - j).abs(),
        "softcap": lambda score, _b, _h, _i, _j: (score / SOFTCAP).tanh() * SOFTCAP,
        "relative": lambda score, _b, h, i, j: score + table[h, (j - i + MOST_DISTANCE).clamp(0, 2 * MOST_DISTANCE)],
    }


def rules_of(case: Case, tensors: Tensors) -> tuple[Rule | None, Rule | None]:
    """The score rule and the mask rule."""
    require(not (case.causal or case.needs_mask or case.biased), "it is given a rule only alone")
    table = tensors.get("rule_table", torch.empty(0))
    return score_rules(table).get(case.rule), mask_rules(case.keys[0], table).get(case.rule)


def flex_form(case: Case, is_ours: bool, tensors: Tensors) -> Attend:
    """FlashCore's `flex_attention` or PyTorch's compiled one, each with a block mask that it has made beforehand."""
    library = installed("flashcore" if is_ours else "torch.nn.attention.flex_attention")
    score_mod, mask_mod = rules_of(case, tensors)
    mask = None
    if mask_mod:
        mask = library.create_block_mask(mask_mod, None, None, case.queries[0], case.keys[0], tensors["q"].device)
    attend = library.flex_attention if is_ours else compiled_flex(case)
    return functools.partial(attend, score_mod=score_mod, block_mask=mask, enable_gqa=case.group > 1)


def dense_form(case: Case, tensors: Tensors) -> Attend:
    """SDPA, with the rule made into a tensor beforehand."""
    score_mod, mask_mod = rules_of(case, tensors)
    q = tensors["q"]
    require(case.rule != "softcap", "a cap is no bias")
    require(mask_mod or q.shape[1] * q.shape[2] ** 2 <= MOST_ENTRIES, "its bias would be too large")
    places = torch.arange(q.shape[2], device=q.device)
    arguments = (0, torch.arange(q.shape[1], device=q.device)[:, None, None], places[:, None], places)
    bias = q.new_zeros(1, 1, 1, 1)
    if mask_mod:
        bias = torch.where(mask_mod(*arguments), bias, -torch.inf)
    elif score_mod:
        bias = score_mod(bias, *arguments).to(q.dtype)
    return functools.partial(scaled_dot_product_attention, attn_mask=bias, enable_gqa=case.group > 1)


def forms(case: Case) -> dict[str, Callable[[Tensors], Attend]]:
    return {
        OURS: functools.partial(flex_form, case, True),
        "PyTorch FlexAttention": functools.partial(flex_form, case, False),
        "PyTorch SDPA, dense mask": functools.partial(dense_form, case),
    }


def forward(form: Callable[[Tensors], Attend], tensors: Tensors) -> Call:
    return Call(functools.partial(form(tensors), tensors["q"], tensors["k"], tensors["v"]))


def peers(settings: dict[str, Any], on_gpu: bool) -> Peers:
    found = forms(Case(settings)).items()
    return {name: [Way(functools.partial(forward, form), cpu_types=())] for name, form in found}
