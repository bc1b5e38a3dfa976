"""The operator that writes new keys and values into a cache."""

import torch
from torch import Tensor, get_num_threads

from . import _native
from ._routing import is_direct


def _compute(
    k_cache: Tensor, v_cache: Tensor, k: Tensor, v: Tensor, kv_lens: Tensor, page_table: Tensor | None
) -> None:
    _native.append(get_num_threads(), k_cache, v_cache, k, v, kv_lens, page_table)


_operator = torch.library.custom_op("flashcore::append", _compute, mutates_args=("k_cache", "v_cache"))


def append(k_cache: Tensor, v_cache: Tensor, k: Tensor, v: Tensor, kv_lens: Tensor, page_table: Tensor | None) -> None:
    """`kv_lens` already counts the new keys."""
    if is_direct(k_cache, v_cache, k, v):
        _compute(k_cache, v_cache, k, v, kv_lens, page_table)
        torch.autograd.graph.increment_version((k_cache, v_cache))
    else:
        _operator(k_cache, v_cache, k, v, kv_lens, page_table)
