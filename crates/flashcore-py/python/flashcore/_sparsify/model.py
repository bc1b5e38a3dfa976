"""`sparsify`."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from torch import Tensor, nn

from .._pruning import by_magnitude, expect_pruning
from .calibrate import calibrate
from .choice import Choice, choose
from .layers import is_transposed, stand_in, stored_weight

Model = TypeVar("Model", bound=nn.Module)


def sparsify(
    model: Model,
    *,
    block: tuple[int, int],
    density: float,
    layers: Choice = None,
    calibration: Iterable[Any] | None = None,
    quantize: bool = False,
) -> Model:
    """Replaces linear layers by `BlockSparseLinear`s that keep this share of their blocks, and returns the model.

    `block` is (outputs, inputs). `layers` are names, ends of names or patterns such as "mlp.*", or a function of a name
    and a module. By default they are all but the output head and adapters, with a warning if the model multiplies by
    weights that are no linear layer's, as most mixtures of experts do.

    `calibration` holds sample batches, each a tensor, a tuple of arguments or a mapping of keywords for the model.
    Blocks are then chosen by their effect on each layer's output, and the values that stay are refitted. Without it the
    largest blocks stay, which ruins a trained model until it is trained further.

    With `quantize` the blocks that stay are stored in E4M3, with a scale for each, and no longer train.

    One of Transformers' models comes back from `save_pretrained` through `from_pretrained`, in a program that has
    called `register_with_transformers`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model: expected a torch.nn.Module, got {type(model).__name__}")
    if density is None:
        raise ValueError("density: expected a share from 0 to 1, got None")
    expect_pruning(block, density)
    chosen = choose(model, layers)

    if calibration is None:
        pruned = {}
        for name, layer in chosen.items():
            stored_block = (block[1], block[0]) if is_transposed(layer) else block
            pruned[name] = stand_in(layer, by_magnitude(stored_weight(layer), stored_block, density))
    else:
        batches = [calibration] if isinstance(calibration, Tensor | Mapping) else list(calibration)
        if not batches:
            raise ValueError("calibration: expected at least one batch")
        modes = {module: module.training for module in model.modules()}
        try:
            pruned = calibrate(model.eval(), chosen, batches, block, density)
        finally:
            for module, mode in modes.items():
                module.training = mode

    if quantize:
        pruned = {name: layer.quantize() for name, layer in pruned.items()}
    for name, layer in pruned.items():
        model.set_submodule(name, layer.train(chosen[name].training))
    return model
