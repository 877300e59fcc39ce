"""Tests runs on several devices and processes, and killed runs. All connections are loopback."""

import json
import os
import random
import shutil
import signal
import socket
import subprocess
import time

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray

from tests import tiny
from vgmt_jax.experiment.config import load_config

pytestmark = pytest.mark.slow


def start_process(flags, num_devices=1, limits=(), **options):
    environment = (
        os.environ
        | {"JAX_NUM_CPU_DEVICES": str(num_devices), "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
        | options.pop("env", {})
    )
    command = [*tiny.make_command(**dict(limits)), *flags]
    return subprocess.Popen(command, env=environment, text=True, **options)


def start_hosts(flags, num_hosts, num_devices):
    if num_hosts == 1:
        return [start_process(flags, num_devices)]
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    flags = [*flags, f"--coordinator={address}", f"--processes={num_hosts}"]
    environment = {"JAX_COORDINATOR_BIND_ADDRESS": address}
    return [
        start_process([*flags, f"--process={n}"], num_devices, env=environment)
        for n in range(num_hosts)
    ]


def wait_for_exit_codes(processes):
    try:
        return [process.wait(timeout=600) for process in processes]
    finally:
        for process in processes:
            process.kill()


def wait_until(predicate, process):
    while not predicate() and process.poll() is None:
        time.sleep(0.002)


def read_curves(workdir):
    curves = {}
    for directory in (workdir / "tensorboard").iterdir():
        events = EventAccumulator(str(directory), size_guidance={"tensors": 0}).Reload()
        for tag in events.Tags()["tensors"]:
            if tag.endswith("loss") or tag.startswith("optimizer/"):
                points = {e.step: float(make_ndarray(e.tensor_proto)) for e in events.Tensors(tag)}
                curves[f"{directory.name}/{tag}"] = points
    return curves


@pytest.mark.parametrize("config", ["vtlm", "imagit"])
def test_train_gives_the_same_curves_on_one_device_eight_devices_and_two_hosts(
    config, corpus, tmp_path
):
    settings = ["train.log_every=1", *(tiny.IMAGIT_FLAGS[:-1] if config == "imagit" else ())]
    for stage in load_config(config).stages:
        settings += [f"{stage}.dropout.{rate_name}=0" for rate_name in ("hidden", "regions")]
    for num_hosts, num_devices in [(1, 1), (1, 8), (2, 2)]:
        flags = tiny.make_train_flags(
            config, corpus, tmp_path / f"{num_hosts}x{num_devices}", *settings
        )
        assert wait_for_exit_codes(start_hosts(flags, num_hosts, num_devices)) == [0] * num_hosts
    expected = read_curves(tmp_path / "1x1")
    assert min(len(expected[name]) for name in expected if "/train/" in name) >= 12
    for workdir in (tmp_path / "1x8", tmp_path / "2x2"):
        tiny.assert_close(read_curves(workdir), expected, tolerance=1e-3)
        assert json.loads((workdir / "results.json").read_text())["test"]["sentences"] == 12
        assert all((workdir / "translations/test.de").read_text().splitlines())


def test_train_generates_synthetic_pairs_on_two_hosts(corpus, tmp_path):
    directory = shutil.copytree(corpus, tmp_path / "corpus")
    (directory / "mono.de").write_text("".join(f"Ein Ball {n}.\n" for n in range(12)))
    settings = ["synthetic.init=both_ways", "train.max_steps=1", "train.score_tests=false"]
    flags = tiny.make_train_flags("transformer:best", directory, tmp_path / "run", *settings)
    assert wait_for_exit_codes(start_hosts(flags, 2, 1)) == [0, 0]
    record = json.loads((tmp_path / "run/run.json").read_text())["stages"]["synthetic"]
    assert record["examples"] + record["too_long"] == 96 + 12


def test_train_saves_on_sigterm_to_one_host_and_resumes_on_other_topologies(corpus, tmp_path):
    flags = tiny.make_train_flags("tlm", corpus, tmp_path, "stages=pretrain", "pretrain.epochs=400")
    first, second = start_hosts([*flags, "--config.train.checkpoint_minutes=0.01"], 2, 2)
    wait_until(lambda: list(tmp_path.glob("checkpoints/pretrain/*[0-9]")), first)
    second.terminate()
    assert wait_for_exit_codes([first, second]) == [-signal.SIGTERM] * 2
    step = max(int(path.name) for path in tmp_path.glob("checkpoints/pretrain/*"))
    resumed = start_process(
        [*flags, f"--config.train.max_steps={step + 1}"], stderr=subprocess.PIPE
    )
    assert f"resumes at step {step}\n" in resumed.communicate()[1]
    assert resumed.returncode == 0
    hosts = start_hosts([*flags, f"--config.train.max_steps={step + 2}"], 2, 2)
    assert wait_for_exit_codes(hosts) == [0, 0]
    saved_steps = sorted(int(path.name) for path in tmp_path.glob("checkpoints/pretrain/*"))
    assert saved_steps == [step + 1, step + 2]


def test_train_gives_identical_weights_after_twenty_kills_and_a_full_disk(corpus, tmp_path):
    def make_flags(name, *, save_every_step=False):
        settings = ["pretrain.epochs=12", "finetune.epochs=12"]
        if save_every_step:
            settings.append("train.checkpoint_minutes=0")
        return tiny.make_train_flags("vtlm", corpus, tmp_path / name, *settings)

    def list_checkpoints():
        return set(tmp_path.glob("killed/checkpoints/*/*"))

    assert start_process(make_flags("uninterrupted")).wait() == 0
    rng, kills_during_save, kills_between_stages = random.Random(0), 0, 0
    for kill_index in range(20):
        before, record = list_checkpoints(), tmp_path / "killed/run.json"
        with start_process(
            make_flags("killed", save_every_step=kill_index != 11), stderr=subprocess.PIPE
        ) as process:
            if kill_index % 5 == 0:  # while it starts or prepares
                time.sleep(rng.uniform(0.5, 6))
            elif kill_index == 11:
                wait_until(lambda: '"schedule",' in record.read_text(), process)  # noqa: B023
                kills_between_stages += not (tmp_path / "killed/checkpoints/finetune").exists()
            else:
                wait_until(lambda: list_checkpoints() - before, process)  # noqa: B023
                delay = rng.uniform(0, 0.2)
                if kill_index % 3:
                    time.sleep(delay)
            signal_number = signal.SIGKILL if kill_index % 2 else signal.SIGTERM
            process.send_signal(signal_number)
            log = process.communicate()[1]
        assert process.returncode == -signal_number
        kills_during_save += any("tmp" in path.name for path in list_checkpoints())
        assert signal_number == signal.SIGKILL or kill_index % 5 == 0 or "saved at step" in log
    assert kills_during_save
    assert kills_between_stages

    limited = start_process(make_flags("killed"), stderr=subprocess.PIPE, limits={"FSIZE": 100_000})
    assert "File too large" in limited.communicate()[1].splitlines()[-1]
    assert limited.returncode == 2
    assert start_process(make_flags("killed")).wait() == 0
    weights = (
        tmp_path / name / "model/weights.safetensors" for name in ("killed", "uninterrupted")
    )
    np.testing.assert_equal(*(path.read_bytes() for path in weights))
