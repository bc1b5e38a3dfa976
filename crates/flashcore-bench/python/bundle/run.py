#!/usr/bin/env python3
"""Checks, tunes, races and profiles FlashCore on this machine's GPU within a time budget, and writes one archive.

It needs a driver, Python, and NVRTC from a toolkit or from pip. Each step is a process with a timeout, so a kernel that
hangs or faults costs one step. The kernels are compiled from the `cuda` folder beside this file, and can be edited.
"""

import argparse
import hashlib
import json
import os
import shutil
import signal
import sys
import tarfile
import tempfile
import time
import zipfile
from collections import Counter
from pathlib import Path

from archive import Archive, source_files
from phases import PHASES
from processes import Processes
from session import BENCH, HERE, Session

SOURCES = HERE / "cuda"
PACKED = HERE / "packed.tar.xz"
REFUSED = 2


class Refusal(Exception):
    """The run cannot start."""


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--minutes", type=float, default=8, help="the time budget (default 8)")
    add("--timeout", type=int, default=60, help="seconds for one step or contender (default 60)")
    add("--phases", nargs="+", choices=PHASES, default=list(PHASES), metavar="PHASE", help=f"of {', '.join(PHASES)}")
    add("--cases", nargs="+", default=[], metavar="CASE", help="suites or cases, in place of each phase's own")
    add("--match", nargs="+", default=[], metavar="TEXT", help="only the steps whose names hold one of these")
    add("--without", nargs="+", default=[], metavar="TEXT", help="leave out the peers whose names hold one of these")
    add("--most-kernels", type=int, default=sys.maxsize, help="the kernels to check for each case")
    add("--resume", type=Path, metavar="ARCHIVE", help="keep its findings, and skip what passed with the same kernels")
    add("-o", "--output", type=Path, default=Path("flashcore-results.zip"), help="the archive")
    options = parser.parse_args()
    if not (0 < options.minutes < float("inf") and options.timeout > 0 and options.most_kernels > 0):
        parser.error("--minutes, --timeout and --most-kernels must be positive")
    if not options.output.parent.is_dir() or options.output.is_dir():
        parser.error(f"{options.output} cannot be a file")
    return options


def build_name() -> str:
    """The commit, and a hash of the kernels as they are now."""
    digest = hashlib.sha256()
    for source in source_files(SOURCES):
        digest.update(source.read_bytes())
    return f"{(HERE / 'commit').read_text().strip()} with kernels {digest.hexdigest()[:8]}"


def environment(scratch: Path, archive: Archive) -> dict[str, str]:
    nvcc = shutil.which("nvcc")
    toolkit = os.environ.get("CUDA_HOME") or (str(Path(nvcc).resolve().parents[1]) if nvcc else "/usr/local/cuda")
    # Where the runtime looks for pip's NVRTC, and where it keeps kernels, unless the user says otherwise.
    defaults = {"VIRTUAL_ENV": sys.prefix, "FLASHCORE_CACHE": str(HERE / "cache")}
    if not os.access(HERE, os.W_OK):
        defaults["FLASHCORE_CACHE"] = str(scratch / "cache")
    own = {
        "CUDA_HOME": toolkit,
        "PATH": f"{os.environ.get('PATH', os.defpath)}:{toolkit}/bin",
        "PYTHONPATH": ":".join(filter(None, [str(HERE / "python"), os.environ.get("PYTHONPATH")])),
        "TMPDIR": str(scratch),
        "LC_ALL": "C.UTF-8",
        "FLASHCORE_CHECKED": "0",
        "FLASHCORE_COMMIT": build_name(),
        "FLASHCORE_CUDA_SOURCES": str(SOURCES),
        "FLASHCORE_CUTLASS": str(HERE / "cutlass"),
        "FLASHCORE_PYTHON": sys.executable,
        "FLASHCORE_TUNING": str(archive.tunings),
    }
    return defaults | dict(os.environ) | own


