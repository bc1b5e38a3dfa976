"""PyTorch's `flex_attention`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ._attention import attend, attend_with_lse
from ._call import Call
from ._routing import expect_tensors
from ._rules import rule_fields

_ALIASES = "q=query k=key v=value"
_SHARPNESS = 2.0**30


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Any] | None = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: object = None,
    *,
    return_aux: Any = None,
) -> Any:
    """Computes attention with your own score and mask functions, as PyTorch's `flex_attention` does.

    The functions are compiled into the kernel, with no need of `torch.compile`. `docs/rules.md` lists what they may do.

    Args:
        query: `[batch, heads, queries, head size]`, in float16, bfloat16 or float32.
        key: `[batch, KV heads, keys, head size]`.
        value: `[batch, KV heads, keys, value size]`.
        score_mod: A function of `(score, batch, head, query, key)` that gives the new score.
        block_mask: PyTorch's `BlockMask`, as `create_block_mask` makes it. Its empty blocks are skipped.
        scale: Multiplies the dot products. The default is `1 / √head size`.
        enable_gqa: Lets the KV heads be any divisor of the heads.
        return_lse: Also returns the log-sum-exp, `[batch, heads, queries]`.
        kernel_options: These tune PyTorch's kernels, and are ignored.
        return_aux: PyTorch's `AuxRequest`.

    Returns:
        `[batch, heads, queries, value size]`.

    Raises:
        TypeError: An argument has the wrong type. The message starts with its name.
        ValueError: An argument has the wrong shape, value or device.
        NotImplementedError: A function uses an operation that the kernels lack. The message names it.

    >>> q, k, v = torch.randn(3, 1, 2, 16, 8)
    >>> only_itself = lambda score, b, h, i, j: torch.where(i == j, score, -torch.inf)
    >>> torch.allclose(flashcore.flex_attention(q, k, v, only_itself), v)
    True
    """
    if not (type(query) is type(key) is type(value) is Tensor) or query.is_nested or key.is_nested or value.is_nested:
        expect_tensors(query=query, key=key, value=value)
    q_shape, k_shape, v_shape = query.shape, key.shape, value.shape
    if not len(q_shape) == len(k_shape) == len(v_shape) == 4:
        name, shape = next(x for x in (("query", q_shape), ("key", k_shape), ("value", v_shape)) if len(x[1]) != 4)
        raise ValueError(f"{name}: expected [batch, heads, sequence, head size], got shape {list(shape)}")
    if not enable_gqa and k_shape[1] != q_shape[1]:
        raise ValueError(f"key: expected {q_shape[1]} heads, or enable_gqa, got {k_shape[1]}")
    if return_lse and return_aux is not None:
        raise ValueError("return_lse: expected False beside return_aux")
    if k_shape[0] == v_shape[0] == 1 and q_shape[0] != 1:
        key = key.expand(q_shape[0], -1, -1, -1)
        value = value.expand(q_shape[0], -1, -1, -1)

    fields = {}
    if score_mod is not None or block_mask is not None:
        fields = rule_fields(query.device, (q_shape[2], k_shape[2]), score_mod, None, block_mask)
    call = Call(query, key, value, heads_first=True, bottom_right=False, scale=scale, aliases=_ALIASES, **fields)
    if return_aux is None:
        return attend_with_lse(call, follows_autocast=True) if return_lse else attend(call, follows_autocast=True)
    # The caller has imported this for the request.
    from torch.nn.attention.flex_attention import AuxOutput

    out, lse = attend_with_lse(call, follows_autocast=True)
    max_scores = _max_scores(call, lse, score_mod, block_mask) if return_aux.max_scores else None
    return out, AuxOutput(lse=lse if return_aux.lse else None, max_scores=max_scores)


def _max_scores(call: Call, lse: Tensor, score_mod: Callable[..., Any] | None, block_mask: Any) -> Tensor:
    """Each row's highest score, by a second pass. As in PyTorch it has no gradient.

    `lse` is above that score by at most the logarithm of the count of keys, which is lost in the rounding of a score
    that is large enough. So the second pass makes all scores large, by an exact factor.
    """

    def sharpened(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return score.new_full((), _SHARPNESS) * (score if score_mod is None else score_mod(score, b, h, i, j))

    with torch.no_grad():
        fields = rule_fields(lse.device, None, sharpened, None, block_mask)
        sharp = attend_with_lse(call._replace(**fields), follows_autocast=True)[1]
        return torch.where(lse.abs() < _SHARPNESS, sharp / _SHARPNESS, lse)
