"""Puts a user's functions and block mask into a call."""

from typing import Any

import torch

from .._call import Call, is_batched
from .blocks import tables_of
from .recall import traced
from .symbol import Rule

# The block of PyTorch's mask that hides nothing, whatever the lengths.
_UNBOUNDED_BLOCK = 1 << 30


def with_rules(call: Call, score_mod: Rule | None, mask_mod: Rule | None, block_mask: Any) -> Call:
    """`block_mask` is PyTorch's `BlockMask`, which has a mask function of its own, or None."""
    lengths = None
    if is_batched(call) and call.q.dim() == call.k.dim() == 4:
        axis = 2 if call.heads_first else 1
        lengths = (call.q.shape[axis], call.k.shape[axis])
    fields = rule_fields(call.q.device, lengths, score_mod, mask_mod, block_mask)
    inputs = {**call.inputs, **fields.pop("inputs", {})}
    return call._replace(inputs=inputs, **fields)


def rule_fields(
    device: torch.device,
    lengths: tuple[int, int] | None,
    score_mod: Rule | None,
    mask_mod: Rule | None,
    block_mask: Any,
) -> dict[str, Any]:
    """The fields that `with_rules` sets. `lengths` is the queries and keys of a call that is not packed or paged."""
    fields: dict[str, Any] = {}
    if block_mask is not None:
        if not hasattr(block_mask, "kv_num_blocks"):
            raise TypeError(f"block_mask: expected a BlockMask, got {type(block_mask).__name__}")
        if mask_mod is not None:
            raise ValueError("mask_mod: expected None beside a BlockMask, which has its own")
        mask_mod = block_mask.mask_mod
        fields = _block_fields(block_mask, lengths)
    text, tables, scalars = traced(device, score_mod, mask_mod)
    if text:
        fields["rules"] = text
        fields["rule_scalars"] = scalars or None
        fields["captures"] = tuple(tables)
    return fields


def _block_fields(block_mask: Any, lengths: tuple[int, int] | None) -> dict[str, Any]:
    rows, columns = block_mask.BLOCK_SIZE
    if rows == columns == _UNBOUNDED_BLOCK:
        return {}
    queries, keys = block_mask.seq_lengths
    if lengths is not None and (queries != lengths[0] or keys != lengths[1]):
        raise ValueError(f"block_mask: expected one for lengths {lengths}, got {(queries, keys)}")
    is_open, is_full = tables_of(block_mask)
    return {
        "inputs": {"block_mask": is_open, "full_blocks": is_full},
        "block_size": [rows, columns],
        "block_mask_lengths": [queries, keys],
    }
