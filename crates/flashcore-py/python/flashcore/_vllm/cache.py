"""vLLM's cache as the kernels take it. Nothing here waits for the device, or needs vLLM."""

import torch
from torch import Tensor

from .._kv_cache import Update, append

# The caches that vLLM keeps as bytes, by their names in `--kv-cache-dtype`.
EIGHT_BIT_TYPES = {"fp8": torch.float8_e4m3fn, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}
_ALIASES = "page_table=slot_mapping kv_lens=slot_mapping"


def in_own_type(cache: Tensor, type_name: str) -> Tensor:
    return cache.view(EIGHT_BIT_TYPES[type_name]) if type_name in EIGHT_BIT_TYPES else cache


def write_slots(
    cache: Tensor, k: Tensor, v: Tensor, slot_mapping: Tensor, k_scale: Tensor | None, v_scale: Tensor | None
) -> None:
    """Writes each token's `k`, and its `v` behind that, to a row of `cache`: `[pages, page size, heads, columns]`.

    To the kernel each token is a sequence with one page. A graph's padding has the slot -1, which becomes a page of -1
    and a length of 0: a sequence that is not in use.
    """
    count = min(slot_mapping.numel(), k.shape[0])
    if count == 0 or cache.numel() == 0:
        return
    slots = slot_mapping.flatten()[:count]
    if slots.dtype == torch.int64:
        # The low halves, which a conversion would take a launch to copy.
        slots = slots.contiguous().view(torch.int32)[::2]
    page_size = cache.shape[1]
    if cache.stride(0) == page_size * cache.stride(1):
        # Pages that follow one another can be pages of one row, which spares a launch.
        cache = cache.flatten(0, 1).unsqueeze(1)
        pages, lengths = slots, (slots + 1).clamp_(max=1)
    else:
        pages, lengths = slots // page_size, slots.fmod(page_size).add_(1)
    k_cache, v_cache = cache.split([k.shape[-1], v.shape[-1]], dim=-1)
    new = (k[:count, None], v[:count, None])
    append(
        Update(k_cache, v_cache, *new, lengths, pages[:, None], aliases=_ALIASES, k_scale=k_scale, v_scale=v_scale)
    )
