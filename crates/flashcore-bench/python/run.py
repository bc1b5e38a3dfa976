#!/usr/bin/env python3
"""Checks, races and tunes FlashCore on this machine's GPU within a time budget, and writes one archive.

It needs a driver, a CUDA 13 toolkit and Python. Each step is a process with a timeout, so a kernel that hangs or
faults costs one row. The archive is whole at every moment, so the run can be stopped at any time.
"""

import argparse
import functools
import importlib.util
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import zipfile
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
BENCH = str(HERE / "flashcore-bench")
# Each phase may use the budget up to its share, so that a slow one cannot starve the rest.
CALIBRATION, CHECKS, SANITIZER, HEADLINE, PYTHON, SWEEP = 0.05, 0.25, 0.32, 0.6, 0.66, 0.8
OTHER_SUITES = ["throughput", "decode", "sparse", "products", "features", "scaling"]
LOG_CHARACTERS = 3000


class Run:
    def __init__(self, options: argparse.Namespace, scratch: Path) -> None:
        self.start, self.options, self.scratch = time.monotonic(), options, scratch
        self.steps: list[dict[str, str]] = []
        self.results: Any = None
        self.lock = threading.Lock()
        self.saved_at = 0.0
        nvcc = shutil.which("nvcc")
        toolkit = os.environ.get("CUDA_HOME") or (str(Path(nvcc).resolve().parents[1]) if nvcc else "/usr/local/cuda")
        self.environment = os.environ | {
            "CUDA_HOME": toolkit,
            "LD_LIBRARY_PATH": ":".join(filter(None, [os.environ.get("LD_LIBRARY_PATH"), f"{toolkit}/lib64"])),
            "FLASHCORE_CACHE": os.environ.get("FLASHCORE_CACHE", str(scratch / "cache")),
            "FLASHCORE_TUNING": str(scratch / "tuning.tsv"),
            "FLASHCORE_CUTLASS": str(HERE / "cutlass"),
            "FLASHCORE_COMMIT": (HERE / "commit").read_text().strip(),
            "FLASHCORE_PYTHON": sys.executable,
            "PYTHONPATH": ":".join(filter(None, [str(HERE / "python"), os.environ.get("PYTHONPATH")])),
        }

    def deadline(self, share: float) -> float:
        return self.start + share * 60 * float(self.options.minutes)

    def execute(
        self, command: list[str], share: float, progress: Callable[[], int] = lambda: 0, checked: bool = False
    ) -> tuple[str, str]:
        """Returns the outcome and the output. The timeout starts again whenever `progress` changes."""
        if time.monotonic() > self.deadline(share):
            return "skipped", ""
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            environment = self.environment | {"FLASHCORE_CHECKED": str(int(checked))}
            try:
                child = subprocess.Popen(command, stdout=log, stderr=log, env=environment, start_new_session=True)
            except OSError as error:
                return "did not start", str(error)
            seen, since, outcome = progress(), time.monotonic(), None
            try:
                while child.poll() is None and outcome is None:
                    time.sleep(0.05)
                    if progress() != seen:
                        seen, since = progress(), time.monotonic()
                    if time.monotonic() - since > self.options.timeout:
                        outcome = "timed out"
                    elif time.monotonic() > min(self.deadline(share + 0.05), self.deadline(1)):
                        outcome = "skipped"
            finally:
                if child.poll() is None:
                    os.killpg(child.pid, signal.SIGKILL)
            log.seek(0)
            return outcome or ("passed" if child.wait() == 0 else "failed"), log.read()

    def record(self, name: str, outcome: str, log: str) -> None:
        with self.lock:
            self.steps.append({"name": name, "outcome": outcome, "log": log[-LOG_CHARACTERS:]})
            if outcome != "skipped":
                print(f"{outcome}: {name}", flush=True)
                if outcome != "passed" or time.monotonic() - self.saved_at > 1:
                    self.save()

    def step(self, name: str, command: list[str], share: float, checked: bool = False) -> bool:
        outcome, log = self.execute(command, share, checked=checked)
        self.record(name, outcome, log)
        return outcome == "passed"

    def save(self) -> None:
        partial = self.options.output.with_name(self.options.output.name + ".partial")
        with zipfile.ZipFile(partial, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("steps.json", json.dumps(self.steps, indent=1))
            if self.results:
                archive.writestr("results.json", json.dumps(self.results, indent=1))
            if (self.scratch / "tuning.tsv").exists():
                archive.write(self.scratch / "tuning.tsv", "tuning.tsv")
        partial.replace(self.options.output)
        self.saved_at = time.monotonic()

    def listing(self, *arguments: str) -> list[list[str]]:
        outcome, log = self.execute([BENCH, "list", *arguments], 2)
        if outcome != "passed":
            self.record(f"list {arguments[0]}", outcome, log)
        return [line.split() for line in log.splitlines() if outcome == "passed" and re.match(r"\w+/\w+:", line)]

    def check_kernels(self) -> None:
        """Each case's first choice goes first, then each one's second, and so on."""
        cases = self.listing("kernels", "--kernels")
        ranked = sorted((rank, case, kernel) for case, *kernels in cases for rank, kernel in enumerate(kernels))

        def check(case: str, kernel: str) -> None:
            self.step(f"check {kernel} on {case}", [BENCH, "check", case, kernel], CHECKS, checked=True)

        def sanitize(case: str, kernel: str) -> None:
            command = ["compute-sanitizer", "--error-exitcode", "1", BENCH, "check", case, kernel]
            self.step(f"compute-sanitizer {kernel} on {case}", command, SANITIZER)

        in_parallel(check, [(case, kernel) for rank, case, kernel in ranked if rank < self.options.most_kernels])
        if shutil.which("compute-sanitizer"):
            in_parallel(sanitize, [(case, kernel) for rank, case, kernel in ranked if rank == 0])
        else:
            self.record("compute-sanitizer", "skipped", "it is not on PATH")

    def race(self, cases: list[str], share: float) -> None:
        """Python's start is slow, so one process goes on until a case stops it, and a new one takes the rest."""
        while cases:
            folder = Path(tempfile.mkdtemp(dir=self.scratch))
            file = folder / "results.json"
            command = [BENCH, "bench", "--peers", "--out", str(folder), *cases]
            outcome, log = self.execute(command, share, functools.partial(size_of, file))
            found = json.loads(file.read_text()) if file.exists() else {"races": []}
            ours = [
                [one for one in race["contenders"] if one["name"].startswith("FlashCore")] for race in found["races"]
            ]
            failures = ["; ".join(one["failure"] for one in entries if one["failure"]) for entries in ours]
            # A fault spoils its process, so what follows a failure is raced again.
            done = next((at + 1 for at, failure in enumerate(failures) if failure), len(failures))
            if "machine" in found:
                self.results = self.results or found | {"races": []}
                self.results["races"] += found["races"][:done]
            for case, failure in zip(cases[:done], failures, strict=False):
                self.record(f"race {case}", "failed" if failure else "passed", failure)
            if done < len(cases) and not any(failures):
                self.record(f"race {cases[done]}", outcome, log)
                done += 1
            cases = cases[done:]

    def everything(self) -> None:
        calibration = HERE / "calibration"
        if calibration.is_dir():
            self.step("calibration", [sys.executable, str(calibration / "run.py"), str(calibration)], CALIBRATION)
        self.check_kernels()
        headline = [case for case, *_ in self.listing("headline")]
        # The nine cells and the flagship matter most, and the small batches least.
        headline.sort(key=lambda case: (bool(re.search(r"\bb=[124]\b", case)), not case.startswith("flagship")))
        self.race(headline, HEADLINE)
        if importlib.util.find_spec("torch"):
            self.step("Python package", [sys.executable, str(HERE / "python/beside_pytorch.py")], PYTHON)
        else:
            self.record("Python package", "skipped", "this Python has no PyTorch")
        others = [[case for case, *_ in self.listing(suite)] for suite in OTHER_SUITES]
        if self.results and self.results["machine"]["kind"] != "emulator":
            for case in interleaved([headline[:1] + headline[2:11:4], others[0][5::6], others[1][::4], headline[2:]]):
                self.step(f"tune {case}", [BENCH, "tune", case, "--seconds", "6"], SWEEP)
        self.race(interleaved(others), 1)
        if self.results:
            order = ["latency", "flagship", *OTHER_SUITES]
            self.results["races"].sort(key=lambda race: order.index(race["suite"]))


def size_of(file: Path) -> int:
    return file.stat().st_size if file.exists() else 0


def in_parallel(work: Callable[[str, str], None], items: list[tuple[str, str]]) -> None:
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 12)) as pool:
        list(pool.map(lambda item: work(*item), items))


