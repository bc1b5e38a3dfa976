"""Finds a model's linear layers, and says what stands in for each."""

import fnmatch
from collections.abc import Callable, Iterable

from torch import Tensor, nn

from .._linear import BlockSparseLinear
from .._parts import BsrParts

Choice = Callable[[str, nn.Module], bool] | Iterable[str] | str | None


def is_transposed(layer: nn.Module) -> bool:
    """Whether its weight is `[in, out]`, as that of Transformers' `Conv1D` is."""
    return type(layer).__name__ == "Conv1D" or (isinstance(layer, BlockSparseLinear) and layer.is_transposed)


def is_linear(layer: nn.Module) -> bool:
    """A subclass with a `forward` of its own may compute anything."""
    if isinstance(layer, BlockSparseLinear):
        return layer.activation is None
    return is_transposed(layer) or (isinstance(layer, nn.Linear) and type(layer).forward is nn.Linear.forward)


def stored_weight(layer: nn.Module) -> Tensor:
    weight = layer.weight
    assert isinstance(weight, Tensor)
    return weight.detach()


def stand_in(layer: nn.Module, parts: BsrParts) -> BlockSparseLinear:
    """`parts` are blocks of the layer's weight as it stores it."""
    bias = getattr(layer, "bias", None)
    sparse = BlockSparseLinear(parts._replace(transposed=is_transposed(layer)), bias).train(layer.training)
    sparse.values.requires_grad_(getattr(layer.weight, "requires_grad", True))
    if sparse.bias is not None and bias is not None:
        sparse.bias.requires_grad_(bias.requires_grad)
    return sparse


def _heads(model: nn.Module) -> set[nn.Module]:
    if not hasattr(model, "base_model_prefix"):
        with_parameters = [module for module in model.modules() if next(module.parameters(False), None) is not None]
        return set(with_parameters[-1:]) if len(with_parameters) > 1 else set()
    # One of Transformers' models. A task's layers are those beside the base model.
    heads = set(model.modules()) - set(model.get_submodule(_base_name(model)).modules())
    output = getattr(model, "get_output_embeddings", lambda: None)()
    return heads if output is None else heads | {output}


def _base_name(model: nn.Module) -> str:
    name = str(model.base_model_prefix)
    return name if isinstance(getattr(model, name, None), nn.Module) else ""


def choose(model: nn.Module, choice: Choice) -> dict[str, nn.Module]:
    """The chosen layers, by name."""
    linear = {name: layer for name, layer in model.named_modules() if name and is_linear(layer)}
    owners: dict[Tensor, int] = {}
    for _, parameter in model.named_parameters(remove_duplicate=False):
        owners[parameter] = owners.get(parameter, 0) + 1
    tied = {
        name
        for name, layer in linear.items()
        if any(owners[own] > 1 for own in layer.parameters(False) if own.dim() > 1)
    }

    if choice is None:
        heads = _heads(model)
        # PyTorch's attention multiplies by its output layer's weight itself.
        unused = {module.out_proj for module in model.modules() if isinstance(module, nn.MultiheadAttention)}
        names = [name for name, layer in linear.items() if layer not in heads | unused and name not in tied]
    elif callable(choice):
        names = [name for name, layer in linear.items() if choice(name, layer)]
    else:
        names = _matching(list(linear), [choice] if isinstance(choice, str) else list(choice))
    if not names:
        raise ValueError(f"layers: none of the model's {len(linear)} linear layers is chosen")
    if shared := tied.intersection(names):
        raise ValueError(f"layers: {min(shared)} shares its weight with another module; give it a copy first")
    return {name: linear[name] for name in names}


def _matching(names: list[str], patterns: list[str]) -> list[str]:
    def matches(name: str, pattern: str) -> bool:
        return fnmatch.fnmatchcase(name, pattern) or fnmatch.fnmatchcase(name, f"*.{pattern}")

    for pattern in patterns:
        if not any(matches(name, pattern) for name in names):
            raise ValueError(f"layers: no linear layer is named {pattern!r}; they have names such as {names[:4]}")
    return [name for name in names if any(matches(name, pattern) for pattern in patterns)]
