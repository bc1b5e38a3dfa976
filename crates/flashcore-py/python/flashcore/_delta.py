"""The operators of the gated delta rule: both passes, and the forward pass on a pool of states."""

import functools
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, get_num_threads
from torch.autograd.graph import increment_version
from torch.compiler import is_compiling

from . import _native
from ._modes import preparations, tell
from ._operators import define, differentiable, needs_gradient, refuse_gradients
from ._private import is_batched, is_transforming
from ._routing import DIRECT, route_of
from ._vmap import map_one_by_one

_INT32_MAX = 2**31 - 1
_TENSOR_COUNT = 7
_NO_SECOND_DERIVATIVES = "FlashCore does not serve second derivatives of the gated delta rule"


class Arguments(NamedTuple):
    """What every operator starts with, which `delta_rule.rs` reads in this order."""

    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    beta: Tensor
    initial_state: Tensor | None
    cu_seqlens: Tensor | None
    scale: float | None
    l2_norm: bool
    value_first: bool


def _for_kernels(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Any, *rest: Any) -> tuple[Any, ...]:
    """The fields of `Arguments`. A GPU's tuned kernels want contiguous rows, and every kernel needs dense states."""
    if q.is_cuda:
        q, k, v = _with_contiguous_rows(q), _with_contiguous_rows(k), _with_contiguous_rows(v)
        g = _with_contiguous_rows(g) if g.dim() == 4 else g
    return (q, k, v, g, beta, None if state is None else state.contiguous(), *rest)


def _with_contiguous_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def _explain(arguments: tuple[Any, ...], pool: tuple[Tensor, Tensor | None] | None) -> None:
    operands = f"q {list(arguments[0].shape)}, v {list(arguments[2].shape)}"
    for preparation in preparations:
        explanation = _native.explain_delta_rule(get_num_threads(), arguments, pool, *preparation)
        tell(f"gated delta rule of {operands}", explanation)


def _new_like(tensor: Tensor) -> Tensor:
    return torch.empty_like(tensor, memory_format=torch.contiguous_format)


def _new_results(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    """An operator cannot return None, so a final state that is not wanted is empty."""
    initial_state, offsets, _, _, value_first, output_final_state = rest
    if not output_final_state:
        return _new_like(v), v.new_empty((0,), dtype=torch.float32)
    if initial_state is not None:
        return _new_like(v), _new_like(initial_state)
    batch, _, heads, value_size = v.shape
    sequences = batch if offsets is None else max(offsets.numel() - 1, 0)
    sizes = (value_size, q.shape[-1]) if value_first else (q.shape[-1], value_size)
    return _new_like(v), q.new_empty((sequences, heads, *sizes), dtype=torch.float32)


def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None,
    cu_seqlens: Tensor | None,
    scale: float | None,
    l2_norm: bool,
    value_first: bool,
    output_final_state: bool,
) -> tuple[Tensor, Tensor]:
    arguments = _for_kernels(q, k, v, g, beta, initial_state, cu_seqlens, scale, l2_norm, value_first)
    if preparations:
        _explain(arguments, None)
    out, state = _new_results(*arguments, output_final_state)
    _native.delta_rule(get_num_threads(), arguments, None, out, state if output_final_state else None)
    return out, state


def _new_gradients(*fields: Any) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """That of a missing initial state is empty."""
    q, k, v, g, beta = (_new_like(tensor) for tensor in fields[:5])
    state = fields[5]
    return q, k, v, g, beta, q.new_empty((0,) if state is None else state.shape, dtype=torch.float32)


def _backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None,
    cu_seqlens: Tensor | None,
    scale: float | None,
    l2_norm: bool,
    value_first: bool,
    d_out: Tensor,
    d_final_state: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    arguments = _for_kernels(q, k, v, g, beta, initial_state, cu_seqlens, scale, l2_norm, value_first)
    gradients = _new_gradients(*arguments)
    # The gradient of a sum is one expanded value.
    d_out = _with_contiguous_rows(d_out)
    d_final_state = None if d_final_state is None else d_final_state.contiguous()
    d_initial_state = None if initial_state is None else gradients[5]
    _native.delta_rule_backward(get_num_threads(), arguments, d_out, d_final_state, gradients[:5], d_initial_state)
    return gradients


_backward_operator = define("delta_rule_backward", _backward, _new_gradients)
refuse_gradients(_backward_operator, _NO_SECOND_DERIVATIVES)


