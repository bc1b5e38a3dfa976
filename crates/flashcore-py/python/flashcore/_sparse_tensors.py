"""Takes PyTorch's and SciPy's sparse matrices apart, and puts PyTorch's together, with their gradients.

PyTorch's own gradient of a sparse tensor's constructor makes the matrix dense, or for COO sorts it. So the gradient of
the values goes around that step, while the matrix still gets its own, for hooks and `torch.autograd.grad`.
"""

import math
import sys
import weakref
from typing import Any

import torch
from torch import Tensor

from ._parts import BsrParts, from_numpy, is_shareable
from ._patterns import Indices, pattern_of, share_reading
from ._repeats import repeated, without_repeats
from ._scattered import repeats_among

_COO = torch.sparse_coo
_BY_COLUMN = (torch.sparse_bsc, torch.sparse_csc)
_IN_BLOCKS = (torch.sparse_bsr, torch.sparse_bsc)
_LAYOUTS = (torch.sparse_csr, torch.sparse_bsr, _COO, *_BY_COLUMN)
_CONSTRUCTORS = ("SparseCompressedTensorBackward0", "SparseCooTensorWithDimsAndTensorsBackward0")
# It tells one backward pass from another. Without it PyTorch's constructors compute their own gradients.
_current_pass = getattr(torch._C, "_current_graph_task_id", None)


def sparse_parts(name: str, matrix: Any) -> BsrParts | None:
    """None if `matrix` is not sparse."""
    if isinstance(matrix, Tensor):
        return None if matrix.layout == torch.strided else torch_parts(name, matrix, torch.is_grad_enabled())
    scipy = sys.modules.get("scipy.sparse")
    return _scipy_parts(name, matrix) if scipy is not None and scipy.issparse(matrix) else None


def torch_parts(name: str, matrix: Tensor, tracks_gradient: bool) -> BsrParts:
    layout = matrix.layout
    if layout not in _LAYOUTS:
        raise TypeError(f"{name}: expected the layout BSR, BSC, CSR, CSC or COO, got {layout}")
    if matrix.dense_dim() > 0:
        raise NotImplementedError(f"{name}: FlashCore does not serve a sparse tensor with dense axes")
    shape = matrix.shape
    if layout == _COO and len(shape) != 2:
        raise NotImplementedError(f"{name}: FlashCore serves a COO tensor of 2 axes, got {list(shape)}")
    values = _tracked_values(matrix) if tracks_gradient and matrix.requires_grad else _stored_values(matrix)
    if layout not in _IN_BLOCKS:
        values = values.view(*values.shape, 1, 1)
    indices = _indices(matrix) if len(shape) == 2 else without_repeats(_indices(matrix))
    if layout in _BY_COLUMN:
        return BsrParts(values.mT, indices, (shape[-1], shape[-2]), True, matrix)
    return BsrParts(values, indices, (shape[-2], shape[-1]), False, matrix)


def _scipy_parts(name: str, matrix: Any) -> BsrParts:
    if matrix.ndim != 2:
        raise NotImplementedError(f"{name}: FlashCore serves a SciPy matrix of 2 axes, got {list(matrix.shape)}")
    if matrix.format not in ("bsr", "csr", "csc", "coo"):
        matrix = matrix.tocsr()
    if matrix.format == "coo":
        rows, columns, count = matrix.row[None], matrix.col, None
    else:
        rows, columns, count = matrix.indptr, matrix.indices, matrix.indptr[-1]
    values = matrix.data[:count]
    indices = (from_numpy(name, rows), from_numpy(name, columns[:count]))
    # Indices that had to be copied are the tensors' own.
    owner = columns if is_shareable(rows) and is_shareable(columns) else None
    is_by_column = matrix.format == "csc"
    shape = matrix.shape[::-1] if is_by_column else matrix.shape
    return BsrParts(
        from_numpy(name, values[:, None, None] if values.ndim == 1 else values), indices, shape, is_by_column, owner
    )


def _indices(matrix: Tensor) -> Indices:
    layout = matrix.layout
    if layout == _COO:
        places = matrix._indices()
        return places[:1], places[1]
    if layout in _BY_COLUMN:
        return matrix.ccol_indices(), matrix.row_indices()
    return matrix.crow_indices(), matrix.col_indices()


