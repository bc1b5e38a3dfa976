"""All that an attention call is made of."""

from typing import NamedTuple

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


OPTIONAL_TENSORS = tuple(name for name, kind in Call.__annotations__.items() if kind == Tensor | None)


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
