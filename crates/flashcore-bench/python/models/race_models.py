"""Times whole models with FlashCore's attention and with PyTorch's. `cargo xtask bench models` runs it.

One model object serves both, in turns, after a check that they agree. The races through Transformers' attention
implementation download their weights from Hugging Face; those of the switch have random ones.
"""

import argparse
import itertools
import json
import statistics
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import flashcore
import torch
import transformers
from race_switch import SWITCH_CASES, SWITCH_HEADER, race_switch, switch_row
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

FORMAT_VERSION = 1
OURS = flashcore.register_with_transformers()
STOCK = "sdpa"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TYPES = {"f32": torch.float32, "bf16": torch.bfloat16}
# The norm of the two results' difference over that of one. bf16 rounds in each of up to 30 layers.
TOLERANCES = {"f32": 1e-4, "bf16": 0.1}
# A batch's lengths are spread evenly, from its longest down to this share of that.
SHORTEST_SHARE = 1 / 8
DECODED_TOKENS = 16
# Ordinary words, in both vocabularies.
TOKEN_RANGE = (2000, 20000)

Run = Callable[[], torch.Tensor]


@dataclass
class Case:
    name: str
    model: str
    prepare: Callable[[Any, torch.Tensor, torch.Tensor], Run]
    batch: int
    longest: int


@dataclass
class Result:
    case: str
    dtype: str
    ours_ms: float
    stock_ms: float
    # The median over the rounds, each of which sets two neighbouring runs against each other.
    speedup: float
    slowest_round: float
    fastest_round: float
    # The time in the attention function. On a GPU, whose calls return at once, it is not measured.
    ours_attention_ms: float | None
    stock_attention_ms: float | None


def encode(model: Any, tokens: torch.Tensor, mask: torch.Tensor) -> Run:
    return lambda: model(tokens, attention_mask=mask).last_hidden_state


def prefill(model: Any, tokens: torch.Tensor, mask: torch.Tensor) -> Run:
    """Padded on the left, as for generation."""
    mask = mask.flip(1)
    return lambda: model(tokens, attention_mask=mask, logits_to_keep=1).logits


def decode(model: Any, tokens: torch.Tensor, mask: torch.Tensor) -> Run:
    """The steps after `prefill`. Both contenders get the same tokens, so that a near tie cannot part them."""
    mask = mask.flip(1)
    cache = transformers.DynamicCache(config=model.config)
    model(tokens, attention_mask=mask, cache=cache, logits_to_keep=1)

    def run() -> torch.Tensor:
        for step in range(DECODED_TOKENS):
            grown = torch.nn.functional.pad(mask, (0, step + 1), value=1)
            logits = model(tokens[:, step : step + 1], attention_mask=grown, cache=cache).logits
        cache.crop(-DECODED_TOKENS)
        return logits

    return run


CASES = [
    Case("MiniLM, 32 texts of up to 128 tokens", MINILM, encode, 32, 128),
    Case("MiniLM, 16 texts of up to 256 tokens", MINILM, encode, 16, 256),
    Case("MiniLM, 8 texts of up to 512 tokens", MINILM, encode, 8, 512),
    Case("SmolLM2, 4 prompts of up to 256 tokens", SMOLLM2, prefill, 4, 256),
    Case("SmolLM2, 2 prompts of up to 1024 tokens", SMOLLM2, prefill, 2, 1024),
    Case(f"SmolLM2, {DECODED_TOKENS} steps after 4 prompts of up to 512", SMOLLM2, decode, 4, 512),
]


