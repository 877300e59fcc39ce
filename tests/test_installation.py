"""Installs as a user does, into a clean environment, and runs outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import uv

from vgmt_jax import __version__

pytestmark = pytest.mark.slow

CHECKOUT = Path(__file__).parents[1]
SHORT_RUN = ["model.layers=1", "model.width=32", "train.max_steps=2", "search.beam=1"]


def run_command(*command, **options):
    environment = os.environ | {"UV_NATIVE_TLS": "1", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    environment.pop("PYTHONPATH", None)
    result = subprocess.run(command, env=environment, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result


def copy_repository(directory):
    """Creates a git repository of the tracked files' current contents."""
    for name in run_command("git", "ls-files", cwd=CHECKOUT).stdout.splitlines():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(CHECKOUT / name, directory / name)
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for arguments in (["init"], ["add", "."], [*identity, "commit", "--message=test"]):
        run_command("git", *arguments, cwd=directory)
    return directory


def build_wheel(directory):
    run_command(uv.find_uv_bin(), "build", "--wheel", cwd=directory)
    return next(directory.glob("dist/*.whl"))


def get_git_requirement(directory):
    return f"vgmt_jax @ git+{directory.as_uri()}"


@pytest.mark.parametrize("get_requirement", [build_wheel, get_git_requirement])
def test_installed_package_trains_without_library_warnings(get_requirement, tmp_path):
    run_command(uv.find_uv_bin(), "venv", f"--python={sys.executable}", tmp_path / "venv")
    requirement = get_requirement(copy_repository(tmp_path / "source"))
    run_command(uv.find_uv_bin(), "pip", "install", f"--python={tmp_path}/venv", requirement)
    vgmt, flags = tmp_path / "venv/bin/vgmt", [f"--config.{setting}" for setting in SHORT_RUN]
    assert run_command(vgmt, "--version").stdout == f"vgmt {__version__}\n"
    log = run_command(vgmt, "train", "--config=vtlm", "--workdir=run", *flags, cwd=tmp_path).stderr
    assert json.loads((tmp_path / "run/results.json").read_text())["test"]["sentences"] == 600
    assert not [word for word in ("WARNING", "Warning", "tensorflow", ".cc:") if word in log], log

    export = [vgmt, "export", "--model=run/model", "--output=exported"]
    without_torch = subprocess.run(export, cwd=tmp_path, capture_output=True, text=True)
    assert (without_torch.returncode, without_torch.stderr.count("\n")) == (2, 1)
    assert "[torch]" in without_torch.stderr
