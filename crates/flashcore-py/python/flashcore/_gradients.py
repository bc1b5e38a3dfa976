"""The backward pass of attention: its operator, and what autograd keeps for it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, empty_like, get_num_threads

from . import _native
from ._call import TABLES, Call, has_rows_first, hooks, schema_after, tensor_places
from ._operators import define, refuse_gradient, refuse_gradients
from ._private import is_batched
from ._routing import DIRECT, route_of
from ._spelling import respelled
from ._vmap import map_one_by_one

NO_SECOND_DERIVATIVES = "FlashCore does not serve second derivatives of attention"
# The fields that have gradients, in the order that the operator returns them.
_DIFFERENTIABLE = ("q", "k", "v", "mask", "sinks", *TABLES)
_OPTIONAL = _DIFFERENTIABLE[3:]
# From a field's index in a call to that of its gradient.
_GRADIENT_AT = {Call._fields.index(name): index for index, name in enumerate(_DIFFERENTIABLE)}
# The operator's first arguments. A `Call` follows.
_RESULTS = {"out": Tensor, "lse": Tensor, "d_out": Tensor, "d_lse": Tensor | None, "wanted": list[bool]}


def _new_gradients(call: Call, lse: Tensor, wanted: list[bool]) -> list[Any]:
    """`wanted` has an entry for each gradient after the first three. One that is not wanted is None."""
    gradients: list[Any] = [empty_like(call.q), empty_like(call.k), empty_like(call.v)]
    if True not in wanted:
        return gradients + [None] * len(wanted)
    for name, is_wanted in zip(_OPTIONAL, wanted, strict=True):
        gradients.append(lse.new_empty(getattr(call, name).shape) if is_wanted else None)
    return gradients


def _run(call: Call, out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor | None, wanted: list[bool]) -> list[Any]:
    gradients = _new_gradients(call, lse, wanted)
    # The gradient of a sum is one expanded value, which a GPU's tuned kernels cannot address.
    strides = d_out.stride()
    if strides[-1] != 1 or 0 in strides:
        d_out = d_out.contiguous()
    if has_rows_first(call):
        lse = lse.mT
        d_lse = None if d_lse is None else d_lse.mT
    try:
        for hook in hooks:
            call = hook(call)
        # Any other name is that of a forward kernel.
        if call.kernel_name not in (None, "portable"):
            call = call._replace(kernel_name=None)
        _native.attention_backward(get_num_threads(), call, (out, lse, d_out, d_lse), gradients)
    except (TypeError, ValueError) as error:
        raise respelled(error, call.spelling) from error.__cause__
    return gradients


def _as_tensors(gradients: list[Any], lse: Tensor) -> list[Tensor]:
    """An operator cannot return None, so a gradient that is not wanted is empty."""
    return [lse.new_empty((0,)) if gradient is None else gradient for gradient in gradients]


def _fake(out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Any, wanted: list[bool], *fields: Any) -> list[Tensor]:
    return _as_tensors(_new_gradients(Call(*fields), lse, wanted), lse)


def _compute(out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Any, wanted: list[bool], *fields: Any) -> list[Tensor]:
    return _as_tensors(_run(Call(*fields), out, lse, d_out, d_lse, wanted), lse)


_compute.__signature__ = schema_after(_RESULTS, list[Tensor])  # type: ignore[attr-defined]
backward_operator = define("attention_backward", _compute, _fake)
refuse_gradients(backward_operator, NO_SECOND_DERIVATIVES)


@torch.library.register_vmap(backward_operator)
def _(info: Any, axes: tuple[Any, ...], *arguments: Any) -> tuple[list[Tensor], list[int]]:
    gradients = map_one_by_one(backward_operator, arguments, axes, info.batch_size)
    return gradients, [0] * len(gradients)


def nothing_optional() -> list[bool]:
    """The operator's `wanted`, for only the gradients of `q`, `k` and `v`."""
    return [False] * len(_OPTIONAL)


def gradients_of(
    call: Call, out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor | None, wanted: list[bool]
) -> list[Any]:
    """The gradients of `q`, `k` and `v`, and then the wanted ones of the rest, by the cheapest route."""
    # With second derivatives on, `out` needs a gradient whenever any input does.
    is_plain = route_of(call.q, call.k, call.v, call.mask, out, d_out, d_lse) == DIRECT
    if is_plain and not is_batched(d_out) and (d_lse is None or not is_batched(d_lse)):
        return _run(call, out, lse, d_out, d_lse, wanted)
    return backward_operator(out, lse, d_out, d_lse, wanted, *call)


def keep(ctx: Any, call: Call, places: list[int], results: tuple[Tensor, Tensor]) -> None:
    """`places` are those of the call's tensors. Only autograd may hold these, since checkpointing makes it let go."""
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*results, *[call[place] for place in places])
    fields = list(call)
    for place in places:
        fields[place] = None
    ctx.fields = fields
    ctx.places = places


def gradients_at(ctx: Any, needs: Sequence[bool], d_out: Tensor | None, d_lse: Tensor | None) -> list[Tensor | None]:
    """The gradient of each tensor that `keep` kept, or None where `needs` says so."""
    out, lse, *tensors = ctx.saved_tensors
    fields = ctx.fields.copy()
    wanted = [False] * len(_DIFFERENTIABLE)
    for place, tensor, is_needed in zip(ctx.places, tensors, needs, strict=True):
        fields[place] = tensor
        if is_needed and place in _GRADIENT_AT:
            wanted[_GRADIENT_AT[place]] = True
    if d_out is None:
        d_out = torch.zeros_like(out)
    found = gradients_of(Call._make(fields), out, lse, d_out, d_lse, wanted[3:])

    gradients: list[Tensor | None] = []
    for place, tensor, is_needed in zip(ctx.places, tensors, needs, strict=True):
        if not is_needed:
            gradients.append(None)
        elif place in _GRADIENT_AT:
            gradient = found[_GRADIENT_AT[place]]
            gradients.append(gradient if gradient.dtype == tensor.dtype else gradient.to(tensor.dtype))
        else:
            message = f"{Call._fields[place]}: FlashCore does not serve its gradient; detach it"
            gradients.append(refuse_gradient(d_out, tensor, message))
    return gradients


def keep_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    """As `keep`, for the operator."""
    call = Call(*inputs)
    keep(ctx, call, tensor_places(call), output)


def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Tensor | None, ...]:
    """The operator's gradients: one for each argument that the dispatcher passed."""
    needs = ctx.needs_input_grad
    gradients = gradients_at(ctx, [needs[place] for place in ctx.places], d_out, d_lse)
    by_place = dict(zip(ctx.places, gradients, strict=True))
    return tuple(by_place.get(place) for place in range(len(needs)))
