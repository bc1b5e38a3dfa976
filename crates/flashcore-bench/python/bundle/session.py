"""One run on one machine: its clock, and how steps and races are carried out and recorded."""

import argparse
import json
import os
import re
import tempfile
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from archive import Archive
from processes import Ending, Processes

HERE = Path(__file__).resolve().parent
BENCH = str(HERE / "flashcore-bench")
# Each process holds a context on the GPU, and they take turns on it.
MOST_AT_ONCE = 12
# For what launches no kernel, and so should not be held to a short --timeout.
HOUSEKEEPING_SECONDS = 300
# A checking build gives up on a barrier well within this.
EXPLANATION_SECONDS = 20
# A race that is under way when its phase ends may take this long to finish.
GRACE_SECONDS = 10

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")


@dataclass
class Step:
    """One command, which passes if its status is 0."""

    name: str
    command: list[str]
    # Whether a hang is run again in the checking build, which names the barrier. It serialises every wgmma, so it is
    # not the build that is checked.
    explains_hangs: bool = False
    # Output that shows that this machine cannot do the step at all.
    excuses: tuple[str, ...] = ()
    # A pattern in the output of a command that passes without having done anything.
    skipped_if: str | None = None
    # Its time limit, in multiples of --timeout.
    timeouts: int = 1
    # Whether its output is a table to print at the end of the run.
    is_table: bool = False
    after_passing: Callable[[], None] = lambda: None


class Session:
    def __init__(self, options: argparse.Namespace, processes: Processes, archive: Archive, scratch: Path) -> None:
        self.options = options
        self.processes = processes
        self.archive = archive
        self.scratch = scratch
        self.end = time.monotonic() + 60 * options.minutes
        self.phase_end = self.end
        # What became of each step that this run was to do.
        self.outcomes: dict[str, str] = {}
        # What to print at the end, beside the races.
        self.tables: list[str] = []

    def bench(self, *arguments: str) -> Ending:
        return self.processes.run([BENCH, *arguments], HOUSEKEEPING_SECONDS)

    def record(self, name: str, outcome: str, log: str = "") -> None:
        self.outcomes[name] = outcome
        self.archive.record(name, outcome, log)

    def is_due(self, name: str) -> bool:
        is_chosen = not self.options.match or any(text in name for text in self.options.match)
        if is_chosen and self.archive.has_passed(name):
            self.outcomes.setdefault(name, "passed before")
        return is_chosen and not self.archive.has_passed(name)

    def listing(self, *arguments: str, device: str = "--gpu") -> list[list[str]]:
        """The words of each line that `flashcore-bench list` prints."""
        ending = self.bench("list", device, *arguments)
        if ending.outcome != "passed" or f"list {arguments[-1]}" in self.archive.steps:
            self.record(f"list {arguments[-1]}", ending.outcome, ending.log)
        lines = [line.split() for line in ending.log.splitlines()] if ending.outcome == "passed" else []
        return [words for words in lines if words and "/" in words[0] and ":" in words[0]]

    def cases(self, *suites: str, device: str = "--gpu") -> list[str]:
        """Those that the user chose, or else those of `suites`."""
        return [words[0] for words in self.listing(*(self.options.cases or suites), device=device)]

    def at_once(self, work: Callable[[Item], Outcome], items: Iterable[Item]) -> list[Outcome]:
        pool = ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), MOST_AT_ONCE))
        try:
            return list(pool.map(work, items))
        except BaseException:
            self.processes.stop()
            raise
        finally:
            pool.shutdown(cancel_futures=True)

    def take_all(self, steps: list[Step]) -> None:
        """Several at once. Those that failed in an earlier run go first, since an edit is meant to mend them."""
        self.at_once(self.take, sorted(steps, key=lambda step: not self.archive.has_failed(step.name)))

    def take(self, step: Step) -> None:
        if not self.is_due(step.name):
            return
        if time.monotonic() > self.phase_end:
            self.record(step.name, "skipped", "there was no time")
            return
        limit = step.timeouts * self.options.timeout
        seconds = min(limit, self.end - time.monotonic())
        ending = self.processes.run(step.command, seconds)
        if ending.outcome == "timed out" and seconds < limit:
            ending = Ending("skipped", "the run's time ran out")
        elif ending.outcome == "timed out" and step.explains_hangs:
            seconds = min(EXPLANATION_SECONDS, self.options.timeout, self.end - time.monotonic())
            checked = self.processes.run(step.command, seconds, {"FLASHCORE_CHECKED": "1"})
            ending.log += f"{checked.log}\nIn the checking build it {checked.outcome}."
        elif ending.outcome == "failed" and any(excuse in ending.log for excuse in step.excuses):
            print(f"this machine cannot {step.name}", flush=True)
            ending.outcome = "skipped"
        elif ending.outcome == "passed" and step.skipped_if and re.search(step.skipped_if, ending.log):
            ending.outcome = "skipped"
        elif ending.outcome == "passed":
            if step.is_table:
                self.tables.append(ending.log)
            step.after_passing()
        self.record(step.name, ending.outcome, ending.log)

    def race(self, cases: list[str]) -> None:
        """One process races them all, since Python is slow to start. If it dies, another takes the rest."""
        pending = [case for case in dict.fromkeys(cases) if self.is_due(f"race {case}")]
        while pending and time.monotonic() < self.phase_end:
            ending = self._race_until_stopped(pending)
            if pending and ending.outcome != "timed out":
                self.record(f"race {pending.pop(0)}", "failed", ending.log)
        for case in pending:
            self.record(f"race {case}", "skipped", "there was no time")

    def _race_until_stopped(self, pending: list[str]) -> Ending:
        """Removes each case from `pending` as its race is recorded."""
        folder = tempfile.mkdtemp(dir=self.scratch)
        file = Path(folder, "results.json")

        def record_new_races() -> None:
            races = json.loads(file.read_text())["races"] if file.exists() else []
            new = [race for race in races if f"{race['suite']}/{race['case']}" in pending]
            if new:
                self._merge(file)
            for race in new:
                case = f"{race['suite']}/{race['case']}"
                pending.remove(case)
                self.record(f"race {case}", *verdict(race))

        command = [BENCH, "bench", "--gpu", "--peers", "--out", folder, "--timeout", str(self.options.timeout)]
        command += [f"--without={text}" for text in self.options.without]
        seconds = min(self.phase_end + GRACE_SECONDS, self.end) - time.monotonic()
        ending = self.processes.run([*command, *pending], seconds, meanwhile=record_new_races)
        record_new_races()
        return ending

    def _merge(self, results: Path) -> None:
        files = [str(file) for file in (self.archive.results, results) if file.exists()]
        ending = self.bench("report", *files, "--json", str(self.archive.results))
        if ending.outcome != "passed":
            raise RuntimeError(ending.log)


def verdict(race: dict[str, Any]) -> tuple[str, str]:
    """A race fails if FlashCore went wrong in any form. What went wrong with a peer is in the results."""
    ours = [one for one in race["contenders"] if one["name"].startswith("FlashCore")]
    reasons = [f"{one['name']}: {one['failure']}" for one in ours if one["failure"] and not one["is_unavailable"]]
    return ("failed" if reasons else "passed"), "; ".join(reasons)
