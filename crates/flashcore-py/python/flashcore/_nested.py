"""Nested tensors. The usual jagged ones are packed batches."""

from typing import Any

import torch
from torch import Tensor

from ._attention import attend
from ._call import Call


def is_packed(tensor: Any) -> bool:
    """Whether it is jagged, and only its sequence axis varies: `[batch, heads, sequence, head size]`."""
    if tensor.layout != torch.jagged or tensor.dim() != 4:
        return False
    heads, _, head_size = tensor.values().shape
    return tensor.shape[1] == heads and tensor.shape[3] == head_size


def attend_packed(call: Call) -> Any:
    """`call` has tensors that are `is_packed`. The result shares the offsets of `q`, so the two can be added."""
    q: Any = call.q
    k: Any = call.k
    v: Any = call.v
    packed = call._replace(
        q=q.values().transpose(0, 1),
        k=k.values().transpose(0, 1),
        v=v.values().transpose(0, 1),
        heads_first=False,
    ).with_inputs(
        cu_seqlens_q=q.offsets().int(),
        cu_seqlens_k=k.offsets().int(),
        q_lens=None if q.lengths() is None else q.lengths().int(),
        kv_lens=None if k.lengths() is None else k.lengths().int(),
    )
    out = attend(packed, follows_autocast=True)
    return torch.nested.nested_tensor_from_jagged(out, q.offsets(), q.lengths()).transpose(1, 2)


def nested_like(query: Any, outs: list[Tensor]) -> Tensor:
    """One result for each of its sequences, in its layout."""
    if query.layout != torch.jagged:
        return torch.nested.as_nested_tensor(outs)
    axis = next(axis for axis in range(1, query.dim()) if isinstance(query.shape[axis], torch.SymInt))
    values = torch.cat(outs, axis - 1)
    if query.lengths() is None:
        return torch.nested.nested_tensor_from_jagged(values, query.offsets(), jagged_dim=axis)
    return torch.nested.nested_tensor_from_jagged(values, lengths=query.lengths(), jagged_dim=axis)
