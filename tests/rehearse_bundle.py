"""Runs a copy of the bundle outside the checkout, on the emulator, as a first day on a GPU might go."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

FLAGSHIP = "flagship/spmm:m=512,n=256,k=240,block=512x112,per_row=2"
SPLIT_DECODE = "attention:h=4,kv=1,q=1,k=4096,d=128"
SMALL = "attention:h=2,q=128,d=64"
# Of the shared cases only a few run here, since `.ci/run` has them all.
STEPS = ["check ", "sanitize ", "tune flagship", "race ", "profile ", "four_axes", "spmm/refused/block_0x0"]


def command(*arguments):
    return [sys.executable, "bundle/run.py", "--minutes", "40", "--most-kernels", "2", *arguments]


def machine(inject=""):
    """All that the borrowed machine has: no Rust, and NVRTC in a toolkit."""
    return {
        "PATH": "/usr/bin:/bin",
        "CUDA_HOME": str(Path("toolkit").resolve()),
        "LD_LIBRARY_PATH": os.environ["LD_LIBRARY_PATH"],
        "FLASHCORE_EMULATOR_INJECT": inject,
    }


def run(*arguments, status, inject=""):
    done = subprocess.run(command(*arguments), env=machine(inject), capture_output=True, text=True)
    output = done.stdout + done.stderr
    assert done.returncode == status, output
    assert not own_processes()
    print("\n".join(line for line in output.splitlines() if line and line[0] not in "|#*"), flush=True)
    return output


def own_processes():
    """The command lines that name this copy of the bundle."""
    listing = subprocess.run(["ps", "-ww", "-eo", "args"], capture_output=True, text=True, check=True).stdout
    return [line for line in listing.splitlines() if str(Path("bundle").resolve()) in line]


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def member(archive, name):
    assert Path(archive).stat().st_size < 16 << 20
    return json.loads(zipfile.ZipFile(archive).read(name))


def steps(archive, outcome):
    return {step["name"]: step for step in member(archive, "steps.json") if step["outcome"] == outcome}


def failures(archive, case):
    """Each contender's failure, or None."""
    [race] = [race for race in member(archive, "results.json")["races"] if f"{race['suite']}/{race['case']}" == case]
    return {contender["name"]: contender["failure"] for contender in race["contenders"]}


def refuses_without_a_gpu_or_with_a_damaged_archive():
    assert "no GPU" in run(status=2, inject="no-gpu")
    Path("damaged.zip").write_text("PK")
    assert "damaged.zip does not open" in run("--resume", "damaged.zip", status=2)
    assert not Path("flashcore-results.zip").exists()


def an_edited_kernel_faults_and_costs_only_its_own_figure():
    [kernel] = [file for file in Path("bundle/cuda").rglob("*.cu") if re.search(r"\bmatmul_sm90\(", file.read_text())]
    original = kernel.read_text()
    kernel.write_text(re.sub(r"\bmatmul_sm90\([^{]*\{", r'\g<0> asm volatile("trap;");', original))
    output = run("--timeout", "600", "--phases", "check", "race", "--cases", "headline", "-o", "first.zip", status=1)
    kernel.write_text(original)

    failed = steps("first.zip", "failed")
    assert f"race {FLAGSHIP}" in failed and any(name.startswith("check") for name in failed)
    assert all(name.startswith(("check sm90_matmul", "race flagship")) for name in failed)
    contenders = failures("first.zip", FLAGSHIP)
    assert contenders["FlashCore"] and not contenders["FlashCore's sm_80 kernel"]
    assert [failure for name, failure in contenders.items() if "CUTLASS" in name] == [None] * 3
    assert b"trap;" in zipfile.ZipFile("first.zip").read(str(kernel.relative_to("bundle")))
    # The output ends with the table and the reasons.
    assert output.index("| attention:h=2,q=128,d=64 |") < output.rindex(f"- race {FLAGSHIP}: failed. FlashCore: ")


