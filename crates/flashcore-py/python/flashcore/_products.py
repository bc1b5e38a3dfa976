"""The operators of block-sparse products, with their gradients."""

from typing import Any

import torch
from torch import Tensor, get_num_threads

from ._patterns import pattern_of
from ._routing import autocast, is_direct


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
) -> Tensor:
    if transposed:
        rows, columns = columns, rows
    return dense.new_empty((rows, dense.shape[1]) if sparse_first else (dense.shape[0], columns))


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
) -> Tensor:
    out = _new_product(values, dense, bias, crow_indices, col_indices, rows, columns, sparse_first, transposed)
    pattern = pattern_of(crow_indices, col_indices, (rows, columns), values.shape[1:])
    pattern.multiply(get_num_threads(), out, values, dense, bias, sparse_first, transposed)
    return out


_multiply_operator = torch.library.custom_op("flashcore::bsr_matmul", _multiply, mutates_args=())
_multiply_operator.register_fake(_new_product)


@torch.library.custom_op("flashcore::sampled_matmul", mutates_args=())
def _sample(a: Tensor, b: Tensor, crow_indices: Tensor, col_indices: Tensor, block: list[int]) -> Tensor:
    # Zeros, because what lies outside the matrix is not written.
    out = a.new_zeros((col_indices.shape[0], *block))
    pattern_of(crow_indices, col_indices, (a.shape[0], b.shape[1]), tuple(block)).sample(get_num_threads(), out, a, b)
    return out


@_sample.register_fake
def _(a: Tensor, b: Tensor, crow_indices: Tensor, col_indices: Tensor, block: list[int]) -> Tensor:
    return a.new_empty((col_indices.shape[0], *block))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    values, dense, bias, crow_indices, col_indices, *ctx.settings = inputs
    ctx.save_for_backward(values, dense, crow_indices, col_indices)
    ctx.bias_dtype = None if bias is None else bias.dtype


def _backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
    values, dense, *indices = ctx.saved_tensors
    rows, columns, sparse_first, transposed = ctx.settings
    upstream = upstream.contiguous()  # That of a sum has strides of zero, which only the slowest kernels read.
    of_values = of_dense = of_bias = None
    if ctx.needs_input_grad[0]:
        a, b = (upstream, dense.mT) if sparse_first else (dense.mT, upstream)
        of_values = _sample(*((b.mT, a.mT) if transposed else (a, b)), *indices, list(values.shape[1:]))
    if ctx.needs_input_grad[1]:
        of_dense = _multiply_operator(values, upstream, None, *indices, rows, columns, sparse_first, not transposed)
    if ctx.needs_input_grad[2]:
        of_bias = upstream.sum(0, dtype=ctx.bias_dtype)
    return of_values, of_dense, of_bias, None, None, None, None, None, None


_multiply_operator.register_autograd(_backward, setup_context=_save)


def multiply(
    values: Tensor,
    dense: Tensor,
    bias: Tensor | None,
    indices: tuple[Tensor, Tensor],
    shape: tuple[int, int],
    *,
    sparse_first: bool,
    transposed: bool,
) -> Tensor:
    """`S @ dense + bias` or `dense @ S + bias`, where `S` is the BSR matrix or its transpose, and `dense` a matrix."""
    if is_direct(values, dense, bias):
        return _multiply(values, dense, bias, *indices, *shape, sparse_first, transposed)
    if bias is not None and bias.dtype != torch.float32:
        bias = autocast(bias)
    return _multiply_operator(autocast(values), autocast(dense), bias, *indices, *shape, sparse_first, transposed)
