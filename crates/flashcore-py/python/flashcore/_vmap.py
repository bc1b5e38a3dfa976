"""Attention under `torch.vmap`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ._call import Call

Operator = Callable[..., tuple[Tensor, Tensor]]

# The fields whose first axis counts sequences, each with its full number of axes.
_RANKS = {"q": 4, "k": 4, "v": 4, "mask": 4, "block_mask": 4, "alibi_slopes": 2}
_RANKS |= {"q_lens": 1, "kv_lens": 1, "kv_starts": 1, "q_scale": 2, "k_scale": 2, "v_scale": 2}
_RANKS |= {"key_indices": 3, "draft_mask": 3}
_BROADCAST_FIELDS = ("mask", "block_mask")


def mapped_first(tensor: Tensor, axis: int | None) -> Tensor:
    """With the mapped axis first. A tensor that is not mapped gets one of length 1."""
    return tensor.unsqueeze(0) if axis is None else tensor.movedim(axis, 0)


def map_attention(operator: Operator, call: Call, axes: dict[str, int], count: int) -> tuple[Tensor, Tensor]:
    """The stacked results of `count` calls. `axes` has the mapped axis of each field that has one."""
    is_batched = call.cu_seqlens_q is None and call.cu_seqlens_k is None and call.page_table is None
    q = mapped_first(call.q, axes.get("q"))
    # Joined sequences would each get a pattern of dropout, and a number in rules, of their own.
    if (
        call.dropout
        or call.rules
        or call.full_blocks is not None
        or not is_batched
        or q.dim() != _RANKS["q"] + 1
        or not axes.keys() <= _RANKS.keys()
    ):
        out, lse = map_one_by_one(operator, call, tuple(axes.get(name) for name in Call._fields), count)
        return out, lse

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


def map_one_by_one(operator: Any, arguments: tuple[Any, ...], axes: tuple[Any, ...], count: int) -> list[Tensor]:
    """Each of an operator's results, stacked over `count` calls."""
    results = []
    for index in range(count):
        pairs = zip(arguments, axes, strict=False)
        results.append(operator(*[x.select(at, index).contiguous() if isinstance(at, int) else x for x, at in pairs]))
    return [torch.stack(parts) for parts in zip(*results, strict=True)]
