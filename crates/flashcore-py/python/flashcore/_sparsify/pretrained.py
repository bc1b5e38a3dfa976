"""Saves and loads sparse layers through Transformers, which knows them as a kind of quantization.

`config.json` lists each sparse layer with the shape of its values; `flashcore prune` writes the same. In place of each
dense weight the checkpoint has one element. A program that has not registered FlashCore then fails on that shape, where
it would otherwise make up new weights.
"""

import functools
import re
from typing import Any

from torch import Tensor, nn
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from .._linear import BlockSparseLinear, blank_parts
from .layers import is_linear, stand_in, stored_weight

METHOD = "flashcore_block_sparse"
VERSION = 1


class BlockSparseConfig(QuantizationConfigMixin):  # type: ignore[misc]
    def __init__(self, layers: dict[str, list[int]], version: int = VERSION, **_: Any) -> None:
        if version != VERSION:
            raise ValueError(f"the model's sparse layers have version {version}, not {VERSION}: update FlashCore")
        self.quant_method = METHOD
        self.version = version
        self.layers = layers


class BlockSparseLoader(HfQuantizer):  # type: ignore[misc]
    requires_calibration = True
    is_trainable = True
    is_compileable = True

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return True

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        modules = dict(model.named_modules())
        stand_ins = []
        for saved_name, values_shape in self.quantization_config.layers.items():
            # A base model may be loaded into one with a head, or the other way round.
            prefix = f"{model.base_model_prefix}."
            spellings = (saved_name, prefix + saved_name, saved_name.removeprefix(prefix))
            name = next((name for name in spellings if name in modules), None)
            if name is None and model.base_model is model and not saved_name.startswith(prefix):
                continue
            if name is None or not is_linear(modules[name]):
                raise ValueError(
                    f"{saved_name} is sparse in the checkpoint, and {type(model).__name__} has no linear layer of that "
                    "name; `flashcore convert --dense` writes a checkpoint that any model reads"
                )
            weight = stored_weight(modules[name])
            parts = blank_parts((weight.shape[0], weight.shape[1]), weight.new_empty(values_shape))
            model.set_submodule(name, stand_in(modules[name], parts))
            stand_ins.append(rf"(^|\.){re.escape(name.removeprefix(prefix))}\.weight$")
        model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), *stand_ins}

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        # Unlike a quantized model, it can be cast and trained.
        model.is_quantized = False
        model.hf_quantizer = None
        vars(model).pop("quantization_method", None)
        for module in model.modules():
            vars(getattr(module, "config", module)).pop("_is_quantized", None)
        record_sparse_layers(model)
        return model


@functools.cache
def register() -> None:
    register_quantization_config(METHOD)(BlockSparseConfig)
    register_quantizer(METHOD)(BlockSparseLoader)


def expect_unquantized(model: Any) -> None:
    config = getattr(model.config, "quantization_config", None)
    method = config.get("quant_method") if isinstance(config, dict) else getattr(config, "quant_method", None)
    if method not in (None, METHOD):
        raise NotImplementedError(f"model: FlashCore does not prune a model that is quantized, as this is by {method}")


def record_sparse_layers(model: Any) -> None:
    register()
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, BlockSparseLinear)}
    shapes = {name: list(layer.values.shape) for name, layer in layers.items()}
    model.config.quantization_config = BlockSparseConfig(shapes).to_dict()
    for layer in layers.values():
        if not vars(layer).get("_saves_stand_in"):
            vars(layer)["_saves_stand_in"] = True
            layer.register_state_dict_post_hook(_add_stand_in)


def _add_stand_in(layer: nn.Module, state: dict[str, Tensor], prefix: str, _: Any) -> None:
    state[prefix + "weight"] = state[prefix + "values"].new_zeros(1)
