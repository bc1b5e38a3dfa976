"""The operators of the grouped GEMM, for plain and for quantized weights, and their gradients."""

from typing import Any

import torch
from torch import Tensor, get_num_threads

from . import _native
from ._operators import activate, autocast_bias, define, differentiable, needs_gradient
from ._private import is_autocasting
from ._quantized import E2M1X2, E8M0, Quantized, bytes_as, refusing_gradients
from ._routing import DIRECT, DISPATCHER, autocast, route_of
from ._sharded import is_dtensor, multiply_sharded


def _new_result(
    a: Tensor,
    b: Tensor,
    offs: Tensor,
    bias: Tensor | None,
    gather: Tensor | None,
    activation: str,
    gated: bool,
    out_dtype: torch.dtype,
) -> Tensor:
    if b.dim() == 2:
        return a.new_empty((offs.shape[0], a.shape[0], b.shape[1]), dtype=out_dtype)
    rows = a.shape[0] if gather is None else gather.shape[0]
    return a.new_empty((rows, b.shape[2] // 2 if gated else b.shape[2]), dtype=out_dtype)


def _compute(
    a: Tensor,
    b: Tensor,
    offs: Tensor,
    bias: Tensor | None,
    gather: Tensor | None,
    activation: str,
    gated: bool,
    out_dtype: torch.dtype,
) -> Tensor:
    out = _new_result(a, b, offs, bias, gather, activation, gated, out_dtype)
    _native.grouped(get_num_threads(), out, a, b, offs, bias, gather, activation, gated)
    return out


_operator = define("grouped_mm", _compute, _new_result)


def _plain(a: Tensor, b: Tensor, offs: Tensor, out_dtype: torch.dtype | None = None) -> Tensor:
    return _product(a, b, offs, None, None, "", False, out_dtype or a.dtype)


def _gathered_rows(a: Tensor, gather: Tensor | None) -> Tensor | None:
    """Indices after the last group may be anything."""
    return None if gather is None else gather.clamp(0, a.shape[0] - 1).long()


def _scattered(gradient: Tensor, a: Tensor, rows: Tensor | None) -> Tensor:
    """The gradient of `a`, from that of its gathered rows."""
    if rows is None:
        return gradient
    return gradient.new_zeros(a.shape, dtype=torch.float32).index_put((rows,), gradient.float(), True).to(a.dtype)


def _bias_gradient(upstream: Tensor, offs: Tensor, bias: Tensor) -> Tensor:
    ones = upstream.new_ones((upstream.shape[0], 1))
    return _plain(ones.mT, upstream, offs, torch.float32).squeeze(1).sum_to_size(bias.shape).to(bias.dtype)


def _activate_and_gate(out: Tensor, activation: str, gated: bool) -> Tensor:
    """For gradients, which need the sums that a fused activation does not keep."""
    if not gated:
        return activate(out, activation)
    gates, partners = out.chunk(2, dim=1)
    return activate(gates, activation) * partners


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:5])
    ctx.is_fused = bool(inputs[5] or inputs[6])


def _backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
    a, b, offs, bias, gather = ctx.saved_tensors
    if ctx.is_fused:
        raise NotImplementedError("activation: a fused one has no gradient")
    upstream = upstream.to(a.dtype).contiguous()
    of_a = of_b = of_bias = None
    if b.dim() == 2:
        if ctx.needs_input_grad[0]:
            of_a = _plain(b, upstream.mT, offs).mT
        if ctx.needs_input_grad[1]:
            of_b = _plain(a.mT, upstream, offs)
        return of_a, of_b, *[None] * 6

    rows = _gathered_rows(a, gather)
    if ctx.needs_input_grad[0]:
        of_a = _scattered(_plain(upstream, b.mT, offs), a, rows)
    if ctx.needs_input_grad[1]:
        tokens = a if rows is None else a.index_select(0, rows)
        # In the weights' own memory order, so that it is not copied into theirs.
        of_b = _plain(upstream.mT, tokens, offs).mT if b.stride(1) == 1 else _plain(tokens.mT, upstream, offs)
    if ctx.needs_input_grad[3]:
        of_bias = _bias_gradient(upstream, offs, bias)
    return of_a, of_b, None, of_bias, *[None] * 4


_product = differentiable(_operator, _compute, 5, _save, _backward)