def _stored_values(matrix: Tensor) -> Tensor:
    """With no gradient."""
    if matrix.layout == _COO:
        return matrix._values()
    return (matrix.detach() if matrix.requires_grad else matrix).values()


def sparse_like(matrix: Tensor, values: Tensor, batch: tuple[int, ...] | None = None) -> Tensor:
    """A tensor with the pattern and layout of `matrix`, and these values. A batch repeats a single pattern."""
    layout = matrix.layout
    if layout == _COO:
        out = torch.sparse_coo_tensor(
            matrix._indices(), values, matrix.shape, check_invariants=False, is_coalesced=matrix.is_coalesced()
        )
    else:
        starts, places = repeated(_indices(matrix), batch) if batch else _indices(matrix)
        size = (*batch, *matrix.shape) if batch else matrix.shape
        out = torch.sparse_compressed_tensor(starts, places, values, size, layout=layout, check_invariants=False)
    if out.is_cuda:
        share_reading(matrix, out)
    return out


def with_values(pattern: Tensor, values: Tensor, batch: tuple[int, ...]) -> Tensor:
    """As `sparse_like`, with a quick gradient."""
    if values.requires_grad and (pattern.layout != _COO or pattern.is_coalesced()):
        return _Matrix.apply(values, (pattern, batch))
    return sparse_like(pattern, values, batch)


class _Matrix(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, like: tuple[Tensor, tuple[int, ...]]) -> Tensor:
        out = sparse_like(like[0], values, like[1])
        ctx.layout = out.layout
        ctx.indices = _indices(out.detach())
        ctx.block = values.shape[-2:] if out.layout in _IN_BLOCKS else (1, 1)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        if gradient.layout == ctx.layout and all(map(_is_same_memory, _indices(gradient), ctx.indices)):
            return _tracked_values(gradient) if gradient.requires_grad else _stored_values(gradient), None
        return _blocks_at(gradient.to_dense(), ctx.indices, ctx.layout, ctx.block), None


def _is_same_memory(x: Tensor, y: Tensor) -> bool:
    return x.data_ptr() == y.data_ptr() and x.shape == y.shape and x.dtype == y.dtype and x.stride() == y.stride()


def _blocks_at(dense: Tensor, indices: Indices, layout: torch.layout, block: tuple[int, int]) -> Tensor:
    """The values that a sparse tensor takes from a dense one. All matrices of a batch have one pattern."""
    *batch, height, width = dense.shape
    if math.prod(batch) == 0:
        return dense.new_zeros(*indices[1].shape, *(block if layout in _IN_BLOCKS else ()))
    if batch:
        indices = (indices[0].flatten(0, -2)[0], indices[1].flatten(0, -2)[0])
    places = [BsrParts(indices[1][:, None, None], indices, (height, width), False).block_rows(), indices[1]]
    rows, columns = places[::-1] if layout in _BY_COLUMN else places
    if layout not in _IN_BLOCKS:
        return dense[..., rows, columns]
    padded = torch.nn.functional.pad(dense, (0, -width % block[1], 0, -height % block[0]))
    blocks = padded.unflatten(-1, (-1, block[1])).unflatten(-3, (-1, block[0])).transpose(-3, -2)
    return blocks[..., rows, columns, :, :]


# PyTorch can neither add two gradients of BSR, BSC or CSC, nor leave one in `grad`. So all uses of a matrix in a graph
# share one node, which adds their dense values, and a hook does the leaving.
_values_in_use: "weakref.WeakValueDictionary[int, Tensor]" = weakref.WeakValueDictionary()


def _tracked_values(matrix: Tensor) -> Tensor:
    layout = matrix.layout
    if layout == torch.sparse_csr and matrix.is_leaf:
        return matrix.values()
    tracked = _values_in_use.get(id(matrix))
    if tracked is None or tracked.data_ptr() != _stored_values(matrix).data_ptr():
        tracked = _values_in_use[id(matrix)] = _Values.apply(matrix, *_bypass_of(matrix))
        node: Any = tracked.grad_fn.next_functions[0][0] if matrix.is_leaf and tracked.grad_fn else None
        if node is not None and layout != _COO and "flashcore" not in node.metadata:
            leaf = weakref.ref(matrix)
            node.metadata["flashcore"] = node.register_prehook(lambda gradients: _leave_gradient(leaf(), gradients))
    use = tracked.view_as(tracked)
    view: Any = use.grad_fn
    if view is not None:
        # This keeps it alive as long as the graph.
        view.metadata["flashcore"] = tracked
    return use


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


