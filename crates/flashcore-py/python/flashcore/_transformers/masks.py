"""Makes a forward pass's masks, which all its layers share. Only packed documents make it wait for a GPU."""

from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from .._private import new_wrapper
from .lazy_mask import LazyMask
from .rules import Rule, recognise
from .structure import Structure

# A padded row that sees no key gives zeros here, and the mean of all values with eager's mask. No valid token can tell,
# except in these models, whose recurrent layers carry padded rows on.
_READ_PADDED_ROWS = ("recurrent_gemma",)


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Any = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    **options: Any,
) -> Tensor | None:
    """The mask of `masking_utils.eager_mask`. The offsets are the places of the first query and key in the sequence."""
    arguments = (batch_size, q_length, kv_length, q_offset, kv_offset, mask_function, attention_mask)
    is_usual = attention_mask is None or (attention_mask.dim() == 2 and attention_mask.dtype == torch.bool)
    if not is_usual or 0 in (batch_size, q_length, kv_length) or not _can_be_lazy():
        return masking_utils.eager_mask(*arguments, dtype=dtype, device=device, **options)

    valid = _valid_keys(attention_mask, batch_size, kv_length, kv_offset)
    if valid is not None and getattr(options.get("config"), "model_type", None) in _READ_PADDED_ROWS:
        return masking_utils.eager_mask(*arguments, dtype=dtype, device=device, **options)
    local_size = options.get("local_size")
    if options.get("allow_is_bidirectional_skip") and valid is None and (local_size is None or kv_length < local_size):
        return None

    shape = (batch_size, 1, q_length, kv_length)
    device = torch.device(device)
    structure = None
    rule = recognise(mask_function)
    if rule is not None:
        structure = _structure(rule, valid, q_offset - kv_offset, shape, device)
    if structure is None:
        options |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        structure = Structure(visible=masking_utils.sdpa_mask(*arguments, device=device, **options))
    hidden = torch.full((), torch.finfo(dtype).min, dtype=dtype, device=device)
    return LazyMask(shape, hidden, *structure)


def _can_be_lazy() -> bool:
    """An exported program is made of plain tensors."""
    return new_wrapper is not None and not torch.compiler.is_exporting() and not torch.jit.is_tracing()  # type: ignore[attr-defined]


def _is_free_to_read(tensor: Tensor) -> bool:
    return tensor.device.type == "cpu" and not is_tracing(tensor)


def _valid_keys(padding: Tensor | None, batch: int, key_count: int, first_key: int) -> Tensor | None:
    """bool, `[batch, keys]`, or None if all are known to be valid. It is a copy, since the caller's mask may change."""
    if padding is None:
        return None
    padding = masking_utils.prepare_padding_mask(padding, key_count, first_key)
    assert padding is not None
    valid = padding[:batch].index_select(1, torch.arange(key_count, device=padding.device) + first_key)
    if _is_free_to_read(valid) and valid.all():
        return None
    return valid


def _structure(
    rule: Rule, valid: Tensor | None, shift: int | Tensor, shape: tuple[int, ...], device: torch.device
) -> Structure | None:
    """The first query stands at key `shift`, which a static cache keeps on the device. None if no alignment fits."""
    batch, _, query_count, key_count = shape
    starts_together = not isinstance(shift, Tensor) and shift == 0
    if rule.document_ids is not None:
        if valid is not None or not starts_together or query_count != key_count or is_tracing(rule.document_ids):
            return None
        return Structure(rule.before, rule.after, documents=_document_starts(rule.document_ids[:batch, :key_count]))

    if starts_together or (rule.before < 0 and rule.after < 0):
        return _with_padding(Structure(rule.before, rule.after), valid)
    structure = Structure(rule.before, rule.after, bottom_right=True)
    end = shift + query_count
    if not isinstance(end, Tensor) and end == key_count:
        return _with_padding(structure, valid)
    # The cache has room past the last query. If that is hidden anyway, the keys may as well end there.
    if rule.after != 0 or (not isinstance(end, Tensor) and not 0 <= end <= key_count):
        return None
    kv_lens = (torch.zeros(batch, dtype=torch.int32, device=device) + end).int()
    return _with_padding(structure._replace(kv_lens=kv_lens), valid)


def _with_padding(structure: Structure, valid: Tensor | None) -> Structure:
    """Padding before and after the valid keys becomes lengths. A row of bools stays for any that may lie between."""
    if valid is None:
        return structure
    key_count = valid.shape[1]
    keys = torch.arange(key_count, dtype=torch.int32, device=valid.device)
    kv_lens = structure.kv_lens
    # With the other alignment, a shorter length would move the queries.
    if not structure.bottom_right:
        kv_lens = torch.where(valid, keys + 1, 0).amax(1)
    ends = key_count if kv_lens is None else kv_lens.unsqueeze(1)
    starts = torch.where(valid, keys, key_count).amin(1, keepdim=True).clamp(max=ends)
    structure = structure._replace(kv_starts=starts.view(-1), kv_lens=kv_lens)
    if _is_free_to_read(valid) and (valid | (keys < starts) | (keys >= ends)).all():
        return structure
    return structure._replace(visible=valid.view(-1, 1, 1, key_count))


def _document_starts(document_ids: Tensor) -> Tensor:
    """Their number depends on the values, so this waits for a GPU, as Transformers has just done to find them."""
    is_first = document_ids.diff(prepend=document_ids[:, :1] - 1) != 0
    starts = is_first.flatten().nonzero().flatten()
    return torch.nn.functional.pad(starts, (0, 1), value=document_ids.numel()).int()
