"""Fused attention, the gated delta rule and block-sparse matrix products for PyTorch, on NVIDIA GPUs and CPUs."""

from . import (
    _flops,
    _native,
    _nvrtc,
    _switch,
    _threads,
    bert_padding,
    delta_rule,
    flash_attn_3,
    flash_attn_interface,
    varlen,
)
from ._flex import flex_attention
from ._general import attention
from ._grouped import grouped_mm
from ._kv_cache import check_lengths, copy_pages
from ._linear import BlockSparseLinear
from ._matmul import bsr_matmul, sampled_matmul
from ._merge import merge_attention
from ._modes import batch_invariant, explain, tune, warm_up
from ._ring import ring_attention, zigzag_part
from ._rules import create_block_mask
from ._sdpa import scaled_dot_product_attention
from ._sparsify import sparsify
from ._switch import install
from ._transformers import register_with_transformers
from .flash_attn_interface import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
    flash_attn_with_kvcache,
)
from .varlen import varlen_attn, varlen_attn_out

__version__: str = _native.VERSION
__all__ = [
    "BlockSparseLinear",
    "attention",
    "batch_invariant",
    "bert_padding",
    "bsr_matmul",
    "check_lengths",
    "copy_pages",
    "create_block_mask",
    "delta_rule",
    "explain",
    "flash_attn_3",
    "flash_attn_func",
    "flash_attn_interface",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "flex_attention",
    "grouped_mm",
    "install",
    "merge_attention",
    "register_with_transformers",
    "ring_attention",
    "sampled_matmul",
    "scaled_dot_product_attention",
    "sparsify",
    "tune",
    "varlen",
    "varlen_attn",
    "varlen_attn_out",
    "warm_up",
    "zigzag_part",
]

_nvrtc.point_at_installed_wheel()
_threads.share_pytorchs_threads()
_switch.register_with_pytorch()
_flops.register_when_needed()
