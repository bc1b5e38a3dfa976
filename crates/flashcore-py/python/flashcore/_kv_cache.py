"""The operator that writes new keys and values into a cache."""

import torch
from torch import Tensor, get_num_threads

from . import _native
from ._routing import is_direct
from ._spelling import respelled

# An update's own names, which follow those of the attention call.
_SPELLING = " q=k new_k=k new_v=v k=k_cache v=v_cache cu_seqlens_q=cu_seqlens_k_new"
# A GPU finds a fault long after the call that knew its caller's names.
_LATE_SPELLING = (
    "kv_lens=kv_lens/cache_seqlens/seqused_k page_table=page_table/block_table/cache_batch_idx "
    "kv_starts=kv_starts/cache_leftpad q_lens=q_lens/seqused_q"
)


def _compute(
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor,
    v: Tensor,
    kv_lens: Tensor,
    page_table: Tensor | None,
    cu_seqlens_new: Tensor | None = None,
    spelling: str = "",
) -> None:
    try:
        _native.append(get_num_threads(), k_cache, v_cache, k, v, kv_lens, page_table, cu_seqlens_new)
    except (TypeError, ValueError) as error:
        raise respelled(error, spelling + _SPELLING) from error.__cause__


_operator = torch.library.custom_op("flashcore::append", _compute, mutates_args=("k_cache", "v_cache"))


def append(
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor,
    v: Tensor,
    kv_lens: Tensor,
    page_table: Tensor | None,
    cu_seqlens_new: Tensor | None,
    spelling: str,
) -> None:
    """`kv_lens` already counts the new keys. `cu_seqlens_new` says where each sequence starts in packed `k` and `v`."""
    arguments = (k_cache, v_cache, k, v, kv_lens, page_table, cu_seqlens_new, spelling)
    if is_direct(k_cache, v_cache, k, v):
        _compute(*arguments)
        torch.autograd.graph.increment_version((k_cache, v_cache))
    else:
        _operator(*arguments)


def check_lengths() -> None:
    """Waits for the GPU, and raises ValueError for a length or page out of range that this thread's calls found there.

    That sequence's output was zeros. On the CPU the call itself raises the error.
    """
    try:
        _native.check_lengths()
    except ValueError as error:
        raise respelled(error, _LATE_SPELLING) from None
