"""The backward pass of attention: its operator, and what autograd keeps for it."""

from typing import Any

import torch
from torch import Tensor, get_num_threads

from . import _native
from ._call import TABLES, TENSORS, Call, has_rows_first, hooks, schema_after
from ._operators import define, refuse_gradient, refuse_gradients
from ._spelling import respelled
from ._vmap import map_one_by_one

NO_SECOND_DERIVATIVES = "FlashCore does not serve second derivatives of attention"
# The fields that have gradients, in the order that the operator returns them.
_DIFFERENTIABLE = ("q", "k", "v", "mask", "sinks", *TABLES)
# The operator's first arguments. A `Call` follows.
_RESULTS = {"out": Tensor, "lse": Tensor, "d_out": Tensor, "d_lse": Tensor | None, "wanted": list[bool]}


def _new_gradients(
    out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Any, wanted: list[bool], *fields: Any
) -> list[Tensor]:
    """`wanted` has an entry for each gradient after the first three. One that is not wanted is empty."""
    call = Call(*fields)
    gradients = [torch.empty_like(x) for x in (call.q, call.k, call.v)]
    for name, is_wanted in zip(_DIFFERENTIABLE[3:], wanted, strict=True):
        gradients.append(lse.new_empty(getattr(call, name).shape if is_wanted else (0,)))
    return gradients


def _compute(out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Any, wanted: list[bool], *fields: Any) -> list[Tensor]:
    call = Call(*fields)
    gradients = _new_gradients(out, lse, d_out, d_lse, wanted, *fields)
    optional = [gradient if is_wanted else None for gradient, is_wanted in zip(gradients[3:], wanted, strict=True)]
    # The gradient of a sum is one expanded value, which a GPU's tuned kernels cannot address.
    if d_out.stride(-1) != 1 or 0 in d_out.stride():
        d_out = d_out.contiguous()
    if has_rows_first(call):
        lse = lse.mT
        d_lse = None if d_lse is None else d_lse.mT

    def allocate(size: int) -> Tensor:
        return out.new_empty(-(-size // torch.int32.itemsize), dtype=torch.int32)

    try:
        for hook in hooks:
            call = hook(call)
        # Any other name is that of a forward kernel.
        if call.kernel_name != "portable":
            call = call._replace(kernel_name=None)
        _native.attention_backward(
            get_num_threads(), call, (out, lse, d_out, d_lse), [*gradients[:3], *optional], allocate
        )
    except (TypeError, ValueError) as error:
        raise respelled(error, call.spelling) from error.__cause__
    return gradients


_compute.__signature__ = schema_after(_RESULTS, list[Tensor])  # type: ignore[attr-defined]
backward_operator = define("attention_backward", _compute, _new_gradients)
refuse_gradients(backward_operator, NO_SECOND_DERIVATIVES)


@torch.library.register_vmap(backward_operator)
def _(info: Any, axes: tuple[Any, ...], *arguments: Any) -> tuple[list[Tensor], list[int]]:
    gradients = map_one_by_one(backward_operator, arguments, axes, info.batch_size)
    return gradients, [0] * len(gradients)


def nothing_optional() -> list[bool]:
    """The operator's `wanted`, for only the gradients of `q`, `k` and `v`."""
    return [False] * len(_DIFFERENTIABLE[3:])


def keep_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    call = Call(*inputs)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*output, *[getattr(call, name) for name in TENSORS])
    ctx.options = {name: value for name, value in zip(Call._fields, call, strict=True) if name not in TENSORS}


def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Tensor | None, ...]:
    out, lse, *tensors = ctx.saved_tensors
    call = Call(**ctx.options, **dict(zip(TENSORS, tensors, strict=True)))
    # The dispatcher leaves out the last arguments, where they have their defaults.
    needs = dict(zip(Call._fields, ctx.needs_input_grad, strict=False))
    if d_out is None:
        d_out = torch.zeros_like(out)
    wanted = [needs.get(name, False) for name in _DIFFERENTIABLE[3:]]
    found = dict(zip(_DIFFERENTIABLE, backward_operator(out, lse, d_out, d_lse, wanted, *call), strict=True))

    def gradient(name: str) -> Tensor:
        tensor: Tensor = getattr(call, name)
        if name not in found:
            return refuse_gradient(d_out, tensor, f"{name}: FlashCore does not serve its gradient; detach it")
        return found[name].to(tensor.dtype)

    return tuple(gradient(name) if is_needed else None for name, is_needed in needs.items())
