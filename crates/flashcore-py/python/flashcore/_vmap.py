"""Attention under `torch.vmap`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ._call import INPUT_AXES, is_batched, unflatten

Operator = Callable[..., tuple[Tensor, Tensor]]

# The tensors whose first axis counts sequences, each with its full number of axes.
_RANKS = {"q": 4, "k": 4, "v": 4} | {name: len(axes) for name, axes in INPUT_AXES.items() if axes[0] == "b"}
_BROADCAST = tuple(name for name, axes in INPUT_AXES.items() if axes == "bhqk")


def mapped_first(tensor: Tensor, axis: int | None) -> Tensor:
    """With the mapped axis first. A tensor that is not mapped gets one of length 1."""
    return tensor.unsqueeze(0) if axis is None else tensor.movedim(axis, 0)


def map_attention(operator: Operator, flat: tuple[Any, ...], axes: Any, count: int) -> tuple[Tensor, Tensor]:
    """The stacked results of `count` calls. `axes` has the mapped axes of the operator's arguments."""
    call = unflatten(*flat)
    named = list(zip(flat[1].split(), flat[0], axes[0], strict=True))
    q = mapped_first(call.q, axes[0][0])
    can_join = all(axis is None or name in _RANKS for name, _, axis in named) and q.dim() == _RANKS["q"] + 1
    # Joined sequences would each get a pattern of dropout, and a number in rules, of their own.
    if call.dropout or call.rules or not is_batched(call) or not can_join:
        out, lse = map_one_by_one(operator, flat, axes, count)
        return out, lse

    shape = (count, q.shape[1])
    joined = [_joined(name, tensor, axis, shape) if name in _RANKS else tensor for name, tensor, axis in named]
    out, lse = operator(joined, *flat[1:])
    return out.unflatten(0, shape), lse.unflatten(0, shape)


def _joined(name: str, tensor: Tensor, axis: int | None, shape: tuple[int, int]) -> Tensor:
    """With the mapped axis and that of the sequences, of `shape`, as one."""
    rank = _RANKS[name]
    tensor = mapped_first(tensor, axis)
    while tensor.dim() <= rank:
        tensor = tensor.unsqueeze(1)
    if name not in _BROADCAST or tensor.shape[:2] != (1, 1):
        tensor = tensor.expand(*shape, *tensor.shape[2:])
    return tensor.flatten(0, 1) if rank > 1 else tensor.flatten().contiguous()


def map_one_by_one(operator: Any, arguments: tuple[Any, ...], axes: tuple[Any, ...], count: int) -> list[Tensor]:
    """Each of an operator's results, stacked over `count` calls."""
    results = [operator(*_selected(arguments, axes, index)) for index in range(count)]
    return [torch.stack(parts) for parts in zip(*results, strict=True)]


def _selected(argument: Any, axis: Any, index: int) -> Any:
    if isinstance(axis, (list, tuple)):
        return [_selected(item, own_axis, index) for item, own_axis in zip(argument, axis, strict=False)]
    return argument if axis is None else argument.select(axis, index).contiguous()
