"""Runs a function in a new process that has its own environment, a log file and a deadline.

Workers can prepare side by side and then be timed one at a time: each calls `wait_for_turn`, which
returns when the parent calls `Worker.get_result`.
"""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NoReturn

PROJECT_DIRECTORY = Path(__file__).resolve().parents[2]
_POLL_SECONDS = 0.1
_LOG_TAIL_LENGTH = 3000


class WorkerError(Exception):
    """A worker failed or passed its deadline. The first line of the message says which."""


class Worker:
    """Starts `function(*arguments)` in a new process. As a context manager, it ends the process.

    Args:
        path: The path, without a suffix, of the worker's log and its other files.
        function: A picklable function. It returns its result, or passes it to `finish_worker`.
        *arguments: Its picklable arguments.
        environment: The variables to set. A value of None removes the variable.
    """

    def __init__(
        self,
        path: Path,
        function: Callable[..., Any],
        *arguments: Any,
        environment: Mapping[str, str | None] | None = None,
    ) -> None:
        self._path = path = path.absolute()
        path.parent.mkdir(parents=True, exist_ok=True)
        for suffix in (".ready", ".result"):
            path.with_suffix(suffix).unlink(missing_ok=True)
        path.with_suffix(".job").write_bytes(pickle.dumps((function, arguments)))
        variables = {**os.environ, "PYTHONUNBUFFERED": "1", **(environment or {})}
        with path.with_suffix(".log").open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "tools.benchmark.worker", path],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                cwd=PROJECT_DIRECTORY,
                env={name: value for name, value in variables.items() if value is not None},
                process_group=0,  # so that its compilers can be ended with it
            )

    def __enter__(self) -> Worker:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    def wait_until_ready(self, deadline: float) -> None:
        """Waits until the worker exits or waits for its turn. Kills it at the monotonic time."""
        while self._process.poll() is None and not self._path.with_suffix(".ready").exists():
            if time.monotonic() > deadline:
                self.kill()
            time.sleep(_POLL_SECONDS)

    def get_result(self, timeout: float | None = None) -> Any:
        """Gives the worker its turn, and returns its result or raises `WorkerError`."""
        self._process.stdin.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout)
        self.kill()
        if self._process.returncode == 0:
            return pickle.loads(self._path.with_suffix(".result").read_bytes())
        status = self._process.returncode
        cause = "timed out or was killed" if status == -signal.SIGKILL else f"exit status {status}"
        log = self._path.with_suffix(".log").read_text(errors="replace")
        raise WorkerError(f"{self._path.name}: {cause}\n{log[-_LOG_TAIL_LENGTH:]}")

    def kill(self) -> None:
        """Ends the worker and the processes that it started, if it is still running."""
        if self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()


def wait_for_turn() -> None:
    """In a worker, signals that it is prepared, and blocks until the parent asks for its result."""
    Path(sys.argv[1]).with_suffix(".ready").touch()
    sys.stdin.read()


def finish_worker(result: Any) -> NoReturn:
    """In a worker, hands `result` to the parent and exits at once, without unwinding the stack."""
    Path(sys.argv[1]).with_suffix(".result").write_bytes(pickle.dumps(result))
    os._exit(0)


if __name__ == "__main__":
    job_function, job_arguments = pickle.loads(Path(sys.argv[1]).with_suffix(".job").read_bytes())
    finish_worker(job_function(*job_arguments))
