"""Runs an experiment on a Cloud TPU VM or slice, and restarts it after each preemption.

    python tools/tpu.py run my-tpu --zone=us-east5-a --type=v5p-16 --runtime=v2-alpha-tpuv5 \\
        --spot -- --config=vtlm:paper --workdir=gs://bucket/runs/a
    python tools/tpu.py stop my-tpu --zone=us-east5-a      # saves a checkpoint, and keeps the TPU
    python tools/tpu.py delete my-tpu --zone=us-east5-a

It needs only Python, git and `gcloud`. The run outlives this program; `run` attaches to it again.
"""

import argparse
import contextlib
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Literal

from tpu_archive import create_archive
from tpu_vm import LaunchError, Tpu, log_message

MAX_FAILURES = 3  # without a preemption in between
USER_ERROR_STATUS = "2"  # also the status after an I/O error, which may be transient
SIGTERM_STATUS = "143"

RunStatus = Literal["done", "rejected", "stopped", "failed"]


def run_experiment(tpu: Tpu, archive: Path, train_args: list[str]) -> int:
    """Runs `vgmt train` with `train_args` until it ends, and returns this program's exit status."""
    failure_count = 0
    while True:
        try:
            status = run_attempt(tpu, archive, train_args)
        except subprocess.CalledProcessError:
            status = "failed"
        if status == "done":
            log_message("The run is done")
            return 0
        time.sleep(tpu.flags.pause)  # the state reports a preemption with a delay
        state = tpu.wait_for_stable_state()
        if state is None and not tpu.was_preempted:  # else creation fails until there is capacity
            raise LaunchError(f"{tpu.name} was deleted, or could not be created")
        if status == "stopped" and state == "READY":
            raise LaunchError("The run was stopped")
        failure_count = failure_count + 1 if state == "READY" else 0
        if failure_count == MAX_FAILURES:
            log_message(f"The run failed {failure_count} times")
            return 2 if status == "rejected" else 1
        log_message(f"{tpu.name} is {state or 'unavailable'}; retrying")


def run_attempt(tpu: Tpu, archive: Path, train_args: list[str]) -> RunStatus:
    """Starts the run unless it is running, follows its logs until it ends, and returns why."""
    tpu.ensure_ready()
    tpu.upload(archive)
    tpu.run_worker_script("install")
    tpu.run_worker_script("start", *train_args, "--coordinator=auto")
    statuses = follow_run(tpu)
    if statuses <= {"0"}:
        return "done"
    tpu.run_worker_script("stop")  # the other workers would wait for the one that failed
    if USER_ERROR_STATUS in statuses:
        return "rejected"
    return "stopped" if SIGTERM_STATUS in statuses else "failed"


def follow_run(tpu: Tpu) -> set[str]:
    """Prints the logs until all workers succeed or one fails, and returns their exit statuses.

    A lost connection is not a failure of the run: it is reopened while the TPU is READY.
    """
    deadline = None
    while True:
        # Every worker's log: process 0 can be on any of them, and any of them can print an error.
        with contextlib.suppress(subprocess.CalledProcessError):
            tpu.run_worker_script("follow")
        try:
            statuses = set(tpu.run_worker_script("status", capture=True).split())
        except subprocess.CalledProcessError:
            deadline = deadline or time.monotonic() + tpu.flags.timeout
            if tpu.wait_for_stable_state() != "READY" or time.monotonic() >= deadline:
                raise
        else:
            if "running" not in statuses or not statuses <= {"0", "running"}:
                return statuses
            deadline = None
        time.sleep(tpu.flags.pause)


def log_billing_notice(tpu: Tpu) -> None:
    command = shlex.join(["python", __file__, "delete", tpu.name, *tpu.location_flags])
    log_message(f"If {tpu.name} exists, it is still billed. To delete it: {command}")


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("action", choices=("run", "stop", "delete"))
    parser.add_argument("name")
    parser.add_argument("--zone", required=True)
    parser.add_argument("--project", help="default: gcloud's configured project")
    parser.add_argument("--type", help="accelerator type, such as v5p-16; needed to create the TPU")
    parser.add_argument("--runtime", help="TPU software version; needed to create the TPU")
    parser.add_argument("--spot", action="store_true", help="create a cheaper, preemptible TPU")
    parser.add_argument("--queued", action="store_true", help="create it as a queued resource")
    parser.add_argument("--pause", type=float, default=120, help="seconds between attempts")
    parser.add_argument(
        "--timeout",
        type=float,
        default=3600,
        help="seconds to wait for a TPU that is unreachable or in a transitional state",
    )
    parser.add_argument("--dry_run", action="store_true", help="only print the gcloud commands")
    return parser


def run_action(tpu: Tpu, archive: Path, train_args: list[str]) -> int:
    """Runs the action of the command line, and returns this program's exit status."""
    is_deleted = False
    try:
        if tpu.flags.action == "run":
            return run_experiment(tpu, archive, train_args)
        if tpu.flags.action == "stop":
            tpu.run_worker_script("stop")
        else:
            tpu.delete()
            is_deleted = True
    except (LaunchError, subprocess.CalledProcessError, OSError) as error:
        log_message(str(error))
        return 1
    except KeyboardInterrupt:
        log_message("Interrupted; a run that has started continues on the TPU")
        return 128 + signal.SIGINT
    finally:
        if not is_deleted and not tpu.flags.dry_run:
            log_billing_notice(tpu)
    return 0


def main(argv: list[str]) -> int:
    separator_index = argv.index("--") if "--" in argv else len(argv)
    flags = build_parser().parse_args(argv[:separator_index])
    train_args = argv[separator_index + 1 :]
    with tempfile.TemporaryDirectory() as temporary_directory:
        archive = Path(temporary_directory, "vgmt.tar")
        if flags.action == "run":
            if not any(arg.startswith("--workdir=gs://") for arg in train_args):
                sys.exit("Pass --workdir=gs://... after `--`: it must outlive the workers")
            train_args = create_archive(archive, train_args)  # once: a restart runs the same code
        return run_action(Tpu(flags), archive, train_args)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # to print the billing notice
    sys.exit(main(sys.argv[1:]))
