import logging
import signal
import subprocess
import sys

import pytest
from tqdm import tqdm

from vgmt_jax.progress import create_progress_bar, quiet_transformers

_TERMINATED_PROGRAM = """
import signal
from vgmt_jax.progress import create_progress_bar
create_progress_bar("stage", 1, "step", show=False)
signal.raise_signal(signal.SIGTERM)
"""


def test_progress_bar_leaks_no_semaphore_on_sigterm():
    command = [sys.executable, "-c", _TERMINATED_PROGRAM]
    process = subprocess.run(command, capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (-signal.SIGTERM, "")


def test_progress_bar_leaves_tqdm_lock_unchanged():
    assert create_progress_bar("stage", 1, "step", show=False).get_lock() is not tqdm.get_lock()


@pytest.mark.parametrize(
    ("level", "is_shown"), [(logging.NOTSET, True), (logging.INFO, True), (logging.WARNING, False)]
)
def test_progress_bar_follows_package_logger_level(level, is_shown, caplog, capsys):
    caplog.set_level(logging.WARNING)  # the root logger's default
    caplog.set_level(level, logger="vgmt_jax")
    create_progress_bar("stage", 1, "step").close()
    assert ("stage" in capsys.readouterr().err) == is_shown


@pytest.mark.slow
def test_quiet_transformers_restores_settings_after_error(caplog, capsys):
    transformers_logging = pytest.importorskip("transformers.utils.logging")
    transformers_logging.get_verbosity()  # the first call sets the default level
    caplog.set_level(logging.DEBUG, logger="transformers")

    def draw_bar():
        assert list(transformers_logging.tqdm(range(2), desc="loading")) == [0, 1]
        return "loading" in capsys.readouterr().err

    with pytest.raises(KeyError), quiet_transformers():
        assert transformers_logging.get_verbosity() == logging.ERROR
        assert not draw_bar()
        raise KeyError
    assert transformers_logging.get_verbosity() == logging.DEBUG
    assert draw_bar()
