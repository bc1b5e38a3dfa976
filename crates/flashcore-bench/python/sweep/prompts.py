"""The cells of attention without a cache."""

import itertools
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any

import flashcore
import torch
from cells import Contender, Draw, Family, Race, int32, on_same_inputs
from stock_attention import (
    Attend,
    Shape,
    as_bias,
    draw_decode,
    draw_heads,
    draw_prompt,
    stock_ways,
    tokens_first,
    unfused,
)
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention as sdpa

SOFTCAP = 20.0
DROPOUT = 0.1


def draw_cross(draw: Draw) -> Shape:
    """Many queries on few keys, as in a diffusion model."""
    heads, kv_heads, size = draw_heads(draw, is_grouped=False)
    queries = draw.size("q", range(8, 65), range(65, 1500), (1024, 4096))
    keys = draw.size("k", range(1, 9), range(2, 100), (16, 77, 128))
    return Shape(draw.count("b", heads * queries * (keys + 32) * size, 5e7, 3e8), heads, kv_heads, queries, keys, size)


def draw_windows(draw: Draw) -> Shape:
    """Many short sequences, as in a Swin transformer."""
    heads, kv_heads, size = draw_heads(draw, is_grouped=False)
    tokens = draw.size("s", range(2, 9), range(3, 50), (4, 16, 49, 64))
    return Shape(draw.count("b", heads * tokens * size, 5e5, 2e6, tiny=32), heads, kv_heads, tokens, tokens, size)


def plain(draw_shape: Callable[[Draw], Shape], draw: Draw) -> Race:
    shape = draw_shape(draw)
    causal = shape.queries == shape.keys and draw.flag("causal")
    if draw.flag("transposed"):
        inputs = [x.transpose(1, 2) for x in shape.tensors(draw, heads_first=False)]
    else:
        inputs = shape.tensors(draw)
    ours = partial(flashcore.scaled_dot_product_attention, is_causal=causal, enable_gqa=True)
    return on_same_inputs(inputs, ours, stock_ways(shape, draw.dtype, causal))


def masked(draw: Draw) -> Race:
    shape = draw_prompt(draw)
    kind = draw.choice("mask", ("padding", "random", "bias"))
    if kind == "padding":
        mask = torch.arange(shape.keys) < int32(draw.lengths(shape.batch, shape.keys)).view(-1, 1, 1, 1)
    elif kind == "random":
        mask = (torch.rand(shape.queries, shape.keys) < 0.5) | (shape.distances() == 0)
    else:
        mask = draw.normal(1, shape.heads, shape.queries, shape.keys)
    bias = mask if kind == "bias" else as_bias(mask, draw.dtype)
    ours = partial(flashcore.scaled_dot_product_attention, attn_mask=mask, enable_gqa=True)
    return on_same_inputs(shape.tensors(draw), ours, stock_ways(shape, draw.dtype, bias=bias))


def learned_bias(draw: Draw) -> Race:
    shape = draw_windows(draw) if draw.flag("windows") else draw_prompt(draw, is_grouped=False)
    inputs = [*shape.tensors(draw), draw.normal(1, shape.heads, shape.queries, shape.keys)]
    return on_same_inputs(inputs, flashcore.scaled_dot_product_attention, {"SDPA": sdpa, "unfused": unfused})


def dropout(draw: Draw) -> Race:
    ours = partial(flashcore.scaled_dot_product_attention, dropout_p=DROPOUT)
    peers: dict[str, Attend] = {"SDPA": partial(sdpa, dropout_p=DROPOUT), "unfused": partial(unfused, dropout=DROPOUT)}
    race = on_same_inputs(draw_prompt(draw, is_grouped=False).tensors(draw), ours, peers)
    race.is_random = True
    return race


def switch(draw: Draw) -> Race:
    shape = draw_prompt(draw, is_grouped=False)
    if draw.choice("caller", ("sdpa", "module")) == "sdpa":
        inputs = shape.tensors(draw)
        attend = partial(sdpa, is_causal=draw.flag("causal"))
    else:
        width = shape.heads * shape.head_size
        module = torch.nn.MultiheadAttention(width, shape.heads, batch_first=True, dtype=draw.dtype)
        module.train(draw.is_training).requires_grad_(False)
        inputs = [draw.normal(min(shape.batch, 2), shape.queries, width)]
        attend = partial(lambda x: module(x, x, x, need_weights=False)[0])
    return Race(Contender(attend, inputs, context=flashcore.install), {"stock": Contender(attend, inputs)})


def packed_as(name: str, tensors: list[Tensor]) -> tuple[list[Tensor], Callable[[Attend], Callable[..., Tensor]]]:
    """The inputs of the FlashAttention function with this name, and what makes a peer take them."""
    q, k, v = tensors
    if "qkvpacked" in name:
        return [torch.stack(tensors, -3)], lambda way: lambda qkv: way(*qkv.unbind(-3))
    if "kvpacked" in name:
        return [q, torch.stack((k, v), -3)], lambda way: lambda q, kv: way(q, *kv.unbind(-3))
    return tensors, lambda way: way


