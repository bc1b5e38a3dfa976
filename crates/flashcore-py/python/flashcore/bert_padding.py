"""The functions of `flash_attn.bert_padding`: between a padded batch and a packed one. All have gradients."""

import torch
from torch import Tensor

__all__ = [
    "index_first_axis",
    "index_first_axis_residual",
    "index_put_first_axis",
    "pad_input",
    "unpad_input",
    "unpad_input_for_concatenated_sequences",
]


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    """The rows of `input` at `indices`."""
    return input.index_select(0, indices)


def index_first_axis_residual(input: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """The rows of `input` at `indices`, and all of `input`."""
    return index_first_axis(input, indices), input


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """`first_axis_dim` rows of zeros, with `values` at `indices`."""
    return values.new_zeros((first_axis_dim, *values.shape[1:])).index_copy_(0, indices.long(), values)


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Undoes `unpad_input`: `[batch, seqlen, ...]`, with zeros for the padding."""
    return index_put_first_axis(hidden_states, indices, batch * seqlen).unflatten(0, (batch, seqlen))


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Packs the tokens of `[batch, sequence, ...]` that either mask marks. On a GPU it waits for the device.

    It returns them, their indices in the flattened batch, `cu_seqlens`, the longest length, and `seqused`, which counts
    the tokens of `attention_mask` alone.
    """
    used = _tokens("attention_mask", attention_mask, hidden_states).bool()
    counts = used.sum(1, dtype=torch.int32)
    if unused_mask is None:
        return *_pack(hidden_states, used, counts), counts
    kept = used | _tokens("unused_mask", unused_mask, hidden_states).bool()
    return *_pack(hidden_states, kept, kept.sum(1)), counts


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """The first four results of `unpad_input`, for rows that hold several sequences, one after the other.

    A row of `attention_mask_in_length` lists the lengths of its sequences, and is filled up with zeros.
    """
    lengths = _tokens("attention_mask_in_length", attention_mask_in_length, hidden_states)
    kept = torch.arange(lengths.shape[1], device=lengths.device) < lengths.sum(1, keepdim=True)
    return _pack(hidden_states, kept, lengths[lengths != 0])


def _tokens(name: str, mask: Tensor, hidden_states: Tensor) -> Tensor:
    if mask.shape != hidden_states.shape[:2]:
        raise ValueError(f"{name}: expected shape {list(hidden_states.shape[:2])}, got {list(mask.shape)}")
    return mask


def _pack(hidden_states: Tensor, kept: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    indices = kept.flatten().nonzero().flatten()
    lengths = torch.cat([lengths.new_zeros(1), lengths])
    offsets = lengths.cumsum(0, dtype=torch.int32)
    return index_first_axis(hidden_states.flatten(0, 1), indices), indices, offsets, int(lengths.max())
