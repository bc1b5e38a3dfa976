"""The peers of attention on 8-bit and latent caches, selected keys, draft trees and shared prefixes.

One that has no 8-bit form gets the cache widened for free, and all get a paged cache gathered for free.
"""

import functools
from typing import Any

import torch
from attention import BACKENDS, Case, first, heads_first
from cpu_engines import by_matmul
from peer import Call, Peers, Tensors, Way, installed, require
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

FLASH_MLA_PAGE = 64


class ServingCase(Case):
    """With the fields of `Serving` in `src/operations/serving.rs`."""

    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__(settings)
        self.latent: int | None = settings["latent"]
        self.selected: int | None = settings["selected"]
        self.tree: bool = settings["tree"]
        self.shares_prefixes: bool = settings["shares_prefixes"]
        self.kv_heads: int = settings["kv_heads"]
        self.value_dim: int = settings["value_dim"]

    def stacked(self, tensors: Tensors) -> list[Tensor]:
        """Q, K and V as `[batch, heads, tokens, size]`. A latent cache's V is all of K."""
        is_plain = self.is_even and not self.window and not self.block_period
        require(is_plain, "it is given only even batches with no mask")
        q, k, v = map(heads_first, self.sequences({"v": tensors["k"]} | tensors))
        return [q, k, k if self.latent else v]

    def widened(self, tensors: Tensors) -> list[Tensor]:
        """The same, scaled, and in one type of at least 16 bits."""
        dtype = tensors["q"].dtype if tensors["q"].element_size() > 1 else torch.bfloat16
        q, k, v = (
            x.to(dtype) * tensors[scale].to(dtype)[:, None, None] if scale in tensors else x.to(dtype)
            for x, scale in zip(self.stacked(tensors), ["q_scale", "k_scale", "v_scale"], strict=True)
        )
        return [q, k, k if self.latent else v]

    def folded_bias(self, tensors: Tensors, dtype: torch.dtype) -> Tensor | None:
        """For the rows of a KV head's query heads, one head after another."""
        queries = self.queries[0]
        if not self.causal and not self.tree:
            return None
        seen = torch.ones(queries, self.keys[0], dtype=torch.bool, device=tensors["q"].device)
        if self.causal:
            seen = seen.tril(self.keys[0] - queries)
        if self.tree:
            seen[:, -queries:] &= tensors["draft_mask"]
        return torch.zeros_like(seen, dtype=dtype).masked_fill(~seen, -torch.inf).repeat(self.group, 1)


def pytorch(case: ServingCase, backend: SDPBackend | None, tensors: Tensors) -> Call:
    """With each KV head's query heads folded into its rows. With no backend it is two products and a softmax."""
    require(tensors["q"].is_cuda or backend in (None, SDPBackend.FLASH_ATTENTION), "it needs a GPU")
    q, k, v = case.widened(tensors)
    shape = (*q.shape[:-1], case.value_dim)
    if q.shape[2] > 16:
        require(backend is not None and not case.selected and not case.latent, "it is raced only in decoding")
        require(case.is_square or not case.causal, "its causal mask is aligned top-left")
        return Call(functools.partial(scaled_dot_product_attention, q, k, v, is_causal=case.causal, enable_gqa=True))
    q = q.reshape(q.shape[0], case.kv_heads, -1, q.shape[3])
    bias = case.folded_bias(tensors, q.dtype)

    def attend(k: Tensor, v: Tensor) -> Tensor:
        if backend is None:
            return by_matmul(q, k, v[..., : case.value_dim], bias)
        # Its fused kernels want values as wide as the keys.
        return scaled_dot_product_attention(q, k, v, bias)[..., : case.value_dim]

    if not case.selected:
        return Call(functools.partial(attend, k, v), lambda out: out.reshape(shape))
    require(case.is_decode and case.selected <= case.keys[0], "it is raced only on one query with no empty slot")
    first_rows = torch.arange(k.shape[0] * k.shape[1], device=k.device).view(*k.shape[:2], 1) * k.shape[2]
    rows = (first_rows + tensors["key_indices"]).flatten()

    def selected(cache: Tensor) -> Tensor:
        return cache.flatten(0, 2).index_select(0, rows).view(*cache.shape[:2], -1, cache.shape[3])

    def gather_and_attend() -> Tensor:
        keys = selected(k)
        return attend(keys, keys if case.latent else selected(v))

    return Call(gather_and_attend, lambda out: out.reshape(shape))


def flash_attention_3(case: ServingCase, tensors: Tensors) -> Call:
    """Beside an 8-bit cache its queries must have 8 bits too, so they are rounded for free."""
    require(tensors["q"].is_cuda, "it needs a GPU")
    require(not case.selected and not case.tree, "it has no selected keys and no tree")
    library = installed("flash_attn_interface")
    q, k, v = (x.transpose(1, 2) for x in case.stacked(tensors))
    options: dict[str, Any] = {"causal": case.causal, "num_splits": 0, "softmax_scale": q.shape[3] ** -0.5}
    if case.latent:
        require(k.dtype == q.dtype and k.element_size() == 2, "its latent attention has 16 bits")
        options["qv"] = q[..., : case.latent]
        q, k, v = q[..., case.latent :], k[..., case.latent :], k[..., : case.latent]
    elif k.element_size() == 1:
        require(k.dtype == torch.float8_e4m3fn, "its 8-bit type is E4M3")
        q = q.to(k.dtype)
        for name in "qkv":
            if f"{name}_scale" in tensors:
                scale = tensors[f"{name}_scale"].view(case.kv_heads, -1)[:, 0]
                options[f"{name}_descale"] = scale.expand(q.shape[0], -1).contiguous()
    run = functools.partial(library.flash_attn_func, q, k, v, **options)
    return Call(run, lambda result: case.from_tokens_first(first(result)))


def flash_mla(case: ServingCase, tensors: Tensors) -> Call:
    q, k = tensors["q"], tensors["k"]
    require(q.is_cuda, "it needs a GPU")
    is_plain = k.dtype == q.dtype and k.element_size() == 2 and not case.selected and not case.tree
    require(is_plain and not case.has_packed_queries, "it is raced on whole 16-bit caches")
    require(case.key_storage == "paged" and k.shape[1] == FLASH_MLA_PAGE, "its pages hold 64 keys")
    library = installed("flash_mla")
    q = q.transpose(1, 2).contiguous()
    schedule = library.get_mla_metadata(tensors["kv_lens"], q.shape[1] * case.group, case.kv_heads)
    arguments = (q, k, tensors["page_table"], tensors["kv_lens"], case.latent, *schedule)
    run = functools.partial(library.flash_mla_with_kvcache, *arguments, causal=case.causal)
    return Call(run, lambda result: case.from_tokens_first(result[0]))


def peers(settings: dict[str, Any], on_gpu: bool) -> Peers:
    case = ServingCase(settings)
    found = {"PyTorch matmul": [Way(functools.partial(pytorch, case, None))]}
    for name, backend in BACKENDS.items():
        context = functools.partial(sdpa_kernel, [backend])
        found[f"PyTorch SDPA {name}"] = [Way(functools.partial(pytorch, case, backend), context=context)]
    found["FlashAttention-3"] = [Way(functools.partial(flash_attention_3, case))]
    if case.latent:
        found["FlashMLA"] = [Way(functools.partial(flash_mla, case))]
    return found
