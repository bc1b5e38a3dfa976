"""The Python package on PyTorch's own CUDA tensors."""

import re
import sys

from session import HERE, HOUSEKEEPING_SECONDS, Session, Step

FOLDER = HERE / "python"
TESTS = FOLDER / "test_cuda_tensors.py"
# It takes all of the GPU's memory, and so runs alone.
GREEDY_TEST = "test_a_first_call_when_pytorch_has_cached_all_memory"
# A test may wait for Inductor, and has several parameters.
TEST_TIMEOUTS = 3
# pytest's last line counts failed and passed tests before skipped ones.
ALL_SKIPPED = r"(?m)^\d+ skipped"
PROBE = "import pytest, torch; assert torch.cuda.is_available(), 'PyTorch sees no GPU'"


def test_step(name: str) -> Step:
    """Each has a process, since a kernel's fault would fail every later test."""
    command = [sys.executable, "-m", "pytest", "--quiet", "--tb=short", "-p", "no:cacheprovider", f"{TESTS}::{name}"]
    return Step(f"pass {name}", command, skipped_if=ALL_SKIPPED, timeouts=TEST_TIMEOUTS)


def check_python(session: Session) -> None:
    command = [sys.executable, str(FOLDER / "beside_pytorch.py")]
    session.take(Step("check the Python package", command, excuses=("No module named 'torch'",)))

    command = [sys.executable, str(FOLDER / "host_time.py")]
    alone = [Step("time the host", command, timeouts=TEST_TIMEOUTS, is_table=True)]
    names = re.findall(r"(?m)^def (test_\w+)", TESTS.read_text()) if TESTS.exists() else []
    alone += [test_step(name) for name in names if name == GREEDY_TEST]
    together = [test_step(name) for name in names if name != GREEDY_TEST]
    due = [step for step in alone + together if session.is_due(step.name)]
    if not due:
        return
    probe = session.processes.run([sys.executable, "-c", PROBE], HOUSEKEEPING_SECONDS)
    if probe.outcome != "passed":
        print("this machine lacks pytest, or PyTorch's CUDA tensors", flush=True)
        for step in due:
            session.record(step.name, "skipped", probe.log)
        return
    for step in alone:
        session.take(step)
    session.take_all(together)
