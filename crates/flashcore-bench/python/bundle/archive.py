"""What a run has found, with what earlier runs found, as one file that is whole at every moment.

Format 1 is a zip file. `steps.json` lists each step's `name`, `outcome` and `log`, and may give its `build`. The rest
is optional: `results.json`, `tuning.tsv`, Nsight Compute's reports in `profiles/`, the CPU's results in `cpu/`, and
the kernels' sources in `cuda/`.
"""

import json
import shutil
import threading
import time
import zipfile
from pathlib import Path

LOG_CHARACTERS = 3000
# A borrowed machine may hand back no file of more than 16 MiB.
PROFILE_BYTES = 14 << 20
SAVE_SECONDS = 3


class Archive:
    def __init__(self, path: Path, folder: Path, sources: Path) -> None:
        """The members are files in `folder`, where the commands write them."""
        self.path = path
        self.sources = sources
        self.results = folder / "results.json"
        self.tunings = folder / "tuning.tsv"
        self.profiles = folder / "profiles"
        self.profiles.mkdir()
        self.cpu = folder / "cpu"
        self.cpu.mkdir()
        # What was run, on which device and by which compiler. A step counts as done only for the same.
        self.build = ""
        self.steps: dict[str, dict[str, str]] = {}
        self._lock = threading.RLock()
        self._saved_at = 0.0

    def resume(self, earlier: Path) -> None:
        with zipfile.ZipFile(earlier) as archive:
            self.steps = {step["name"]: step for step in json.loads(archive.read("steps.json"))}
            for member in archive.namelist():
                name = Path(member).name
                if member in (self.results.name, self.tunings.name):
                    self.results.with_name(name).write_bytes(archive.read(member))
                elif member == f"profiles/{name}" and name.endswith(".ncu-rep"):
                    (self.profiles / name).write_bytes(archive.read(member))
                elif member == f"cpu/{name}" and name.endswith(".json"):
                    (self.cpu / name).write_bytes(archive.read(member))

    def has_passed(self, name: str) -> bool:
        step = self.steps.get(name, {})
        return step.get("outcome") == "passed" and step.get("build") == self.build

    def has_failed(self, name: str) -> bool:
        return name in self.steps and self.steps[name]["outcome"] not in ("passed", "skipped")

    def outdate(self, name: str) -> None:
        """Makes a step that has passed due again. Its result stands until then."""
        with self._lock:
            self.steps.get(name, {}).pop("build", None)

    def record(self, name: str, outcome: str, log: str = "") -> None:
        with self._lock:
            if outcome == "skipped" and name in self.steps:
                return
            # The start of a log has a compiler's first error, and the end has all else.
            if len(log) > LOG_CHARACTERS:
                log = f"{log[: LOG_CHARACTERS // 2]}\n...\n{log[-LOG_CHARACTERS // 2 :]}"
            self.steps[name] = {"name": name, "outcome": outcome, "log": log, "build": self.build}
            if outcome not in ("passed", "skipped"):
                print(f"{outcome}: {name}", flush=True)
            if time.monotonic() - self._saved_at > SAVE_SECONDS:
                self.save()

    def keep_profile(self, report: Path) -> None:
        with self._lock:
            others = sum(kept.stat().st_size for kept in self.profiles.iterdir() if kept.name != report.name)
            if others + report.stat().st_size <= PROFILE_BYTES:
                shutil.move(report, self.profiles / report.name)
            else:
                print(f"there is no room in the archive for {report.name}", flush=True)

    def save(self) -> None:
        partial = self.path.with_name(self.path.name + ".partial")
        with self._lock:
            with zipfile.ZipFile(partial, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False) as file:
                file.writestr("steps.json", json.dumps(list(self.steps.values()), indent=1))
                for member in (self.results, self.tunings):
                    if member.exists():
                        file.writestr(member.name, member.read_bytes())
                for report in [*self.profiles.iterdir(), *self.cpu.iterdir()]:
                    file.write(report, f"{report.parent.name}/{report.name}")
                for source in source_files(self.sources):
                    file.write(source, f"cuda/{source.relative_to(self.sources)}")
            partial.replace(self.path)
            self._saved_at = time.monotonic()


def source_files(folder: Path) -> list[Path]:
    return sorted(folder.rglob("*.cu")) + sorted(folder.rglob("*.cuh"))
