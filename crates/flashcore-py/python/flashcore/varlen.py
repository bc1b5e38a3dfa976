"""The functions of `torch.nn.attention.varlen`."""

from typing import Any, NamedTuple

from torch import Tensor

from ._attention import attend, attend_with_lse
from ._call import Call, window_sides
from ._routing import expect_tensors

__all__ = ["AuxRequest", "varlen_attn", "varlen_attn_out"]

_ALIASES = (
    "q=query k=key v=value cu_seqlens_q=cu_seq_q cu_seqlens_k=cu_seq_k kv_lens=seqused_k page_table=block_table "
    "window=window_size"
)


class AuxRequest(NamedTuple):
    """What to return beside the result. PyTorch's own class of this name will do too."""

    lse: bool = False


def varlen_attn(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seq_q: Tensor,
    cu_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    is_causal: bool = False,
    return_aux: AuxRequest | None = None,
    *,
    scale: float | None = None,
    window_size: tuple[int, int] = (-1, -1),
    enable_gqa: bool = False,
    seqused_k: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,
) -> Any:
    """Attention over packed `[tokens, heads, head size]`, where a sequence's last query stands at its last key.

    A `window_size` of (-1, 0) is causal, as PyTorch 2.10's `is_causal` is. `lse` is `[heads, tokens]`. One split gives
    batch invariance. Lengths are read from the offsets, so the result does not depend on `max_q` or `max_k`.
    """
    expect_tensors(query=query, key=key, value=value, cu_seq_q=cu_seq_q)
    if block_table is None:
        expect_tensors(cu_seq_k=cu_seq_k)
    if not enable_gqa and query.dim() > 1 and key.dim() > 1 and query.shape[-2] != key.shape[-2]:
        raise ValueError(f"key: expected {query.shape[-2]} heads, or enable_gqa, got {key.shape[-2]}")
    before, after = window_sides("window_size", window_size, is_causal)
    keys = {"cu_seqlens_k": cu_seq_k} if block_table is None else {"page_table": block_table}
    call = Call(
        query,
        key,
        value,
        inputs={"cu_seqlens_q": cu_seq_q, "kv_lens": seqused_k, **keys},
        scale=scale,
        before=before,
        after=after,
        aliases=_ALIASES,
        batch_invariant=num_splits == 1,
    )
    return attend_with_lse(call) if return_aux is not None and return_aux.lse else attend(call)


def varlen_attn_out(out: Tensor, *arguments: Any, **options: Any) -> Any:
    """`varlen_attn`, with the result copied into `out`."""
    expect_tensors(out=out)
    results = varlen_attn(*arguments, **options)
    result = results if isinstance(results, Tensor) else results[0]
    if out.shape != result.shape:
        raise ValueError(f"out: expected shape {list(result.shape)}, got {list(out.shape)}")
    out.copy_(result)
    return out if isinstance(results, Tensor) else (out, results[1])
