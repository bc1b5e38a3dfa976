"""The operators that write to a cache of keys and values."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, get_num_threads
from torch.autograd.graph import increment_version

from . import _native
from ._errors import rename_argument
from ._routing import DIRECT, expect_tensors, route_of

# An update's own names, which follow those of the attention call.
_ALIASES = " q=k new_k=k new_v=v k=k_cache v=v_cache cu_seqlens_q=cu_seqlens_k_new"


class Update(NamedTuple):
    """The arguments of the operators that append, which `cache.rs` reads in this order."""

    k_cache: Tensor
    v_cache: Tensor
    k: Tensor
    v: Tensor
    # It already counts the new keys, except in `append_after`.
    kv_lens: Tensor
    page_table: Tensor | None
    # Where each sequence starts in packed `k` and `v`.
    cu_seqlens_new: Tensor | None = None
    aliases: str = ""
    k_scale: Tensor | None = None
    v_scale: Tensor | None = None
    # The rest count only beside these two.
    rotary_cos: Tensor | None = None
    rotary_sin: Tensor | None = None
    rotary_interleaved: bool = False
    queries_share_position: bool = False
    # Each new token's, where that is not its place in the cache.
    positions: Tensor | None = None
    q: Tensor | None = None
    rotated_q: Tensor | None = None


def _run(update: Update, new_lens: Tensor | None = None) -> None:
    try:
        if not _native.append(get_num_threads(), update, new_lens):
            # Rows are written in no order, so new ones that lie in the cache are first copied out of it.
            q = None if update.q is None else update.q.clone()
            _native.append(get_num_threads(), update._replace(k=update.k.clone(), v=update.v.clone(), q=q), new_lens)
    except (TypeError, ValueError) as error:
        rename_argument(error, update.aliases + _ALIASES)
        raise


def _define(name: str, field_count: int, written: tuple[str, ...]) -> Callable[..., None]:
    """An operator that takes the first fields of an `Update`."""

    def compute(*fields: Any) -> None:
        _run(Update(*fields))

    # PyTorch infers the operator's schema from this.
    parameters = list(inspect.signature(Update).parameters.values())[:field_count]
    compute.__signature__ = inspect.Signature(parameters, return_annotation=None)  # type: ignore[attr-defined]
    return torch.library.custom_op(name, compute, mutates_args=written)


_CACHES = ("k_cache", "v_cache")
# PyTorch 2.10 fails on a written argument that is left at its default, so queries need an operator of their own.
_FIELDS_WITHOUT_QUERIES = Update._fields.index("q")
_operator = _define("flashcore::append", _FIELDS_WITHOUT_QUERIES, _CACHES)
_rotating_operator = _define("flashcore::append_and_rotate", len(Update._fields), (*_CACHES, "rotated_q"))


def append(update: Update) -> None:
    if route_of(update.k_cache, update.v_cache, update.k, update.v, update.q) == DIRECT:
        _run(update)
        increment_version(update[:2])
    elif update.rotated_q is None:
        _operator(*update[:_FIELDS_WITHOUT_QUERIES])
    else:
        _rotating_operator(*update)


def append_after(route: int, update: Update) -> Tensor:
    """As `append`, after the first `kv_lens` keys. It returns the lengths that count the new ones."""
    if route == DIRECT:
        new_lens = torch.empty_like(update.kv_lens)
        _run(update, new_lens)
        increment_version(update[:2])
        return new_lens
    added = update.k.shape[1] if update.cu_seqlens_new is None else update.cu_seqlens_new.diff()
    # A length that was bad stays so.
    new_lens = torch.where(update.kv_lens < 0, update.kv_lens, update.kv_lens + added)
    append(update._replace(kv_lens=new_lens))
    return new_lens


def _copy_pages(cache: Tensor, pairs: Tensor) -> None:
    _native.copy_pages(get_num_threads(), cache, pairs)


_copy_operator = torch.library.custom_op("flashcore::copy_pages", _copy_pages, mutates_args=("cache",))


def copy_pages(cache: Tensor, pairs: Tensor) -> None:
    """Copies whole pages within `cache`, whose first axis counts them, as when a sequence forks.

    `pairs` is int32, `[copies, 2]`: from which page to which. A pair with a -1 does nothing. No pair may write a page
    that another reads or writes.

    >>> cache = torch.arange(3.0).view(3, 1)
    >>> flashcore.copy_pages(cache, torch.tensor([[2, 0]], dtype=torch.int32))
    >>> cache.flatten()
    tensor([2., 1., 2.])
    """
    expect_tensors(cache=cache, pairs=pairs)
    if route_of(cache, pairs) == DIRECT:
        _copy_pages(cache, pairs)
        increment_version(cache)
    else:
        _copy_operator(cache, pairs)


def check_lengths() -> None:
    """Waits for the GPUs, and raises ValueError if any call has met a length or page out of range there.

    That sequence's output was NaN. Without this check, the first call on that GPU after the fault was found raises the
    error. On the CPU the call itself raises it.
    """
    _native.check_lengths()
