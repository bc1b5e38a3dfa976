"""Products of PyTorch's and SciPy's sparse matrices."""

import math
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ._operators import activate, activation_name
from ._parts import BsrParts, from_numpy
from ._patterns import pattern_of
from ._products import multiply, multiply_sparse, sample
from ._routing import expect_tensors, is_direct
from ._scattered import is_scattered
from ._sparse_tensors import sparse_parts, torch_parts, with_values

# With smaller blocks than this, listing the pairs that meet takes longer than multiplying by the zeros between them.
_LEAST_PAIRED_BLOCK = 64
# A right factor with more of its single values stored than this share is quicker to multiply as a dense one.
_MOST_SCATTERED_DENSITY = 0.08

_untraced: dict[Callable[..., Any], Callable[..., Any]] = {}


def _outside_the_compiler(function: Callable[..., Any]) -> Callable[..., Any]:
    """The compiler fails on a sparse tensor's values. Telling it so would import it, which takes seconds."""
    if "torch._dynamo" not in sys.modules:
        return function
    if function not in _untraced:
        _untraced[function] = torch.compiler.disable(function)
    return _untraced[function]


def bsr_matmul(
    a: Any,
    b: Any,
    *,
    bias: Any = None,
    activation: str | None = None,
    scale_a: Tensor | None = None,
    scale_b: Tensor | None = None,
) -> Any:
    """Computes `activation(a @ b + bias)` where one factor is sparse (SpMM) or both are (SpGEMM). Sums are in float32.

    A sparse factor is a `torch.sparse_bsr` tensor (or BSC, CSR or CSC), which may have batch axes; a `torch.sparse_coo`
    matrix; or any SciPy sparse matrix. Its blocks may come in any order, and those given twice add up. A dense factor
    is a tensor or a NumPy array, and may be a vector or have batch axes.

    Args:
        a: `[..., M, K]`, in float16, bfloat16 or float32.
        b: `[..., K, N]`, in the same type.
        bias: Values that broadcast to the result.
        activation: "relu", "gelu" or "silu".
        scale_a: If `a` is one sparse matrix of `float8_e4m3fn` and `b` is dense, a float32 scale for each stored block.
        scale_b: The same for `b`.

    Returns:
        The dense `[..., M, N]`. It is a NumPy array if neither factor is a tensor, or if the dense one is an array.
        Gradients reach the bias and each factor that is not quantized.

    Raises:
        TypeError: If an argument has the wrong type, or both factors are dense.
        ValueError: If the shapes or devices do not match, or an index is out of range.

    Example:
        >>> a = (2 * torch.eye(4)).to_sparse_bsr((2, 2))
        >>> assert bsr_matmul(a, torch.ones(4), activation="relu").tolist() == [2.0, 2.0, 2.0, 2.0]
    """
    return _outside_the_compiler(_bsr_matmul)(a, b, bias, activation_name(activation), scale_a, scale_b)


def sampled_matmul(a: Tensor, b: Tensor, pattern: Tensor) -> Tensor:
    """Computes the dense product `a @ b` at only the stored places of `pattern` (SDDMM). Sums are in float32.

    Args:
        a: `[..., M, K]`, in float16, bfloat16 or float32.
        b: `[..., K, N]`, in the same type.
        pattern: A BSR, BSC, CSR, CSC or COO tensor of `[M, N]`. Its values are not read. COO takes no batch axes.

    Returns:
        A sparse `[..., M, N]` with the layout and indices of `pattern`. Gradients reach `a` and `b`.

    Raises:
        TypeError: If an argument has the wrong type or layout.
        ValueError: If the shapes or devices do not match, or an index is out of range.

    Example:
        >>> diagonal = sampled_matmul(torch.ones(2, 3), torch.ones(3, 2), torch.eye(2).to_sparse_csr())
        >>> assert diagonal.to_dense().tolist() == [[3.0, 0.0], [0.0, 3.0]]
    """
    return _outside_the_compiler(_sampled_matmul)(a, b, pattern)


def _with_scales(name: str, parts: BsrParts | None, scales: Tensor, other: BsrParts | None) -> BsrParts:
    expect_tensors(**{name: scales})
    if parts is None or parts.values.dim() != 3 or other is not None:
        raise ValueError(f"{name}: it needs a sparse factor with no batch axes, and a dense one beside it")
    return parts._replace(scales=scales)


