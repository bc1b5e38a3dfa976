"""PyTorch's `BlockMask`, to and from the kernels' tables of open and full blocks.

Each table is bool, `[batch or 1, heads or 1, block rows, block columns]`.
"""

from typing import Any

import torch
from torch import Tensor, get_num_threads

from .. import _native
from .._operators import define
from .._routing import is_direct
from .recall import traced
from .symbol import Rule


def _new_tables(
    counts: Tensor, indices: Tensor, full_counts: Tensor | None, full_indices: Tensor | None, columns: int
) -> tuple[Tensor, Tensor]:
    is_open = indices.new_empty((*indices.shape[:-1], columns), dtype=torch.bool)
    return is_open, torch.empty_like(is_open)


def _read_lists(
    counts: Tensor, indices: Tensor, full_counts: Tensor | None, full_indices: Tensor | None, columns: int
) -> tuple[Tensor, Tensor]:
    is_open, is_full = _new_tables(counts, indices, full_counts, full_indices, columns)
    _native.read_block_lists(get_num_threads(), is_open, is_full, counts, indices, full_counts, full_indices)
    return is_open, is_full


_read_lists_operator = define("read_block_lists", _read_lists, _new_tables)


def tables_of(mask: Any) -> tuple[Tensor, Tensor]:
    """They are made anew on the current stream for each call, by one small kernel, so they are never out of date."""
    lists = (mask.kv_num_blocks, mask.kv_indices, mask.full_kv_num_blocks, mask.full_kv_indices)
    for tensor in lists:
        if tensor is not None and tensor.dtype != torch.int32:
            lists = tuple(x if x is None else x.int() for x in lists)  # type: ignore[assignment]
            break
    columns = (mask.seq_lengths[1] + mask.BLOCK_SIZE[1] - 1) // mask.BLOCK_SIZE[1]
    read = _read_lists if is_direct(lists[1]) else _read_lists_operator
    return read(*lists, columns)


def _new_classes(
    like: Tensor, rules: str, tables: list[Tensor], scalars: list[float], scores: list[int], block: list[int]
) -> tuple[Tensor, Tensor]:
    blocks = [(length + side - 1) // side for length, side in zip(scores[2:], block, strict=True)]
    return like.new_empty([*scores[:2], *blocks]), like.new_empty([*scores[:2], *blocks])


def _classify(
    like: Tensor, rules: str, tables: list[Tensor], scalars: list[float], scores: list[int], block: list[int]
) -> tuple[Tensor, Tensor]:
    """`like` is bool. Along an axis that the rule ignores, the blocks are classed only once."""
    found = _native.classify(get_num_threads(), like, (rules, tables, scalars), scores, block, like.new_empty)
    is_open, is_full = _new_classes(like, rules, tables, scalars, scores, block)
    return is_open.copy_(found[0]), is_full.copy_(found[1])


_classify_operator = define("classify_blocks", _classify, _new_classes)


def _as_lists(table: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's count of blocks, and its columns with those first."""
    order = table.to(torch.uint8).argsort(dim=-1, descending=True, stable=True)
    return table.sum(-1, dtype=torch.int32), order.int()


def create_block_mask(
    mask_mod: Rule,
    B: int | None,
    H: int | None,
    Q_LEN: int,
    KV_LEN: int,
    device: torch.device | str | None = None,
    BLOCK_SIZE: int | tuple[int, int] = 128,
    _compile: bool = False,
    separate_full_blocks: bool = True,
    compute_dq_write_order: bool = False,
    dq_kv_order: bool = True,
) -> Any:
    """PyTorch's function of this name, with its result. It takes no memory for each score, and compiles nothing big.

    The last two arguments serve only PyTorch's own kernels. FlashCore's gradients are deterministic without them.

    >>> flashcore.create_block_mask(lambda b, h, i, j: j <= i, None, None, 256, 256, "cpu").to_dense().tolist()
    [[[[1, 0], [1, 1]]]]
    """
    # Importing it imports the whole compiler.
    from torch.nn.attention import flex_attention as stock

    if not isinstance(dq_kv_order, bool):
        raise ValueError(f"dq_kv_order: expected a bool, got {type(dq_kv_order).__name__}")
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    like = torch.empty(0, dtype=torch.bool, device=device)
    block = (BLOCK_SIZE, BLOCK_SIZE) if isinstance(BLOCK_SIZE, int) else tuple(BLOCK_SIZE)
    scores = [1 if B is None else B, 1 if H is None else H, Q_LEN, KV_LEN]
    if any(size < 0 for size in scores):
        raise ValueError(f"B, H, Q_LEN and KV_LEN: expected no negative size, got {scores}")
    if len(block) != 2 or any(side < 1 for side in block):
        raise ValueError(f"BLOCK_SIZE: expected one size or two, each 1 or more, got {BLOCK_SIZE}")

    text, tables, scalars = traced(like.device, None, mask_mod, is_mask_needed=True)
    tables = [table.detach() for table in tables]
    is_open, is_full = _classify_operator(like, text, tables, scalars, scores, list(block))
    partial = _as_lists(is_open & ~is_full if separate_full_blocks else is_open)
    full = _as_lists(is_full) if separate_full_blocks else (None, None)
    mask = stock.BlockMask.from_kv_blocks(*partial, full[0], full[1], (block[0], block[1]), mask_mod, (Q_LEN, KV_LEN))
    # A release of PyTorch without this has no kernel that reads the order.
    if compute_dq_write_order and hasattr(stock, "_compute_dq_write_order_from_block_mask"):
        orders = stock._compute_dq_write_order_from_block_mask(mask, dq_kv_order=dq_kv_order)
        mask.dq_write_order, mask.dq_write_order_full = orders
        mask.dq_kv_order_spt = dq_kv_order
    return mask
