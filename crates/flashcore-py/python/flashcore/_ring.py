"""Attention over a sequence that is split among processes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ._attention import attend_with_lse
from ._call import Call
from ._flash_call import ALIASES
from ._gradients import NO_SECOND_DERIVATIVES, gradients_of
from ._merge import merge_attention
from ._routing import FLOAT_TYPES, expect_tensors

_ALL = slice(None)


def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    softmax_scale: float | None = None,
    causal: bool = False,
    group: "dist.ProcessGroup | None" = None,
    zigzag: bool = False,
) -> Tensor:
    """This process's rows of `flash_attn_func` over the whole sequence. Every process of `group` must call it.

    Each holds one run of the sequence as `[batch, tokens, heads, head size]`, in the order of the ranks; the runs may
    differ in length. With `zigzag` each holds its `zigzag_part`, which gives all the same causal work. Keys and values
    pass round the ring while attention is computed on those that have arrived. All must run the backward pass, or none.
    """
    expect_tensors(q=q, k=k, v=v)
    rank = dist.get_rank(group)
    if rank < 0:
        raise ValueError("group: expected one that this process belongs to")
    lengths = _agreed_lengths(q, k, v, [causal, zigzag], group)
    ring = _Ring(group, rank, lengths, softmax_scale, causal, zigzag)
    out: Tensor = _RingAttention.apply(q, k, v, ring)
    return out


def zigzag_part(x: Tensor, rank: int, world_size: int, dim: int = 1) -> Tensor:
    """What one process holds of a sequence: of `2 * world_size` runs, the `rank`th from the start and from the end.

    The first is half of its tokens, rounded down.

    >>> flashcore.zigzag_part(torch.arange(8), rank=0, world_size=2, dim=0)
    tensor([0, 1, 6, 7])
    """
    if not 0 <= rank < world_size:
        raise ValueError(f"rank: expected 0 to {world_size - 1}, got {rank}")
    each, left_over = divmod(x.shape[dim], world_size)
    lengths = [each + (other < left_over) for other in range(world_size)]
    early = [length // 2 for length in lengths]
    late = [length - length // 2 for length in reversed(lengths)]
    runs = x.split(early + late, dim)
    return torch.cat([runs[rank], runs[-1 - rank]], dim)


class _Ring(NamedTuple):
    group: "dist.ProcessGroup | None"
    rank: int
    # Each process's count of keys.
    lengths: list[int]
    scale: float | None
    causal: bool
    zigzag: bool

    def owners(self) -> list[int]:
        """Whose keys this process holds at each step."""
        return [(self.rank - step) % len(self.lengths) for step in range(len(self.lengths))]

    def visible(self, owner: int) -> tuple[slice, slice] | None:
        """The queries of this process, and the keys of `owner`, that meet."""
        if not self.causal or owner == self.rank:
            return _ALL, _ALL
        if not self.zigzag:
            return (_ALL, _ALL) if owner < self.rank else None
        if owner < self.rank:
            return _ALL, slice(self.lengths[owner] // 2)
        return slice(self.lengths[self.rank] // 2, None), _ALL

    def call(self, q: Tensor, k: Tensor, v: Tensor, owner: int) -> Call:
        return Call(q, k, v, scale=self.scale, after=0 if self.causal and owner == self.rank else -1, aliases=ALIASES)

    @contextmanager
    def passing_on(self, held: list[Tensor], owner: int) -> Iterator[list[Tensor]]:
        """Gives tensors that have the previous owner's part once the block has ended."""
        size = len(self.lengths)
        if size == 1:
            yield held
            return
        arriving = [x.new_empty((x.shape[0], self.lengths[(owner - 1) % size], *x.shape[2:])) for x in held]
        operations = [
            dist.P2POp(operation, tensor.detach(), group=self.group, group_peer=(self.rank + offset) % size)
            for operation, tensors, offset in ((dist.isend, held, 1), (dist.irecv, arriving, -1))
            for tensor in tensors
            if tensor.numel()
        ]
        transfers = dist.batch_isend_irecv(operations) if operations else []
        try:
            yield arriving
        finally:
            for transfer in transfers:
                transfer.wait()


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, ring: _Ring) -> Tensor:
        # Merging in float32 keeps the error from growing with the number of processes.
        out = q.new_zeros((*q.shape[:3], v.shape[3]), dtype=torch.float32)
        lse = out.new_full((q.shape[0], q.shape[2], q.shape[1]), -torch.inf)
        held = [k.contiguous(), v.contiguous()]
        for owner in ring.owners():
            with ring.passing_on([] if owner == ring.owners()[-1] else held, owner) as arriving:
                if visible := ring.visible(owner):
                    rows, keys = visible
                    part, part_lse = attend_with_lse(ring.call(q[:, rows], held[0][:, keys], held[1][:, keys], owner))
                    out[:, rows], lse[..., rows] = merge_attention(out[:, rows], lse[..., rows], part.float(), part_lse)
            held = arriving
        out = out.to(q.dtype)
        ctx.save_for_backward(q, k, v, out, lse)
        ctx.ring = ring
        return out

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError(NO_SECOND_DERIVATIVES)
        (d_out,) = upstream
        q, k, v, out, lse = ctx.saved_tensors
        ring: _Ring = ctx.ring
        d_q = torch.zeros_like(q, dtype=torch.float32)
        held = [k.contiguous(), v.contiguous()]
        # The keys' gradients follow them one step behind, so that they too travel during a computation.
        sums: list[Tensor] = []
        for owner in ring.owners():
            visible = ring.visible(owner)
            with (
                ring.passing_on([] if owner == ring.owners()[-1] else held, owner) as arriving,
                ring.passing_on(sums, owner + 1) as earlier_sums,
            ):
                if visible:
                    rows, keys = visible
                    call = ring.call(q[:, rows], held[0][:, keys], held[1][:, keys], owner)
                    results = (out[:, rows], lse[..., rows], d_out[:, rows], None)
                    parts = gradients_of(call, *results, [])
                    d_q[:, rows] += parts[0]
            sums = earlier_sums or [torch.zeros_like(x, dtype=torch.float32) for x in held]
            if visible:
                for total, part in zip(sums, parts[1:3], strict=True):
                    total[:, keys] += part
            held = arriving
        with ring.passing_on(sums, ring.owners()[-1]) as own_sums:
            d_q = d_q.to(q.dtype)
        return d_q, own_sums[0].to(k.dtype), own_sums[1].to(v.dtype), None


def _agreed_lengths(q: Tensor, k: Tensor, v: Tensor, flags: list[bool], group: "dist.ProcessGroup | None") -> list[int]:
    """Each process's count of keys. All raise if any has a wrong tensor, so that none is left waiting."""
    causal, zigzag = flags
    is_sound = (
        q.dim() == k.dim() == v.dim() == 4
        and q.dtype == k.dtype == v.dtype in FLOAT_TYPES
        and k.shape[:3] == v.shape[:3]
        and (q.shape[1] == k.shape[1] or not causal)
    )
    facts = [-1] * 13
    if is_sound:
        facts = [k.shape[1], causal, zigzag, FLOAT_TYPES.index(q.dtype)] + [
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
            raise ValueError(f"rank {rank}: expected the batch size, heads, head sizes, type and flags of rank 0")
    return [length for length, *_ in everyone]
