"""A sparse matrix as its values and indices."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._patterns import is_coo


class BsrParts(NamedTuple):
    """A matrix, or the transpose of one, as blocks in block-row order. All its tensors may have batch axes first."""

    values: Tensor
    # For COO, whose entries may come in any order, the first is `[1, entries]` and has each one's row.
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
        if is_coo(self.indices):
            return self.indices[0][0].long()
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
        rows = -(-self.shape[0] // height)
        columns = -(-self.shape[1] // width)
        places = (self.block_rows() * columns + self.indices[1]).to(self.values.device)
        blocks = self.values.new_zeros((rows * columns, height, width)).index_add(0, places, self.values)
        padded = blocks.view(rows, columns, height, width).transpose(1, 2).reshape(rows * height, columns * width)
        return padded[: self.shape[0], : self.shape[1]]


def blocks_of(matrix: Tensor, block: tuple[int, int]) -> Tensor:
    """A dense matrix as `[block rows, block columns, rows, columns]`, padded with zeros. It may be a view."""
    padding = (0, -matrix.shape[1] % block[1], 0, -matrix.shape[0] % block[0])
    padded = torch.nn.functional.pad(matrix, padding) if any(padding) else matrix
    return padded.reshape(padded.shape[0] // block[0], block[0], padded.shape[1] // block[1], block[1]).transpose(1, 2)


def is_shareable(array: Any) -> bool:
    """PyTorch has no negative strides and no read-only memory."""
    return bool(array.flags.writeable) and min(array.strides, default=0) >= 0


def from_numpy(name: str, array: Any) -> Tensor:
    try:
        return torch.from_numpy(array if is_shareable(array) else array.copy())
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name}: expected an array of float16 or float32, got {array.dtype}") from error
