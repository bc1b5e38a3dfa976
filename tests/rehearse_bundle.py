"""Runs a copy of the bundle outside the checkout, on the emulator, with one kernel that hangs and one that is wrong."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

with tempfile.TemporaryDirectory() as name:
    folder = Path(name)
    shutil.copytree(sys.argv[1], folder / "bundle")
    (folder / "toolkit").mkdir()
    (folder / "toolkit/lib64").symlink_to(os.environ["FLASHCORE_NVRTC"])
    machine = {
        "PATH": "/usr/bin:/bin",
        "CUDA_HOME": str(folder / "toolkit"),
        "LD_LIBRARY_PATH": os.environ["LD_LIBRARY_PATH"],
        "FLASHCORE_EMULATOR_INJECT": "hang:merge,skip:matmul_csr",
    }
    command = [sys.executable, "bundle/run.py", "--minutes", "20", "--timeout", "20", "--most-kernels", "2"]
    run = subprocess.run(command, cwd=folder, env=machine, capture_output=True, text=True)
    print(run.stdout, run.stderr)
    archive = folder / "flashcore-results.zip"
    assert run.returncode == 1 and archive.stat().st_size < 16 << 20
    steps = json.loads(zipfile.ZipFile(archive).read("steps.json"))
    races = json.loads(zipfile.ZipFile(archive).read("results.json"))["races"]

    def named(outcome):
        return [step["name"] for step in steps if step["outcome"] == outcome]

    assert [name.split("/")[0] for name in named("timed out")] == ["race decode"], named("timed out")
    assert [name[:21] for name in named("failed")] == ["check sm80_matmul_csr"], named("failed")
    assert [name for name in named("skipped") if "compute-sanitizer" not in name] == []
    assert len([name for name in named("passed") if name.startswith("race")]) == len(races) == 7
    assert "Python package" in named("passed")
    contenders = [contender for race in races for contender in race["contenders"]]
    assert all(contender["device"] is None and contender["eager"] is None for contender in contenders)
    assert len({c["name"] for c in contenders if c["name"].startswith("CUTLASS") and not c["failure"]}) == 3

    imported = subprocess.run([folder / "bundle/flashcore-bench", "import", archive, "page.md"], capture_output=True)
    assert imported.returncode == 1 and b"emulator" in imported.stderr and b"timed out" in imported.stdout

print("the bundle survives a hang and a wrong kernel")
