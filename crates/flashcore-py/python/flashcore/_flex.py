"""PyTorch's `flex_attention`."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ._attention import attend, attend_with_lse
from ._call import Call
from ._routing import expect_tensors
from ._rules import with_rules

_SPELLING = "q=query k=key v=value"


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
    """`torch.nn.attention.flex_attention.flex_attention`, with no need of `torch.compile`. `docs/rules.md` has more.

    `block_mask` is PyTorch's own `BlockMask`. `kernel_options` tune PyTorch's kernels, and are ignored.

    >>> x = torch.randn(1, 2, 16, 8)
    >>> slopes = torch.tensor([0.5, 0.25])
    >>> flashcore.flex_attention(x, x, x, lambda score, b, h, i, j: score - slopes[h] * (i - j).abs()).shape
    torch.Size([1, 2, 16, 8])
    """
    tensors = {"query": query, "key": key, "value": value}
    expect_tensors(**tensors)
    for name, tensor in tensors.items():
        if tensor.dim() != 4:
            raise ValueError(f"{name}: expected [batch, heads, sequence, head size], got shape {list(tensor.shape)}")
    if not enable_gqa and key.shape[1] != query.shape[1]:
        raise ValueError(f"key: expected {query.shape[1]} heads, or enable_gqa, got {key.shape[1]}")
    if return_lse and return_aux is not None:
        raise ValueError("return_lse: expected False beside return_aux")
    if return_aux is not None and return_aux.max_scores:
        raise NotImplementedError("return_aux: FlashCore does not serve max_scores")
    if key.shape[0] == value.shape[0] == 1:
        key = key.expand(query.shape[0], -1, -1, -1)
        value = value.expand(query.shape[0], -1, -1, -1)

    call = Call(query, key, value, heads_first=True, bottom_right=False, scale=scale, spelling=_SPELLING)
    if score_mod is not None or block_mask is not None:
        call = with_rules(call, score_mod, None, block_mask)
    if return_aux is None:
        return attend_with_lse(call, follows_autocast=True) if return_lse else attend(call, follows_autocast=True)
    # The caller has imported this for the request.
    from torch.nn.attention.flex_attention import AuxOutput

    out, lse = attend_with_lse(call, follows_autocast=True)
    return out, AuxOutput(lse=lse if return_aux.lse else None)
