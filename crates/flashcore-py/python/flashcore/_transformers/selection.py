"""Sparse attention as in DeepSeek V3.2, where an indexer selects a few keys for each query.

Transformers writes the selection out as a dense mask. For FlashCore it stays a list of indices, so that the cost
follows the selection and not the length of the sequence.
"""

from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._call import Call
from .._operators import needs_gradient
from .name import NAME

_MASK_BUILDER = "build_attention_mask_from_topk"
# Queries that share their keys cost little more than one query does, up to about this many.
_ROWS_IN_A_TILE = 16


class Selection(NamedTuple):
    """Takes the place of the mask. `indices` is `[batch, queries, slots]`, and any that is out of range is empty."""

    indices: Tensor

    def restrict(self, call: Call) -> Call:
        """`call` is batched, with the sequence before the heads. Its mask is a bias or None."""
        keys = call.k.shape[1]
        indices = torch.where((self.indices >= 0) & (self.indices < keys), self.indices, -1)
        is_training = call.dropout or needs_gradient(call.q, call.k, call.v, call.mask, call.get("sinks"))
        if not is_training and _is_cheaper_than_a_mask(call, indices.shape[2]):
            return call.with_inputs(key_indices=_without_repeats(indices).int())
        # An empty slot marks a column of its own, which is then cut off.
        visible = indices.new_zeros((*indices.shape[:2], keys + 1), dtype=torch.bool)
        visible = visible.scatter(2, indices.long() + 1, True)[:, None, :, 1:].contiguous()
        return call._replace(mask=visible if call.mask is None else torch.where(visible, call.mask, -torch.inf))

    def with_eagers_padding(self, call: Call, out: Tensor) -> Tensor:
        """A prompt's padding selects no key. Eager attention then weighs all alike, unless a sink takes the weight."""
        if out.shape[1] == 1 or call.has("sinks"):
            return out
        has_keys = ((self.indices >= 0) & (self.indices < call.k.shape[1])).any(-1)
        mean = call.v.mean(1, keepdim=True).repeat_interleave(out.shape[2] // call.v.shape[2], 2)
        return torch.where(has_keys[..., None, None], out, mean.to(out.dtype))


def _is_cheaper_than_a_mask(call: Call, slots: int) -> bool:
    """Under a mask a tile of queries shares each key that it reads. With indices only one query's heads do."""
    group = call.q.shape[2] // call.k.shape[2]
    rows_with_indices = min(group, _ROWS_IN_A_TILE)
    rows_with_a_mask = min(group * call.q.shape[1], _ROWS_IN_A_TILE)
    return slots * rows_with_a_mask < call.k.shape[1] * rows_with_indices


def _without_repeats(indices: Tensor) -> Tensor:
    """The kernels would count a key twice that is listed twice."""
    ordered = indices.sort().values
    return ordered.masked_fill(ordered.diff(prepend=ordered[..., :1] - 1) == 0, -1)


def keep_selections_as_indices(source: ModuleType) -> None:
    """Replaces the function by which the models in `source` make that mask. Other implementations still get theirs."""
    build_mask = vars(source).get(_MASK_BUILDER)
    if build_mask is None or build_mask.__module__ == __name__:
        return

    def select(config: Any, topk_indices: Tensor, *arguments: Any, **options: Any) -> Any:
        # A selection for each head has four axes.
        if config._attn_implementation == NAME and topk_indices.dim() == 3:
            return Selection(topk_indices)
        return build_mask(config, topk_indices, *arguments, **options)

    setattr(source, _MASK_BUILDER, select)
