"""Runs commands within time limits, and leaves none of their processes behind."""

import contextlib
import os
import signal
import subprocess
import tempfile
import threading
from collections.abc import Callable
from dataclasses import dataclass

# How often a command that reports as it goes is looked at.
POLL_SECONDS = 2


class Stopped(Exception):
    """The run is ending, and starts nothing more."""


@dataclass
class Ending:
    outcome: str
    log: str


class Processes:
    def __init__(self, environment: dict[str, str]) -> None:
        self.environment = environment
        self._running: set[subprocess.Popen[bytes]] = set()
        self._lock = threading.Lock()
        self._is_stopped = False

    def run(
        self,
        command: list[str],
        seconds: float,
        variables: dict[str, str] | None = None,
        meanwhile: Callable[[], None] = lambda: None,
    ) -> Ending:
        """The outcome is `passed`, `failed` or `timed out`."""
        # `timeout` gives the command a process group, and ends that at the limit even if this program is killed first.
        limited = ["timeout", "--kill-after=1", f"{max(seconds, 0.001):.3f}", *command]
        environment = self.environment | (variables or {})
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            with self._lock:
                if self._is_stopped:
                    raise Stopped
                child = subprocess.Popen(limited, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment)
                self._running.add(child)
            try:
                while not has_ended(child):
                    meanwhile()
            finally:
                kill_group(child)
                with self._lock:
                    self._running.discard(child)
            if self._is_stopped:
                raise Stopped
            log.seek(0)
            return Ending(outcome_of(child.returncode), log.read())

    def stop(self) -> None:
        with self._lock:
            self._is_stopped = True
            for child in self._running:
                kill_group(child)

    def allow(self) -> None:
        """Undoes `stop`, for the last commands of a run."""
        self._is_stopped = False


def has_ended(child: "subprocess.Popen[bytes]") -> bool:
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.wait(POLL_SECONDS)
    return child.returncode is not None


def kill_group(child: "subprocess.Popen[bytes]") -> None:
    # It goes first, so that it cannot start its command after the group has been killed.
    child.kill()
    with contextlib.suppress(ProcessLookupError):
        os.killpg(child.pid, signal.SIGKILL)
    child.wait()


def outcome_of(status: int) -> str:
    # `timeout` says so with 124, or dies with its group if the command ignores the first signal.
    if status in (124, -signal.SIGKILL):
        return "timed out"
    return "passed" if status == 0 else "failed"
