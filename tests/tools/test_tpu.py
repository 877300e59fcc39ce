import importlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("flock"), reason="the workers run Linux"),
]

TOOLS = Path(__file__).parents[2] / "tools"
RUN = ["run", "tpu", "--zone=z", "--type=v5p-16", "--runtime=r", "--spot", "--pause=0"]
# Only strings: the fake `vgmt` records its arguments, and opens nothing.
ARGUMENTS = ["--config=vtlm", "--workdir=gs://bucket/a b", "--config.data.dir=$(touch x); 'y'"]
BILLING_NOTICE = f"still billed. To delete it: python {TOOLS}/tpu.py delete tpu --zone=z\n"
FIRST_ATTEMPT_ONLY = 'mkdir "$CLOUD/once-${HOME##*/}" || exit 0'


def write_script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


@pytest.fixture(autouse=True)
def tpu(tmp_path, monkeypatch):
    """Returns the launcher's module, with fakes of `gcloud` and of the workers' `python3`."""
    fake_gcloud = Path(__file__).with_name("gcloud.py")
    write_script(tmp_path / "gcloud", f'exec {sys.executable} -S {fake_gcloud} "$@"')
    write_script(
        tmp_path / "python3",
        'mkdir -p uv/bin venv/bin; cp /bin/true uv/bin/uv; cp "$CLOUD/vgmt" venv/bin',
    )
    write_script(tmp_path / "vgmt", "true")
    monkeypatch.setenv("CLOUD", str(tmp_path))
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.syspath_prepend(TOOLS)
    monkeypatch.setattr("tpu_archive.list_tracked_files", lambda: [".python-version"])
    return importlib.import_module("tpu")


def list_calls(directory, names=("create", "delete")):
    return [call for call in (directory / "calls").read_text().split() if call in names]


def test_run_passes_arguments_verbatim_to_every_worker_and_reuses_the_tpu(tpu, tmp_path):
    write_script(tmp_path / "vgmt", 'printf "%s\\n" "$@" > ~/received')
    for _ in range(2):
        assert tpu.main([*RUN, "--", *ARGUMENTS]) == 0
    for worker in "01":
        received = (tmp_path / f"workers/{worker}/received").read_text().splitlines()
        assert received == ["train", *ARGUMENTS, "--coordinator=auto"]
    assert list_calls(tmp_path) == ["create"]
    assert tpu.main(["delete", "tpu", "--zone=z"]) == 0
    assert not (tmp_path / "state").exists()


def test_run_prints_the_log_when_process_0_is_on_another_worker(tpu, tmp_path, capfd):
    write_script(tmp_path / "vgmt", '[ "${HOME##*/}" = 0 ] || echo trained')
    assert tpu.main([*RUN, "--", *ARGUMENTS]) == 0
    output = capfd.readouterr()
    assert output.out == "trained\n"
    assert output.err.endswith(BILLING_NOTICE)


@pytest.mark.parametrize(
    ("flags", "file_name", "state"),
    [([], "state", "PREEMPTED"), (["--queued"], "queue", "SUSPENDED")],
)
def test_run_recreates_the_tpu_after_a_preemption(tpu, tmp_path, flags, file_name, state):
    preempt = f'printf {state} > ~/next; mv ~/next "$CLOUD/{file_name}"; exit 143'
    write_script(tmp_path / "vgmt", f"{FIRST_ATTEMPT_ONLY}; sleep 0.5; {preempt}")
    assert tpu.main([*RUN, *flags, "--", *ARGUMENTS]) == 0
    assert list_calls(tmp_path) == ["create", "delete", "create"]


def test_run_recreates_the_tpu_after_a_failed_repair_and_waits_for_capacity(tpu, tmp_path):
    (tmp_path / "state").write_text("UNKNOWN")
    (tmp_path / "failures").write_text("create")
    assert tpu.main([*RUN, "--", *ARGUMENTS]) == 0
    assert list_calls(tmp_path) == ["delete", "create", "create"]


@pytest.mark.parametrize(("status", "start_count"), [(2, 3), (1, 3), (143, 1)])
def test_run_limits_retries_after_a_user_error_crash_or_stop(
    tpu, tmp_path, capsys, status, start_count
):
    write_script(tmp_path / "vgmt", f"echo start >> ~/starts; exit {status}")
    assert tpu.main([*RUN, "--", *ARGUMENTS]) == (2 if status == 2 else 1)
    assert len((tmp_path / "workers/0/starts").read_text().split()) == start_count
    assert capsys.readouterr().err.endswith(BILLING_NOTICE)


