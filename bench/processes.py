"""Runs contenders' processes with a deadline, and leaves none behind."""

import contextlib
import os
import signal
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from work import Job, RunFailed

# A launcher that is asked to stop gets this long to end its ranks.
GRACE_S = 3
ERROR_LINES = 8


def deadline_s(job: Job) -> float:
    """Generous: a row may overrun its time several times, and its slowest step must fit too."""
    slowest_bytes_per_s = 5e6
    return 30 + sum(2 + 10 * job.seconds + size / slowest_bytes_per_s for size in job.sizes)


class Process:
    """A command in a process group of its own, which ends with the `with` block."""

    def __init__(self, command: Sequence[str | Path], settings: Mapping[str, str]) -> None:
        self._name = Path(command[0]).name
        # Files, because a pipe that nobody reads would block it, and reading would disturb it.
        self._files = contextlib.ExitStack()
        self._stdout = self._files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self._stderr = self._files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        try:
            self._process = subprocess.Popen(
                command,
                env={**os.environ, **settings},
                stdin=subprocess.DEVNULL,
                stdout=self._stdout,
                stderr=self._stderr,
                start_new_session=True,
            )
        except OSError as error:
            self._files.close()
            raise RunFailed(f"cannot start {command[0]}: {error.strerror}") from error

    def __enter__(self) -> "Process":
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()
        self._files.close()

    def running(self) -> bool:
        return self._process.poll() is None

    def finish(self, timeout_s: float) -> str:
        """Returns its output. Raises RunFailed if it fails or runs out of time."""
        try:
            status = self._process.wait(timeout_s)
        except subprocess.TimeoutExpired:
            self._stop()
            raise RunFailed(self._explain(f"did not end within {timeout_s:.0f} s")) from None
        if status != 0:
            how = f"exited with {status}" if status > 0 else f"was killed by signal {-status}"
            raise RunFailed(self._explain(how))
        return self.output()

    def output(self) -> str:
        return self._read(self._stdout.fileno())

    @staticmethod
    def _read(descriptor: int) -> str:
        return os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode(errors="replace")

    def _explain(self, what: str) -> str:
        text = self._read(self._stderr.fileno()) or self.output()
        lines = [line for line in text.splitlines() if line.strip(" -")]
        return "\n    ".join([f"{self._name} {what}", *lines[:ERROR_LINES]])

    def _stop(self) -> None:
        for request in (signal.SIGTERM, signal.SIGKILL):
            if self.running():
                os.killpg(self._process.pid, request)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._process.wait(GRACE_S)


def run(command: Sequence[str | Path], settings: Mapping[str, str], timeout_s: float) -> str:
    with Process(command, settings) as process:
        return process.finish(timeout_s)
