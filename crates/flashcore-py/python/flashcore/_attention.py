"""The one call, and the one operator, behind every form of attention."""

from typing import Any

import torch
from torch import Tensor, empty_like, get_num_threads

from . import _native
from ._call import Call, flatten, has_rows_first, hooks, schema_after, unflatten
from ._errors import alias_of, latest_aliases, rename_argument
from ._gradients import NO_SECOND_DERIVATIVES, gradients_of_plain, keep, kept_gradients
from ._operators import autocast_bias, define
from ._private import is_autocasting, is_transforming
from ._routing import AUTOGRAD, DIRECT, DISPATCHER, autocast, expect_tensors, ignores_default_device, is_dense, route_of
from ._sharded import attend_sharded, is_sharded
from ._vmap import map_attention

_SEED_WORDS = 2


def _route(call: Call) -> int:
    if call.inputs or call.captures:
        return route_of(call.q, call.k, call.v, call.mask, *call.inputs.values(), *call.captures)
    return route_of(call.q, call.k, call.v, call.mask)


@ignores_default_device
def attend(call: Call, follows_autocast: bool = False) -> Tensor:
    return attend_by(_route(call), call, follows_autocast)


def attend_by(route: int, call: Call, follows_autocast: bool) -> Tensor:
    """`route` is that of the call's tensors."""
    if route == DISPATCHER:
        return _dispatch(call, follows_autocast)[0]
    if follows_autocast and is_autocasting():
        call = _autocast(call)
    if route == AUTOGRAD:
        if call.mask is None and not (call.dropout or call.captures or (call.inputs and _has_inputs(call))):
            return RecordedPlain.apply(call, call.q, call.k, call.v)
        return _recorded(call)[0]
    out = _new_out(call)
    run(call, out, None)
    return out


@ignores_default_device
def attend_with_lse(call: Call, follows_autocast: bool = False) -> tuple[Tensor, Tensor]:
    """`lse` is `[batch, heads, queries]` in every layout, or `[heads, tokens]` for packed queries."""
    route = _route(call)
    if route == DISPATCHER:
        return _dispatch(call, follows_autocast)
    if follows_autocast and is_autocasting():
        call = _autocast(call)
    return _results(call) if route == DIRECT else _recorded(call)


def _has_inputs(call: Call) -> bool:
    for tensor in call.inputs.values():  # noqa: SIM110, since `any` takes twice as long
        if tensor is not None:
            return True
    return False


def _recorded(call: Call) -> tuple[Tensor, Tensor]:
    if call.dropout:
        call = seeded(call)
    flat = flatten(call)
    return _Recorded.apply(call, flat[1:], *flat[0])


def _dispatch(call: Call, follows_autocast: bool) -> tuple[Tensor, Tensor]:
    _expect_types(call)
    if is_sharded(call):
        return attend_sharded(call, attend_with_lse, follows_autocast)
    if follows_autocast:
        call = _autocast(call)
    flat = flatten(seeded(call))
    if not torch.compiler.is_compiling() and is_transforming():
        return _Transformable.apply(flat[1:], *flat[0])
    return operator(*flat)


def _autocast(call: Call) -> Call:
    q, k, v = call[:3]
    mask = call.mask
    if q is None or k is None or v is None:
        _expect_types(call)
    cast = (autocast(q), autocast(k), autocast(v), autocast_bias(mask))
    if cast[0] is q and cast[1] is k and cast[2] is v and cast[3] is mask:
        return call
    return call._replace(q=cast[0], k=cast[1], v=cast[2], mask=cast[3])


def seeded(call: Call) -> Call:
    """PyTorch's own generator draws the seed, so checkpointing, compilers and graphs treat it as any random tensor."""
    if not call.dropout or call.has("dropout_seed"):
        return call
    seed = torch.randint(torch.iinfo(torch.int32).max, (_SEED_WORDS,), dtype=torch.int32, device=call.q.device)
    return call.with_inputs(dropout_seed=seed)


def _expect_types(call: Call) -> None:
    """The dispatcher's own complaints would use the operator's names."""
    optional = {name: tensor for name, tensor in {"mask": call.mask, **call.inputs}.items() if tensor is not None}
    for name, tensor in {"q": call.q, "k": call.k, "v": call.v, **optional}.items():
        if not is_dense(tensor):
            expect_tensors(**{alias_of(name, call.aliases): tensor})
    if isinstance(call.scale, (str, tuple, list)):
        raise TypeError(f"{alias_of('scale', call.aliases)}: expected a number, got {type(call.scale).__name__}")


