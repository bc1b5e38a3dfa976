"""Makes `from_pretrained` read sparse tensors: as sparse layers where the model has linear ones, else as dense."""

import copy
import re
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key
from transformers.integrations.accelerate import get_device

from .._linear import BlockSparseLinear
from .._parts import BsrParts
from .._pruning import by_magnitude
from . import stored
from .layers import is_linear, stand_in, stored_weight


class _Targets(NamedTuple):
    """The model's tensors that one of the checkpoint's goes into."""

    names: list[str]
    # Whether it is split, joined or reordered on the way.
    is_converted: bool


class _DenseSlice:
    """Stands in for a slice of a file, so that only the tensors in flight are dense."""

    def __init__(self, parts: BsrParts) -> None:
        self.parts = parts

    def __getitem__(self, index: Any) -> Tensor:
        return self.parts.to_dense()[index].contiguous()

    def get_shape(self) -> list[int]:
        return list(self.parts.shape)

    def is_floating_point(self) -> bool:
        return True


def _targets(model: Any, names: set[str], rules: list[Any], own: dict[str, Tensor]) -> dict[str, _Targets]:
    """As Transformers finds them. Some rules depend on the names that came before."""
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    targets = {}
    for name in sorted(names, key=dot_natural_key):
        target, pattern = rename_source_key(name, renamings, converters, model.base_model_prefix, own)
        if target not in own and name in own:
            target, pattern = rename_source_key(name, [], [], model.base_model_prefix, own)
        all_targets = [target]
        if pattern is not None:
            first, *others = next(rule.target_patterns for rule in converters if pattern in rule.source_patterns)
            all_targets += [target.replace(first, other) for other in others]
        targets[name] = _Targets([target for target in all_targets if target in own], pattern is not None)
    return targets


def _layer_of(model: Any, weight_name: str) -> Any:
    return model.get_submodule(weight_name.removesuffix(".weight"))


def _replaceable_layer(model: Any, name: str, settings: Any) -> nn.Module | None:
    """The linear layer whose weight this is, if nothing needs it dense."""
    tied = getattr(model, "all_tied_weights_keys", {})
    if not name.endswith(".weight") or name in tied or name in tied.values():
        return None
    layer = _layer_of(model, name)
    if isinstance(layer, BlockSparseLinear):
        return layer
    is_offloaded = settings.device_map is not None and get_device(settings.device_map, name) == "disk"
    is_quantizing = settings.hf_quantizer is not None and not settings.hf_quantizer.pre_quantized
    return None if is_offloaded or is_quantizing or settings.device_mesh is not None or not is_linear(layer) else layer


def _put_in(model: Any, name: str, parts: BsrParts, settings: Any) -> None:
    layer = _layer_of(model, name)
    # Some layers stay in float32 whatever the model's type.
    planned = (dtype for glob, dtype in (settings.dtype_plan or {}).items() if re.search(glob.replace("*", ".*"), name))
    dtype = next(planned, layer.weight.dtype)
    device = get_device(settings.device_map, name, valid_torch_device=True)
    indices = (parts.indices[0].to(device), parts.indices[1].to(device))
    values = parts.values.to(device, dtype if parts.scales is None else None)
    sparse = stand_in(layer, parts._replace(values=values, indices=indices))
    if parts.scales is not None:
        sparse.wide_dtype = dtype
    if isinstance(layer, BlockSparseLinear):
        sparse.__class__ = type(layer)
        sparse.activation = layer.activation
    for part in (sparse.values, *sparse.buffers()):
        part._is_hf_initialized = True  # type: ignore[attr-defined]
    model.set_submodule(name.removesuffix(".weight"), sparse)


def _sparse_tensors(model: Any, state: dict[str, Any], rules: list[Any]) -> dict[str, _Targets]:
    own = model.state_dict()
    names = stored.dense_names(state)
    parts = {part for name in names for part in stored.part_names(name)}
    targets = _targets(model, (state.keys() - parts) | set(names), rules, own)
    # A model may have indices of its own under such names.
    return {name: targets[name] for name in names if name in state or targets[name].names}


def load(load_dense: Callable[..., Any], model: Any, state: dict[str, Any], settings: Any, offloaded: Any) -> Any:
    """`load_dense` is Transformers' step that puts a state into a model, and `offloaded` lists tensors on disk."""
    if not stored.dense_names(state):
        return _expect_whole_layers(model, load_dense(model, state, settings, offloaded))
    rules = copy.deepcopy(settings.weight_mapping or [])
    state = dict(state)
    loaded = []
    converted: dict[str, tuple[int, int]] = {}
    made_dense = []
    for name, targets in _sparse_tensors(model, state, rules).items():
        parts = stored.read(state, name)
        for key in (name, *stored.part_names(name)):
            state.pop(key, None)
        layers = [target for target in targets.names if _replaceable_layer(model, target, settings) is not None]
        # Transformers judges a shape that differs, since it may have been told to make a new head.
        if layers and not targets.is_converted and parts.shape == _layer_of(model, layers[0]).weight.shape:
            _put_in(model, layers[0], parts, settings)
            loaded.append(layers[0])
            continue
        state[name] = _DenseSlice(parts)
        converted |= dict.fromkeys(
            layers if targets.is_converted else (), (parts.values.shape[1], parts.values.shape[2])
        )
        made_dense += [target for target in targets.names if target not in layers]
    for name in made_dense if offloaded else ():
        # The checkpoint has no dense tensor to point at.
        offloaded.pop(name, None)

    report, offloaded = load_dense(model, state, settings, offloaded)
    report.missing_keys -= {key for name in loaded for key in (name, *stored.part_names(name))}
    # The rules that were used are undone when the model is saved.
    model._weight_conversions = [
        rule for rule, tried in zip(settings.weight_mapping or [], rules, strict=True) if tried.was_used()
    ]
    for name, block in converted.items():
        weight = stored_weight(_layer_of(model, name))
        if not weight.is_meta:
            _put_in(model, name, by_magnitude(weight, block, None), settings)
    if made_dense:
        warnings.warn(
            f"{len(set(made_dense))} pruned weights, such as {made_dense[0]}, are loaded with their zeros: the "
            "results are the same, but they are no faster, and training fills the zeros",
            stacklevel=1,
        )
    return _expect_whole_layers(model, (report, offloaded))


def _expect_whole_layers(model: Any, result: Any) -> Any:
    """Nothing can initialise the indices of a sparse layer that the model's own code made."""
    for name, layer in model.named_modules():
        is_blank = isinstance(layer, BlockSparseLinear) and layer.col_indices.is_meta and "_hf_hook" not in vars(layer)
        if is_blank and f"{name}.col_indices" in result[0].missing_keys:
            raise ValueError(f"{name} is a sparse layer, and the checkpoint has no blocks for it")
    return result
