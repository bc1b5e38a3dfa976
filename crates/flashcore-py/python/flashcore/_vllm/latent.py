"""Latent attention (MLA). vLLM's layer does the projections, and divides a step between two forms.

Decoding and short pieces of prompts attend to the latent cache in place. For long pieces vLLM expands the keys and
values, which takes a third of the products, and joins the results for each stretch of the context.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonDecodeMetadata,
    MLACommonImpl,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend

from .._attention import attend, attend_with_lse
from .._call import Call
from . import NAME
from .attention import ALIASES
from .cache import EIGHT_BIT_TYPES, in_own_type, write_slots

# With DeepSeek's sizes, expanding a cached token costs as many products as it saves for 170 queries.
_MOST_QUERIES_IN_PLACE = 128


@dataclass
class Decoding(MLACommonDecodeMetadata):
    query_start_loc: Tensor


class ExpandedPrefill(MLAPrefillBackend):
    @staticmethod
    def get_name() -> str:
        return NAME

    def run_prefill_new_tokens(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        return_softmax_lse: bool,
        out: Tensor | None = None,
        output_scale: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        _refuse_an_output(out)
        starts = self._prefill_metadata.query_start_loc
        call = Call(q, k, v, scale=self.scale, after=0).with_inputs(cu_seqlens_q=starts, cu_seqlens_k=starts)
        return attend_with_lse(call) if return_softmax_lse else attend(call)

    def run_prefill_context_chunk(
        self, chunk: Any, q: Tensor, k: Tensor, v: Tensor, out: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        _refuse_an_output(out)
        starts = {"cu_seqlens_q": chunk.query_start_loc, "cu_seqlens_k": chunk.cu_seq_lens}
        call = Call(q, k, v, inputs=starts, scale=self.scale)
        return attend_with_lse(call)


def _refuse_an_output(out: Tensor | None) -> None:
    if out is not None:
        raise NotImplementedError("out: FlashCore's latent prefill returns its own")


class LatentStepBuilder(MLACommonMetadataBuilder):
    query_len_support = QueryLenSupport.VARLEN
    reorder_batch_threshold = _MOST_QUERIES_IN_PLACE

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        if vllm_config.attention_config.mla_prefill_backend is None:
            layer = vllm_config.compilation_config.static_forward_context[layer_names[0]]
            sizes = (layer.kv_lora_rank, layer.qk_nope_head_dim, layer.qk_rope_head_dim, layer.v_head_dim)
            self._prefill_backend = ExpandedPrefill(layer.num_heads, layer.scale, *sizes, vllm_config)
            self.q_data_type = vllm_config.model_config.dtype

    def _build_decode(
        self, block_table_tensor: Tensor, seq_lens_device: Tensor, query_start_loc_device: Tensor, **others: Any
    ) -> Decoding:
        return Decoding(block_table_tensor, seq_lens_device, None, query_start_loc_device)


class LatentAttention(MLACommonImpl):
    def __init__(self, **settings: Any) -> None:
        for name in ("alibi_slopes", "sliding_window", "logits_soft_cap", "sinks"):
            if settings.get(name) is not None:
                raise NotImplementedError(f"{name}: FlashCore does not serve it in vLLM's latent attention")
        super().__init__(**settings)
        # The kernels widen an 8-bit cache, so the queries keep their bits.
        self.supports_quant_query_input = False

    def _pages(self, cache: Tensor) -> Tensor:
        """vLLM's shape is `[pages, page size, the latent vector and its rotary part]`."""
        return in_own_type(cache, self.kv_cache_dtype).unsqueeze(2)

    def _scale(self, k_scale: Tensor) -> Tensor | None:
        return k_scale if self.kv_cache_dtype in EIGHT_BIT_TYPES else None

    def do_kv_cache_update(
        self,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_cache: Tensor,
        slot_mapping: Tensor,
        kv_cache_dtype: str,
        k_scale: Tensor,
        skip_scale: bool = False,
    ) -> None:
        if kv_cache.numel() == 0:
            return
        # The kernel writes a row in two parts, and some models have no rotary one.
        parts = (kv_c_normed, k_pe.flatten(1)) if k_pe.shape[-1] else kv_c_normed.chunk(2, dim=1)
        scale = None if skip_scale else self._scale(k_scale)
        write_slots(self._pages(kv_cache), parts[0][:, None], parts[1][:, None], slot_mapping, scale, scale)

    def forward_mqa(
        self, q: Tensor | tuple[Tensor, Tensor], kv_c_and_k_pe_cache: Tensor, attn_metadata: Any, layer: Any
    ) -> tuple[Tensor, None]:
        step: Decoding = attn_metadata.decode
        pages = self._pages(kv_c_and_k_pe_cache)
        scale = self._scale(layer._k_scale)
        call = Call(
            torch.cat(q, dim=-1) if isinstance(q, tuple) else q,
            pages,
            pages[..., : self.kv_lora_rank],
            scale=self.scale,
            after=0,
            aliases=ALIASES,
        ).with_inputs(
            kv_lens=step.seq_lens,
            cu_seqlens_q=step.query_start_loc,
            page_table=step.block_table,
            k_scale=scale,
            v_scale=scale,
        )
        return attend(call), None