def test_run_restarts_after_a_transient_io_error(tpu, tmp_path):
    write_script(tmp_path / "vgmt", f"{FIRST_ATTEMPT_ONLY}; exit 2")
    assert tpu.main([*RUN, "--", *ARGUMENTS]) == 0


def test_run_survives_failed_listings_and_lost_connections_without_a_restart(tpu, tmp_path):
    (tmp_path / "failures").write_text("list follow status " * 3)
    assert tpu.main([*RUN, "--", *ARGUMENTS]) == 0
    assert list_calls(tmp_path, ["create", "start"]) == ["create", "start"]


@pytest.mark.parametrize(
    ("file_name", "content", "message"),
    [
        ("state", "HIDDEN", "tpu is HIDDEN after --timeout=0"),
        ("failures", "list", "`gcloud list` failed"),
        ("queue", "WAITING_FOR_RESOURCES FAILED", "The queued resource failed"),
    ],
)
def test_run_exits_with_the_billing_notice_if_the_tpu_is_unusable(
    tpu, tmp_path, capsys, file_name, content, message
):
    (tmp_path / file_name).write_text(content)
    assert tpu.main([*RUN, "--queued", "--timeout=0", "--", *ARGUMENTS]) == 1
    error = capsys.readouterr().err
    assert message in error
    assert error.endswith(BILLING_NOTICE)
    assert list_calls(tmp_path) == []


def test_run_prints_the_billing_notice_when_interrupted(tpu, monkeypatch, capsys):
    def interrupt(*args):
        raise KeyboardInterrupt

    monkeypatch.setattr(tpu, "run_attempt", interrupt)
    assert tpu.main([*RUN, "--", *ARGUMENTS]) == 130
    assert capsys.readouterr().err.endswith(BILLING_NOTICE)


def test_delete_cancels_a_queued_resource_without_the_queued_flag(tpu, tmp_path, capsys):
    (tmp_path / "queue").write_text("WAITING_FOR_RESOURCES")
    assert tpu.main(["delete", "tpu", "--zone=z"]) == 0
    assert not (tmp_path / "queue").exists()
    assert capsys.readouterr().err == ""


def test_run_uploads_plugins_and_the_config_file(tpu, tmp_path, monkeypatch):
    sources = ["a/layer.py", "a/sibling.py", "b/package/__init__.py", "b/package/table.txt"]
    sources += ["c/module.py", "d/config.py"]
    for name in (*sources, "a/secret.txt"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{name}\n")
    monkeypatch.chdir(tmp_path / "c")
    write_script(
        tmp_path / "vgmt",
        'file=${2#*=}; package=${3#*=}; config=${5#*=}; cat "$file" "${file%/*}/sibling.py" '
        '"$package"/* "${4#*=}.py" "${config%:small}" > ~/received',
    )
    plugins = ["--plugin", "../a/layer.py", f"--plugin={tmp_path}/b/package", "--plugin=module"]
    assert tpu.main([*RUN, "--", *plugins, "--config=../d/config.py:small", ARGUMENTS[1]]) == 0
    for worker in "01":
        assert (tmp_path / f"workers/{worker}/received").read_text().split() == sources
    assert not list((tmp_path / "workers").rglob("secret.txt"))


def test_dry_run_needs_only_the_standard_library_and_runs_no_command(tmp_path):
    command = [sys.executable, "-S", "-E", TOOLS / "tpu.py", *RUN, "--dry_run", "--", *ARGUMENTS]
    output = subprocess.check_output(command, text=True, cwd=tmp_path)
    assert "create tpu --accelerator-type=v5p-16 --version=r --spot" in output
    ssh_commands = [line for line in output.splitlines() if " ssh " in line]
    assert ssh_commands
    assert all("-oServerAliveInterval=" in line for line in ssh_commands)
    assert not (tmp_path / "calls").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--config=vtlm"], "--workdir=gs://"), ([*ARGUMENTS, "--plugin=typo.py"], "no such file")],
)
def test_run_rejects_invalid_arguments_before_it_creates_a_tpu(tpu, tmp_path, arguments, message):
    with pytest.raises(SystemExit, match=message):
        tpu.main([*RUN, "--", *arguments])
    assert not (tmp_path / "calls").exists()
