"""The operators of SpMM and SDDMM. Their gradients are such products too, so they have gradients of any order.

A dense factor is a matrix, and values are `[blocks, rows, columns]`. Either may have one batch axis before those.
"""

from typing import Any

from torch import Tensor, get_num_threads
from torch.compiler import is_compiling

from . import _scattered
from ._modes import listeners, tell
from ._operators import activate, autocast_bias, define, differentiable, needs_gradient
from ._parts import BsrParts
from ._patterns import groups_of, pattern_of
from ._private import is_autocasting
from ._quantized import refusing_gradients
from ._routing import DIRECT, DISPATCHER, autocast, ignores_default_device, route_of
from ._scattered import is_scattered


def _batch(first: Tensor, first_rank: int, second: Tensor) -> tuple[int, ...]:
    """The batch axis of a product, if it has one. `second` is a dense factor."""
    if first.dim() > first_rank and (second.dim() == 2 or second.shape[0] == 1):
        return (first.shape[0],)
    return tuple(second.shape[:-2])


def _new_product(
    values: Tensor,
    dense: Tensor,
    bias: Tensor | None,
    crow_indices: Tensor,
    col_indices: Tensor,
    rows: int,
    columns: int,
    sparse_first: bool,
    transposed: bool,
    activation: str = "",
    scales: Tensor | None = None,
) -> Tensor:
    if transposed:
        rows, columns = columns, rows
    shape = (rows, dense.shape[-1]) if sparse_first else (dense.shape[-2], columns)
    return dense.new_empty(_batch(values, 3, dense) + shape)


def _multiply(
    values: Tensor,
    dense: Tensor,
    bias: Tensor | None,
    crow_indices: Tensor,
    col_indices: Tensor,
    rows: int,
    columns: int,
    sparse_first: bool,
    transposed: bool,
    activation: str = "",
    scales: Tensor | None = None,
) -> Tensor:
    parts = BsrParts(values, (crow_indices, col_indices), (rows, columns), transposed, None, scales)
    return _multiply_parts(parts, dense, bias, sparse_first, activation)


def _multiply_parts(
    sparse: BsrParts, dense: Tensor, bias: Tensor | None, sparse_first: bool, activation: str
) -> Tensor:
    values, indices, shape, transposed, owner, scales = sparse
    out = _new_product(values, dense, bias, *indices, *shape, sparse_first, transposed)
    # Only a plan can explain itself.
    if is_scattered(values, indices) and scales is None and not listeners:
        _scattered.multiply(out, sparse, dense, bias, sparse_first, activation)
        return out
    known = pattern_of(indices, shape, values.shape[-2:], owner)
    if scales is None:
        values = known.ordered(values)
    else:
        values, scales = known.ordered_with_scales(values, scales)
    explanation = known.pattern.multiply(
        get_num_threads(), out, values, dense, bias, sparse_first, transposed, activation, bool(listeners), scales
    )
    if explanation:
        tell(f"sparse {list(shape)}, dense {list(dense.shape)}", explanation)
    return out


def _new_samples(a: Tensor, b: Tensor, crow_indices: Tensor, col_indices: Tensor, block: list[int]) -> Tensor:
    return a.new_empty((*_batch(a, 2, b), col_indices.shape[0], *block))


def _sample(a: Tensor, b: Tensor, crow_indices: Tensor, col_indices: Tensor, block: list[int]) -> Tensor:
    if block == [1, 1] and a.is_cpu and col_indices.is_cpu and crow_indices.is_cpu:
        out = _new_samples(a, b, crow_indices, col_indices, block)
        _scattered.sample(out, a, b, (crow_indices, col_indices))
        return out
    shape = (a.shape[-2], b.shape[-1])
    known = pattern_of((crow_indices, col_indices), shape, tuple(block))
    out = a.new_empty((*_batch(a, 2, b), known.count, *block))
    # What lies outside the matrix is not written.
    if shape[0] % block[0] or shape[1] % block[1]:
        out.zero_()
    known.pattern.sample(get_num_threads(), out, a, b)
    return known.as_given(out)


_multiply_operator = define("bsr_matmul", _multiply, _new_product)
_sample_operator = define("sampled_matmul", _sample, _new_samples)


def _sum_like(source: Tensor, gradient: Tensor) -> Tensor:
    """Sums over the batch axis, if `source` was broadcast along it."""
    return gradient if gradient.shape == source.shape else gradient.sum_to_size(source.shape)


