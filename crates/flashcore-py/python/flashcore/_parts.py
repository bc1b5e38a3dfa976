"""PyTorch's and SciPy's sparse matrices, taken apart into values and indices."""

import sys
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._repeats import repeated, without_repeats

_BY_ROW = (torch.sparse_bsr, torch.sparse_csr)
_BY_COLUMN = (torch.sparse_bsc, torch.sparse_csc)


class BsrParts(NamedTuple):
    """A matrix, or the transpose of one, as blocks in block-row order. All its tensors may have batch axes first."""

    values: Tensor
    indices: tuple[Tensor, Tensor]
    shape: tuple[int, int]
    transposed: bool
    # The sparse tensor that it came from, or the array whose memory the indices only borrow.
    owner: object = None
    # One for each block, if the values are E4M3.
    scales: Tensor | None = None

    def length(self, axis: int) -> int:
        return self.shape[axis ^ self.transposed]

    def block_rows(self) -> Tensor:
        """That of each block."""
        numbers = torch.arange(self.values.shape[-3], device=self.indices[0].device)
        return torch.searchsorted(self.indices[0].long(), numbers, right=True) - 1

    def widened(self, dtype: torch.dtype) -> "BsrParts":
        """The same matrix with no scales. Quantized values are rounded to `dtype`, and any others stay as they are."""
        if self.scales is None:
            return self
        values = self.values.detach().float() * self.scales.float()[..., None, None]
        return self._replace(values=values.to(dtype), scales=None)

    def to_dense(self) -> Tensor:
        """The matrix that the blocks make up, whether or not it is `transposed`. With scales it is float32."""
        if self.scales is not None:
            return self.widened(torch.float32).to_dense()
        _, height, width = self.values.shape
        rows = len(self.indices[0]) - 1
        columns = -(-self.shape[1] // width)
        places = (self.block_rows() * columns + self.indices[1]).to(self.values.device)
        blocks = self.values.new_zeros((rows * columns, height, width)).index_add(0, places, self.values)
        padded = blocks.view(rows, columns, height, width).transpose(1, 2).reshape(rows * height, columns * width)
        return padded[: self.shape[0], : self.shape[1]]


def blocks_of(matrix: Tensor, block: tuple[int, int]) -> Tensor:
    """A dense matrix as `[block rows, block columns, rows, columns]`, padded with zeros."""
    padded = torch.nn.functional.pad(matrix, (0, -matrix.shape[1] % block[1], 0, -matrix.shape[0] % block[0]))
    return padded.reshape(padded.shape[0] // block[0], block[0], padded.shape[1] // block[1], block[1]).transpose(1, 2)


def sparse_parts(name: str, matrix: Any) -> BsrParts | None:
    """None if `matrix` is not sparse."""
    if isinstance(matrix, Tensor):
        return None if matrix.layout == torch.strided else _torch_parts(name, matrix)
    scipy = sys.modules.get("scipy.sparse")
    return _scipy_parts(name, matrix) if scipy is not None and scipy.issparse(matrix) else None


def _indices(matrix: Tensor) -> tuple[Tensor, Tensor]:
    if matrix.layout in _BY_ROW:
        return matrix.crow_indices(), matrix.col_indices()
    return matrix.ccol_indices(), matrix.row_indices()


def _torch_parts(name: str, matrix: Tensor) -> BsrParts:
    if matrix.layout not in _BY_ROW + _BY_COLUMN:
        raise TypeError(f"{name}: expected the layout BSR, BSC, CSR or CSC, got {matrix.layout}")
    if matrix.dense_dim() > 0:
        raise NotImplementedError(f"{name}: FlashCore does not serve a sparse tensor with dense axes")
    values = _tracked_values(matrix) if matrix.requires_grad and torch.is_grad_enabled() else matrix.values()
    if matrix.layout in (torch.sparse_csr, torch.sparse_csc):
        values = values[..., None, None]
    rows, columns = matrix.shape[-2:]
    indices = without_repeats(_indices(matrix))
    if matrix.layout in _BY_ROW:
        return BsrParts(values, indices, (rows, columns), False, matrix)
    return BsrParts(values.mT, indices, (columns, rows), True, matrix)


def sparse_like(matrix: Tensor, values: Tensor, batch: tuple[int, ...] | None = None) -> Tensor:
    """A tensor with the pattern and layout of `matrix`, and these values."""
    if batch is None:
        batch = tuple(matrix.shape[:-2])
    starts, places = repeated(_indices(matrix), batch)
    size = (*batch, *matrix.shape[-2:])
    return torch.sparse_compressed_tensor(starts, places, values, size, layout=matrix.layout, check_invariants=False)


# PyTorch can neither add two gradients of BSR, BSC or CSC, nor leave one in `grad`. So all uses of a matrix in a graph
# share one node, which adds their dense values, and a hook does the leaving.
_values_in_use: "weakref.WeakValueDictionary[int, Tensor]" = weakref.WeakValueDictionary()


class _Values(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, matrix: Tensor) -> Tensor:
        ctx.matrix = matrix
        return matrix.detach().values()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return sparse_like(ctx.matrix, gradient.contiguous())


class _Use(torch.autograd.Function):
    """Keeps its input alive as long as the graph."""

    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        ctx.values = values
        return values.view_as(values)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


def _tracked_values(matrix: Tensor) -> Tensor:
    if matrix.layout == torch.sparse_csr:
        return matrix.values()
    values = _values_in_use.get(id(matrix))
    if values is not None and values.data_ptr() == matrix.detach().values().data_ptr():
        return _Use.apply(values)
    tracked: Tensor = _Values.apply(matrix)
    _values_in_use[id(matrix)] = tracked
    node: Any = tracked.grad_fn.next_functions[0][0] if tracked.grad_fn else None
    if matrix.is_leaf and node is not None and "flashcore" not in node.metadata:
        leaf = weakref.ref(matrix)
        node.metadata["flashcore"] = node.register_prehook(lambda gradients: _leave_gradient(leaf(), gradients))
    return _Use.apply(tracked)


def _leave_gradient(leaf: Tensor | None, gradients: tuple[Any, ...]) -> tuple[Any, ...]:
    (gradient,) = gradients
    if leaf is None or gradient is None or gradient.layout != leaf.layout:
        return gradients
    if leaf.grad is None:
        leaf.grad = gradient
    elif leaf.grad.layout == torch.strided:
        leaf.grad = leaf.grad + gradient.to_dense()
    else:
        leaf.grad = sparse_like(leaf, leaf.grad.values() + gradient.values())
    return (None,)


def _scipy_parts(name: str, matrix: Any) -> BsrParts:
    if matrix.ndim != 2:
        raise NotImplementedError(f"{name}: FlashCore serves a SciPy matrix of 2 axes, got {list(matrix.shape)}")
    if matrix.format not in ("bsr", "csr", "csc"):
        matrix = matrix.tocsr()
    count = matrix.indptr[-1]
    values = from_numpy(name, matrix.data[:count])
    if values.dim() == 1:
        values = values[:, None, None]
    indices = (from_numpy(name, matrix.indptr), from_numpy(name, matrix.indices[:count]))
    # Indices that had to be copied are the tensors' own.
    owner = matrix.indices if _is_shareable(matrix.indptr) and _is_shareable(matrix.indices) else None
    is_by_column = matrix.format == "csc"
    return BsrParts(values, indices, matrix.shape[::-1] if is_by_column else matrix.shape, is_by_column, owner)


def _is_shareable(array: Any) -> bool:
    """PyTorch has no negative strides and no read-only memory."""
    return bool(array.flags.writeable) and min(array.strides, default=0) >= 0


def from_numpy(name: str, array: Any) -> Tensor:
    try:
        return torch.from_numpy(array if _is_shareable(array) else array.copy())
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name}: expected an array of float16 or float32, got {array.dtype}") from error
