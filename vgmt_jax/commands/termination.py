"""Lets a command save its progress when it receives SIGTERM."""

import contextlib
import signal
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def exit_on_sigterm() -> Iterator[None]:
    """Raises `SystemExit` on SIGTERM, so that cleanup code runs as it does for Ctrl-C."""
    previous_handler = signal.signal(signal.SIGTERM, lambda number, _frame: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