def _save_product(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    values, dense, bias, crow_indices, col_indices, *ctx.settings, scales = inputs
    ctx.save_for_backward(values, dense, bias, crow_indices, col_indices, scales)


def _product_backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
    values, dense, bias, *indices, scales = ctx.saved_tensors
    rows, columns, sparse_first, transposed, activation = ctx.settings
    if activation:
        raise NotImplementedError("activation: a fused one has no gradient")
    upstream = upstream.contiguous()  # That of a sum has strides of zero, which only the slowest kernels read.
    of_values = of_dense = of_bias = None
    if ctx.needs_input_grad[0]:
        a, b = (upstream, dense.mT) if sparse_first else (dense.mT, upstream)
        if transposed:
            a, b = b.mT, a.mT
        of_values = _sum_like(values, _samples(a, b, *indices, list(values.shape[-2:])))
    if ctx.needs_input_grad[1]:
        of_dense = _product(values, upstream, None, *indices, rows, columns, sparse_first, not transposed, "", scales)
        of_dense = _sum_like(dense, of_dense)
    if ctx.needs_input_grad[2]:
        of_bias = upstream.to(bias.dtype).sum_to_size(bias.shape)
    return of_values, of_dense, of_bias, *[None] * 8


def _save_samples(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])


def _samples_backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
    a, b, *indices = ctx.saved_tensors
    values = upstream.contiguous()
    shape = (a.shape[-2], b.shape[-1])
    of_a = of_b = None
    if ctx.needs_input_grad[0]:
        of_a = _sum_like(a, _product(values, b.mT, None, *indices, *shape, True, False, "", None))
    if ctx.needs_input_grad[1]:
        of_b = _sum_like(b, _product(values, a.mT, None, *indices, *shape, False, False, "", None))
    return of_a, of_b, None, None, None


_product = differentiable(_multiply_operator, _multiply, 3, _save_product, _product_backward)
_samples = differentiable(_sample_operator, _sample, 2, _save_samples, _samples_backward)


def _introduce(sparse: BsrParts) -> None:
    """An operator cannot be told whose indices it has, which decides how long to keep them and when to read them."""
    values, indices, shape, _, owner, scales = sparse
    if not is_scattered(values, indices) or scales is not None:
        pattern_of(indices, shape, values.shape[-2:], owner)
    elif not isinstance(owner, Tensor):
        groups_of(indices, shape, owner)


@ignores_default_device
def multiply(
    sparse: BsrParts, dense: Tensor, bias: Tensor | None, *, sparse_first: bool, activation: str = ""
) -> Tensor:
    """The activation of `sparse @ dense + bias` or `dense @ sparse + bias`."""
    values, indices, shape, transposed, owner, scales = sparse
    route = route_of(values, dense, bias, scales)
    if route == DISPATCHER or is_autocasting():
        values = autocast(values)
        dense = autocast(dense)
        bias = autocast_bias(bias)
        sparse = sparse._replace(values=values)
    if route == DIRECT:
        return _multiply_parts(sparse, dense, bias, sparse_first, activation)
    if owner is not None and not is_compiling():
        _introduce(sparse)
    if scales is not None:
        values = values.detach()
        scales = scales.detach()
    arguments = (values, dense, bias, *indices, *shape, sparse_first, transposed)
    if activation and needs_gradient(values, dense, bias):
        out = activate(_product(*arguments, "", scales), activation)
    else:
        out = _product(*arguments, activation, scales)
    return refusing_gradients(out, "scales", sparse.scales)


def multiply_sparse(a: BsrParts, b: BsrParts) -> Tensor:
    """`a @ b` for plain tensors with no gradients, where the blocks have one length along the summed axis."""
    out = a.values.new_empty((a.length(0), b.length(1)))
    if is_scattered(a.values, a.indices) and is_scattered(b.values, b.indices):
        _scattered.multiply_pair(out, a, b)
        return out
    left, right = (pattern_of(parts.indices, parts.shape, parts.values.shape[-2:], parts.owner) for parts in (a, b))
    operands = (left.ordered(a.values), right.pattern, right.ordered(b.values), (a.transposed, b.transposed))
    left.pattern.multiply_sparse(get_num_threads(), out, *operands)
    return out


def sample(a: Tensor, b: Tensor, pattern: BsrParts) -> Tensor:
    """The blocks of `a @ b` where `pattern` has its own."""
    if pattern.values.is_cuda:
        _introduce(pattern)
    if is_autocasting():
        a = autocast(a)
        b = autocast(b)
    block = list(pattern.values.shape[1:])
    if pattern.transposed:
        return _samples(b.mT, a.mT, *pattern.indices, block).mT
    return _samples(a, b, *pattern.indices, block)