def grouped_product(
    a: Tensor,
    b: Tensor,
    offs: Tensor,
    bias: Tensor | None,
    gather: Tensor | None,
    activation: str,
    gated: bool,
    out_dtype: torch.dtype | None,
) -> Tensor:
    """`grouped_mm` with a `mat_a` of 2 axes, for contiguous int32 indices."""
    route = route_of(a, b, offs, bias, gather)
    if route == DISPATCHER and (is_dtensor(a) or is_dtensor(b)):
        return multiply_sharded(grouped_product, (a, b, offs, bias, gather), activation, gated, out_dtype)
    if route == DISPATCHER or is_autocasting():
        a = autocast(a)
        b = autocast(b)
        bias = autocast_bias(bias)
    arguments = (a, b, offs, bias, gather)
    if route == DIRECT:
        return _compute(*arguments, activation, gated, out_dtype or a.dtype)
    if not needs_gradient(a, b, bias):
        return _product(*arguments, activation, gated, out_dtype or a.dtype)
    return _activate_and_gate(_product(*arguments, "", False, out_dtype or a.dtype), activation, gated)


def _new_quantized_result(
    a: Tensor,
    values: Tensor,
    offs: Tensor,
    bias: Tensor | None,
    gather: Tensor | None,
    scales: Tensor,
    global_scale: Tensor | None,
    block: list[int],
    transposed: bool,
    activation: str,
    gated: bool,
    out_dtype: torch.dtype,
) -> Tensor:
    rows = a.shape[0] if gather is None else gather.shape[0]
    columns = values.shape[1] if transposed else Quantized(values, scales, (block[0], block[1])).columns()
    return a.new_empty((rows, columns // 2 if gated else columns), dtype=out_dtype)


def _compute_quantized(
    a: Tensor,
    values: Tensor,
    offs: Tensor,
    bias: Tensor | None,
    gather: Tensor | None,
    scales: Tensor,
    global_scale: Tensor | None,
    block: list[int],
    transposed: bool,
    activation: str,
    gated: bool,
    out_dtype: torch.dtype,
) -> Tensor:
    """`values`, `scales`, `global_scale` and `block` are the fields of a `Quantized`."""
    scaling = (bytes_as(scales, E8M0), global_scale, block, transposed)
    out = _new_quantized_result(a, values, offs, bias, gather, *scaling, activation, gated, out_dtype)
    _native.grouped(get_num_threads(), out, a, bytes_as(values, E2M1X2), offs, bias, gather, activation, gated, scaling)
    return out


def _save_quantized(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:7])
    ctx.block, ctx.transposed, activation, gated, _ = inputs[7:]
    ctx.is_fused = bool(activation or gated)


def _quantized_backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
    a, values, offs, bias, gather, *scales = ctx.saved_tensors
    if ctx.is_fused:
        raise NotImplementedError("activation: a fused one has no gradient")
    upstream = upstream.to(a.dtype).contiguous()
    of_a = of_bias = None
    if ctx.needs_input_grad[0]:
        of_rows = _quantized_product(
            upstream, values, offs, None, None, *scales, ctx.block, not ctx.transposed, "", False, a.dtype
        )
        of_a = _scattered(of_rows, a, _gathered_rows(a, gather))
    if ctx.needs_input_grad[3]:
        of_bias = _bias_gradient(upstream, offs, bias)
    return of_a, None, None, of_bias, *[None] * 8


_quantized_operator = define("quantized_grouped_mm", _compute_quantized, _new_quantized_result)
_quantized_product = differentiable(_quantized_operator, _compute_quantized, 7, _save_quantized, _quantized_backward)


def quantized_grouped_product(
    a: Tensor,
    b: Quantized,
    transposed: bool,
    offs: Tensor,
    bias: Tensor | None,
    gather: Tensor | None,
    activation: str,
    gated: bool,
    out_dtype: torch.dtype | None,
) -> Tensor:
    """As `grouped_product`, with the matrices of `b` or with their transposes."""
    values, scales, block, global_scale = b
    route = route_of(a, values, offs, bias, gather, scales, global_scale)
    if route == DISPATCHER and (is_dtensor(a) or is_dtensor(values)):
        raise NotImplementedError("scale_b: FlashCore does not serve quantized DTensors; pass their local parts")
    if route == DISPATCHER or is_autocasting():
        a = autocast(a)
        bias = autocast_bias(bias)
    out_dtype = out_dtype or a.dtype
    if route == DIRECT:
        scaling = (scales, global_scale, list(block), transposed)
        return _compute_quantized(a, values, offs, bias, gather, *scaling, activation, gated, out_dtype)

    constants = (scales.detach(), None if global_scale is None else global_scale.detach())
    arguments = (a, values.detach(), offs, bias, gather, *constants, list(block), transposed)
    if needs_gradient(a, bias):
        out = _activate_and_gate(_quantized_product(*arguments, "", False, out_dtype), activation, gated)
    else:
        out = _quantized_product(*arguments, activation, gated, out_dtype)
    return refusing_gradients(out, "scale_b", scales, global_scale)
