"""Loads FP8 and MXFP4 checkpoints with their experts still packed, for models that ask for FlashCore's experts.

Transformers' own quantizers need its Triton kernels, and widen everything where those cannot run. The ones here take
their place for one `from_pretrained`. They keep the experts as they are stored, and widen only the other layers, which
are a few percent of such a model.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import modeling_utils
from transformers.core_model_loading import Concatenate, WeightConverter
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, replace_with_fp8_embedding
from transformers.quantizers import HfQuantizer
from transformers.quantizers.auto import AutoHfQuantizer
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer
from transformers.quantizers.quantizer_mxfp4 import Mxfp4HfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module

from .._quantized import E4M3, E8M0, Quantized
from .._sharded import is_dtensor
from .experts import run_experts
from .name import NAME
from .packed import (
    GPT_OSS_MXFP4,
    MX_BLOCK,
    Layout,
    PackedExperts,
    check_loaded,
    expect_whole_blocks,
    pack,
    projections_of,
    unpack,
)

_FP8_SCALES = "_scale_inv"
# The ends of the names of a checkpoint's block scales.
_STORED_SCALES = (_FP8_SCALES, ".scale", ".qscale_weight")
# A key of a saved `quantization_config`. Once gates and partners are saved as one stack, nothing else shows that the
# scales' blocks start anew in its middle.
_SPLIT_SCALES = "has_split_gate_scales"
_STACKS = ("gate_up_proj", "up_proj", "down_proj")


def _asks_for_flashcore(config: Any) -> bool:
    return str(getattr(config, "_experts_implementation", None)).lower() == NAME.lower()


def _packed_modules(model: nn.Module) -> dict[str, PackedExperts]:
    return {name: module for name, module in model.named_modules() if isinstance(module, PackedExperts)}


def _forward(experts: Any, hidden_states: Tensor, *routing: Tensor, **named_routing: Tensor) -> Tensor:
    """Models have their own names for a router's indices and weights, and pass them in this order."""
    if "parametrizations" in experts._modules:
        # PEFT's `target_parameters` would add its update to the codes, before their scales.
        raise NotImplementedError(
            "an adapter cannot change the weights of packed experts: name other layers in `target_modules`, such as "
            "attention's projections, or call `model.dequantize()` first"
        )
    return run_experts(experts, hidden_states, *routing, *named_routing.values())


class _PackingQuantizer(HfQuantizer):  # type: ignore[misc]
    """What both formats share. It comes before Transformers' quantizer of the format among a class's bases."""

    stock: type
    is_trainable = True
    is_compileable = True
    quantized_element_size = None

    def layout(self) -> Layout:
        raise NotImplementedError

    def validate_environment(self, *arguments: Any, **options: Any) -> None:
        """FlashCore's kernels run on a CPU and on every GPU that it supports."""

    def skipped_modules(self, model: Any) -> list[str] | None:
        return self.quantization_config.modules_to_not_convert

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        stacks = {name: module for name, module in model.named_modules() if projections_of(module)}
        if not any(_asks_for_flashcore(module.config) for module in stacks.values()):
            # With no such experts the model is Transformers' to load.
            self.__class__ = self.stock
            self.validate_environment(device_map=options.get("device_map"))
            self._process_model_before_weight_loading(model, **options)
            return
        skipped = self.skipped_modules(model) or []
        for name, module in stacks.items():
            # The list may also name each expert's own layers.
            if should_convert_module(name, skipped) and not any(entry.startswith(f"{name}.") for entry in skipped):
                pack(module, self.layout(), _forward)
                # Nothing can initialise it, and tensor parallelism must give it its local shards.
                vars(module).update(_is_hf_initialized=True, _hf_quantized_needs_local_tp=True)

    def prepare(self, model: Any, state: dict[str, Any]) -> dict[str, Any]:
        """Sees the checkpoint's tensors before they are read, and returns those to load."""
        return state

    def param_needs_quantization(self, model: Any, param_name: str, **options: Any) -> bool:
        """Transformers skips its check of such a parameter's shape, which for scales `check_loaded` makes."""
        module = model.get_submodule(param_name.rpartition(".")[0])
        return isinstance(module, PackedExperts) and param_name.endswith(module.layout.scales_suffix)

    def get_new_dtype(self, converter: Any, param: Any, dtype: torch.dtype | None) -> torch.dtype | None:
        """Codes and E8M0 scales keep the checkpoint's type, since a cast would hide that it is another."""
        if dtype is not None and dtype.itemsize == 1:
            return None
        return super().get_new_dtype(converter, param, dtype)

    def _process_model_after_weight_loading(self, model: Any, **options: Any) -> Any:
        for name, experts in _packed_modules(model).items():
            check_loaded(name, experts)
        return model

    def get_state_dict_and_metadata(self, model: Any) -> tuple[None, dict[str, str]]:
        return None, {}

    def _dequantize(self, model: Any, dtype: torch.dtype | str) -> Any:
        """Saving leaves the type in the configuration as its name."""
        for experts in _packed_modules(model).values():
            unpack(experts, getattr(torch, dtype) if isinstance(dtype, str) else dtype)
        return model


