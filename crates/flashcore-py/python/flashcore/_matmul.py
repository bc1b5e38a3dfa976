"""Products of PyTorch's and SciPy's sparse matrices with dense ones."""

import math
import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

from ._products import multiply
from ._routing import expect_tensors


class BsrParts(NamedTuple):
    """A matrix, or the transpose of one, as blocks in block-row order."""

    values: Tensor
    indices: tuple[Tensor, Tensor]
    shape: tuple[int, int]
    transposed: bool


# The compiler fails on a sparse tensor's values. Unlike `torch.compiler.disable`, this imports it only when called.
@_disable_dynamo
def bsr_matmul(a: Any, b: Any) -> Any:
    """`a @ b`, where one factor is a sparse matrix and the other is dense, of the same type. Sums are in float32.

    The sparse one is a `torch.sparse_bsr` tensor (or BSC, CSR or CSC), or any SciPy sparse matrix. The dense one is a
    tensor or a NumPy array, as the result then is; it may be a vector, or have batch axes.
    """
    left, right = sparse_parts("a", a), sparse_parts("b", b)
    sparse = left or right
    if sparse is None or (left and right):
        raise TypeError(f"a and b: expected one sparse and one dense factor, got two {'sparse' if left else 'dense'}")
    name, given = ("b", b) if left else ("a", a)
    is_array = not isinstance(given, Tensor) and hasattr(given, "__array_interface__")
    dense = _from_numpy(name, given) if is_array else given
    expect_tensors(**{name: dense})
    if not isinstance(a if left else b, Tensor):
        sparse = sparse._replace(values=sparse.values.to(dense.device))

    # The axis that is summed over goes first or last, and all the others become one.
    axis = -2 if left and dense.dim() > 1 else -1
    inner = sparse.shape[int(bool(left) != sparse.transposed)]
    if dense.dim() == 0 or dense.shape[axis] != inner:
        raise ValueError(f"{name}: expected {inner} along axis {axis}, to match the other, got {list(dense.shape)}")
    lines = dense.movedim(axis, -1)
    matrix = lines.reshape(math.prod(lines.shape[:-1]), inner)
    out = multiply(
        sparse.values,
        matrix.mT if left else matrix,
        None,
        sparse.indices,
        sparse.shape,
        sparse_first=bool(left),
        transposed=sparse.transposed,
    )
    out = out.mT if left else out
    out = out.reshape(*lines.shape[:-1], out.shape[1]).movedim(-1, axis)
    return out.numpy() if is_array else out


def sparse_parts(name: str, matrix: Any) -> BsrParts | None:
    """None if `matrix` is not sparse."""
    if isinstance(matrix, Tensor):
        return None if matrix.layout == torch.strided else _torch_parts(name, matrix)
    scipy = sys.modules.get("scipy.sparse")
    return _scipy_parts(name, matrix) if scipy is not None and scipy.issparse(matrix) else None


def _torch_parts(name: str, matrix: Tensor) -> BsrParts:
    by_row = matrix.layout in (torch.sparse_bsr, torch.sparse_csr)
    if not by_row and matrix.layout not in (torch.sparse_bsc, torch.sparse_csc):
        raise TypeError(f"{name}: expected the layout BSR, BSC, CSR or CSC, got {matrix.layout}")
    if matrix.dim() != 2:
        raise NotImplementedError(f"{name}: FlashCore serves a sparse factor of 2 axes, got {list(matrix.shape)}")
    values, (rows, columns) = matrix.values(), matrix.shape
    values = values[:, None, None] if values.dim() == 1 else values
    if by_row:
        return BsrParts(values, (matrix.crow_indices(), matrix.col_indices()), (rows, columns), False)
    return BsrParts(values.mT, (matrix.ccol_indices(), matrix.row_indices()), (columns, rows), True)


def _scipy_parts(name: str, matrix: Any) -> BsrParts:
    if matrix.ndim != 2:
        raise NotImplementedError(f"{name}: FlashCore serves a sparse factor of 2 axes, got {list(matrix.shape)}")
    if matrix.format != "bsr":
        matrix = matrix.tocsr()
    if not matrix.has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()
    count = matrix.indptr[-1]
    values = _from_numpy(name, matrix.data[:count])
    indices = (_from_numpy(name, matrix.indptr), _from_numpy(name, matrix.indices[:count]))
    return BsrParts(values[:, None, None] if values.dim() == 1 else values, indices, matrix.shape, False)


def _from_numpy(name: str, array: Any) -> Tensor:
    # PyTorch has no negative strides and no read-only memory.
    is_shareable = array.flags.writeable and all(stride >= 0 for stride in array.strides)
    try:
        return torch.from_numpy(array if is_shareable else array.copy())
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name}: expected an array of float16 or float32, got {array.dtype}") from error
