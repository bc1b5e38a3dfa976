"""Traces a user's functions into a call."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, get_num_threads

from .. import _native
from .._call import TABLES, Call
from .blocks import as_lists, blocks_of
from .functions import convert
from .symbol import Symbol, node_of
from .trace import Kind, Node, Trace

Rule = Callable[..., Any]
# The block of PyTorch's mask that hides nothing, whatever the lengths.
_UNBOUNDED_BLOCK = 1 << 30


def _places(trace: Trace) -> list[Symbol]:
    return [Symbol(trace.add(name, Kind.INT, least=0)) for name in ("sequence", "head", "query", "key")]


def _traced_score(trace: Trace, score_mod: Rule) -> Node | None:
    score = Symbol(trace.add("score", Kind.FLOAT))
    result = convert(node_of(trace, score_mod(score, *_places(trace))), Kind.FLOAT)
    return None if result.step == score.node.step else result


def _traced_mask(trace: Trace, mask_mod: Rule) -> Node:
    result = node_of(trace, mask_mod(*_places(trace)))
    if result.kind != Kind.BOOL:
        raise TypeError(f"mask_mod: expected it to give a bool, got {result.kind.name.lower()}")
    return result


def with_rules(call: Call, score_mod: Rule | None, mask_mod: Rule | None, block_mask: Any) -> Call:
    """`block_mask` is PyTorch's `BlockMask`, which has a mask function of its own, or None."""
    if torch.compiler.is_compiling():
        # The compiler cannot follow the stand-ins.
        traced: Call = torch.compiler.disable(_with_rules)(call, score_mod, mask_mod, block_mask)
        return traced
    return _with_rules(call, score_mod, mask_mod, block_mask)


def _with_rules(call: Call, score_mod: Rule | None, mask_mod: Rule | None, block_mask: Any) -> Call:
    if block_mask is not None:
        if not hasattr(block_mask, "kv_num_blocks"):
            raise TypeError(f"block_mask: expected a BlockMask, got {type(block_mask).__name__}")
        if mask_mod is not None:
            raise ValueError("mask_mod: expected None beside a BlockMask, which has its own")
        mask_mod = block_mask.mask_mod
        call = _with_blocks(call, block_mask)
    trace = Trace(call.q.device)
    score = None if score_mod is None else _traced_score(trace, score_mod)
    mask = None if mask_mod is None else _traced_mask(trace, mask_mod)
    if mask is not None and mask.constant:
        mask = None
    if score is None and mask is None:
        return call
    tables: dict[str, Any] = dict(zip(TABLES, trace.tables, strict=False))
    return call._replace(rules=trace.text(score, mask), rule_scalars=trace.scalars or None, **tables)


def _with_blocks(call: Call, block_mask: Any) -> Call:
    rows, columns = block_mask.BLOCK_SIZE
    if rows == columns == _UNBOUNDED_BLOCK:
        return call
    is_batched = call.cu_seqlens_q is None and call.cu_seqlens_k is None and call.page_table is None
    if is_batched and call.q.dim() == call.k.dim() == 4:
        axis = 2 if call.heads_first else 1
        lengths = (call.q.shape[axis], call.k.shape[axis])
        if tuple(block_mask.seq_lengths) != lengths:
            raise ValueError(f"block_mask: expected one for lengths {lengths}, got {tuple(block_mask.seq_lengths)}")
    blocks = blocks_of(block_mask)
    return call._replace(block_mask=blocks.open, full_blocks=blocks.full, block_rows=rows, block_columns=columns)


def create_block_mask(
    mask_mod: Rule,
    B: int | None,
    H: int | None,
    Q_LEN: int,
    KV_LEN: int,
    device: torch.device | str | None = None,
    BLOCK_SIZE: int | tuple[int, int] = 128,
    _compile: bool = False,
) -> Any:
    """PyTorch's function of this name, with its result. It takes no memory for each score, and compiles nothing big.

    >>> flashcore.create_block_mask(lambda b, h, i, j: j <= i, None, None, 256, 256, "cpu").to_dense().tolist()
    [[[[1, 0], [1, 1]]]]
    """
    if torch.compiler.is_compiling():
        return torch.compiler.disable(create_block_mask)(mask_mod, B, H, Q_LEN, KV_LEN, device, BLOCK_SIZE)
    # Importing it imports the whole compiler.
    from torch.nn.attention.flex_attention import BlockMask

    like = torch.empty(0, device=device or torch.accelerator.current_accelerator(check_available=True) or "cpu")
    block = (BLOCK_SIZE, BLOCK_SIZE) if isinstance(BLOCK_SIZE, int) else BLOCK_SIZE
    scores = (1 if B is None else B, 1 if H is None else H, Q_LEN, KV_LEN)
    if min(*scores, *block) < 0:
        raise ValueError(f"B, H, Q_LEN, KV_LEN and BLOCK_SIZE: expected no negative size, got {scores} and {block}")
    trace = Trace(like.device)
    text = trace.text(None, _traced_mask(trace, mask_mod))

    def allocate(shape: list[int]) -> Tensor:
        return like.new_empty(shape, dtype=torch.bool)

    tables = _native.classify(get_num_threads(), like, (text, trace.tables, trace.scalars), scores, block, allocate)
    is_open, is_full = (table.expand(*scores[:2], -1, -1) for table in tables)
    lists = (*as_lists(is_open & ~is_full), *as_lists(is_full))
    return BlockMask.from_kv_blocks(*lists, block, mask_mod, seq_lengths=(Q_LEN, KV_LEN))
