"""Creates, reaches and deletes one Cloud TPU VM or slice with `gcloud compute tpus`."""

import argparse
import contextlib
import functools
import json
import shlex
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

WORKER_SCRIPT = Path(__file__).with_name("tpu_worker.sh")
# Such a TPU can only be recreated. UNKNOWN follows a failed repair; SUSPENDED is a queued
# resource whose TPU the service has deleted.
_TERMINAL_STATES = ("PREEMPTED", "TERMINATED", "UNKNOWN", "SUSPENDED")
_STABLE_STATES = (None, "READY", "STOPPED", *_TERMINAL_STATES)
_QUEUED_STATES = ("ACCEPTED", "WAITING_FOR_RESOURCES")  # not billed, and may last for days
# Without these, an idle connection is dropped, and a dead one blocks forever.
_KEEPALIVE_FLAGS = ("--ssh-flag=-oServerAliveInterval=30", "--ssh-flag=-oServerAliveCountMax=4")
_MAX_CONCURRENT_UPLOADS = 8


class LaunchError(Exception):
    """A failure that another attempt would not fix."""


def log_message(message: str) -> None:
    print(f"tpu: {message}", file=sys.stderr)


class Tpu:
    """One TPU VM or slice. With `--queued`, it belongs to a queued resource of the same name.

    Attributes:
        was_preempted: Whether the TPU was last seen in a terminal state, and is not yet recreated.
    """

    def __init__(self, flags: argparse.Namespace) -> None:
        self.flags = flags
        self.name = flags.name
        self.location_flags = [f"--zone={flags.zone}"]
        if flags.project:
            self.location_flags.append(f"--project={flags.project}")
        self.was_preempted = False

    def run_worker_script(self, *args: str, capture: bool = False) -> str:
        """Runs the worker script with `args` on every worker."""
        command = f"--command={shlex.join(['bash', WORKER_SCRIPT.name, *args])}"
        ssh_args = (self.name, "--worker=all", *_KEEPALIVE_FLAGS, command)
        return self._run_gcloud("tpu-vm", "ssh", *ssh_args, capture=capture)

    def upload(self, archive: Path) -> None:
        """Copies `archive` and the worker script to the home directory of every worker."""
        worker_count = len(self._find_resource("tpu-vm").get("networkEndpoints", ()))
        # `--worker=all` fails unless gcloud's key is in the SSH agent.
        copy = functools.partial(
            self._run_gcloud, "tpu-vm", "scp", str(archive), str(WORKER_SCRIPT), f"{self.name}:"
        )
        copy("--worker=0")  # alone, because the first connection generates and installs the key
        with ThreadPoolExecutor(_MAX_CONCURRENT_UPLOADS) as executor:
            list(executor.map(copy, [f"--worker={index}" for index in range(1, worker_count)]))

    def wait_for_stable_state(self) -> str | None:
        """Returns READY, STOPPED or a terminal state, or None if the TPU does not exist.

        Raises:
            LaunchError: The state is transitional or cannot be read for `--timeout` seconds,
                not counting time in the queue.
        """
        deadline = time.monotonic() + self.flags.timeout
        while True:
            try:
                state = self._get_state()
            except subprocess.CalledProcessError:
                state = "in a state that `gcloud list` failed to read"
            if state in _STABLE_STATES:
                if state is not None:
                    self.was_preempted = state in _TERMINAL_STATES
                return state
            if state not in _QUEUED_STATES and time.monotonic() >= deadline:
                raise LaunchError(f"{self.name} is {state} after --timeout={self.flags.timeout:g}")
            log_message(f"{self.name} is {state}; waiting")
            time.sleep(self.flags.pause)
            if state in _QUEUED_STATES:
                deadline = time.monotonic() + self.flags.timeout

    def ensure_ready(self) -> None:
        """Waits for a transitional state to end, then starts or creates the TPU if necessary."""
        state = self.wait_for_stable_state()
        if state == "READY":
            return
        if state == "STOPPED":
            self._run_gcloud("tpu-vm", "start", self.name)
            return
        if not (self.flags.type and self.flags.runtime):
            raise LaunchError(f"{self.name} must be created: pass --type and --runtime")
        if state in _TERMINAL_STATES:
            self.delete()
        self._create()
        self.wait_for_stable_state()

    def delete(self) -> None:
        """Deletes the TPU, and its queued resource if it has one, even without `--queued`."""
        queued_resource = None
        with contextlib.suppress(subprocess.CalledProcessError):  # must not prevent the deletion
            queued_resource = self._find_resource("queued-resources")
        if queued_resource:
            self._run_gcloud("queued-resources", "delete", self.name, "--force")
        else:
            self._run_gcloud("tpu-vm", "delete", self.name)

    def _create(self) -> None:
        args = [self.name, f"--accelerator-type={self.flags.type}"]
        if self.flags.queued:
            args += [f"--runtime-version={self.flags.runtime}", f"--node-id={self.name}"]
        else:
            args.append(f"--version={self.flags.runtime}")
        if self.flags.spot:
            args.append("--spot")
        self._run_gcloud("queued-resources" if self.flags.queued else "tpu-vm", "create", *args)

    def _get_state(self) -> str | None:
        """Returns the state of the queued resource unless it is ACTIVE, and else the TPU's."""
        queued_resource = self._find_resource("queued-resources") if self.flags.queued else None
        if not queued_resource:
            return self._find_resource("tpu-vm").get("state")
        state = queued_resource["state"]["state"]
        if state == "FAILED":
            raise LaunchError(f"The queued resource failed: {json.dumps(queued_resource['state'])}")
        if state == "SUSPENDED" and queued_resource["state"].get("stateInitiator") == "USER":
            raise LaunchError(f"A user deleted the TPU of the queued resource {self.name}")
        if state == "ACTIVE":
            return self._find_resource("tpu-vm").get("state", "PROVISIONING")
        return state

    def _find_resource(self, group: str) -> dict[str, Any]:
        """Returns the JSON object that `group` lists under this name, or an empty one."""
        output = self._run_gcloud(group, "list", "--format=json", capture=True)
        for resource in json.loads(output or "[]"):
            if resource["name"].rpartition("/")[2] == self.name:
                return resource
        return {}

    def _run_gcloud(self, *args: str, capture: bool = False) -> str:
        """Runs a subcommand, or prints it with `--dry_run`. With `capture`, returns its output."""
        command = ["gcloud", "compute", "tpus", *args, *self.location_flags, "--quiet"]
        if self.flags.dry_run:
            print(shlex.join(command))
            return ""
        stdout = subprocess.PIPE if capture else None
        return subprocess.run(command, check=True, stdout=stdout, text=True).stdout