def flash(name: str, draw: Draw) -> Race:
    shape = draw_prompt(draw, is_grouped="qkvpacked" not in name)
    options: dict[str, Any] = {"causal": draw.flag("causal")}
    bias = None
    feature = draw.choice("feature", ("none", "window", "softcap", "chunk" if "flash_attn_3" in name else "alibi"))
    span = 1 + shape.keys // 4
    if feature == "window":
        options["window_size"] = (span, span)
        bias = as_bias(shape.distances().abs() <= span, draw.dtype)
    elif feature == "chunk":
        options["attention_chunk"] = span
        chunks = torch.arange(shape.keys) // span
        bias = as_bias(chunks[:, None] == chunks, draw.dtype)
    elif feature == "softcap":
        options["softcap"] = SOFTCAP
    elif feature == "alibi":
        options["alibi_slopes"] = slopes = torch.linspace(-1, -8, shape.heads).exp2()
        bias = (-slopes.view(1, -1, 1, 1) * shape.distances().abs()).to(draw.dtype)
    ways = tokens_first(stock_ways(shape, draw.dtype, options["causal"], bias, options.get("softcap", 0.0)))
    inputs, adapt = packed_as(name, shape.tensors(draw, heads_first=False))
    ours = partial(attrgetter(name)(flashcore), **options)
    return on_same_inputs(inputs, ours, {peer: adapt(way) for peer, way in ways.items()})


def stock_varlen(shape: Shape, lengths: list[int], causal: bool, dtype: torch.dtype) -> dict[str, Attend]:
    """They take packed tokens, and know the lengths beforehand."""

    def loop(*packed: Tensor) -> Tensor:
        sequences = zip(*(x.transpose(0, 1)[None].split(lengths, 2) for x in packed), strict=True)
        outputs = [sdpa(q, k, v, is_causal=causal, enable_gqa=True) for q, k, v in sequences]
        return torch.cat([out[0].transpose(0, 1) for out in outputs])

    is_token = torch.arange(shape.keys) < int32(lengths)[:, None]
    places = is_token.flatten().nonzero().flatten()
    sources = (is_token.flatten().cumsum(0) - 1).clamp(min=0)
    # Causality alone hides padding on the right.
    bias = None if causal else as_bias(is_token[:, None, None], dtype)

    def padded(way: Attend, *packed: Tensor) -> Tensor:
        out = way(*(x.index_select(0, sources).unflatten(0, is_token.shape) for x in packed))
        return out.flatten(0, 1).index_select(0, places)

    ways = tokens_first(stock_ways(shape, dtype, causal, bias))
    return {"SDPA loop": loop, **{f"{name}, padded": partial(padded, way) for name, way in ways.items()}}


def varlen(name: str, draw: Draw) -> Race:
    heads, kv_heads, size = draw_heads(draw, is_grouped="qkvpacked" not in name)
    longest = draw.size("longest", range(2, 25), range(9, 200), (32, 128, 512))
    batch = draw.count("b", heads * longest * (longest + 64) * size, odd=6e7, large=3e8)
    lengths = draw.lengths(batch, longest)
    causal = draw.flag("causal")
    tensors = [draw.normal(sum(lengths), count, size) for count in (heads, kv_heads, kv_heads)]
    inputs, adapt = packed_as(name, tensors)

    function = attrgetter(name)(flashcore)
    offsets = int32([0, *itertools.accumulate(lengths)])
    layout = (offsets, longest) if "qkvpacked" in name else (offsets, offsets, longest, longest)
    options = {"is_causal": causal, "enable_gqa": True} if "varlen_attn" in name else {"causal": causal}
    if name.endswith("_out"):
        function = partial(function, torch.empty_like(tensors[0]))
    ways = stock_varlen(Shape(batch, heads, kv_heads, longest, longest, size), lengths, causal, draw.dtype)
    peers = {peer: adapt(way) for peer, way in ways.items()}
    return on_same_inputs(inputs, lambda *x: function(*x, *layout, **options), peers)


def general(draw: Draw) -> Race:
    shape = draw_prompt(draw)
    inputs = shape.tensors(draw)
    feature = draw.choice("feature", ("sinks", "lengths", "blocks"))
    if feature == "sinks":
        bias = as_bias(shape.distances() >= 0, draw.dtype)
        return on_same_inputs(
            [*inputs, draw.normal(shape.heads)],
            lambda q, k, v, sinks: flashcore.attention(q, k, v, causal=True, sinks=sinks),
            {"unfused": lambda q, k, v, sinks: unfused(q, k, v, bias, sinks=sinks)},
        )
    if feature == "lengths":
        lengths = int32(draw.lengths(shape.batch, shape.keys))
        ours = partial(flashcore.attention, kv_lens=lengths)
        seen = torch.arange(shape.keys) < lengths.view(-1, 1, 1, 1)
    else:
        side = draw.size("block", (2, 4, 16), (5, 16, 24), (16, 64, 128))
        blocks = torch.arange(shape.keys) // side
        count = int(blocks[-1]) + 1
        is_open = (torch.rand(count, count) < 0.3) | torch.eye(count, dtype=torch.bool)
        ours = partial(flashcore.attention, block_mask=is_open, block_size=(side, side))
        seen = is_open[blocks][:, blocks]
    return on_same_inputs(inputs, ours, stock_ways(shape, draw.dtype, bias=as_bias(seen, draw.dtype)))


