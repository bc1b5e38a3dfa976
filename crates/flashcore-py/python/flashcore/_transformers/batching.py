"""Continuous batching: one row of tokens from many requests, over a paged cache, with lengths in place of masks."""

import functools
from typing import Any

import torch
from torch import Tensor
from transformers.generation.continuous_batching import continuous_api, initialization

from .._call import Call
from .._kv_cache import Update, append
from .name import NAME

_ALIASES = "cu_seqlens_q=cu_seq_lens_q cu_seqlens_k=cu_seq_lens_k kv_lens=cu_seq_lens_k page_table=block_table"


def allow_continuous_batching() -> None:
    """Transformers admits, and gives block tables to, only the implementations that it lists by name."""
    manager = continuous_api.ContinuousBatchingManager
    # Where a release has moved these, it refuses FlashCore itself, or gathers the pages.
    if switch := getattr(manager, "switch_to_cb_friendly_attn", None):

        @functools.wraps(switch)
        def keep_flashcore(self: Any, model: Any, *arguments: Any, **options: Any) -> None:
            if model.config._attn_implementation != NAME:
                switch(self, model, *arguments, **options)

        manager.switch_to_cb_friendly_attn = keep_flashcore

    if drop_block_table := getattr(initialization, "ensure_block_table_is_available", None):

        @functools.wraps(drop_block_table)
        def keep_block_table(config: Any, *arguments: Any, **options: Any) -> None:
            if config._attn_implementation != NAME or not _has_only_full_attention(config):
                drop_block_table(config, *arguments, **options)

        initialization.ensure_block_table_is_available = keep_block_table


def _layer_types(config: Any) -> list[str]:
    """As the paged cache reads them."""
    if getattr(config, "layer_types", None) is not None:
        return config.layer_types
    kind = "full_attention" if getattr(config, "sliding_window", None) is None else "sliding_attention"
    return [kind] * config.num_hidden_layers


def _has_only_full_attention(config: Any) -> bool:
    return all(kind == "full_attention" for kind in _layer_types(config))


def is_batching_step(keywords: dict[str, Any]) -> bool:
    return "write_index" in keywords


def with_batching_cache(
    call: Call, module: torch.nn.Module, mask: Tensor | None, bias: Tensor | None, step: dict[str, Any]
) -> Call:
    """The packed call of a step, whose keywords are `step`. With a block table it also appends the new keys."""
    if mask is not None or bias is not None:
        name = "attention_mask" if bias is None else "position_bias"
        raise NotImplementedError(f"{name}: FlashCore's continuous batching does not serve a layer's own")
    config: Any = module.config
    layer_index: Any = module.layer_idx
    is_sliding = _layer_types(config)[layer_index] == "sliding_attention"
    call = call._replace(
        q=call.q[0],
        k=call.k[0],
        v=call.v[0],
        before=config.sliding_window - 1 if is_sliding else -1,
        after=0,
        aliases=f"{call.aliases} {_ALIASES}",
    ).with_inputs(cu_seqlens_q=step["cu_seq_lens_q"])
    block_table = step.get("block_table")
    if block_table is None:
        return call.with_inputs(cu_seqlens_k=step["cu_seq_lens_k"])
    kv_lens = step["cu_seq_lens_k"].diff()
    k_cache, v_cache = step["k_cache"], step["v_cache"]
    append(Update(k_cache, v_cache, call.k, call.v, kv_lens, block_table, step["cu_seq_lens_q"], _ALIASES))
    return call._replace(k=k_cache, v=v_cache).with_inputs(kv_lens=kv_lens, page_table=block_table)
