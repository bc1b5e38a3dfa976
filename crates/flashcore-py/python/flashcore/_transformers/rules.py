"""Recognises the mask functions that Transformers composes for causality, windows and packed documents."""

from typing import Any, NamedTuple

from torch import Tensor
from transformers import masking_utils


class Rule(NamedTuple):
    """A window around each query, as in a `Call`."""

    before: int = -1
    after: int = -1
    # `[batch, tokens]`: a number for each document, within which positions count up by one.
    document_ids: Tensor | None = None


def _code_of(function: Any) -> Any:
    return function.__code__


# All functions that one of Transformers' factories returns share their code, and differ in what they captured.
_AND = _code_of(masking_utils.and_masks())
_WINDOW_BEFORE = _code_of(masking_utils.sliding_window_overlay(1))
_WINDOW_AROUND = _code_of(masking_utils.sliding_window_bidirectional_overlay(1))
_SAME_DOCUMENT = _code_of(masking_utils.packed_sequence_mask_function(None))
_BY_POSITION = None
if hasattr(masking_utils, "remap_positions_for_packed_sequence"):
    _BY_POSITION = _code_of(masking_utils.remap_positions_for_packed_sequence(None, None))


def recognise(function: Any, in_document: bool = False) -> Rule | None:
    """None unless the rule is certain."""
    if function is masking_utils.causal_mask_function:
        return Rule(after=0)
    if function is masking_utils.bidirectional_mask_function:
        return Rule()
    code = getattr(function, "__code__", None)
    if code is _AND:
        return _intersection(_captured(function, "mask_functions"), in_document)
    if code is _WINDOW_BEFORE or code is _WINDOW_AROUND:
        size = _captured(function, "sliding_window")
        if not isinstance(size, int) or size < 1:
            return None
        return Rule(before=size - 1) if code is _WINDOW_BEFORE else Rule(before=size, after=size)
    if code is _SAME_DOCUMENT:
        return Rule(document_ids=_captured(function, "packed_sequence_mask"))
    # Within a document, positions and places differ by a constant, which no window can tell.
    if code is not None and code is _BY_POSITION and in_document:
        return recognise(_captured(function, "mask_function"), in_document)
    return None


def _captured(function: Any, name: str) -> Any:
    return function.__closure__[function.__code__.co_freevars.index(name)].cell_contents


def _intersection(functions: Any, in_document: bool) -> Rule | None:
    in_document = in_document or any(getattr(part, "__code__", None) is _SAME_DOCUMENT for part in functions)
    whole = Rule()
    for function in functions:
        part = recognise(function, in_document)
        if part is None or (part.document_ids is not None and whole.document_ids is not None):
            return None
        whole = Rule(
            _narrower(whole.before, part.before),
            _narrower(whole.after, part.after),
            whole.document_ids if part.document_ids is None else part.document_ids,
        )
    return whole


def _narrower(first: int, second: int) -> int:
    return max(first, second) if first < 0 or second < 0 else min(first, second)
