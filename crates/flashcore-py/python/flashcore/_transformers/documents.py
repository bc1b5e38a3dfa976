"""Keeps packed documents apart where Transformers' masks do not.

Those show documents only if `position_ids` mark them and there is neither a cache nor an `attention_mask`. Its
FlashAttention path also reads `cu_seq_lens_q`, and `position_ids` beside a cache, and batches are made for that.
"""

import inspect
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils.import_utils import is_tracing

from .._call import Call
from .batching import is_batching_step
from .lazy_mask import LazyMask
from .name import NAME
from .structure import Structure

_ALIASES = "cu_seqlens_q=cu_seq_lens_q cu_seqlens_k=cu_seq_lens_k"
# The names of the layers that have been handed offsets.
_readers: set[str] = set()


def watch_positions(model: torch.nn.Module) -> None:
    """Only a stack's caller can pack by `position_ids`. Looking at those that it makes itself would wait for a GPU."""
    for stack in model.modules():
        if _is_stack_with_cache(stack) and _offsets_from_positions not in stack._forward_pre_hooks.values():
            stack.register_forward_pre_hook(_offsets_from_positions, with_kwargs=True)
            stack.register_forward_hook(_expect_offsets_read, with_kwargs=True)


def _is_stack_with_cache(module: torch.nn.Module) -> bool:
    """A model that holds other models would hand the offsets of its text to its vision tower too."""
    if not isinstance(module, PreTrainedModel):
        return False
    parts = list(module.modules())[1:]
    if not parts or any(isinstance(part, PreTrainedModel) for part in parts):
        return False
    parameters = inspect.signature(module.forward).parameters
    takes_keywords = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
    return takes_keywords and "position_ids" in parameters and "use_cache" in parameters


def _offsets_from_positions(stack: Any, arguments: Any, keywords: dict[str, Any]) -> tuple[Any, dict[str, Any]] | None:
    if stack.config._attn_implementation != NAME or not _uses_cache(stack, keywords):
        return None
    if keywords.get("cu_seq_lens_q") is None:
        positions = _unmasked_positions(arguments, keywords)
        if positions is None or not _has_no_past(_cache_of(keywords)) or (offsets := _restarts(positions)) is None:
            return None
        keywords = keywords | {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}
    if getattr(stack.config, "attention_chunk_size", None) and _has_documents(keywords):
        # Beside a cache, Transformers counts the chunks from the start of the row, not of the document.
        raise NotImplementedError("use_cache: pass False for packed documents in a model with chunked attention")
    return arguments, keywords


def _expect_offsets_read(stack: Any, arguments: Any, keywords: dict[str, Any], output: Any) -> None:
    if stack.config._attn_implementation != NAME or torch.compiler.is_compiling() or not _has_documents(keywords):
        return
    masks_show_them = not _uses_cache(stack, keywords) and _unmasked_positions(arguments, keywords) is not None
    if not masks_show_them and not any(type(layer).__name__ in _readers for layer in stack.modules()):
        raise NotImplementedError(
            f"cu_seq_lens_q: {type(stack).__name__} does not tell its attention where packed documents start; pass "
            "position_ids and use_cache=False, and no attention_mask"
        )


# The compiler then runs it while it traces, and keeps it out of the graph.
@torch.compiler.assume_constant_result
def _note_reader(name: str) -> bool:
    _readers.add(name)
    return True


def _has_documents(keywords: dict[str, Any]) -> bool:
    offsets = keywords.get("cu_seq_lens_q")
    return offsets is not None and len(offsets) > 2 and not is_batching_step(keywords)


def _cache_of(keywords: dict[str, Any]) -> Any:
    cache = keywords.get("cache")
    return keywords.get("past_key_values") if cache is None else cache


def _uses_cache(stack: Any, keywords: dict[str, Any]) -> bool:
    use_cache = keywords.get("use_cache")
    if use_cache is None:
        use_cache = getattr(stack.config, "use_cache", False)
    return bool(use_cache) or _cache_of(keywords) is not None


def _has_no_past(cache: Any) -> bool:
    if cache is None:
        return True
    # Continuous batching's caches have no one length, and a static cache keeps its own in a tensor.
    length = cache.get_seq_length() if hasattr(cache, "get_seq_length") else None
    return not (isinstance(length, Tensor) and is_tracing(length)) and bool(length == 0)


def _unmasked_positions(arguments: Any, keywords: dict[str, Any]) -> Tensor | None:
    """`[batch, tokens]`, if the call has them, and neither a mask nor an encoder's tokens beside its own."""
    positions = keywords.get("position_ids")
    if not isinstance(positions, Tensor) or positions.dim() != 2 or positions.shape[1] < 2 or len(arguments) > 1:
        return None
    if keywords.get("attention_mask") is not None or keywords.get("encoder_hidden_states") is not None:
        return None
    for tokens in (*arguments, keywords.get("input_ids"), keywords.get("inputs_embeds")):
        if isinstance(tokens, Tensor) and tokens.shape[1:2] == positions.shape[1:]:
            return positions.expand(tokens.shape[0], -1)
    return None