def unpack() -> None:
    """Once for each copy of the bundle."""
    stamp = HERE / ".unpacked"
    try:
        digest = hashlib.sha256(PACKED.read_bytes()).hexdigest()
        if stamp.exists() and stamp.read_text() == digest and os.access(BENCH, os.X_OK):
            return
        with tarfile.open(PACKED, "r|xz") as packed:
            # Early releases of Python 3.10 and 3.11 have no filters.
            packed.extraction_filter = getattr(tarfile, "data_filter", None)
            packed.extractall(HERE)
        stamp.write_text(digest)
    except (OSError, tarfile.TarError) as error:
        raise Refusal(f"{PACKED} does not unpack: {error}") from error


def prepare(session: Session) -> None:
    """Unpacks the programs, finds the GPU, and takes in the earlier archive."""
    unpack()
    described = session.bench("machine", "--gpu")
    if described.outcome != "passed":
        raise Refusal(f"there is no GPU that FlashCore can use.\n{described.log}")
    machine = json.loads(described.log.splitlines()[-1])
    device = machine["device"]
    if session.options.cases and (listed := session.bench("list", "--gpu", *session.options.cases)).outcome != "passed":
        raise Refusal(listed.log)

    archive = session.archive
    archive.build = f"{build_name()} on {device}"
    if compiler := machine["versions"].get("NVRTC"):
        archive.build += f" by NVRTC {compiler}"
    if earlier := session.options.resume:
        try:
            archive.resume(earlier)
            raced_on = (
                json.loads(archive.results.read_text())["machine"]["device"] if archive.results.exists() else device
            )
        except (OSError, zipfile.BadZipFile, KeyError, TypeError, ValueError) as error:
            raise Refusal(f"{earlier} does not open as an archive of the bundle: {error}") from error
        if raced_on != device:
            raise Refusal(f"{earlier} has races on {raced_on}, and this is {device}. Run without --resume.")
    print(archive.build, flush=True)


def run_phases(session: Session) -> None:
    """What a phase does not use of its time goes to those after it."""
    chosen = [name for name in PHASES if name in session.options.phases]
    for number, name in enumerate(chosen):
        start = time.monotonic()
        share = PHASES[name].weight / sum(PHASES[later].weight for later in chosen[number:])
        session.phase_end = start + share * (session.end - start)
        known = set(session.outcomes)
        PHASES[name].run(session)
        session.archive.save()
        outcomes = Counter(outcome for step, outcome in session.outcomes.items() if step not in known)
        tally = ", ".join(f"{count} {outcome}" for outcome, count in outcomes.items())
        print(f"{name}: {tally or 'nothing to do'}, in {time.monotonic() - start:.0f} s", flush=True)


def finish(session: Session) -> int:
    """Prints the tables and the failures' reasons last, since the end of the output may be all that is shown."""
    print(session.bench("report", str(session.archive.path)).log)
    for table in session.tables:
        print(table)
    outcomes = Counter(session.outcomes.values())
    passed = outcomes["passed"] + outcomes["passed before"]
    failed = outcomes.total() - passed - outcomes["skipped"]
    print(f"{passed} passed, {failed} failed, {outcomes['skipped']} skipped: {session.archive.path}")
    return 1 if failed or not passed else 0


def main() -> int:
    options = parse_options()
    for request_to_end in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(request_to_end, signal.default_int_handler)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        scratch = Path(folder)
        archive = Archive(options.output.resolve(), scratch, SOURCES)
        session = Session(options, Processes(environment(scratch, archive)), archive, scratch)
        try:
            prepare(session)
        except Refusal as refusal:
            print(f"error: {refusal}", file=sys.stderr)
            return REFUSED
        was_stopped = False
        try:
            run_phases(session)
        except KeyboardInterrupt:
            was_stopped = True
            print("stopped early", flush=True)
        finally:
            archive.save()
        session.processes.allow()
        return max(finish(session), int(was_stopped))


if __name__ == "__main__":
    sys.exit(main())