def _new_out(call: Call) -> Tensor:
    """As `AttentionInputs::output`, but for symbolic shapes too. The kernel's checks name any that make no sense."""
    q = call.q
    if q is None or call.v is None:
        _expect_types(call)
    q_shape = q.shape
    v_shape = call.v.shape
    if q.itemsize == 1:
        return q.new_empty((*q_shape[:-1], *v_shape[-1:]), dtype=torch.bfloat16)
    if q_shape and v_shape and q_shape[-1] != v_shape[-1]:
        return q.new_empty((*q_shape[:-1], v_shape[-1]))
    if call.heads_first or q.is_contiguous():
        # In the memory order of `q`, which spares a model the copy when it joins the heads again.
        return empty_like(q)
    return q.new_empty(q_shape)


def _new_lse(q: Tensor, is_swapped: bool) -> Tensor:
    """`is_swapped` is `has_rows_first`."""
    shape = list(q.shape)[:-1]
    if is_swapped:
        shape[-2], shape[-1] = shape[-1], shape[-2]
    # PyTorch reads a list faster by keyword.
    return q.new_empty(size=shape, dtype=torch.float32)


def run(call: Call, out: Tensor, lse: Tensor | None) -> None:
    """Fills the outputs, behind the back of PyTorch: the caller is the operator, or has asked `route_of`."""
    try:
        if call.dropout:
            call = seeded(call)
        for hook in hooks:
            call = hook(call)
        _native.attention(get_num_threads(), call, out, lse)
    except (TypeError, ValueError) as error:
        rename_argument(error, call.aliases)
        raise
    if call.inputs and (call.has("kv_lens") or call.has("cu_seqlens_q")):
        latest_aliases[0] = call.aliases


def _compute(*flat: Any) -> tuple[Tensor, Tensor]:
    return _results(unflatten(*flat))


def _results(call: Call) -> tuple[Tensor, Tensor]:
    out = _new_out(call)
    is_swapped = has_rows_first(call)
    lse = _new_lse(call.q, is_swapped)
    run(call, out, lse.mT if is_swapped else lse)
    return out, lse


def _fake(*flat: Any) -> tuple[Tensor, Tensor]:
    call = unflatten(*flat)
    return _new_out(call), _new_lse(call.q, has_rows_first(call))


def _vmap(info: Any, axes: tuple[Any, ...], *flat: Any) -> tuple[tuple[Tensor, Tensor], tuple[int, int]]:
    return map_attention(operator, flat, axes, info.batch_size), (0, 0)


def _keep_arguments(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    keep(ctx, inputs[0], inputs[1:], output)


def _backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Any, ...]:
    """A gradient for each argument that the dispatcher passed."""
    needs = ctx.needs_input_grad
    return kept_gradients(ctx, needs[0], d_out, d_lse), *[None] * (len(needs) - 1)


_compute.__signature__ = schema_after({}, tuple[Tensor, Tensor])  # type: ignore[attr-defined]
operator = define("attention", _compute, _fake)
torch.library.register_vmap(operator, _vmap)
torch.library.register_autograd(operator, _backward, setup_context=_keep_arguments)


class _Recorded(torch.autograd.Function):
    """A call on plain tensors that records a gradient. `tensors` and `rest` are its flat form."""

    @staticmethod
    def forward(ctx: Any, call: Call, rest: tuple[Any, ...], *tensors: Tensor) -> Any:
        results = _results(call)
        keep(ctx, tensors, rest, results)
        return results

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> Any:
        return None, None, *kept_gradients(ctx, ctx.needs_input_grad[2:], upstream[0], upstream[1], gradients_of_plain)


class RecordedPlain(torch.autograd.Function):
    """The usual such call, which has no tensor but `q`, `k` and `v`, and returns only `out`. It needs no flat form."""

    @staticmethod
    def forward(ctx: Any, call: Call, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        out, lse = _results(call)
        ctx.save_for_backward(q, k, v, out, lse)
        ctx.rest = call[3:]
        return out

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> Any:
        q, k, v, out, lse = ctx.saved_tensors
        return None, *gradients_of_plain(Call(q, k, v, *ctx.rest), out, lse, upstream[0], None, [])


class _Transformable(torch.autograd.Function):
    """The operator for `torch.func`, which does not take an operator's own rule for gradients."""

    generate_vmap_rule = True

    @staticmethod
    def forward(rest: tuple[Any, ...], *tensors: Tensor) -> Any:
        return operator(list(tensors), *rest)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        keep(ctx, inputs[1:], inputs[0], output)

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> Any:
        with torch.no_grad():
            gradients = kept_gradients(ctx, ctx.needs_input_grad[1:], *upstream)
        return None, *(x if x is None else _Final.apply(x, *ctx.saved_tensors[:2], *upstream) for x in gradients)


class _Final(torch.autograd.Function):
    """Marks a gradient as depending on its sources in a way that cannot be differentiated."""

    generate_vmap_rule = True

    @staticmethod
    def forward(gradient: Tensor, *sources: Tensor | None) -> Tensor:
        return gradient.view_as(gradient)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """It needs nothing."""

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> Any:
        raise NotImplementedError(NO_SECOND_DERIVATIVES)
