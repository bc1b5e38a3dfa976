"""The cells that go through the candle adapter. Its example `sweep` races each against candle's own operations."""

import json
import subprocess
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

from cells import Draw, Family
from outcome import Outcome
from products import draw_block, draw_width
from stock_attention import draw_decode, draw_heads, draw_prompt

Sizes = dict[str, int]


def prompt(draw: Draw) -> Sizes:
    return asdict(draw_prompt(draw)) | {"causal": int(draw.flag("causal"))}


def decode(draw: Draw) -> Sizes:
    return asdict(draw_decode(draw)) | {"causal": 1}


def cache(draw: Draw) -> Sizes:
    _, heads, size = draw_heads(draw, is_grouped=False)
    tokens = draw.size("s", range(1, 5), range(1, 300), (1, 512, 2048))
    batch = draw.count("b", max(tokens, 16) * heads * size, odd=3e5, large=2e6)
    return {"batch": batch, "queries": tokens, "kv_heads": heads, "head_size": size}


def layer(draw: Draw) -> Sizes:
    rows, columns = draw_block(draw)
    sizes = {name: draw.size(name, range(8, 65), range(100, 1000), (1024, 2048)) for name in "nk"}
    sizes |= {"block_rows": rows, "block_columns": columns, "percent": draw.choice("percent", (5, 10, 20, 50))}
    return sizes | {"tokens": draw_width(draw, "tokens")}


def grouped(draw: Draw) -> Sizes:
    sizes = {name: draw.size(name, (16, 32, 64), range(30, 400), (512, 1024)) for name in "nk"}
    experts = draw.size("e", range(1, 9), range(3, 33), (8, 16))
    return sizes | {"experts": experts, "tokens": draw.size("t", range(1, 17), range(1, 300), (4, 64, 512))}


def delta(draw: Draw) -> Sizes:
    heads = draw.size("h", range(1, 5), (1, 3, 5), (4, 16))
    size = draw.size("d", (8, 16, 32), (24, 48, 96), (64, 128))
    return {"heads": heads, "head_size": size, "tokens": draw.size("t", range(1, 33), range(1, 200), (1, 64))}


# The names are those that the example knows. All functions of `candle-flash-attn` end in one of the first three.
FAMILIES: list[Family[Sizes]] = [
    Family("flash_attn", prompt),
    Family("flash_attn_varlen", prompt, trains=False),
    Family("paged", decode, trains=False),
    Family("decode", decode, trains=False),
    Family("append_kv", cache, trains=False),
    Family("copy_pages", cache, trains=False),
    Family("BlockSparseLinear", layer, trains=False),
    Family("GroupedMatmul", grouped, trains=False),
    Family("DeltaRule", delta, trains=False, types=["f32"]),
]


def run(program: Path, seed: int, is_chosen: Callable[[str], bool], fixed: dict[str, str]) -> list[Outcome]:
    outcomes = []
    requests = []
    for family in FAMILIES:
        for cell in filter(is_chosen, family.cells("candle")):
            draw = Draw(seed, cell, fixed)
            sizes = family.make(draw)
            requests.append({"family": family.name, "type": draw.type_name, "training": draw.is_training} | sizes)
            outcomes.append(Outcome(cell, draw.description()))
    if not requests:
        return []
    answers = subprocess.run([program], input=json.dumps(requests), stdout=subprocess.PIPE, text=True, check=True)
    for outcome, answer in zip(outcomes, json.loads(answers.stdout), strict=True):
        vars(outcome).update(answer)
    return outcomes
