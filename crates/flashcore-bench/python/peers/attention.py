"""The peers of attention. Each gets the keys in the layout that it likes best, and a paged cache gathered for free."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from cpu_engines import ENGINES, Engine, Inputs
from peer import OURS, Call, Peers, Tensors, Way, installed, require
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

MASK_BLOCK = 128
BACKENDS = {
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}


class Case:
    """The fields of `Attention` in `src/operations/attention.rs`, and its tensors in the peers' layouts."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self.queries: list[int] = settings["queries"]
        self.keys: list[int] = settings["keys"]
        self.key_storage: str = settings["key_storage"]
        self.has_packed_queries: bool = settings["query_storage"] == "packed"
        self.group: int = settings["heads"] // settings["kv_heads"]
        self.window: int | None = settings["window"]
        self.block_period: int | None = settings["block_period"]
        self.biased: bool = settings["has_softcap"] or settings["has_alibi"]
        self.rule: str = settings["rule"]["kind"] if settings["rule"] else ""
        self.has_mask: bool = settings.get("mask") is not None
        self.needs_mask = bool(self.has_mask or self.window or self.block_period)
        self.is_decode = max(self.queries) == 1
        # A single query sees every key, and peers are faster if they are not told to mask.
        self.causal: bool = settings["causal"] and not self.is_decode
        self.is_square = self.queries == self.keys
        # The sequences of each pair of lengths.
        self.alike: dict[tuple[int, int], list[int]] = {}
        for sequence, lengths in enumerate(zip(self.queries, self.keys, strict=True)):
            self.alike.setdefault(lengths, []).append(sequence)
        self.is_even = len(self.alike) == 1

    def sequences(self, tensors: Tensors) -> list[list[Tensor]]:
        """For Q, K and V: each sequence's `[tokens, heads, size]`."""
        require(not self.biased, "it is given no soft cap and no ALiBi")
        q = tensors["q"]
        queries = q.split(self.queries) if self.has_packed_queries else q.transpose(1, 2).unbind()
        return [list(queries), *(self._cached(tensors[name], tensors) for name in "kv")]

    def _cached(self, cache: Tensor, tensors: Tensors) -> list[Tensor]:
        if self.key_storage == "packed":
            return list(cache.split(self.keys))
        if self.key_storage == "batched":
            return [cache[sequence, :, :keys].transpose(0, 1) for sequence, keys in enumerate(self.keys)]
        page_size = cache.shape[1]
        rows = zip(tensors["page_table"].long(), self.keys, strict=True)
        return [cache[pages[: -(-keys // page_size)]].flatten(0, 1)[:keys] for pages, keys in rows]

    def packed(self, tensors: Tensors) -> list[Any]:
        """The first seven arguments of a varlen function."""
        device = tensors["q"].device
        lengths = [self.queries, self.keys]
        starts = [torch.tensor([0, *itertools.accumulate(each)], dtype=torch.int32, device=device) for each in lengths]
        return [*map(torch.cat, self.sequences(tensors)), *starts, *map(max, lengths)]

    def from_tokens_first(self, out: Tensor) -> Tensor:
        """From packed `[tokens, heads, size]`, or `[batch, tokens, heads, size]`, to FlashCore's layout."""
        if self.has_packed_queries:
            return out
        return out.reshape(len(self.queries), -1, *out.shape[-2:]).transpose(1, 2)

    def sees(self, shift: int) -> Callable[..., Tensor]:
        """Whether a query sees a key, in a sequence that has `shift` more keys than queries."""

        def sees(_batch: Any, _head: Any, query: Tensor, key: Tensor) -> Tensor:
            seen = key <= query + shift if self.causal else key + query >= 0
            if self.window:
                seen = seen & (key >= query + shift - self.window)
            if self.block_period:
                seen = seen & ((query // MASK_BLOCK + key // MASK_BLOCK) % self.block_period == 0)
            return seen

        return sees


def heads_first(sequences: list[Tensor]) -> Tensor:
    return torch.stack([sequence.transpose(0, 1) for sequence in sequences])


def first(result: Any) -> Tensor:
    return result[0] if isinstance(result, tuple) else result


def additive_mask(case: Case, tensors: Tensors, q: Tensor, k: Tensor) -> Tensor:
    """All that hides or biases scores, as numbers to add. SDPA would turn booleans into these in every call."""
    queries = q.shape[2]
    keys = k.shape[2]
    mask = q.new_zeros(1, 1, 1, keys)
    if case.causal or case.window or case.block_period:
        places = [torch.arange(count, device=q.device) for count in (queries, keys)]
        mask = torch.where(case.sees(keys - queries)(0, 0, places[0][:, None], places[1][None]), mask, -torch.inf)
    if not case.has_mask:
        return mask
    dense = tensors["mask"]
    return torch.where(dense, mask, -torch.inf) if dense.dtype == torch.bool else mask + dense


def with_folded_heads(q: Tensor, k: Tensor) -> Tensor:
    """A single token's query heads as the rows of their KV head, which is the fast way to decode."""
    return q.reshape(q.shape[0], k.shape[1], -1, q.shape[3]) if q.shape[2] == 1 else q


def sdpa_call(
    case: Case, backend: SDPBackend, folded: bool, tensors: Tensors, q: Tensor, k: Tensor, v: Tensor
) -> Callable[[], Tensor]:
    queries = q.shape[2]
    keys = k.shape[2]
    is_causal = case.causal and queries > 1
    is_shifted = is_causal and queries != keys
    mask = None
    if case.needs_mask or (is_shifted and (not q.is_cuda or backend == SDPBackend.CUDNN_ATTENTION)):
        mask = additive_mask(case, tensors, q, k)
    elif is_shifted:
        mask = installed("torch.nn.attention.bias").causal_lower_right(queries, keys)

    if folded and queries == 1:
        q = with_folded_heads(q, k)
    elif backend == SDPBackend.EFFICIENT_ATTENTION and case.group > 1:
        require(not case.is_decode, "it has no grouped queries")
        k = k.repeat_interleave(case.group, 1)
        v = v.repeat_interleave(case.group, 1)
    options = {"is_causal": is_causal and mask is None, "enable_gqa": q.shape[1] != k.shape[1]}
    return functools.partial(scaled_dot_product_attention, q, k, v, mask, **options)


def sdpa(case: Case, backend: SDPBackend, folded: bool, tensors: Tensors) -> Call:
    require(tensors["q"].is_cuda or backend == SDPBackend.FLASH_ATTENTION, "it needs a GPU")
    return by_lengths(case, tensors, functools.partial(sdpa_call, case, backend, folded, tensors))


def cpu_engine(case: Case, engine: Engine, folded: bool, tensors: Tensors) -> Call:
    def make(q: Tensor, k: Tensor, v: Tensor) -> Callable[[], Tensor]:
        is_causal = case.causal and q.shape[2] > 1
        mask = None
        if case.needs_mask or (is_causal and q.shape[2] != k.shape[2]):
            mask = additive_mask(case, tensors, q, k)
        return engine(Inputs(with_folded_heads(q, k) if folded else q, k, v, mask, is_causal and mask is None))

    return by_lengths(case, tensors, make)


def by_lengths(case: Case, tensors: Tensors, make: Callable[[Tensor, Tensor, Tensor], Callable[[], Tensor]]) -> Call:
    """One call for each set of sequences that are alike, so that nothing is padded."""
    sequences = case.sequences(tensors)
    calls = []
    for members in case.alike.values():
        q, k, v = (heads_first([each[member] for member in members]) for each in sequences)
        calls.append(make(q, k, v))
    if case.is_even:
        return Call(calls[0])

    def finish(outs: list[Tensor]) -> Tensor:
        by_sequence: dict[int, Tensor] = {}
        for ((queries, _), members), out in zip(case.alike.items(), outs, strict=True):
            tokens_first = out.reshape(len(members), -1, queries, out.shape[3]).transpose(1, 2)
            by_sequence |= dict(zip(members, tokens_first, strict=True))
        return case.from_tokens_first(torch.cat([by_sequence[sequence] for sequence in sorted(by_sequence)]))

    return Call(lambda: [call() for call in calls], finish)


def varlen_flash(case: Case, tensors: Tensors) -> Call:
    """What `torch.nn.attention.varlen` calls, without its overhead."""
    window = {"window_size_left": case.window, "window_size_right": 0 if case.causal else -1} if case.window else {}
    attend = torch.ops.aten._flash_attention_forward
    run = functools.partial(attend, *case.packed(tensors), 0.0, case.causal, False, **window)
    return Call(run, lambda result: case.from_tokens_first(result[0]))


def varlen_cudnn(case: Case, repeats_heads: bool, tensors: Tensors) -> Call:
    require(not case.window, "it has no window")
    require(case.is_square or not case.causal, "its causal mask is aligned top-left")
    q, k, v, *places = case.packed(tensors)
    if repeats_heads:
        k = k.repeat_interleave(case.group, 1)
        v = v.repeat_interleave(case.group, 1)
    run = functools.partial(torch.ops.aten._cudnn_attention_forward, q, k, v, None, *places, True, 0.0, case.causal)
    return Call(run, lambda result: case.from_tokens_first(result[0]))


@functools.lru_cache(maxsize=1)
def compiled_flex(case: Case) -> Any:
    """Compiled afresh for each case: after a few shapes the compiler would give up."""
    torch.compiler.reset()
    return torch.compile(installed("torch.nn.attention.flex_attention").flex_attention, dynamic=False, fullgraph=True)


def packed_visibility(case: Case, device: torch.device) -> Callable[..., Tensor]:
    """For all sequences end to end as one, in which each query sees a range of keys."""
    firsts = []
    ends = []
    start = 0
    for queries, keys in zip(case.queries, case.keys, strict=True):
        for after_own in range(keys - queries + 1, keys + 1):
            firsts.append(start + (max(after_own - 1 - case.window, 0) if case.window else 0))
            ends.append(start + (after_own if case.causal else keys))
        start += keys
    first_key, end_key = (torch.tensor(each, dtype=torch.int32, device=device) for each in (firsts, ends))
    return lambda _batch, _head, query, key: (key >= first_key[query]) & (key < end_key[query])


def flex(case: Case, tensors: Tensors) -> Call:
    require(not case.has_mask, "it is given no dense mask")
    device = tensors["q"].device
    skips_blocks = case.window or case.block_period or not case.is_even
    require(device.type == "cuda" or skips_blocks, "on a CPU it is raced only where it skips blocks")
    require(case.is_even or not case.is_decode, "it is not raced in uneven decoding")
    sequences = case.sequences(tensors)
    if case.is_even:
        q, k, v = map(heads_first, sequences)
        sees = case.sees(case.keys[0] - case.queries[0])
    else:
        q, k, v = (heads_first([torch.cat(each)]) for each in sequences)
        sees = packed_visibility(case, device)
    mask = None
    if case.causal or skips_blocks:
        create_block_mask = installed("torch.nn.attention.flex_attention").create_block_mask
        mask = create_block_mask(sees, None, None, q.shape[2], k.shape[2], device)
    run = functools.partial(compiled_flex(case), q, k, v, block_mask=mask, enable_gqa=case.group > 1)
    return Call(run) if case.is_even else Call(run, lambda out: case.from_tokens_first(out[0].transpose(0, 1)))


def flash_attention(case: Case, package: str, unbounded: int | None, tensors: Tensors) -> Call:
    """FlashAttention-3 or -4, which differ in how they write a window's open side."""
    require(tensors["q"].is_cuda, "it needs a GPU")
    require(not case.block_period and not case.has_mask, "it is given no mask")
    library = installed(package)
    # With no splits given, it picks their number.
    options = {"causal": case.causal, "window_size": (case.window or unbounded, unbounded), "num_splits": 0}
    if case.is_even:
        run = functools.partial(library.flash_attn_func, *map(torch.stack, case.sequences(tensors)), **options)
    else:
        q, k, v, *places = case.packed(tensors)
        options |= dict(zip(["cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"], places, strict=True))
        run = functools.partial(library.flash_attn_varlen_func, q, k, v, **options)
    return Call(run, lambda result: case.from_tokens_first(first(result)))


def xformers(case: Case, tensors: Tensors) -> Call:
    require(tensors["q"].is_cuda, "it needs a GPU")
    require(case.is_even and not case.needs_mask, "it is given only even batches with no mask")
    ops = installed("xformers.ops")
    q, k, v = map(torch.stack, case.sequences(tensors))
    q = q.unflatten(2, (-1, case.group))
    k, v = (x.unsqueeze(3).expand(-1, -1, -1, case.group, -1) for x in (k, v))
    bias = ops.fmha.attn_bias.LowerTriangularFromBottomRightMask() if case.causal else None
    run = functools.partial(ops.memory_efficient_attention, q, k, v, bias)
    return Call(run, lambda out: case.from_tokens_first(out.flatten(2, 3)))


def ours(case: Case, tensors: Tensors) -> Call:
    """Through the function that a user would call for such inputs, and on FlashCore's own tensors."""
    require(not case.biased and not case.block_period, "it is raced without biases and block masks")
    flashcore = installed("flashcore")
    q, k, v = (tensors[name] for name in "qkv")
    is_plain = not case.has_packed_queries and "kv_lens" not in tensors
    if is_plain and not case.window and (case.is_square or not case.causal):
        attend = flashcore.scaled_dot_product_attention
        flags = {"is_causal": case.causal, "enable_gqa": case.group > 1}
        return Call(functools.partial(attend, q, k, v, tensors.get("mask"), **flags))
    require(not case.has_mask, "its FlashAttention forms take no mask")
    options = {"causal": case.causal, "window_size": (case.window or -1, -1), "block_table": tensors.get("page_table")}
    if case.has_packed_queries:
        return Call(functools.partial(flashcore.flash_attn_varlen_func, q, k, v, *case.packed(tensors)[3:], **options))
    if case.key_storage == "batched":
        k = k.transpose(1, 2)
        v = v.transpose(1, 2)
    attend = functools.partial(flashcore.flash_attn_with_kvcache, cache_seqlens=tensors.get("kv_lens"), **options)
    return Call(functools.partial(attend, q.transpose(1, 2), k, v), case.from_tokens_first)


def peers(settings: dict[str, Any], on_gpu: bool) -> Peers:
    case = Case(settings)
    found = {OURS: [Way(functools.partial(ours, case), cpu_types=())]}
    can_fold = min(case.queries) == 1 and case.group > 1 and not case.needs_mask
    for name, backend in BACKENDS.items():
        context = functools.partial(sdpa_kernel, [backend])
        found[f"PyTorch SDPA {name}"] = [Way(functools.partial(sdpa, case, backend, False), context=context)]
        if can_fold:
            folded = functools.partial(sdpa, case, backend, True)
            found[f"PyTorch SDPA {name}, heads folded"] = [Way(folded, context=context)]
    if not on_gpu:
        foldings = {"": False, ", heads folded": True} if can_fold else {"": False}
        for name, engines in ENGINES.items():
            found[name] = [
                Way(functools.partial(cpu_engine, case, engine, folded), detail + note, has_own_f16=name == "ggml")
                for detail, engine in engines.items()
                for note, folded in foldings.items()
            ]
    if on_gpu and not case.is_even:
        found["PyTorch varlen flash"] = [Way(functools.partial(varlen_flash, case))]
        found["PyTorch varlen cuDNN"] = [Way(functools.partial(varlen_cudnn, case, False))]
        if case.group > 1 and not case.is_decode:
            found["PyTorch varlen cuDNN, KV heads repeated"] = [Way(functools.partial(varlen_cudnn, case, True))]
    return found | {
        "PyTorch FlexAttention": [Way(functools.partial(flex, case))],
        "FlashAttention-3": [Way(functools.partial(flash_attention, case, "flash_attn_interface", -1))],
        "FlashAttention-4": [Way(functools.partial(flash_attention, case, "flash_attn.cute", None))],
        "xFormers": [Way(functools.partial(xformers, case))],
    }
