"""Connects sparse layers with Transformers.

It has no registry for tensors that are stored in parts, so its steps of saving and loading are wrapped. A model or a
checkpoint with nothing sparse passes through them untouched.
"""

import functools
from typing import Any

from torch import Tensor, nn
from transformers import modeling_utils
from transformers.pytorch_utils import Conv1D
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from .._linear import BlockSparseLinear
from . import loading, saving
from .stored import VERSION_1_METHOD


class _AsConv1D(BlockSparseLinear, Conv1D):  # type: ignore[misc]
    """Libraries such as PEFT know by this class that `weight` is `[in, out]`."""

    __repr__ = nn.Module.__repr__

    @property
    def nf(self) -> int:
        return self.out_features

    @property
    def nx(self) -> int:
        return self.in_features

    def _get_name(self) -> str:
        return BlockSparseLinear.__name__


class _Version1Config(QuantizationConfigMixin):  # type: ignore[misc]
    def __init__(self, version: int = 1, **_: Any) -> None:
        if version != 1:
            raise ValueError(f"the model's list of sparse layers has version {version!r}, not 1: update FlashCore")
        self.quant_method = VERSION_1_METHOD


class _Version1Loader(HfQuantizer):  # type: ignore[misc]
    """Drops the list of layers from the configuration. The tensors say the same, and the list would go stale."""

    requires_calibration = True
    is_trainable = True

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return True

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        model.is_quantized = False
        model.hf_quantizer = None
        vars(model).pop("quantization_method", None)
        for module in model.modules():
            for name in ("_is_quantized", "quantization_config"):
                vars(vars(module).get("config", module)).pop(name, None)
        return model


def _add_stand_in(layer: nn.Module, state: dict[str, Tensor], prefix: str, _: Any) -> None:
    """Models that were pickled with version 1 name this hook. A layer now adds its stand-in itself."""


def connect(layer: BlockSparseLinear) -> None:
    register()
    if type(layer) is BlockSparseLinear and layer.activation is None and layer.is_transposed:
        layer.__class__ = _AsConv1D


@functools.cache
def register() -> None:
    register_quantization_config(VERSION_1_METHOD)(_Version1Config)
    register_quantizer(VERSION_1_METHOD)(_Version1Loader)
    save = modeling_utils.PreTrainedModel.save_pretrained
    remove_tied = modeling_utils.remove_tied_weights_from_state_dict
    revert = modeling_utils.revert_weight_conversion
    load = modeling_utils.convert_and_load_state_dict_in_model

    @functools.wraps(save)
    def check_and_save(self: Any, *arguments: Any, **options: Any) -> Any:
        saving.check_layers(self)
        return save(self, *arguments, **options)

    @functools.wraps(remove_tied)
    def orient_and_remove_tied(state_dict: saving.State, model: Any) -> saving.State:
        return remove_tied(saving.as_the_model_keeps_them(model, state_dict), model)

    @functools.wraps(revert)
    def revert_with_parts(model: Any, state_dict: saving.State) -> saving.State:
        return saving.in_original_format(revert, model, state_dict)

    @functools.wraps(load)
    def load_with_parts(model: Any, state_dict: Any, load_config: Any, disk_offload_index: Any = None) -> Any:
        return loading.load(load, model, state_dict, load_config, disk_offload_index)

    modeling_utils.PreTrainedModel.save_pretrained = check_and_save
    modeling_utils.remove_tied_weights_from_state_dict = orient_and_remove_tied
    modeling_utils.revert_weight_conversion = revert_with_parts
    modeling_utils.convert_and_load_state_dict_in_model = load_with_parts
