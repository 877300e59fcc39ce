"""Progress output on standard error: this package's bars, and silencing those of transformers."""

import contextlib
import logging
import sys
import threading
from collections.abc import Iterator

from tqdm import tqdm


class _ProgressBar(tqdm):
    """A tqdm bar with a lock of its own, which leaves the caller's bars as they are."""


# tqdm's default lock holds a semaphore, which Python reports as leaked when a signal ends a run.
_ProgressBar.set_lock(threading.RLock())


def create_progress_bar(
    name: str, total: int | None, unit: str, done: int = 0, *, show: bool = True
) -> tqdm:
    """Creates a progress bar on standard error.

    The bar is disabled if the level set on the `vgmt_jax` logger is above `INFO`. An inherited
    level does not count: the root logger defaults to `WARNING`, so a caller who has configured
    no logging would otherwise train for hours with no output.

    Args:
        name: The label in front of the bar.
        total: The final count, or None if it is unknown. A total of 0 disables the bar.
        unit: What is counted, in the singular.
        done: The initial count, for resumed work.
        show: False disables the bar.

    Returns:
        The bar. Unless standard error is a terminal, it is redrawn only twice a minute.
    """
    is_quiet = logging.getLogger("vgmt_jax").level > logging.INFO
    return _ProgressBar(
        desc=name,
        total=total,
        initial=done,
        unit=unit,
        mininterval=0.2 if sys.stderr.isatty() else 30,
        maxinterval=60,
        smoothing=0.02,
        dynamic_ncols=True,
        disable=is_quiet or not show or total == 0,
    )


@contextlib.contextmanager
def quiet_transformers() -> Iterator[None]:
    """Silences the warnings and progress bars of transformers, then restores the caller's settings.

    Also works as a decorator: `@quiet_transformers()`. Hub downloads keep their progress bars.
    """
    from transformers.utils import logging as transformers_logging  # optional, and slow to import

    verbosity = transformers_logging.get_verbosity()
    # `enable_progress_bar` cannot undo `disable_progress_bar`: both reset huggingface_hub's bars.
    previous_hook = transformers_logging.set_tqdm_hook(
        lambda _factory, args, kwargs: transformers_logging.EmptyTqdm(*args, **kwargs)
    )
    transformers_logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers_logging.set_verbosity(verbosity)
        transformers_logging.set_tqdm_hook(previous_hook)
