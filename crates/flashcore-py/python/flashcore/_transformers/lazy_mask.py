"""Eager attention's mask, written out only if a model reads it."""

from typing import Any

import torch
from torch import Tensor

from .._call import Call, flatten, unflatten
from .._private import new_wrapper
from .name import ALIASES
from .structure import Structure

_ATTENTION = torch.ops.flashcore.attention.default
_TENSORS = ("hidden", "kv_starts", "kv_lens", "visible", "documents", "written")


class LazyMask(Tensor):
    """0 where a query sees a key, and the type's lowest value elsewhere.

    It has no memory, so a model that slices, joins or changes it must pass `__torch_dispatch__`, and gets the written
    mask. From then on attention uses that too, since the model may have written to it.
    """

    # The value for a hidden key. It gives the mask its type and device, and tracers a tensor to replace.
    hidden: Tensor
    band: tuple[int, int, bool]
    kv_starts: Tensor | None
    kv_lens: Tensor | None
    visible: Tensor | None
    documents: Tensor | None
    written: Tensor | None
    # For a tracer's stand-in for a graph's input, whose tensors must stay the same while it is traced.
    traced_names: list[str] | None

    @staticmethod
    def __new__(cls: Any, shape: Any, hidden: Tensor, *structure: Any) -> "LazyMask":
        assert new_wrapper is not None
        return new_wrapper(cls, shape, dtype=hidden.dtype, device=hidden.device)

    def __init__(self, shape: Any, hidden: Tensor, *structure: Any) -> None:
        # `torch.compile` needs each tensor to be an attribute.
        self.hidden = hidden
        self.band = structure[:3]
        self.kv_starts, self.kv_lens, self.visible, self.documents = structure[3:]
        self.written = None
        self.traced_names = None

    @property
    def structure(self) -> Structure:
        return Structure(*self.band, self.kv_starts, self.kv_lens, self.visible, self.documents)

    def describes(self, call: Call) -> bool:
        """Whether its structure can stand in for it. A mask may also broadcast, or be meant for other tensors."""
        batch, queries = call.q.shape[:2]
        return self.written is None and self.shape == (batch, 1, queries, call.k.shape[1])

    def write(self) -> Tensor:
        if self.written is None:
            self.written = torch.where(self.structure.dense(self.shape, self.device), 0, self.hidden).contiguous()
        return self.written

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:  # type: ignore[override]
        if operator is _ATTENTION:
            # In a compiled graph the layer cannot tell whether the mask was changed. If it arrives here, it was not.
            call = unflatten(*arguments)
            mask = call.mask
            if isinstance(mask, cls) and call.aliases == ALIASES and mask.documents is None and mask.describes(call):
                return operator(*flatten(mask.structure.restrict(call._replace(mask=None))))
        options = {name: _written(value) for name, value in (options or {}).items()}
        return operator(*_written(arguments), **options)

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        names = self.traced_names
        if names is None or type(self.written) is Tensor:
            names = [name for name in _TENSORS if getattr(self, name) is not None]
        return names, self.band

    @staticmethod
    def __tensor_unflatten__(tensors: dict[str, Tensor], band: Any, shape: Any, strides: Any) -> "LazyMask":
        _, *tables, written = [tensors.get(name) for name in _TENSORS]
        mask = LazyMask(shape, tensors["hidden"], *band, *tables)
        mask.written = written
        mask.traced_names = list(tensors)
        return mask

    # These read memory without an operator.

    def numpy(self, *, force: bool = False) -> Any:
        return self.write().numpy(force=force)

    def tolist(self) -> Any:
        return self.write().tolist()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LazyMask(shape={list(self.shape)}, dtype={self.dtype}, device={self.device})"


def _written(value: Any) -> Any:
    """An operator's argument, with no lazy mask left in it."""
    if isinstance(value, LazyMask):
        return value.write()
    if isinstance(value, (list, tuple)):
        return [_written(item) for item in value]
    return value
