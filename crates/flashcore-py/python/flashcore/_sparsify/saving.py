"""Makes `save_pretrained` write a model's sparse layers so that they load as they are, or refuse."""

import contextlib
import copy
import re
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.initialization import no_init_weights

from .._linear import BlockSparseLinear
from .._parts import BsrParts
from .._pruning import by_magnitude
from . import stored
from .layers import is_linear, is_transposed

State = dict[str, Tensor]
# PyTorch's wrappers for sharding and recomputation leave their names out of a state.
_WRAPPERS = re.compile(r"_(fsdp|checkpoint)_wrapped_module\.|\._(fsdp|checkpoint)_wrapped_module$")


def _sparse_layers(model: nn.Module) -> dict[str, BlockSparseLinear]:
    modules = model.named_modules()
    return {_WRAPPERS.sub("", name): layer for name, layer in modules if isinstance(layer, BlockSparseLinear)}


def _as_it_would_be_built(model: Any) -> nn.Module | None:
    """The model that `from_pretrained` starts from. There is none if its class needs more than a configuration."""
    config = copy.deepcopy(model.config)
    # As for a quantized model, which is always built on the meta device.
    contexts = model.get_init_context(torch.float32, True, False, False, config)
    with contextlib.ExitStack() as stack:
        for context in (*contexts, no_init_weights(), torch.random.fork_rng([]), warnings.catch_warnings()):
            stack.enter_context(context)
        warnings.simplefilter("ignore")
        try:
            return type(model)(config)
        except Exception:
            return None


def _difference(layer: BlockSparseLinear, own: nn.Module | None) -> str | None:
    """From the module that the model's code has in its place."""
    if layer.activation != (own.activation if isinstance(own, BlockSparseLinear) else None):
        return f"its fused activation is {layer.activation}"
    if type(layer).forward not in (BlockSparseLinear.forward, getattr(type(own), "forward", None)):
        return "its class has a `forward` of its own"
    if own is None:
        return None
    if not isinstance(own, BlockSparseLinear) and not is_linear(own):
        return f"the model's code has a {type(own).__name__} there, which is no plain linear layer"
    sizes = list(own.weight.shape)[:: -1 if is_transposed(own) else 1]  # type: ignore[arg-type]
    if sizes != [layer.out_features, layer.in_features]:
        return f"it has {layer.out_features} outputs and {layer.in_features} inputs, and the model's code {sizes}"
    if (layer.bias is None) != (own.bias is None):
        return "it has no bias, and the model's code has one" if layer.bias is None else "the model's code has no bias"
    return None


def check_layers(model: Any) -> list[str]:
    """Refuses sparse layers that would load as something else. Names those whose weight lies the other way round."""
    layers = _sparse_layers(model)
    # With adapters, only they are saved.
    if not layers or getattr(model, "_hf_peft_config_loaded", False):
        return []
    built = _as_it_would_be_built(model)
    modules = {} if built is None else dict(built.named_modules(remove_duplicate=False))
    for name, layer in layers.items():
        is_foreign = built is not None and name not in modules
        if cause := "the model's code has no such module" if is_foreign else _difference(layer, modules.get(name)):
            raise ValueError(f"the sparse layer {name} would not load as it is, so nothing is saved: {cause}")
    return [
        name
        for name, layer in layers.items()
        if name in modules and layer.is_transposed != is_transposed(modules[name])
    ]


def as_the_model_keeps_them(model: Any, state: State) -> State:
    """A layer that was made by hand has `[out, in]`, also where GPT-2 has `[in, out]`."""
    for name in check_layers(model):
        weight = f"{name}.weight"
        state |= stored.tensors_of(_transposed(stored.read(state, weight)), weight, state[weight].dtype)
    return state


def _transposed(parts: BsrParts) -> BsrParts:
    """The same blocks, each transposed, in the block-row order of the transposed matrix."""
    values, (_, columns), (height, width) = parts[:3]
    new_rows, order = columns.sort(stable=True)
    starts = torch.searchsorted(new_rows, torch.arange(-(-width // values.shape[2]) + 1, device=columns.device))
    scales = None if parts.scales is None else parts.scales[order]
    indices = (starts, parts.block_rows()[order])
    return BsrParts(values[order].mT.contiguous(), indices, (width, height), False, None, scales)


def in_original_format(revert: Callable[[Any, State], State], model: Any, state: State) -> State:
    """Transformers renames, splits and joins tensors as it saves them, by rules that know only dense weights."""
    layers = {f"{name}.weight": layer for name, layer in _sparse_layers(model).items()}
    keys = {name: [name, *stored.part_names(name)] for name in layers}
    # An offloaded model is saved a shard at a time.
    names = [name for name in layers if any(key in state for key in keys[name])]
    if not names:
        return revert(model, state)
    sparse_keys = {key for name in names for key in keys[name]}
    dense = {key: tensor for key, tensor in state.items() if key not in sparse_keys}

    # Zeros that take no memory show what becomes of each weight: one that is only renamed comes out as the same object.
    zeros = {}
    for name in names:
        values, _, _, shape, _ = (state.get(key) for key in stored.part_names(name))
        zero = torch.zeros(()) if values is None else values.new_zeros((), dtype=layers[name].wide_dtype)
        zeros[name] = zero.expand(layers[name].weight.shape if shape is None else shape.tolist())
    result = revert(model, dense | zeros)
    kept = {id(tensor) for tensor in result.values()}
    if converted := {name: stored.read(state, name) for name in names if id(zeros[name]) not in kept}:
        if quantized := [name for name, parts in converted.items() if parts.scales is not None]:
            cause = "Transformers splits or joins it as it saves; pass save_original_format=False"
            raise NotImplementedError(f"the quantized {quantized[0]} would not keep its scales: {cause}")
        with_zeros = result
        result = revert(model, dense | zeros | {name: parts.to_dense() for name, parts in converted.items()})
        _, height, width = next(iter(converted.values())).values.shape
        for key, tensor in list(result.items()):
            if tensor.dim() == 2 and tensor is not with_zeros[key] and not tensor.equal(with_zeros[key]):
                result |= stored.tensors_of(by_magnitude(tensor, (height, width), None), key, tensor.dtype)

    name_of = {id(zeros[name]): name for name in names}
    for new_name, tensor in list(result.items()):
        if id(tensor) in name_of:
            del result[new_name]
            renamed = zip(keys[name_of[id(tensor)]], [new_name, *stored.part_names(new_name)], strict=True)
            result |= {new: state[old] for old, new in renamed if old in state}
    return result
