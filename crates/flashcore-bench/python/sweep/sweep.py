"""Times every public function on tiny, odd and large inputs from a fresh seed, beside its fastest peer on the CPU.

A cell is named FACE/FAMILY/PASSES/SIZE/TYPE, as in python/sdpa/training/odd/bf16. The faces are python, rust and
candle. A cell's inputs follow from its name and the seed.
"""

import argparse
import random
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import candle_face
import python_face
import rust_face
from outcome import Outcome, table

# Rows that are printed even if none is behind.
SHOWN_ROWS = 25
CHECK_SEED = 0
CHECKED_CELLS = re.compile("(python|candle)/.*/tiny/|rust/.*/tiny/f32")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("cargo xtask bench sweep", description=__doc__)
    parser.add_argument("--seed", type=int, help="default: a fresh one")
    parser.add_argument("--only", type=re.compile, default="", metavar="TEXT", help="a pattern for the cells' names")
    parser.add_argument("--set", nargs="+", default=[], metavar="NAME=VALUE", help="fix settings that would be drawn")
    parser.add_argument("--out", type=Path, default="target/bench/sweep.md", help="the file for the whole table")
    parser.add_argument("--check", action="store_true", help="only check the tiny cells, and what is covered")
    parser.add_argument("--bench", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("--candle", type=Path, required=True, help=argparse.SUPPRESS)
    return parser.parse_args()


def run(arguments: argparse.Namespace, seed: int, pattern: re.Pattern[str]) -> Iterator[Outcome]:
    def is_chosen(cell: str) -> bool:
        return bool(pattern.search(cell))

    fixed = dict(setting.partition("=")[::2] for setting in arguments.set)
    yield from python_face.run(seed, is_chosen, fixed, is_timed=not arguments.check)
    yield from rust_face.run(arguments.bench, seed, is_chosen, fixed)
    yield from candle_face.run(arguments.candle, seed, is_chosen, fixed)


def check(arguments: argparse.Namespace) -> list[Outcome]:
    if missing := python_face.missing_functions():
        raise SystemExit(f"These public functions need a family of cells, or a reason in EXCUSED: {', '.join(missing)}")
    return list(run(arguments, CHECK_SEED, CHECKED_CELLS))


def draw(arguments: argparse.Namespace) -> list[Outcome]:
    """The file is written after each cell, so that a run can be stopped at any time."""
    seed = random.randrange(1_000_000) if arguments.seed is None else arguments.seed
    heading = f"Seed {seed}. To time a cell again: cargo xtask bench sweep --seed {seed} --only CELL\n"
    print(heading, flush=True)
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    outcomes = []
    for outcome in run(arguments, seed, arguments.only):
        outcomes.append(outcome)
        arguments.out.write_text(f"{heading}\n{table(outcomes)}\n")
    if not outcomes:
        raise SystemExit(f"--only: no cell's name matches {arguments.only.pattern}")
    return outcomes


def main() -> None:
    arguments = parse_arguments()
    if arguments.check:
        outcomes = check(arguments)
        print(table([x for x in outcomes if x.failure]) or f"{len(outcomes)} cells agree with their peers.")
    else:
        outcomes = draw(arguments)
        print(table(outcomes, SHOWN_ROWS))
    if any(outcome.failure for outcome in outcomes):
        sys.exit(1)


if __name__ == "__main__":
    main()
