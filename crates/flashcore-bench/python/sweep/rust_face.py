"""The cells that go through Rust's plans. Each is a case of the benchmark, which races it against all its peers."""

import json
import subprocess
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from cells import Draw, Family
from outcome import Outcome
from products import draw_block, draw_features, draw_width
from stock_attention import Shape, draw_decode, draw_prompt

OURS = "FlashCore"
TRIAL_MILLISECONDS = 20


def attention(shape: Shape, *words: str) -> str:
    sizes = f"b={shape.batch},h={shape.heads},kv={shape.kv_heads},q={shape.queries},k={shape.keys},d={shape.head_size}"
    return ",".join([f"attention:{sizes}", *filter(None, words)])


def prompt(draw: Draw) -> str:
    feature = draw.choice("feature", ("", "", "causal", "causal", "mask=padding", "mask=bias", "dropout"))
    return attention(draw_prompt(draw), feature)


def decode(draw: Draw) -> str:
    feature = draw.choice("feature", ("", "page=16", "page=16,cache=e4m3"))
    return attention(draw_decode(draw), "causal", feature)


def blocks(kind: str, draw: Draw) -> str:
    block = draw_block(draw)
    m, k = (draw.size(name, range(16, 65), range(100, 1000), (1024, 2048)) for name in "mk")
    percent = draw.choice("percent", (10, 20, 50))
    other = f"n={k},k={draw_width(draw)}" if kind == "sampled" else f"k={k},n={draw_width(draw)}"
    return f"{kind}:m={m},{other},block={block[0]}x{block[1]},percent={percent},narrow,same_type"


def scattered(kind: str, draw: Draw) -> str:
    nodes = draw.size("nodes", range(16, 100), range(300, 5000), (4096, 20_000))
    degree = draw.size("degree", range(1, 6), range(2, 40), (4, 16))
    width = f"{'k' if kind == 'sampled' else 'n'}={draw_features(draw)}"
    return f"{kind}:block=1,m={nodes},per_row={degree},{width},same_type"


def grouped(draw: Draw) -> str:
    experts = draw.size("e", range(1, 9), range(3, 33), (8, 16))
    tokens = draw.size("t", range(1, 17), range(1, 300), (4, 64, 512))
    k, n = (32 * draw.size(name, (1, 2), range(1, 13), (16, 32)) for name in "kn")
    return f"grouped:e={experts},t={tokens},n={n},k={k}" + draw.choice("form", ("", ",across", ",fused", ",mxfp4"))


def delta(draw: Draw) -> str:
    heads = draw.size("h", range(1, 5), (1, 3, 5), (4, 16))
    size = draw.size("d", (8, 16, 32), (24, 48, 96), (64, 128))
    return f"delta:h={heads},d={size},t={draw.size('t', range(1, 33), range(1, 200), (1, 256))}"


FAMILIES: list[Family[str]] = [
    Family("attention", prompt),
    Family("decode", decode, trains=False),
    *(Family(kind, partial(blocks, kind), trains=False) for kind in ("spmm", "linear", "sampled")),
    *(Family(f"{kind}-csr", partial(scattered, kind), trains=False, types=["f32"]) for kind in ("spmm", "sampled")),
    Family("grouped", grouped, trains=False),
    Family("delta", delta, types=["f32", "bf16"]),
]


def outcome_of(race: dict[str, Any]) -> Outcome:
    outcome = Outcome(race["suite"].replace(".", "/"), race["case"])
    contenders = {contender["name"]: contender for contender in race["contenders"]}
    medians = {name: x["device"]["p50_us"] / 1e6 for name, x in contenders.items() if x["device"]}
    peers = [(seconds, name) for name, seconds in medians.items() if not name.startswith(OURS)]
    if OURS not in medians or not peers:
        outcome.failure = contenders[OURS]["failure"] or "no peer serves it"
    else:
        outcome.our_seconds = medians[OURS]
        outcome.peer_seconds, outcome.peer = min(peers)
    return outcome


def run(program: Path, seed: int, is_chosen: Callable[[str], bool], fixed: dict[str, str]) -> list[Outcome]:
    """`program` is `flashcore-bench`. A cell's name goes through it as that of a suite, which has no slashes."""
    entries = []
    for family in FAMILIES:
        for cell in filter(is_chosen, family.cells("rust")):
            draw = Draw(seed, cell, fixed)
            passes = ",training" if draw.is_training else ""
            entries.append(f"{cell.replace('/', '.')}/{family.make(draw)},{draw.type_name}{passes}")
    if not entries:
        return []
    with tempfile.TemporaryDirectory() as folder:
        # Compiling FlexAttention would take longer than all the rest.
        options = ["--cpu", "--peers", "--without=Flex", f"--milliseconds={TRIAL_MILLISECONDS}", f"--out={folder}"]
        finished = subprocess.run([program, "bench", *options, *entries], stdout=subprocess.DEVNULL, check=False)
        results = Path(folder, "results.json")
        if not results.exists():
            finished.check_returncode()
        return [outcome_of(race) for race in json.loads(results.read_bytes())["races"]]
