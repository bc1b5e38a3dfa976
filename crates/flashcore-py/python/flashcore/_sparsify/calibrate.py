"""Prunes a model's layers by their effect on sample inputs.

Layers are taken a stage at a time, in the order that they run. Each is fitted to give the dense model's outputs from
the inputs that it gets once the earlier stages are pruned, so it makes up for some of their error. Nothing is assumed
about how the model is built: it is simply run, up to the end of the stage.
"""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._linear import BlockSparseLinear
from .._pruning import by_magnitude, parts_at
from .fit import Moments, fit
from .layers import is_transposed, stand_in, stored_weight

# Each stage runs the model twice more. A large model gets more stages, so that their moments fit in this much memory.
STAGES = 8
MOMENT_BYTES = 4 << 30

Layers = Mapping[str, nn.Module]


class _StageDone(Exception):
    """Ends a run of the model early."""


def _run(model: nn.Module, batch: Any) -> None:
    device = next(model.parameters()).device

    def moved(value: Any) -> Any:
        return value.to(device) if isinstance(value, Tensor) else value

    with contextlib.suppress(_StageDone):
        if isinstance(batch, Mapping):
            model(**{key: moved(value) for key, value in batch.items()})
        elif isinstance(batch, tuple | list):
            model(*map(moved, batch))
        else:
            model(moved(batch))


@contextlib.contextmanager
def _watching(layers: Layers, see: Callable[[str, Tensor], None]) -> Iterator[None]:
    with contextlib.ExitStack() as hooks:
        for name, layer in layers.items():

            def hook(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], name: str = name) -> None:
                see(name, [*args, *kwargs.values()][0])

            hooks.enter_context(layer.register_forward_pre_hook(hook, with_kwargs=True))
        yield


@contextlib.contextmanager
def _replaced(model: nn.Module, layers: Layers) -> Iterator[None]:
    originals = {name: model.get_submodule(name) for name in layers}
    try:
        for name, layer in layers.items():
            model.set_submodule(name, layer)
        yield
    finally:
        for name, layer in originals.items():
            model.set_submodule(name, layer)


def _matrix(layer: nn.Module) -> Tensor:
    """Its weight as `[out, in]`."""
    return stored_weight(layer).T if is_transposed(layer) else stored_weight(layer)


def _stages(layers: Layers, calls: list[str]) -> Iterator[list[str]]:
    names = list(dict.fromkeys([*calls, *layers]))
    stage: list[str] = []
    used_bytes = 0
    for name in names:
        needed_bytes = 8 * _matrix(layers[name]).shape[1] ** 2
        if stage and (len(stage) * STAGES >= len(names) or used_bytes + needed_bytes > MOMENT_BYTES):
            yield stage
            stage = []
            used_bytes = 0
        stage.append(name)
        used_bytes += needed_bytes
    yield stage


def _inputs(model: nn.Module, batch: Any, stage: Layers, last: str | None) -> dict[str, list[Tensor]]:
    """What each call of the stage's layers gets, up to the layer `last`."""
    seen: dict[str, list[Tensor]] = {name: [] for name in stage}
    mask = batch.get("attention_mask") if isinstance(batch, Mapping) else None

    def see(name: str, x: Tensor) -> None:
        if isinstance(mask, Tensor) and mask.shape == x.shape[:-1]:
            x = x[mask.to(x.device).bool()]
        # The model may go on to change it in place.
        seen[name].append(x.reshape(-1, x.shape[-1]).to(torch.float32, copy=True))
        if name == last:
            raise _StageDone

    with _watching(stage, see):
        _run(model, batch)
    return seen


def _moments(
    model: nn.Module, batches: list[Any], stage: Layers, pruned: Layers, last: str | None
) -> dict[str, Moments]:
    moments = {
        name: Moments.zeros(_matrix(layer).shape[1], stored_weight(layer).device) for name, layer in stage.items()
    }
    for batch in batches:
        dense = _inputs(model, batch, stage, last)
        with _replaced(model, pruned):
            own = _inputs(model, batch, stage, last) if pruned else dense
        for name in stage:
            for call, x in enumerate(own[name]):
                # A router may have sent other tokens to this layer in the dense model.
                partner = dense[name][call] if call < len(dense[name]) else x
                moments[name].add(x, partner if partner.shape == x.shape else x)
    return moments


@torch.no_grad()
def calibrate(
    model: nn.Module, layers: Layers, batches: list[Any], block: tuple[int, int], density: float
) -> dict[str, BlockSparseLinear]:
    """The stand-in for each of the layers. The model is in evaluation mode, and is left as it was."""
    calls: list[str] = []
    with _watching(layers, lambda name, _: calls.append(name)):
        _run(model, batches[0])
    pruned: dict[str, BlockSparseLinear] = {}
    unseen = []
    for names in _stages(layers, calls):
        # With layers that run twice, or only for some inputs, a stage has no certain end.
        last = names[-1] if all(calls.count(name) == 1 for name in names) else None
        moments = _moments(model, batches, {name: layers[name] for name in names}, pruned, last)
        for name in names:
            if moments[name].samples == 0:
                unseen.append(name)
            pruned[name] = _fitted(name, layers[name], moments.pop(name), block, density)
    if unseen:
        message = f"calibration: it reaches no input of {len(unseen)} layers, such as {unseen[0]}"
        warnings.warn(f"{message}, so they keep their largest blocks", stacklevel=4)
    return pruned


def _fitted(name: str, layer: nn.Module, moments: Moments, block: tuple[int, int], density: float) -> BlockSparseLinear:
    if not (moments.own.isfinite().all() and moments.with_dense.isfinite().all()):
        raise ValueError(f"calibration: the inputs of {name} are not finite")
    stored_block = (block[1], block[0]) if is_transposed(layer) else block
    if not moments.own.any():
        return stand_in(layer, by_magnitude(stored_weight(layer), stored_block, density))
    weight, kept = fit(_matrix(layer), moments, block, density)
    if is_transposed(layer):
        return stand_in(layer, parts_at(weight.T, stored_block, kept.T))
    return stand_in(layer, parts_at(weight, block, kept))
