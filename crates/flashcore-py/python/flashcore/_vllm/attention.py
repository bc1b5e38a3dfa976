"""Ordinary attention: one call for all of a step's prompts and decoding tokens, from the tables that vLLM keeps."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.v1.attention.backend import AttentionImpl, AttentionMetadataBuilder, AttentionType

from .._attention import run
from .._call import Call
from .cache import EIGHT_BIT_TYPES, in_own_type, write_slots

ALIASES = "q=query cu_seqlens_q=query_start_loc kv_lens=seq_lens page_table=block_table"


@dataclass
class Step:
    """Its tensors are views of vLLM's own buffers, so a captured graph sees each later step. The names are vLLM's."""

    num_actual_tokens: int
    max_query_len: int
    max_seq_len: int
    query_start_loc: Tensor
    seq_lens: Tensor
    block_table: Tensor
    slot_mapping: Tensor
    causal: bool


class StepBuilder(AttentionMetadataBuilder):
    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Step:
        common = common_attn_metadata
        if isinstance(common.causal, Tensor):
            raise NotImplementedError("FlashCore does not serve a batch in which only some requests are causal")
        return Step(
            common.num_actual_tokens,
            common.max_query_len,
            common.max_seq_len,
            common.query_start_loc,
            common.seq_lens,
            common.block_table_tensor,
            common.slot_mapping,
            common.causal,
        )


class PagedAttention(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
        chunk_lookback: int = -1,
    ) -> None:
        if chunk_lookback >= 0:
            raise NotImplementedError("chunk_lookback: FlashCore does not serve it")
        self.num_heads = num_heads
        self.head_size = head_size
        self.scale = float(scale)
        self.num_kv_heads = num_kv_heads or num_heads
        self.alibi_slopes = None if alibi_slopes is None else torch.tensor(alibi_slopes, dtype=torch.float32)
        self.keys_before = -1 if sliding_window is None else sliding_window - 1
        self.kv_cache_dtype = kv_cache_dtype
        self.logits_soft_cap = logits_soft_cap or 0.0
        self.attn_type = attn_type
        self.kv_sharing_target_layer_name = kv_sharing_target_layer_name
        self.sinks = sinks
        self.has_cache = attn_type not in (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)

    def _pages(self, kv_cache: Tensor) -> Tensor:
        """vLLM's shape is `[pages, heads, page size, a key and its value]`."""
        return in_own_type(kv_cache, self.kv_cache_dtype).transpose(1, 2)

    def _scales(self, layer: Any) -> tuple[Tensor | None, Tensor | None]:
        return (layer._k_scale, layer._v_scale) if self.kv_cache_dtype in EIGHT_BIT_TYPES else (None, None)

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if self.has_cache and kv_cache.numel():
            write_slots(self._pages(kv_cache), key, value, slot_mapping, *self._scales(layer))

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Step | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise NotImplementedError("output_scale: FlashCore does not quantise its output")
        step = attn_metadata
        if step is None:
            # vLLM is measuring the model's memory.
            return output.zero_()
        if self.alibi_slopes is not None:
            self.alibi_slopes = self.alibi_slopes.to(query.device)

        tokens = step.num_actual_tokens
        keys: dict[str, Any]
        if self.has_cache:
            key, value = self._pages(kv_cache).split([self.head_size, output.shape[-1]], dim=-1)
            k_scale, v_scale = self._scales(layer)
            keys = {"kv_lens": step.seq_lens, "page_table": step.block_table, "k_scale": k_scale, "v_scale": v_scale}
        else:
            key, value = key[:tokens], value[:tokens]
            keys = {"cu_seqlens_k": step.query_start_loc}
        # vLLM may load new weights into them at any time.
        sinks = None if self.sinks is None else self.sinks.detach().float()
        call = Call(
            query[:tokens],
            key,
            value,
            scale=self.scale,
            before=self.keys_before,
            after=0 if step.causal and self.has_cache else self.keys_before,
            softcap=self.logits_soft_cap,
            inputs={"alibi_slopes": self.alibi_slopes, "sinks": sinks, "cu_seqlens_q": step.query_start_loc, **keys},
            aliases=ALIASES,
        )
        run(call, output[:tokens], None)
        return output