def _dense(name: str, given: Any) -> Tensor:
    tensor = from_numpy(name, given) if hasattr(given, "__array_interface__") else given
    expect_tensors(**{name: tensor})
    return tensor


def _bsr_matmul(a: Any, b: Any, bias: Any, activation: str, scale_a: Tensor | None, scale_b: Tensor | None) -> Any:
    left = sparse_parts("a", a)
    right = sparse_parts("b", b)
    if scale_a is not None:
        left = _with_scales("scale_a", left, scale_a, right)
    if scale_b is not None:
        right = _with_scales("scale_b", right, scale_b, left)
    bias = None if bias is None else _dense("bias", bias)
    if left is not None and right is not None:
        out = _finish(_sparse_by_sparse(left, right), bias, activation)
        return out if isinstance(a, Tensor) or isinstance(b, Tensor) else out.numpy()
    sparse = left or right
    if sparse is None:
        raise TypeError("a and b: expected at least one sparse factor, got two dense")
    sparse_first = left is not None
    name, given = ("b", b) if sparse_first else ("a", a)
    dense = _dense(name, given)
    if not dense.is_cpu and not isinstance(a if sparse_first else b, Tensor):
        sparse = sparse._replace(values=sparse.values.to(dense.device))
    axis = -2 if sparse_first and dense.dim() > 1 else -1
    inner = sparse.length(int(sparse_first))
    if dense.dim() == 0 or dense.shape[axis] != inner:
        raise ValueError(f"{name}: expected {inner} along axis {axis}, to match the other, got {list(dense.shape)}")

    if sparse.values.dim() == 3 and dense.dim() == 2:
        out = multiply(sparse, dense, bias, sparse_first=sparse_first, activation=activation)
    elif bias is None:
        out = _with_other_axes(sparse, dense, sparse_first, activation)
    else:
        out = _finish(_with_other_axes(sparse, dense, sparse_first, ""), bias, activation)
    return out if isinstance(given, Tensor) else out.numpy()


