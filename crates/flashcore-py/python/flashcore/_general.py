"""Attention with all of FlashCore's options."""

from collections.abc import Callable
from typing import Any, Literal, overload

from torch import Tensor
from typing_extensions import TypedDict, Unpack

from ._attention import attend, attend_with_lse
from ._call import Call, window_sides
from ._routing import expect_tensors
from ._rules import with_rules

_IS_BOTTOM_RIGHT = {None: None, "top-left": False, "bottom-right": True}


class _Options(TypedDict, total=False):
    """The keywords of `attention`, for type checkers."""

    layout: Literal["bhsd", "bshd"]
    scale: float | None
    softcap: float
    causal: bool
    window: tuple[int, int]
    align: Literal["top-left", "bottom-right"] | None
    mask: Tensor | None
    block_mask: Any
    block_size: tuple[int, int] | None
    alibi_slopes: Tensor | None
    sinks: Tensor | None
    q_lens: Tensor | None
    kv_lens: Tensor | None
    kv_starts: Tensor | None
    cu_seqlens_q: Tensor | None
    cu_seqlens_k: Tensor | None
    page_table: Tensor | None
    q_scale: Tensor | None
    k_scale: Tensor | None
    v_scale: Tensor | None
    key_indices: Tensor | None
    draft_mask: Tensor | None
    share_prefixes: bool
    dropout: float
    score_mod: Callable[..., Any] | None
    mask_mod: Callable[..., Any] | None
    batch_invariant: bool
    kernel: str | None