class _Mxfp4Quantizer(_PackingQuantizer, Mxfp4HfQuantizer):  # type: ignore[misc]
    stock = Mxfp4HfQuantizer

    def layout(self) -> Layout:
        return GPT_OSS_MXFP4

    def get_load_operations(self) -> dict[str, type]:
        return {}


class _Widen(Fp8Dequantize):  # type: ignore[misc]
    """Transformers takes the block from the number of scales, which is wrong where blocks do not divide the matrix."""

    def convert(self, input_dict: dict[str, Any], full_layer_name: str, model: Any, **options: Any) -> Any:
        block = self.hf_quantizer.quantization_config.weight_block_size
        path, _, name = full_layer_name.rpartition(".")
        target = getattr(model.get_submodule(path), name, None)
        if is_dtensor(target) and block is not None and any(key.endswith(_FP8_SCALES) for key in input_dict):
            expect_whole_blocks(full_layer_name, target, block)
        return super().convert(input_dict, full_layer_name=full_layer_name, model=model, **options)

    def _dequantize_one(self, quantized: Tensor, scales: Tensor, output_dtype: torch.dtype | None = None) -> Tensor:
        block = self.hf_quantizer.quantization_config.weight_block_size
        if block is not None and quantized.dtype == E4M3 and quantized.dim() >= 2:
            grid = [-(-length // side) for length, side in zip(quantized.shape[-2:], block, strict=True)]
            if list(scales.shape) == [*quantized.shape[:-2], *grid]:
                wide = torch.empty_like(quantized, dtype=output_dtype or torch.bfloat16)
                return Quantized(quantized, scales, (block[0], block[1])).widen_into(wide)
        return super()._dequantize_one(quantized, scales, output_dtype)


class _Fp8Quantizer(_PackingQuantizer, FineGrainedFP8HfQuantizer):  # type: ignore[misc]
    stock = FineGrainedFP8HfQuantizer
    # A checkpoint has a weight for each expert, or else whole stacks.
    serialized_names = FineGrainedFP8HfQuantizer.serialized_names | {
        name: [name, name + _FP8_SCALES] for name in _STACKS
    }

    def layout(self) -> Layout:
        config = self.quantization_config
        scales = E8M0 if config.scale_fmt == "ue8m0" else torch.float32
        if config.expert_dtype == "fp4":
            return Layout("", _FP8_SCALES, torch.int8, scales, (1, MX_BLOCK))
        block = config.weight_block_size
        return Layout("", _FP8_SCALES, E4M3, scales, None if block is None else (block[0], block[1]))

    def skipped_modules(self, model: Any) -> list[str] | None:
        self._normalize_modules_to_not_convert(model)
        config = self.quantization_config
        if config.modules_to_convert:
            replace_with_fp8_embedding(model, config.modules_to_convert, config.modules_to_not_convert)
        return config.modules_to_not_convert

    def prepare(self, model: Any, state: dict[str, Any]) -> dict[str, Any]:
        """Offloading casts a tensor to its parameter's type, so that must be the type that the scales are stored in."""
        stored = (tensor for name, tensor in state.items() if "experts" in name and name.endswith(_STORED_SCALES))
        if (first := next(stored, None)) is not None:
            dtype = first[...].dtype
            for experts in _packed_modules(model).values():
                for projection in experts.wide_shapes:
                    _, scales = experts.stored(projection)
                    if not is_dtensor(scales):
                        scales.data = scales.data.to(dtype if dtype.itemsize == 1 else torch.float32)
        # Activations are never quantized here.
        self.quantization_config.activation_scheme = "dynamic"
        return {name: tensor for name, tensor in state.items() if not name.endswith("activation_scale")}

    def get_load_operations(self) -> dict[str, type]:
        return {"dequantize": _Widen}

    def get_weight_conversions(self) -> list[Any]:
        """For the weights that no converter of the model's takes, which are not the experts'."""
        return [WeightConverter(self.serialized_names["weight"], "weight", [_Widen(self)])]

    def update_weight_conversions(self, weight_conversions: list[Any], model: Any) -> list[Any]:
        self.model_conversions = weight_conversions
        return super().update_weight_conversions(weight_conversions, model)

    def _process_model_after_weight_loading(self, model: Any, **options: Any) -> Any:
        used = getattr(model, "_weight_conversions", None) or []
        joins_gates = getattr(self.quantization_config, _SPLIT_SCALES, False) or any(map(_joins_gates, used))
        for experts in _packed_modules(model).values():
            block = experts.layout.block
            if joins_gates and block is not None and experts.wide_shapes["gate_up_proj"][1] // 2 % block[0]:
                experts.has_split_scales = True
                setattr(self.quantization_config, _SPLIT_SCALES, True)
        self._save_other_layers_wide(model, used)
        return super()._process_model_after_weight_loading(model, **options)

    def _save_other_layers_wide(self, model: Any, used: list[Any]) -> None:
        """Saving undoes the conversions that loading used. Undoing `_Widen` would round the layers a second time."""
        conversions = []
        for rule in used:
            operations = getattr(rule, "operations", None) or [None]
            if not isinstance(operations[0], _Widen):
                conversions.append(rule)
            elif len(operations) > 1:
                originals = [own for own in self.model_conversions if isinstance(own, WeightConverter)]
                conversions += [own for own in originals if own.operations == operations[1:]]
        model._weight_conversions = conversions
        config = self.quantization_config
        skipped = config.modules_to_not_convert or []
        linear = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
        config.modules_to_not_convert = skipped + [name for name in linear if name not in skipped]


def _joins_gates(rule: Any) -> bool:
    """Whether it makes one tensor of the scales of the gates and of their partners."""
    is_join = any(isinstance(operation, Concatenate) for operation in getattr(rule, "operations", ()))
    return is_join and rule.target_patterns[0].endswith("gate_up_proj" + _FP8_SCALES)


_QUANTIZERS = {"fp8": _Fp8Quantizer, "mxfp4": _Mxfp4Quantizer}


def _own_quantizer(config: Any, given: Any) -> Any:
    """FlashCore's quantizer, if the model asks for its experts and the caller has not asked to widen them."""
    text = config.get_text_config(decoder=True)
    settings = getattr(config, "quantization_config", None) or getattr(text, "quantization_config", None)
    method = settings.get("quant_method") if isinstance(settings, dict) else getattr(settings, "quant_method", None)
    quantizer = _QUANTIZERS.get(str(getattr(method, "value", method)))
    if quantizer is None or not (_asks_for_flashcore(config) or _asks_for_flashcore(text)):
        return None
    merged = AutoHfQuantizer.merge_quantization_configs(settings, given)
    if merged.dequantize:
        return None
    if isinstance(settings, dict) and settings.get(_SPLIT_SCALES):
        setattr(merged, _SPLIT_SCALES, True)
    config.quantization_config = merged
    return quantizer(merged, pre_quantized=True)


def _expect_complete(model: nn.Module, report: Any) -> None:
    """Transformers would only log a conversion's error, and would leave missing experts uninitialised."""
    if report.conversion_errors:
        key, error = next(iter(report.conversion_errors.items()))
        raise ValueError(f"the checkpoint's {key} cannot be loaded: {error}")
    for name, experts in _packed_modules(model).items():
        for key, _ in experts.named_parameters(name):
            if key in report.missing_keys:
                hint = (
                    "if these experts are not quantized, list them in the `modules_to_not_convert` of its config.json"
                )
                raise ValueError(f"the checkpoint has no {key}; {hint}")


@functools.cache
def keep_experts_packed() -> None:
    """Transformers' registry has one quantizer of a format for the whole process, so two of its steps are wrapped."""
    choose: Callable[..., Any] = modeling_utils.get_hf_quantizer
    load: Callable[..., Any] = modeling_utils.convert_and_load_state_dict_in_model

    @functools.wraps(choose)
    def choose_quantizer(config: Any, quantization_config: Any, device_map: Any, *rest: Any, **options: Any) -> Any:
        quantizer = None if options.get("gguf_file") else _own_quantizer(config, quantization_config)
        if quantizer is None:
            return choose(config, quantization_config, device_map, *rest, **options)
        return quantizer, config, device_map

    @functools.wraps(load)
    def load_and_check(model: Any, state_dict: Any, load_config: Any, disk_offload_index: Any = None) -> Any:
        quantizer = load_config.hf_quantizer
        # An adapter comes later, through the same step, into a model that has its quantizer by then.
        if not isinstance(quantizer, _PackingQuantizer) or getattr(model, "hf_quantizer", None) is not None:
            return load(model, state_dict, load_config, disk_offload_index)
        report, offloaded = load(model, quantizer.prepare(model, state_dict), load_config, disk_offload_index)
        _expect_complete(model, report)
        return report, offloaded

    modeling_utils.get_hf_quantizer = choose_quantizer
    modeling_utils.convert_and_load_state_dict_in_model = load_and_check
