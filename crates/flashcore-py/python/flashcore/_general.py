"""Attention with all of FlashCore's options."""

from collections.abc import Callable
from typing import Any, Literal

from torch import Tensor

from ._attention import attend, attend_with_lse
from ._call import Call, window_sides
from ._routing import expect_tensors
from ._rules import with_rules


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    layout: Literal["bhsd", "bshd"] = "bhsd",
    scale: float | None = None,
    softcap: float = 0.0,
    causal: bool = False,
    window: tuple[int, int] = (-1, -1),
    align: Literal["top-left", "bottom-right"] | None = None,
    mask: Tensor | None = None,
    block_mask: Any = None,
    block_size: tuple[int, int] | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    q_lens: Tensor | None = None,
    kv_lens: Tensor | None = None,
    kv_starts: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    page_table: Tensor | None = None,
    q_scale: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    key_indices: Tensor | None = None,
    draft_mask: Tensor | None = None,
    share_prefixes: bool = False,
    dropout: float = 0.0,
    score_mod: Callable[..., Any] | None = None,
    mask_mod: Callable[..., Any] | None = None,
    batch_invariant: bool = False,
    kernel: str | None = None,
    return_lse: bool = False,
) -> Any:
    """Any mix of masks, lengths, packed batches and pages. `docs/attention.md` says what each argument means.

    `block_size` is the queries and keys that each entry of `block_mask` stands for. Rows past `q_lens` are zeros. With
    `return_lse` it returns `out` and `lse`, which is `[batch, heads, queries]`, or `[heads, tokens]` if packed. For a
    latent cache, pass `k[..., :n]` as `v`, and any `k_scale` as `v_scale` too. `score_mod` and `mask_mod` are as for
    `flex_attention`, and `block_mask` may be PyTorch's `BlockMask`, with which a mask function skips blocks.

    >>> x = torch.randn(1, 8, 256, 64)
    >>> blocks = torch.eye(4, dtype=torch.bool)
    >>> flashcore.attention(x, x, x, causal=True, block_mask=blocks, block_size=(64, 64), sinks=torch.zeros(8)).shape
    torch.Size([1, 8, 256, 64])
    """
    expect_tensors(q=q, k=k, v=v)
    if layout not in ("bhsd", "bshd"):
        raise ValueError(f"layout: expected 'bhsd' or 'bshd', got {layout!r}")
    before, after = window_sides("window", window, causal)
    flex_mask = None
    if hasattr(block_mask, "mask_mod"):
        flex_mask, block_mask = block_mask, None
    block_rows, block_columns = _block(block_mask, block_size)
    call = Call(
        q,
        k,
        v,
        heads_first=layout == "bhsd",
        bottom_right=align == "bottom-right",
        scale=scale,
        before=before,
        after=after,
        mask=mask,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        sinks=sinks.float() if isinstance(sinks, Tensor) else sinks,
        kv_lens=kv_lens,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        page_table=page_table,
        q_lens=q_lens,
        kv_starts=kv_starts,
        block_rows=block_rows,
        block_columns=block_columns,
        block_mask=block_mask,
        batch_invariant=batch_invariant,
        kernel_name=kernel,
        dropout=dropout,
        q_scale=q_scale,
        k_scale=k_scale,
        v_scale=v_scale,
        key_indices=key_indices,
        draft_mask=draft_mask,
        share_prefixes=share_prefixes,
    )
    if align not in ("top-left", "bottom-right") and (align is not None or _alignment_matters(call)):
        raise ValueError(
            "align: expected 'top-left' or 'bottom-right', as a causal mask, a window or ALiBi needs when a sequence's "
            f"queries and keys may differ in number, got {align!r}"
        )
    if score_mod is not None or mask_mod is not None or flex_mask is not None:
        call = with_rules(call, score_mod, mask_mod, flex_mask)
    if return_lse:
        return attend_with_lse(call, follows_autocast=True)
    return attend(call, follows_autocast=True)


def _block(block_mask: Tensor | None, block_size: tuple[int, int] | None) -> tuple[int, int]:
    if block_mask is None:
        return 1, 1
    if not isinstance(block_size, (tuple, list)) or len(block_size) != 2 or min(block_size) < 1:
        raise ValueError(f"block_size: expected (queries, keys), each 1 or more, beside block_mask, got {block_size}")
    return block_size


def _alignment_matters(call: Call) -> bool:
    if call.before < 0 and call.after < 0 and call.alibi_slopes is None:
        return False
    if any(table is not None for table in (call.q_lens, call.kv_lens, call.cu_seqlens_q, call.cu_seqlens_k)):
        return True
    rows = 2 if call.heads_first else 1
    return call.q.dim() == call.k.dim() == 4 and call.q.shape[rows] != call.k.shape[rows]
