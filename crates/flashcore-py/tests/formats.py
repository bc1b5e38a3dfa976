"""Random weights in each quantized format, and their exact values in float64."""

import io

import torch

E4M3, E2M1X2, E8M0 = torch.float8_e4m3fn, torch.float4_e2m1fn_x2, torch.float8_e8m0fnu
E2M1 = [sign * value for sign in (1, -1) for value in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]


def spread(scales, block, shape):
    return scales.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)[..., : shape[-2], : shape[-1]]


def fp8(shape, block, size=1.0):
    """Values, float32 scales and their products, of about `size`."""
    values = (64 * torch.randn(shape)).to(E4M3)
    grid = [-(-length // side) for length, side in zip(shape[-2:], block, strict=True)]
    scales = size / 64 * (torch.rand(*shape[:-2], *grid) + 0.5)
    return values, scales, values.double() * spread(scales.double(), block, shape)


def fp4(shape):
    """Bytes of two codes each, and the codes' values."""
    pairs = torch.randint(256, (*shape[:-1], shape[-1] // 2), dtype=torch.uint8)
    codes = torch.stack((pairs % 16, pairs // 16), -1).flatten(-2)
    return pairs, torch.tensor(E2M1, dtype=torch.float64)[codes.long()]


def mxfp4(shape, exponent=-2):
    """Bytes of values, bytes of scales, and their products."""
    pairs, values = fp4(shape)
    exponents = torch.randint(exponent - 2, exponent + 1, (*shape[:-1], shape[-1] // 32))
    return pairs, (exponents + 127).byte(), values * spread(exponents.double().exp2(), (1, 32), shape)


def through_a_file(module):
    file = io.BytesIO()
    torch.save(module, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)
