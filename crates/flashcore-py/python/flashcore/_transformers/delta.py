"""Runs the linear attention of hybrid models on FlashCore's gated delta rule.

Transformers has no registry for it: a layer calls functions of its source file, and hands them its own keywords. So a
hook on the layers of a model that asks for FlashCore adds one keyword, and wrappers of those functions look for it.
Calls without it, which are those of every other model, go on to Transformers' own code.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils.import_utils import is_tracing

from ..delta_rule import chunk_gated_delta_rule, chunk_kda
from .batching import is_batching_step
from .name import NAME

_RULES = (
    "torch_chunk_gated_delta_rule",
    "torch_recurrent_gated_delta_rule",
    "chunk_kimi_delta_attention",
    "recurrent_kimi_delta_attention",
)
_CONVOLUTION = "causal_conv1d_fn"
# Its value is the batch's `Documents`, or None if each row is one sequence.
_KEYWORD = "flashcore_documents"


class Documents(NamedTuple):
    """Documents that are packed into the rows of a batch."""

    # int32: where each starts in the flattened batch. Each row starts one, and some may be empty.
    offsets: Tensor
    tokens_of_row: int

    def owners(self, places: Tensor) -> Tensor:
        """The document at each of some places in the flattened batch."""
        return torch.searchsorted(self.offsets, places, right=True) - 1

    def row_starts(self, batch: int) -> Tensor:
        return torch.arange(batch, dtype=torch.int32, device=self.offsets.device) * self.tokens_of_row


def use_delta_rule(model: torch.nn.Module, config: Any = None) -> None:
    """Hooks each layer that has a delta rule. It follows the config of the innermost model around it."""
    if isinstance(model, PreTrainedModel):
        config = vars(model).get("config")
    forward = inspect.unwrap(type(model).forward)
    if inspect.isfunction(forward) and forward.__module__.startswith("transformers.models."):
        names = [name for name in _RULES if name in forward.__code__.co_names]
        for name in names:
            _wrap(forward.__globals__, name, _delta_rule)
        if names and not any(getattr(hook, "func", None) is _add_keyword for hook in model._forward_pre_hooks.values()):
            model.register_forward_pre_hook(functools.partial(_add_keyword, config), with_kwargs=True)
        if names and _CONVOLUTION in forward.__globals__:
            _wrap(forward.__globals__, _CONVOLUTION, _convolve)
    for part in model.children():
        use_delta_rule(part, config)


def _wrap(source: dict[str, Any], name: str, ours: Callable[..., Any]) -> None:
    stock = source[name]
    if getattr(stock, "looks_for", None) == _KEYWORD:
        return

    def choose(*arguments: Any, **keywords: Any) -> Any:
        if _KEYWORD not in keywords:
            return stock(*arguments, **keywords)
        return ours(stock, keywords.pop(_KEYWORD), *arguments, **keywords)

    # With the `kernels` package it is a module, whose attributes are not to be copied.
    functools.update_wrapper(choose, stock, updated=())
    vars(choose)["looks_for"] = _KEYWORD
    source[name] = choose


def _add_keyword(
    config: Any, layer: Any, arguments: Any, keywords: dict[str, Any]
) -> tuple[Any, dict[str, Any]] | None:
    if config._attn_implementation != NAME or is_batching_step(keywords):
        return None
    offsets = keywords.get("cu_seq_lens_q")
    if offsets is None:
        return arguments, keywords | {_KEYWORD: None}
    hidden_states = arguments[0] if arguments else keywords["hidden_states"]
    # The documents stand for both.
    others = {name: value for name, value in keywords.items() if name not in ("cu_seq_lens_q", "seq_idx")}
    return arguments, others | {_KEYWORD: _documents(offsets, hidden_states)}


def _documents(offsets: Any, hidden_states: Tensor) -> Documents | None:
    batch, tokens = hidden_states.shape[:2]
    offsets = torch.as_tensor(offsets, device=hidden_states.device).flatten().int()
    if tokens == 1:
        return None
    if offsets.is_cpu and not is_tracing(offsets):
        starts = offsets.tolist()
        if starts != sorted(starts) or starts[:1] != [0] or starts[-1] > batch * tokens:
            raise ValueError(
                f"cu_seq_lens_q: expected offsets that rise from 0 to {batch * tokens} tokens, got {starts}"
            )
    rows = torch.arange(batch + 1, dtype=torch.int32, device=offsets.device) * tokens
    return Documents(torch.cat([offsets, rows]).sort().values, tokens)


def _delta_rule(
    stock: Any,
    documents: Documents | None,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **for_other_layers: Any,
) -> tuple[Tensor, Tensor | None]:
    rule: Any = chunk_kda if g.dim() == 4 else chunk_gated_delta_rule
    tensors = (query, key, value, g, beta)
    if documents is None:
        return rule(*tensors, None, initial_state, output_final_state, use_qk_l2norm_in_kernel)
    batch, tokens = query.shape[:2]
    if tokens != documents.tokens_of_row:
        raise NotImplementedError("cu_seq_lens_q: FlashCore does not serve packed documents in a cache that rolls back")
    # A cache has a state for each row, which its first document takes and its last one leaves.
    row_starts = documents.row_starts(batch)
    if initial_state is not None:
        zeros = initial_state.new_zeros((len(documents.offsets) - 1, *initial_state.shape[1:]))
        initial_state = zeros.index_copy(0, documents.owners(row_starts), initial_state)
    packed = [tensor.flatten(0, 1).unsqueeze(0) for tensor in tensors]
    out, states = rule(
        *packed, None, initial_state, output_final_state, use_qk_l2norm_in_kernel, cu_seqlens=documents.offsets
    )
    return out.view(value.shape), None if states is None else states[documents.owners(row_starts + (tokens - 1))]


def _convolve(
    stock: Any, documents: Documents | None, hidden_states: Tensor, weight: Tensor, *arguments: Any, **keywords: Any
) -> Tensor:
    """The convolution before the rule, on `[batch, channels, tokens]`. Gaps of zeros keep documents apart."""
    if documents is None:
        return stock(hidden_states, weight, *arguments, **keywords)
    batch, channels, length = hidden_states.shape
    # A cache puts earlier tokens in front, which belong to the row's first document.
    places = torch.arange(length, dtype=torch.int32, device=weight.device) - (length - documents.tokens_of_row)
    owners = documents.owners(documents.row_starts(batch).unsqueeze(1) + places.clamp(min=0))
    gap = (weight.shape[-1] - 1) * keywords.get("dilation", 1)
    spread = (places - places[0] + gap * (owners - owners[:, :1])).unsqueeze(1).expand(-1, channels, -1)
    room = hidden_states.new_zeros(batch, channels, length + gap * len(documents.offsets))
    return stock(room.scatter(2, spread, hidden_states), weight, *arguments, **keywords).gather(2, spread)
