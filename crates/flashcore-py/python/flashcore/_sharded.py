"""DTensors: each process works on its own sequences, heads or columns, and the kernels see plain tensors.

Sharding of any other kind, or one that does not divide evenly, is gathered first.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ._call import INPUT_AXES, Call, flatten, unflatten

_BATCH, _HEADS, _INNER, _COLUMNS = "batch", "heads", "inner", "columns"
# Which axis of a tensor each kind of cut divides, from the last. One that is missing or of length 1 broadcasts.
Axes = dict[str, int]

_CUT_OF_AXIS = {"b": _BATCH, "h": _HEADS}
_OPTIONAL_AXES: dict[str, Axes] = {
    name: {_CUT_OF_AXIS[axis]: at - len(axes) for at, axis in enumerate(axes) if axis in _CUT_OF_AXIS}
    for name, axes in INPUT_AXES.items()
}
_PRODUCT_AXES: dict[str, Axes] = {
    "mat_a": {_INNER: -1},
    "mat_b": {_INNER: -2, _COLUMNS: -1},
    "offs": {},
    "bias": {_COLUMNS: -1},
    "gather": {},
}


def is_dtensor(tensor: object) -> bool:
    """Importing the class takes a second."""
    return type(tensor).__name__ == "DTensor"


def is_sharded(call: Call) -> bool:
    return is_dtensor(call.q) or is_dtensor(call.k) or is_dtensor(call.v)


def attend_sharded(
    call: Call, attend_with_lse: Callable[[Call, bool], tuple[Tensor, Tensor]], follows_autocast: bool
) -> tuple[Tensor, Tensor]:
    """A plain tensor beside DTensors counts as replicated."""
    from torch.distributed.tensor import DTensor

    first: Any = next(tensor for tensor in call[:3] if is_dtensor(tensor))
    mesh = first.device_mesh
    axes = _axes_of(call)
    cuts = _cuts(call, axes, mesh)
    tensors, names, *options = flatten(call)
    named = zip(names.split(), tensors, strict=True)
    local = unflatten([_local_part(name, x, axes.get(name, {}), cuts, mesh) for name, x in named], names, *options)
    if call.dropout and not call.has("dropout_seed"):
        local = local.with_inputs(dropout_seed=_seed_of_shard(cuts, mesh, local.q.device))
    out, lse = attend_with_lse(local, follows_autocast)
    return (
        DTensor.from_local(out, mesh, _placements(call.q.shape, axes["q"], cuts), run_check=False),
        DTensor.from_local(lse, mesh, _lse_placements(lse, cuts), run_check=False),
    )


def _axes_of(call: Call) -> dict[str, Axes]:
    batched = {_BATCH: -4, _HEADS: -3 if call.heads_first else -2}
    q = {_HEADS: -2} if call.has("cu_seqlens_q") else batched
    kv = {_HEADS: -2} if call.has("cu_seqlens_k") or call.has("page_table") else batched
    return {"q": q, "k": kv, "v": kv, **_OPTIONAL_AXES}


def _cuts(call: Call, axes: dict[str, Axes], mesh: Any) -> list[str | None]:
    """What each axis of the mesh divides, if anything. It follows the queries."""
    from torch.distributed.tensor import Shard

    q: Any = call.q
    # A rule reads the numbers of sequences and heads, which would start again in each shard.
    if not is_dtensor(q) or call.rules or any(x.dim() < 3 for x in call[:3]):
        return [None] * mesh.ndim
    # The lengths that a cut has to divide. A single head of keys serves every shard.
    lengths = {_HEADS: [q.shape[axes["q"][_HEADS]]]}
    if (kv_heads := call.k.shape[axes["k"][_HEADS]]) > 1:
        lengths[_HEADS].append(kv_heads)
    if q.dim() == 4 and not call.has("cu_seqlens_q") and not call.has("cu_seqlens_k"):
        lengths[_BATCH] = [q.shape[0]]

    cuts: list[str | None] = []
    for mesh_axis, placement in enumerate(q.placements):
        count = mesh.size(mesh_axis)
        cuts.append(None)
        for cut in lengths:
            is_along = type(placement) is Shard and placement.dim % q.dim() == axes["q"][cut] % q.dim()
            if is_along and all(length % count == 0 for length in lengths[cut]):
                lengths[cut] = [length // count for length in lengths[cut]]
                cuts[-1] = cut
    return cuts


def _placements(shape: torch.Size, axes: Axes, cuts: list[str | None]) -> list[Any]:
    from torch.distributed.tensor import Replicate, Shard

    own = {cut: len(shape) + axis for cut, axis in axes.items() if -axis <= len(shape) and shape[axis] != 1}
    return [Shard(own[cut]) if cut in own else Replicate() for cut in cuts]


def _lse_placements(lse: Tensor, cuts: list[str | None]) -> list[Any]:
    """It is `[batch, heads, queries]` or `[heads, tokens]`."""
    from torch.distributed.tensor import Replicate, Shard

    return [Replicate() if cut is None else Shard(0 if cut == _BATCH else lse.dim() - 2) for cut in cuts]


def _local_part(name: str, tensor: Any, axes: Axes, cuts: list[str | None], mesh: Any) -> Tensor:
    from torch.distributed.tensor import DTensor, Partial, Replicate

    if not is_dtensor(tensor):
        tensor = DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim, run_check=False)
    elif tensor.device_mesh != mesh:
        raise ValueError(f"{name}: expected the device mesh of the other tensors")
    placements = _placements(tensor.shape, axes, cuts)
    # What all shards read has the sum of their gradients.
    of_gradient = [
        Partial() if cut is not None and placement.is_replicate() else placement
        for placement, cut in zip(placements, cuts, strict=True)
    ]
    part = tensor.redistribute(mesh, placements).to_local(grad_placements=of_gradient)
    # The result of a collective may still be on its way.
    return part.wait() if hasattr(part, "wait") and not part.requires_grad else part


def _seed_of_shard(cuts: list[str | None], mesh: Any, device: torch.device) -> Tensor:
    """Processes often draw the same numbers. Replicas have to drop the same weights, and shards other ones."""
    shard = 0
    for axis, cut in enumerate(cuts):
        if cut is not None:
            shard = shard * mesh.size(axis) + mesh.get_local_rank(axis)
    return torch.randint(torch.iinfo(torch.int32).max, (2,), dtype=torch.int32, device=device) ^ shard


def multiply_sharded(
    grouped: Callable[..., Tensor], tensors: tuple[Any, ...], activation: str, gated: bool, out_dtype: Any
) -> Tensor:
    """A grouped product of `tensors`: factors, offsets, bias and rows. Weights may be cut by rows or columns."""
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    _, b, _, bias, _ = tensors
    mesh = next(tensor for tensor in tensors if is_dtensor(tensor)).device_mesh
    cuts: list[str | None] = [None] * mesh.ndim
    if is_dtensor(b) and b.dim() == 3 and not gated:
        for axis, placement in enumerate(b.placements):
            if placement == Shard(2) and b.shape[2] % mesh.size() == 0:
                cuts[axis] = _COLUMNS
            elif placement == Shard(1) and b.shape[1] % mesh.size() == 0 and bias is None and not activation:
                cuts[axis] = _INNER
    parts = [
        None if tensor is None else _local_part(name, tensor, axes, cuts, mesh)
        for tensor, (name, axes) in zip(tensors, _PRODUCT_AXES.items(), strict=True)
    ]
    results = {_COLUMNS: Shard(1), _INNER: Partial(), None: Replicate()}
    out = grouped(*parts, activation, gated, out_dtype)
    return DTensor.from_local(out, mesh, [results[cut] for cut in cuts], run_check=False)
