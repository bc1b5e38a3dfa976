"""What a model's attention layer calls."""

from typing import Any

import torch
from torch import Tensor

from .._attention import attend, attend_with_lse
from .._call import Call
from .batching import is_batching_step, with_batching_cache
from .documents import as_packed_call, offsets_of, same_document
from .lazy_mask import LazyMask
from .loading import unknown_keywords
from .name import ALIASES
from .selection import Selection

# Keywords that would change the result, or ask for more of it.
_NOT_SERVED = ("output_attentions", "head_mask")
# Models that select keys, as DeepSeek V3.2 does, pass these and put the same selection into the mask.
_SELECTIONS = ("indices", "block_indices")


def attend_for_layer(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | Selection | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    position_bias: Tensor | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes `[batch, heads, tokens, head size]`, and returns `[batch, tokens, heads, head size]`."""
    _refuse_what_is_not_served(module, attention_mask, others)
    if s_aux is not None:
        sinks = s_aux
    if query.dtype != value.dtype or key.dtype != value.dtype:
        # Rotary embeddings and norms may leave some in float32, in a 16-bit model or under autocast.
        rest = (attention_mask, dropout, scaling, softcap, position_bias, sinks)
        out, _ = attend_for_layer(module, query.float(), key.float(), value.float(), *rest, **others)
        return out.to(value.dtype), None
    if query.shape[0] != key.shape[0]:
        query, key, value = _with_one_batch_size(query, key, value)

    has_sink_for_each_token = sinks is not None and sinks.dim() > 1
    call = Call(
        query.transpose(1, 2),
        key.transpose(1, 2),
        value.transpose(1, 2),
        scale=scaling,
        softcap=softcap or 0.0,
        inputs={} if sinks is None or has_sink_for_each_token else {"sinks": sinks.float()},
        aliases=ALIASES,
        dropout=dropout,
    )
    if isinstance(attention_mask, Selection):
        call = _with_selection(call, module, attention_mask, position_bias, others)
    elif is_batching_step(others):
        call = with_batching_cache(call, module, attention_mask, position_bias, others)
    elif (offsets := offsets_of(module, others, query.device)) is not None:
        call = _with_documents(call, attention_mask, position_bias, offsets)
    else:
        call = _with_mask(call, attention_mask, position_bias)

    if sinks is not None and has_sink_for_each_token:
        out = _attend_with_token_sinks(call, sinks)
    else:
        out = attend(call, follows_autocast=True)
    if isinstance(attention_mask, Selection):
        out = attention_mask.with_eagers_padding(call, out)
    elif call.has("cu_seqlens_q"):
        out = out.unflatten(0, (query.shape[0], query.shape[2]))
    return out, None


def _refuse_what_is_not_served(module: torch.nn.Module, mask: object, others: dict[str, Any]) -> None:
    for name in _NOT_SERVED + unknown_keywords.get(type(module).__module__, ()):
        value = others.get(name)
        if value is not None and value is not False:
            raise NotImplementedError(f"{name}: FlashCore's attention does not serve it")
    if mask is None:
        for name in _SELECTIONS:
            if others.get(name) is not None:
                raise NotImplementedError(f"{name}: FlashCore's attention serves selected keys only beside their mask")


def _with_one_batch_size(*tensors: Tensor) -> list[Tensor]:
    """Learned queries, or keys, may serve the whole batch."""
    (batch,) = torch.broadcast_shapes(*[tensor.shape[:1] for tensor in tensors])
    return [tensor.expand(batch, -1, -1, -1) for tensor in tensors]


def _with_mask(call: Call, mask: Tensor | None, bias: Tensor | None) -> Call:
    if bias is not None:
        call = call._replace(mask=_additive(bias, call.q.dtype))
    if mask is None:
        return call
    if isinstance(mask, LazyMask) and not torch.compiler.is_compiling():
        # A bias is indexed by the place in the row, not in the document.
        if mask.describes(call) and (bias is None or mask.documents is None):
            return mask.structure.restrict(call)
        mask = mask.write()
    if mask.dtype == torch.bool:
        return call._replace(mask=mask if call.mask is None else torch.where(mask, call.mask, -torch.inf))
    return call._replace(mask=_additive(mask if call.mask is None else call.mask + mask, call.q.dtype))


def _with_selection(
    call: Call, module: torch.nn.Module, selection: Selection, bias: Tensor | None, others: dict[str, Any]
) -> Call:
    if is_batching_step(others):
        raise NotImplementedError("indices: FlashCore's continuous batching does not serve selected keys")
    offsets = offsets_of(module, others, call.q.device)
    if offsets is not None:
        visible = same_document(call, None, offsets)
        bias = torch.where(visible, 0.0 if bias is None else bias, -torch.inf)
    return selection.restrict(_with_mask(call, None, bias))


def _with_documents(call: Call, mask: Tensor | None, bias: Tensor | None, offsets: tuple[Tensor, Tensor]) -> Call:
    if bias is None and (packed := as_packed_call(call, mask, offsets)) is not None:
        return packed
    visible = same_document(call, mask, offsets)
    if bias is not None:
        return _with_mask(call, mask, torch.where(visible, bias, -torch.inf))
    return _with_mask(call, mask, torch.where(visible, 0.0, -torch.inf).to(call.q.dtype))


def _additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """In a type that the kernels add to scores of `dtype`."""
    if mask.dtype == dtype or mask.dtype == torch.float32:
        return mask
    return mask.float()


def _attend_with_token_sinks(call: Call, sinks: Tensor) -> Tensor:
    """`sinks` is `[batch, heads, tokens, 1]`. Each takes its share of a row's weight from the keys."""
    out, lse = attend_with_lse(call, follows_autocast=True)
    sinks = sinks.transpose(1, 2).reshape(*out.shape[:-1], 1)
    return (out * torch.sigmoid(lse.mT.unsqueeze(-1) - sinks)).to(out.dtype)