def interleaved(lists: Iterable[list[str]]) -> list[str]:
    """The first of each list, then the second of each, without repeats."""
    numbered = sorted(((at, item) for items in lists for at, item in enumerate(items)), key=lambda pair: pair[0])
    return list(dict.fromkeys(item for _, item in numbered))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=8, help="the time budget (default 8)")
    parser.add_argument("--timeout", type=float, default=60, help="seconds for one step (default 60)")
    parser.add_argument("--most-kernels", type=int, default=sys.maxsize, help="the kernels to check for each case")
    parser.add_argument("-o", "--output", type=Path, default=Path("flashcore-results.zip"), help="the archive")
    options = parser.parse_args()
    if not options.output.parent.is_dir():
        parser.error(f"there is no folder {options.output.parent}")
    with tempfile.TemporaryDirectory() as scratch:
        run = Run(options, Path(scratch))
        try:
            run.everything()
        finally:
            run.save()
    outcomes = [step["outcome"] for step in run.steps]
    failed = len(outcomes) - outcomes.count("passed") - outcomes.count("skipped")
    print(f"{outcomes.count('passed')} passed, {failed} failed, {outcomes.count('skipped')} skipped: {options.output}")
    return 1 if failed or "passed" not in outcomes else 0


if __name__ == "__main__":
    sys.exit(main())
