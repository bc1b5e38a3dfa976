from typing import final

from torch import Tensor

__all__ = ["VERSION", "Pattern", "append", "attention", "check_lengths", "forget_threads", "merge"]

VERSION: str

def attention(
    threads: int,
    out: Tensor,
    lse: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    heads_first: bool,
    bottom_right: bool,
    scale: float | None,
    before: int,
    after: int,
    mask: Tensor | None,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    kv_lens: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    page_table: Tensor | None = None,
    /,
) -> None: ...
def append(
    threads: int, k_cache: Tensor, v_cache: Tensor, k: Tensor, v: Tensor, kv_lens: Tensor, page_table: Tensor | None, /
) -> None: ...
def merge(
    threads: int,
    out: Tensor,
    lse: Tensor,
    first_out: Tensor,
    first_lse: Tensor,
    second_out: Tensor,
    second_lse: Tensor,
    /,
) -> None: ...
def check_lengths() -> None: ...
def forget_threads() -> None: ...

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
        /,
    ) -> None: ...
    def sample(self, threads: int, out: Tensor, a: Tensor, b: Tensor, /) -> None: ...
