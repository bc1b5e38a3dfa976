"""How a sparse layer is stored in a model's state.

Beside the layer's parts, one element with the format's version stands in for the dense weight. A loader that knows
nothing of blocks then fails on its shape, where it would otherwise make up new weights. The command's `checkpoint.rs`
has the same versions.
"""

import torch
from torch import Tensor

from ._quantized import E4M3

PARTS = ("values", "crow_indices", "col_indices", "shape")
# The one further part of a layer with E4M3 values.
SCALES = "scales"
# In version 1 the stand-in was 0.
_VERSION = 2
_VERSION_WITH_SCALES = 3


def new_stand_in(values: Tensor, has_scales: bool, dtype: torch.dtype) -> Tensor:
    """`dtype` is the one that the layer computes in."""
    version = _VERSION_WITH_SCALES if has_scales else _VERSION
    # An offloaded layer has its values on the meta device, and nobody could fetch this for it.
    return torch.full((1,), version, dtype=dtype, device="cpu" if values.is_meta else values.device)


def is_stand_in(weight: object) -> bool:
    return isinstance(weight, Tensor) and weight.shape == (1,)


def expect_known_version(name: str, stand_in: Tensor) -> None:
    # An average of states may have moved it a little.
    if not stand_in.is_meta and float(stand_in) > _VERSION_WITH_SCALES + 0.5:
        newest = f"this release reads up to {_VERSION_WITH_SCALES}"
        raise ValueError(f"{name!r} has format version {float(stand_in):g}, and {newest}: update FlashCore")


def expect_matching_scales(values: Tensor, scales: Tensor | None) -> None:
    """Checks that there are scales just where there are E4M3 values."""
    if scales is None:
        if values.element_size() == 1:
            raise TypeError(f"scales: expected one for each block, to go with values of {values.dtype}")
    elif values.dtype != E4M3:
        raise TypeError(f"scales: they need values of {E4M3}, got {values.dtype}")
    elif not isinstance(scales, Tensor) or not scales.is_floating_point():
        raise TypeError(f"scales: expected a floating-point tensor, got {getattr(scales, 'dtype', type(scales))}")
    elif scales.shape != values.shape[:1]:
        raise ValueError(f"scales: expected shape [{len(values)}], with one for each block, got {list(scales.shape)}")
