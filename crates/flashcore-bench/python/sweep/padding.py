"""The cells of `bert_padding`. Their peers are the same steps by PyTorch's indexing, as a model would write them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from cells import Draw, Family, Race, int32, on_same_inputs
from flashcore import bert_padding
from torch import Tensor


def draw_batch(draw: Draw) -> tuple[Tensor, Tensor, Tensor]:
    """Padded tokens, their mask, and the places of those that it marks."""
    width = draw.size("width", (8, 64), range(30, 800), (768, 2048))
    longest = draw.size("s", range(2, 33), range(17, 300), (128, 512))
    batch = draw.count("b", longest * width, odd=1e6, large=6e6)
    mask = torch.arange(longest) < int32(draw.lengths(batch, longest))[:, None]
    return draw.normal(batch, longest, width), mask, mask.flatten().nonzero().flatten()


def gathers(places: Tensor) -> dict[str, Callable[..., Any]]:
    return {
        "indexing": lambda rows: rows[places],
        "gather": lambda rows: rows.gather(0, places[:, None].expand(-1, rows.shape[1])),
    }


def index(function: Callable[..., Any], draw: Draw) -> Race:
    padded, _, places = draw_batch(draw)
    return on_same_inputs([padded.flatten(0, 1)], lambda rows: function(rows, places), gathers(places))


def put(is_batched: bool, draw: Draw) -> Race:
    padded, mask, places = draw_batch(draw)

    def stock(rows: Tensor) -> Tensor:
        out = rows.new_zeros(mask.numel(), rows.shape[1])
        out[places] = rows
        return out.view(padded.shape) if is_batched else out

    def ours(rows: Tensor) -> Tensor:
        if is_batched:
            return bert_padding.pad_input(rows, places, *mask.shape)
        return bert_padding.index_put_first_axis(rows, places, mask.numel())

    return on_same_inputs([padded[mask]], ours, {"indexing": stock})


def unpad(is_concatenated: bool, draw: Draw) -> Race:
    padded, mask, _ = draw_batch(draw)
    listed = torch.nn.functional.pad(mask.sum(1, keepdim=True), (0, mask.shape[1] - 1))

    def stock(padded: Tensor) -> tuple[Any, ...]:
        if is_concatenated:
            kept = torch.arange(mask.shape[1]) < listed.sum(1, keepdim=True)
            lengths = listed[listed != 0]
        else:
            kept, lengths = mask, mask.sum(1, dtype=torch.int32)
        places = kept.flatten().nonzero().flatten()
        offsets = torch.nn.functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
        return padded.flatten(0, 1).index_select(0, places), places, offsets, int(lengths.max())

    def ours(padded: Tensor) -> Any:
        if is_concatenated:
            return bert_padding.unpad_input_for_concatenated_sequences(padded, listed)
        return bert_padding.unpad_input(padded, mask)

    return on_same_inputs([padded], ours, {"index_select": stock})


MAKERS = {
    "index_first_axis": partial(index, bert_padding.index_first_axis),
    "index_first_axis_residual": partial(index, bert_padding.index_first_axis_residual),
    "index_put_first_axis": partial(put, False),
    "pad_input": partial(put, True),
    "unpad_input": partial(unpad, False),
    "unpad_input_for_concatenated_sequences": partial(unpad, True),
}
# They only move rows, so one type tells all.
FAMILIES = [Family(name, make, [f"bert_padding.{name}"], types=["bf16"]) for name, make in MAKERS.items()]