def _restarts(positions: Tensor) -> Tensor | None:
    """The offsets at which a row starts or, as FlashAttention's path has it, is at its lowest position."""
    is_first = torch.nn.functional.pad((positions == positions.amin(1, keepdim=True))[:, 1:], (1, 0), value=True)
    numbers = is_first.flatten().cumsum(0)
    # A graph cannot count them, so it has room for one at each token.
    count = numbers.numel()
    if not is_tracing(positions):
        count = int(numbers[-1])
        if count == len(positions):
            return None
    return torch.searchsorted(numbers, torch.arange(count + 1, device=numbers.device), right=True, out_int32=True)


def offsets_of(layer: torch.nn.Module, keywords: dict[str, Any], device: torch.device) -> tuple[Tensor, Tensor] | None:
    """Where each document's queries and keys start in the flattened batch, if a layer's keywords say so."""
    queries, keys = keywords.get("cu_seq_lens_q"), keywords.get("cu_seq_lens_k")
    if queries is None and keys is None:
        return None
    _note_reader(type(layer).__name__)
    queries = keys if queries is None else queries
    keys = queries if keys is None else keys
    queries, keys = (torch.as_tensor(x, device=device).flatten().int() for x in (queries, keys))
    if queries.shape != keys.shape or len(queries) < 2:
        raise ValueError(
            f"cu_seq_lens_q and cu_seq_lens_k: expected as many offsets in each, and 2 or more, got {len(queries)} "
            f"and {len(keys)}"
        )
    return queries, keys


def as_packed_call(call: Call, mask: Tensor | None, offsets: tuple[Tensor, Tensor]) -> Call | None:
    """The call with a sequence for each document, unless its mask says more than a window can."""
    batch, length = call.q.shape[:2]
    if call.k.shape[1] != length or torch.compiler.is_compiling():
        return None
    structure = Structure()
    if mask is not None:
        if not isinstance(mask, LazyMask) or not mask.describes(call):
            return None
        structure = mask.structure
    if any(table is not None for table in (structure.kv_starts, structure.kv_lens, structure.visible)):
        return None
    if call.q.is_cpu:
        _expect_to_cover(call, mask, offsets)
    # No document goes past the end of a row, or of one that the mask knows. An offset that repeats is an empty one.
    known = structure.documents
    if known is None:
        known = torch.arange(batch + 1, dtype=torch.int32, device=call.q.device) * length
    queries, keys = (torch.cat([starts, known]).sort().values for starts in offsets)
    call = structure._replace(documents=queries).restrict(call)
    return call._replace(aliases=f"{call.aliases} {_ALIASES}").with_inputs(cu_seqlens_k=keys)


def same_document(call: Call, mask: Tensor | None, offsets: tuple[Tensor, Tensor]) -> Tensor:
    """bool, `[batch, 1, queries, keys]`."""
    _expect_to_cover(call, mask, offsets)
    owners = []
    for starts, tensor in zip(offsets, (call.q, call.k), strict=True):
        batch, length = tensor.shape[:2]
        tokens = torch.arange(batch * length, dtype=torch.int32, device=starts.device)
        owners.append(torch.searchsorted(starts, tokens, right=True).view(batch, 1, 1, length))
    return owners[0].mT == owners[1]


def _expect_to_cover(call: Call, mask: Tensor | None, offsets: tuple[Tensor, Tensor]) -> None:
    """Offsets that were made for other tokens would cut these at the wrong places."""
    if is_tracing(offsets[0]):
        return
    batch, query_count = call.q.shape[:2]
    key_count = call.k.shape[1]
    if batch == 1 and isinstance(mask, LazyMask) and query_count < key_count and mask.structure.after == 0:
        # A static cache has room past the last query.
        if not mask.structure.bottom_right:
            key_count = query_count
        elif mask.kv_lens is not None:
            key_count = int(mask.kv_lens[0])
    # Padding may follow the documents of a single row.
    may_end_early = batch == 1 and query_count == key_count
    counts = {"cu_seq_lens_q": batch * query_count, "cu_seq_lens_k": batch * key_count}
    for (name, count), tensor in zip(counts.items(), offsets, strict=True):
        starts = tensor.tolist()
        ends_well = starts[-1] == count or (may_end_early and starts[-1] < count)
        if starts[0] != 0 or starts != sorted(starts) or not ends_well:
            raise ValueError(f"{name}: expected offsets that rise from 0 to the layer's {count} tokens, got {tensor}")