def draw_mask_rule(draw: Draw, tokens: int) -> Callable[..., Tensor]:
    span = 1 + tokens // 5
    documents = (torch.rand(tokens) < 4 / tokens).cumsum(0)
    rules: dict[str, Callable[..., Tensor]] = {
        "causal": lambda b, h, i, j: j <= i,
        "window": lambda b, h, i, j: (j <= i) & (i - j < span),
        "prefix": lambda b, h, i, j: (j <= i) | (j < span),
        "documents": lambda b, h, i, j: documents[i] == documents[j],
        "dilated": lambda b, h, i, j: (i - j) % 3 == 0,
    }
    return rules[draw.choice("rule", list(rules))]


def flex_mask(draw: Draw) -> Race:
    shape = draw_prompt(draw)
    rule = draw_mask_rule(draw, shape.keys)
    block_mask = flashcore.create_block_mask(rule, None, None, shape.queries, shape.keys, "cpu")
    places = torch.arange(shape.keys)
    bias = as_bias(rule(0, 0, places[:, None], places), draw.dtype)
    ours = partial(flashcore.flex_attention, block_mask=block_mask, enable_gqa=True)
    return on_same_inputs(shape.tensors(draw), ours, stock_ways(shape, draw.dtype, bias=bias))


def flex_score(draw: Draw) -> Race:
    shape = draw_prompt(draw)
    slopes = torch.linspace(-1, -8, shape.heads).exp2()
    table = torch.randn(shape.heads, 2 * shape.keys)
    last = shape.keys
    rules: dict[str, Callable[..., Tensor]] = {
        "alibi": lambda score, b, h, i, j: score - slopes[h] * (i - j).abs(),
        "relative": lambda score, b, h, i, j: score + table[h, i - j + last],
        "softcap": lambda score, b, h, i, j: SOFTCAP * torch.tanh(score / SOFTCAP),
    }
    name = draw.choice("rule", list(rules))
    if name == "softcap":
        peers = stock_ways(shape, draw.dtype, softcap=SOFTCAP)
    else:
        places = torch.arange(shape.keys)
        bias = rules[name](0, 0, torch.arange(shape.heads).view(1, -1, 1, 1), places[:, None], places)
        peers = stock_ways(shape, draw.dtype, bias=bias.to(draw.dtype))
    ours = partial(flashcore.flex_attention, score_mod=rules[name], enable_gqa=True)
    return on_same_inputs(shape.tensors(draw), ours, peers)


def block_mask(draw: Draw) -> Race:
    from torch.nn.attention.flex_attention import create_block_mask

    tokens = draw.size("s", range(1, 257), range(257, 1500), (2048, 4096))
    rule = draw_mask_rule(draw, tokens)
    side = draw.choice("block", (32, 128))

    def making(create: Callable[..., Any]) -> Contender:
        # PyTorch never calls a block full if it reaches past the edge, so only the open ones are compared.
        call = partial(create, rule, None, None, tokens, tokens, "cpu", side)
        return Contender(call, compared=lambda mask: mask.to_dense())

    return Race(making(flashcore.create_block_mask), {"PyTorch": making(create_block_mask)})


def family_of(name: str, make: Callable[[str, Draw], Race]) -> Family[Race]:
    return Family(name, partial(make, name), [name], trains=not name.endswith("_out"))


SDPA = ["scaled_dot_product_attention"]
FLASH = ["flash_attn_func", "flash_attn_kvpacked_func", "flash_attn_qkvpacked_func"]
FLASH += ["flash_attn_3.flash_attn_func", "flash_attn_3.flash_attn_qkvpacked_func"]
VARLEN = ["flash_attn_varlen_func", "flash_attn_varlen_kvpacked_func", "flash_attn_varlen_qkvpacked_func"]
VARLEN += ["flash_attn_3.flash_attn_varlen_func", "varlen_attn", "varlen_attn_out"]
FAMILIES = [
    Family("sdpa", partial(plain, draw_prompt), SDPA),
    Family("sdpa-cross", partial(plain, draw_cross), SDPA),
    Family("sdpa-windows", partial(plain, draw_windows), SDPA),
    Family("sdpa-decode", partial(plain, draw_decode), SDPA),
    Family("sdpa-mask", masked, SDPA),
    Family("sdpa-learned-bias", learned_bias, SDPA),
    Family("sdpa-dropout", dropout, SDPA),
    Family("switch", switch, ["install"]),
    Family("attention", general, ["attention"]),
    Family("flex-mask", flex_mask, ["flex_attention"]),
    Family("flex-score", flex_score, ["flex_attention"]),
    Family("create_block_mask", block_mask, ["create_block_mask"], trains=False, types=["f32"]),
    *(family_of(name, flash) for name in FLASH),
    *(family_of(name, varlen) for name in VARLEN),
]
