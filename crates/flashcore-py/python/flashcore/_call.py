"""All that an attention call is made of."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor


class Call(NamedTuple):
    """The arguments of the operator `flashcore::attention`, which `call.rs` reads in this order.

    Exported programs name the operator, so a new field goes last and has a default. `docs/attention.md` has the shapes.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    heads_first: bool = False
    bottom_right: bool = True
    scale: float | None = None
    # The keys that a query sees on each side of its own place. -1 is unbounded, and an `after` of 0 is causal.
    before: int = -1
    after: int = -1
    mask: Tensor | None = None
    softcap: float = 0.0
    alibi_slopes: Tensor | None = None
    sinks: Tensor | None = None
    kv_lens: Tensor | None = None
    cu_seqlens_q: Tensor | None = None
    cu_seqlens_k: Tensor | None = None
    page_table: Tensor | None = None
    # What errors call these fields: see `respelled`.
    spelling: str = ""
    dropout: float = 0.0
    q_lens: Tensor | None = None
    kv_starts: Tensor | None = None
    block_rows: int = 1
    block_columns: int = 1
    block_mask: Tensor | None = None
    batch_invariant: bool = False
    # Inductor passes fields by name, beside a `kernel` of its own.
    kernel_name: str | None = None
    # Two int32, drawn for each call that has dropout.
    dropout_seed: Tensor | None = None
    q_scale: Tensor | None = None
    k_scale: Tensor | None = None
    v_scale: Tensor | None = None
    key_indices: Tensor | None = None
    draft_mask: Tensor | None = None
    share_prefixes: bool = False
    full_blocks: Tensor | None = None
    # The text of a `Trace`, and what that captures.
    rules: str = ""
    rule_scalars: list[float] | None = None
    table_0: Tensor | None = None
    table_1: Tensor | None = None
    table_2: Tensor | None = None
    table_3: Tensor | None = None
    table_4: Tensor | None = None
    table_5: Tensor | None = None
    table_6: Tensor | None = None
    table_7: Tensor | None = None
    # The queries and keys of the `BlockMask` that `block_mask` was read from.
    block_mask_lengths: list[int] | None = None


OPTIONAL_TENSORS = tuple(name for name, kind in Call.__annotations__.items() if kind == Tensor | None)
TABLES = tuple(name for name in Call._fields if name.startswith("table_"))
TENSORS = ("q", "k", "v", *OPTIONAL_TENSORS)
_TENSOR_PLACES = tuple(Call._fields.index(name) for name in TENSORS)

# Each sees every call just before it runs, also from a compiled graph, and may change it. `_modes.py` fills this.
hooks: list[Callable[[Call], Call]] = []


def schema_after(first: dict[str, Any], result: Any) -> inspect.Signature:
    """The signature, from which PyTorch infers an operator's schema, of these typed arguments and then a call's."""
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    leading = [inspect.Parameter(name, kind, annotation=annotation) for name, annotation in first.items()]
    return inspect.Signature([*leading, *inspect.signature(Call).parameters.values()], return_annotation=result)


def tensor_places(call: Call) -> list[int]:
    """The indices of the tensors that it has."""
    return [place for place in _TENSOR_PLACES if call[place] is not None]


def has_rows_first(call: Call) -> bool:
    """Whether the axes of the kernels' `lse` are swapped from those of Python's."""
    return call.q.dim() > 2 and (call.cu_seqlens_q is not None or not call.heads_first)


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
