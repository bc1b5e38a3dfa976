"""A linear layer with a block-sparse weight."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from ._matmul import BsrParts, sparse_parts
from ._products import multiply
from ._routing import autocast, expect_tensors


class BlockSparseLinear(nn.Module):
    """`x @ weight.T + bias`, where `weight` stores only some of its blocks. Training changes only those.

    `weight` is a `torch.sparse_bsr` tensor or a SciPy matrix of `[out_features, in_features]`, and is copied. The
    parameter `values` is `[blocks, block rows, block columns]`, in the order of `crow_indices` and `col_indices`.
    """

    crow_indices: Tensor
    col_indices: Tensor
    bias: nn.Parameter | None

    def __init__(self, weight: Any, bias: Tensor | None = None) -> None:
        super().__init__()
        parts = weight if isinstance(weight, BsrParts) else sparse_parts("weight", weight)
        if parts is None or parts.transposed:
            raise TypeError("weight: expected a BSR or CSR matrix; for a dense one see BlockSparseLinear.from_dense")
        if not parts.values.is_floating_point():
            raise TypeError(f"weight: expected floating-point values, got {parts.values.dtype}")
        self.out_features, self.in_features = parts.shape
        if bias is not None and bias.shape != (self.out_features,):
            raise ValueError(f"bias: expected shape [{self.out_features}], got {list(bias.shape)}")
        self.values = nn.Parameter(parts.values.detach().clone(memory_format=torch.contiguous_format))
        self.register_parameter("bias", None if bias is None else nn.Parameter(bias.detach().clone()))
        self.register_buffer("crow_indices", parts.indices[0].to(torch.int64, copy=True))
        self.register_buffer("col_indices", parts.indices[1].to(torch.int64, copy=True))

    @classmethod
    def from_dense(
        cls, weight: Tensor, bias: Tensor | None = None, *, block: tuple[int, int], density: float | None = None
    ) -> "BlockSparseLinear":
        """Keeps the blocks that are not all zero, or that share of all blocks with the largest sums of squares.

        The block shape need not divide the weight's.
        """
        expect_tensors(weight=weight)
        if weight.dim() != 2:
            raise ValueError(f"weight: expected 2 axes [out_features, in_features], got shape {list(weight.shape)}")
        if len(block) != 2 or min(block) < 1:
            raise ValueError(f"block: expected (rows, columns), each at least 1, got {block}")
        if density is not None and not 0 <= density <= 1:
            raise ValueError(f"density: expected a share from 0 to 1, got {density}")
        padded = nn.functional.pad(weight.detach(), (0, -weight.shape[1] % block[1], 0, -weight.shape[0] % block[0]))
        rows, columns = padded.shape[0] // block[0], padded.shape[1] // block[1]
        blocks = padded.reshape(rows, block[0], columns, block[1]).transpose(1, 2)
        if density is None:
            kept = blocks.ne(0).any(dim=(2, 3))
        else:
            ranking = blocks.double().square().sum(dim=(2, 3)).flatten().argsort(descending=True, stable=True)
            kept = (ranking.argsort() < round(density * rows * columns)).reshape(rows, columns)
        starts = nn.functional.pad(kept.sum(dim=1).cumsum(0), (1, 0))
        # What lies outside the weight stays in `values` as zeros, whose gradients are zero.
        shape = (weight.shape[0], weight.shape[1])
        return cls(BsrParts(blocks[kept], (starts, kept.nonzero()[:, 1]), shape, transposed=False), bias)

    def forward(self, x: Tensor) -> Tensor:
        if not isinstance(x, Tensor) or x.shape[-1:] != (self.in_features,):
            expect_tensors(x=x)
            raise ValueError(f"x: expected shape [..., {self.in_features}], got {list(x.shape)}")
        if x.dtype != self.values.dtype and autocast(x).dtype != autocast(self.values).dtype:
            raise TypeError(f"x: expected the layer's type {self.values.dtype}, got {x.dtype}")
        leading = x.shape[:-1]
        out = multiply(
            self.values,
            x.reshape(math.prod(leading), self.in_features),
            self.bias,
            (self.crow_indices, self.col_indices),
            (self.out_features, self.in_features),
            sparse_first=False,
            transposed=True,
        )
        return out.reshape(*leading, self.out_features)

    def to_dense(self) -> Tensor:
        """The weight, with zeros where no block is stored."""
        _, height, width = self.values.shape
        rows, columns = len(self.crow_indices) - 1, -(-self.in_features // width)
        blocks = self.values.new_zeros((rows, columns, height, width))
        blocks[torch.repeat_interleave(self.crow_indices.diff()), self.col_indices] = self.values
        return blocks.transpose(1, 2).reshape(rows * height, columns * width)[: self.out_features, : self.in_features]

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any, **options: Any) -> None:
        # New memory tells the cache of patterns about new indices even in inference mode, which counts no versions.
        self.crow_indices, self.col_indices = self.crow_indices.clone(), self.col_indices.clone()
        super()._load_from_state_dict(state_dict, prefix, *others, **options)

    def extra_repr(self) -> str:
        count, height, width = self.values.shape
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, blocks={count} of {height}x{width}, bias={self.bias is not None}"
