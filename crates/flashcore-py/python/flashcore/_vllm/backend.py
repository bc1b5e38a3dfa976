"""What vLLM asks a back end before it builds a model. One name serves both ordinary and latent attention."""

from typing import Any, ClassVar

import torch
from vllm.v1.attention.backend import AttentionBackend, AttentionCGSupport, AttentionType, MultipleOf
from vllm.v1.kv_cache_interface import KVCacheLayout, MLAAttentionSpec

from . import NAME
from .attention import PagedAttention, StepBuilder
from .cache import EIGHT_BIT_TYPES
from .latent import LatentAttention, LatentStepBuilder

_MAX_HEAD_SIZE = 1024
_OLDEST_GPU = (8, 0)
# Hopper's fastest kernels need pages of a multiple of this.
_PAGE_ROWS = 8
_SIXTEEN_BIT_TYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16}


class FlashCoreImpl(PagedAttention):
    def __new__(cls, *arguments: Any, **options: Any) -> Any:
        if "kv_lora_rank" in options:
            return LatentAttention(*arguments, **options)
        return super().__new__(cls, *arguments, **options)


class FlashCoreBuilder(StepBuilder):
    def __new__(cls, kv_cache_spec: Any, *arguments: Any, **options: Any) -> Any:
        if isinstance(kv_cache_spec, MLAAttentionSpec):
            return LatentStepBuilder(kv_cache_spec, *arguments, **options)
        return super().__new__(cls)

    @classmethod
    def get_cudagraph_support(cls, vllm_config: Any, kv_cache_spec: Any) -> Any:
        """vLLM plans a latent layer's long prompts on the host. All else is read on the device."""
        is_latent = isinstance(kv_cache_spec, MLAAttentionSpec)
        return AttentionCGSupport.UNIFORM_BATCH if is_latent else AttentionCGSupport.ALWAYS


class FlashCoreBackend(AttentionBackend):
    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.float16, torch.bfloat16, torch.float32]
    supported_kv_cache_dtypes: ClassVar[list[str]] = ["auto", *_SIXTEEN_BIT_TYPES, *EIGHT_BIT_TYPES]
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return NAME

    @staticmethod
    def get_impl_cls() -> type:
        return FlashCoreImpl

    @staticmethod
    def get_builder_cls() -> type:
        return FlashCoreBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [MultipleOf(_PAGE_ROWS)]

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[Any, ...]:
        """Any is served. The first takes the fewest launches to write."""
        first = KVCacheLayout.LBNHC
        return (first, *(layout for layout in KVCacheLayout if layout is not first))

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size <= _MAX_HEAD_SIZE

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        return head_size_v <= _MAX_HEAD_SIZE

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        return (capability.major, capability.minor) >= _OLDEST_GPU

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type in list(AttentionType)

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True

    @classmethod
    def validate_configuration(cls, *, use_mla: bool, **settings: Any) -> list[str]:
        reasons: list[str] = super().validate_configuration(use_mla=False, **settings)
        dtype = settings["dtype"]
        if dtype != torch.float32 and _SIXTEEN_BIT_TYPES.get(settings["kv_cache_dtype"], dtype) != dtype:
            reasons.append("a 16-bit cache must have the type of a 16-bit model")
        if use_mla and (settings.get("has_sliding_window") or settings.get("use_non_causal")):
            reasons.append("latent attention must be causal, with no window")
        return reasons
