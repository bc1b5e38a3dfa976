"""Rules that were recorded before. A plain function is called again only when something that it reads has changed."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.overrides import TorchFunctionMode

from .reads import METADATA, describe
from .symbol import Row, Rule, Symbol, record
from .trace import TABLE_TYPES
from .translate import table_type

_MOST_KNOWN = 256


class _Known(NamedTuple):
    """It holds no tensor."""

    text: str
    # Of each captured tensor, among those of the description.
    places: list[int]
    scalars: list[float]
    # Whether the kernels read those tensors as they are.
    are_ready: bool


# None stands for rules that compute with a tensor outside the kernels, and so are recorded in every call.
_KNOWN: dict[tuple[Any, ...], _Known | None] = {}


def traced(
    device: torch.device, score_mod: Rule | None, mask_mod: Rule | None, is_mask_needed: bool = False
) -> tuple[str, list[Tensor], list[float]]:
    """The text of the rules, which is empty if they change nothing, and their tables and scalars."""
    arguments = (device, score_mod, mask_mod, is_mask_needed)
    key, tensors = (None, []) if is_compiling() else _description(*arguments)
    known = None if key is None else _KNOWN.get(key)
    if known is not None:
        tables = [tensors[place] for place in known.places]
        return known.text, tables if known.are_ready else _as_tables(tables, device), known.scalars
    if key is None or key in _KNOWN:
        text, captured, scalars = record(*arguments)
        return text, _as_tables(captured, device), scalars

    with _Watcher() as watcher:
        text, captured, scalars = record(*arguments)
    tables = _as_tables(captured, device)
    places = [place for tensor in captured for place, other in enumerate(tensors) if other is tensor]
    if not watcher.saw_tensors and len(places) == len(captured) and _description(*arguments)[0] == key:
        known = _Known(text, places, scalars, all(a is b for a, b in zip(tables, captured, strict=True)))
    if len(_KNOWN) >= _MOST_KNOWN:
        _KNOWN.clear()
    _KNOWN[key] = known
    return text, tables, scalars


def _description(
    device: torch.device, score_mod: Rule | None, mask_mod: Rule | None, is_mask_needed: bool
) -> tuple[tuple[Any, ...] | None, list[Tensor]]:
    items: list[Any] = [device, is_mask_needed, torch.get_default_dtype()]
    tensors: list[Tensor] = []
    is_plain = describe(score_mod, items, tensors) and describe(mask_mod, items, tensors)
    return tuple(items) if is_plain else None, tensors


def _as_tables(tensors: list[Tensor], device: torch.device) -> list[Tensor]:
    tables = []
    for tensor in tensors:
        if tensor.dtype not in TABLE_TYPES:
            tensor = tensor.to(table_type(tensor.dtype))
        # As in PyTorch, a tensor with no axes may lie on the CPU. Only a copy to a GPU can go without a wait.
        if tensor.dim() == 0 and tensor.device != device:
            tensor = tensor.to(device, non_blocking=device.type == "cuda")
        tables.append(tensor)
    return tables


class _Watcher(TorchFunctionMode):
    """Sees whether a rule does more with a tensor than to capture it, as `table.exp()[h]` and `int(offset)` do."""

    saw_tensors = False

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        result = function(*arguments, **(options or {}))
        # An attribute comes as its descriptor's `__get__`.
        named = getattr(function, "__self__", function) if function.__name__ == "__get__" else function
        if not isinstance(result, (Symbol, Row)) and getattr(named, "__name__", None) not in METADATA:
            self.saw_tensors = True
        return result