class AttentionClock:
    """Adds up the time that models spend in either attention function."""

    def __init__(self) -> None:
        self.seconds = 0.0
        for name in (OURS, STOCK):
            ALL_ATTENTION_FUNCTIONS[name] = self.timed(ALL_ATTENTION_FUNCTIONS[name])

    def timed(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def attend(*arguments: Any, **options: Any) -> Any:
            start = time.perf_counter()
            result = function(*arguments, **options)
            self.seconds += time.perf_counter() - start
            return result

        return attend


def load(case: Case, dtype: str, device: torch.device) -> tuple[Any, Run]:
    auto = transformers.AutoModel if case.prepare is encode else transformers.AutoModelForCausalLM
    model = auto.from_pretrained(case.model, dtype=TYPES[dtype]).to(device)
    tokens = torch.randint(*TOKEN_RANGE, (case.batch, case.longest), generator=torch.Generator().manual_seed(0))
    lengths = torch.linspace(case.longest, case.longest * SHORTEST_SHARE, case.batch).long()
    mask = (torch.arange(case.longest) < lengths[:, None]).long()
    return model, case.prepare(model, tokens.to(device), mask.to(device))


def expect_agreement(model: Any, run: Run, tolerance: float) -> None:
    """It also warms both up."""
    results = {}
    for name in (OURS, STOCK):
        model.set_attn_implementation(name)
        results[name] = run().float()
    difference = float((results[OURS] - results[STOCK]).norm() / results[STOCK].norm())
    if not difference <= tolerance:
        raise SystemExit(f"FlashCore's result differs from sdpa's by {difference:.1e} of its norm")


def race(case: Case, dtype: str, device: torch.device, rounds: int, clock: AttentionClock) -> Result:
    model, run = load(case, dtype, device)
    expect_agreement(model, run, TOLERANCES[dtype])
    wait = torch.get_device_module(device).synchronize
    whole: dict[str, list[float]] = {OURS: [], STOCK: []}
    attention: dict[str, list[float]] = {OURS: [], STOCK: []}
    for round_index in range(rounds):
        for name in (OURS, STOCK) if round_index % 2 else (STOCK, OURS):
            model.set_attn_implementation(name)
            clock.seconds = 0.0
            wait()
            start = time.perf_counter()
            run()
            wait()
            whole[name].append(1e3 * (time.perf_counter() - start))
            attention[name].append(1e3 * clock.seconds)

    speedups = [stock / ours for ours, stock in zip(whole[OURS], whole[STOCK], strict=True)]
    is_cpu = device.type == "cpu"
    return Result(
        case=case.name,
        dtype=dtype,
        ours_ms=statistics.median(whole[OURS]),
        stock_ms=statistics.median(whole[STOCK]),
        speedup=statistics.median(speedups),
        slowest_round=min(speedups),
        fastest_round=max(speedups),
        ours_attention_ms=statistics.median(attention[OURS]) if is_cpu else None,
        stock_attention_ms=statistics.median(attention[STOCK]) if is_cpu else None,
    )


HEADER = (
    "| case | type | FlashCore, ms | `sdpa`, ms | speed-up (range of rounds) | attention alone, ms | at most |\n"
    "| --- | --- | --- | --- | --- | --- | --- |"
)


def table_row(result: Result) -> str:
    cells = [result.case, result.dtype, f"{result.ours_ms:.0f}", f"{result.stock_ms:.0f}"]
    cells.append(f"{result.speedup:.2f}× ({result.slowest_round:.2f} to {result.fastest_round:.2f})")
    if result.stock_attention_ms is None:
        cells += ["", ""]
    else:
        cells.append(f"{result.ours_attention_ms:.0f} against {result.stock_attention_ms:.0f}")
        cells.append(f"{result.stock_ms / (result.stock_ms - result.stock_attention_ms):.2f}×")
    return f"| {' | '.join(cells)} |"


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
    else:
        name = f"{torch.cpu.get_capabilities()['cpu_name']}, {torch.get_num_threads()} threads"
    return f"{name}; PyTorch {torch.__version__}, Transformers {transformers.__version__}"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="cargo xtask bench models", description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="use the CPU even if there is a GPU")
    parser.add_argument("--match", default="", metavar="TEXT", help="only the cases whose names have this")
    parser.add_argument("--only", choices=["transformers", "switch"], help="only that table")
    parser.add_argument("--dtype", nargs="+", choices=TYPES, default=list(TYPES))
    parser.add_argument("--rounds", type=int, default=7, help="runs of each contender")
    parser.add_argument("--out", type=Path, default=Path("target/bench"), help="the folder for models.json and .md")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds: expected 1 or more")
    arguments.cases = [case for case in CASES if arguments.match in case.name and arguments.only != "switch"]
    arguments.switch_cases = [
        name for name in SWITCH_CASES if arguments.match in name and arguments.only != "transformers"
    ]
    if not arguments.cases and not arguments.switch_cases:
        parser.error(f"--match: no case has {arguments.match!r} in its name")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    device = torch.device("cuda" if torch.cuda.is_available() and not arguments.cpu else "cpu")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    arguments.out.mkdir(parents=True, exist_ok=True)

    lines: list[str] = []

    def report(line: str) -> None:
        lines.append(line)
        print(line, flush=True)

    def summarise(speedups: list[float]) -> None:
        report(f"\nGeometric mean {statistics.geometric_mean(speedups):.2f}×, worst {min(speedups):.2f}×.")

    machine = describe(device)
    report(machine)
    # First, so that the clock is not yet wrapped round Transformers' attention.
    switched = []
    if arguments.switch_cases:
        report(f"\n{SWITCH_HEADER}")
        for name, dtype in itertools.product(arguments.switch_cases, arguments.dtype):
            switched.append(race_switch(name, dtype, TYPES[dtype], TOLERANCES[dtype], device, arguments.rounds))
            report(switch_row(switched[-1]))
        summarise([result.speedup for result in switched])
    results = []
    if arguments.cases:
        clock = AttentionClock()
        report(f"\n{HEADER}")
        for case, dtype in itertools.product(arguments.cases, arguments.dtype):
            results.append(race(case, dtype, device, arguments.rounds, clock))
            report(table_row(results[-1]))
        summarise([result.speedup for result in results])

    (arguments.out / "models.md").write_text("\n".join([*lines, ""]), encoding="utf-8")
    record = {
        "version": FORMAT_VERSION,
        "machine": machine,
        "results": [asdict(result) for result in results],
        "switch": [asdict(result) for result in switched],
    }
    (arguments.out / "models.json").write_text(json.dumps(record, indent=1), encoding="utf-8")


if __name__ == "__main__":
    main()