def _finish(out: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    if bias is not None:
        out = (out + bias.expand_as(out)).to(out.dtype)
    return activate(out, activation)


def _with_other_axes(sparse: BsrParts, dense: Tensor, sparse_first: bool, activation: str) -> Tensor:
    """For a vector, or for batches."""
    if dense.dim() == 1:
        axis = -1 if sparse_first else -2
        return _with_other_axes(sparse, dense.unsqueeze(axis), sparse_first, activation).squeeze(axis)
    if sparse.values.dim() > 3:
        return _batched(sparse, dense, sparse_first, activation)
    if dense.dim() == 2:
        return multiply(sparse, dense, None, sparse_first=sparse_first, activation=activation)
    # All axes but the summed one become one, so that the sparse factor is read once.
    lines = dense.mT if sparse_first else dense
    matrix = lines.reshape(math.prod(lines.shape[:-1]), lines.shape[-1])
    if sparse_first:
        sparse = sparse._replace(transposed=not sparse.transposed)
    out = multiply(sparse, matrix, None, sparse_first=False, activation=activation)
    out = out.reshape(*lines.shape[:-1], out.shape[1])
    return out.mT if sparse_first else out


def _flat_batch(x: Tensor, batch: tuple[int, ...], rank: int) -> Tensor:
    """With one batch axis before its last `rank`."""
    own = x.shape[x.dim() - rank :]
    return x.expand(*batch, *own).reshape(math.prod(batch), *own)


def _batch_of(*shapes: tuple[int, ...]) -> tuple[int, ...]:
    if not any(shapes):
        return ()
    try:
        return tuple(torch.broadcast_tensors(*(torch.empty(()).expand(shape) for shape in shapes))[0].shape)
    except RuntimeError:
        raise ValueError(f"a and b: expected batch axes that broadcast, got {[list(s) for s in shapes]}") from None


def _each(sparse: BsrParts, batch: tuple[int, ...]) -> list[BsrParts]:
    if sparse.values.dim() == 3:
        return [sparse] * math.prod(batch)
    starts, places = (_flat_batch(x, batch, 1) for x in sparse.indices)
    matrices = zip(_flat_batch(sparse.values, batch, 3), starts, places, strict=True)
    return [
        sparse._replace(values=values, indices=(own_starts, own_places)) for values, own_starts, own_places in matrices
    ]


def _batched(sparse: BsrParts, dense: Tensor, sparse_first: bool, activation: str) -> Tensor:
    batch = _batch_of(sparse.values.shape[:-3], dense.shape[:-2])
    shape = (sparse.length(0), dense.shape[-1]) if sparse_first else (dense.shape[-2], sparse.length(1))
    if math.prod(batch) == 0:
        return dense.new_zeros(batch + shape)
    dense = _flat_batch(dense, batch, 2)
    starts, places = (x.flatten(0, -2) for x in sparse.indices)
    # Each matrix of a batch has its own indices. Comparing them on a GPU would wait for it.
    if all(x.stride(0) == 0 or (x.is_cpu and x.equal(x[:1].expand_as(x))) for x in (starts, places)):
        shared = sparse._replace(values=_flat_batch(sparse.values, batch, 3), indices=(starts[0], places[0]))
        out = multiply(shared, dense, None, sparse_first=sparse_first, activation=activation)
    else:
        pairs = zip(_each(sparse, batch), dense, strict=True)
        out = torch.stack([multiply(*pair, None, sparse_first=sparse_first, activation=activation) for pair in pairs])
    return out.reshape(batch + shape)


def _sparse_by_sparse(a: BsrParts, b: BsrParts) -> Tensor:
    if a.length(1) != b.length(0):
        raise ValueError(f"b: expected {a.length(1)} rows, to match the columns of a, got {b.length(0)}")
    batch = _batch_of(a.values.shape[:-3], b.values.shape[:-3])
    if batch:
        products = [_sparse_by_sparse(*pair) for pair in zip(_each(a, batch), _each(b, batch), strict=True)]
        shape = (*batch, a.length(0), b.length(1))
        return torch.stack(products).reshape(shape) if products else a.values.new_zeros(shape)
    depths = (a.values.shape[1 if a.transposed else 2], b.values.shape[2 if b.transposed else 1])
    least_area = min(math.prod(parts.values.shape[1:]) for parts in (a, b))
    is_paired = depths[0] == depths[1] and least_area >= _LEAST_PAIRED_BLOCK
    is_thin = is_scattered(b.values, b.indices) and len(b.values) <= _MOST_SCATTERED_DENSITY * math.prod(b.shape)
    if (is_paired or (is_thin and is_scattered(a.values, a.indices))) and is_direct(a.values, b.values):
        return multiply_sparse(a, b)
    # This checks its indices.
    pattern_of(b.indices, b.shape, b.values.shape[1:], b.owner)
    return multiply(a, b.to_dense().mT if b.transposed else b.to_dense(), None, sparse_first=True)


def _sampled_matmul(a: Tensor, b: Tensor, pattern: Tensor) -> Tensor:
    expect_tensors(a=a, b=b)
    if not isinstance(pattern, Tensor) or pattern.layout == torch.strided or pattern.dim() != 2:
        raise TypeError("pattern: expected a BSR, BSC, CSR, CSC or COO tensor of 2 axes")
    parts = torch_parts("pattern", pattern, tracks_gradient=False)
    if a.dim() < 2 or b.dim() < 2 or (a.shape[-2], b.shape[-1]) != pattern.shape:
        got = f"shapes {list(a.shape)} and {list(b.shape)}"
        raise ValueError(f"a and b: expected matrices whose product is {list(pattern.shape)}, got {got}")
    batch = _batch_of(a.shape[:-2], b.shape[:-2])
    if batch and pattern.is_sparse:
        raise NotImplementedError("pattern: FlashCore serves batch axes with BSR, BSC, CSR or CSC, and not with COO")
    if batch:
        a = _flat_batch(a, batch, 2)
        b = _flat_batch(b, batch, 2)
    values = sample(a, b, parts)
    axes = 3 if pattern.layout in (torch.sparse_bsr, torch.sparse_bsc) else 1
    own = values.shape[-3:][:axes]
    if batch or axes == 1:
        values = values.reshape(*batch, *own)
    return with_values(pattern, values.contiguous(), batch)
