"""The grouped product, as in a mixture of experts."""

from typing import Any

import torch
from torch import Tensor, get_num_threads

from . import _native
from ._operators import activate, activation_name, autocast_bias, define, differentiable, needs_gradient
from ._private import is_autocasting
from ._routing import DIRECT, DISPATCHER, autocast, expect_tensors, route_of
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

    # Indices after the last group may be anything.
    rows = None if gather is None else gather.clamp(0, a.shape[0] - 1).long()
    if ctx.needs_input_grad[0]:
        of_a = _plain(upstream, b.mT, offs)
        if rows is not None:
            of_a = (
                of_a.new_zeros(a.shape, dtype=torch.float32)
                .index_put((rows,), of_a.float(), accumulate=True)
                .to(a.dtype)
            )
    if ctx.needs_input_grad[1]:
        tokens = a if rows is None else a.index_select(0, rows)
        # In the weights' own memory order, so that it is not copied into theirs.
        of_b = _plain(upstream.mT, tokens, offs).mT if b.stride(1) == 1 else _plain(tokens.mT, upstream, offs)
    if ctx.needs_input_grad[3]:
        ones = upstream.new_ones((upstream.shape[0], 1))
        of_bias = _plain(ones.mT, upstream, offs, torch.float32).squeeze(1).sum_to_size(bias.shape).to(bias.dtype)
    return of_a, of_b, None, of_bias, *[None] * 4


_product = differentiable(_operator, _compute, 5, _save, _backward)


def grouped_mm(
    mat_a: Tensor,
    mat_b: Tensor,
    *,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    gather: Tensor | None = None,
    activation: str | None = None,
    gated: bool = False,
) -> Tensor:
    """As `torch.nn.functional.grouped_mm`, for any strides. `offs` has each group's end, and is read on the device.

    | `mat_a` | `mat_b` | `offs` cuts | the result |
    | --- | --- | --- | --- |
    | `[M, K]` | `[G, K, N]` | M | `[M, N]`, with zeros after the last group |
    | `[M, K]` | `[K, N]` | K | `[G, M, N]` |
    | `[G, M, K]` | `[K, N]` | N | `[M, N]`, likewise |
    | `[G, M, K]` | `[G, K, N]` | nothing | `[G, M, N]` |

    The first form can fuse more. Row `i` comes from row `gather[i]` of `mat_a`. `bias` is `[G, N]` or `[N]`.
    `activation` is "relu", "gelu" or "silu". If `gated`, the first half of the columns are activated and multiplied by
    the second half.
    """
    expect_tensors(mat_a=mat_a, mat_b=mat_b)
    if mat_a.dim() not in (2, 3) or mat_b.dim() not in (2, 3):
        raise ValueError(f"mat_a and mat_b: expected 2 or 3 axes each, got {list(mat_a.shape)} and {list(mat_b.shape)}")
    is_first_form = mat_a.dim() == 2 and mat_b.dim() == 3
    if not is_first_form and (bias is not None or gather is not None or activation is not None or gated):
        raise ValueError("bias, gather, activation and gated: they need mat_a of [M, K] and mat_b of [G, K, N]")
    if (offs is None) != (mat_a.dim() == mat_b.dim() == 3):
        raise ValueError("offs: expected the ends of the groups if a factor has 2 axes, and None if neither has")
    if offs is None:
        return _one_matrix_each(mat_a, mat_b, out_dtype)
    if mat_a.dim() == 3:
        return grouped_mm(mat_b.mT, mat_a.mT, offs=offs, out_dtype=out_dtype).mT
    if gated and mat_b.shape[2] % 2:
        raise ValueError(f"mat_b: expected an even number of columns, half of them gates, got {mat_b.shape[2]}")
    if bias is not None:
        expect_tensors(bias=bias)
    gather = None if gather is None else _indices("gather", gather)
    return grouped_product(
        mat_a, mat_b, _indices("offs", offs), bias, gather, activation_name(activation), gated, out_dtype
    )


def _indices(name: str, indices: Tensor) -> Tensor:
    expect_tensors(**{name: indices})
    if indices.dim() != 1:
        raise ValueError(f"{name}: expected 1 axis, got shape {list(indices.shape)}")
    if indices.dtype == torch.int64:
        # What does not fit stays out of range.
        indices = indices.clamp(-1, 2**31 - 1).int()
    return indices.contiguous()


def _one_matrix_each(a: Tensor, b: Tensor, out_dtype: torch.dtype | None) -> Tensor:
    groups, rows, inner = a.shape
    if b.shape[0] != groups:
        raise ValueError(f"mat_b: expected {groups} matrices, as mat_a has, got {b.shape[0]}")
    offs = torch.arange(1, groups + 1, dtype=torch.int32, device=a.device) * rows
    return grouped_mm(a.reshape(groups * rows, inner), b, offs=offs, out_dtype=out_dtype).view(groups, rows, b.shape[2])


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
    out = _product(*arguments, "", False, out_dtype or a.dtype)
    if not gated:
        return activate(out, activation)
    gates, partners = out.chunk(2, dim=1)
    return activate(gates, activation) * partners
