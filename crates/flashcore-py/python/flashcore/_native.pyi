from collections.abc import Callable, Sequence
from typing import final

from torch import Tensor

from ._call import Call
from ._kv_cache import Update

__all__ = [
    "MAX_CAPTURES",
    "VERSION",
    "Groups",
    "Pattern",
    "append",
    "attention",
    "attention_backward",
    "attention_inputs",
    "check_lengths",
    "classify",
    "copy_pages",
    "delta_rule",
    "delta_rule_backward",
    "download",
    "explain",
    "explain_delta_rule",
    "flag_repeats",
    "forget_threads",
    "grouped",
    "keep_in_graph",
    "largest_blocks",
    "merge",
    "merge_backward",
    "multiply_entries",
    "multiply_entry_pair",
    "permute",
    "read_block_lists",
    "sample_entries",
    "tune",
    "unpermute",
    "unpermute_backward",
    "use_pytorchs_threads",
    "warm_up",
]

MAX_CAPTURES: int
VERSION: str

def attention_inputs() -> list[tuple[str, str, bool]]: ...
def attention(threads: int, call: Call, out: Tensor, lse: Tensor | None, /) -> None: ...
def explain(threads: int, call: Call, /) -> str: ...
def warm_up(threads: int, call: Call, /) -> None: ...
def tune(threads: int, call: Call, seconds: float, /) -> None: ...
def attention_backward(
    threads: int,
    call: Call,
    results: tuple[Tensor, Tensor, Tensor, Tensor | None],
    gradients: list[Tensor],
    further: list[tuple[str | int, Tensor]],
    /,
) -> None: ...
def append(threads: int, update: Update, new_lens: Tensor | None = None, /) -> bool: ...
def classify(
    threads: int,
    like: Tensor,
    traced: tuple[str, list[Tensor], list[float]],
    scores: list[int],
    block: list[int],
    allocate: Callable[[list[int]], Tensor],
    /,
) -> list[Tensor]: ...
def read_block_lists(
    threads: int,
    open: Tensor,
    full: Tensor,
    counts: Tensor,
    indices: Tensor,
    full_counts: Tensor | None,
    full_indices: Tensor | None,
    /,
) -> None: ...
def copy_pages(threads: int, cache: Tensor, pairs: Tensor, /) -> None: ...
def merge(threads: int, out: Tensor, lse: Tensor, parts: Sequence[Tensor], /) -> None: ...
def merge_backward(
    threads: int, gradients: Sequence[Tensor], d_out: Tensor, d_lse: Tensor, parts: Sequence[Tensor], /
) -> None: ...
def largest_blocks(threads: int, weight: Tensor, block: tuple[int, int], count: int, /) -> bytearray: ...
def grouped(
    threads: int,
    out: Tensor,
    a: Tensor,
    b: Tensor,
    offsets: Tensor,
    bias: Tensor | None,
    gather: Tensor | None,
    activation: str,
    gated: bool,
    scaling: tuple[Tensor, Tensor | None, list[int], bool] | None = None,
    /,
) -> None: ...
def permute(threads: int, choices: Tensor, offsets: Tensor, gather: Tensor, places: Tensor, /) -> None: ...
def unpermute_backward(
    threads: int,
    d_results: Tensor,
    d_weights: Tensor,
    results: Tensor,
    places: Tensor,
    weights: Tensor,
    d_out: Tensor,
    /,
) -> None: ...
def unpermute(threads: int, out: Tensor, results: Tensor, places: Tensor, weights: Tensor, /) -> None: ...
def keep_in_graph(crow_indices: Tensor, col_indices: Tensor, /) -> bool: ...
def download(threads: int, indices: Tensor, copy: Tensor, /) -> None: ...
def check_lengths() -> None: ...
def use_pytorchs_threads(address: int) -> None: ...
def forget_threads() -> None: ...

_Memory = tuple[int, int, int]
_Entries = tuple[tuple[int, ...], _Memory, _Memory, bool]
_Matrix = tuple[_Entries, Tensor, bool, Groups | None]

@final
class Groups: ...

def multiply_entries(
    threads: int,
    out: Tensor,
    sparse: _Matrix,
    dense: Tensor,
    bias: Tensor | None,
    sparse_first: bool,
    activation: str,
    /,
) -> None: ...
def multiply_entry_pair(threads: int, out: Tensor, a: _Matrix, b: _Matrix, /) -> None: ...
def sample_entries(threads: int, out: Tensor, entries: _Entries, a: Tensor, b: Tensor, /) -> None: ...
def flag_repeats(threads: int, flags: _Memory, entries: _Entries, groups: Groups, /) -> bool: ...

@final
class Pattern:
    def __new__(
        cls, shape: tuple[int, ...], block: tuple[int, ...], crow_indices: Tensor, col_indices: Tensor, /
    ) -> Pattern: ...
    def multiply(
        self,
        threads: int,
        out: Tensor,
        values: Tensor,
        dense: Tensor,
        bias: Tensor | None,
        sparse_first: bool,
        transposed: bool,
        activation: str = "",
        explain: bool = False,
        scales: Tensor | None = None,
        /,
    ) -> str | None: ...
    def multiply_sparse(
        self,
        threads: int,
        out: Tensor,
        values: Tensor,
        other: Pattern,
        other_values: Tensor,
        transposed: tuple[bool, bool],
        /,
    ) -> None: ...
    def has_indices(
        self, threads: int, crow_indices: tuple[int, int, int], col_indices: tuple[int, int, int], /
    ) -> bool: ...
    def sample(self, threads: int, out: Tensor, a: Tensor, b: Tensor, /) -> None: ...

def delta_rule(
    threads: int,
    arguments: tuple[object, ...],
    pool: tuple[Tensor, Tensor | None] | None,
    out: Tensor,
    state: Tensor | None,
    /,
) -> None: ...
def delta_rule_backward(
    threads: int,
    arguments: tuple[object, ...],
    d_out: Tensor,
    d_final_state: Tensor | None,
    gradients: tuple[Tensor, ...],
    d_initial_state: Tensor | None,
    /,
) -> None: ...
def explain_delta_rule(
    threads: int,
    arguments: tuple[object, ...],
    pool: tuple[Tensor, Tensor | None] | None,
    warms_up: bool,
    tuning_seconds: float | None,
    /,
) -> str: ...
