"""The backward pass of attention: its operator, and what autograd keeps for it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, empty_like, get_num_threads

from . import _native
from ._call import CAPTURE, DIFFERENTIABLE, Call, flatten, has_rows_first, hooks, schema_after, unflatten
from ._errors import rename_argument
from ._operators import define, refuse_gradient, refuse_gradients
from ._private import is_batched
from ._routing import DIRECT, route_of
from ._vmap import map_one_by_one

NO_SECOND_DERIVATIVES = "FlashCore does not serve second derivatives of attention"
# The operator's first arguments. A flat call follows.
RESULTS = {"out": Tensor, "lse": Tensor, "d_out": Tensor, "d_lse": Tensor | None, "wanted": list[int]}


def _run(call: Call, out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor | None, wanted: list[int]) -> list[Tensor]:
    gradients = [empty_like(call.q), empty_like(call.k), empty_like(call.v)]
    further = []
    if wanted:
        tensors, names = flatten(call)[:2]
        gradients += [lse.new_empty(tensors[place].shape) for place in wanted]
        # The native module knows an input's gradient by its name, and that of a captured tensor by its number.
        keys = [*(name for name in names.split() if name != CAPTURE), *range(len(call.captures))]
        further = [(keys[place], gradient) for place, gradient in zip(wanted, gradients[3:], strict=True)]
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
        _native.attention_backward(get_num_threads(), call, (out, lse, d_out, d_lse), gradients[:3], further)
    except (TypeError, ValueError) as error:
        rename_argument(error, call.aliases)
        raise
    return gradients


def _fake(out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Any, wanted: list[int], *flat: Any) -> list[Tensor]:
    tensors = flat[0]
    return [empty_like(tensor) for tensor in tensors[:3]] + [lse.new_empty(tensors[place].shape) for place in wanted]


def _compute(out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Any, wanted: list[int], *flat: Any) -> list[Tensor]:
    return _run(unflatten(*flat), out, lse, d_out, d_lse, wanted)


_compute.__signature__ = schema_after(RESULTS, list[Tensor])  # type: ignore[attr-defined]
backward_operator = define("attention_backward", _compute, _fake)
refuse_gradients(backward_operator, NO_SECOND_DERIVATIVES)


@torch.library.register_vmap(backward_operator)
def _(info: Any, axes: tuple[Any, ...], *arguments: Any) -> tuple[list[Tensor], list[int]]:
    gradients = map_one_by_one(backward_operator, arguments, axes, info.batch_size)
    return gradients, [0] * len(gradients)


def gradients_of(
    call: Call, out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor | None, wanted: list[int]
) -> list[Tensor]:
    """The gradients of `q`, `k` and `v`, and then in float32 those of the flat call's tensors at `wanted`."""
    if route_of(call.q, call.k, call.v, call.mask) != DIRECT:
        return backward_operator(out, lse, d_out, d_lse, wanted, *flatten(call))
    return gradients_of_plain(call, out, lse, d_out, d_lse, wanted)


def gradients_of_plain(
    call: Call, out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor | None, wanted: list[int]
) -> list[Tensor]:
    """The same for a call whose own tensors are known to need no dispatcher."""
    # With second derivatives on, `out` needs a gradient whenever any input does.
    if route_of(out, d_out, d_lse) == DIRECT and not is_batched(d_out) and (d_lse is None or not is_batched(d_lse)):
        return _run(call, out, lse, d_out, d_lse, wanted)
    return backward_operator(out, lse, d_out, d_lse, wanted, *flatten(call))


def keep(ctx: Any, tensors: Sequence[Tensor], rest: Sequence[Any], results: tuple[Tensor, Tensor]) -> None:
    """Keeps a flat call. Only autograd may hold its tensors, since checkpointing makes it let go."""
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*results, *tensors)
    ctx.rest = rest


def kept_gradients(
    ctx: Any,
    needs: Sequence[bool],
    d_out: Tensor | None,
    d_lse: Tensor | None,
    compute: Callable[..., list[Tensor]] = gradients_of,
) -> list[Tensor | None]:
    """The gradient of each tensor that `keep` kept, or None where `needs` says so."""
    out, lse, *tensors = ctx.saved_tensors
    if d_out is None:
        d_out = torch.zeros_like(out)
    call = unflatten(tensors, *ctx.rest)
    if all(needs[:3]) and not any(needs[3:]):
        return [*compute(call, out, lse, d_out, d_lse, []), *[None] * (len(tensors) - 3)]

    names = ctx.rest[0].split()
    further = [place for place in range(3, len(tensors)) if needs[place]]
    wanted = [place for place in further if names[place] in DIFFERENTIABLE]
    found = compute(call, out, lse, d_out, d_lse, wanted)

    gradients = [found[place] if place < 3 and needs[place] else None for place in range(len(tensors))]
    for place in further:
        if place in wanted:
            gradients[place] = found[3 + wanted.index(place)].to(tensors[place].dtype)
        else:
            message = f"{names[place]}: FlashCore does not serve its gradient; detach it"
            gradients[place] = refuse_gradient(d_out, tensors[place], message)
    return gradients
