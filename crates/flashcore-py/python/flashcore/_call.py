"""All that an attention call is made of, and the flat form in which operators and autograd take it."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from . import _native

_INPUTS = _native.attention_inputs()
# Each optional input's axes, as `Input::axes` in Rust gives them: "bhqk" is [batch, heads, queries, keys].
INPUT_AXES = {name: axes for name, axes, _ in _INPUTS}
# What `flatten` calls each tensor that rules capture.
CAPTURE = "capture"
DIFFERENTIABLE = ("q", "k", "v", CAPTURE, *[name for name, _, has_gradient in _INPUTS if has_gradient])

_NO_INPUTS: dict[str, Tensor | None] = {}


class Call(NamedTuple):
    """The arguments of attention, which `call.rs` reads in this order. `docs/attention.md` has the shapes."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None = None
    # The other optional tensors, by their names in `INPUT_AXES`. Calls may share one dict, so it is never changed.
    inputs: dict[str, Tensor | None] = _NO_INPUTS
    # The tensors that `rules` reads.
    captures: tuple[Tensor, ...] = ()

    heads_first: bool = False
    # With None, a call is refused if the alignment would matter.
    bottom_right: bool | None = True
    scale: float | None = None
    # The keys that a query sees on each side of its own place. -1 is unbounded, and an `after` of 0 is causal.
    before: int = -1
    after: int = -1
    softcap: float = 0.0
    dropout: float = 0.0
    batch_invariant: bool = False
    share_prefixes: bool = False
    # Inductor passes arguments by name, beside a `kernel` of its own.
    kernel_name: str | None = None
    # The queries and keys in a block of the block mask, and in the whole `BlockMask` that it was read from.
    block_size: list[int] | None = None
    block_mask_lengths: list[int] | None = None
    # The text of a `Trace`, and the numbers that it captures.
    rules: str = ""
    rule_scalars: list[float] | None = None
    # The caller's names for its arguments: see `_errors.py`.
    aliases: str = ""

    def get(self, name: str) -> Tensor | None:
        return self.inputs.get(name)

    def has(self, name: str) -> bool:
        return self.inputs.get(name) is not None

    def with_inputs(self, **inputs: Tensor | None) -> "Call":
        return self._replace(inputs={**self.inputs, **inputs})


_FIRST_OPTION = Call._fields.index("heads_first")

# Each sees every call just before it runs, also from a compiled graph, and may change it. `_modes.py` fills this.
hooks: list[Callable[[Call], Call]] = []


def flatten(call: Call) -> tuple[Any, ...]:
    """The operator's arguments: a list of all the call's tensors, their names in one string, and its options."""
    tensors = [call.q, call.k, call.v]
    names = "q k v"
    if call.mask is not None:
        tensors.append(call.mask)
        names += " mask"
    for name, tensor in call.inputs.items():
        if tensor is not None:
            tensors.append(tensor)
            names += " " + name
    for tensor in call.captures:
        tensors.append(tensor)
        names += " " + CAPTURE
    return tensors, names, *call[_FIRST_OPTION:]


def unflatten(tensors: Sequence[Any], names: str, *options: Any) -> Call:
    if len(tensors) == 3:
        return Call(*tensors, None, _NO_INPUTS, (), *options)  # type: ignore[call-arg]
    inputs = dict(zip(names.split()[3:], tensors[3:], strict=True))
    inputs.pop(CAPTURE, None)
    captures = tuple(tensors[len(tensors) - names.count(CAPTURE) :])
    return Call(tensors[0], tensors[1], tensors[2], inputs.pop("mask", None), inputs, captures, *options)


def schema_after(first: dict[str, Any], result: Any) -> inspect.Signature:
    """The signature, from which PyTorch infers an operator's schema, of these typed arguments and then a flat call."""
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    annotations = {**first, "tensors": list[Tensor], "names": str}
    leading = [inspect.Parameter(name, kind, annotation=annotation) for name, annotation in annotations.items()]
    options = list(inspect.signature(Call).parameters.values())[_FIRST_OPTION:]
    return inspect.Signature([*leading, *options], return_annotation=result)


def is_batched(call: Call) -> bool:
    """Whether neither queries nor keys are packed or paged."""
    return not (call.has("cu_seqlens_q") or call.has("cu_seqlens_k") or call.has("page_table"))


def has_rows_first(call: Call) -> bool:
    """Whether the axes of the kernels' `lse` are swapped from those of Python's."""
    return call.q.dim() > 2 and (not call.heads_first or call.has("cu_seqlens_q"))


def window_sides(name: str, window: tuple[int, int], causal: bool) -> tuple[int, int]:
    """A call's `before` and `after`."""
    try:
        before, after = window
        is_valid = before >= -1 and after >= -1
    except (TypeError, ValueError):
        is_valid = False
    if not is_valid:
        raise ValueError(f"{name}: expected (left, right), each -1 or more, got {window}")
    return before, 0 if causal else after