@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[False] = False, **options: Unpack[_Options]
) -> Tensor: ...
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[True], **options: Unpack[_Options]
) -> tuple[Tensor, Tensor]: ...
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: bool, **options: Unpack[_Options]
) -> Tensor | tuple[Tensor, Tensor]: ...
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
) -> Tensor | tuple[Tensor, Tensor]:
    """Computes `softmax(scale · q kᵀ) v` in one fused kernel, with any mix of masks, lengths and caches.

    Below, B counts sequences, Hq and Hkv heads, and Sq and Sk queries and keys. A row that sees no key gives zeros.
    Gradients reach `q`, `k`, `v`, a float `mask`, `sinks` and the tensors that `score_mod` captures.

    Args:
        q: Queries, `[B, Hq, Sq, D]`, in float16, bfloat16, float32 or an 8-bit float.
        k: Keys, `[B, Hkv, Sk, D]`, in the type of `q` or a narrower one. Hkv divides Hq (GQA).
        v: Values, `[B, Hkv, Sk, Dv]`. For a latent cache (MLA), pass `k[..., :Dv]`.
        layout: "bshd" puts the sequence before the heads, in the inputs and the output.
        scale: Multiplies the dot products. The default is `1 / √D`.
        softcap: Turns each scaled score `s` into `softcap · tanh(s / softcap)`. 0 is off.
        causal: Hides the keys after each query's own place.
        window: How many keys a query sees before and after its own place. -1 is unbounded.
        align: Whether the first query stands at the first key, or the last at the last. `causal`, `window` and
            `alibi_slopes` need it if a sequence's queries and keys may differ in number.
        mask: Broadcasts to `[B, Hq, Sq, Sk]`. A bool mask shows the keys where it is true, and a float one is added.
        block_mask: A bool mask with an entry for each block of scores, or PyTorch's `BlockMask`.
        block_size: The queries and keys in a block of a bool `block_mask`.
        alibi_slopes: float32, `[Hq]` or `[B, Hq]`. A score loses its slope times the key's distance.
        sinks: `[Hq]`. One more logit in each row's softmax, with no value.
        q_lens: int32, `[B]`. The valid queries of each sequence. The rows past them are zeros.
        kv_lens: int32, `[B]`. The valid keys of each sequence.
        kv_starts: int32, `[B]`. The first valid key of each sequence, as after left padding.
        cu_seqlens_q: int32, `[B + 1]`. Where each sequence starts in a packed `q` of `[tokens, Hq, D]`.
        cu_seqlens_k: The same for packed `k` and `v`.
        page_table: int32, `[B, pages]`, for `k` and `v` of `[pages, page size, Hkv, D]`. It needs `kv_lens`.
        q_scale: float32, broadcast to `[B, Hq]`. An 8-bit `q` is multiplied by it.
        k_scale: The same for `k`, broadcast to `[B, Hkv]`.
        v_scale: The same for `v`. For a latent cache, pass the very tensor that `k_scale` is.
        key_indices: int32, `[B, Sq, N]`. Each query sees only these keys, and -1 is an empty slot.
        draft_mask: bool, `[B, Sq, Sq]`. Which of a sequence's last keys each draft token sees.
        share_prefixes: Reads the first pages that neighbouring sequences have in common only once.
        dropout: The probability with which a weight is zeroed.
        score_mod: A function of `(score, b, h, i, j)`, as for `flex_attention`.
        mask_mod: A function of `(b, h, i, j)` that is true where query `i` sees key `j`.
        batch_invariant: Makes a sequence's bits independent of the rest of the batch.
        kernel: Forces a kernel by the name that `explain` gives.
        return_lse: Also returns each row's log-sum-exp.

    Returns:
        The output, in the shape of `q` with Dv columns. It has the type of `q`, or bfloat16 if that has 8 bits. With
        `return_lse`, also a float32 `[B, Hq, Sq]`, or `[Hq, tokens]` for packed queries.

    Raises:
        TypeError: An argument has the wrong type. The message starts with its name.
        ValueError: An argument has the wrong shape, value or device. A GPU finds a bad length or page only later: that
            sequence's output is NaN, and `check_lengths` or the next call raises the error.

    >>> q, k = torch.zeros(2, 1, 1, 3, 8)
    >>> v = torch.tensor([1.0, 3.0, 8.0]).view(1, 1, 3, 1)
    >>> flashcore.attention(q, k, v, causal=True).flatten()  # Equal scores give the mean of the values seen.
    tensor([1., 2., 4.])
    """
    expect_tensors(q=q, k=k, v=v)
    if layout not in ("bhsd", "bshd"):
        raise ValueError(f"layout: expected 'bhsd' or 'bshd', got {layout!r}")
    before, after = window_sides("window", window, causal)
    flex_mask = None
    if hasattr(block_mask, "mask_mod"):
        flex_mask, block_mask = block_mask, None
    if align not in (None, "top-left", "bottom-right"):
        raise ValueError(f"align: expected 'top-left', 'bottom-right' or None, got {align!r}")
    inputs = {
        "block_mask": block_mask,
        "alibi_slopes": alibi_slopes,
        "sinks": sinks.float() if isinstance(sinks, Tensor) else sinks,
        "q_lens": q_lens,
        "kv_lens": kv_lens,
        "kv_starts": kv_starts,
        "cu_seqlens_q": cu_seqlens_q,
        "cu_seqlens_k": cu_seqlens_k,
        "page_table": page_table,
        "q_scale": q_scale,
        "k_scale": k_scale,
        "v_scale": v_scale,
        "key_indices": key_indices,
        "draft_mask": draft_mask,
    }
    call = Call(
        q,
        k,
        v,
        mask,
        inputs,
        heads_first=layout == "bhsd",
        bottom_right=_IS_BOTTOM_RIGHT[align],
        scale=scale,
        before=before,
        after=after,
        softcap=softcap,
        dropout=dropout,
        batch_invariant=batch_invariant,
        share_prefixes=share_prefixes,
        kernel_name=kernel,
        block_size=None if block_mask is None else _checked_block(block_size),
        aliases="alignment=align",
    )
    if score_mod is not None or mask_mod is not None or flex_mask is not None:
        call = with_rules(call, score_mod, mask_mod, flex_mask)
    if return_lse:
        return attend_with_lse(call, follows_autocast=True)
    return attend(call, follows_autocast=True)


def _checked_block(block_size: tuple[int, int] | None) -> list[int]:
    if not isinstance(block_size, (tuple, list)) or len(block_size) != 2 or min(block_size) < 1:
        raise ValueError(f"block_size: expected (queries, keys), each 1 or more, beside block_mask, got {block_size}")
    return list(block_size)
