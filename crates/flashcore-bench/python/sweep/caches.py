"""The cells of attention on a cache, and of the operations around it."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any

import flashcore
import torch
from cells import Contender, Draw, Family, Race, int32, on_same_inputs
from flashcore._kv_cache import Update, append
from stock_attention import Attend, Shape, as_bias, draw_decode, draw_heads, draw_prompt, stock_ways, tokens_first
from torch import Tensor

E4M3 = torch.float8_e4m3fn


def draw_page(draw: Draw) -> int:
    return draw.size("page", (1, 4, 16), (7, 16, 48), (16, 64, 256))


def paged(caches: list[Tensor], page: int) -> tuple[list[Tensor], Tensor]:
    """The pages of `[batch, keys, heads, size]` in a random order, and their table."""
    whole = [torch.nn.functional.pad(x, (0, 0, 0, 0, 0, -x.shape[1] % page)) for x in caches]
    pages = [x.view(-1, page, *x.shape[2:]) for x in whole]
    order = torch.randperm(len(pages[0]))
    return [x[order] for x in pages], order.argsort().int().view(len(caches[0]), -1)


def stock_on_cache(shape: Shape, lengths: list[int], dtype: torch.dtype) -> dict[str, Attend]:
    """Causal attention on `[batch, keys, heads, size]`: padded, and one sequence at a time."""
    if min(lengths) == shape.keys:
        return tokens_first(stock_ways(shape, dtype, causal=True))
    seen = shape.distances() >= shape.keys - int32(lengths).view(-1, 1, 1, 1)
    ways = tokens_first(stock_ways(shape, dtype, bias=as_bias(seen, dtype)))
    singles = [tokens_first(stock_ways(replace(shape, batch=1, keys=keys), dtype, causal=True)) for keys in lengths]

    def loop(name: str, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        rows = zip(singles, lengths, q.split(1), k.split(1), v.split(1), strict=True)
        return torch.cat([ways[name](q, k[:, :keys], v[:, :keys]) for ways, keys, q, k, v in rows])

    return ways | {f"{name}, loop": partial(loop, name) for name in ways if all(name in x for x in singles)}


def draw_lengths(draw: Draw, shape: Shape) -> list[int]:
    return draw.lengths(shape.batch, shape.keys, shape.queries) if draw.flag("uneven") else [shape.keys] * shape.batch


def rotated(x: Tensor, cos: Tensor, sin: Tensor, is_interleaved: bool) -> Tensor:
    if is_interleaved:
        first, second = x[..., ::2], x[..., 1::2]
        return torch.stack((first * cos - second * sin, second * cos + first * sin), -1).flatten(-2)
    first, second = x.chunk(2, -1)
    return torch.cat((first * cos - second * sin, second * cos + first * sin), -1)


def rotary_tables(draw: Draw, positions: int, head_size: int) -> tuple[Tensor, Tensor]:
    angles = torch.randn(positions, head_size // 2)
    return angles.cos().to(draw.dtype), angles.sin().to(draw.dtype)


def read_cache(name: str, draw: Draw) -> Race:
    """Peers get the cache already gathered, in the type of the queries."""
    shape = draw_decode(draw)
    lengths = draw_lengths(draw, shape)
    q, *caches = shape.tensors(draw, heads_first=False)
    options: dict[str, Any] = {"cache_seqlens": int32(lengths), "causal": True}
    has_8_bits = draw.flag("fp8")
    if has_8_bits:
        caches = [x.to(E4M3).to(draw.dtype) for x in caches]
    stored = caches
    if draw.flag("paged"):
        stored, options["page_table"] = paged(caches, draw_page(draw))
    if has_8_bits:
        stored = [x.to(E4M3) for x in stored]
    peers = {peer: Contender(way, [q, *caches]) for peer, way in stock_on_cache(shape, lengths, draw.dtype).items()}
    return Race(Contender(partial(attrgetter(name)(flashcore), **options), [q, *stored]), peers)


def step_on_cache(draw_shape: Callable[[Draw], Shape], draw: Draw) -> Race:
    """New keys and values are appended, and perhaps rotated, before the attention."""
    shape = draw_shape(draw)
    lengths = draw_lengths(draw, shape)
    starts = int32(lengths) - shape.queries
    q, k_cache, v_cache = shape.tensors(draw, heads_first=False)
    new = [draw.normal(shape.batch, shape.queries, shape.kv_heads, shape.head_size) for _ in "kv"]
    rotary = draw.choice("rotary", ("none", "halves", "interleaved"))
    cos, sin = rotary_tables(draw, shape.keys, shape.head_size)
    options: dict[str, Any] = {"cache_seqlens": starts, "causal": True}
    if rotary != "none":
        options |= {"rotary_cos": cos, "rotary_sin": sin, "rotary_interleaved": rotary == "interleaved"}
    rows = torch.arange(shape.batch)[:, None]
    positions = starts[:, None] + torch.arange(shape.queries)

    def stock(way: Attend, q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if rotary != "none":
            tables = (cos[positions, None], sin[positions, None])
            q, k = (rotated(x, *tables, rotary == "interleaved") for x in (q, k))
        k_cache[rows, positions] = k
        v_cache[rows, positions] = v
        return way(q, k_cache, v_cache)

    theirs = [q, k_cache.clone(), v_cache.clone(), *new]
    peers = {
        name: Contender(partial(stock, x), theirs) for name, x in stock_on_cache(shape, lengths, draw.dtype).items()
    }
    return Race(Contender(partial(flashcore.flash_attn_with_kvcache, **options), [q, k_cache, v_cache, *new]), peers)


def append_alone(draw: Draw) -> Race:
    """The write into a paged cache that `flash_attn_with_kvcache` and vLLM's back end make."""
    _, heads, size = draw_heads(draw, is_grouped=False)
    tokens = draw.size("s", range(1, 5), range(1, 300), (1, 512, 2048))
    batch = draw.count("b", max(tokens, 16) * heads * size, odd=3e5, large=2e6)
    page = draw_page(draw)
    pages_each = -(-tokens // page)
    table = torch.randperm(batch * pages_each).view(batch, -1)
    places = torch.arange(tokens)
    slots = (table[:, places // page] * page + places % page).flatten()
    new = [draw.normal(batch, tokens, heads, size) for _ in "kv"]
    stored_type = E4M3 if draw.flag("fp8") else draw.dtype
    rotary = draw.choice("rotary", ("none", "halves", "interleaved")) if stored_type != E4M3 else "none"
    cos, sin = rotary_tables(draw, tokens, size)

    def new_caches() -> tuple[Tensor, Tensor]:
        shape = (2, batch * pages_each, page, heads, size)
        return tuple(torch.zeros(shape, dtype=stored_type))

    our_caches, their_caches = new_caches(), new_caches()
    update = Update(*our_caches, *new, int32([tokens] * batch), table.int())
    if rotary != "none":
        update = update._replace(rotary_cos=cos, rotary_sin=sin, rotary_interleaved=rotary == "interleaved")
    rows = [x.flatten(0, 1).view(torch.uint8) for x in their_caches]

    def stock(k: Tensor, v: Tensor) -> None:
        if rotary != "none":
            k = rotated(k, cos[:, None], sin[:, None], rotary == "interleaved")
        for cache, x in zip(rows, (k, v), strict=True):
            cache.index_copy_(0, slots, x.to(stored_type).flatten(0, 1).view(torch.uint8))

    ours = Contender(partial(append, update), compared=lambda _: our_caches)
    return Race(ours, {"index_copy_": Contender(stock, new, compared=lambda _: their_caches)})


def latent(draw: Draw) -> Race:
    heads = draw.size("h", (2, 4, 16), (5, 12, 20), (16, 64, 128))
    values = draw.size("dv", (16, 32), (96, 256), (512,))
    keys = draw.size("k", range(1, 64), range(64, 2000), (1024, 4096))
    shape = Shape(draw.count("b", heads * keys * values, odd=2e7, large=2e8), heads, 1, 1, keys, values + values // 8)
    q, k, _ = shape.tensors(draw)
    return on_same_inputs([q, k, k[..., :values]], flashcore.attention, stock_ways(shape, draw.dtype))


def selected(draw: Draw) -> Race:
    shape = draw_decode(draw, queries=(1,))
    count = max(1, shape.keys // draw.choice("one_in", (2, 8, 32)))
    indices = torch.stack([torch.randperm(shape.keys)[:count] for _ in range(shape.batch)])
    rows = (indices + shape.keys * torch.arange(shape.batch)[:, None]).flatten()

    def gathered(way: Attend, q: Tensor, *caches: Tensor) -> Tensor:
        return way(q, *(x.flatten(0, 1).index_select(0, rows).unflatten(0, indices.shape) for x in caches))

    ways = tokens_first(stock_ways(replace(shape, keys=count), draw.dtype))
    ours = partial(flashcore.attention, layout="bshd", key_indices=indices.int()[:, None])
    peers: dict[str, Any] = {f"{name}, gathered": partial(gathered, way) for name, way in ways.items()}
    return on_same_inputs(shape.tensors(draw, heads_first=False), ours, peers)


def draft_tree(draw: Draw) -> Race:
    shape = draw_decode(draw, queries=(3, 8, 21))
    sees = (torch.rand(shape.batch, shape.queries, shape.queries) < 0.5).tril() | torch.eye(shape.queries).bool()
    seen = torch.nn.functional.pad(sees, (shape.keys - shape.queries, 0), value=True)[:, None]
    peers = stock_ways(shape, draw.dtype, bias=as_bias(seen, draw.dtype))
    return on_same_inputs(shape.tensors(draw), partial(flashcore.attention, draft_mask=sees), peers)


def shared_prefix(draw: Draw) -> Race:
    shape = draw_decode(draw, queries=(1,))
    page = draw_page(draw)
    q, *caches = shape.tensors(draw, heads_first=False)
    shared_pages = shape.keys * 3 // 4 // page
    for cache in caches:
        cache[1:, : shared_pages * page] = cache[0, : shared_pages * page]
    pages, table = paged(caches, page)
    table[1:, :shared_pages] = table[0, :shared_pages]
    lengths = int32([shape.keys] * shape.batch)
    ours = partial(flashcore.attention, layout="bshd", page_table=table, kv_lens=lengths, share_prefixes=True)
    peers = {name: Contender(way, [q, *caches]) for name, way in tokens_first(stock_ways(shape, draw.dtype)).items()}
    return Race(Contender(ours, [q, *pages]), peers)


def copy_pages(draw: Draw) -> Race:
    _, heads, size = draw_heads(draw, is_grouped=False)
    page = draw_page(draw)
    copies = draw.count("copies", page * heads * size, odd=5e5, large=4e6)
    our_cache = draw.normal(2 * copies, page, heads, size)
    pairs = torch.randperm(2 * copies).view(-1, 2)
    sources, targets = pairs.T.contiguous()

    def loop(cache: Tensor) -> Tensor:
        for source, target in pairs.tolist():
            cache[target] = cache[source]
        return cache

    peers = {
        "index_copy_": Contender(lambda x: x.index_copy_(0, targets, x.index_select(0, sources)), [our_cache.clone()]),
        "loop": Contender(loop, [our_cache.clone()]),
    }
    return Race(Contender(flashcore.copy_pages, [our_cache, pairs.int()], compared=lambda _: our_cache), peers)


def draw_states(draw: Draw, splits: int) -> tuple[int, int, int, int]:
    heads, _, size = draw_heads(draw)
    queries = draw.size("q", range(1, 9), range(1, 300), (1, 256, 1024))
    return draw.count("b", splits * queries * heads * size, odd=5e5, large=4e6), queries, heads, size


def merge(draw: Draw) -> Race:
    batch, queries, heads, size = draw_states(draw, 2)
    outs = [draw.normal(batch, queries, heads, size) for _ in range(2)]
    lses = [draw.normal(batch, heads, queries, dtype=torch.float32) for _ in range(2)]

    def stock(first: Tensor, first_lse: Tensor, second: Tensor, second_lse: Tensor) -> tuple[Tensor, Tensor]:
        share = torch.sigmoid(second_lse - first_lse).mT[..., None].to(first.dtype)
        return torch.lerp(first, second, share), torch.logaddexp(first_lse, second_lse)

    return on_same_inputs([outs[0], lses[0], outs[1], lses[1]], flashcore.merge_attention, {"lerp": stock})


def combine(draw: Draw) -> Race:
    splits = draw.size("splits", range(1, 5), range(2, 20), (2, 8, 32))
    shape = (splits, *draw_states(draw, splits))

    def stock(outs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
        return (outs * lses.softmax(0)[..., None].to(outs.dtype)).sum(0), lses.logsumexp(0)

    inputs = [draw.normal(*shape), draw.normal(*shape[:-1], dtype=torch.float32)]
    return on_same_inputs(inputs, flashcore.flash_attn_3.flash_attn_combine, {"softmax and sum": stock})


KVCACHE = "flash_attn_with_kvcache"
FAMILIES = [
    Family(KVCACHE, partial(read_cache, KVCACHE), [KVCACHE], trains=False),
    Family(
        f"flash_attn_3.{KVCACHE}", partial(read_cache, f"flash_attn_3.{KVCACHE}"), [f"flash_attn_3.{KVCACHE}"], False
    ),
    Family("kvcache-step", partial(step_on_cache, draw_decode), [KVCACHE], trains=False),
    Family("kvcache-prefill", partial(step_on_cache, draw_prompt), [KVCACHE], trains=False),
    Family("kvcache-append", append_alone, trains=False),
    Family("attention-latent", latent, ["attention"], trains=False),
    Family("attention-selected", selected, ["attention"], trains=False),
    Family("attention-draft", draft_tree, ["attention"], trains=False),
    Family("attention-prefix", shared_prefix, ["attention"], trains=False),
    Family("copy_pages", copy_pages, ["copy_pages"], trains=False),
    Family("merge_attention", merge, ["merge_attention"]),
    Family("flash_attn_combine", combine, ["flash_attn_3.flash_attn_combine"]),
]
