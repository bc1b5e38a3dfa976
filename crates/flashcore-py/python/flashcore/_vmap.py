"""Attention under `torch.vmap`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ._call import Call

Operator = Callable[..., tuple[Tensor, Tensor]]

# The fields whose first axis counts sequences, each with its full number of axes.
_RANKS = {"q": 4, "k": 4, "v": 4, "mask": 4, "block_mask": 4, "alibi_slopes": 2}
_RANKS |= {"q_lens": 1, "kv_lens": 1, "kv_starts": 1}
_BROADCAST_FIELDS = ("mask", "block_mask")


def mapped_first(tensor: Tensor, axis: int | None) -> Tensor:
    """With the mapped axis first. A tensor that is not mapped gets one of length 1."""
    return tensor.unsqueeze(0) if axis is None else tensor.movedim(axis, 0)


def map_attention(operator: Operator, call: Call, axes: dict[str, int], count: int) -> tuple[Tensor, Tensor]:
    """The stacked results of `count` calls. `axes` has the mapped axis of each field that has one."""
    is_batched = call.cu_seqlens_q is None and call.cu_seqlens_k is None and call.page_table is None
    q = mapped_first(call.q, axes.get("q"))
    if not is_batched or q.dim() != _RANKS["q"] + 1 or not axes.keys() <= _RANKS.keys():
        return _one_by_one(operator, call, axes, count)

    sequences = q.shape[1]
    joined: dict[str, Any] = {}
    for name, rank in _RANKS.items():
        tensor = getattr(call, name)
        if tensor is None:
            continue
        tensor = mapped_first(tensor, axes.get(name))
        while tensor.dim() <= rank:
            tensor = tensor.unsqueeze(1)
        if name not in _BROADCAST_FIELDS or tensor.shape[:2] != (1, 1):
            tensor = tensor.expand(count, sequences, *tensor.shape[2:])
        joined[name] = tensor.flatten(0, 1) if rank > 1 else tensor.flatten().contiguous()
    out, lse = operator(*call._replace(**joined))
    return out.unflatten(0, (count, sequences)), lse.unflatten(0, (count, sequences))


def _one_by_one(operator: Operator, call: Call, axes: dict[str, int], count: int) -> tuple[Tensor, Tensor]:
    outs = []
    lses = []
    for index in range(count):
        parts = {name: getattr(call, name).select(axis, index).contiguous() for name, axis in axes.items()}
        out, lse = operator(*call._replace(**parts))
        outs.append(out)
        lses.append(lse)
    return torch.stack(outs), torch.stack(lses)
