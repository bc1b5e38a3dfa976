"""Fused attention and block-sparse matrix products for PyTorch, on NVIDIA GPUs and CPUs."""

import os

from . import _native, _nvrtc
from ._flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from ._linear import BlockSparseLinear
from ._matmul import bsr_matmul
from ._merge import merge_attention
from ._native import check_lengths
from ._ring import ring_attention
from ._sdpa import scaled_dot_product_attention
from ._transformers import register_with_transformers

__version__: str = _native.VERSION
__all__ = [
    "BlockSparseLinear",
    "bsr_matmul",
    "check_lengths",
    "flash_attn_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "merge_attention",
    "register_with_transformers",
    "ring_attention",
    "scaled_dot_product_attention",
]

_nvrtc.point_at_installed_wheel()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_native.forget_threads)
