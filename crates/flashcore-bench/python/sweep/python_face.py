"""Every family of cells that goes through the Python package, and the public functions that need none."""

import inspect
import traceback
import warnings
from collections.abc import Callable, Iterator
from operator import attrgetter

import caches
import experts
import flashcore
import linear_attention
import padding
import products
import prompts
from cells import Draw
from outcome import Outcome
from timing import run_race

FAMILIES = [family for x in (prompts, caches, padding, products, experts, linear_attention) for family in x.FAMILIES]

EXCUSED = {
    "batch_invariant": "it only sets a mode",
    "explain": "it only sets a mode",
    "tune": "it only sets a mode",
    "warm_up": "it only sets a mode",
    "check_lengths": "it only waits for a GPU",
    "register_with_transformers": "`cargo xtask bench models` times whole models with it",
    "ring_attention": "it needs several processes; its steps are `flash_attn_func` and `merge_attention`",
    "zigzag_part": "it joins two slices",
    "varlen.AuxRequest": "it only holds a flag",
    "flash_attn_3.get_scheduler_metadata": "it returns an empty tensor",
}


def public_functions(module: object = flashcore, prefix: str = "") -> Iterator[str]:
    for name in attrgetter("__all__")(module):
        member = getattr(module, name)
        if inspect.ismodule(member):
            yield from public_functions(member, f"{prefix}{name}.")
        else:
            yield prefix + name


def missing_functions() -> list[str]:
    """Those that are neither timed nor excused, under any of their names."""
    names = [*EXCUSED, *(name for family in FAMILIES for name in family.covers)]
    known = [attrgetter(name)(flashcore) for name in names]
    return [name for name in public_functions() if attrgetter(name)(flashcore) not in known]


def run(seed: int, is_chosen: Callable[[str], bool], fixed: dict[str, str], is_timed: bool) -> Iterator[Outcome]:
    warnings.filterwarnings("ignore", "Sparse .* (tensor support is in beta|checks are implicitly disabled)")
    for family in FAMILIES:
        for cell in filter(is_chosen, family.cells("python")):
            draw = Draw(seed, cell, fixed)
            outcome = Outcome(cell)
            try:
                run_race(family.make(draw), draw, outcome, is_timed)
            except Exception as error:
                outcome.failure = "".join(traceback.format_exception(error, limit=-2))
            outcome.settings = draw.description()
            yield outcome
