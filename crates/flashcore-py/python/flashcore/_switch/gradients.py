"""Attention with derivatives of any order, as PyTorch's math path has. The kernels serve the first."""

from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import is_legacy_batchedtensor

from .._attention import RecordedPlain, attend, attend_with_lse, seeded
from .._call import Call
from .._gradients import gradients_of, gradients_of_plain
from .._sdpa import call_of
from .._sharded import is_dtensor
from .refusals import MAX_HEAD_SIZE

# Its place among the tensors.
_MASK = 3


def attend_with_all_derivatives(call: Call) -> Tensor:
    """`call` is one of `scaled_dot_product_attention`, with four axes."""
    if is_dtensor(call.q):
        return attend(call)
    return _Attention.apply(call.q, call.k, call.v, call.mask, seeded(call))


def attend_plain_with_all_derivatives(call: Call) -> Tensor:
    """The same for a call that needs no dispatcher, and has no mask and no dropout."""
    return _PlainAttention.apply(call, call.q, call.k, call.v)


def _needs_plain_operators(d_out: Tensor) -> bool:
    # `is_grads_batched` has a `vmap` of its own, which takes no rule for a new operator.
    return torch.is_grad_enabled() or is_legacy_batchedtensor(d_out)


class _PlainAttention(RecordedPlain):
    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> Any:
        q, k, v, out, lse = ctx.saved_tensors
        call = Call(q, k, v, *ctx.rest)
        if _needs_plain_operators(upstream[0]):
            return None, *_differentiable_gradients(call, upstream[0])[:3]
        return None, *gradients_of_plain(call, out, lse, upstream[0], None, [])


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, call: Call) -> Tensor:
        out, lse = attend_with_lse(call)
        ctx.save_for_backward(q, k, v, mask, call.get("dropout_seed"), out, lse)
        ctx.options = (call.dropout, call.after == 0, call.scale)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, mask, seed, out, lse = ctx.saved_tensors
        call = call_of(q, k, v, mask, *ctx.options)
        if seed is not None:
            call = call.with_inputs(dropout_seed=seed)
        needs = ctx.needs_input_grad[:4]
        if _needs_plain_operators(d_out):
            gradients = _differentiable_gradients(call, d_out)
        else:
            gradients = gradients_of(call, out, lse, d_out, None, [_MASK] if needs[_MASK] else [])
        return *(gradients[at] if is_needed else None for at, is_needed in enumerate(needs)), None


def _differentiable_gradients(call: Call, d_out: Tensor) -> list[Tensor]:
    """For `create_graph=True`: in plain operators, with the weights written out. Autograd sums and rounds them."""
    group = call.q.shape[1] // call.k.shape[1]
    scale = call.q.shape[3] ** -0.5 if call.scale is None else call.scale
    with torch.autocast(d_out.device.type, enabled=False):
        q, d_out = call.q.float(), d_out.float()
        k, v = (x.float().repeat_interleave(group, dim=1) for x in (call.k, call.v))
        weights = _weights(call, q @ k.mT * scale)
        kept = _dropout_factors(call) if call.dropout else 1.0
        d_weights = d_out @ v.mT * kept
        d_scores = weights * (d_weights - (d_weights * weights).sum(-1, keepdim=True))
        d_k = _sum_groups(d_scores.transpose(2, 3) @ q * scale, group)
        d_v = _sum_groups((weights * kept).mT @ d_out, group)
        return [d_scores @ k * scale, d_k, d_v, d_scores]


def _sum_groups(x: Tensor, group: int) -> Tensor:
    batch, heads, rows, columns = x.shape
    return x.reshape(batch, heads // group, group, rows, columns).sum(2)


def _weights(call: Call, scores: Tensor) -> Tensor:
    if call.mask is not None:
        scores = torch.where(call.mask, scores, -torch.inf) if call.mask.dtype == torch.bool else scores + call.mask
    if call.after == 0:
        is_later = torch.ones(scores.shape[2:], dtype=torch.bool, device=scores.device).triu(1)
        scores = scores.masked_fill(is_later, -torch.inf)
    sees_nothing = scores.isneginf().all(-1, keepdim=True)
    return scores.masked_fill(sees_nothing, 0).softmax(-1).masked_fill(sees_nothing, 0)


def _dropout_factors(call: Call) -> Tensor:
    """What dropout multiplied each weight by. With equal scores and the identity for values, the output shows it."""
    key_count = call.k.shape[2]
    q, k = (x.new_zeros((*x.shape[:3], 1), dtype=torch.float32) for x in (call.q, call.k))
    pieces = [
        attend(call._replace(q=q, k=k, v=columns.expand(*k.shape[:3], -1), mask=None, after=-1))
        for columns in torch.eye(key_count, dtype=torch.float32, device=q.device).split(MAX_HEAD_SIZE, dim=1)
    ]
    return torch.cat(pieces, -1) * key_count
