"""`grouped_mm`, the grouped GEMM of a mixture of experts (MoE)."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._grouped_products import grouped_product, quantized_grouped_product
from ._operators import activation_name
from ._quantized import E2M1X2, E4M3, E8M0, Quantized
from ._routing import expect_tensors

_LONGEST_AXIS = 2**27


def grouped_mm(
    mat_a: Tensor,
    mat_b: Tensor,
    *,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    gather: Tensor | None = None,
    activation: str | None = None,
    gated: bool = False,
    scale_b: Tensor | Sequence[Tensor] | None = None,
    scale_block: tuple[int, int] | None = None,
) -> Tensor:
    """Multiplies each group of rows by its own matrix, as a mixture of experts does. Sums are in float32.

    It has the four forms of `torch.nn.functional.grouped_mm`, for any strides. Only the first takes `bias`, `gather`,
    `activation` and `gated`, which are fused into the kernel. The first and the last take quantized weights.

    | `mat_a` | `mat_b` | `offs` cuts | the result |
    | --- | --- | --- | --- |
    | `[M, K]` | `[G, K, N]` | M | `[M, N]`, with zeros after the last group |
    | `[M, K]` | `[K, N]` | K | `[G, M, N]` |
    | `[G, M, K]` | `[K, N]` | N | `[M, N]`, with zeros after the last group |
    | `[G, M, K]` | `[G, K, N]` | nothing | `[G, M, N]` |

    Args:
        mat_a: The tokens, in float16, bfloat16 or float32.
        mat_b: The weights, in the same type. With `scale_b` they are `float8_e4m3fn`, or `float4_e2m1fn_x2` of
            `[G, K / 2, N]`, as `.mT` gives it for a checkpoint's `[G, N, K / 2]`. They are never widened in memory.
        offs: `[G]` integers with the end of each group. They are read on the device.
        bias: `[G, N]` or `[N]`, in float32 or the type of `mat_a`.
        out_dtype: The result's type. By default it is that of `mat_a`.
        gather: `[M]` integers. Row `i` of the result is then made from row `gather[i]` of `mat_a`.
        activation: "relu", "gelu" or "silu", which is applied after the bias.
        gated: Whether the first half of the columns is activated and multiplied by the second half, as in SwiGLU. The
            result then has `N / 2` columns.
        scale_b: `[G, ceil(K / k), ceil(N / n)]` block scales, in float32, `float8_e8m0fnu` or `float8_e4m3fn`. For
            NVFP4 it is a pair of those and of a float32 `[G]`, with one more scale for each expert.
        scale_block: The `(k, n)` weights that share a scale: `(128, 128)` for DeepSeek's FP8, `(32, 1)` for MXFP4 and
            `(16, 1)` for NVFP4.

    Returns:
        A new tensor. Gradients reach `mat_a`, `bias`, and a `mat_b` that is not quantized.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If an argument has the wrong shape or device, or an offset or index is out of range. A GPU reports
            the last two in a later call, or in `check_lengths()`.

    Example:
        >>> tokens = torch.tensor([[1.0], [2.0], [3.0]])
        >>> experts = torch.tensor([[[10.0]], [[20.0]]])
        >>> offs = torch.tensor([2, 3], dtype=torch.int32)
        >>> assert grouped_mm(tokens, experts, offs=offs).tolist() == [[10.0], [20.0], [60.0]]
        >>> codes, scales = experts.to(torch.float8_e4m3fn), torch.full((2, 1, 1), 0.5)
        >>> halved = grouped_mm(tokens, codes, offs=offs, scale_b=scales, scale_block=(128, 128))
        >>> assert halved.tolist() == [[5.0], [10.0], [30.0]]
    """
    expect_tensors(mat_a=mat_a, mat_b=mat_b)
    a_rank = mat_a.dim()
    b_rank = mat_b.dim()
    if a_rank not in (2, 3) or b_rank not in (2, 3):
        raise ValueError(f"mat_a and mat_b: expected 2 or 3 axes each, got {list(mat_a.shape)} and {list(mat_b.shape)}")
    is_first_form = a_rank == 2 and b_rank == 3
    if not is_first_form and (bias is not None or gather is not None or activation is not None or gated):
        raise ValueError("bias, gather, activation and gated: they need mat_a of [M, K] and mat_b of [G, K, N]")
    if (offs is None) != (a_rank == b_rank == 3):
        raise ValueError("offs: expected the ends of the groups if a factor has 2 axes, and None if neither has")
    stored = None if scale_b is None and scale_block is None else _as_stored(mat_b, scale_b, scale_block)
    if offs is None:
        groups, rows, inner = mat_a.shape
        if mat_b.shape[0] != groups:
            raise ValueError(f"mat_b: expected {groups} matrices, as mat_a has, got {mat_b.shape[0]}")
        offs = torch.arange(1, groups + 1, dtype=torch.int32, device=mat_a.device) * rows
        tokens = mat_a.reshape(groups * rows, inner)
        out = grouped_mm(tokens, mat_b, offs=offs, out_dtype=out_dtype, scale_b=scale_b, scale_block=scale_block)
        return out.view(groups, rows, mat_b.shape[2])
    if a_rank == 3:
        return grouped_mm(mat_b.mT, mat_a.mT, offs=offs, out_dtype=out_dtype).mT
    if gated and mat_b.shape[2] % 2:
        raise ValueError(f"mat_b: expected an even number of columns, half of them gates, got {mat_b.shape[2]}")
    if bias is not None:
        expect_tensors(bias=bias)
    gather = None if gather is None else _indices("gather", gather)
    offs = _indices("offs", offs)
    if stored is None:
        return grouped_product(mat_a, mat_b, offs, bias, gather, activation_name(activation), gated, out_dtype)
    return quantized_grouped_product(
        mat_a, stored, True, offs, bias, gather, activation_name(activation), gated, out_dtype
    )


def _indices(name: str, indices: Tensor) -> Tensor:
    expect_tensors(**{name: indices})
    if indices.dim() != 1:
        raise ValueError(f"{name}: expected 1 axis, got shape {list(indices.shape)}")
    if indices.dtype == torch.int64:
        # What does not fit stays out of range.
        indices = indices.clamp(-1, 2**31 - 1).int()
    return indices.contiguous()


def _as_stored(mat_b: Tensor, scale_b: Tensor | Sequence[Tensor] | None, block: tuple[int, int] | None) -> Quantized:
    """The transposes of a quantized `mat_b`, whose rows are what 4-bit values are packed along."""
    given: list[Any] = list(scale_b) if isinstance(scale_b, list | tuple) else [scale_b]
    if len(given) not in (1, 2):
        raise ValueError(f"scale_b: expected block scales, or those and a global scale, got {len(given)} tensors")
    for scale in given:
        expect_tensors(scale_b=scale)
    scales = given[0]
    global_scale = given[1] if len(given) == 2 else None
    if mat_b.dtype not in (E4M3, E2M1X2):
        expected = "float8_e4m3fn, or bytes viewed as float4_e2m1fn_x2, to go with scale_b"
        raise TypeError(f"mat_b: expected {expected}, got {mat_b.dtype}")
    if scales.dtype not in (torch.float32, E8M0, E4M3):
        raise TypeError(f"scale_b: expected float32, float8_e8m0fnu or float8_e4m3fn, got {scales.dtype}")
    if mat_b.dim() != 3 or scales.dim() != 3:
        got = f"{list(scales.shape)} beside {list(mat_b.shape)}"
        raise ValueError(f"scale_b: expected 3 axes, beside a mat_b of [G, K, N], got {got}")
    if not isinstance(block, tuple | list) or len(block) != 2 or not all(_is_length(side) for side in block):
        raise ValueError(f"scale_block: expected two lengths (k, n), each from 1 to 2^27, got {block}")
    return Quantized(mat_b.mT, scales.mT, (block[1], block[0]), global_scale)


def _is_length(value: object) -> bool:
    return isinstance(value, int) and 1 <= value <= _LONGEST_AXIS