class _Bypass:
    """The hooks of a constructor's node, and the gradients that `_Values` sent towards it in the current pass."""

    def __init__(self) -> None:
        self._pass: int | None = None
        self._sent: list[tuple[Tensor, Tensor]] = []
        self._of_values: Tensor | None = None

    def send(self, of_matrix: Tensor, of_values: Tensor) -> None:
        self._sent = [*self._take(), (of_matrix, of_values)]

    def _take(self) -> list[tuple[Tensor, Tensor]]:
        assert _current_pass is not None
        sent = self._sent if self._pass == _current_pass() else []
        self._pass = _current_pass()
        self._sent = []
        return sent

    def before_compressed(self, gradients: tuple[Any, ...]) -> tuple[Any, ...]:
        """The values have had what was sent. The node is left with what other operations or hooks added."""
        (gradient,) = gradients
        for of_matrix, of_values in self._take():
            if gradient is of_matrix:
                gradient = None
            elif gradient.layout == of_matrix.layout and all(map(torch.equal, _indices(gradient), _indices(of_matrix))):
                gradient = sparse_like(gradient, gradient.values() - of_values)
            else:
                gradient = gradient.add(of_matrix, alpha=-1)
        return (gradient,)

    def before_coo(self, gradients: tuple[Any, ...]) -> tuple[Any, ...]:
        """If it gets just what was sent, the node is given an empty gradient, and its result is then replaced."""
        sent = self._take()
        self._of_values = sent[0][1] if len(sent) == 1 and gradients[0] is sent[0][0] else None
        return gradients if self._of_values is None else (torch.zeros_like(gradients[0]),)

    def after_coo(self, results: tuple[Any, ...], _: object) -> tuple[Any, ...]:
        of_values, self._of_values = self._of_values, None
        return results if of_values is None or results[0] is None else (of_values,)


def _bypass_of(matrix: Tensor) -> tuple[Tensor | None, _Bypass | None]:
    """If it came straight from a constructor: the values that a compressed one was given, and the node's hooks."""
    node: Any = matrix.grad_fn
    if node is None or _current_pass is None or node.name() not in _CONSTRUCTORS:
        return None, None
    source = None
    if matrix.layout != _COO and (source := _given_values(node)) is None:
        return None, None
    bypass = node.metadata.get("flashcore")
    if bypass is None:
        bypass = node.metadata["flashcore"] = _Bypass()
        node.register_prehook(bypass.before_coo if source is None else bypass.before_compressed)
        if source is None:
            node.register_hook(bypass.after_coo)
    return source, bypass


def _given_values(node: Any) -> Tensor | None:
    leaf: Tensor | None = getattr(node.next_functions[0][0], "variable", None)
    # Under checkpointing, to unpack them would be to run the function again.
    if leaf is not None or getattr(getattr(node, "_raw_saved_values", None), "unpack_hook", True) is not None:
        return leaf
    try:
        return node._saved_values
    except RuntimeError:
        # They were freed or overwritten, which PyTorch reports if the gradient is asked for.
        return None


class _Values(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, matrix: Tensor, source: Tensor | None, bypass: _Bypass | None) -> Tensor:
        ctx.matrix = matrix
        ctx.bypass = bypass
        return _stored_values(matrix.detach())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None]:
        matrix = ctx.matrix
        gradient = gradient.contiguous()
        once = gradient
        if matrix.layout == _COO and not matrix.is_coalesced() and (repeats := _repeats_in(matrix)) is not None:
            # Entries of one place add up, so only one of them may hold its gradient.
            once = gradient.masked_fill(repeats, 0)
        elif ctx.bypass is not None:
            # PyTorch may keep the values' gradient as a `grad` and add to it, so the matrix's has its own memory.
            once = gradient.clone()
        of_matrix = sparse_like(matrix, once)
        if ctx.bypass is not None:
            ctx.bypass.send(of_matrix, gradient)
        return of_matrix, gradient if ctx.needs_input_grad[1] else None, None


def _repeats_in(matrix: Tensor) -> Tensor | None:
    indices = _indices(matrix)
    shape = tuple(matrix.shape)
    return repeats_among(indices, shape) if matrix.is_cpu else pattern_of(indices, shape, (1, 1), matrix).repeats()