class _Gradients(torch.autograd.Function):
    """The backward operator, for the transforms of `torch.func`."""

    generate_vmap_rule = True
    forward = staticmethod(lambda *fields: _backward_operator(*fields))
    setup_context = staticmethod(lambda ctx, inputs, output: None)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> Any:
        raise NotImplementedError(_NO_SECOND_DERIVATIVES)


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    """The backward pass computes all else again."""
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[:_TENSOR_COUNT])
    *ctx.settings, ctx.has_final_state = inputs[_TENSOR_COUNT:]


def _gradients(ctx: Any, d_out: Tensor | None, d_final_state: Tensor | None) -> tuple[Tensor | None, ...]:
    # Under checkpointing the saved tensors may be read only once.
    tensors = ctx.saved_tensors
    arguments = Arguments(*tensors, *ctx.settings)
    upstream = (
        torch.zeros_like(arguments.v) if d_out is None else d_out,
        d_final_state if ctx.has_final_state else None,
    )
    is_plain = route_of(*tensors, *upstream) == DIRECT
    if is_plain and not any(tensor is not None and is_batched(tensor) for tensor in upstream):
        gradients = _backward(*arguments, *upstream)
    elif is_transforming():
        gradients = _Gradients.apply(*arguments, *upstream)
    else:
        gradients = _backward_operator(*arguments, *upstream)
    return tuple(gradients[at] if is_needed else None for at, is_needed in enumerate(ctx.needs_input_grad))


_operator = define("delta_rule", _forward, _new_results)
_by_cheapest_route: Any = differentiable(_operator, cast(Any, _forward), _TENSOR_COUNT, _keep, _gradients)


def _map(operator: Any, info: Any, axes: tuple[Any, ...], *fields: Any) -> tuple[tuple[Tensor, ...], tuple[int, ...]]:
    results = tuple(map_one_by_one(operator, fields, axes, info.batch_size))
    return results, (0,) * len(results)


torch.library.register_vmap(_operator, functools.partial(_map, _operator))
torch.library.register_vmap(_backward_operator, functools.partial(_map, _backward_operator))


class _Transformable(torch.autograd.Function):
    """The transforms of `torch.func` cannot use an operator's own gradients."""

    generate_vmap_rule = True
    forward = staticmethod(lambda *fields: _operator(*fields))
    setup_context = staticmethod(_keep)
    backward = staticmethod(_gradients)


def run(*fields: Any) -> tuple[Tensor, Tensor]:
    """Takes the fields of `Arguments` and whether the final state is wanted, and returns the output and that state."""
    if not is_compiling() and is_transforming() and needs_gradient(*fields[:_TENSOR_COUNT]):
        return _Transformable.apply(*fields)
    return _by_cheapest_route(*fields)


def _forward_in_pool(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    pool: Tensor,
    cu_seqlens: Tensor | None,
    scale: float | None,
    l2_norm: bool,
    value_first: bool,
    state_indices: Tensor,
    accepted_tokens: Tensor | None,
) -> Tensor:
    arguments = _for_kernels(q, k, v, g, beta, None, cu_seqlens, scale, l2_norm, value_first)
    tables = (state_indices, accepted_tokens)
    if preparations:
        _explain(arguments, tables)
    out = _new_like(v)
    _native.delta_rule(get_num_threads(), arguments, tables, out, pool)
    return out


_pool_operator = torch.library.custom_op("flashcore::delta_rule_in_pool", _forward_in_pool, mutates_args=("pool",))
_pool_operator.register_fake(lambda q, k, v, *rest: _new_like(v))


def run_in_pool(arguments: Arguments, state_indices: Tensor, accepted_tokens: Tensor | None) -> Tensor:
    """The output of a call whose `initial_state` is a pool, which it updates in place."""
    fields: Any = (*arguments, state_indices, accepted_tokens)
    if route_of(*fields[:_TENSOR_COUNT], state_indices, accepted_tokens) != DIRECT:
        return cast(Tensor, _pool_operator(*fields))
    out = _forward_in_pool(*fields)
    increment_version(cast(Tensor, arguments.initial_state))
    return out


def in_one_type(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Norms and autocast may leave them in different types. The widest loses nothing."""
    dtype = torch.promote_types(torch.promote_types(q.dtype, k.dtype), v.dtype)
    return q.to(dtype), k.to(dtype), v.to(dtype)


def as_int32(table: Tensor) -> Tensor:
    """An int64 that is out of range stays out of range. Any other type is left for the kernel to refuse."""
    return table.clamp(-_INT32_MAX, _INT32_MAX).int() if table.dtype == torch.int64 else table
