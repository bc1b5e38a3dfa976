"""Attention over a sequence that is split among processes."""

import torch
import torch.distributed as dist
from torch import Tensor

from ._merge import merge_attention
from ._routing import FLOAT_TYPES, expect_tensors
from .flash_attn_interface import flash_attn_func


def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    softmax_scale: float | None = None,
    causal: bool = False,
    group: "dist.ProcessGroup | None" = None,
) -> Tensor:
    """This process's rows of `flash_attn_func` over the whole sequence. Every process of `group` must call it.

    Each holds one run of the sequence as `[batch, tokens, heads, head size]`, in the order of the ranks; the runs may
    differ in length. Keys and values pass round the ring while attention is computed on those that have arrived.
    """
    expect_tensors(q=q, k=k, v=v)
    rank = dist.get_rank(group)
    size = dist.get_world_size(group)
    if rank < 0:
        raise ValueError("group: expected one that this process belongs to")
    lengths = _agreed_lengths(q, k, v, causal, group)
    held = [k.contiguous(), v.contiguous()]
    merged = None
    for step in range(size):
        owner = (rank - step) % size
        previous = (owner - 1) % size
        arriving = held
        transfers = []
        if step + 1 < size:
            arriving = [x.new_empty((x.shape[0], lengths[previous], *x.shape[2:])) for x in held]
            transfers = _pass_on(held, arriving, group)
        try:
            if not causal or owner <= rank:
                out, lse, _ = flash_attn_func(
                    q, held[0], held[1], 0.0, softmax_scale, causal and owner == rank, return_attn_probs=True
                )
                # Merging in float32 keeps the error from growing with the number of processes.
                merged = (out.float(), lse) if merged is None else merge_attention(*merged, out.float(), lse)
        finally:
            for transfer in transfers:
                transfer.wait()
        held = arriving
    assert merged is not None, "the first step attends to this process's own keys"
    return merged[0].to(out.dtype)


def _pass_on(held: list[Tensor], arriving: list[Tensor], group: "dist.ProcessGroup | None") -> "list[dist.Work]":
    rank = dist.get_rank(group)
    size = dist.get_world_size(group)
    operations = [
        dist.P2POp(operation, tensor.detach(), group=group, group_peer=(rank + offset) % size)
        for operation, tensors, offset in ((dist.isend, held, 1), (dist.irecv, arriving, -1))
        for tensor in tensors
        if tensor.numel()
    ]
    return dist.batch_isend_irecv(operations) if operations else []


def _agreed_lengths(q: Tensor, k: Tensor, v: Tensor, causal: bool, group: "dist.ProcessGroup | None") -> list[int]:
    """Each process's count of keys. All raise if any has a wrong tensor, so that none is left waiting."""
    is_sound = (
        q.dim() == k.dim() == v.dim() == 4
        and q.dtype == k.dtype == v.dtype in FLOAT_TYPES
        and k.shape[:3] == v.shape[:3]
        and (q.shape[1] == k.shape[1] or not causal)
    )
    facts = [-1] * 12
    if is_sound:
        facts = [k.shape[1], causal, FLOAT_TYPES.index(q.dtype)] + [
            x.shape[axis] for x in (q, k, v) for axis in (0, 2, 3)
        ]
    mine = torch.tensor(facts, device=q.device)
    gathered = [torch.empty_like(mine) for _ in range(dist.get_world_size(group))]
    dist.all_gather(gathered, mine, group=group)
    everyone = torch.stack(gathered).tolist()
    for rank, (length, *shared) in enumerate(everyone):
        if length < 0:
            raise ValueError(
                f"q, k and v of rank {rank}: expected 4 axes and one of {FLOAT_TYPES}, "
                "with as many values as keys, and if causal as many queries"
            )
        if shared != everyone[0][1:]:
            raise ValueError(f"rank {rank}: expected the batch size, heads, head sizes, type and `causal` of rank 0")
    return [length for length, *_ in everyone]
