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

    def widened(self, dtype: torch.dtype) -> Tensor:
        """Its weights, rounded to `dtype`. It takes one matrix at a time through float32."""
        if self.values.dim() > 2:
            wide = self.values.new_empty((*self.values.shape[:-1], self.columns()), dtype=dtype)
            for matrix, values, scales in zip(wide, self.values, self.scales, strict=True):
                matrix.copy_(Quantized(values, scales, self.block).widened(dtype))
            return wide
        if self.values.dtype == E4M3:
            weights = self.values.float()
        else:
            table = torch.tensor(_E2M1_MAGNITUDES, dtype=torch.float32, device=self.values.device)
            pairs = self.values.view(torch.uint8)
            weights = torch.cat((table, -table))[torch.stack((pairs & 15, pairs >> 4), dim=-1).flatten(1).int()]
        rows, columns = (torch.arange(length, device=weights.device) for length in weights.shape)
        scales = bytes_as(self.scales, E8M0).float()
        return weights.mul_(scales[rows // self.block[0]][:, columns // self.block[1]]).to(dtype)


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
