"""The one call, and the one operator, behind every form of attention."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, empty_like, get_num_threads

from . import _native
from ._call import OPTIONAL_TENSORS, Call
from ._no_gradient import refuse_gradients
from ._routing import autocast, expect_tensors, is_direct
from ._spelling import respelled
from ._vmap import map_attention

# Each sees every call just before it runs, also from a compiled graph, and may change it. `_modes.py` fills this.
hooks: list[Callable[[Call], Call]] = []


def attend(call: Call, follows_autocast: bool = False) -> Tensor:
    if is_direct(call.q, call.k, call.v, call.mask, call.alibi_slopes, call.sinks):
        out = _new_out(call)
        run(call, out, None)
        return out
    return _dispatch(call, follows_autocast)[0]


def attend_with_lse(call: Call, follows_autocast: bool = False) -> tuple[Tensor, Tensor]:
    """`lse` is `[batch, heads, queries]` in every layout, or `[heads, tokens]` for packed queries."""
    if is_direct(call.q, call.k, call.v, call.mask, call.alibi_slopes, call.sinks):
        return _compute(*call)
    return _dispatch(call, follows_autocast)


def _dispatch(call: Call, follows_autocast: bool) -> tuple[Tensor, Tensor]:
    _expect_types(call)
    if follows_autocast:
        mask = call.mask
        if mask is not None and mask.dtype != torch.float32:
            mask = autocast(mask)
        call = call._replace(q=autocast(call.q), k=autocast(call.k), v=autocast(call.v), mask=mask)
    return operator(*call)


def _expect_types(call: Call) -> None:
    """The dispatcher's own complaints would use the operator's names."""
    try:
        expect_tensors(q=call.q, k=call.k, v=call.v)
        expect_tensors(**{name: getattr(call, name) for name in OPTIONAL_TENSORS if getattr(call, name) is not None})
        if isinstance(call.scale, (str, tuple, list)):
            raise TypeError(f"scale: expected a number, got {type(call.scale).__name__}")
    except (TypeError, NotImplementedError) as error:
        raise respelled(error, call.spelling) from None


def _new_out(call: Call) -> Tensor:
    """Shapes that make no sense are left for the kernel's checks to name."""
    q = call.q
    if q is None or call.v is None:
        _expect_types(call)
    q_shape = q.shape
    v_shape = call.v.shape
    if q_shape and v_shape and q_shape[-1] != v_shape[-1]:
        out = q.new_empty((*q_shape[:-1], v_shape[-1]))
    elif call.heads_first or q.is_contiguous():
        # In the memory order of `q`, which spares a model the copy when it joins the heads again.
        out = empty_like(q)
    else:
        out = q.new_empty(q_shape)
    # Rows outside every sequence are never written.
    return out if call.cu_seqlens_q is None and call.q_lens is None else out.zero_()


def _has_rows_first(call: Call) -> bool:
    return call.q.dim() > 2 and (call.cu_seqlens_q is not None or not call.heads_first)


def _new_lse(call: Call) -> Tensor:
    shape = list(call.q.shape[:-1])
    if _has_rows_first(call):
        shape[-2], shape[-1] = shape[-1], shape[-2]
    lse = call.q.new_empty(shape, dtype=torch.float32)
    return lse if call.cu_seqlens_q is None and call.q_lens is None else lse.fill_(-torch.inf)


def run(call: Call, out: Tensor, lse: Tensor | None) -> None:
    """Fills the outputs, behind the back of PyTorch: the caller is the operator, or has asked `is_direct`."""
    try:
        if call.dropout:
            raise NotImplementedError(f"dropout: FlashCore does not serve dropout; expected 0, got {call.dropout}")
        for hook in hooks:
            call = hook(call)
        _native.attention(get_num_threads(), call, out, lse)
    except (TypeError, ValueError, NotImplementedError) as error:
        raise respelled(error, call.spelling) from error.__cause__


def _compute(*fields: Any) -> tuple[Tensor, Tensor]:
    call = Call(*fields)
    out = _new_out(call)
    lse = _new_lse(call)
    run(call, out, lse.mT if _has_rows_first(call) else lse)
    return out, lse


def _fake(*fields: Any) -> tuple[Tensor, Tensor]:
    call = Call(*fields)
    return _new_out(call), _new_lse(call)


def _vmap(info: Any, axes: tuple[int | None, ...], *fields: Any) -> tuple[tuple[Tensor, Tensor], tuple[int, int]]:
    mapped = {name: axis for name, axis in zip(Call._fields, axes, strict=False) if axis is not None}
    return map_attention(operator, Call(*fields), mapped, info.batch_size), (0, 0)


# PyTorch infers the operator's schema from this.
_compute.__signature__ = inspect.signature(Call).replace(return_annotation=tuple[Tensor, Tensor])  # type: ignore[attr-defined]
operator = torch.library.custom_op("flashcore::attention", _compute, mutates_args=())
operator.register_fake(_fake)
operator.register_vmap(_vmap)
refuse_gradients(operator)
