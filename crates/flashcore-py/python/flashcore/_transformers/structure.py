"""Which keys each query sees, in the terms that the kernels take."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._call import Call


class Structure(NamedTuple):
    """A query sees the keys that every field shows it. They mean what those of a `Call` do."""

    before: int = -1
    after: int = -1
    bottom_right: bool = False
    kv_starts: Tensor | None = None
    kv_lens: Tensor | None = None
    # bool, and broadcasts to `[batch, 1, queries, keys]`: what the other fields cannot say.
    visible: Tensor | None = None
    # Where each document starts in the flattened batch. Queries and keys are then the same tokens.
    documents: Tensor | None = None

    def restrict(self, call: Call) -> Call:
        """`call` has no window or lengths, and its mask is a bias or None. With documents its tensors get packed."""
        mask = call.mask
        if self.visible is not None:
            mask = self.visible if mask is None else torch.where(self.visible, mask, -torch.inf)
        inputs = {**call.inputs, "kv_starts": self.kv_starts, "kv_lens": self.kv_lens}
        call = call._replace(
            mask=mask, inputs=inputs, bottom_right=self.bottom_right, before=self.before, after=self.after
        )
        if self.documents is None:
            return call
        call = call._replace(q=call.q.flatten(0, 1), k=call.k.flatten(0, 1), v=call.v.flatten(0, 1))
        return call.with_inputs(cu_seqlens_q=self.documents, cu_seqlens_k=self.documents)

    def dense(self, shape: torch.Size, device: torch.device) -> Tensor:
        """As one bool for each of `[batch, 1, queries, keys]`."""
        batch, _, query_count, key_count = shape
        keys = torch.arange(key_count, device=device)
        ends = key_count if self.kv_lens is None else self.kv_lens.view(-1, 1, 1, 1)
        places = torch.arange(query_count, device=device).view(-1, 1)
        if self.bottom_right:
            places = places + (ends - query_count)

        seen = keys < ends
        if self.kv_starts is not None:
            seen = seen & (keys >= self.kv_starts.view(-1, 1, 1, 1))
        if self.before >= 0:
            seen = seen & (keys >= places - self.before)
        if self.after >= 0:
            seen = seen & (keys <= places + self.after)
        if self.visible is not None:
            seen = seen & self.visible
        if self.documents is not None:
            tokens = torch.arange(batch * key_count, dtype=torch.int32, device=device)
            owners = torch.searchsorted(self.documents, tokens, right=True).view(batch, 1, 1, key_count)
            seen = seen & (owners == owners.mT)
        return seen.expand(shape)