def a_resumed_run_retries_the_mended_kernel_and_then_has_nothing_to_do():
    mend = ["--timeout", "600", "--phases", "check", "race", "--cases", "headline"]
    assert "race: 2 passed, in" in run(*mend, "--resume", "first.zip", "-o", "second.zip", status=0)
    assert not steps("second.zip", "failed") and not failures("second.zip", FLAGSHIP)["FlashCore"]
    # With launches that do nothing, any step that ran again would fail.
    assert "race: 2 passed before" in run(*mend, "--resume", "second.zip", "-o", "second.zip", status=0, inject="idle")


def every_phase_runs():
    output = run("--timeout", "600", "--match", *STEPS, "--resume", "second.zip", "-o", "third.zip", status=0)
    passed = steps("third.zip", "passed")
    kinds = {"check", "race"} | ({"calibrate", "conform"} if Path("bundle/conformance").is_dir() else set())
    assert kinds <= {name.split()[0] for name in passed} and "check the Python package" in passed
    assert {name.split()[0] for name in steps("third.zip", "skipped")} <= {"sanitize", "tune", "profile"}
    assert output.index("\ntune: ") < output.index("\nrace: ")
    races = member("third.zip", "results.json")["races"]
    assert {"latency", "flagship", "serving", "sparse", "training"} <= {race["suite"] for race in races}
    assert all(one["device"] is None and one["eager"] is None for race in races for one in race["contenders"])


def the_cpu_is_timed_and_tests_that_need_cuda_tensors_are_skipped():
    arguments = ["--phases", "python", "cpu", "--cases", SMALL, "--match", "time the ", "test_autocast"]
    output = run(*arguments, "-o", "cpu.zip", status=0)
    assert "time the host" in steps("cpu.zip", "skipped") and f"| {SMALL} |" in output
    assert all(name.startswith("time the CPU") for name in steps("cpu.zip", "passed"))
    [race] = member("cpu.zip", "cpu/threads-1.json")["races"]
    assert race["contenders"][0]["device"]["p50_us"] > 0


def a_hang_costs_one_step():
    arguments = ["--phases", "check", "--cases", SPLIT_DECODE, "--most-kernels", "1", "-o", "hang.zip"]
    run(*arguments, "--timeout", "2", status=1, inject="hang:attention_sm90")
    [step] = steps("hang.zip", "timed out").values()
    assert "In the checking build" in step["log"]


def a_stopped_run_leaves_its_archive_and_no_process():
    arguments = command("--timeout", "600", "--phases", "race", "--cases", SPLIT_DECODE, "-o", "stopped.zip")
    with subprocess.Popen(arguments, env=machine("hang:attention_sm90"), stdout=subprocess.DEVNULL) as stopped:
        wait_until(lambda: any(line.endswith(" serve") for line in own_processes()))
        stopped.send_signal(signal.SIGTERM)
    assert stopped.returncode == 1 and member("stopped.zip", "steps.json") == []
    wait_until(lambda: not own_processes())


def an_import_merges_runs_and_publishes_no_emulated_figure():
    archives = ["first.zip", "hang.zip", "cpu.zip", "third.zip"]
    imported = subprocess.run(
        ["bundle/flashcore-bench", "import", *archives, "page.md"], capture_output=True, text=True
    )
    assert imported.returncode == 1 and "emulator" in imported.stderr
    assert " 1 failed" in imported.stdout and "timed out" in imported.stdout and "### serving" in imported.stdout


bundle = Path(sys.argv[1]).resolve()
with tempfile.TemporaryDirectory() as folder:
    os.chdir(folder)
    # Copying loses the programs' modes, as some transfers do.
    shutil.copytree(bundle, "bundle", copy_function=shutil.copyfile)
    Path("toolkit").mkdir()
    Path("toolkit/lib64").symlink_to(os.environ["FLASHCORE_NVRTC"])
    for scene in [
        refuses_without_a_gpu_or_with_a_damaged_archive,
        an_edited_kernel_faults_and_costs_only_its_own_figure,
        a_resumed_run_retries_the_mended_kernel_and_then_has_nothing_to_do,
        every_phase_runs,
        the_cpu_is_timed_and_tests_that_need_cuda_tensors_are_skipped,
        a_hang_costs_one_step,
        a_stopped_run_leaves_its_archive_and_no_process,
        an_import_merges_runs_and_publishes_no_emulated_figure,
    ]:
        print(f"-- {scene.__name__.replace('_', ' ')}", flush=True)
        scene()
