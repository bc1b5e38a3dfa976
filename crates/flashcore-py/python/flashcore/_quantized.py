"""Weights that stay in 8 or 4 bits, with a scale for each block of them."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ._operators import Unserved, needs_gradient

E4M3 = torch.float8_e4m3fn
E2M1X2 = torch.float4_e2m1fn_x2
E8M0 = torch.float8_e8m0fnu
# Checkpoints hold pairs of E2M1 values, and E8M0 scales, in these types.
BYTES = (torch.uint8, torch.int8)

_E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
# Widening goes through float32 this many rows at a time, which keeps its temporaries in cache.
_ROWS_AT_ONCE = 128


class Quantized(NamedTuple):
    """A matrix or a stack of them as it is stored, where a weight is `value * block scale * global scale`."""

    # `[..., R, C]` of E4M3, or `[..., R, C / 2]` of E2M1 pairs.
    values: Tensor
    # One for each `block` of rows and columns.
    scales: Tensor
    block: tuple[int, int]
    global_scale: Tensor | None = None

    def columns(self) -> int:
        return self.values.shape[-1] * (1 if self.values.dtype == E4M3 else 2)

    def widen_into(self, wide: Tensor) -> Tensor:
        """Rounds its weights, without the global scale, into `wide` of `[..., R, C]`, and returns that."""
        if self.values.dim() > 2:
            for matrix, values, scales in zip(wide, self.values, self.scales, strict=True):
                Quantized(values, scales, self.block).widen_into(matrix)
            return wide
        height, width = self.block
        block_rows = -(-_ROWS_AT_ONCE // height)
        bands = (wide.split(block_rows * height), self.values.split(block_rows * height), self.scales.split(block_rows))
        for band, values, scales in zip(*bands, strict=True):
            by_row = bytes_as(scales, E8M0).float().repeat_interleave(height, 0)[: len(band)]
            band.copy_(_decoded(values).mul_(by_row.repeat_interleave(width, 1)[:, : band.shape[1]]))
        return wide


def _decoded(values: Tensor) -> Tensor:
    """A matrix of codes as float32."""
    if values.dtype == E4M3:
        return values.float()
    magnitudes = torch.tensor(_E2M1_MAGNITUDES, dtype=torch.float32, device=values.device)
    codes = torch.cat((magnitudes, -magnitudes))
    # Each byte's two values, as one word.
    pairs = torch.stack((codes.repeat(16), codes.repeat_interleave(16)), dim=1).view(torch.int64).flatten()
    return pairs.index_select(0, values.view(torch.uint8).flatten().int()).view(torch.float32).view(len(values), -1)


def bytes_as(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A view in `dtype`, if `tensor` holds plain bytes."""
    return tensor.view(dtype) if tensor.dtype in BYTES else tensor


def quantize_blocks(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """E4M3 values for `[blocks, rows, columns]`, and the float32 scales that take each block's largest to 448."""
    wide = blocks.detach().float()
    # NaN stays NaN, and does not spoil the rest of its block.
    largest = wide.abs().nan_to_num(nan=0.0, posinf=torch.inf).amax(dim=(1, 2))
    if not wide.is_meta and largest.isinf().any():
        raise ValueError("weight: expected finite values, to scale into float8_e4m3fn")
    scales = (largest / torch.finfo(E4M3).max).clamp(min=torch.finfo(torch.float32).tiny)
    return (wide / scales[:, None, None]).to(E4M3), scales


def without_casting(convert: Callable[[Tensor], Tensor], *kept: Tensor) -> Callable[[Tensor], Tensor]:
    """For `nn.Module._apply`: `convert`, but `kept` only follow its device. A cast would spoil them."""

    def move_or_convert(tensor: Tensor) -> Tensor:
        if not any(tensor is own for own in kept):
            return convert(tensor)
        # `to` casts only floating-point tensors.
        integers = tensor.view(torch.uint8 if tensor.element_size() == 1 else torch.int32)
        moved = convert(integers)
        if moved.dtype != integers.dtype:
            raise NotImplementedError(f"quantized weights cannot be cast to {moved.dtype}: dequantize them first")
        return tensor if moved is integers else moved.view(tensor.dtype)

    return move_or_convert


def refusing_gradients(out: Tensor, name: str, *scales: Tensor | None) -> Tensor:
    """`out`, whose backward pass fails if it is asked for the gradient of float32 scales. Codes count as integers."""
    for scale in scales:
        if scale is not None and scale.dtype == torch.float32 and needs_gradient(scale):
            out = out + Unserved.apply(scale, f"{name}: scales have no gradient; freeze them").to(out.dtype)
    return out
