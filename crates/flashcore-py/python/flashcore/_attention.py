"""The attention operator that every public form of attention calls."""

import torch
from torch import Tensor, empty_like, get_num_threads

from . import _native
from ._no_gradient import refuse_gradients
from ._routing import autocast, expect_tensors, is_direct


def new_out(q: Tensor, v: Tensor) -> Tensor:
    """An output in the memory order of `q`. Shapes that make no sense are left for the kernel's checks to name."""
    rows, values = q.shape, v.shape
    if not rows or not values or rows[-1] == values[-1]:
        return empty_like(q)
    return q.new_empty((*rows[:-1], values[-1]))


def _new_results(q: Tensor, v: Tensor, heads_first: bool, packed: bool) -> tuple[Tensor, Tensor]:
    """`lse` is `[batch, heads, queries]` or `[heads, tokens]` in every layout."""
    rows = list(q.shape[:-1])
    if not heads_first:
        rows[-2:] = reversed(rows[-2:])
    out, lse = new_out(q, v), q.new_empty(rows, dtype=torch.float32)
    # Rows outside every packed sequence are never written, and have seen no key.
    return (out.zero_(), lse.fill_(-torch.inf)) if packed else (out, lse)


def _compute(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    heads_first: bool,
    bottom_right: bool,
    scale: float | None,
    before: int,
    after: int,
    mask: Tensor | None,
    softcap: float,
    alibi_slopes: Tensor | None,
    sinks: Tensor | None,
    kv_lens: Tensor | None,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    page_table: Tensor | None,
) -> tuple[Tensor, Tensor]:
    out, lse = _new_results(q, v, heads_first, cu_seqlens_q is not None)
    lse_as_out = lse if heads_first or lse.dim() < 2 else lse.mT
    settings = (heads_first, bottom_right, scale, before, after, mask, softcap, alibi_slopes, sinks)
    tables = (kv_lens, cu_seqlens_q, cu_seqlens_k, page_table)
    _native.attention(get_num_threads(), out, lse_as_out, q, k, v, *settings, *tables)
    return out, lse


_operator = torch.library.custom_op("flashcore::attention", _compute, mutates_args=())
refuse_gradients(_operator)


@_operator.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, heads_first: bool, *others: object) -> tuple[Tensor, Tensor]:
    return _new_results(q, v, heads_first, packed=False)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    heads_first: bool,
    bottom_right: bool,
    scale: float | None,
    before: int = -1,
    after: int = -1,
    mask: Tensor | None = None,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    kv_lens: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    page_table: Tensor | None = None,
    with_lse: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """`out`, and `lse` if it is asked for. A causal mask is a window of 0 `after`; -1 is unbounded."""
    rest = (softcap, alibi_slopes, sinks, kv_lens, cu_seqlens_q, cu_seqlens_k, page_table)
    if q is not None and v is not None and is_direct(q, k, v, mask, alibi_slopes, sinks):
        if with_lse:
            return _compute(q, k, v, heads_first, bottom_right, scale, before, after, mask, *rest)
        out = new_out(q, v) if cu_seqlens_q is None else new_out(q, v).zero_()
        _native.attention(
            get_num_threads(), out, None, q, k, v, heads_first, bottom_right, scale, before, after, mask, *rest
        )
        return out, None
    expect_tensors(q=q, k=k, v=v)
    if alibi_slopes is not None:
        expect_tensors(alibi_slopes=alibi_slopes)
    if heads_first:  # PyTorch's attention follows autocast, and FlashAttention does not.
        q, k, v = autocast(q), autocast(k), autocast(v)
        mask = mask if mask is None or mask.dtype == torch.float32 else autocast(mask)
    return _operator(q, k, v, heads_first, bottom_right, scale, before, after, mask, *rest)


def refuse_dropout(name: str, probability: float) -> None:
    if probability != 0:
        raise NotImplementedError(f"{name}: FlashCore does not serve dropout; expected 0, got {probability}")
