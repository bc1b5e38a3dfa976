"""The CPU's kernels on one thread and on many, since a machine with a GPU has cores to spare."""

import json
import os
import shutil
import tempfile
import time
from pathlib import Path

from session import BENCH, Session

SECONDS = 60
MOST_THREADS = 16


def results_of(session: Session, threads: int) -> Path:
    return session.archive.cpu / f"threads-{threads}.json"


def time_cases(session: Session, cases: list[str], threads: int, seconds: float) -> None:
    """As many as there is time for. The benchmark stores its results after each."""
    name = f"time the CPU with --threads {threads}"
    if not session.is_due(name):
        return
    folder = tempfile.mkdtemp(dir=session.scratch)
    command = [BENCH, "bench", "--cpu", "--threads", str(threads), "--out", folder, *cases]
    ending = session.processes.run(command, seconds)
    results = Path(folder, "results.json")
    if ending.outcome == "timed out":
        ending.outcome = "passed" if medians(results) else "skipped"
    if results.exists():
        shutil.move(results, results_of(session, threads))
    session.record(name, ending.outcome, ending.log)


def medians(results: Path) -> dict[str, float]:
    """FlashCore's microseconds, by case."""
    times = {}
    for race in json.loads(results.read_text())["races"] if results.exists() else []:
        for contender in race["contenders"]:
            if contender["name"] == "FlashCore" and contender["device"]:
                times[race["case"]] = contender["device"]["p50_us"]
    return times


def time_cpu(session: Session, cases: list[str]) -> None:
    threads = min(len(os.sched_getaffinity(0)), MOST_THREADS)
    end = min(time.monotonic() + SECONDS, session.phase_end)
    # One thread gets through fewer cases in a given time.
    time_cases(session, cases, 1, (end - time.monotonic()) * 2 / 3)
    if threads > 1:
        time_cases(session, cases, threads, end - time.monotonic())
    one = medians(results_of(session, 1))
    many = medians(results_of(session, threads))
    both = [(case, us) for case, us in many.items() if case in one]
    rows = [f"| {case} | {one[case]:.1f} | {us:.1f} | {one[case] / us:.2f} |" for case, us in both]
    if rows:
        head = [f"| case on the CPU | µs on 1 thread | µs on {threads} | speed-up |", "| --- | --- | --- | --- |"]
        session.tables.append("\n".join([*head, *rows, ""]))
