"""A linear layer with a block-sparse weight."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from ._operators import activation_name
from ._parts import BsrParts, blocks_of, sparse_parts
from ._products import multiply
from ._routing import autocast, expect_tensors
from ._weight import Weight


def expect_pruning(block: tuple[int, int], density: float | None) -> None:
    if not isinstance(block, tuple | list) or len(block) != 2 or min(block) < 1:
        raise ValueError(f"block: expected (rows, columns), each at least 1, got {block}")
    if density is not None and not 0 <= density <= 1:
        raise ValueError(f"density: expected a share from 0 to 1, got {density}")


def largest(scores: Tensor, density: float) -> Tensor:
    """Marks that share of the scores. Of equal ones the first are taken."""
    chosen = scores.flatten().argsort(descending=True, stable=True)[: round(density * scores.numel())]
    return (
        torch.zeros(scores.numel(), dtype=torch.bool, device=scores.device).index_fill_(0, chosen, True).view_as(scores)
    )


def parts_at(weight: Tensor, block: tuple[int, int], kept: Tensor) -> BsrParts:
    """What lies outside the weight stays among the values as zeros, whose gradients are zero."""
    starts = nn.functional.pad(kept.sum(dim=1).cumsum(0), (1, 0))
    return BsrParts(
        blocks_of(weight, block)[kept], (starts, kept.nonzero()[:, 1]), (weight.shape[0], weight.shape[1]), False
    )


def blank_parts(shape: tuple[int, int], values: Tensor) -> BsrParts:
    """For a layer whose state is still to be loaded."""
    starts = values.new_zeros(-(-shape[0] // values.shape[1]) + 1, dtype=torch.int64)
    return BsrParts(values, (starts, values.new_zeros(len(values), dtype=torch.int64)), shape, False)


class BlockSparseLinear(nn.Module):
    """`activation(x @ weight.T + bias)`, where `weight` stores only some of its blocks. Training changes only those.

    `weight` is a `torch.sparse_bsr` tensor or a SciPy matrix of `[out_features, in_features]`, and is copied. The
    parameter `values` is `[blocks, block rows, block columns]`, in the order of `crow_indices` and `col_indices`.
    `activation` is "relu", "gelu" or "silu".
    """

    crow_indices: Tensor
    col_indices: Tensor
    shape: Tensor
    bias: nn.Parameter | None
    activation: str | None = None
    # Whether its blocks and `weight` are `[in_features, out_features]`, as in GPT-2.
    is_transposed = False

    def __init__(self, weight: Any, bias: Tensor | None = None, *, activation: str | None = None) -> None:
        super().__init__()
        if getattr(weight, "format", None) == "csc":
            weight = weight.tocsr()
        parts = weight if isinstance(weight, BsrParts) else sparse_parts("weight", weight)
        if parts is None or parts.values.dim() != 3 or (parts.transposed and parts is not weight):
            raise TypeError("weight: expected a BSR or CSR matrix; for a dense one see BlockSparseLinear.from_dense")
        if not parts.values.is_floating_point():
            raise TypeError(f"weight: expected floating-point values, got {parts.values.dtype}")
        self.out_features = parts.length(0)
        self.in_features = parts.length(1)
        if bias is not None and bias.shape != (self.out_features,):
            raise ValueError(f"bias: expected shape [{self.out_features}], got {list(bias.shape)}")
        self.is_transposed = parts.transposed
        self.activation = activation_name(activation) or None
        self.values = nn.Parameter(parts.values.detach().clone(memory_format=torch.contiguous_format))
        self.register_parameter("bias", None if bias is None else nn.Parameter(bias.detach().clone()))
        self.register_buffer("crow_indices", parts.indices[0].to(torch.int64, copy=True))
        self.register_buffer("col_indices", parts.indices[1].to(torch.int64, copy=True))
        self.register_buffer("shape", torch.tensor(parts.shape, device=parts.values.device))

    @classmethod
    def from_dense(
        cls,
        weight: Tensor,
        bias: Tensor | None = None,
        *,
        block: tuple[int, int],
        density: float | None = None,
        activation: str | None = None,
    ) -> "BlockSparseLinear":
        """Keeps the blocks that are not all zero, or that share of all blocks with the largest sums of squares.

        The block shape need not divide the weight's. From a weight on the meta device it makes a layer with room for
        that share, for `load_state_dict` to fill.
        """
        expect_tensors(weight=weight)
        if weight.dim() != 2:
            raise ValueError(f"weight: expected 2 axes [out_features, in_features], got shape {list(weight.shape)}")
        expect_pruning(block, density)
        return cls(by_magnitude(weight.detach(), block, density), bias, activation=activation)

    @property
    def weight(self) -> Tensor:
        """Stands in for that of a dense layer. It is made dense only for a function that needs its values."""
        return self.dense_weight() if torch.compiler.is_compiling() else Weight.of(self, self._stored_shape())

    def forward(self, x: Tensor) -> Tensor:
        return self._multiply(x, self.bias, self.activation or "")

    def to_dense(self) -> Tensor:
        """The weight as `[out_features, in_features]`, with zeros where no block is stored."""
        return self.dense_weight().mT if self.is_transposed else self.dense_weight()

    def dense_weight(self) -> Tensor:
        return self._parts(False).to_dense()

    def set_weight(self, weight: Tensor) -> None:
        """Takes the values of its blocks from a dense tensor of the shape of `weight`."""
        if tuple(weight.shape) != self._stored_shape():
            raise ValueError(f"weight: expected shape {list(self._stored_shape())}, got {list(weight.shape)}")
        blocks = blocks_of(weight.detach(), (self.values.shape[1], self.values.shape[2]))
        self.values.detach().copy_(blocks[self._parts(False).block_rows(), self.col_indices])

    def times_weight(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """`x @ weight.T + bias`."""
        return nn.functional.linear(x, self.dense_weight(), bias) if self.is_transposed else self._multiply(x, bias, "")

    def _stored_shape(self) -> tuple[int, int]:
        return (self.in_features, self.out_features) if self.is_transposed else (self.out_features, self.in_features)

    def _parts(self, transposed: bool) -> BsrParts:
        return BsrParts(self.values, (self.crow_indices, self.col_indices), self._stored_shape(), transposed)

    def _multiply(self, x: Tensor, bias: Tensor | None, activation: str) -> Tensor:
        if not isinstance(x, Tensor) or x.is_nested or x.shape[-1:] != (self.in_features,):
            expect_tensors(x=x)
            raise ValueError(f"x: expected shape [..., {self.in_features}], got {list(x.shape)}")
        parts = self._parts(not self.is_transposed)
        if x.dtype != parts.values.dtype and autocast(x).dtype != autocast(parts.values).dtype:
            raise TypeError(f"x: expected the layer's type {parts.values.dtype}, got {x.dtype}")
        if x.dim() == 2:
            return multiply(parts, x, bias, sparse_first=False, activation=activation)
        leading = x.shape[:-1]
        out = multiply(
            parts, x.reshape(math.prod(leading), self.in_features), bias, sparse_first=False, activation=activation
        )
        return out.view(*leading, self.out_features)

    def _misfit(self, state: dict[str, Any], prefix: str) -> str | None:
        """Why a state is that of another layer. One from the first release has no `shape`."""
        for name in ("values", "crow_indices", "col_indices"):
            given = state.get(prefix + name)
            if isinstance(given, Tensor) and given.shape != getattr(self, name).shape:
                return f"its {name} have shape {list(given.shape)}, not {list(getattr(self, name).shape)}"
        shape = state.get(prefix + "shape")
        if isinstance(shape, Tensor) and not shape.is_meta and shape.tolist() != list(self._stored_shape()):
            return f"its weight has shape {shape.tolist()}, not {list(self._stored_shape())}"
        columns = state.get(prefix + "col_indices")
        if isinstance(columns, Tensor) and not columns.is_meta and len(columns) > 0:
            if int(columns.max()) * self.values.shape[2] >= self._stored_shape()[1]:
                return f"it has blocks beyond column {self._stored_shape()[1]}"
        return None

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        if misfit := self._misfit(state_dict, prefix):
            error_msgs.append(
                f"the state of {prefix[:-1] or 'the layer'} is that of a layer of another shape: {misfit}"
            )
            return
        if prefix + "values" in state_dict:
            device = state_dict[prefix + "values"].device
            state_dict.setdefault(prefix + "shape", torch.tensor(self._stored_shape(), device=device))
        # A checkpoint's stand-in for the dense weight.
        if getattr(state_dict.get(prefix + "weight"), "shape", None) == (1,):
            del state_dict[prefix + "weight"]
        # New memory tells the cache of patterns about new indices even in inference mode, which counts no versions.
        self.crow_indices = self.crow_indices.clone()
        self.col_indices = self.col_indices.clone()
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )

    def extra_repr(self) -> str:
        count, height, width = self.values.shape
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        activation = f", activation={self.activation}" if self.activation else ""
        return f"{sizes}, blocks={count} of {height}x{width}, bias={self.bias is not None}{activation}"


def by_magnitude(weight: Tensor, block: tuple[int, int], density: float | None) -> BsrParts:
    blocks = blocks_of(weight, block)
    if weight.is_meta:
        count = round((1 if density is None else density) * blocks.shape[0] * blocks.shape[1])
        return blank_parts((weight.shape[0], weight.shape[1]), weight.new_empty((count, *block)))
    if density is None:
        return parts_at(weight, block, blocks.ne(0).any(dim=(2, 3)))
    return parts_at(weight, block, largest(blocks.double().square().sum(dim=(2, 3)), density))
