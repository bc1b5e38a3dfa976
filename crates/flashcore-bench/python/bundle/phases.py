"""What a run does, in order. To add a phase, write its function and give it a line in `PHASES`."""

import functools
import itertools
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass

from cpu import time_cpu
from pytorch import check_python
from session import BENCH, HERE, Session, Step

HEADLINE = ["flagship", "latency"]
OTHER_SUITES = ["serving", "decode", "inference", "throughput", "training", "rules", "sparse", "layers", "experts"]
OTHER_SUITES += ["delta", "quantized"]
OTHER_SUITES += ["short-decode", "masks", "sharp", "dropout", "csr", "cliffs", "products", "features", "scaling"]
TUNING_SECONDS = 6
# Folders of cases for the command. The first has the `run.py` that takes them.
SHARED_CASES = ["conformance", "feature-cases"]
NOT_INSTALLED = "failed to run command"
# The runtime tries a launch before it binds its context, which is no error of a kernel.
SANITIZER = ["compute-sanitizer", "--error-exitcode", "1", "--report-api-errors", "no"]


def calibrate(session: Session) -> None:
    """Other people's kernels. If they fail on a GPU, the emulator has learnt from a wrong example."""
    folder = HERE / "calibration"
    steps = []
    for case in sorted(folder.rglob("*.json")):
        command = [sys.executable, str(folder / "run.py"), str(case)]
        steps.append(Step(f"calibrate with {case.stem}", command, excuses=("0 failed, 1 skipped",)))
    session.take_all(steps)


def ranked_kernels(session: Session, suites: list[str], most: int) -> list[tuple[str, str]]:
    """Each case with its first choice, then each with its second, and so on."""
    listings = session.at_once(functools.partial(session.listing, "--kernels"), session.cases(*suites))
    choices = [[(case, kernel) for kernel in kernels[:most]] for listing in listings for case, *kernels in listing]
    return [choice for rank in itertools.zip_longest(*choices) for choice in rank if choice]


def check(session: Session) -> None:
    steps = [
        Step(f"check {kernel} on {case}", [BENCH, "check", "--gpu", case, kernel], explains_hangs=True)
        for case, kernel in ranked_kernels(session, ["kernels", "full-size"], session.options.most_kernels)
    ]
    session.take_all(steps)


def sanitize(session: Session) -> None:
    excuses = (NOT_INSTALLED, "Device not supported")
    steps = [
        Step(f"sanitize {kernel} on {case}", [*SANITIZER, BENCH, "once", case, kernel], excuses=excuses)
        for case, kernel in ranked_kernels(session, ["kernels"], 1)
    ]
    session.take_all(steps)


def conform(session: Session) -> None:
    steps = []
    for name in SHARED_CASES:
        runner = [sys.executable, str(HERE / SHARED_CASES[0] / "run.py"), str(HERE / "flashcore"), "--device", "cuda"]
        for case in sorted(HERE.joinpath(name).rglob("case.json")):
            steps.append(Step(f"conform to {case.parent.relative_to(HERE)}", [*runner, str(case.parent)]))
    session.take_all(steps)


def tune(session: Session, cases: list[str]) -> None:
    """One at a time, like all that measures. A case that was raced before its tuning is raced again."""
    for case in cases:
        command = [BENCH, "tune", "--gpu", case, "--seconds", str(TUNING_SECONDS)]
        race_again = functools.partial(session.archive.outdate, f"race {case}")
        session.take(Step(f"tune {case}", command, excuses=("the emulator",), after_passing=race_again))


def profile(session: Session) -> None:
    excuses = ("`ncu` did not start", "may not read the GPU's counters", "Failed to initialize the profiler")
    for case in session.cases("profiled"):
        report = session.scratch / (re.sub(r"\W+", "-", case.partition("/")[2])[:200] + ".ncu-rep")
        keep = functools.partial(session.archive.keep_profile, report)
        command = [BENCH, "profile", case, "--out", str(report)]
        session.take(Step(f"profile {case}", command, excuses=excuses, after_passing=keep))


def in_turns(session: Session, suites: list[str], device: str = "--gpu") -> list[str]:
    """The first case of each suite, then the second of each, and so on."""
    listed = [session.cases(suite, device=device) for suite in suites]
    return list(dict.fromkeys(case for rank in itertools.zip_longest(*listed) for case in rank if case))


def other_cases(session: Session) -> list[str]:
    """The cases that a user chose have had their turn."""
    return [] if session.options.cases else in_turns(session, OTHER_SUITES)


@dataclass
class Phase:
    run: Callable[[Session], None]
    # Its part of the time that is left when it starts, against those of the phases after it.
    weight: int


PHASES = {
    "calibrate": Phase(calibrate, 2),
    "check": Phase(check, 17),
    "sanitize": Phase(sanitize, 3),
    "conform": Phase(conform, 5),
    "python": Phase(check_python, 15),
    "tune": Phase(lambda session: tune(session, session.cases(*HEADLINE)), 13),
    "race": Phase(lambda session: session.race(session.cases(*HEADLINE)), 21),
    "profile": Phase(profile, 3),
    "tune-rest": Phase(lambda session: tune(session, other_cases(session)), 2),
    "race-rest": Phase(lambda session: session.race(other_cases(session)), 6),
    "cpu": Phase(lambda session: time_cpu(session, in_turns(session, HEADLINE + OTHER_SUITES, "--cpu")), 13),
}
