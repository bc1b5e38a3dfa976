"""Chooses the layers that `sparsify` prunes."""

import fnmatch
import warnings
from collections import Counter
from collections.abc import Callable, Iterable

from torch import nn

from .._linear import BlockSparseLinear
from .layers import is_linear
from .stored import VERSION_1_METHOD

Choice = Callable[[str, nn.Module], bool] | Iterable[str] | str | None
# PEFT keeps a layer under this name, inside the one with its adapters.
_ADAPTED = ".base_layer"


def choose(model: nn.Module, choice: Choice) -> dict[str, nn.Module]:
    """The chosen layers, by name."""
    _expect_unquantized(model)
    adapters = _adapters(model)
    modules = {name: module for name, module in model.named_modules() if name and module not in adapters}
    linear = {name: layer for name, layer in modules.items() if is_linear(layer)}
    owners = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
    tied = {
        name
        for name, layer in linear.items()
        if any(owners[own] > 1 for own in layer.parameters(False) if own.dim() > 1)
    }

    if choice is None:
        heads = _heads(model, adapters)
        # PyTorch's attention multiplies by its output layer's weight itself.
        unused = {module.out_proj for module in model.modules() if isinstance(module, nn.MultiheadAttention)}
        names = [name for name, layer in linear.items() if layer not in heads | unused and name not in tied]
        hidden = {name: module for name, module in modules.items() if module not in heads and name not in names}
        _warn_of_dense_weights(model, hidden)
    elif callable(choice):
        names = [name for name, layer in linear.items() if choice(name, layer)]
    else:
        names = _matching(list(linear), [choice] if isinstance(choice, str) else list(choice))
    if not names:
        raise ValueError(f"layers: none of the model's {len(linear)} linear layers is chosen")
    if shared := tied.intersection(names):
        raise ValueError(f"layers: {min(shared)} shares its weight with another module; give it a copy first")
    is_dispatched = any("_hf_hook" in vars(module) for module in model.modules())
    for name in names:
        if is_dispatched and next(linear[name].parameters()).is_meta:
            raise NotImplementedError(f"model: {name} is offloaded; load the model into memory to prune it")
    return {name: linear[name] for name in names}


def _expect_unquantized(model: nn.Module) -> None:
    for module in model.modules():
        config = getattr(vars(module).get("config"), "quantization_config", None)
        method = config.get("quant_method") if isinstance(config, dict) else getattr(config, "quant_method", None)
        if method not in (None, VERSION_1_METHOD):
            raise NotImplementedError(f"model: FlashCore does not prune a quantized model, as this is by {method}")


def _adapters(model: nn.Module) -> set[nn.Module]:
    """What PEFT added, and saves by the names of dense weights."""
    added: set[nn.Module] = set()
    for module in model.modules():
        names = list(getattr(type(module), "adapter_layer_names", ()))
        if type(module).__module__.startswith("peft."):
            names += ["prompt_encoder", "original_module"]
        added.update(inner for name, child in module.named_children() if name in names for inner in child.modules())
    return added


def _heads(model: nn.Module, adapters: set[nn.Module]) -> set[nn.Module]:
    """In one of Transformers' models, the layers beside the base model. In any other, the last with parameters."""
    heads: set[nn.Module] = set()
    judged: set[nn.Module] = set()
    for module in model.modules():
        if module not in judged and hasattr(type(module), "base_model_prefix"):
            judged.update(module.modules())
            base = getattr(module, str(module.base_model_prefix), module)
            heads |= set(module.modules()) - set(base.modules() if isinstance(base, nn.Module) else module.modules())
            output = getattr(module, "get_output_embeddings", lambda: None)()
            heads.update(output.modules() if isinstance(output, nn.Module) else ())
    with_parameters = [m for m in model.modules() if m not in adapters and next(m.parameters(False), None) is not None]
    if len(with_parameters) > 1 and with_parameters[-1] not in judged:
        heads.add(with_parameters[-1])
    return heads


def _warn_of_dense_weights(model: nn.Module, modules: dict[str, nn.Module]) -> None:
    """Those that one would expect to be pruned: stacks of experts, and linear layers that cannot be replaced."""
    sizes = {}
    for name, module in modules.items():
        if hasattr(module, "kernel_size") or isinstance(module, BlockSparseLinear):
            continue
        is_layer = isinstance(module, nn.Linear | nn.MultiheadAttention)
        for own_name, weight in module.named_parameters(name, recurse=isinstance(module, nn.Linear)):
            if (is_layer and weight.dim() == 2) or (weight.dim() == 3 and min(weight.shape) > 1):
                sizes[own_name] = weight.numel()
    if sizes:
        share = sum(sizes.values()) / max(1, sum(parameter.numel() for parameter in model.parameters()))
        warnings.warn(
            f"sparsify: {len(sizes)} weights with {share:.0%} of the parameters stay dense, such as "
            f"{max(sizes, key=sizes.__getitem__)}: only a plain linear layer with a weight of its own is pruned",
            stacklevel=4,
        )


def _matching(names: list[str], patterns: list[str]) -> list[str]:
    def matches(name: str, pattern: str) -> bool:
        spellings = (name, name.removesuffix(_ADAPTED))
        return any(fnmatch.fnmatchcase(own, form) for own in spellings for form in (pattern, f"*.{pattern}"))

    for pattern in patterns:
        if not any(matches(name, pattern) for name in names):
            raise ValueError(f"layers: no linear layer is named {pattern!r}; they have names such as {names[:4]}")
    return [name for name in names if any(matches(name, pattern) for pattern in patterns)]
