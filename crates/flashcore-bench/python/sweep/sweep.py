"""Times every public function on tiny, odd and large inputs from a fresh seed, beside its fastest peer on the CPU.

A cell is named FAMILY/PASSES/SIZE/TYPE, as in sdpa/training/odd/bf16. Its inputs follow from its name and the seed.
"""

import argparse
import random
import re
import sys
from pathlib import Path

import python_face
from outcome import Outcome, table

# Rows that are printed even if none is behind.
SHOWN_ROWS = 25
CHECK_SEED = 0


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("cargo xtask bench sweep", description=__doc__)
    parser.add_argument("--seed", type=int, help="default: a fresh one")
    parser.add_argument("--only", type=re.compile, default="", metavar="TEXT", help="a pattern for the cells' names")
    parser.add_argument("--set", nargs="+", default=[], metavar="NAME=VALUE", help="fix settings that would be drawn")
    parser.add_argument("--out", type=Path, default="target/bench/sweep.md", help="the file for the whole table")
    parser.add_argument("--check", action="store_true", help="time nothing: check the tiny cells, and what is covered")
    return parser.parse_args()


def check() -> list[Outcome]:
    if missing := python_face.missing_functions():
        raise SystemExit(f"These public functions need a family of cells, or a reason in EXCUSED: {', '.join(missing)}")
    return list(python_face.run(CHECK_SEED, lambda cell: "/tiny/" in cell, {}, is_timed=False))


def draw(arguments: argparse.Namespace) -> list[Outcome]:
    """The file is written after each cell, so that a run can be stopped at any time."""
    seed = random.randrange(1_000_000) if arguments.seed is None else arguments.seed
    heading = f"Seed {seed}. To time a cell again: cargo xtask bench sweep --seed {seed} --only CELL\n"
    print(heading, flush=True)
    fixed = dict(setting.partition("=")[::2] for setting in arguments.set)
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    outcomes = []
    for outcome in python_face.run(seed, lambda cell: bool(arguments.only.search(cell)), fixed, is_timed=True):
        outcomes.append(outcome)
        arguments.out.write_text(f"{heading}\n{table(outcomes)}\n")
    if not outcomes:
        raise SystemExit(f"--only: no cell's name matches {arguments.only.pattern}")
    return outcomes


def main() -> None:
    arguments = parse_arguments()
    outcomes = check() if arguments.check else draw(arguments)
    print(table(outcomes, SHOWN_ROWS) or f"{len(outcomes)} cells agree with their peers.")
    if any(outcome.failure for outcome in outcomes):
        sys.exit(1)


if __name__ == "__main__":
    main()
