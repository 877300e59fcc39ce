"""Behavior that needs a subprocess: pipes, signals and resource limits."""

import signal
import subprocess

import pytest
from PIL import Image

from tests import tiny
from vgmt_jax import output_safety

PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}


def exchange_line(process, line):
    process.stdin.write(line)
    process.stdin.flush()
    return process.stdout.readline()


@pytest.mark.slow
@pytest.mark.parametrize("termination", ["closed pipe", "Ctrl-C"])
def test_translate_responds_per_line_and_exits_without_traceback(text_run, termination):
    # A background job inherits an ignored SIGINT.
    restore_sigint = "signal.signal(signal.SIGINT, signal.default_int_handler)"
    command = [*tiny.make_command(restore_sigint), "translate", f"--model={text_run}/model"]
    with subprocess.Popen(command, **PIPES) as process:
        assert exchange_line(process, b"\n") == b"\n"
        if termination == "Ctrl-C":
            process.send_signal(signal.SIGINT)
        else:
            process.stdout.close()
            process.stdin.write(b"\n")
            process.stdin.flush()
        expected = (130, b"vgmt: interrupted\n") if termination == "Ctrl-C" else (141, b"")
        assert (process.wait(timeout=60), process.stderr.read()) == expected


@pytest.mark.slow
def test_commands_reject_oversized_input_within_resource_limits(text_run, tmp_path):
    limited_command = tiny.make_command(DATA=3 * 2**30, CPU=60)
    (tmp_path / "long").write_text("cat " * 200_000)
    (tmp_path / "images").mkdir()
    Image.new("1", (12_000, 12_000)).save(tmp_path / "images/huge.png")
    translate = ["translate", f"--model={text_run}/model"]
    extract = ["extract", f"--images={tmp_path}/images", f"--output={tmp_path}/features"]
    for flags, message in [
        ([*translate, "--input=/dev/zero"], "longer than 1048576 bytes"),
        ([*translate, f"--input={tmp_path}/long"], "the model takes at most 510"),
        ([*translate, "--beam=1000000"], "<= 100"),
        (extract, "more than 120,000,000 pixels"),
    ]:
        process = subprocess.run([*limited_command, *flags], capture_output=True, text=True)
        assert process.returncode == 2, process.stderr
        assert message in process.stderr
        assert "Warning" not in process.stderr


def test_train_rejects_locked_work_directory(corpus, tmp_path, capsys):
    with output_safety.lock_directory(tmp_path, "run.json", "work directory"):
        assert tiny.run_train("transformer", corpus, tmp_path) == 2
    assert capsys.readouterr().err.endswith("another process is writing to this work directory\n")
